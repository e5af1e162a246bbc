"""Serves /audio/speech with Piper. Piper is under the GPL, so it is run as a program and never imported."""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

from aiohttp import web

from hames.embedded.job import VOICE_NAME, Job, Report
from hames.embedded.sources import find_file
from hames.embedded.web import serve_route
from hames.errors import ModelError
from hames.extras import needs_extra

_VOICES = "rhasspy/piper-voices"


def serve(job: Job, report: Report, announce: Report) -> None:
    with needs_extra("piper", "Embedded speech"):
        if not importlib.util.find_spec("piper"):
            raise ModuleNotFoundError(name="piper-tts")
    voice = find_file(_voice_file(job.model), job.folder, report, lambda name: [f"{name}.json"])

    async def speak(request: web.Request) -> web.Response:
        return web.Response(body=_synthesize(voice, (await request.json())["input"]), content_type="audio/wav")

    serve_route("/audio/speech", speak, announce)


def _voice_file(model: str) -> str:
    """Expand a Piper voice name, such as en_US-ljspeech-medium, to its hub path. Other voices are .onnx files."""
    if voice := VOICE_NAME.fullmatch(model):
        return "/".join([_VOICES, *voice.group("language", "locale", "name", "quality"), f"{model}.onnx"])
    if not model.endswith(".onnx"):
        message = f"{model} is no Piper voice: name one such as en_US-ljspeech-medium, or its .onnx file"
        raise ModelError(message, code="model_not_found")
    return model


def _synthesize(voice: Path, text: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        spoken = Path(folder, "speech.wav")
        command = [sys.executable, "-P", "-Xutf8", "-m", "piper", f"--model={voice}", f"--output-file={spoken}"]
        done = subprocess.run(command, input=text.encode(errors="replace"), capture_output=True, check=False)
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise ModelError(f"Piper could not speak the text: {cause}")
        return spoken.read_bytes()
