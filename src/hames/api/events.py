"""`hames.Event`: a run's journal and live output, as a program reads them."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import cast

from hames.journal.events import Kind
from hames.journal.values import JsonObject
from hames.runs.interface import RunEvent


@dataclass(frozen=True, slots=True)
class Event:
    """One event of a run's journal, or a piece of its live output."""

    kind: str  # A kind of the journal's, or `token`, `reasoning`, `tool_call`, `progress` or `restart`.
    path: str  # The step that it belongs to.
    data: JsonObject
    seq: int | None = None  # Its position in the journal, or None if it is live.


async def as_events(
    stream: AsyncGenerator[RunEvent], *, with_missed_replies: bool, is_resumed: bool = False
) -> AsyncGenerator[Event]:
    """Before a model step's end, whatever the reader lacks of its text comes as one more token.

    So a reply is whole even if it ended before the reader joined, or was not streamed. Without `with_missed_replies`,
    only replies of which the reader has heard a part are completed. A reader that `is_resumed` may have text from an
    earlier stream, so it gets a `restart` before any text that it may have had.
    """
    heard: dict[str, list[str]] = {}
    ended: set[str] = set()
    async with aclosing(stream):
        async for sent in stream:
            fields = dict(cast(JsonObject, sent))
            kind, path = fields.pop("kind"), fields.pop("path")
            if "seq" not in fields:
                # Live output from another process can arrive after its step's end was read.
                if path in ended or (kind == "restart" and heard.pop(path, None) is None and not is_resumed):
                    continue
                if kind != "restart":
                    heard.setdefault(path, []).append(fields["text"] if kind == "token" else "")
                yield Event(kind, path, fields)
                continue
            if kind == Kind.STEP_DONE and fields["data"]["type"] == "model":
                ended.add(path)
                text, so_far = fields["data"]["output"]["message"]["content"], "".join(heard.pop(path, ()))
                if (so_far or with_missed_replies) and text != so_far and text.startswith(so_far):
                    if is_resumed and not so_far:
                        yield Event("restart", path, {})
                    yield Event("token", path, {"text": text.removeprefix(so_far)})
            yield Event(kind, path, fields["data"], fields["seq"])
