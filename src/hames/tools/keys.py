"""How a user's function learns its idempotency key."""

import os

from hames.errors import UsageError
from hames.kernel.steps import current_attempt

KEY_VARIABLE = "HAMES_IDEMPOTENCY_KEY"  # for a tool that runs as a process of its own


def idempotency_key() -> str:
    """Inside an `idempotent` or `once` step or tool: a key that is the same for every attempt at it."""
    attempt = current_attempt.get()
    key = attempt.key if attempt else os.environ.get(KEY_VARIABLE)
    if key is None:
        raise UsageError("only a step or tool whose effect is idempotent or once has an idempotency key")
    return key
