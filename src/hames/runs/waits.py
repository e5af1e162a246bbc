"""What people need in order to answer waits: which come first, why one is asked, and how one ended."""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, replace

from hames.clock import iso_time
from hames.errors import NotFound
from hames.journal import paths
from hames.journal.events import BLOCKING_WAITS, ENDED, Event, Kind
from hames.journal.secrets import shorten
from hames.journal.summary import describe_wait
from hames.journal.values import Json, JsonObject
from hames.runs import views
from hames.runs.caller import Caller
from hames.runtime.engine import Engine
from hames.store.records import RunRecord
from hames.store.tables.runs import RunFilter

ANSWERABLE = ("signal", "approval", "question", *BLOCKING_WAITS)
MAX_RUNS_IN_INBOX = 5000
RUNS_PER_READ = 500
EVENTS_LOOKED_BACK = 5000
MESSAGES_SHOWN = 6
MESSAGE_CHARS = 2000

_CLOSING = (Kind.STEP_DONE, Kind.STEP_FAILED, Kind.WAIT_CLOSED, Kind.WITHDRAWN)
_CLOSING_AN_UNDO = (Kind.SCOPE_DONE, Kind.SCOPE_FAILED, Kind.SCOPE_RETRIED)


@dataclass(frozen=True, slots=True)
class Inbox:
    waits: list[JsonObject]
    counts: Counter[str]  # By kind, of the waits that fit the search.
    is_partial: bool  # More runs wait than were read.


class WaitService:
    def __init__(
        self,
        engine: Engine,
        caller: Caller,
        find: Callable[[str], Awaitable[RunRecord]],
        records: Callable[[int, RunFilter], Awaitable[list[RunRecord]]],
    ) -> None:
        """`find` and `records` give only the runs that the caller sees."""
        self._engine = engine
        self._store = engine.store
        self._caller = caller
        self._find = find
        self._records = records

    async def open_in(self, run: RunRecord) -> list[JsonObject]:
        """A run's open waits, as they are listed among those of other runs."""
        about = {"run": run.id, "name": run.name, "user": run.username, "thread": run.thread, "run_status": run.status}
        waits = await views.with_key_uses(self._engine, run, await views.open_waits(self._engine, run))
        return [wait | about | {"may_answer": self._caller.may_answer(run.username, wait)} for wait in waits]

    async def inbox(self, kinds: Collection[str], search: str) -> Inbox:
        """What the caller may answer comes first, and of that what blocks a run. Then the oldest come first."""
        # Runs in doubt are read apart, so that no number of approvals can hide one.
        groups = [await self._needing(each) for each in (("blocked", *ENDED), ("waiting", "running", "queued"))]
        runs = {run.uid: run for group in groups for run in group}.values()
        waits = [wait for run in runs for wait in await self.open_in(run) if wait["kind"] in ANSWERABLE]
        if words := search.casefold().split():
            waits = [wait for wait in waits if _holds_all(wait, words)]
        chosen = [wait for wait in waits if not kinds or wait["kind"] in kinds]
        chosen.sort(key=lambda wait: (not wait["may_answer"], wait["kind"] not in BLOCKING_WAITS, wait["since"]))
        is_partial = any(len(group) >= MAX_RUNS_IN_INBOX for group in groups)
        return Inbox(chosen, Counter(wait["kind"] for wait in waits), is_partial)

    async def history(self, id: str) -> list[JsonObject]:
        """Every wait that has asked for a person in the run's current generation, oldest first."""
        run = await self._find(id)
        return [await self._describe(run, story) for story in _stories(await self._store.journals.current(run))]

    async def one(self, id: str, wait_id: str) -> JsonObject:
        """A wait, open or not, with what led to it."""
        run = await self._find(id)
        events = await self._store.journals.current(run)
        start = next(event for event in events if event.seq == run.first_seq)
        if not (story := _story_of(events, wait_id)) and run.first_seq:
            # A run that goes on as new does so just after an answer, and whoever gave that asks how it went.
            from_seq = max(run.first_seq - EVENTS_LOOKED_BACK, 0)
            events = await self._store.journals.read(run.uid, from_seq, run.first_seq + 1 - from_seq)
            story = _story_of(events, wait_id)
        if story is None:
            raise NotFound(f"run {id} has no wait {wait_id!r}")
        started = await self._store.blobs.restore(run.tenant, start.data)
        context = {"request": started["request"], "conversation": await self._conversation(run, events, story.opened)}
        wait = await self._describe(run, story)
        context |= {"run_status": run.status, "may_answer": self._caller.may_answer(run.username, wait)}
        return wait | context | await self.said_since(wait, run.thread)

    async def said_since(self, wait: JsonObject, thread: str | None) -> JsonObject:
        """The last messages that are queued behind an approval. One of them may take the request back."""
        if thread is None or wait["kind"] != "approval":
            return {}
        queued = await self._records(MESSAGES_SHOWN, RunFilter(self._caller.tenant, ("queued",), thread=thread))
        messages = []
        for run in (each for each in reversed(queued) if each.held):
            [started] = await self._store.journals.read(run.uid, limit=1)
            request = (await self._store.blobs.restore(run.tenant, started.data))["request"]
            messages += [shorten(request["message"], MESSAGE_CHARS)] if request.get("message") else []
        return {"later_messages": messages}

    async def _needing(self, statuses: tuple[str, ...]) -> list[RunRecord]:
        wanted, found = RunFilter(self._caller.tenant, statuses, needs_answer=True), list[RunRecord]()
        while len(found) < MAX_RUNS_IN_INBOX:
            found += (page := await self._records(RUNS_PER_READ, wanted))
            if len(page) < RUNS_PER_READ:
                break
            wanted = replace(wanted, before_uid=page[-1].uid)
        return found

    async def _describe(self, run: RunRecord, story: "_Story") -> JsonObject:
        restore = self._store.blobs.restore
        wait = describe_wait(replace(story.opened, data=await restore(run.tenant, story.opened.data)))
        mail = await restore(run.tenant, story.answer.data) if story.answer else None
        if story.state == "open":  # An answer counts from when it was acknowledged, and not from when it is read.
            mail = await self._store.inbox.find(run.uid, wait["id"])
        if mail is None:
            return wait | {"state": story.state, "answer": None}
        given = {"data": mail["data"]} if wait["kind"] == "signal" else mail.get("data", {"resolution": "retry"})
        return wait | {"state": "answered", "answer": given | {"by": mail["by"], "at": iso_time(mail["sent_at"])}}

    async def _conversation(self, run: RunRecord, events: list[Event], opened: Event) -> list[JsonObject]:
        """The last messages of the model call that asked for this, with that call's own words."""
        enclosing = set(paths.ancestors(opened.path))
        parts = [each for each in events if each.path in enclosing and each.data.get("type") == "model"]
        call: JsonObject = {}
        for part in (each for each in parts if each.path == parts[-1].path):
            call |= await self._store.blobs.restore(run.tenant, part.data)
        if "output" not in call:
            return []
        said = [
            {"role": message["role"], "content": shorten(message["content"], MESSAGE_CHARS)}
            for message in (*call["request"]["messages"], call["output"]["message"])
            if message["role"] in ("user", "assistant") and message["content"]
        ]
        return said[-MESSAGES_SHOWN:]


@dataclass(slots=True)
class _Story:
    opened: Event
    state: str = "open"  # It becomes answered, expired or withdrawn.
    answer: Event | None = None


def _story_of(events: Iterable[Event], wait_id: str) -> _Story | None:
    return next((each for each in _stories(events) if each.opened.data["id"] == wait_id), None)


def _stories(events: Iterable[Event]) -> list[_Story]:
    stories, open_at, mail = list[_Story](), dict[str, _Story](), dict[int, Event]()
    for event in events:
        story = open_at.get(event.path)
        if event.kind in (Kind.SIGNAL, Kind.ANSWER, Kind.RETRY):
            mail[event.seq] = event
        elif event.kind == Kind.WAIT_OPENED:
            if story:
                open_at.pop(event.path).state = "withdrawn"
            if event.data["kind"] in ANSWERABLE and not event.data.get("hidden"):
                stories.append(open_at.setdefault(event.path, _Story(event)))
        elif event.kind in (Kind.RUN_ENDED, Kind.RUN_CONTINUED):
            for path in [path for path, each in open_at.items() if each.opened.data["kind"] != "in_doubt"]:
                open_at.pop(path).state = "withdrawn"
        elif story and event.kind in (_CLOSING_AN_UNDO if story.opened.data["kind"] == "undo_failed" else _CLOSING):
            story.answer = mail.get(event.data.get("mail", -1))
            has_expired = event.kind == Kind.STEP_FAILED and event.data.get("type") == "wait"
            open_at.pop(event.path).state = "answered" if story.answer else "expired" if has_expired else "withdrawn"
    return stories


def _holds_all(wait: JsonObject, words: list[str]) -> bool:
    fields = ("run", "name", "user", "thread", "path", "tool", "signal", "item", "message", "args")
    text = " ".join(_text_of(wait.get(name)) for name in fields).casefold()
    return all(word in text for word in words)


def _text_of(value: Json) -> str:
    if isinstance(value, dict | list):
        return " ".join(map(_text_of, value.values() if isinstance(value, dict) else value))
    return "" if value is None else str(value)
