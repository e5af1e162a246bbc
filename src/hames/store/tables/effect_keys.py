"""Effect keys that span runs: one step at a time may hold a key, and a finished key keeps its outcome."""

import hashlib
from collections.abc import Sequence
from typing import Literal, NamedTuple

from hames.journal.events import ENDED
from hames.store.drivers.database import Transaction
from hames.store.records import RunRecord
from hames.store.tables.base import Table


class KeyChange(NamedTuple):
    """A change to a key, which is written in the same transaction as the event that causes it."""

    key: str
    change: Literal["sent", "released", "finished", "undone"]
    outcome: bytes | None = None
    files: Sequence[str] = ()  # The digests of the outcome's files, which must outlive the run.


class KeyHolder(NamedTuple):
    run_id: str | None
    outcome: bytes | None
    is_stuck: bool  # The holder's run is blocked or has ended. With no outcome, the effect is then in doubt.


class EffectKeys(Table):
    async def claim(self, run: RunRecord, path: str, key: str, overruled: bytes | None = None) -> KeyHolder | int:
        """Take the key and return how often it was undone, or return its holder.

        An outcome equal to `overruled` is dropped.
        """

        async def work(transaction: Transaction) -> KeyHolder | int:
            # The no-op update locks and returns an existing row.
            [(holder, holder_path, sent, outcome, undone)] = await transaction.execute(
                "INSERT INTO effect_keys VALUES ($1, $2, $3, $4, FALSE, NULL, 0) ON CONFLICT (tenant, key) "
                "DO UPDATE SET sent = effect_keys.sent RETURNING run, path, sent, outcome, undone",
                *(run.tenant, key, run.uid, path),
            )
            if (holder, holder_path) == (run.uid, path) and outcome is None:
                return int(undone)
            rows = await transaction.execute("SELECT id, status FROM runs WHERE uid = $1", holder)
            is_held = sent or (rows and rows[0][1] not in ENDED)
            if is_held and (outcome is None or outcome != overruled):
                id, status = rows[0] if rows else (None, None)
                return KeyHolder(id, outcome, status in ("blocked", *ENDED))
            await transaction.execute(
                "UPDATE effect_keys SET run = $3, path = $4, sent = FALSE, outcome = NULL "
                "WHERE tenant = $1 AND key = $2",
                *(run.tenant, key, run.uid, path),
            )
            return int(undone)

        return await self._commits.write(work, patient=True)

    async def used(self, tenant: str, keys: list[str]) -> dict[str, tuple[str | None, bool]]:
        """For each of these keys whose effect was sent: the id of the run that sent it, and whether it has ended."""
        rows = await self._database.read(
            "SELECT key, (SELECT id FROM runs WHERE uid = effect_keys.run), outcome IS NOT NULL FROM effect_keys "
            "WHERE tenant = $1 AND key = ANY($2) AND sent",
            *(tenant, keys),
        )
        return {key: (run_id, bool(has_outcome)) for key, run_id, has_outcome in rows}


async def change_key(transaction: Transaction, run: RunRecord, change: KeyChange) -> None:
    held = "WHERE tenant = $1 AND key = $2 AND run = $3"
    if change.change in ("released", "undone"):
        await transaction.execute(
            f"UPDATE effect_keys SET run = '', path = '', sent = FALSE, outcome = NULL, undone = undone + $4 {held}",
            *(run.tenant, change.key, run.uid, int(change.change == "undone")),
        )
        unused = "DELETE FROM effect_keys WHERE tenant = $1 AND key = $2 AND run = '' AND undone = 0"
        await transaction.execute(unused, run.tenant, change.key)
    else:
        await transaction.execute(
            f"UPDATE effect_keys SET sent = TRUE, outcome = $4 {held}", run.tenant, change.key, run.uid, change.outcome
        )
    if change.files:
        await transaction.execute(
            "INSERT INTO blob_holders SELECT $1, tenant, digest FROM blobs WHERE tenant = $2 AND digest = ANY($3) "
            "ON CONFLICT DO NOTHING",
            *(keys_of(run), run.tenant, list(change.files)),
        )


def stored_key(tenant: str, key: str) -> str:
    """What the store calls a step's `key`, which runs share."""
    return hashlib.sha256(f"key:{tenant}:{key}".encode("utf-8", "surrogatepass")).hexdigest()[:32]


def keys_of(run: RunRecord) -> str:
    """The blob holder for files in the outcomes of a run's keys. Pruning the run keeps those outcomes and files."""
    return f"keys:{run.uid}"
