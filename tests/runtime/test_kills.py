"""A real process is killed around an effect of each class, and a ledger outside it counts what happened."""

import signal
import subprocess
import sys

import pytest

from hames.runs.following import settle
from hames.runs.views import view
from support.payments import Ledger

POINTS = ["/before", "received", "applied", "/after"]

WORKFLOW = """
    [dag]
    name = "pay"
    output = "{{ charge.paid }}"

    [[tasks]]
    name = "before"
    type = "tool"
    tool = "before"

    [[tasks]]
    name = "charge"
    type = "tool"
    tool = "charge"
    args = { amount = 5 }
    depends_on = ["before"]

    [[tasks]]
    name = "after"
    type = "tool"
    tool = "after"
    depends_on = ["charge"]
"""

SCRIPT = """
    import asyncio, json, sys, urllib.request
    import hames

    def post(path, keyed=False):
        headers = {"Idempotency-Key": hames.idempotency_key()} if keyed else {}
        return json.load(urllib.request.urlopen(urllib.request.Request(sys.argv[1] + path, b"{}", headers)))

    @hames.workflow
    async def pay(ctx, effect):
        await ctx.step("before", post, "/before", effect="read")
        paid = await ctx.step("charge", post, "/charge" if effect == "once" else "/charge-once", True, effect=effect)
        await ctx.step("after", post, "/after", effect="read")
        return paid["paid"]

    async def main():
        async with hames.Runtime(".") as runtime:
            try:
                print(await runtime.run(pay, {"effect": sys.argv[2]}, id="run"))
            except hames.RunError as error:
                print(error.run["waits"][0]["kind"])

    asyncio.run(main())
"""


def kill_at_the_hold(ledger, command, folder):
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            assert ledger.reached.wait(60)
        finally:
            process.send_signal(signal.SIGKILL)
    ledger.release.set()


async def kill_and_resume(project, ledger, path, charge):
    files = {
        f"tools/{name}.toml": f'name = "{name}"\nendpoint = "{ledger.url}/{name}"\neffect = "read"'
        for name in ("before", "after", "find")
    }
    files["tools/charge.toml"] = f'name = "charge"\nendpoint = "{ledger.url}{path}"\n{charge}'
    project.write(files | {"workflows/pay.toml": WORKFLOW})
    kill_at_the_hold(ledger, project.command("run", "pay", "--id", "run"), project.folder)
    engine = await project.engine()
    return await view(engine, await settle(engine, await project.record("run")))


def sent_to(ledger, path):
    return [key for asked, key in ledger.requests if asked == path]


@pytest.mark.parametrize("point", POINTS)
async def test_a_read_is_tried_again_only_if_it_had_not_finished(project, point):
    with Ledger(point) as ledger:
        resumed = await kill_and_resume(project, ledger, "/charge", 'effect = "read"')
    assert resumed["output"] is True
    assert len(sent_to(ledger, "/charge")) == (2 if point in ("received", "applied") else 1)
    assert len(sent_to(ledger, "/before")) == (2 if point == "/before" else 1)


@pytest.mark.parametrize("point", POINTS)
async def test_an_idempotent_effect_is_sent_again_with_its_key(project, point):
    with Ledger(point) as ledger:
        resumed = await kill_and_resume(project, ledger, "/charge-once", 'effect = "idempotent"')
    assert resumed["output"] is True
    assert len(ledger.charges) == len(set(sent_to(ledger, "/charge-once"))) == 1


@pytest.mark.parametrize("point", POINTS)
async def test_a_once_effect_is_reconciled(project, point):
    with Ledger(point) as ledger:
        resumed = await kill_and_resume(project, ledger, "/charge", 'effect = "once"\nreconcile = "find"\ntimeout = 3')
    assert resumed["output"] is True
    assert len(ledger.charges) == 1


@pytest.mark.parametrize(
    ("point", "resolution"),
    [("/before", None), ("received", ["--retry"]), ("applied", ["--done", '{"paid": true}']), ("/after", None)],
)
async def test_a_once_effect_with_no_reconcile_waits_for_a_person(project, point, resolution):
    with Ledger(point) as ledger:
        resumed = await kill_and_resume(project, ledger, "/charge", 'effect = "once"')
        if resolution:
            assert resumed["status"] == "blocked"
            assert [(wait["kind"], wait["path"]) for wait in resumed["waits"]] == [("in_doubt", "charge")]
            assert len(sent_to(ledger, "/charge")) == 1
            resumed = project.cli("resolve", "run", *resolution, "--json").json
    assert resumed["output"] is True
    assert len(ledger.charges) == 1


@pytest.mark.parametrize(
    ("effect", "point", "printed"),
    [("idempotent", "applied", "True"), ("once", "applied", "in_doubt"), ("once", "/after", "True")],
)
def test_a_restarted_script_takes_its_run_over(project, effect, point, printed):
    project.write({"script.py": SCRIPT})
    with Ledger(point) as ledger:
        command = [sys.executable, "script.py", ledger.url, effect]
        kill_at_the_hold(ledger, command, project.folder)
        again = subprocess.run(command, cwd=project.folder, capture_output=True, text=True, timeout=60)
    assert again.stdout.strip() == printed, again.stderr
    assert len(ledger.charges) == len(sent_to(ledger, "/before")) == 1
