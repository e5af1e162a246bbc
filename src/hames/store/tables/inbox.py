"""A run's durable inbox. Posting marks the run due in the same transaction. The owner copies mail to the journal."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from hames.errors import Conflict
from hames.journal.events import ENDED, PARKED, Kind
from hames.journal.payloads import MailPayload
from hames.journal.values import JsonObject, decode, encode
from hames.store.drivers.database import Transaction
from hames.store.records import COLUMNS, RunRecord, require_native
from hames.store.tables import threads
from hames.store.tables.base import Table

# A run has room for 200,000 events, and a signal that is used takes two.
MAX_SIGNALS = 100_000


class Mail(NamedTuple):
    kind: str
    data: MailPayload


class Letter(NamedTuple):
    to: str  # A run's uid.
    mail: Mail
    id: str  # A run takes only the first letter with this id.


class Inbox(Table):
    async def post(self, run: RunRecord, mail: Mail, *, nonce: str, id: str | None = None) -> bool:
        """Return False if other mail with this `id` came first. `nonce` must be unique to this call."""
        require_native(run)
        return await self._commits.write(
            lambda transaction: post(transaction, Letter(run.uid, mail, id or nonce), nonce)
        )

    async def read(self, uid: str, already_read: int) -> list[Mail]:
        rows = await self._database.read(
            "SELECT kind, data FROM inbox WHERE run = $1 AND number > $2 ORDER BY number", uid, already_read
        )
        return [Mail(kind, decode(data)) for kind, data in rows]

    async def find(self, uid: str, id: str) -> JsonObject | None:
        """The data of the mail that was posted under this id."""
        rows = await self._database.read("SELECT data FROM inbox WHERE run = $1 AND id = $2", uid, id)
        return next((decode(data) for (data,) in rows), None)


async def post(transaction: Transaction, letter: Letter, nonce: str) -> bool:
    if not (rows := await transaction.execute(f"SELECT {COLUMNS} FROM runs WHERE uid = $1 FOR UPDATE", letter.to)):
        raise Conflict("the run has been erased")
    run, mail = RunRecord(*rows[0]), letter.mail
    if same := await transaction.execute("SELECT nonce FROM inbox WHERE run = $1 AND id = $2", run.uid, letter.id):
        return bool(same[0][0] == nonce)
    _check_accepts(run, mail.kind)
    if mail.kind == Kind.RETRY and run.thread is not None and run.status in ENDED:
        await threads.require_last_turn(transaction, run)
        # A turn that was cancelled while it was held may have no earlier turn left to wait for.
        run.held = await threads.first_unfinished(transaction, run) not in (None, run.uid)
    if run.status in PARKED or mail.kind == Kind.RETRY:
        run.status, run.ended_at = "queued", None
    if not run.held or mail.kind == Kind.CANCEL:
        run.wake_at = min(run.wake_at or mail.data["sent_at"], mail.data["sent_at"])
    await transaction.execute(
        "INSERT INTO inbox VALUES ($1, $2, $3, $4, $5, $6)",
        *(run.uid, run.mail_posted + 1, letter.id, nonce, str(mail.kind), encode(mail.data)),
    )
    await transaction.execute(
        "UPDATE runs SET mail_posted = $2, status = $3, wake_at = $4, ended_at = $5, held = $6 WHERE uid = $1",
        *(run.uid, run.mail_posted + 1, run.status, run.wake_at, run.ended_at, bool(run.held)),
    )
    return True


async def post_from_run(transaction: Transaction, letters: Iterable[Letter]) -> None:
    """Post what one run sends another along with its own events. A run that takes no more mail does without."""
    for letter in letters:
        with suppress(Conflict):
            await post(transaction, letter, letter.id)


def _check_accepts(run: RunRecord, kind: str) -> None:
    if kind == Kind.RETRY:
        if run.status not in ("failed", "cancelled", "blocked"):
            raise Conflict(f"run {run.id} is {run.status}; only a failed, cancelled or blocked run can be retried")
    elif run.status in ENDED and kind != Kind.ANSWER:  # An ended run may still have an effect in doubt.
        raise Conflict(f"run {run.id} has already ended: it is {run.status}")
    elif kind == Kind.SIGNAL and run.mail_posted - run.first_mail >= MAX_SIGNALS:
        raise Conflict(f"run {run.id} has had {MAX_SIGNALS:,} signals and answers", code="too_many_signals")
