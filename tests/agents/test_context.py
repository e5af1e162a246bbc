import itertools
import re

import pytest

import hames
from hames.models.tokens import estimate_request
from hames.retrieval import embedder
from hames.store.drivers.schema import describe_tables
from hames.testing import ScriptedModel

call = ScriptedModel.call
KEYWORDS = "[agent.context]\nvectors = false"
CHATTER = "Here is some more small talk about nothing much at all, number {}."


def is_the_agents(request):
    return request.messages[0]["content"] == "Help local."


def answering(summarise=lambda request: "They talked."):
    return lambda request: "Noted." if is_the_agents(request) else summarise(request)


async def chatter(shop, turns):
    for number in range(turns):
        assert (await shop.say(CHATTER.format(number), thread="t"))["status"] == "succeeded"


async def bytes_stored(project):
    database = (await project.engine()).store.database
    rows = [row for table in await describe_tables(database) for row in await database.scan(f"SELECT * FROM {table}")]
    return sum(len(cell) if isinstance(cell, str | bytes) else 8 for row in rows for cell in row)


@pytest.mark.heavy
@pytest.mark.timeout(900)
async def test_a_thousand_turns_stay_in_budget_keep_a_constraint_and_grow_linearly(shop):
    def reply(request):
        assert estimate_request(request.messages, request.tools) <= 0.6 * 8000
        assert any("Never ship by air" in message["content"] for message in request.messages)
        asked = [each["id"] for message in request.messages for each in message.get("tool_calls", ())]
        assert asked == [message["tool_call_id"] for message in request.messages if message["role"] == "tool"]
        shop.model.requests.clear()
        if not is_the_agents(request):
            return f"A summary that forgets everything, number {next(summaries)}. " * 20
        return call("find_order", order_id=request.prompt[:9]) if request.prompt.startswith("Order") else "Noted."

    summaries, stored = itertools.count(), {}
    shop.define(reply, keys=KEYWORDS, context_window=8000)
    for turn in range(1, 1001):
        text = f"{'Turn' if turn % 3 else 'Order'} {turn} " + " ".join(f"w{turn * n % 997}" for n in range(15))
        run = await shop.say("Never ship by air." if turn == 1 else text, thread="t")
        assert (run["error"], run["output"]) == (None, "Noted.")
        if turn in (100, 1000):
            stored[turn] = await bytes_stored(shop.project)
    print(f"bytes stored: {stored}, {stored[1000] / stored[100]:.2f}x")
    assert next(summaries) > 20 and stored[1000] <= 12 * stored[100]


async def test_the_prefix_changes_only_at_a_compaction_and_each_request_records_its_budget(shop):
    shop.define(answering(), keys=KEYWORDS, context_window=2000)
    await chatter(shop, 30)
    pairs = [pair for pair in itertools.pairwise(shop.model.requests) if all(map(is_the_agents, pair))]
    assert 20 < len(pairs) < 29
    assert all(later.messages[: len(earlier.messages)] == earlier.messages for earlier, later in pairs)
    events = await shop.project.events(await shop.say(thread="t"), "step.done")
    [spent] = [event.data["detail"]["context"] for event in events if event.path == "turn#1"]
    last = shop.model.requests[-1]
    assert spent["used"] == sum(spent["parts"].values()) == estimate_request(last.messages, last.tools)
    assert spent["budget"] == 1200 and spent["parts"]["summaries"] > 0 and spent["blocks"]["archived"] > 0


async def test_a_later_constraint_is_extracted_before_its_message_leaves(shop):
    def summarise(request):
        is_extraction = request.messages[0]["content"].startswith("List the goals")
        return "They talked." if not is_extraction else "Pay in yen" if "I pay in yen" in request.prompt else "NONE"

    shop.define(answering(summarise), keys=KEYWORDS + "\nrecall = 0", context_window=2000)
    await chatter(shop, 2)
    await shop.say("I pay in yen", thread="t")
    await chatter(shop, 25)
    assert "I pay in yen" not in shop.text() and "Pay in yen" in shop.model.requests[-1].messages[1]["content"]


async def test_a_summariser_that_answers_429_changes_nothing(shop, caplog):
    throttled = True

    def summarise(request):
        return hames.ModelError("429 Too Many Requests", code="throttled") if throttled else "They talked."

    shop.define(answering(summarise), keys=KEYWORDS, context_window=2000, retries=0)
    await chatter(shop, 15)
    assert all(CHATTER.format(number) in shop.text() for number in range(15))
    assert "429" not in shop.text() and "could not summarise" in caplog.text
    await chatter(shop, 25)
    assert estimate_request(shop.model.requests[-1].messages, shop.model.requests[-1].tools) <= 1200
    throttled, failed = False, len(shop.model.requests)
    await shop.say(thread="t")
    assert CHATTER.format(1) in shop.text(failed) and "They talked." in shop.text()


async def test_one_long_turn_keeps_its_task_in_view(shop):
    steps = itertools.count()

    def reply(request):
        step = next(steps) if is_the_agents(request) else None
        return "Summary." if step is None else call("find_order", order_id=f"A{step}") if 0 < step < 40 else "Done."

    shop.define(reply, keys=f"max_steps = 50\n{KEYWORDS}", context_window=2000)
    await shop.say("Hello", thread="t")
    assert (await shop.say("Audit every order", thread="t"))["output"] == "Done."
    assert all(
        "Audit every order" in shop.text(index)
        for index, request in enumerate(shop.model.requests)
        if index and is_the_agents(request)
    )


async def recalled(shop, fact, question, keys):
    shop.define(answering(), keys=keys, context_window=2400)
    await chatter(shop, 1)
    await shop.say(fact, thread="t")
    await chatter(shop, 20)
    assert fact not in shop.text()
    events = await shop.project.events(await shop.say(question, thread="t"), "step.done")
    return fact in shop.text(), next(
        event.data["detail"]["search"] for event in events if event.data["type"] == "recall"
    )


@pytest.mark.parametrize(
    ("fact", "question"),
    [("The locker's code is 4471.", "What opens the lockers?"), ("我的储物柜密码是4471。", "储物柜怎么开？")],
)
async def test_what_has_left_the_window_is_recalled_by_keywords(shop, fact, question):
    assert (await recalled(shop, fact, question, KEYWORDS))[0]


@pytest.mark.heavy
async def test_it_is_recalled_by_meaning_with_no_word_in_common(shop):
    only_the_best = "context = { recall = 1 }"  # By default there is room for most of so short a thread.
    found = await recalled(
        shop, "I am allergic to peanuts.", "Which foods could give me a bad reaction?", only_the_best
    )
    assert found == (True, "keywords and vectors")


async def test_with_no_embedding_model_it_says_so_and_uses_keywords(shop, monkeypatch, caplog):
    def fetch(name):
        raise OSError("no route to the hub")

    monkeypatch.setattr("hames.retrieval.embedder._fetch", fetch)
    monkeypatch.setattr(embedder, "_load", embedder._load.__wrapped__)
    found, how = await recalled(shop, "The locker's code is 4471.", "What opens the lockers?", "")
    assert found and how.startswith("keywords only") and "no route to the hub" in how and "keywords only" in caplog.text


async def test_a_huge_result_can_be_paged_through_even_in_a_later_turn(shop):
    text = "".join(f"line {number}, 第{number}行\n" for number in range(400))
    shop.project.objects.append(hames.tool(name="dump", effect="read")(lambda: text))
    pages = []

    def reply(request):
        if not is_the_agents(request):
            return "Summary."
        if request.prompt == "Fetch":
            return call("dump")
        if request.messages[-1]["role"] == "tool":
            pages.append(request.prompt)
        more = re.search(r'handle "(.+)" and offset (\d+)', pages[-1])
        if not more or (len(pages) == 1 and request.prompt != "Read on"):
            return "Enough."
        assert "read_result" in [tool["name"] for tool in request.tools]
        return call("read_result", handle=more[1], offset=int(more[2]))

    shop.define(reply, tools=["dump"], keys=f"max_steps = 50\n{KEYWORDS}", context_window=4000)
    await shop.say("Fetch", thread="t")
    assert (await shop.say("Read on", thread="t"))["error"] is None
    assert len(pages) > 5 and "".join(each.partition("\n[Characters")[0] for each in pages) == text


async def test_a_message_larger_than_the_window_becomes_a_preview(shop):
    shop.define(call("read_result", handle="0.0", offset=49_990), answering(), keys=KEYWORDS, context_window=4000)
    assert (await shop.say("word " * 9998 + "the end..."))["status"] == "succeeded"
    assert shop.results() == ["the end..."]


async def test_instructions_that_leave_no_room_fail_with_the_cause(shop):
    shop.define(keys=f'[[stages]]\nname = "a"\ninstructions = "{"word " * 2000}"', context_window=2000)
    error = (await shop.say())["error"]
    assert error["code"] == "context_overflow" and "instructions" in error["message"]


def reading(pages, window):
    """A model that reads so many pages, and is never sent more than its share of `window`."""
    turns = itertools.count()

    def reply(request):
        assert estimate_request(request.messages, request.tools) <= 0.6 * window
        if not is_the_agents(request):
            return "They read pages."
        return call("page", number=window + turn) if (turn := next(turns)) < pages else "Done."

    return ScriptedModel(reply, context_window=window)


@pytest.fixture
def library(shop):
    shop.project.objects.append(hames.tool(name="page", effect="read")(lambda number: f"page {number} " * 150))
    shop.define(keys="max_steps = 60\n" + KEYWORDS, tools=["page", "refund"])
    return shop


@pytest.mark.parametrize("at", ["turn#1", "turn#15"])
async def test_a_fork_to_a_model_with_a_smaller_window_keeps_within_it(library, at):
    project = library.project
    project.models |= {"default": reading(20, 100_000), "small": reading(20, 4000), "tiny": reading(5, 3000)}
    run = await library.say()
    for model in ("small", "tiny"):  # The second is a fork of the first, at the turn where its window changed.
        run = await project.settle((await (await project.runs()).fork(run["id"], {"at": at, "model": model})).id)
        assert (run["output"], await library.replays(run)) == ("Done.", True)


async def test_a_parked_run_keeps_within_a_window_that_a_deploy_has_made_smaller(library):
    project = library.project
    reads = [call("page", number=number) for number in range(15)]
    project.models["default"] = ScriptedModel(*reads, call("refund", amount=500), context_window=100_000)
    run = await library.say()
    await project.restart()
    project.models["default"] = reading(5, 4000)
    run = await project.approve(run)
    assert (run["output"], library.calls, await library.replays(run)) == ("Done.", [("refund", 500)], True)
