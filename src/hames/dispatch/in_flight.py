"""Asking a run's worker about its reads in flight, such as model calls. The journal has a read only once it has ended.

The worker may be another process, so the question and the answer are notifications. Those can be lost.
"""

import asyncio
import json
from collections.abc import Mapping
from contextlib import suppress

from hames.journal.values import Json, JsonObject
from hames.kernel.execution import Execution
from hames.kernel.host import Host

TOPIC = "in_flight"
ANSWER_WITHIN_S = 1.0
CHARS_PER_PIECE = 3000  # Even if every character is escaped, this fits one PostgreSQL notification.
MAX_REQUEST_CHARS = 400_000  # More would overflow the buffer of a socket between two processes.
MAX_READS = 200


async def reads_in_flight(host: Host, uid: str, path: str | None) -> list[JsonObject]:
    """Each has a `path`, a `type` and an `offset`. The one at `path` has its `request` too, if not very large."""
    notifications, topic = host.store.notifications, f"{TOPIC}:{host.token()}"
    pieces: dict[int, str] = {}
    is_whole = asyncio.Event()

    def hear(piece: Json) -> None:
        pieces[piece["index"]] = piece["text"]
        if len(pieces) == piece["of"]:
            is_whole.set()

    with notifications.listen(topic, hear), suppress(TimeoutError):
        notifications.publish(TOPIC, {"run": uid, "path": path, "reply_to": topic})
        await asyncio.wait_for(is_whole.wait(), ANSWER_WITHIN_S)
        return list(json.loads("".join(text for _, text in sorted(pieces.items()))))
    return []


def answer(active: Mapping[str, Execution], asked: JsonObject) -> None:
    """Every worker hears the question, and only the run's own answers it."""
    if (execution := active.get(asked["run"])) is None:
        return
    run, reads = execution.view, []
    for path, (type, request, since) in list(run.reads.items())[:MAX_READS]:
        read = {"path": path, "type": type, "offset": round(since - run.record.created_at, 4)}
        read |= {"tool": request["tool"]} if type == "tool" else {}
        if path == asked["path"] and len(json.dumps(request)) <= MAX_REQUEST_CHARS:
            read["request"] = run.secrets.mask({"request": request})["request"]
        reads.append(read)
    text = json.dumps(reads)
    starts = range(0, len(text), CHARS_PER_PIECE)
    for index, start in enumerate(starts):
        piece = {"index": index, "of": len(starts), "text": text[start : start + CHARS_PER_PIECE]}
        run.store.notifications.publish(asked["reply_to"], piece)
