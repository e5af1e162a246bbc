"""Index and search the project's folders of documents."""

import time
from contextlib import AbstractAsyncContextManager
from typing import Annotated

import typer

from hames.cli.command import Invocation, client_command
from hames.cli.terminal import counted
from hames.errors import UsageError
from hames.retrieval.results import Found, IndexReport
from hames.runs.interface import Runs

PLAIN_PROGRESS_EVERY_S = 5

app = typer.Typer()


@app.command()
@client_command
async def index(
    call: Invocation,
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="By default, all of them.")] = None,
) -> None:
    """Bring knowledge bases up to date with their folders. Files that cannot be read are named."""
    terminal, reports, shown_at = call.terminal, {}, time.monotonic()

    def show(report: IndexReport) -> None:
        nonlocal shown_at
        line = f"{name}: {report['checked']:,} of {counted(report['files'], 'file')} read"
        line += f", {counted(report['to_embed'], 'passage')} to embed" if report["to_embed"] else ""
        if terminal.is_live:
            terminal.status(line)
        elif time.monotonic() - shown_at > PLAIN_PROGRESS_EVERY_S:
            terminal.note(line)
            shown_at = time.monotonic()

    async with _runs(call) as runs:
        if not (names := names or await runs.retrieval.bases()):
            raise UsageError('there is no knowledge base; add [knowledge.NAME] with path = "FOLDER" to hames.toml')
        for name in names:
            report = reports[name] = await runs.retrieval.index(name, show)
            terminal.status("")
            for each in report["unreadable"]:
                terminal.note(f"warning: {name} lacks {each['source']}: {each['reason']}", "yellow")
            if skipped := report["skipped"]:
                more = f" and {len(skipped) - 5:,} more" if len(skipped) > 5 else ""
                terminal.note(f"{name} skips files of other kinds: {', '.join(skipped[:5])}{more}", "dim")
    terminal.result(reports, "\n".join(f"{name}: {_summary(report)}" for name, report in reports.items()))


@app.command()
@client_command
async def search(
    call: Invocation,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The knowledge base.")],
    text: Annotated[str, typer.Argument(metavar="TEXT", help="What to look for.")],
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="At most this many.")] = 5,
) -> None:
    """Show the passages that an agent would find for TEXT, best first."""
    async with _runs(call) as runs:
        found = await runs.retrieval.search(name, text, limit)
    call.terminal.result(found, "\n\n".join(map(_describe, found)))
    if not found:
        call.terminal.note("No passage matches.")


def _runs(call: Invocation) -> AbstractAsyncContextManager[Runs]:
    from hames.definitions.settings import load_settings

    return call.runs() if call.url else call.local_runs(makes_store=bool(load_settings(call.folder).knowledge))


def _summary(report: IndexReport) -> str:
    sizes = f"{counted(report['files'], 'file')}, {counted(report['passages'], 'passage')}"
    changes = f"{report['indexed']:,} indexed, {report['removed']:,} removed"
    return f"{sizes}; {changes}, {len(report['unreadable']):,} unreadable"


def _describe(passage: Found) -> str:
    place = [f"[{passage['id']}]", passage["page"] and f"page {passage['page']}", passage["heading"]]
    return f"{' '.join(str(part) for part in place if part)}\n{passage['text']}"
