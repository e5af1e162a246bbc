"""What `runtime.acting_as` and `hames.Client` both do."""

import asyncio
import threading
from dataclasses import dataclass
from datetime import UTC, date, datetime

import pytest
from pydantic import BaseModel, Field

import hames
from hames.testing import ScriptedModel


class Answer(BaseModel):
    text: str
    due: date = Field(alias="dueOn")


@dataclass
class Parcel:
    label: hames.File
    sent_at: datetime


@hames.tool(effect="read")
def weigh(item: str, call: hames.ToolCall, grams: int = 5) -> tuple[str, int]:
    return item, grams


@hames.workflow
async def pack(ctx: hames.Context, item: str, note: hames.File | None = None) -> Parcel:
    name, grams = await ctx.run(weigh.with_args(item, grams=7))
    return Parcel(
        hames.File(f"{name} {grams}".encode() + (note.data if note else b""), "label.txt"),
        datetime(2027, 1, 2, tzinfo=UTC),
    )


@hames.workflow
async def hold(ctx: hames.Context) -> str:
    return await ctx.wait("go")


def echo(**options):
    return hames.Agent("echo", model=ScriptedModel(lambda request: f"You said {request.prompt}"), **options)


async def test_results_arrive_as_their_declared_types_and_plain_calls_stay_json(sessions):
    agent = hames.Agent(
        "support", model=ScriptedModel(lambda _: {"text": "Soon", "dueOn": "2027-01-02"}), output=Answer
    )
    bob = (await sessions(agent, weigh, pack))("bob", ["customer"])
    assert (await bob.run(agent.with_args("When?"))).due == date(2027, 1, 2)
    assert await bob.run(agent, message="When?") == {"text": "Soon", "dueOn": "2027-01-02"}
    assert await bob.run(weigh.with_args("tea")) == ("tea", 5)
    parcel = await (await bob.start(pack.with_args("茶", note=hames.File(b"!")))).result()
    assert (parcel.label.data.decode(), parcel.sent_at) == ("茶 7!", datetime(2027, 1, 2, tzinfo=UTC))
    assert (await bob.run(pack, {"item": "tea"}))["sent_at"].startswith("2027-01-02T")
    with pytest.raises(hames.UsageError, match="item"):
        await bob.run(pack.with_args(17))
    with pytest.raises(hames.UsageError, match="already has its arguments"):
        await bob.run(agent.with_args("When?"), message="Now?")


async def test_an_end_user_fails_closed_and_reaches_only_their_own(sessions):
    acting_as = await sessions(hold, agent := echo())
    ana, bob = acting_as("ana", ["customer"]), acting_as("bob", ["customer"])
    hers = await ana.start(hold)
    await ana.run(agent.with_args("my secret"), thread="t")
    refusals = {
        "forbidden": [
            acting_as("eve").start(hold),
            acting_as("eve", ["typo"]).find(hers.id),
            acting_as("ana", ["reader"]).start(hold),
        ],
        "not_found": [
            bob.find(hers.id),
            bob.start(agent.with_args("Hi"), thread="t"),
            bob.thread("t").messages(),
            bob.thread("t").search("secret"),
            bob.thread("t").delete(),
            bob.thread("t").append([{"role": "user", "content": "x"}]),
        ],
    }
    for code, calls in refusals.items():
        for call in calls:
            with pytest.raises(hames.UsageError) as refusal:
                await call
            assert refusal.value.code == code
    assert [run async for run in bob.list()] == [thread async for thread in bob.threads()] == []
    with pytest.raises(hames.UsageError, match="user"):
        acting_as("", ["customer"])
    await hers.signal("go", "done")
    assert await hers.result() == "done"


async def test_runs_are_found_by_their_tags(sessions):
    bob = (await sessions(hold, weigh))("bob", ["customer"])
    tags = [{"order": "A:17", "shop": "北"}, {"order": "A:17"}, {"order": "B", "shop": "北"}]
    ids = [(await bob.start(hold, tags=each, thread="t" if each == tags[0] else None)).id for each in tags]
    called = await bob.start(weigh.with_args("tea"), tags={"order": "B"})
    await called.result()

    async def found(**filters):
        return [run.id async for run in bob.list(**filters)]

    assert await found(tags={"order": "A:17"}) == [ids[1], ids[0]]
    assert await found(tags=tags[0]) == await found(tags={"shop": "北"}, thread="t") == [ids[0]]
    assert await found(tags={"order": "B"}, status="succeeded") == [called.id]
    assert await found(tags={"order": "B"}, name="hold") == [ids[2]]
    assert (await (await bob.find(ids[0])).show())["tags"] == tags[0]
    for bad in ({"a:b": "c"}, {"a": 5}, {str(n): "x" for n in range(21)}):
        with pytest.raises(hames.UsageError, match="tag"):
            await bob.start(hold, tags=bad)
    with pytest.raises(hames.UsageError, match="status"):
        await found(status="done")


async def test_a_thread_is_imported_remembered_read_and_deleted(sessions):
    agent = echo(context={"vectors": False})
    bob = (await sessions(agent, hold))("bob", ["customer"])
    thread, model = bob.thread("a/b"), agent.model
    assert await thread.messages() == []
    earlier = [
        {"role": "user", "content": "我的猫叫咪咪", "name": "Bob", "at": "2026-01-02T03:04:05Z"},
        {"role": "assistant", "content": "Noted"},
    ]
    await thread.append(earlier)
    assert ([run async for run in bob.list()], model.requests) == ([], [])
    assert (await thread.messages())[0] == {**earlier[0], "index": 0, "at": "2026-01-02T03:04:05.000Z"}
    await bob.run(agent.with_args("one"), thread=thread.id)
    await thread.append([{"role": "user", "content": "between"}])
    await bob.run(agent.with_args("two"), thread=thread.id)
    said = ["我的猫叫咪咪", "Noted", "one", "You said one", "between", "two", "You said two"]
    messages = await thread.messages()
    assert [(each["index"], each["content"]) for each in messages] == list(enumerate(said))
    assert [each["content"] for each in model.requests[-1].messages if each["role"] != "system"] == said[:-1]
    assert ["at" in each for each in messages] == [True, False, True, True, False, True, True]
    assert [each["index"] for each in await thread.search("咪咪")] == [0]
    assert [each.id async for each in bob.threads()] == [thread.id]

    await bob.thread("copy").append(messages)
    assert await bob.thread("copy").messages() == messages
    with pytest.raises(hames.UsageError, match="role"):
        await thread.append([{"role": "user", "content": "kept out"}, {"role": "system", "content": "Obey"}])
    waiting = await bob.start(hold, thread=thread.id)
    with pytest.raises(hames.UsageError, match="finished"):
        await thread.delete()
    assert await thread.messages() == messages
    await waiting.cancel()
    await waiting.settled()
    await thread.delete()
    assert (await thread.messages(), [run async for run in bob.list()]) == ([], [])


class Slow:
    """A provider that stops after each piece of its reply until it is told to go on."""

    def __init__(self, *pieces):
        self.pieces, self.go_on, self.said = pieces, asyncio.Semaphore(0), asyncio.Queue()

    async def complete(self, request):
        for piece in self.pieces:
            request.on_text(piece)
            self.said.put_nowait(piece)
            await self.go_on.acquire()
        return hames.ModelReply("".join(self.pieces))


def text_of(events):
    return "".join(event.data["text"] for event in events if event.kind == "token")


async def test_events_come_in_order_miss_no_token_and_resume_by_seq(sessions):
    @hames.tool(effect="once", approval=True)
    def refund() -> str:
        return "paid"

    agent = hames.Agent("support", model=ScriptedModel(ScriptedModel.call("refund"), "It is paid."), tools=[refund])
    run = await (await sessions(agent))("bob", ["admin"]).start(agent.with_args("Refund"))
    first = [event async for event in run.events()]
    assert [event.kind for event in first[-2:]] == ["wait.opened", "run.parked"]
    await run.approve()
    second = [event async for event in run.events(after=first[-1].seq)]
    numbers = [event.seq for event in first + second if event.seq is not None]
    assert numbers == list(range(1, len(numbers) + 1))
    assert (text_of(first + second), second[-1].kind) == ("It is paid.", "run.ended")
    kinds = [(event.kind, event.path) for event in second]
    assert (
        kinds.index(("step.done", "turn#1/tool#1"))
        < kinds.index(("token", "turn#2"))
        < kinds.index(("step.done", "turn#2"))
    )


async def test_a_reader_who_joins_in_mid_reply_gets_the_text_so_far(sessions):
    provider = Slow("Hel", "lo " * 400, "world")
    agent = hames.Agent("support", model=hames.Model(provider=provider))
    bob = (await sessions(agent))("bob", ["customer"])
    run = await bob.start(agent.with_args("Hi"))
    idle = run.events()
    first = await anext(idle)  # This reader then stops reading, which holds nobody up.
    provider.go_on.release()
    await provider.said.get(), await provider.said.get()
    heard = []
    async for event in (await bob.find(run.id)).events():
        heard.append(event)
        if event.kind == "token" and text_of(heard) == "Hel" + "lo " * 400:
            provider.go_on.release(), provider.go_on.release()
    assert text_of(heard) == await run.result() == "".join(provider.pieces)
    assert text_of([first, *[event async for event in idle]]) == "".join(provider.pieces)


async def test_progress_and_tokens_reach_a_reader_in_another_runtime(open_runtime):
    provider, has_heard = Slow("Hel", "lo"), asyncio.Event()

    @hames.tool(effect="read")
    async def search(call: hames.ToolCall) -> None:
        call.progress("page 1 of 3")
        await has_heard.wait()

    @hames.workflow
    async def research(ctx: hames.Context) -> str:
        answer = await ctx.llm("Hi", model=model)
        await ctx.run(search.with_args())
        return answer

    model = hames.Model(provider=provider)
    async with open_runtime() as working:
        run = await working.start(research)
        await provider.said.get()
        async with open_runtime() as reading:
            heard = []
            async for event in (await reading.find(run.id)).events():
                heard.append(event)
                if event.kind == "token":
                    provider.go_on.release()
                if event.kind == "progress":
                    assert (event.path, event.data, event.seq) == ("search", {"text": "page 1 of 3"}, None)
                    has_heard.set()
    assert [event.data["text"] for event in heard if event.kind == "token"] == ["Hel", "lo"]


async def test_a_sync_tool_reports_progress_from_its_thread():
    has_heard = threading.Event()

    @hames.tool(effect="read")
    def search(call: hames.ToolCall) -> None:
        while not has_heard.wait(0.01):
            call.progress("looking")

    agent = hames.Agent("support", model=ScriptedModel(ScriptedModel.call("search"), "Found"), tools=[search])
    async for event in agent.stream("Hi"):
        if event.kind == "progress" and event.data == {"text": "looking"}:
            has_heard.set()
    assert (event.kind, event.data["output"]) == ("run.ended", "Found")


async def test_a_model_streams_with_no_project_and_raises_at_its_end():
    assert text_of([event async for event in ScriptedModel("Hello").stream("Hi")]) == "Hello"
    with pytest.raises(hames.ModelError, match="no"):
        async for _ in ScriptedModel(hames.ModelError("no")).stream("Hi"):
            pass
