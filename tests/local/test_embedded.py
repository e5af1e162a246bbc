"""Real model processes, fed by a hub on this machine."""

import asyncio
import functools
import json
import os
import signal
import sys
import tracemalloc
from pathlib import Path

import aiohttp
import pytest

from hames.definitions.models import ModelSpec
from hames.embedded.convert_llama import convert
from hames.embedded.processes import EmbeddedModels
from hames.embedded.sources import _read_folder
from hames.errors import ModelError
from support.hub import Hub, tiny_checkpoint

REPO = "acme/tiny"
WEIGHTS = f"{REPO}/model.safetensors"
# The hub's client writes 10 MB at a time, so an interruption needs a larger file than that.
LARGE = {"width": 256, "inner": 8192}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub()
    hub.publish(REPO, tiny_checkpoint())
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HAMES_CACHE", str(tmp_path / "cache"))
    yield hub
    hub.close()


class Loader:
    def __init__(self, folder):
        self.folder, self.lines, self._said = folder, [], asyncio.Event()
        self.models = EmbeddedModels(self._hear)

    def _hear(self, line):
        self.lines.append(line)
        self._said.set()

    async def says(self, text):
        while not any(text in line for line in self.lines):
            self._said.clear()
            await self._said.wait()

    def load(self, model=REPO, **options):
        spec = ModelSpec(provider="local", model=model, context_window=256, local=options)
        return asyncio.ensure_future(self.models.endpoint(spec, self.folder))

    async def fails(self, model=REPO):
        with pytest.raises(ModelError) as caught:
            await self.load(model)
        return caught.value


@pytest.fixture
async def loader(hub, tmp_path):
    loader = Loader(tmp_path)
    yield loader
    await loader.models.close()


async def generates(url):
    request = {"prompt": "ab", "max_tokens": 3, "grammar": 'root ::= "yes"'}
    async with aiohttp.ClientSession() as session, session.post(f"{url}/completions", json=request) as reply:
        return reply.status == 200 and (await reply.json())["choices"][0]["text"] == "yes"


def write_checkpoint(folder, **sizes):
    folder.mkdir()
    for name, data in tiny_checkpoint(**sizes).items():
        (folder / name).write_bytes(data)
    return functools.partial(_read_folder, folder)


def tiny_gguf(folder):
    convert("tiny", "q8_0", lambda line: None, write_checkpoint(folder / "checkpoint"), folder)
    return (folder / "model.gguf").read_bytes()


def model_processes(folder):
    """The ids of the model processes that work for the project in `folder`."""
    if not Path("/proc/self").exists():
        pytest.skip("needs /proc")
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            command = (process / "cmdline").read_text(errors="replace")
        except OSError:
            continue
        if "hames.embedded.child" in command and f'"{folder}"' in command:
            found.append(int(process.name))
    return found


async def test_a_checkpoint_is_announced_downloaded_converted_and_then_needs_no_network(hub, loader, tmp_path):
    assert await generates(await loader.load())
    sizes = [line for line in loader.lines if line.startswith(f"Downloading {REPO}: 18") and "kB" in line]
    assert loader.lines.index(sizes[0]) < loader.lines.index(f"Converting {REPO} for llama.cpp (q4_0)")
    assert "converted 100%" in loader.lines[-1]
    assert not list(tmp_path.glob("cache/**/*.safetensors"))

    await loader.models.close()
    hub.requests.clear()
    loader.lines.clear()
    assert await generates(await loader.load())
    assert (hub.requests, loader.lines) == ([], [])


@pytest.mark.heavy
async def test_an_interrupted_download_goes_on_where_it_stopped(hub, loader):
    hub.publish(REPO, tiny_checkpoint(**LARGE))
    hub.stall_after[WEIGHTS] = 12_000_000
    first = loader.load()
    await loader.says("downloaded 30% of 26")
    await loader.models.close()
    with pytest.raises(ModelError, match="stopped"):
        await first

    assert await generates(await loader.load())
    assert hub.downloads(WEIGHTS) == [0, 10 * 2**20]
    assert any("10.5 MB are here already" in line for line in loader.lines)


@pytest.mark.heavy
async def test_a_conversion_that_was_killed_is_done_again_without_downloading_again(hub, loader, tmp_path):
    hub.publish(REPO, tiny_checkpoint(**LARGE))

    def kill_at_first_tensor(line):
        if "converted" in line:
            for process in model_processes(tmp_path):
                os.kill(process, signal.SIGKILL)

    doomed = Loader(tmp_path)
    doomed.models = EmbeddedModels(kill_at_first_tensor)
    assert "status -9" in (await doomed.fails()).message

    assert await generates(await loader.load())
    assert hub.downloads(WEIGHTS) == [0]
    assert not list(tmp_path.glob("cache/**/*.part"))


@pytest.mark.heavy
async def test_two_processes_share_one_download(hub, loader, tmp_path):
    hub.stall_after[WEIGHTS] = 1000
    other = Loader(tmp_path)
    first = loader.load()
    await loader.says("Downloading")
    second = other.load()
    await other.says("Waiting for another process")
    hub.release.set()
    try:
        assert await generates(await first) and await generates(await second)
    finally:
        await other.models.close()
    assert hub.downloads(WEIGHTS) == [0]
    assert len(other.lines) == 1


@pytest.mark.heavy
async def test_a_caller_who_gives_up_does_not_stop_the_download(hub, loader):
    hub.stall_after[WEIGHTS] = 1000
    impatient, patient = loader.load(), loader.load()
    await loader.says("Downloading")
    impatient.cancel()
    hub.release.set()
    assert await generates(await patient)


@pytest.mark.heavy
async def test_a_damaged_download_is_not_kept(hub, loader):
    hub.damaged.add(WEIGHTS)
    error = await loader.fails()
    assert "checksum" in error.message and error.retryable
    hub.damaged.clear()
    assert await generates(await loader.load())


async def test_a_gguf_is_served_from_a_path_or_from_the_hub(hub, loader, tmp_path):
    hub.publish("acme/tiny-GGUF", {"q8/tiny.gguf": tiny_gguf(tmp_path)})
    assert await generates(await loader.load("model.gguf"))
    assert hub.requests == []
    assert await generates(await loader.load("acme/tiny-GGUF/q8/tiny.gguf"))


@pytest.mark.heavy
async def test_a_checkpoint_in_a_folder_is_converted(hub, loader, tmp_path):
    write_checkpoint(tmp_path / "模型")
    assert await generates(await loader.load("模型"))
    assert hub.requests == []


@pytest.mark.heavy
@pytest.mark.parametrize("options", [{"speculative": "ngram"}, {"speculative": "draft", "draft": REPO}])
async def test_speculative_decoding_guesses_tokens(loader, options):
    request = {"prompt": "qrstuvwxyz" * 3, "n_predict": 30, "temperature": 0, "grammar": 'root ::= "qrstuvwxyz"{9}'}
    url = await loader.load(**options)
    async with aiohttp.ClientSession() as session, session.post(f"{url}/completions", json=request) as reply:
        answer = await reply.json()
    assert answer["choices"][0]["text"] == "qrstuvwxyz" * 3
    assert answer["timings"]["draft_n"] > 0


@pytest.mark.heavy
async def test_only_who_knows_the_url_can_use_the_server(loader):
    url = await loader.load()
    assert url.startswith("http://127.0.0.1:")
    assert not await generates(url.rsplit("/", 2)[0] + "/v1")


@pytest.mark.heavy
async def test_a_server_that_died_is_started_again(loader, tmp_path):
    first = await loader.load()
    (process,) = model_processes(tmp_path)
    os.kill(process, signal.SIGKILL)
    while (second := await loader.load()) == first:
        pass
    assert await generates(second)


@pytest.mark.heavy
async def test_a_server_does_not_outlive_a_killed_parent(hub, tmp_path):
    script = """if True:
        import asyncio, pathlib
        from hames.definitions.models import ModelSpec
        from hames.embedded.processes import EmbeddedModels
        async def main():
            spec = ModelSpec(provider="local", model="acme/tiny")
            print(await EmbeddedModels().endpoint(spec, pathlib.Path()), flush=True)
            await asyncio.Event().wait()
        asyncio.run(main())"""
    parent = await asyncio.create_subprocess_exec(sys.executable, "-c", script, cwd=tmp_path, stdout=-1)
    port = int((await parent.stdout.readline()).split(b":")[2].split(b"/")[0])
    parent.kill()
    await parent.wait()
    with pytest.raises(ConnectionError):
        while True:
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.write(b"GET / HTTP/1.0\r\n\r\n")
            await reader.read()
            writer.close()


@pytest.mark.parametrize(
    ("model", "code", "cause"),
    [
        ("missing.gguf", "model_not_found", "there is no model at"),
        ("acme/nothing", "model_not_found", "HTTP 404"),
        ("notes.gguf", "bad_model", "notes.gguf is not a GGUF file"),
        ("half.gguf", "model_unavailable", "corrupted or incomplete"),
        ("acme/other", "bad_model", "name a GGUF file"),
    ],
)
async def test_a_model_that_cannot_be_used_says_why(hub, loader, tmp_path, model, code, cause):
    (tmp_path / "notes.gguf").write_text("some notes")
    (tmp_path / "half.gguf").write_bytes(tiny_gguf(tmp_path)[:-9000])
    hub.publish("acme/other", tiny_checkpoint() | {"config.json": json.dumps({"model_type": "bert"}).encode()})
    error = await loader.fails(model)
    assert (error.code, error.retryable) == (code, False)
    assert cause in error.message
    assert hub.downloads("model.safetensors") == []


async def test_with_no_network_and_no_cache_the_error_says_so(hub, loader):
    hub.close()
    assert "is not cached and could not be downloaded" in (await loader.fails()).message


def test_converting_holds_far_less_than_the_checkpoint_in_memory(tmp_path):
    fetch = write_checkpoint(tmp_path / "checkpoint", width=256, inner=16384)
    tracemalloc.start()
    convert("tiny", "q4_0", lambda line: None, fetch, tmp_path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < (tmp_path / "checkpoint/model.safetensors").stat().st_size / 4


@pytest.mark.heavy
async def test_the_converted_small_model_knows_a_capital(llama_url):
    request = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    async with (
        aiohttp.ClientSession() as session,
        session.post(f"{llama_url}/chat/completions", json=request | {"max_tokens": 12}) as reply,
    ):
        assert "Paris" in (await reply.json())["choices"][0]["message"]["content"]
