"""An agent's memory during one run, and how it passes from turn to turn of a thread.

On a thread, each change is a step of type `memory`. The next turn folds those steps, so it gets all that happened
however this one ends, and files the new blocks in the store. Only ended turns are filed, and a turn with a later one
is never retried, so filed blocks are final and a journal may refer to them by position.
"""

from hames.agents.clipping import clip
from hames.agents.keywords import index_terms
from hames.agents.memory import Block, Memory
from hames.agents.window import QUOTE_SHARE
from hames.journal import blobs
from hames.journal.events import Kind
from hames.journal.values import File, Json, JsonObject, decode, encode
from hames.kernel.run import ActiveRun
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.models.messages import Message, user_message
from hames.store.conversations import ThreadBlocks

STEP = ":memory"
TURNS_PER_READ = 20


class Conversation:
    def __init__(self, memory: Memory, filed: ThreadBlocks | None = None) -> None:
        self.memory = memory
        self.filed = filed  # the blocks of a thread's earlier turns

    @classmethod
    async def open(cls, scope: Scope) -> "Conversation":
        """Only the run's own agent has the thread. A fork has it too, by the step that it inherited."""
        run = scope.run
        if scope.path:
            return cls(Memory())
        if run.record.thread is None and STEP not in run.state.outcomes:
            memory = Memory()
            for change in run.state.started.data.get("memory", ()):  # a case of an eval may bring its earlier turns
                memory.apply(change)
            return cls(memory)
        carried = await scope.step(STEP, Step("memory", {}, lambda _: _carry_over(run), retries=3))
        filed = _filed(run, carried["thread"])
        return cls(await _load(filed, carried, (await scope.read_file(carried["notes"])).data), filed)

    async def change(self, scope: Scope, beside: str = "", **change: Json) -> None:
        """Apply a change as `Memory.apply` does. Branches that share a path name the step that theirs is `beside`."""

        async def record(_: Attempt) -> JsonObject:
            return change

        self.memory.apply(change)
        if self.filed:
            await scope.step(beside + STEP, Step("memory", {}, record))

    async def add(self, scope: Scope, message: Message) -> None:
        await self.change(scope, add={"message": message})

    async def note(self, scope: Scope, text: str) -> None:
        """Tell the model something in the runtime's own voice."""
        await self.add(scope, user_message(f"[{text}]"))

    async def hear(self, scope: Scope, message: Message, budget: int) -> None:
        """Take in a message from the user."""
        quote = clip(message["content"], int(budget * QUOTE_SHARE))
        quotes = {"request": quote, "request_at": self.memory.end} if self.memory.end else {"opening": quote}
        await self.change(scope, add={"message": message, "by_user": True}, **quotes)

    async def block(self, position: int) -> Block | None:
        memory = self.memory
        if position >= memory.first_held:
            return next(iter(memory.between(position, position + 1)), None)
        stored = await self.filed.read(position, position + 1) if self.filed else []
        return Block(**stored[0]) if stored else None


async def _load(filed: ThreadBlocks, carried: JsonObject, notes: bytes) -> Memory:
    head = carried["head"] | decode(notes)
    blocks = [Block(**stored) for stored in await filed.read(head["start"], head["end"])]
    # A fork outlives the thread that it came from, whose blocks may have been erased.
    return Memory(blocks, **head | {"start": head["end"] - len(blocks)})


async def _carry_over(run: ActiveRun) -> JsonObject:
    thread = run.record.thread or ""
    filed, memory = _filed(run, thread), Memory()
    if steps := await _memory_steps_of_last_turn(run):
        memory = await _load(filed, steps[0], await run.read_file(steps[0]["notes"]["file"]))
        known = memory.end
        for change in steps[1:]:
            memory.apply(change)
        new = memory.between(known, memory.end)
        await filed.file(known, [(block.to_json(), index_terms(block.text())) for block in new])
    head = memory.head()
    # These change only at a compaction. As a file, they are stored once for all the turns in between.
    notes = encode({name: head.pop(name) for name in ("opening", "backbone", "summaries")})
    return {"thread": thread, "head": head, "notes": File(notes, "notes.json", "application/json")}


async def _memory_steps_of_last_turn(run: ActiveRun) -> list[JsonObject]:
    """A turn that never began, or that was no agent's, has none and is passed over."""
    store, turn = run.store, run.record
    while earlier := await store.runs.earlier_turns(turn, TURNS_PER_READ):
        for turn in earlier:
            events = await store.journals.read(turn.uid)
            steps = [each.data for each in events if each.kind == Kind.STEP_DONE and each.data["type"] == "memory"]
            if steps:
                return [
                    (await store.blobs.restore(turn.tenant, blobs.only(data, "output")))["output"] for data in steps
                ]
    return []


def _filed(run: ActiveRun, thread: str) -> ThreadBlocks:
    return ThreadBlocks(run.store.database, run.store.commits, run.record.tenant, thread)
