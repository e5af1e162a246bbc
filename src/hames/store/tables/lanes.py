"""Flow control. The runs that share a limit form a lane, and a claim succeeds only if the run's lanes let it in.

- A run that must wait stands in one lane's `line`. It has no wake time there, so workers never look at it.
- A lane that has room gives a `slot` to the head of its line, by priority and then by age, and makes that run due.
- A concurrency slot is held until a worker releases the run, so a parked run holds none, and lines up when it wakes.
- A rate counts only a run's first claim. Its slot is given back then, and the start is remembered for one period.
- A run gives up its slot in one lane before it waits in another, so a busy key holds up no other key.
- A cancel waits for nothing.
"""

from collections.abc import Iterable, Sequence

from hames.journal.events import Kind
from hames.store.drivers.database import Transaction
from hames.store.records import COLUMNS, Limit, RunRecord

CONCURRENCY, RATE, DEBOUNCE = "concurrency", "rate", "debounce"
HAS_UNREAD_CANCEL = (
    f"EXISTS (SELECT 1 FROM inbox WHERE run = runs.uid AND number > runs.mail_read AND inbox.kind = '{Kind.CANCEL}')"
)


def first_line(run: RunRecord) -> str | None:
    """The lane that a new run stands in. One with a time to wait for lines up only when that time has come."""
    limits = run.limits
    if DEBOUNCE in limits:
        return limits[DEBOUNCE].lane
    first = limits.get(RATE) or limits.get(CONCURRENCY)
    return first.lane if first and run.not_before is None and not run.held else None


async def lock(transaction: Transaction) -> None:
    """One transaction at a time may change lanes. A lock for each lane would make group commits deadlock."""
    await transaction.execute("SELECT 1 FROM schema_versions WHERE version = 1 FOR UPDATE")


async def let_new_runs_in(transaction: Transaction, runs: Sequence[RunRecord], now: float) -> None:
    lined_up = [(run.line, run.limits) for run in runs if run.line]
    for kind in (RATE, CONCURRENCY):
        await _fill(
            transaction,
            (limits[kind] for line, limits in lined_up if kind in limits and limits[kind].lane == line),
            now,
        )


async def free_slots(transaction: Transaction, runs: Sequence[RunRecord], now: float) -> None:
    await transaction.execute_many("UPDATE runs SET slot = NULL WHERE uid = $1", [(run.uid,) for run in runs])
    await _fill(transaction, (run.limits[CONCURRENCY] for run in runs), now)


async def admitted(transaction: Transaction, claimed: Sequence[RunRecord], now: float) -> set[str]:
    """The uids of the runs that may begin now. The others go back to waiting. The caller has locked them all."""
    epochs = {run.uid: run.epoch for run in claimed}
    rows = await transaction.execute(
        f"SELECT {HAS_UNREAD_CANCEL}, {COLUMNS} FROM runs WHERE uid = ANY($1) ORDER BY priority DESC, uid", list(epochs)
    )
    uids = set()
    for is_cancelled, *row in rows:
        run = RunRecord(*row)
        if run.epoch != epochs[run.uid]:
            continue
        if is_cancelled or run.ended_at is not None:
            await _step_aside(transaction, run, now)
        elif not await _admit(transaction, run, now):
            continue
        uids.add(run.uid)
    return uids


async def _admit(transaction: Transaction, run: RunRecord, now: float) -> bool:
    if run.not_before is not None and now < run.not_before:
        await transaction.execute("UPDATE runs SET wake_at = not_before WHERE uid = $1", run.uid)
        return False
    limits = run.limits
    concurrency, rate = limits.get(CONCURRENCY), None if run.epoch else limits.get(RATE)
    has_slot = concurrency is not None and run.slot == concurrency.lane
    if rate and not (has_slot and (await _starts(transaction, rate, now))[0] < rate.runs):
        has_slot = False
        if not await _line_up(transaction, run, rate, now):
            return False
    if concurrency and not has_slot and not await _line_up(transaction, run, concurrency, now):
        return False
    if rate:
        await transaction.execute("DELETE FROM rate_starts WHERE expires_at <= $1", now)
        await transaction.execute("INSERT INTO rate_starts VALUES ($1, $2)", rate.lane, now + rate.period_s)
    if rate or not has_slot:
        await _step_aside(transaction, run, now)
    return True


async def _line_up(transaction: Transaction, run: RunRecord, limit: Limit, now: float) -> bool:
    """Return whether the run is let in at once."""
    [(held,)] = await transaction.execute("SELECT slot FROM runs WHERE uid = $1", run.uid)
    await transaction.execute(
        "UPDATE runs SET line = $2, slot = NULL, wake_at = NULL, status = 'queued' WHERE uid = $1", run.uid, limit.lane
    )
    await _fill(transaction, [limit, *(other for other in run.limits.values() if other.lane == held)], now)
    [(wake_at,)] = await transaction.execute("SELECT wake_at FROM runs WHERE uid = $1", run.uid)
    return wake_at is not None and wake_at <= now


async def _step_aside(transaction: Transaction, run: RunRecord, now: float) -> None:
    """Leave any line, and give back the slot of a rate, since the run is about to begin."""
    rate = run.limits.get(RATE)
    await transaction.execute(
        "UPDATE runs SET line = NULL, slot = NULLIF(slot, $2) WHERE uid = $1", run.uid, rate.lane if rate else ""
    )
    await _fill(transaction, [rate] if rate else [], now)


async def _fill(transaction: Transaction, limits: Iterable[Limit], now: float) -> None:
    """Give the room that these lanes have to the heads of their lines."""
    if not (by_lane := {limit.lane: limit for limit in limits}):
        return
    counted = "SELECT slot, COUNT(*) FROM runs WHERE slot = ANY($1) AND slot IS NOT NULL GROUP BY slot"
    taken = {row[0]: row[1] for row in await transaction.execute(counted, list(by_lane))}
    let_in = []
    for lane, limit in by_lane.items():
        room, wake_at = limit.runs - taken.get(lane, 0), now
        if limit.period_s:
            started, first_expiry = await _starts(transaction, limit, now)
            room -= started
            if room <= 0 and lane not in taken:  # One run keeps a timer for the whole line.
                room, wake_at = 1, first_expiry
        if room > 0:
            heads = "SELECT uid FROM runs WHERE line = $1 ORDER BY priority DESC, uid LIMIT $2"
            let_in += [(uid, lane, wake_at) for (uid,) in await transaction.execute(heads, lane, room)]
    # A run that has a wake time in the line was sent mail, which may be a cancel, so it stays due.
    await transaction.execute_many(
        "UPDATE runs SET line = NULL, slot = $2, wake_at = COALESCE(wake_at, $3) WHERE uid = $1", let_in
    )


async def _starts(transaction: Transaction, rate: Limit, now: float) -> tuple[int, float]:
    """How many starts count against a rate now, and when the first of them stops counting."""
    [(count, first_expiry)] = await transaction.execute(
        "SELECT COUNT(*), MIN(expires_at) FROM rate_starts WHERE lane = $1 AND expires_at > $2", rate.lane, now
    )
    return count, first_expiry or now
