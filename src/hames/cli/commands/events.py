"""Show a run's journal. With --json, no event is shortened."""

from hames.cli.command import Invocation, RunArgument, client_command
from hames.cli.terminal import table


@client_command
async def main(call: Invocation, run: RunArgument) -> None:
    async with call.runs() as runs:
        events = await runs.events(run)
    rows = [(event["seq"], event["at"], event["kind"], event["path"], event["data"] or None) for event in events]
    text = None if call.terminal.json else table([("SEQ", "TIME", "KIND", "PATH", "DATA"), *rows])
    call.terminal.result(events, text)
