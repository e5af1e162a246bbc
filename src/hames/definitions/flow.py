"""Flow control: how many runs of a workflow or an agent may be under way, how often they start, and when."""

import contextlib
import hashlib
import json
import math
from datetime import datetime, timedelta
from typing import Annotated, TypeAlias

from pydantic import AfterValidator, Field, model_validator

from hames.definitions.base import MAX_DURATION_S, Duration, Spec, seconds
from hames.definitions.templates.render import TextTemplate, references, render
from hames.errors import StepError, UsageError
from hames.journal.values import Json, JsonObject

MAX_PRIORITY = 1000
MAX_SHOWN_KEY_CHARS = 100
_RUN_FIELDS = ("user", "tenant", "thread")

StartTime: TypeAlias = datetime | timedelta | str | float


def _check_key(key: str) -> str:
    for chain in references(key):
        if chain[0] != "params" and not (chain[0] == "run" and chain[1:2] and chain[1] in _RUN_FIELDS):
            raise ValueError(f"a key can read params, run.user, run.tenant and run.thread, and not {'.'.join(chain)}")
    return key


class _Keyed(Spec):
    key: Annotated[TextTemplate, AfterValidator(_check_key)] | None = Field(
        None, description="Runs share the limit if this gives them the same value. By default, all do"
    )


class ConcurrencySpec(_Keyed):
    limit: int = Field(ge=1, le=1_000_000, description="Runs that may be running at once. A parked run does not count")

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, value: object) -> object:
        return {"limit": value} if type(value) is int else value


class RateSpec(_Keyed):
    limit: int = Field(ge=1, le=1_000_000, description="Runs that may begin within any period of this length")
    per: Duration = Field(gt=0)


class DebounceSpec(_Keyed):
    period: Duration = Field(gt=0, description="A run begins once no other start has come for this long")


class FlowKeys(Spec):
    concurrency: ConcurrencySpec | None = None
    rate: RateSpec | None = None
    debounce: DebounceSpec | None = None


def flow_of(keys: FlowKeys | None, name: str, names: JsonObject, *, debounces: bool = True) -> str | None:
    """A run's `flow` column. `names` has the `params` and the `run` that a key may read."""
    if keys is None or not (keys.concurrency or keys.rate or keys.debounce):
        return None
    run, limits = names["run"], {}

    def lane(kind: str, spec: _Keyed, *more: Json) -> list[Json]:
        try:
            value = render(spec.key, names)
        except StepError as error:
            raise UsageError(f"the {kind} key of {name} cannot be made: {error}", code="bad_params") from None
        key = value if value is None or isinstance(value, str) else json.dumps(value, sort_keys=True)
        digest = hashlib.sha256(json.dumps([run["tenant"], name, kind, key, *more]).encode()).hexdigest()[:32]
        return [digest, key and key[:MAX_SHOWN_KEY_CHARS]]

    if keys.concurrency:
        limits["concurrency"] = [*lane("concurrency", keys.concurrency), keys.concurrency.limit]
    if keys.rate:
        limits["rate"] = [*lane("rate", keys.rate), keys.rate.limit, keys.rate.per]
    if keys.debounce and debounces:  # One user's params must never run in the name of another.
        limits["debounce"] = [*lane("debounce", keys.debounce, run["user"], run["thread"]), 0, keys.debounce.period]
    return json.dumps(limits) if limits else None


def checked_priority(priority: int) -> int:
    if type(priority) is not int or abs(priority) > MAX_PRIORITY:
        raise UsageError(f"priority must be a whole number from {-MAX_PRIORITY} to {MAX_PRIORITY}, not {priority!r}")
    return priority


def start_time(start_at: StartTime, now: float) -> float:
    """Read a time, ISO 8601 text, Unix time, or a delay. A time with no zone is local, as elsewhere in Python."""
    at = math.nan
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(start_at, timedelta):
            at = now + start_at.total_seconds()
        elif isinstance(start_at, str) and start_at.endswith(tuple("smhdw")):
            at = now + seconds(start_at)
        elif isinstance(start_at, str | datetime):
            at = (datetime.fromisoformat(start_at) if isinstance(start_at, str) else start_at).timestamp()
        elif type(start_at) in (int, float):
            at = float(start_at)
    if not -math.inf < at <= now + MAX_DURATION_S:
        raise UsageError(
            f"start_at must be a time within 100 years, such as 2030-01-31T09:00Z or 10m, not {start_at!r:.100}"
        )
    return at
