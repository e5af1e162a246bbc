import pytest

from hames.errors import ModelError
from hames.models.tokens import SUMMARY_INSTRUCTIONS, estimate, estimate_request
from support.chat_server import fails

ENGLISH = "START " + " ".join(f"Sentence number {n} says little." for n in range(600)) + " END"
CHINESE = "START " + "".join(f"第{n}句话没有说什么。" for n in range(600)) + " END"


def summaries(body):
    return "A summary of some length. " * 8 if body["messages"][0]["content"] == SUMMARY_INSTRUCTIONS else "done"


def test_chinese_counts_at_least_a_token_a_character():
    assert estimate("今天天气很好" * 100) >= 600
    assert 100 <= estimate("the cat sat on " * 25) + 10 <= 130


async def test_by_default_a_prompt_that_is_too_long_is_not_sent(models, server):
    models.configure(context_window=1000)
    with pytest.raises(ModelError, match=r"context window is 1,000 .*on_overflow") as raised:
        await models.ask(CHINESE)
    assert (raised.value.code, server.requests) == ("context_overflow", [])


async def test_a_fallback_with_more_room_takes_it(models, server):
    models.configure({"wide": {}}, context_window=1000, fallback="wide")
    server.script("done")
    assert (await models.ask(ENGLISH), server.requests[0]["model"]) == ("done", "wide")


@pytest.mark.parametrize("text", [ENGLISH, CHINESE], ids=["english", "chinese"])
@pytest.mark.parametrize("way", ["truncate", "summarize"])
async def test_what_is_sent_fits_and_keeps_both_ends(models, server, text, way):
    models.configure(context_window=1000)
    server.script(summaries)
    assert await models.ask(text, on_overflow=way, system="Be brief.") == "done"
    assert all(estimate_request(each["messages"]) + each.get("max_tokens", 250) <= 1000 for each in server.requests)
    prompt = server.requests[-1]["messages"][1]["content"]
    assert (prompt[:5], prompt[-3:]) == ("START", "END")


async def test_summaries_cover_the_whole_middle_and_are_not_made_again(models, server, rig):
    models.configure(context_window=2000)
    server.script(*[summaries] * 3, fails(401), summaries)
    run = await rig.run(lambda scope: models.layer.ask(scope, "ask", ENGLISH, on_overflow="summarize"))
    assert run["error"]["code"] == "bad_key"
    finished = {event.path for event in await rig.events(run, "step.done") if "summary" in event.path}
    asked = len(server.requests)
    run = await rig.retry(run)
    assert run["output"] == "done"
    models.last_run = run
    steps = await models.steps()
    assert len(server.requests) - asked == len(steps) - len(finished)
    middle = "".join(steps[path]["request"]["messages"][1]["content"] for path in sorted(steps) if "summary" in path)
    head, *_, tail = steps["ask"]["request"]["messages"][0]["content"].split("\n")
    assert head + middle + tail == ENGLISH


@pytest.mark.parametrize("way", ["truncate", "summarize"])
async def test_a_window_that_only_the_server_knows_is_found(models, server, way):
    def reply(body):
        return fails(400, code="context_length_exceeded") if len(str(body)) > 4000 else summaries(body)

    server.script(reply)
    assert await models.ask(ENGLISH, on_overflow=way) == "done"
