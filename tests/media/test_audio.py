import io

import av
import numpy as np
import pytest

from hames import File
from hames.models.media import files as sounds
from hames.testing import ScriptedModel

LISTEN = 'type = "audio"\naudio = "{{ params.audio }}"\n'
SPEAK = 'type = "audio"\ntext = "{{ params.text }}"\n'
HEARD = {
    "text": " Hello. ",
    "language": "english",
    "segments": [{"id": 0, "start": 0, "end": 0.904, "text": " Hello."}],
}


def beep(format="wav", codec="pcm_s16le", seconds=1):
    data, rate = io.BytesIO(), 16_000
    frame = av.AudioFrame.from_ndarray(np.sin(np.arange(seconds * rate, dtype="f") / 5)[None], "flt", "mono")
    frame.sample_rate = rate
    with av.open(data, "w", format) as container:
        stream = container.add_stream(codec, rate=rate, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return data.getvalue()


@pytest.mark.parametrize(
    ("format", "codec", "sent_as"),
    [
        ("wav", "pcm_s16le", ("audio.wav", "audio/wav")),
        ("mp3", "mp3", ("audio.mp3", "audio/mpeg")),
        ("ipod", "aac", ("audio.m4a", "audio/mp4")),
        ("ogg", "libopus", ("audio.ogg", "audio/ogg")),
    ],
)
async def test_a_recording_is_sent_as_what_it_is_and_transcribed(server, run_task, format, codec, sent_as):
    server.replies.append(HEARD)
    data = beep(format, codec)
    run = await run_task(LISTEN + 'language = "en"', audio=File(data, "memo.bin"))
    assert run["output"] == {
        "text": "Hello.",
        "language": "english",
        "segments": [{"start": 0, "end": 0.9, "text": "Hello."}],
        "duration": pytest.approx(1, abs=0.1),
    }
    fields = {"model": "main", "language": "en", "response_format": "verbose_json", "file": (*sent_as, data)}
    assert server.requests == [{"path": "/v1/audio/transcriptions", "key": "Bearer sk-not-for-logs", **fields}]


async def test_a_model_that_gives_no_segments_is_asked_for_plain_json(server, run_task):
    server.replies += [(400, "response_format 'verbose_json' is not compatible with this model"), {"text": "Hi"}]
    assert (await run_task(LISTEN, audio=File(beep())))["output"]["segments"] == []
    assert [(each["model"], each["response_format"]) for each in server.requests][1] == ("main", "json")


async def test_an_outage_is_retried_and_then_the_fallback_answers(project, server, run_task):
    server.replies += [(503, "busy"), b"<html>Gateway</html>", HEARD]
    run = await run_task(LISTEN + "retries = 1", audio=File(beep()))
    assert run["output"]["text"] == "Hello."
    assert [request["model"] for request in server.requests] == ["main", "main", "spare"]


async def test_a_refusal_names_each_model_and_no_key(server, run_task):
    server.replies += [(401, "sk-not-for-logs is wrong"), (404, "no such route")]
    message = (await run_task(SPEAK, text="Hello"))["error"]["message"]
    assert "'default': HTTP 401" in message and "'spare': HTTP 404" in message and "sk-not" not in message


async def test_a_tone_label_says_that_it_came_from_the_words(project, server, run_task):
    judge = project.models["judge"] = ScriptedModel({"tone": "negative"})
    server.replies.append({"text": "This is dreadful."})
    run = await run_task(LISTEN + 'tone = true\ntone_model = "judge"', audio=File(beep()))
    assert run["output"]["tone"] == {"label": "negative", "from": "words"}
    assert judge.requests[0].prompt.endswith("This is dreadful.")


@pytest.mark.parametrize(
    ("format", "codec", "content_type"), [("wav", "pcm_s16le", "audio/wav"), ("mp3", "mp3", "audio/mpeg")]
)
async def test_speech_is_a_file_typed_by_what_came_back(project, server, run_task, format, codec, content_type):
    server.replies.append(spoken := beep(format, codec))
    speech = (await run_task(SPEAK + 'voice = "nova"', text="你好 {{ x }}"))["output"]
    assert (speech["name"], speech["content_type"], speech["size"]) == (f"speech.{format}", content_type, len(spoken))
    assert [server.requests[0][key] for key in ("path", "input", "voice")] == [
        "/v1/audio/speech",
        "你好 {{ x }}",
        "nova",
    ]


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        (b"", "is empty"),
        (b"just some notes", "is not a recording"),
        (b"ffconcat version 1.0\nfile other.wav\n", "is not a recording"),
        (beep("ipod", "aac")[:2000], "is not a recording"),
        (beep()[:78], "holds no sound"),
        (beep(seconds=3), "is longer than"),
    ],
    ids=["empty", "text", "playlist", "cut", "header", "long"],
)
async def test_a_bad_recording_is_refused_before_any_model_is_called(server, run_task, monkeypatch, data, fault):
    monkeypatch.setattr(sounds, "MAX_DURATION_S", 2)
    error = (await run_task(LISTEN, audio=File(data, "memo.wav", "audio/wav")))["error"]
    assert error["code"] == "bad_file" and error["message"].startswith(f"memo.wav {fault}")
    assert server.requests == []


@pytest.mark.parametrize(
    ("task", "params", "cause"),
    [
        (LISTEN, {"audio": "memo.wav"}, "audio must be a file"),
        (SPEAK, {"text": " ... "}, "no words to speak"),
        (SPEAK, {"text": "a" * 20_001}, "up to 20,000"),
        (SPEAK + 'voice = "{{ params.voice }}"', {"text": "Hi", "voice": "some/where/voice.onnx"}, "not a Piper voice"),
    ],
    ids=["name", "blank", "long", "voice"],
)
async def test_what_cannot_be_heard_or_spoken_says_why(run_task, task, params, cause):
    assert cause in (await run_task(task, **params))["error"]["message"]


async def test_a_scripted_model_refuses_speech_by_name(project, run_task):
    project.models["default"] = ScriptedModel()
    assert "a scripted model gives no speech" in (await run_task(SPEAK, text="Hello"))["error"]["message"]
