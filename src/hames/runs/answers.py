"""Checks on what people answer, and how a thread's next message finds the question that it answers."""

import hashlib
from collections.abc import Sequence

from hames.definitions.schema.checks import explain, violations
from hames.errors import UsageError
from hames.journal.values import Json, JsonObject, encode
from hames.runs import views
from hames.runtime.engine import Engine
from hames.store.records import RunRecord
from hames.tools.contract import violation_details

ANSWERS_KEPT_S = 86400


def require_editable(wait: JsonObject, approved: bool, args: Json) -> None:
    """Arguments that cannot work are refused here, so that the wait stays open for a better answer."""
    if not approved:
        raise UsageError("args go with an approval, not with a rejection")
    if "tool" not in wait:
        raise UsageError(f"only a tool call's arguments can be changed, and {wait['path']} waits for another approval")
    if found := violations(wait.get("schema", {"type": "object"}), args):
        message = f"bad arguments for {wait['tool']}: {explain(found)}. They replace all of the call's arguments"
        raise UsageError(message, code="bad_arguments", details=violation_details(found))


def require_text(text: object) -> None:
    if not (isinstance(text, str) and text.strip()):
        raise UsageError("an answer must be text, and not empty")


def describe(mail: JsonObject) -> str:
    """An answer in a few words, such as "approved by ana"."""
    approved = None if "name" in mail else mail.get("data", {}).get("approved")
    return f"{'answered' if approved is None else 'approved' if approved else 'rejected'} by {mail['by']}"


async def open_questions(engine: Engine, runs: Sequence[RunRecord]) -> list[tuple[RunRecord, JsonObject]]:
    return [(run, wait) for run in runs for wait in await views.open_waits(engine, run) if wait["kind"] == "question"]


class AnsweredBy:
    """Remembers which run a start with an id went to as an answer, since it made no run of that id.

    If the start is repeated, it must neither answer the next question nor begin a turn.
    """

    def __init__(self, engine: Engine, tenant: str, user: str, thread: str, id: str | None) -> None:
        self._shared = engine.store.shared
        self._key = id and f"answer:{hashlib.sha256(encode([tenant, user, thread, id])).hexdigest()}"

    async def recall(self) -> JsonObject | None:
        """Returns {run, wait}."""
        return await self._shared.get(self._key) if self._key else None

    async def remember(self, run: RunRecord, wait: JsonObject) -> None:
        if self._key:
            await self._shared.put(self._key, {"run": run.id, "wait": wait["id"]}, ANSWERS_KEPT_S)

    async def forget(self) -> None:
        if self._key:
            await self._shared.put(self._key, None, ANSWERS_KEPT_S)
