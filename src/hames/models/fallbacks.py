"""The walk down an entry's fallbacks, which chat and media calls share."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from hames.errors import ModelError
from hames.kernel.steps import Attempt
from hames.models.entry import Entry

log = logging.getLogger("hames.models")

T = TypeVar("T")


async def first_answer(attempt: Attempt, chain: Sequence[Entry], ask: Callable[[Entry, bool], Awaitable[T]]) -> T:
    """`ask` is told whether the entry has a fallback. If all fail, the error has every reason and the last code."""
    reasons = []
    for entry in chain:
        try:
            return await ask(entry, entry is not chain[-1])
        except ModelError as error:
            reasons.append(f"model {entry.name!r}: {error.message}")
            last = error
            log.info("%s: %s", attempt.path, attempt.scope.run.recorder.secrets.redact(reasons[-1]))
    raise ModelError("; then ".join(reasons), code=last.code, details=last.details)
