"""A run's durable inbox. Posting marks the run due in the same transaction. The owner copies mail to the journal."""

from typing import NamedTuple

from hames.errors import Conflict
from hames.journal.events import ENDED, PARKED, Kind
from hames.journal.payloads import MailPayload
from hames.journal.values import decode, encode
from hames.store.drivers.database import Transaction
from hames.store.records import RunRecord, require_native
from hames.store.tables import threads
from hames.store.tables.base import Table

# A run has room for 200,000 events, and a signal that is used takes two.
MAX_SIGNALS = 100_000


class Mail(NamedTuple):
    kind: str
    data: MailPayload


class Inbox(Table):
    async def post(self, run: RunRecord, mail: Mail, *, nonce: str, id: str | None = None) -> bool:
        """Return False if other mail with this `id` came first. `nonce` must be unique to this call."""
        require_native(run)

        async def work(transaction: Transaction) -> bool:
            [(status, held, posted, wake_at, ended_at)] = await transaction.execute(
                "SELECT status, held, mail_posted, wake_at, ended_at FROM runs WHERE uid = $1 FOR UPDATE", run.uid
            )
            same = await transaction.execute("SELECT nonce FROM inbox WHERE run = $1 AND id = $2", run.uid, id or nonce)
            if same:
                return bool(same[0][0] == nonce)
            _check_accepts(run, status, posted, mail.kind)
            if mail.kind == Kind.RETRY and run.thread is not None and status in ENDED:
                await threads.require_last_turn(transaction, run)
                # A turn that was cancelled while it was held may have no earlier turn left to wait for.
                held = await threads.first_unfinished(transaction, run) not in (None, run.uid)
            if status in PARKED or mail.kind == Kind.RETRY:
                status, ended_at = "queued", None
            if not held or mail.kind == Kind.CANCEL:
                wake_at = min(wake_at or mail.data["sent_at"], mail.data["sent_at"])
            await transaction.execute(
                "INSERT INTO inbox VALUES ($1, $2, $3, $4, $5, $6)",
                *(run.uid, posted + 1, id or nonce, nonce, str(mail.kind), encode(mail.data)),
            )
            await transaction.execute(
                "UPDATE runs SET mail_posted = $2, status = $3, wake_at = $4, ended_at = $5, held = $6 WHERE uid = $1",
                *(run.uid, posted + 1, status, wake_at, ended_at, bool(held)),
            )
            return True

        return await self._commits.write(work)

    async def read(self, uid: str, already_read: int) -> list[Mail]:
        rows = await self._database.read(
            "SELECT kind, data FROM inbox WHERE run = $1 AND number > $2 ORDER BY number", uid, already_read
        )
        return [Mail(kind, decode(data)) for kind, data in rows]


def _check_accepts(run: RunRecord, status: str, posted: int, kind: str) -> None:
    if kind == Kind.RETRY:
        if status not in ("failed", "cancelled", "blocked"):
            raise Conflict(f"run {run.id} is {status}; only a failed, cancelled or blocked run can be retried")
    elif status in ENDED and kind != Kind.ANSWER:  # An ended run may still have an effect in doubt.
        raise Conflict(f"run {run.id} has already ended: it is {status}")
    elif kind == Kind.SIGNAL and posted >= MAX_SIGNALS:
        raise Conflict(f"run {run.id} has had {MAX_SIGNALS:,} signals and answers", code="too_many_signals")
