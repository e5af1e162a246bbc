"""Serves /audio/transcriptions with Whisper."""

from functools import partial
from pathlib import Path

from aiohttp import web
from faster_whisper import WhisperModel

from hames.embedded.convert_whisper import convert
from hames.embedded.job import Job, Report
from hames.embedded.sources import converted
from hames.embedded.web import serve_route


def serve(job: Job, report: Report, announce: Report) -> None:
    folder = job.folder / Path(job.model).expanduser()
    if not (folder / "model.bin").exists():  # Otherwise the model is already in CTranslate2's format.
        folder = converted(job.model, job.folder, "ctranslate2", report, partial(convert, job.model, report))
    model = WhisperModel(str(folder), device="cpu", compute_type="int8", cpu_threads=job.threads)

    async def transcribe(request: web.Request) -> web.Response:
        form = await request.post()
        upload = form["file"]
        assert isinstance(upload, web.FileField)
        # Whisper invents words for silence, so the voice activity filter removes silence first.
        found, facts = model.transcribe(upload.file, language=form.get("language"), vad_filter=True)
        segments = [{"start": segment.start, "end": segment.end, "text": segment.text} for segment in found]
        text = "".join(segment["text"] for segment in segments)
        return web.json_response({"text": text, "language": facts.language if text else None, "segments": segments})

    serve_route("/audio/transcriptions", transcribe, announce)
