"""How the cost of a search and of a turn grows with what is stored.

    python bench/retrieval_speed.py passages [--store URL] [--size 100000]
    python bench/retrieval_speed.py turns [--store URL] [--size 20000]

The texts are made up, from words whose frequencies follow Zipf's law. So are the vectors: a server in another process
adds up a random vector for each word. Its time for the query's vector is part of every figure.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import multiprocessing
import random
import socket
import statistics
import tempfile
import time
import tracemalloc
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from aiohttp import web

import hames
from hames.testing import ScriptedModel

SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprtvz" for vowel in "aiou"]
WORDS = random.Random(0).sample(list(map("".join, itertools.product(SYLLABLES, repeat=3))), 30_000)
CUMULATIVE_WEIGHTS = list(itertools.accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
DIMENSIONS = 384
PASSAGES_PER_FILE = 200
SEARCHES, TURNS = 200, 100
chance = random.Random(1)


def words(count: int) -> list[str]:
    return chance.choices(WORDS, cum_weights=CUMULATIVE_WEIGHTS, k=count)


def serve_vectors(listener: socket.socket) -> None:
    @functools.cache
    def of_word(word: str) -> np.ndarray:
        return np.random.default_rng(zlib.crc32(word.encode())).integers(-99, 100, DIMENSIONS)

    async def embed(request: web.Request) -> web.Response:
        vectors = (sum(map(of_word, set(text.split()))) for text in (await request.json())["input"])
        return web.json_response({"data": [{"embedding": vector.tolist()} for vector in vectors]})

    app = web.Application()
    app.router.add_post("/v1/embeddings", embed)
    web.run_app(app, sock=listener, print=None)


@contextlib.contextmanager
def project() -> Iterator[Path]:
    with socket.create_server(("127.0.0.1", 0)) as listener, tempfile.TemporaryDirectory() as folder:
        server = multiprocessing.Process(target=serve_vectors, args=[listener])
        server.start()
        Path(folder, "hames.toml").write_text(
            f'[models.vectors]\nmodel = "made-up"\nbase_url = "http://127.0.0.1:{listener.getsockname()[1]}/v1"\n'
            '[retrieval]\nmodel = "vectors"\n[knowledge.small]\npath = "small"\n[knowledge.large]\npath = "large"\n'
        )
        try:
            yield Path(folder)
        finally:
            server.kill()


async def passages(folder: Path, store: str | None, size: int) -> None:
    async with hames.Runtime(folder, store=store) as runtime:
        for name, count in (("small", size // 10), ("large", size)):
            (folder / name).mkdir()
            texts = [" ".join(words(60)) for _ in range(count)]
            for start in range(0, count, PASSAGES_PER_FILE):
                sections = (f"# Part\n{text}\n" for text in texts[start : start + PASSAGES_PER_FILE])
                (folder / name / f"{start}.md").write_text("".join(sections))
            knowledge, began_at = runtime.knowledge(name), time.perf_counter()
            report = await knowledge.index()
            print(f"{report['passages']:,} passages, indexed in {time.perf_counter() - began_at:.0f} s", flush=True)
            times_ms, hits = [], 0
            for text in chance.sample(texts, SEARCHES):
                query, began_at = " ".join(chance.sample(text.split(), 8)), time.perf_counter()
                found = await knowledge.search(query)
                times_ms.append(1000 * (time.perf_counter() - began_at))
                hits += text in [passage["text"] for passage in found]
            tracemalloc.start()
            await knowledge.search(" ".join(words(8)))
            peak_mb = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
            p50, p95 = statistics.median(times_ms), statistics.quantiles(times_ms, n=20)[-1]
            print(f"  search: p50 {p50:.1f} ms, p95 {p95:.1f} ms, {peak_mb:.1f} MB at its peak")
            print(f"  the passage that a query's words came from is in the best 5 for {hits / SEARCHES:.0%}")


async def turns(folder: Path, store: str | None, size: int) -> None:
    """The window is small, so that both threads overflow it and both recall at every turn."""
    model, agent = ScriptedModel(lambda _: "Noted.", context_window=8000), hames.Agent("chat", instructions="Help.")
    async with hames.Runtime(folder, store=store, models={"default": model}, include=[agent]) as runtime:
        times_ms: dict[int, list[float]] = {200: [], size: []}
        for count in times_ms:
            history = [{"role": ("user", "assistant")[at % 2], "content": " ".join(words(20))} for at in range(count)]
            for start in range(0, count, 1000):
                await runtime.thread(str(count)).append(history[start : start + 1000])
            await runtime.run("chat", message="Hello", thread=str(count))  # This turn summarises the history.
        for _, count in itertools.product(range(TURNS), times_ms):
            model.requests.clear()
            message, began_at = " ".join(words(10)), time.perf_counter()
            await runtime.run("chat", message=message, thread=str(count))
            times_ms[count].append(1000 * (time.perf_counter() - began_at))
        short, long = map(statistics.median, times_ms.values())
        print(f"a turn: {short:.1f} ms after 200 messages, {long:.1f} ms after {size:,}, so {long / short:.2f} times")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=["passages", "turns"])
    parser.add_argument("--store", help="the URL of an empty PostgreSQL database")
    parser.add_argument("--size", type=int)
    options = parser.parse_args()
    measure, default_size = {"passages": (passages, 100_000), "turns": (turns, 20_000)}[options.what]
    with project() as made:
        asyncio.run(measure(made, options.store, options.size or default_size))
