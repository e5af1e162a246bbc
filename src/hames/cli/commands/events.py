"""Show a run's journal. With --json, no event is shortened."""

from hames.cli.command import RunArgument, client_command
from hames.cli.invocation import Invocation
from hames.cli.terminal import table


@client_command
async def main(call: Invocation, run: RunArgument) -> None:
    async with call.runs() as runs:
        events = await runs.events(run)
    rows = [(event["seq"], event["at"], event["kind"], event["path"], event["data"] or None) for event in events]
    call.terminal.result(
        events, None if call.terminal.json else table([("SEQ", "TIME", "KIND", "PATH", "DATA"), *rows])
    )
