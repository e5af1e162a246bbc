"""Email a sales report with a deck, using a model on this machine. It needs no key."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from hames.cli.command import Invocation, command
from hames.cli.examples import DEMO, find_example
from hames.cli.following import act_and_follow
from hames.extras import needs_extra
from hames.runs.interface import Runs

FOLDER = Path("hames-demo")


@command
async def main(
    call: Invocation,
    request: Annotated[
        str | None,
        typer.Argument(metavar="REQUEST", help='Such as "Send last month\'s sales by region to ops@example.com".'),
    ] = None,
) -> int:
    with needs_extra("demo", "The demo"):
        import pptx  # noqa: F401

    call = dataclasses.replace(call, folder=FOLDER if call.folder == Path() else call.folder)
    # An existing demo folder is used as it is, so that the user's changes are kept.
    if not (call.folder / "hames.toml").exists():
        find_example(DEMO).copy_to(call.folder)
    call.terminal.note(f"The demo is the project in {call.folder}; its README.md says what else to try.")

    async def start(runs: Runs) -> str:
        params = {} if request is None else {"request": request}
        run = await runs.start(DEMO, params)
        call.terminal.note(f"Run {run.id} of {run.name}", "bold")
        return run.id

    outbox = call.folder / "outbox"
    earlier = set(outbox.glob("*.eml"))
    code = await act_and_follow(call, start, call.folder / "report", starts=True)
    for email in set(outbox.glob("*.eml")) - earlier:
        call.terminal.note(f"The email is {email}")
    return code
