import asyncio
import socket

import pytest

from hames.errors import ModelError
from hames.models.breaker import COOL_DOWN_S, OPENS_AFTER
from hames.models.failures import refusal
from support.chat_server import DROP, HANG, ChatServer, delta, events, fails, raw, says
from support.model_rig import hurried

PER_DAY = {"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel-FreeTier"}]}


@pytest.mark.parametrize(
    ("status", "error", "code"),
    [
        (429, {"code": "rate_limit_exceeded", "message": "Add a payment method to raise your quota"}, "throttled"),
        (429, {"code": "insufficient_quota", "message": "Slow down"}, "out_of_quota"),
        (429, {"code": None, "type": "insufficient_quota"}, "out_of_quota"),
        (429, {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": "You exceeded your quota"}, "throttled"),
        (429, {"code": 429, "status": "RESOURCE_EXHAUSTED", "details": [PER_DAY]}, "out_of_quota"),
        (429, {"code": "rate_limit_exceeded", "message": "Request too large for gpt-4o"}, "context_overflow"),
        (429, {"type": "engine_overloaded_error"}, "overloaded"),
        (429, {"message": "Too many tokens, please wait"}, "throttled"),
        (402, {"message": "Insufficient Balance"}, "out_of_quota"),
        (400, {"type": "invalid_request_error", "message": "Your credit balance is too low"}, "out_of_quota"),
        (401, {"message": "Who are you?"}, "bad_key"),
        (400, {"status": "INVALID_ARGUMENT", "details": [{"reason": "API_KEY_INVALID"}]}, "bad_key"),
        (400, {"code": "context_length_exceeded"}, "context_overflow"),
        (400, {"code": 400, "type": "exceed_context_size_error"}, "context_overflow"),
        (400, {"message": "This model's maximum context length is 4096 tokens"}, "context_overflow"),
        (400, {"message": "prompt is too long: 210000 tokens > 200000 maximum"}, "context_overflow"),
        (400, {"code": "content_filter"}, "content_filter"),
        (422, {"message": "Extra inputs are not permitted"}, "bad_request"),
        (404, "model 'x' not found", "model_not_found"),
        (529, {"type": "overloaded_error"}, "overloaded"),
        (504, {}, "timeout"),
        (None, {"code": 429, "message": "inside a stream"}, "throttled"),
    ],
)
def test_a_failure_is_sorted_by_its_structured_code_first(status, error, code):
    assert refusal(status, {"error": error}).code == code


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "1500"}, 1.5),
        ({"retry-after": "Thu, 01 Jan 1970 00:02:00 GMT"}, 20),
        ({"retry-after": "nan"}, None),
        ({"retry-after": "-3"}, None),
    ],
)
def test_retry_after_is_read_in_each_of_its_forms(headers, seconds):
    assert refusal(429, "<html>", headers, now=100).retry_after_s == seconds


@pytest.mark.parametrize(
    ("reply", "code", "requests"),
    [
        (fails(429), "throttled", 3),
        (fails(429, headers={"Retry-After": "86400"}), "throttled", 1),
        (fails(429, code="insufficient_quota"), "out_of_quota", 1),
        (fails(401), "bad_key", 1),
        (fails(400), "bad_request", 1),
        (fails(400, code="context_length_exceeded"), "context_overflow", 1),
        (fails(307, headers={"Location": "/elsewhere"}), "bad_request", 1),
        (fails(503), "overloaded", 3),
        (fails(200, code="insufficient_quota"), "out_of_quota", 1),
        (says("Some", finish="content_filter"), "content_filter", 1),
        (says(None, refusal="I cannot help"), "content_filter", 1),
        (says("", finish="length"), "cut_off", 1),
        (raw("<html>Welcome</html>"), "bad_reply", 3),
        (raw({"choices": []}), "bad_reply", 3),
        (raw(""), "bad_reply", 3),
        (raw('{"choices": [', DROP), "stream_broken", 3),
        (events(delta(content="Half"), DROP), "stream_broken", 3),
        (events(delta(content="Half")), "stream_broken", 3),
        (events(delta(content="Half"), {"error": {"message": "gone", "code": 502}}), "overloaded", 3),
        (raw(b"{" + b" " * 9_000_000), "reply_too_large", 1),
    ],
    ids=lambda value: value if isinstance(value, str | int) else "",
)
async def test_only_what_can_succeed_is_tried_again(models, server, rig, reply, code, requests):
    models.configure(retries=2, timeout="1d", stall_timeout="1d")
    server.script(lambda _: reply)
    with pytest.raises(ModelError) as raised:
        await hurried(rig.clock, models.ask())
    assert (raised.value.code, len(server.requests)) == (code, requests)
    assert raised.value.message.startswith("model 'default': ")


async def test_a_throttled_call_waits_as_long_as_it_was_told(models, server, rig):
    times = []

    def reply(_):
        times.append(rig.clock.now())
        return "ok" if len(times) > 1 else fails(429, headers={"Retry-After": "20"})

    server.script(reply)
    assert await hurried(rig.clock, models.ask(timeout_s=86400)) == "ok"
    assert times[1] - times[0] >= 20


@pytest.mark.parametrize(
    ("reply", "code"), [(HANG, "timeout"), (events(delta(content="Half"), HANG), "stream_stalled")], ids=["", ""]
)
async def test_silence_ends_in_an_error_of_its_own(models, server, rig, reply, code):
    models.configure(retries=0, timeout=60 if code == "timeout" else "1d", stall_timeout=5)
    server.script(reply)
    with pytest.raises(ModelError) as raised:
        await hurried(rig.clock, models.ask(), step_s=2)
    assert raised.value.code == code


async def test_a_closed_port_is_unreachable(models):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        models.configure(base_url=f"http://127.0.0.1:{unused.getsockname()[1]}/v1", retries=0)
        with pytest.raises(ModelError, match=r"no reply from http://127\.0\.0\.1") as raised:
            await models.ask()
    assert raised.value.code == "unreachable"


async def test_a_bad_request_names_invisible_characters(models, server):
    server.script(fails(400, "Invalid input"))
    with pytest.raises(ModelError, match=r"U\+0000, U\+200B ZERO WIDTH SPACE"):
        await models.ask("Pas\u200bted\x00\n中文")


async def test_the_chain_goes_down_until_a_model_answers(models, server):
    models.configure({"second": {"fallback": "third", "retries": 0}, "third": {}}, fallback="second")
    server.script(fails(401), fails(503), "from the third")
    reply = await models.chat()
    assert (reply.text, reply.model) == ("from the third", "third")
    assert [each["model"] for each in server.requests] == ["default", "second", "third"]


async def test_when_all_fail_the_error_gives_every_reason(models, server):
    models.configure({"second": {}}, fallback="second")
    server.script(fails(401, "no key"), fails(402, "no money"))
    with pytest.raises(ModelError, match=r"'default'.*no key.*then model 'second'.*no money"):
        await models.ask()


async def test_the_breaker_spares_a_dead_model_in_every_process_until_a_trial_succeeds(models, server, rig):
    alerts = []
    async with ChatServer(lambda _: "spare") as spare:
        entries = {"others": {"spare": {"base_url": spare.url}}, "fallback": "spare", "retries": 0}
        models.configure(**entries)
        server.script(*[fails(503)] * OPENS_AFTER, lambda _: "back")
        with rig.store.notifications.listen("alert", alerts.append):
            assert [await models.ask() for _ in range(OPENS_AFTER + 2)] == ["spare"] * (OPENS_AFTER + 2)
            models.configure(**entries)
            assert await models.ask() == "spare"
            assert (await models.detail())["attempts"][0]["code"] == "model_down"
            assert len(server.requests) == OPENS_AFTER
            rig.clock.advance(COOL_DOWN_S)
            assert [await models.ask(), await models.ask()] == ["back", "back"]
    assert [alert["resolved"] for alert in alerts] == [False, True]


async def test_with_no_fallback_a_model_that_times_out_fails_at_once(models, server, rig):
    models.configure(retries=OPENS_AFTER - 1, timeout=5)
    server.script(lambda _: HANG)
    with pytest.raises(ModelError, match="no reply within 5 s"):
        await hurried(rig.clock, models.ask())
    with pytest.raises(ModelError) as raised:
        await models.ask()
    assert raised.value.code == "model_down"
    server.replies = ["slow but there"]
    assert await models.ask(timeout_s=600) == "slow but there"


async def test_with_no_fallback_a_model_that_failed_quickly_is_tried(models, server, rig):
    models.configure(retries=OPENS_AFTER, timeout="1d")
    server.script(*[fails(503)] * (OPENS_AFTER + 1), "back")
    with pytest.raises(ModelError):
        await hurried(rig.clock, models.ask())
    assert await models.ask() == "back"


async def test_a_cancel_closes_the_connection(models, server, rig):
    arrived, closed = asyncio.Event(), asyncio.Event()

    async def reply(_):
        arrived.set()
        try:
            await asyncio.Event().wait()
        finally:
            closed.set()

    server.script(reply)
    run = await rig.start(lambda scope: models.layer.ask(scope, "ask", "Hello"))
    await arrived.wait()
    assert (await rig.cancel(run.id))["status"] == "cancelled"
    await closed.wait()
