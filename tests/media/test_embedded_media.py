"""The real embedded models, which are downloaded on first use."""

import io
import re
import wave

import numpy as np
import pytest
from PIL import Image

from hames import File
from hames.cli.examples import find_example
from support.hub import Hub

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(1200)]
LISTEN = 'type = "audio"\naudio = "{{ params.audio }}"\n'


async def test_the_parts_desk_answers_aloud_and_whisper_hears_the_stock_figure(project, run_task, monkeypatch):
    pytest.importorskip("piper", reason="the 'piper' extra is not installed")
    find_example("parts_desk").copy_to(project.folder)
    files = ["-p", "photo=@samples/label.jpg", "-p", "question=@samples/question.m4a"]
    done = project.cli("run", "parts_desk", *files, "--out", "answer", "--json", timeout=1100)
    assert done.returncode == 0, done.stderr
    assert done.json["output"]["answer"] == "That is the ball bearing. We have 37 in stock. Look in aisle 6."

    hub = Hub()
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    heard = await run_task(LISTEN, audio=File((project.folder / "answer/speech.wav").read_bytes()))
    hub.close()
    assert re.search(r"\b(37|thirty.seven)", heard["output"]["text"], re.IGNORECASE)
    assert heard["output"]["language"] == "en" and heard["output"]["segments"]
    assert hub.requests == []


async def test_silence_has_no_words(run_task):
    data = io.BytesIO()
    with wave.open(data, "wb") as silence:
        silence.setparams((1, 2, 16_000, 0, "NONE", ""))
        silence.writeframes(bytes(64_000))
    heard = await run_task(LISTEN + 'tone = true\nlanguage = "en"', audio=File(data.getvalue()))
    assert heard["output"] == {"text": "", "language": None, "segments": [], "duration": 2, "tone": None}


async def test_texts_and_pictures_that_are_alike_lie_close(run_task):
    label = find_example("parts_desk").folder / "samples/label.jpg"
    photos = []
    for picture in (
        Image.open(label),
        Image.open(label).rotate(8),
        Image.effect_mandelbrot((300, 300), (-2, -1, 1, 1), 50),
    ):
        picture.save(data := io.BytesIO(), "PNG")
        photos.append(File(data.getvalue(), "photo.png", "image/png"))
    texts = ["Where is my parcel?", "Has the package been delivered?", "Whales are mammals."]
    for key, items in (("texts", texts), ("images", photos)):
        run = await run_task(f'type = "tool"\ntool = "embed"\nargs.{key} = "{{{{ params.given }}}}"', given=items)
        first, alike, other = np.array(run["output"]["vectors"])
        assert len(first) == 384 and first @ first == pytest.approx(1, abs=1e-4)
        assert first @ alike > first @ other + 0.3
