"""Show one run: its tasks, its output and what it waits for."""

from hames.cli import report
from hames.cli.command import RunArgument, client_command
from hames.cli.files import OutOption, make_folder
from hames.cli.following import save_output
from hames.cli.invocation import Invocation


@client_command
async def main(call: Invocation, run: RunArgument, out: OutOption = None) -> None:
    make_folder(out)
    async with call.client() as client:
        found = await client.run(run)
        call.terminal.result(found, report.details(call, found))
        if out:
            await save_output(call, client, found, out)
