"""An agent's memory during one run, and how it passes from one turn of a thread to the next.

On a thread, each change is a step of type `memory`. The next turn folds those steps, so it sees all that happened
however this turn ended, and it saves the new blocks in the store. Only ended turns are saved, and a turn is never
retried once a later turn exists. So saved blocks are final, and a journal can refer to them by position.
"""

from hames.agents.context.memory import Block, Memory, describe_failure
from hames.agents.context.window import QUOTE_SHARE, clip
from hames.definitions.templates.engine import as_text
from hames.errors import StepError
from hames.journal import blobs, paths
from hames.journal.events import Event, Kind, error_from_json
from hames.journal.values import File, Json, JsonObject, decode, encode
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.kernel.view import RunView
from hames.models.messages import Message, user_message
from hames.retrieval.keywords import index_terms
from hames.store.tables.thread_blocks import ThreadBlocks
from hames.tools.gate import Gate

STEP = ":memory"
TURNS_PER_READ = 20
LATE_RESULT_TOKENS = 300
MADE = as_text({"took_effect": True, "message": "The call succeeded. The turn was stopped before its result was read."})
NOT_MADE = describe_failure(StepError("The turn was stopped, and the call did not take effect.", code="not_made"))
_ENDINGS = (Kind.STEP_DONE, Kind.STEP_FAILED, Kind.WITHDRAWN)


class Conversation:
    def __init__(self, memory: Memory, filed: "FiledBlocks | None" = None) -> None:
        self.memory = memory
        self.filed = filed  # Set only on a thread.

    @classmethod
    async def open(cls, scope: Scope, gate: Gate) -> "Conversation":
        """Only a run's top-level agent uses the thread. A fork uses it too, through the step that it inherited."""
        run = scope.run
        if scope.path:
            return cls(Memory())
        if run.record.thread is None and STEP not in run.state.outcomes:
            memory = Memory()
            for change in run.state.started.data.get("memory", ()):  # An eval case may supply earlier turns.
                memory.apply(change | {"add": run.secrets.unmask(change["add"])} if "add" in change else change)
            return cls(memory)
        step = Step("memory", {}, lambda _: _carry_over(run, gate), retries=3, wraps_values=True)
        carried = await scope.step(STEP, step)
        filed = FiledBlocks(run, carried["thread"])
        return cls(await _load(run, filed, carried), filed)

    async def change(self, scope: Scope, beside: str = "", **change: Json) -> None:
        """Apply a change with `Memory.apply`. Parallel branches pass their step name as `beside` for a unique path."""

        async def record(_: Attempt) -> JsonObject:
            return change

        self.memory.apply(change)
        if self.filed:
            await scope.step(beside + STEP, Step("memory", {}, record, wraps_values=True))

    async def add(self, scope: Scope, message: Message) -> None:
        await self.change(scope, add={"message": message})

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
    """The stored blocks of a thread's earlier turns. Secrets in them are masked, as in events."""

    def __init__(self, run: RunView, thread: str) -> None:
        self.table = ThreadBlocks(run.store.database, run.store.commits, run.record.tenant, thread)
        self._secrets = run.secrets

    async def file(self, start: int, blocks: list[Block]) -> None:
        mask, redact = self._secrets.mask, self._secrets.redact
        await self.table.file(start, [(mask(block.to_json()), index_terms(redact(block.text()))) for block in blocks])

    async def read(self, start: int, end: int) -> list[Block]:
        return list(map(self._block, await self.table.read(start, end)))

    async def without_vectors(self, before: int, limit: int) -> dict[int, Block]:
        return {at: self._block(stored) for at, stored in (await self.table.without_vectors(before, limit)).items()}

    def _block(self, stored: JsonObject) -> Block:
        return Block(**self._secrets.unmask(stored))


async def _load(run: RunView, filed: FiledBlocks, carried: JsonObject) -> Memory:
    head = carried["head"] | run.secrets.unmask(decode((await run.read_file(carried["notes"])).data))
    blocks = await filed.read(head["start"], head["end"])
    # A fork can outlive its original thread, so some blocks may have been erased.
    return Memory(blocks, **head | {"start": head["end"] - len(blocks)})


async def _carry_over(run: RunView, gate: Gate) -> JsonObject:
    thread = run.record.thread or ""
    filed, memory = FiledBlocks(run, thread), Memory()
    if events := await _events_of_last_turn(run):
        first, *changes = [(step.path, await _output(run, step)) for step in events if _is_memory_step(step)]
        memory = await _load(run, filed, first[1])
        known, last_added_at = memory.end, None
        for path, change in changes:
            memory.apply(change)
            last_added_at = paths.shown(path) if "add" in change else last_added_at
        if last_added_at and (late := await _late_results(run, gate, events, last_added_at, memory.blocks[-1])):
            memory.apply({"amend": {"results": late}})
        await filed.file(known, memory.between(known, memory.end))
    head = memory.head()
    # These fields rarely change, so as a file they are stored once for all the turns between compactions.
    notes = encode(run.secrets.mask({name: head.pop(name) for name in ("opening", "backbone", "summaries")}))
    return {"thread": thread, "head": head, "notes": File(notes, "notes.json", "application/json")}


async def _late_results(run: RunView, gate: Gate, events: list[Event], turn: str, block: Block) -> dict[str, str]:
    """Return the results of the tool calls that were still running when their turn was stopped.

    Such a call ended in the cancel's grace period, or a person resolved it. Unless told, the model would repeat it.
    """
    endings = {event.path: event for event in events if event.kind in (Kind.INTENT, *_ENDINGS)}
    results = {}
    for number, call in block.calls.items():
        path = f"{turn}/tool#{number}"
        ending = endings.get(f"{path}:after") or endings.get(path)
        if number in block.results or ending is None or ending.kind == Kind.INTENT:
            continue
        if ending.kind == Kind.WITHDRAWN:
            results[number] = NOT_MADE
        elif ending.kind == Kind.STEP_FAILED:
            results[number] = describe_failure(error_from_json(run.secrets.unmask(ending.data)["error"]))
        elif ending.path == path and gate.hooks("after", call.name):
            results[number] = MADE  # The output is withheld, because the hooks that may redact it have not run.
        else:
            results[number] = clip(as_text(await _output(run, ending)), LATE_RESULT_TOKENS)
    return results


async def _events_of_last_turn(run: RunView) -> list[Event]:
    """Skip turns that never began or did not run an agent."""
    turn = run.record
    while earlier := await run.store.runs.earlier_turns(turn, TURNS_PER_READ):
        for turn in earlier:
            events = await run.store.journals.read(turn.uid)
            if any(map(_is_memory_step, events)):
                return events
    return []


def _is_memory_step(event: Event) -> bool:
    return event.kind == Kind.STEP_DONE and event.data["type"] == "memory"


async def _output(run: RunView, step: Event) -> Json:
    stored = await run.store.blobs.restore(run.record.tenant, blobs.only(step.data, "output"))
    return run.secrets.unmask(stored)["output"]
