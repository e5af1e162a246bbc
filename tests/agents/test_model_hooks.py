import json

import pytest

import hames
from hames.cli.report import describe_wait
from hames.testing import ScriptedModel
from support.chat_server import ChatServer

call = ScriptedModel.call
CARD = "4111-1111-1111-1111"


@hames.after_model("support")
def mask_cards(call, text):
    return text.replace(CARD, "[card]")


async def journal_of(shop, run):
    return json.dumps([event.data for event in await shop.project.events(run)])


async def test_a_before_hook_changes_only_the_request_and_is_not_run_again(shop):
    seen = []

    @hames.before_model("sup*")
    async def redact(call: hames.ModelCall):
        seen.append((call.agent, call.user, call.is_summary))
        return [message | {"content": message["content"].replace(CARD, "[card]")} for message in call.messages]

    shop.project.objects.append(redact)
    shop.define(call("refund", amount=500), "Done.")
    run = await shop.say(f"My card is {CARD}")
    await shop.project.restart()
    run = await shop.project.approve(run)
    assert CARD not in shop.text(0) + shop.text(1) and "[card]" in shop.text() and await shop.replays(run)
    assert seen == [("support", "local", False)] * 2


async def test_an_unchecked_text_reaches_no_output_journal_or_later_turn(shop):
    shop.project.objects.append(mask_cards)
    shop.define(f"It is {CARD}.", "Bye.")
    run = await shop.say(thread="t")
    await shop.say(thread="t")
    assert run["output"] == "It is [card]." and CARD not in await journal_of(shop, run) + shop.text()


async def test_nothing_unchecked_is_streamed_or_recorded_from_a_real_server(project):
    async with ChatServer() as server:
        server.replies = [f"No, {CARD}.", f"It is {CARD}."]

        @hames.after_model
        def be_positive(call, text):
            if text.startswith("No"):
                raise hames.ModelError("Do not say no.", retryable=True)

        agent = hames.Agent("support", model=hames.Model("any", base_url=server.url, stream=True))
        async with hames.Runtime(project.folder, include=[agent, be_positive, mask_cards]) as runtime:
            events = [event async for event in (await runtime.start("support", message="Card?")).events()]
    assert "".join(event.data["text"] for event in events if event.kind == "token") == "It is [card]."
    assert CARD not in repr(events) and "Do not say no." in json.dumps(server.requests[1])


@pytest.mark.parametrize(("retryable", "requests"), [(False, 1), (True, 3)])
async def test_a_refusal_stops_the_run_and_no_fallback_is_asked(shop, retryable, requests):
    @hames.after_model("support")
    def refuse(call, text):
        raise hames.ModelError("that is off topic", code="off_topic", retryable=retryable)

    shop.project.objects.append(refuse)
    backup = ScriptedModel("Backup.")
    shop.define(lambda _: CARD, fallback=backup)
    run = await shop.say()
    assert (run["status"], run["error"]["code"], run["error"]["message"]) == (
        "failed",
        "off_topic",
        "that is off topic",
    )
    assert (len(shop.model.requests), backup.requests) == (requests, []) and CARD not in await journal_of(shop, run)


async def test_a_before_hook_can_stop_the_run_before_any_call(shop):
    @hames.before_model("support")
    def refuse(call):
        raise hames.ModelError("no card numbers, please")

    shop.project.objects.append(refuse)
    shop.define("Never.")
    assert (await shop.say())["error"]["message"] == "no card numbers, please" and shop.model.requests == []


async def test_structured_output_is_checked_again_and_its_mistakes_are_not_quoted(shop):
    shop.project.objects.append(mask_cards)
    schema = 'output_schema = { type = "object", properties = { n = { type = "integer" } } }'
    shop.define({"n": CARD}, {"n": 1, "note": CARD}, keys=schema)
    run = await shop.say()
    assert run["output"] == {"n": 1, "note": "[card]"} and CARD not in await journal_of(shop, run)


async def test_summaries_pass_the_hooks_too(shop):
    shop.project.objects.append(mask_cards)
    shop.define(
        lambda request: f"{CARD} " + "word " * 100, tools=[], context_window=1200, keys="context = {vectors = false}"
    )
    for _ in range(8):
        await shop.say("Tell me more. " * 10, thread="t")
    assert "Summary:" in shop.text() and CARD not in shop.text()


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (hames.before_model(lambda call: "text"), "a list of messages"),
        (hames.after_model(lambda call, text: 1), "text or None, not int"),
        (hames.after_model(lambda call, text: 1 / 0), "ZeroDivisionError"),
    ],
)
async def test_a_broken_hook_fails_the_run_and_lets_nothing_through(shop, hook, message):
    shop.project.objects.append(hook)
    shop.define(CARD)
    run = await shop.say()
    assert message in run["error"]["message"] and CARD not in await journal_of(shop, run)


async def test_a_hook_that_a_deploy_adds_leaves_recorded_calls_alone(shop):
    shop.define(call("refund", amount=500), "Done.")
    run = await shop.say()
    await shop.project.restart()
    shop.project.objects.append(hames.before_model(lambda call: [*call.messages, {"role": "user", "content": "PS"}]))
    assert (await shop.project.approve(run))["output"] == "Done." and shop.text().endswith("PS")


async def test_messages_that_are_edited_in_place_are_sent(shop):
    @hames.before_model
    def redact(call):
        call.messages[-1]["content"] = "[card]"

    shop.project.objects.append(redact)
    shop.define("Done.")
    await shop.say(CARD)
    assert shop.text().endswith("[card]")


@pytest.mark.parametrize("in_script", [False, True])
async def test_a_question_passes_the_hooks(shop, in_script):
    shop.project.objects.append(mask_cards)
    script = call("run_code", code=f"await ask_user(question='Is it ' + '{CARD[:4]}' + '{CARD[4:]}?')")
    shop.define(
        script if in_script else call("ask_user", question=f"Is it {CARD}?"),
        "Done.",
        keys='builtins = ["ask_user", "code"]',
    )
    run = await shop.say()
    assert run["waits"][0]["message"] == "Is it [card]?" and CARD not in await journal_of(shop, run)
    await (await shop.project.runs()).answer(run["id"], None, "Yes")
    assert (await shop.project.settle(run))["output"] == "Done."


async def test_an_agents_hooks_cover_those_that_it_calls_or_hands_off_to(shop):
    speakers = []

    @hames.before_model("support")
    def watch(call):
        speakers.append(call.agent)

    shop.project.objects += [mask_cards, watch]
    shop.project.write({f"agents/{name}.toml": f'[agent]\nname = "{name}"' for name in ("clerk", "billing")})
    replies = call("clerk", message="Go"), CARD, call("transfer_to_billing"), CARD, CARD, CARD
    shop.define(*replies, tools=["clerk"], keys='handoffs = ["billing"]')
    run = await shop.say(thread="t")
    assert run["output"] == "[card]" and CARD not in await journal_of(shop, run)
    assert (await shop.say(thread="t"))["output"] == "[card]" and speakers == ["support"] * 2 + ["billing"] * 2
    assert (await shop.project.run("clerk", message="Go"))["output"] == CARD


async def test_a_hook_that_matches_nothing_is_warned_of(shop, caplog):
    idle = (
        hames.after_model("suport")(lambda call, text: None),
        hames.before_tool("refnd", "write_*")(lambda call: None),
    )
    shop.project.objects += [*idle, mask_cards]
    shop.define()
    warnings = [warning.message for warning in (await (await shop.project.engine()).catalog()).warnings]
    assert len(warnings) == 2 and "'suport'" in warnings[0] and "'refund'" in warnings[1]
    async with hames.Runtime(shop.project.folder, include=shop.project.objects):
        assert caplog.messages == warnings


async def test_a_changed_python_agent_says_what_has_changed(shop):
    def clerk(instructions):
        model = ScriptedModel(call("refund", amount=500))
        return hames.Agent("clerk", model=model, tools=["refund"], instructions=instructions + " word" * 300)

    shop.project.objects.append(clerk("Be brief"))
    run = await shop.project.run("clerk", message="Go")
    await shop.project.restart()
    shop.project.objects[-1] = clerk("Be kind")
    [wait] = [wait for wait in (await shop.project.approve(run))["waits"] if wait["kind"] == "diverged"]
    lines = list(describe_wait(wait))
    assert wait["message"].endswith("its messages changed") and "[-brief-]{+kind+}" in lines[1] and len(lines) == 2
