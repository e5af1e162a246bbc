"""Reads what audio and embedding endpoints answer. A reply of another shape raises one of `MALFORMED`."""

import json
import math

from hames.journal.values import File, JsonObject

# Servers that cannot make the WAV that was asked for send another format, and often mislabel it.
_SOUNDS = {
    b"RIFF": ("wav", "audio/wav"),
    b"OggS": ("ogg", "audio/ogg"),
    b"fLaC": ("flac", "audio/flac"),
    b"ID3": ("mp3", "audio/mpeg"),
    b"\xff": ("mp3", "audio/mpeg"),
}


def read_transcript(body: bytes) -> JsonObject:
    reply = json.loads(body)
    segments = [
        {"start": round(each["start"], 2), "end": round(each["end"], 2), "text": each["text"].strip()}
        for each in reply.get("segments") or ()
    ]
    return {"text": reply["text"].strip(), "language": reply.get("language"), "segments": segments}


def read_speech(body: bytes) -> File:
    for magic, (extension, content_type) in _SOUNDS.items():
        if body.startswith(magic):
            return File(body, f"speech.{extension}", content_type)
    raise ValueError("not a recording")


def read_vectors(count: int, body: bytes) -> tuple[list[list[float]], int]:
    """Unit vectors in the order of the input, and the tokens that were counted."""
    reply = json.loads(body)
    rows = sorted(reply["data"], key=lambda row: row.get("index", 0))
    if len(rows) != count:
        raise ValueError("not one vector for each input")
    return [_unit(row["embedding"]) for row in rows], int((reply.get("usage") or {}).get("prompt_tokens") or 0)


def _unit(vector: list[float]) -> list[float]:
    length = math.hypot(*vector)
    return [round(value / length, 6) for value in vector]
