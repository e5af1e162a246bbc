import base64
import json

import pytest

import hames
from hames.evals.redaction import Redactor
from hames.testing import ScriptedModel, replay

call = ScriptedModel.call
NOTIFY = """
    dag: {name: notify}
    tasks:
      - {name: text, type: llm, prompt_template: "联系{{ params.to }}谢谢 {{ params }}"}
      - {name: send, type: tool, tool: send, args: {to: "{{ params.to }}", name: "{{ params.name }}"}}
"""


@pytest.fixture
def redacted(shop, project, tmp_path):
    """The text of a run's file, once it has replayed."""

    @hames.tool(effect="idempotent", key="{{ args.to }}")
    def send(to: str, name: str) -> str:
        return "sent"

    async def export(run, *rules):
        assert run["status"] == "succeeded"
        recording = Redactor(rules)(await shop.recording(run), "")
        (file := tmp_path / "run.json").write_text(text := json.dumps(recording.to_json()))
        replay(file, project.folder, include=project.objects, strict=True)
        return text

    project.objects.append(send)
    project.write({"workflows/notify.yaml": NOTIFY})
    return export


async def test_nothing_is_left_in_keys_numbers_or_text_without_spaces(shop, project, redacted):
    shop.script("Hello")
    params = {"to": "kim@example.org", "name": "Kim", "note": "Or:\nlee@example.org", "phone": 5551234567, "pin": 90817}
    text = await redacted(await project.run("notify", params), "email", r"\d{10}", "field:pin")
    assert not [word for word in ("kim@", "lee@", "5551234567", ": 90817") if word in text]


async def test_a_turn_of_a_conversation_replays_with_its_first_message_redacted(shop, project, redacted):
    shop.script("Hello.", call("find_order", id="A17"), "It has shipped.")
    await project.run("support", message="I am lee@example.org", thread="t")
    run = await project.run("support", message="Where is A17?", thread="t")
    text = await redacted(run, "email", "field:name", "field:amount", r"^\d{6}$")
    assert not [word for word in ("lee@", "kim@", "Kim Park") if word in text]
    [notes] = json.loads(text)["files"]
    assert b"I am redacted" in base64.b64decode(notes["base64"])


async def test_the_name_of_a_step_is_redacted_too(project, redacted):
    @hames.workflow
    async def greet(ctx, to: str):
        return await ctx.step(f"greet {to}", str.title, "hello", effect="read")

    project.objects.append(greet)
    assert "kim@" not in await redacted(await project.run("greet", {"to": "kim@example.org"}), "email")
