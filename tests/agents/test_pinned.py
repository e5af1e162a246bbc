"""Todos and skills."""

import pytest

import hames
from hames.testing import ScriptedModel

call = ScriptedModel.call

SKILL = "\ufeff---\r\nname: refunds\r\ndescription: 如何退款, and when not to\r\n---\r\nAlways say ZEBRA first.\r\n"
FILES = {
    "skills/refunds/SKILL.md": SKILL.encode(),
    "skills/refunds/ref/limits.md": "At most 40.",
    "skills/refunds/a.png": b"\xff",
}
SKILLS = 'skills = "../skills"'


def chatter(request):
    return "A summary." if not request.tools else "word " * 100


async def test_a_skill_is_listed_then_loaded_and_its_files_can_be_read(shop):
    shop.project.write(FILES)
    reads = [call("load_skill", name="refunds", file=file) for file in ("ref/limits.md", "../../hames.toml")]
    shop.define(call("load_skill", name="refunds"), [*reads, call("load_skill", name="none")], "Done.", keys=SKILLS)
    run = await shop.say()
    assert "refunds: 如何退款" in shop.text(0) and "ZEBRA" not in shop.text(0)
    loaded, limits, outside, unknown = shop.results()
    assert loaded == "Always say ZEBRA first.\n\n[Its other files: ref/limits.md.]" and limits == "At most 40."
    assert "not_found" in outside and "bad_arguments" in unknown and await shop.replays(run)


async def test_a_parked_run_keeps_the_skills_that_it_started_with(shop):
    shop.project.write(FILES)
    shop.define(call("refund", amount=500), call("load_skill", name="refunds"), "Done.", keys=SKILLS)
    run = await shop.say()
    shop.project.write({"skills/refunds/SKILL.md": SKILL.replace("ZEBRA", "OKAPI").encode()})
    await shop.project.restart()
    await shop.project.approve(run)
    assert "ZEBRA" in shop.results()[-1]


async def test_todos_and_skills_stay_pinned_through_compaction_and_turns(shop):
    shop.project.write(FILES)
    todos = [[{"content": "Feed the llama", "status": status}] for status in ("pending", "in_progress")]
    first = [call("write_todos", todos=todos[0]), call("load_skill", name="refunds")]
    keys = f'{SKILLS}\nbuiltins = ["todos"]\ncontext = {{ recall = 0 }}'
    shop.define(first, call("write_todos", todos=todos[1]), chatter, tools=[], keys=keys, context_window=2000)
    for _ in range(10):
        run = await shop.say("Tell me more. " * 10, thread="t")
    assert "Summary:" in shop.text() and shop.results() == [] and await shop.replays(run)
    assert "- [in_progress] Feed the llama" in shop.text() and shop.text().count("ZEBRA") == 1


async def test_a_huge_skill_cannot_crowd_out_the_conversation(shop):
    shop.project.write({"skills/refunds/SKILL.md": (SKILL + "rule " * 5000).encode()})
    shop.define(
        call("load_skill", name="refunds"),
        chatter,
        tools=[],
        keys=f"{SKILLS}\ncontext = {{ recall = 0 }}",
        context_window=2000,
    )
    for number in range(8):
        assert (await shop.say(f"Question {number}", thread="t"))["status"] == "succeeded"
    assert "ZEBRA" in shop.text() and shop.text().endswith("Question 7")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "there is no folder with a SKILL.md in skills"),
        ("Just text", "must begin with a name and a description"),
        ("---\nname: a\n---\n", "needs a description"),
        ("---\nname: ../a\ndescription: b\n---\n", "needs a name"),
        ("---\nname: [\n---\n", "not valid YAML"),
    ],
)
async def test_a_broken_skill_is_named(shop, text, message):
    shop.project.write({"skills/a/SKILL.md": text} if text else {})
    shop.define(keys=SKILLS)
    with pytest.raises(hames.UsageError, match=message):
        await shop.say()


async def test_a_python_agent_takes_a_folder(project):
    project.write(FILES)
    model = ScriptedModel(call("load_skill", name="refunds"), lambda request: request.prompt)
    assert "ZEBRA" in (await hames.Agent("a", model=model, skills=project.folder / "skills").run("Go")).output
