"""List, read, search, import and delete conversations."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from hames.cli.bulk import confirmed
from hames.cli.command import Invocation, YesOption, client_command
from hames.cli.exit_codes import FAILED
from hames.cli.terminal import counted, table
from hames.cli.values import parse_json
from hames.runs.interface import ThreadMessage

app = typer.Typer()

ThreadArgument = Annotated[str, typer.Argument(metavar="THREAD", help="The thread's id.")]


@app.command("list")
@client_command
async def list_threads(call: Invocation) -> None:
    """List threads with their owners; with --user, only that user's."""
    async with call.runs() as runs:
        found = [thread async for thread in runs.threads.find_all(call.user)]
    rows = [(thread["id"], thread["user"]) for thread in found]
    call.terminal.result(found, table([("ID", "USER"), *rows]) if found else "")
    if not found:
        call.terminal.note("There are no threads.")


@app.command()
@client_command
async def show(call: Invocation, thread: ThreadArgument) -> None:
    """Show a thread's messages. With --json they are in the form that `import` takes."""
    async with call.runs() as runs:
        _print(call, await runs.threads.messages(thread), f"Thread {thread} has no messages.")


@app.command()
@client_command
async def search(
    call: Invocation,
    thread: ThreadArgument,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="What to look for.")],
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="At most this many.")] = 10,
) -> None:
    """Show the messages that an agent would recall for TEXT, best first."""
    async with call.runs() as runs:
        _print(call, await runs.threads.search(thread, text, limit), "No message matches.")


@app.command("import")
@client_command
async def import_messages(
    call: Invocation,
    thread: ThreadArgument,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A JSON list of {role, content, name, at}.")],
) -> None:
    """Add history for the thread's next turn to remember. A new thread becomes --user's."""
    messages = parse_json(f"@{file}", str(file))
    async with call.runs() if call.url else call.local_runs(makes_store=True) as runs:
        await runs.threads.append(thread, messages)
    call.terminal.result(
        {"id": thread, "imported": len(messages)}, f"Added {counted(len(messages), 'message')} to thread {thread}."
    )


@app.command()
@client_command
async def delete(call: Invocation, thread: ThreadArgument, yes: YesOption = False) -> int:
    """Erase a thread and its runs, for good."""
    if not await confirmed(call, f"Erase thread {thread} and all its runs?", yes=yes):
        return FAILED
    async with call.runs() as runs:
        await runs.threads.delete(thread)
    call.terminal.result({"id": thread}, f"Thread {thread} is gone.")
    return 0


def _print(call: Invocation, messages: Sequence[ThreadMessage], if_none: str) -> None:
    paragraphs = (f"{each['index']}. {each.get('name', each['role'])}: {each['content']}" for each in messages)
    call.terminal.result(messages, "\n\n".join(paragraphs))
    if not messages:
        call.terminal.note(if_none)
