"""Create, list and revoke the keys of the HTTP API."""

from typing import Annotated

import typer

from hames.cli.command import Invocation, command
from hames.cli.terminal import table
from hames.clock import iso_time
from hames.journal.values import require_label
from hames.runs.caller import local_caller

app = typer.Typer()


@app.command()
@command
async def create(
    call: Invocation,
    user: Annotated[str, typer.Option(metavar="U", help="Whose key it is.")],
    tenant: Annotated[str, typer.Option(metavar="T", help="Tenants share nothing.")] = "default",
    roles: Annotated[
        list[str] | None, typer.Option("--role", metavar="R", help="admin, or one in hames.toml; may be repeated.")
    ] = None,
) -> None:
    """Print a new key. It cannot be shown again."""
    async with call.engine() as engine:
        user, tenant = require_label(user, "--user"), require_label(tenant, "--tenant")
        owner = local_caller(engine.settings, user, roles or (), tenant)
        key = await engine.store.keys.create(owner.tenant, owner.user, owner.roles)
    call.terminal.result({"key": key}, key)
    if not roles and call.terminal.is_live:
        call.terminal.note("This key has no role, so it may do nothing.", "yellow")


@app.command("list")
@command
async def list_keys(
    call: Invocation, tenant: Annotated[str | None, typer.Option(metavar="T", help="Only this tenant's.")] = None
) -> None:
    """Show each key's id, owner and roles."""
    async with call.engine(makes_store=False) as engine:
        keys = await engine.store.keys.all(tenant and require_label(tenant, "--tenant"))
    listed = [
        {"id": key.id, "tenant": key.tenant, "user": key.user, "roles": key.roles}
        | {"created_at": iso_time(key.created_at), "revoked_at": key.revoked_at and iso_time(key.revoked_at)}
        for key in keys
    ]
    rows = [list((row | {"roles": ", ".join(key.roles)}).values()) for key, row in zip(keys, listed, strict=True)]
    call.terminal.result(listed, table([("ID", "TENANT", "USER", "ROLES", "CREATED", "REVOKED"), *rows]))


@app.command()
@command
async def revoke(
    call: Invocation, id: Annotated[str, typer.Argument(metavar="ID", help="The key's id, or the key itself.")]
) -> None:
    """Revoke a key. It stops working in every process at once."""
    id = require_label(id.removeprefix("hames_").partition("_")[0], "a key's id")
    async with call.engine(makes_store=False) as engine:
        await engine.store.keys.revoke(id)
    call.terminal.result({"id": id, "revoked": True}, f"Revoked {id}")
