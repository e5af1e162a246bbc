"""An agent's memory during one run, and how it passes from one turn of a thread to the next.

On a thread, each change is a step of type `memory`. The next turn folds those steps, so it sees all that happened
however this turn ended, and it saves the new blocks in the store. Only ended turns are saved, and a turn is never
retried once a later turn exists. So saved blocks are final, and a journal can refer to them by position.
"""

from hames.agents.context.memory import Block, Memory, describe_failure
from hames.agents.context.window import QUOTE_SHARE, clip
from hames.agents.generations import generations_before
from hames.clock import iso_time
from hames.definitions.templates.engine import as_text
from hames.errors import StepError
from hames.journal import blobs, paths
from hames.journal.events import Event, Kind, error_from_json
from hames.journal.secrets import Secrets
from hames.journal.values import File, Json, JsonObject, decode, encode
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.kernel.view import RunView
from hames.models.messages import Message, user_message
from hames.store.store import Store
from hames.store.tables.thread_blocks import ThreadBlocks
from hames.tools import untrusted
from hames.tools.gate import Gate

STEP = ":memory"
TURNS_PER_READ = 20
LAST_TURN = 2**62
IMPORTED_QUOTE_TOKENS = 200
LATE_RESULT_TOKENS = 300
LATE_ARGUMENTS_TOKENS = 60
MADE = as_text({"took_effect": True, "message": "The call succeeded. The turn was stopped before its result was read."})
NOT_MADE = describe_failure(StepError("The turn was stopped, and the call did not take effect.", code="not_made"))
_ENDINGS = (Kind.STEP_DONE, Kind.STEP_FAILED, Kind.WITHDRAWN)


class Conversation:
    def __init__(self, memory: Memory, filed: "FiledBlocks | None" = None) -> None:
        self.memory = memory
        self.filed = filed  # Set only on a thread.
        self.filed_end = memory.end if filed else 0  # In a run, the blocks before this position are in the store.

    @classmethod
    async def open(cls, scope: Scope, gate: Gate, *, remember: bool = False) -> "Conversation":
        """Only a run's top-level agent uses the thread, or one that is told to `remember`.

        A fork has no thread, but it keeps the memory that it inherited.
        """
        run = scope.run
        has_thread = run.record.thread is not None or paths.join(scope.path, STEP) in run.state.outcomes
        if scope.path and not (remember and has_thread):
            return cls(Memory())
        if not has_thread:
            return cls(_given_memory(run))
        step = Step("memory", {}, lambda _: _carry_over(run, gate), retries=3, wraps_values=True)
        carried = await scope.step(STEP, step)
        untrusted.add_mark(scope, carried.get("untrusted"))
        filed = FiledBlocks(run.store, run.secrets, run.record.tenant, carried["thread"])
        return cls(await _load(run, filed, carried), filed)

    @classmethod
    async def of_thread(cls, filed: "FiledBlocks") -> "Conversation":
        """A thread so far, for reading. Every block counts as archived, so that recall finds it."""
        events, turn = await filed.last_agent_turn(LAST_TURN)
        carried, changes = await filed.last_conversation(events) if events else ({"head": {"end": 0}}, [])
        memory = Memory(end=carried["head"]["end"])
        for _, change in changes:
            memory.apply(change)
        await filed.add_imports(memory, turn, LAST_TURN)
        memory.start = memory.end
        return cls(memory, filed)

    async def change(self, scope: Scope, beside: str = "", **change: Json) -> None:
        """Apply a change with `Memory.apply`. Parallel branches pass their step name as `beside` for a unique path."""

        async def record(_: Attempt) -> JsonObject:
            return change

        self.memory.apply(change)
        if self.filed:
            await scope.step(beside + STEP, Step("memory", {}, record, wraps_values=True))

    async def add(self, scope: Scope, message: Message) -> None:
        await self.change(scope, add={"message": message})

    async def pin(self, scope: Scope, key: str, text: str) -> None:
        """Keep showing `text` after the last block has left the window. It replaces an earlier text with this key."""
        await self.change(scope, ":pin", pin={key: {"text": text, "at": self.memory.end - 1}})

    async def note(self, scope: Scope, text: str) -> None:
        """Add a note from the runtime for the model to read."""
        await self.add(scope, user_message(f"[{text}]"))

    async def add_user_message(self, scope: Scope, message: Message, budget: int) -> None:
        quote = clip(message["content"], int(budget * QUOTE_SHARE))
        quotes = {"request": quote, "request_at": self.memory.end} if self.memory.end else {"opening": quote}
        await self.change(scope, add={"message": message, "by_user": True}, **quotes)

    async def block(self, position: int) -> Block | None:
        memory = self.memory
        if position >= memory.first_held:
            return next(iter(memory.between(position, position + 1)), None)
        stored = await self.filed.read(position, position + 1) if self.filed else []
        return next(iter(stored), None)


class FiledBlocks:
    """What the store holds of a thread's earlier turns. Secrets in it are masked, as in events."""

    def __init__(self, store: Store, secrets: Secrets, tenant: str, thread: str) -> None:
        self.table = ThreadBlocks(store.database, store.commits, tenant, thread)
        self._store = store
        self._secrets = secrets
        self._tenant = tenant
        self._thread = thread

    async def file(self, start: int, blocks: list[Block]) -> None:
        await self.table.put(start, [self._secrets.mask(block.to_json()) for block in blocks])

    async def read(self, start: int, end: int) -> list[Block]:
        return list(map(self._block, await self.table.read(start, end)))

    async def last_agent_turn(self, before_turn: int) -> tuple[list[Event], int]:
        """Its events and its number. Turns that never began or did not run an agent are skipped."""
        while earlier := await self._store.runs.turns_before(self._tenant, self._thread, before_turn, TURNS_PER_READ):
            for run in earlier:
                events, before_turn = await self._store.journals.read(run.uid), run.turn or 0
                if any(map(_is_memory_step, events)):
                    return events, before_turn
        return [], 0

    async def last_conversation(self, events: list[Event]) -> tuple[JsonObject, list[tuple[str, JsonObject]]]:
        """What the last agent in these events began with, and each of its changes with the path of its step."""
        changes: list[tuple[str, JsonObject]] = []
        for step in filter(_is_memory_step, reversed(events)):
            if "head" in (output := await self.output_of(step)):
                return output, changes[::-1]
            dated = {"add": output["add"] | {"at": iso_time(step.at)}} if "add" in output else {}
            changes.append((step.path, output | dated))
        raise AssertionError("a conversation's first memory step holds its head")

    async def add_imports(self, memory: Memory, after_turn: int, before_turn: int) -> None:
        for stored in await self._store.threads.imports_between(self._tenant, self._thread, after_turn, before_turn):
            block = self._secrets.unmask(stored)
            if not memory.end and block.get("by_user"):
                memory.opening = clip(block["message"]["content"], IMPORTED_QUOTE_TOKENS)
            memory.apply({"add": block})

    async def output_of(self, step: Event) -> Json:
        stored = await self._store.blobs.restore(self._tenant, blobs.only(step.data, "output"))
        return self._secrets.unmask(stored)["output"]

    def _block(self, stored: JsonObject) -> Block:
        return Block(**self._secrets.unmask(stored))


def _given_memory(run: RunView) -> Memory:
    """What the run was started with. It is empty, unless an eval case supplies earlier turns."""
    memory = Memory()
    for change in run.state.started.data.get("memory", ()):
        memory.apply(change | {"add": run.secrets.unmask(change["add"])} if "add" in change else change)
    return memory


async def _load(run: RunView, filed: FiledBlocks, carried: JsonObject) -> Memory:
    head = carried["head"] | run.secrets.unmask(decode((await run.read_file(carried["notes"])).data))
    blocks = await filed.read(head["start"], head["end"])
    # A fork can outlive its original thread, so some blocks may have been erased.
    return Memory(blocks, **head | {"start": head["end"] - len(blocks)})


async def _carry_over(run: RunView, gate: Gate) -> JsonObject:
    thread = run.record.thread or ""
    filed, memory, known = FiledBlocks(run.store, run.secrets, run.record.tenant, thread), _given_memory(run), 0
    own_turn, mark = run.record.turn or 0, None
    if events := await _own_conversation(run):
        turn = own_turn
    else:
        events, turn = await filed.last_agent_turn(own_turn)
        mark = untrusted.mark_in(events)
    if events:
        carried, changes = await filed.last_conversation(events)
        memory, mark = await _load(run, filed, carried), mark or carried.get("untrusted")
        known, last_added_at = memory.end, None
        for path, change in changes:
            memory.apply(change)
            last_added_at = paths.shown(path) if "add" in change else last_added_at
        if last_added_at and (late := await _late_results(run, filed, gate, events, last_added_at, memory.blocks[-1])):
            memory.apply({"amend": {"results": late}})
    await filed.add_imports(memory, turn, own_turn)
    await filed.file(known, memory.between(known, memory.end))
    head = memory.head()
    # These fields rarely change, so as a file they are stored once for all the turns between compactions.
    steady: JsonObject = {
        name: head.pop(name) for name in ("opening", "backbone", "summaries", "pinned") if name in head
    }
    notes = File(encode(run.secrets.mask(steady)), "notes.json", "application/json")
    return {"thread": thread, "head": head, "notes": notes} | ({"untrusted": untrusted.as_read(mark)} if mark else {})


async def _own_conversation(run: RunView) -> list[Event]:
    """If another agent of this run has had the thread, the events of the generation in which it did."""
    if any(map(_is_memory_step, run.state.outcomes.values())):
        return await run.store.journals.read(run.record.uid, run.state.started.seq)
    async for events in generations_before(run.store, run.record.uid, run.state.started.seq):
        if any(map(_is_memory_step, events)):
            return events
    return []


async def _late_results(
    run: RunView, filed: FiledBlocks, gate: Gate, events: list[Event], turn: str, block: Block
) -> dict[str, str]:
    """Return the results of the tool calls that were still running when their turn was stopped.

    Such a call ended in the cancel's grace period, or a person resolved it. Unless told, the model would repeat it.
    """
    endings = {event.path: event for event in events if event.kind in (Kind.INTENT, *_ENDINGS)}
    questions = {event.path for event in events if event.kind == Kind.WAIT_OPENED and event.data["kind"] == "question"}
    results = {}
    for number, call in block.calls.items():
        path = f"{turn}/tool#{number}"
        ending = endings.get(f"{path}:after") or endings.get(path)
        if number in block.results:
            continue
        if ending is None or ending.kind == Kind.INTENT:
            if done := await _effects_inside(run, gate, events, path):
                stopped = StepError(
                    "The turn was stopped first, after these.", code="interrupted", details={"effects_done": done}
                )
                results[number] = describe_failure(stopped)
        elif ending.kind == Kind.WITHDRAWN:
            results[number] = NOT_MADE
        elif ending.kind == Kind.STEP_FAILED:
            results[number] = describe_failure(error_from_json(run.secrets.unmask(ending.data)["error"]))
        elif ending.path == path and gate.hooks("after", call.name):
            results[number] = MADE  # The output is withheld, because the hooks that may redact it have not run.
        else:
            output = await filed.output_of(ending)
            is_answer = ending.path in questions  # Its output also says who answered, which a model is not told.
            results[number] = clip(as_text(output["text"] if is_answer else output), LATE_RESULT_TOKENS)
    return results


async def _effects_inside(run: RunView, gate: Gate, events: list[Event], path: str) -> list[str]:
    """The effects that a script, sub-agent or workflow had done when it was stopped. Outputs may need hooks to run."""
    inside = [event for event in events if paths.is_inside(event.path, path)]
    intents, done = {event.path: event for event in inside if event.kind == Kind.INTENT}, []
    for ending in inside:
        happened = ending.kind == Kind.STEP_DONE or (
            ending.kind == Kind.STEP_FAILED and ending.data["error"].get("happened")
        )
        if happened and (intent := intents.get(ending.path)):
            stored = await run.store.blobs.restore(run.record.tenant, blobs.only(intent.data, "request"))
            request = run.secrets.unmask(stored)["request"]
            if tool := request.get("tool"):
                bound = gate.find(tool).policy.bind if gate.has(tool) else {}  # A model never sees those.
                args = {name: value for name, value in request["args"].items() if name not in bound}
                done.append(f"{tool} {clip(as_text(args), LATE_ARGUMENTS_TOKENS)}")
            else:
                done.append(ending.path.removeprefix(f"{path}/"))
    return done


def _is_memory_step(event: Event) -> bool:
    return event.kind == Kind.STEP_DONE and event.data["type"] == "memory"
