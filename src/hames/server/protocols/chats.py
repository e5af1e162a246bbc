"""What the protocols of chat pages share: from a request to the turns that it starts, answers or rejoins.

- The stored thread is the truth. Of the history that a page sends, only the last user message reaches the agent.
- A turn's id derives from that message, so a repeated request joins the same turn. It retries one that has failed.
- An answer counts only for a wait that is open on this thread, from a caller who may give it. The first answer wins.
- The rest of the history only says what the page need not be sent again.
"""

import hashlib
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from hames.definitions.agents import AgentSpec
from hames.errors import Conflict, NotFound, UsageError
from hames.journal import blobs
from hames.journal.events import ENDED
from hames.journal.values import Json, JsonObject, encode, require_label
from hames.runs.answers import AnsweredBy
from hames.runs.caller import Caller
from hames.runs.views import open_waits
from hames.runtime.catalog import Runnable
from hames.server import redaction
from hames.server.dependencies import RequestContext
from hames.server.protocols.attachments import Attachment, as_typed, with_attachments
from hames.server.protocols.parts import ASKING_WAITS, Part, Rest, Result, Text, parts_of, recorded_parts
from hames.server.watch import Watch
from hames.store.records import RunRecord
from hames.store.tables.runs import RunFilter

MAX_TURNS_SHOWN = 100
USER_MESSAGE = ":user"  # With a run's id before it, it is the id of that turn's message in a history.
NOT_ANSWERED = "[The user chose not to answer.]"
NOTICES = {
    "queued": "This message is queued behind an earlier one, which is waiting for someone.",
    "waiting": "This is waiting for something else to happen, and will go on by itself after that.",
    "blocked": "This is on hold until someone has checked it.",
    "limit": "The agent reached a limit before it had finished.",
    "cancelled": "This was cancelled.",
    "failed": "Something went wrong, so this has no answer.",
}
CUT_SHORT = "the connection ended before the turn did. The turn goes on, and the same request rejoins it"


@dataclass(frozen=True, slots=True)
class UserMessage:
    id: str
    text: str
    attachments: Sequence[Attachment] = ()


@dataclass(frozen=True, slots=True)
class Answer:
    """With neither `approved` nor `text`, the user has dismissed what was asked."""

    to: str  # A run's id, a colon, and a wait's id or path.
    approved: bool | None = None
    comment: str | None = None
    args: Json = None
    text: str | None = None
    is_old: bool = False  # It is from further back in the history, so it is passed over unless it can still be given.


@dataclass(frozen=True, slots=True)
class PageRequest:
    message: UserMessage | None  # The last one that the user sent.
    may_start: bool  # The message is the user's latest act, and not one that the page is merely repeating.
    answers: Sequence[Answer] = ()
    params: Mapping[str, object] | None = None
    held: Mapping[str, str] = field(default_factory=dict)  # The text that the page has of each reply.
    regenerates: bool = False  # The user has asked for the turn again, so one that was cancelled is retried too.


@dataclass(frozen=True, slots=True)
class PastTurn:
    run: RunRecord
    message: str
    parts: list[Part]


async def find_agent(ctx: RequestContext, name: str) -> Runnable:
    agent = await ctx.runs.definition(name)
    if not isinstance(agent.spec, AgentSpec):
        raise NotFound(f"{name} is a workflow, and only agents chat")
    return agent


def has_structured_output(agent: Runnable) -> bool:
    return isinstance(agent.spec, AgentSpec) and agent.spec.agent.output_schema is not None


def ask_id(rest: Rest, ask: JsonObject) -> str:
    """The `to` of an answer."""
    return f"{rest.run['id']}:{ask['id']}"


def describe_ask(rest: Rest, ask: JsonObject, caller: Caller) -> JsonObject:
    """What a page needs to show an approval or a question, where the protocol has no field for it."""
    shown = {name: ask[name] for name in ("message", "tool", "args", "until") if name in ask}
    return shown | {"mayAnswer": caller.may_answer(rest.run["user"], ask)}


def is_failure(rest: Rest) -> bool:
    return rest.run["status"] == "failed" and not rest.is_at_limit


class Chat:
    """One request's dealings with one thread."""

    def __init__(self, ctx: RequestContext, name: str, agent: Runnable, thread: str) -> None:
        """`name` is the agent as the request named it, perhaps with a version."""
        self._ctx = ctx
        self._name = name
        self._agent = agent
        self._thread = require_label(thread, "a thread's name")
        self._is_structured = has_structured_output(agent)

    async def take(self, request: PageRequest) -> tuple[RunRecord, AsyncIterator[Part]]:
        """Act on a request. Return the last turn that it concerns, and the parts of all that it concerns."""
        ctx, message = self._ctx, request.message
        watch = ctx.watch()
        answers = [each for each in request.answers if not each.is_old or await self._is_awaited(each)]
        runs = {id: await self._require_turn(id) for id in dict.fromkeys(map(_run_of, answers))}
        own = await self._turn_of(message) if message else None
        is_new = own is None and message is not None and request.may_start
        if not (runs or own or is_new):
            raise UsageError("the last message must be the user's, unless the request answers or rejoins a turn")
        streams = {id: self._parts(watch, run, request.held) for id, run in runs.items()}
        for answer in answers:
            await self._answer(runs[_run_of(answer)], answer, has_new_message=is_new)
        if message and is_new:
            own = await self._start(message, request.params)
        elif own and not answers:
            await self._retry_if_stopped(own, request.regenerates)
        if own and own.id not in runs and all((own.turn or 0) > (run.turn or 0) for run in runs.values()):
            runs[own.id], streams[own.id] = own, self._parts(watch, own, request.held)
        in_order = sorted(runs.values(), key=lambda run: run.turn or 0)
        return in_order[-1], self._in_turn([streams[run.id] for run in in_order], request.held)

    def rejoin(self, turns: Sequence[RunRecord], held: Mapping[str, str]) -> AsyncIterator[Part]:
        """Follow the last of these turns, after any that it is queued behind."""
        watch, runs = self._ctx.watch(), [*(run for run in turns[:-1] if run.status not in ENDED), turns[-1]]
        return self._in_turn([self._parts(watch, run, held) for run in runs], held)

    async def latest_turns(self, limit: int) -> list[RunRecord]:
        """The oldest comes first. A thread that the caller does not see has none."""
        wanted = RunFilter(self._ctx.caller.tenant, name=self._agent.name, thread=self._thread)
        return sorted(await self._ctx.runs.records(limit, wanted), key=lambda run: run.turn or 0)

    async def history(self) -> list[PastTurn]:
        """A turn that is under way has no `Rest`."""
        turns = []
        for run in await self.latest_turns(MAX_TURNS_SHOWN):
            parts = await self._recorded(run, {})
            if parts and isinstance(rest := parts[-1], Rest):
                parts[-1:] = [*_notice(rest, {}, also_of_failure=True), rest]
            turns.append(PastTurn(run, await self._message_of(run), parts))
        return turns

    def _parts(self, watch: Watch, run: RunRecord, held: Mapping[str, str]) -> AsyncIterator[Part]:
        return parts_of(self._ctx.engine, watch, run, is_structured=self._is_structured, held=held)

    async def _recorded(self, run: RunRecord, held: Mapping[str, str]) -> list[Part]:
        parts = await recorded_parts(self._ctx.engine, run, is_structured=self._is_structured, held=held)
        return list(map(self._shown, parts))

    def _shown(self, part: Part) -> Part:
        if isinstance(part, Rest) and self._ctx.has_minted_key:
            return part.redacted()
        if isinstance(part, Result) and part.error and self._ctx.has_minted_key:
            return replace(part, error=redaction.of_call_error(part.error))
        return part

    async def _message_of(self, run: RunRecord) -> str:
        store = self._ctx.engine.store
        [started] = await store.journals.read(run.uid, 0, 1)
        return as_typed((await store.blobs.restore(run.tenant, blobs.only(started.data, "request")))["request"])

    async def _in_turn(self, streams: list[AsyncIterator[Part]], held: Mapping[str, str]) -> AsyncIterator[Part]:
        """The turns one after another, up to the first that needs someone. Only the last has its `Rest`."""
        for stream in streams:
            rest = None
            async for whole in stream:
                if isinstance(part := self._shown(whole), Rest):
                    rest = part
                else:
                    yield part
            if rest is None:
                return
            goes_on = rest.run["status"] in ENDED and stream is not streams[-1]
            for part in _notice(rest, held, also_of_failure=goes_on):
                yield part
            if not goes_on:
                for part in await self._holding_up(rest, held) or [rest]:
                    yield part
                return

    async def _holding_up(self, rest: Rest, held: Mapping[str, str]) -> list[Part]:
        """What an earlier turn asks is asked again, or a page that has lost it could never get the thread moving."""
        if not (rest.behind and (earlier := await self._find_turn(rest.behind))):
            return []
        parts = await self._recorded(earlier, held)
        return parts if parts and isinstance(parts[-1], Rest) and parts[-1].asks else []

    async def _find_turn(self, id: str) -> RunRecord | None:
        with suppress(NotFound):
            if (run := await self._ctx.runs.find(require_label(id, "a run's id"))).thread == self._thread:
                return run
        return None

    async def _require_turn(self, id: str) -> RunRecord:
        if not (id and (run := await self._find_turn(id))):
            raise NotFound("the request answers something that no turn of this thread has asked")
        return run

    def _turn_id(self, message: UserMessage) -> str:
        sources = [each.source for each in message.attachments]
        sent = [self._ctx.caller.user, self._thread, self._name, message.id, message.text, sources]
        return hashlib.sha256(encode(sent)).hexdigest()[:20]

    async def _turn_of(self, message: UserMessage) -> RunRecord | None:
        """The turn that the message began, or whose question it answered."""
        caller, id = self._ctx.caller, self._turn_id(message)
        from_history = message.id.removesuffix(USER_MESSAGE) if message.id.endswith(USER_MESSAGE) else None
        run = await self._find_turn(from_history) if from_history else None
        if run and not message.attachments and await self._message_of(run) == message.text:  # An edit keeps its id.
            return run
        if run := await self._find_turn(id):
            return run
        answered = await AnsweredBy(self._ctx.engine, caller.tenant, caller.user, self._thread, id).recall()
        if not (answered and (run := await self._find_turn(answered["run"]))):
            return None
        # The server may have died before the answer was stored. The start then gives it again.
        return None if any(wait["id"] == answered["wait"] for wait in await open_waits(self._ctx.engine, run)) else run

    async def _start(self, message: UserMessage, params: Mapping[str, object] | None) -> RunRecord:
        if not (message.text.strip() or message.attachments):
            raise UsageError("the user's message is empty")
        text, params = await with_attachments(self._ctx, self._agent, message.text, params, message.attachments)
        return await self._ctx.runs.start(
            self._name, params, message=text, id=self._turn_id(message), thread=self._thread
        )

    async def _retry_if_stopped(self, run: RunRecord, regenerates: bool) -> None:
        if run.status != "failed" and not (regenerates and run.status == "cancelled"):
            return
        try:
            await self._ctx.runs.retry(run.id)
        except Conflict:  # The thread has gone on, or a second request was first.
            if regenerates and (await self._ctx.runs.find(run.id)).status == run.status:
                raise Conflict("only the thread's last turn can be tried again; send a new message") from None

    async def _is_awaited(self, answer: Answer) -> bool:
        run = await self._find_turn(_run_of(answer)) if _run_of(answer) else None
        wait = _named_wait(answer, await open_waits(self._ctx.engine, run)) if run else None
        return bool(run and wait and self._ctx.caller.may_answer(run.username, wait))

    async def _answer(self, run: RunRecord, answer: Answer, *, has_new_message: bool) -> None:
        """An answer that comes too late is dropped, and the stream tells what became of the call."""
        ctx = self._ctx
        if (wait := _named_wait(answer, await open_waits(ctx.engine, run))) is None:
            return
        if answer.approved is None and answer.text is None:
            if not ctx.caller.may_answer(run.username, wait) or (has_new_message and wait["kind"] == "question"):
                return
            answer = replace(answer, approved=False, text=NOT_ANSWERED)
        with suppress(Conflict):
            if wait["kind"] == "approval" and answer.approved is not None:
                await ctx.runs.approve(run.id, wait["id"], answer.approved, answer.comment, answer.args)
            elif wait["kind"] == "question" and answer.text is not None:
                await ctx.runs.answer(run.id, wait["id"], answer.text)
            else:
                needs = "`approved`, true or false" if wait["kind"] == "approval" else "text"
                raise UsageError(f"the answer to this {wait['kind']} needs {needs}")


def _run_of(answer: Answer) -> str:
    return answer.to.rpartition(":")[0]


def _named_wait(answer: Answer, waits: list[JsonObject]) -> JsonObject | None:
    """A path names only a question, since a later approval at the same path may be of other arguments."""
    asked = answer.to.rpartition(":")[2]
    named = (wait for wait in waits if asked == wait["id"] or (wait["kind"], wait["path"]) == ("question", asked))
    return next((wait for wait in named if wait["kind"] in ASKING_WAITS), None)


def _notice(rest: Rest, held: Mapping[str, str], *, also_of_failure: bool) -> list[Part]:
    """Say in words why there is no answer, unless the protocol has a way of its own to say it."""
    if rest.run["status"] == "succeeded" or rest.asks or (is_failure(rest) and not also_of_failure):
        return []
    why = "limit" if rest.is_at_limit else rest.run["status"]
    id = f"{rest.run['id']}:notice-{why}"
    return [] if id in held else [Text(id, NOTICES.get(why, NOTICES["waiting"]))]
