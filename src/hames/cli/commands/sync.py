"""Send finished runs and their files to a central server."""

from typing import Annotated

import typer

from hames.cli.command import Invocation, command
from hames.cli.exit_codes import FAILED
from hames.cli.terminal import counted
from hames.definitions.base import check_url
from hames.definitions.settings import SyncSettings
from hames.errors import UsageError


@command
async def main(
    call: Invocation,
    url: Annotated[str | None, typer.Argument(metavar="URL", help="By default, url under [sync].")] = None,
    tenant: Annotated[str | None, typer.Option(metavar="T", help="The tenant of the local store.")] = None,
    again: Annotated[bool, typer.Option("--again", help="Also send what the server has acknowledged.")] = False,
) -> int:
    from hames.sync.sending import send_finished_runs

    async with call.existing_store() as (store, settings):
        chosen = _settings_for(url, settings.sync)
        chosen = chosen.model_copy(update={"tenant": tenant or chosen.tenant})
        report = await send_finished_runs(store, chosen, again=again, proxy=settings.egress.proxy)
    lines = [f"Sent {counted(report.sent, 'run')} to {chosen.url}."]
    lines += [f"Run {id} was not sent: {reason}" for id, reason in report.refused.items()]
    call.terminal.result({"sent": report.sent, "refused": report.refused}, "\n".join(lines))
    return FAILED if report.refused else 0


def _settings_for(url: str | None, configured: SyncSettings | None) -> SyncSettings:
    """Use the configured settings only for their own URL, so that the key in hames.toml reaches no other server."""
    if configured and (url or configured.url).rstrip("/") == configured.url.rstrip("/"):
        return configured
    if url is None:
        raise UsageError("give the server's URL, or set url under [sync] in hames.toml")
    try:
        return SyncSettings.model_validate({"url": check_url(url)})
    except ValueError as error:
        raise UsageError(f"{url}: {error}") from None
