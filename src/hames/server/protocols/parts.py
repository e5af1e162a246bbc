"""A run as the parts of a conversation, in no protocol's words.

- The parts are a fold over the journal from its start, with live output mixed in. So every reader of a run gets the
  same replies, calls and results under the same ids, however late it comes.
- Only the run's own agent speaks. Sub-agents, scripts and workflows show as progress, and as the waits that they open.
- A call's result is final once the agent remembers it, after hooks and fallbacks. Only a run on a thread records that.
- Every approval and question belongs to a call. If the model made none that fits, the wait is shown as a call itself.
- The last part is a `Rest`. A stream without one was cut short, and its run goes on.
"""

import re
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

from hames.journal import blobs, paths
from hames.journal.events import ENDED, JournalEvent, Kind
from hames.journal.values import Json, JsonObject, decode
from hames.runs.following import Follower, Update
from hames.runs.interface import LiveEvent
from hames.runs.views import view
from hames.runtime.engine import Engine
from hames.server import redaction
from hames.server.responses import in_words
from hames.server.watch import Watch
from hames.store.records import RunRecord
from hames.tools.attachments import without_attachments

ASKING_WAITS = ("approval", "question")
LIMIT_STOP_REASONS = ("max_steps", "budget", "loop")
_IN_CALL = re.compile(r"turn#\d+/tool#\d+")
_ENDINGS = (Kind.STEP_DONE, Kind.STEP_FAILED, Kind.SCOPE_DONE, Kind.SCOPE_FAILED)


@dataclass(frozen=True, slots=True)
class Text:
    """More of a reply. A run's output is a reply too, unless the agent has just said it."""

    reply: str
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    """It is not stored, so only a reader who is there gets it."""

    reply: str
    text: str


@dataclass(frozen=True, slots=True)
class Retract:
    """The reply's text so far came from an attempt that failed. It begins again."""

    reply: str


@dataclass(frozen=True, slots=True)
class Call:
    reply: str
    id: str
    tool: str
    args: Json


@dataclass(frozen=True, slots=True)
class Asked:
    """A wait has opened. It may have ended since: `Rest` has those that are still open."""

    call: str
    wait: str
    kind: str


@dataclass(frozen=True, slots=True)
class Result:
    call: str
    output: Json = None
    error: JsonObject | None = None  # It has a `code` and a `message`. The code of a refused approval is `rejected`.


@dataclass(frozen=True, slots=True)
class Progress:
    call: str | None
    value: Json  # A tool's text, or what a workflow gave to `ctx.progress`.


@dataclass(frozen=True, slots=True)
class Quiet:
    """The connection is due a keep-alive."""


@dataclass(frozen=True, slots=True)
class Rest:
    """The run has ended, or it needs someone."""

    run: JsonObject
    asks: list[JsonObject]  # Its open approvals and questions. Each also has the id of its `call`.
    words: str  # Its output as text, or a sentence that says why it has none.
    behind: str | None = None  # The id of the earlier turn that it is queued behind, if that needs someone.

    @property
    def is_at_limit(self) -> bool:
        return self.run["stop_reason"] in LIMIT_STOP_REASONS

    def redacted(self) -> "Rest":
        run = redaction.of_run(self.run)
        return replace(self, run=run, words=in_words(run) if run["error"] else self.words)


Part: TypeAlias = Text | Reasoning | Retract | Call | Asked | Result | Progress | Quiet | Rest


def parts_of(
    engine: Engine, watch: Watch, run: RunRecord, *, is_structured: bool = False, held: Mapping[str, str] | None = None
) -> AsyncIterator[Part]:
    """Structured output is not streamed, since it is final only after it has been checked and perhaps repaired.

    `held` is the text that the reader already has of each reply. It is continued or retracted, and not repeated.
    """
    follower = watch.follow(run, run.first_seq - 1)  # Start listening now, so that the first token is not missed.
    fold = _Fold(engine, follower, is_structured, held or {})

    async def parts() -> AsyncIterator[Part]:
        async for update, keep_alive in watch.updates(follower):
            # A new reply's first token can overtake the news of the results before it.
            if any(fold.is_new_reply(live["path"]) for _, live in update.live):
                update = update._replace(run=await follower.refresh())
            async for part in fold.read(update):
                yield part
                if isinstance(part, Rest):
                    return
            if keep_alive:
                yield Quiet()

    return parts()


async def recorded_parts(
    engine: Engine, run: RunRecord, *, is_structured: bool = False, held: Mapping[str, str] | None = None
) -> list[Part]:
    """The parts so far, without waiting for more."""
    follower = Follower(engine, run, advance=False, after_seq=run.first_seq - 1)
    return [part async for part in _Fold(engine, follower, is_structured, held or {}).read(Update(run, [], False))]


class _Fold:
    def __init__(self, engine: Engine, follower: Follower, is_structured: bool, held: Mapping[str, str]) -> None:
        self._engine = engine
        self._follower = follower
        self._held = held
        self._run = follower.run
        self._is_structured = is_structured
        self._finished: set[str] = set()  # The paths of the replies that are in the journal.
        self._reply = ""  # The path of the latest reply.
        self._sent = ""  # Its text, as the reader has it.
        self._draft = ""  # Its text in the current attempt, which may be repeating what the reader has.
        self._latest_with_calls = ""
        self._open: dict[str, Call] = {}  # By path, the calls that have no result yet.
        self._endings: dict[str, JournalEvent] = {}  # By a call's path, the last of its steps to end.
        self._with_effects: set[str] = set()  # The calls in which an effect has begun.
        self._call_of_wait: dict[str, str] = {}
        self._shown_as_calls: dict[str, Call] = {}  # By the path of the wait.

    def is_new_reply(self, path: str) -> bool:
        return path != self._reply and paths.OWN_TURN.fullmatch(path) is not None

    async def read(self, update: Update) -> AsyncIterator[Part]:
        follower = self._follower
        async for batch in follower.events(update, whole=False):
            for event in batch:
                for part in await self._add(cast(JournalEvent, event)) if "seq" in event else self._add_live(event):
                    yield part
        if await follower.is_at_rest():
            for part in await self._last_results() if follower.run.status in ENDED else ():
                yield part
            for part in self._finish(await view(self._engine, follower.run), await follower.holding_up()):
                yield part

    def _add_live(self, live: LiveEvent) -> Iterator[Part]:
        kind, path = live["kind"], live["path"]
        if kind == "progress":
            yield Progress(self._call_around(path), live["text"])
        elif paths.OWN_TURN.fullmatch(path) and path not in self._finished:
            self._enter(path)
            if kind == "restart":
                self._draft = ""
            elif kind == "reasoning":
                yield Reasoning(self._id(path), live["text"])
            elif kind == "token" and not self._is_structured:
                self._draft = (self._draft + live["text"]).lstrip()
                if not self._sent.startswith(self._draft):
                    yield from self._show(self._draft)

    async def _add(self, event: JournalEvent) -> list[Part]:
        kind, path, data = event["kind"], event["path"], event["data"]
        step = data.get("type") if kind == Kind.STEP_DONE else None
        if step == "model" and paths.OWN_TURN.fullmatch(path):
            return list(self._add_reply(path, (await self._load(event, "output"))["message"]))
        if step == "memory":
            return await self._results(await self._load(event, "output")) if self._open else []
        if kind == Kind.WAIT_OPENED and data["kind"] in ASKING_WAITS:
            return list(self._add_wait(path, data["id"], data["kind"], await self._load(event, "shown")))
        if kind == Kind.NOTE and data.get("type") == "progress":
            return [Progress(self._call_around(path), await self._load(event, "progress"))]
        if kind in (*_ENDINGS, Kind.WAIT_CLOSED) and path in self._shown_as_calls:
            return [await self._answer(self._shown_as_calls.pop(path), event)]
        if kind == Kind.INTENT and (call := self._call_around(path)):
            self._with_effects.add(call)
        if kind in _ENDINGS and paths.shown(path) in self._open:
            self._endings[paths.shown(path)] = event
        return []

    def _finish(self, run: JsonObject, earlier_turn: JsonObject | None) -> Iterator[Part]:
        words = in_words(run, earlier_turn)
        if run["status"] == "succeeded" and words.strip() not in ("", self._sent.strip()):
            self._enter("output")
            yield from self._show(words)
        asks = [wait for wait in run["waits"] if wait["id"] in self._call_of_wait and run["status"] not in ENDED]
        asks = [wait | {"call": self._call_of_wait[wait["id"]]} for wait in asks]
        yield Rest(run, asks, words, earlier_turn["id"] if earlier_turn else None)

    def _enter(self, path: str) -> None:
        if path != self._reply:
            self._reply, self._sent, self._draft = path, self._held.get(self._id(path), ""), ""

    def _show(self, text: str) -> Iterator[Part]:
        if not text.startswith(self._sent):
            self._sent = ""
            yield Retract(self._id(self._reply))
        if more := text[len(self._sent) :]:
            self._sent = text
            yield Text(self._id(self._reply), more)

    def _add_reply(self, path: str, message: JsonObject) -> Iterator[Part]:
        self._enter(path)
        self._finished.add(path)
        calls, text = message.get("tool_calls", ()), message["content"].lstrip()
        if (calls or not self._is_structured) and text.rstrip() != self._sent.rstrip():
            yield from self._show(text)
        if calls:
            self._latest_with_calls = path
        for number, call in enumerate(calls, 1):
            place = f"{path}/tool#{number}"  # A model's own ids may repeat in a thread.
            self._open[place] = Call(self._id(path), self._id(place), call["name"], call["args"])
            yield self._open[place]

    def _add_wait(self, path: str, wait: str, kind: str, shown: JsonObject) -> Iterator[Part]:
        if kind == "question":
            shown = {"tool": "ask_user", "args": {"question": shown["message"]}}
        tool, args = shown.get("tool", "approval"), shown.get("args")
        # Another framework may ask about a call at a place of its own.
        unasked = [call for call in self._open.values() if call.id not in self._call_of_wait.values()]
        alike = [call for call in unasked if kind == "approval" and (call.tool, call.args) == (tool, args)]
        call = self._open.get(paths.shown(path)) or next(iter(alike), None)
        if call is None or call.tool != tool:
            call = self._shown_as_calls[path] = Call(self._id(f"{self._reply}:waits"), self._id(wait), tool, args)
            yield call
        self._call_of_wait[wait] = call.id
        yield Asked(call.id, wait, kind)

    async def _answer(self, call: Call, ending: JournalEvent) -> Result:
        if ending["kind"] != Kind.STEP_DONE:
            return Result(call.id, error={"code": "unanswered", "message": "the wait ended without an answer"})
        answer = await self._load(ending, "output")
        if answer.get("approved") is False:
            return Result(call.id, error={"code": "rejected", "message": f"{answer['by']} rejected it"})
        return Result(call.id, answer.get("text", answer))

    async def _results(self, change: JsonObject) -> list[Part]:
        amended, results = change.get("amend", {}), list[Part]()
        for number, text in (amended.get("results", {}) | amended.get("whole", {})).items():
            place = f"{self._latest_with_calls}/tool#{number}"
            if call := self._open.pop(place, None):
                results.append(await self._result(call, self._endings.pop(place, None), text))
        return results

    async def _result(self, call: Call, ending: JournalEvent | None, remembered: str) -> Result:
        """The agent remembers only text, so a value comes from the step that gave it, if there is one."""
        if ending and ending["kind"] in (Kind.STEP_DONE, Kind.SCOPE_DONE):
            if ending["kind"] == Kind.SCOPE_DONE or ending["data"]["type"] in ("tool", "hook"):
                return Result(call.id, without_attachments(await self._load(ending, "output")))
            if ending["path"] == paths.shown(ending["path"]):  # It is the answer to a question.
                return Result(call.id, remembered)
        result = Result(call.id, remembered)
        with suppress(ValueError):
            result = replace(result, output=decode(remembered.encode()))
        match result.output:
            case {"error": {"code": str(code), "message": str(message)}}:
                return Result(call.id, error={"code": code, "message": message})
        return result

    async def _last_results(self) -> list[Part]:
        """A call may still have ended after its turn was stopped, and a user who is told otherwise would repeat it."""
        results: list[Part] = []
        for place, call in (*self._open.items(), *self._shown_as_calls.items()):
            ending = self._endings.get(place)
            if ending and ending["kind"] == Kind.STEP_DONE and ending["data"]["type"] == "tool":
                # An output is withheld if the hooks that may redact it have not run.
                hooks = (await self._engine.catalog()).services.tools.hooks("after", call.tool)
                results.append(
                    Result(call.id, {"took_effect": True}) if hooks else await self._result(call, ending, "")
                )
            else:
                doubt = ", and the call may have taken effect" if call.id in self._with_effects else ""
                results.append(
                    Result(call.id, error={"code": "interrupted", "message": f"the turn ended first{doubt}"})
                )
        return results

    def _call_around(self, path: str) -> str | None:
        found = _IN_CALL.match(path)
        return self._open[found[0]].id if found and found[0] in self._open else None

    def _id(self, name: str) -> str:
        return f"{self._run.id}:{name}"

    async def _load(self, event: JournalEvent, field: str) -> Json:
        return (await self._engine.store.blobs.restore(self._run.tenant, blobs.only(event["data"], field))).get(field)
