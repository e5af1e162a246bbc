"""List tools with their health, call one, or search them as an agent would."""

from typing import Annotated

import typer

from hames.cli.command import IdOption, Invocation, OutOption, TagOption, client_command, command
from hames.cli.following import act_and_follow
from hames.cli.terminal import one_line, table
from hames.cli.values import parse_params
from hames.journal.values import Json, JsonObject, parse_tags
from hames.runs.interface import Runs

app = typer.Typer()


@app.command("list")
@client_command
async def list_tools(call: Invocation) -> None:
    """Show each tool's state, and the latency of its recent calls."""
    async with call.runs() as runs:
        tools = await runs.tools()
    heading = ("NAME", "VERSION", "KIND", "EFFECT", "STATE", "CALLS", "P50", "P95", "OK", "NOTE")
    call.terminal.result(tools, table([heading, *map(_row, tools)]) if tools else "")
    if not tools:
        call.terminal.note("There are no tools. They are defined in the project's tools folder.")


@app.command("call")
@client_command
async def call_tool(
    call: Invocation,
    name: Annotated[str, typer.Argument(metavar="NAME", help="A tool, as name or name@version.")],
    pairs: Annotated[
        list[str] | None, typer.Option("-p", "--param", metavar="K=V", help="An argument, or K=@FILE.")
    ] = None,
    params: Annotated[str | None, typer.Option(metavar="JSON", help="Arguments as an object, or @FILE.")] = None,
    id: IdOption = None,
    tag: TagOption = None,
    out: OutOption = None,
) -> int:
    """Call a tool once, as a run, with the usual checks. Its effect is real."""

    async def start(runs: Runs) -> str:
        args = parse_params(pairs or [], params, await runs.tool_schema(name) if pairs else None)
        return (await runs.call_tool(name, args, id=id, tags=parse_tags(tag, "="))).id

    return await act_and_follow(call, start, out, starts=True)


@app.command()
@command
async def search(
    call: Invocation,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="What a user might ask an agent.")],
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="At most this many.")] = 10,
) -> None:
    """Show which tools an agent would be given for TEXT."""
    from hames.agents.routing import search

    async with call.engine(makes_store=call.has_definitions) as engine:
        found = await search((await engine.catalog()).services.tools, text, limit, engine.retrieval)
    rows = [(tool.name, tool.group, one_line(tool.description, 80)) for tool in found]
    call.terminal.result(list(map(vars, found)), table([("NAME", "GROUP", "DESCRIPTION"), *rows]) if found else "")
    if not found:
        call.terminal.note("No tool matches.")


def _row(tool: JsonObject) -> list[Json]:
    row = [tool.get(key) for key in ("name", "version", "kind", "effect", "state", "calls")]
    if not tool.get("calls"):
        return [*row, None, None, None, tool["reason"]]
    return [*row, f"{tool['p50_ms']:.0f} ms", f"{tool['p95_ms']:.0f} ms", f"{tool['availability']:.0%}", tool["reason"]]
