import gc

import pytest

from hames.errors import DefinitionError, Forbidden, UsageError
from hames.kernel.run import ActiveRun
from hames.runs.caller import local_caller

APPROVED = """
    [dag]
    name = "note"
    output = "{{ say }}"

    [[tasks]]
    name = "say"
    type = "tool"
    tool = "echo"
    args = { text = "first" }
    approval = true
"""
ECHO = """
    import hames

    @hames.tool(effect="read", permission="notes:write")
    def echo(text: str) -> str:
        return text
"""
ROLES = '[roles.clerk]\npermissions = ["run:note", "notes:*"]'


@pytest.fixture(autouse=True)
def files(project):
    project.write({"workflows/note.toml": APPROVED, "tools/echo.py": ECHO, "hames.toml": ROLES})


@pytest.mark.parametrize("edited", [APPROVED.replace("first", "second"), "not [toml"])
async def test_a_run_finishes_on_the_files_that_it_started_with(project, edited):
    run = await project.run("note")
    project.write({"workflows/note.toml": edited})
    await project.restart()
    assert (await project.approve(run))["output"] == "first"


async def test_a_run_whose_python_tool_has_gone_is_blocked_until_it_is_back(project):
    run = await project.run("note")
    project.write({"tools/echo.py": "def broken(:"})
    await project.restart()
    blocked = await project.approve(run)
    assert blocked["status"] == "blocked"
    assert "echo" in blocked["waits"][-1]["message"]
    project.write({"tools/echo.py": ECHO})
    await project.restart()
    assert (await project.retry(run))["output"] == "first"


async def test_a_run_loses_the_permissions_that_its_starter_lost(project):
    engine = await project.engine()
    run = await project.run("note", caller=local_caller(engine.settings, "ana", ["clerk"]))
    project.write({"hames.toml": '[roles.clerk]\npermissions = ["run:other"]'})
    await engine.reload()
    failed = await project.approve(run)
    assert failed["status"] == "failed"
    assert "notes:write" in failed["error"]["message"]
    with pytest.raises(Forbidden, match="run:note"):
        await project.start("note", caller=local_caller(engine.settings, "ana", ["clerk"]))


async def test_broken_python_and_broken_files_are_reported_together(project):
    project.write({"tools/bad.py": "import hames\nimport no_such_module", "workflows/other.toml": "[dag]\nnme = 1"})
    with pytest.raises(DefinitionError) as raised:
        await project.run("note")
    assert "tools/bad.py: line 2: ModuleNotFoundError" in str(raised.value)
    assert "workflows/other.toml" in str(raised.value)


async def test_a_reload_picks_up_python_and_keeps_the_last_good_catalog(project):
    engine = await project.engine()
    await engine.catalog()
    project.write({"tools/echo.py": ECHO.replace("return text", "return text.upper()")})
    await engine.reload()
    project.write({"tools/echo.py": "def broken(:"})
    with pytest.raises(DefinitionError, match=r"echo\.py: line 1: SyntaxError"):
        await engine.reload()
    assert (await project.approve(await project.run("note")))["output"] == "FIRST"


async def test_python_files_import_each_other_and_may_have_a_bom(project):
    source = (
        "import hames\r\nfrom ._words import GREETING\r\nfrom ..tools.echo import echo\r\n\r\n"
        "@hames.workflow\r\nasync def greet(ctx):\r\n    return await ctx.tool(echo, {'text': GREETING})\r\n"
    )
    project.write({"workflows/greet.py": source.encode("utf-8-sig"), "workflows/_words.py": "GREETING = '你好'"})
    assert (await project.run("greet"))["output"] == "你好"


async def test_a_message_for_a_workflow_is_refused_and_not_dropped(project):
    with pytest.raises(UsageError, match="no message"):
        await project.start("note", message="Hello")


async def test_runs_that_park_or_end_are_freed_without_the_collector(project):
    tasks = '[{name = "go", type = "wait"}, {name = "one", type = "value", value = 1}]'
    project.write({"workflows/waits.toml": f'dag = {{name = "waits"}}\ntasks = {tasks}'})
    gc.collect()
    gc.disable()
    try:
        before = sum(isinstance(each, ActiveRun) for each in gc.get_objects())
        for _ in range(10):
            run = await project.run("waits")
            assert (await project.signal(run, "go", 1))["status"] == "succeeded"
        # The store's writer may still hold the context of the latest.
        assert sum(isinstance(each, ActiveRun) for each in gc.get_objects()) <= before + 1
    finally:
        gc.enable()
