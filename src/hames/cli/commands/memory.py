"""List, add and delete what agents remember about a user."""

from typing import Annotated

import typer

from hames.cli.command import Invocation, client_command
from hames.errors import NotFound

app = typer.Typer()

UserArgument = Annotated[str, typer.Argument(metavar="USER", help="Whose memory.")]


@app.command("list")
@client_command
async def list_facts(call: Invocation, user: UserArgument) -> None:
    """List the facts, oldest first."""
    async with call.runs() as runs:
        facts = await runs.retrieval.facts(user)
    call.terminal.result(facts, "\n".join(f"{fact['id']}  {fact['at'][:10]}  {fact['text']}" for fact in facts))
    if not facts:
        call.terminal.note(f"Nothing is remembered about {user}.")


@app.command()
@client_command
async def add(
    call: Invocation,
    user: UserArgument,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The fact.")],
    replaces: Annotated[list[str] | None, typer.Option(metavar="ID", help="A fact that no longer holds.")] = None,
) -> None:
    """Remember a fact."""
    async with call.runs() if call.url else call.local_runs(makes_store=True) as runs:
        fact = await runs.retrieval.remember(user, text, replaces or ())
    call.terminal.result(fact, f"Remembered as {fact['id']}.")


@app.command()
@client_command
async def forget(
    call: Invocation, user: UserArgument, fact: Annotated[str, typer.Argument(metavar="ID", help="Its id or its text.")]
) -> None:
    """Delete a fact."""
    async with call.runs() as runs:
        if not await runs.retrieval.forget(user, fact):
            raise NotFound(f"{user}'s memory has no fact {fact!r}")
    call.terminal.result({"forgotten": True}, "It is forgotten.")
