"""What a store holds since 0.2.0: tags, limits, imported threads, uploads, facts, vectors, notices and sent bodies."""

import asyncio
import hashlib
import json
import re
import zlib
from contextlib import asynccontextmanager, contextmanager
from unittest import mock

import hames
from hames.evals.moments import state_at
from hames.retrieval import embedder, vectors
from hames.runs.interface import Wanted
from hames.runtime.notifier import Notifier
from support.chat_server import ChatServer, call

HISTORY = [{"role": "user", "content": "My locker is 4471."}, {"role": "assistant", "content": "记住了"}]
PAGES = 12


@hames.tool(effect="read")
def page(number: int) -> str:
    """Read a page."""
    return f"Line {number} 第{number}页. " * 50


reader = hames.Agent("reader", model="wire", tools=[page], max_steps=PAGES + 1)


@contextmanager
def counting_words():
    """Stands in for the embedding model, which would need a download. It gives the texts that were embedded."""
    texts = []

    def embed(text):
        texts.append(text)
        words = re.findall(r"\w+", text.lower().replace("holiday", "leave"))
        return vectors.compress([sum(zlib.crc32(word.encode()) % 64 == each for word in words) for each in range(64)])

    with mock.patch.object(embedder, "_load", lambda: embed):
        yield texts


@asynccontextmanager
async def with_settings(project, more):
    """The project's own files stay as they are, so that no other test of the store meets these settings."""
    settings = (project.folder / "hames.toml").read_text("utf-8")
    await project.restart()
    project.write({"hames.toml": f"{settings}\n{more}"})
    try:
        yield
    finally:
        await project.restart()
        project.write({"hames.toml": settings})


@asynccontextmanager
async def notifying(project, failure=None):
    """A notice is filed under its URL, so no server on a free port can receive it. This gives what was to be posted."""
    posted = []

    async def post(self, notice, spec, body):
        posted.append(json.loads(body))
        return failure, 0

    with mock.patch.object(Notifier, "_post", post):
        async with with_settings(project, '[[notify]]\nurl = "https://hooks.invalid/hames"\non = ["succeeded"]'):
            yield posted


async def add_sent_bodies(project):
    """A conversation over HTTP that is long enough to be stored in pages. Its end leaves a notice undelivered.

    This restarts the engine, so it must come before any call hangs. It returns a digest of what the server received.
    """
    replies = [call("page", number=number) for number in range(PAGES)]
    with ChatServer(*replies, "Read.") as server:
        entry = f'[models.wire]\nmodel = "any"\nbase_url = "{server.url}"'
        async with with_settings(project, entry), notifying(project, "HTTP 503"):
            project.objects = [reader]
            assert (await project.run("reader", message="Read on.", id="reader"))["output"] == "Read."
        project.objects = []
    return digest(server.requests)


async def read_sent_bodies(project):
    events = await (await project.runs()).events("reader")
    moments = [state_at(events, f"turn#{number + 1}") for number in range(PAGES + 1)]
    return digest([body for moment in moments for step in moment["at"]["steps"] for body in step.get("sent", ())])


async def deliver_notices(project):
    async with notifying(project) as posted:
        (await project.engine()).worker.take_all_runs()
        while not any(each["data"]["id"] == "reader" for each in posted):
            await asyncio.sleep(0.05)
            project.clock.advance("1s")
    return [each["type"] for each in posted if each["data"]["id"] == "reader"]


def digest(bodies):
    return hashlib.sha256(json.dumps(bodies, sort_keys=True).encode()).hexdigest()


async def add_records(project):
    runs = await project.runs()
    for text in ("first", "last"):  # They are debounced into one run, which is left queued.
        await runs.start("digest", {"text": text}, id=f"digest-{text}", tags={"team": "北"})
    await runs.settled(await project.start("budgeted", id="budgeted"))
    await project.run("refund", id="refund")  # It has gone on past a failed task, and waits after its first attempt.
    with counting_words():
        await runs.threads.append("imported", HISTORY)
        await runs.workspaces.write("imported", "notes/收据.txt", b"paid")
        await runs.retrieval.remember("ana", "She works part-time.", [])
        await runs.retrieval.index("handbook", lambda _: None)


async def read_records(project):
    """It also ends the runs that `add_records` left."""
    runs = await project.runs()
    with counting_words() as embedded:
        # No keyword matches, so only the stored vectors can find it.
        found = {"by_meaning": await runs.retrieval.search("handbook", "holiday", 1), "embedded": list(embedded)}
        found |= {
            "tagged": [run.id async for run in runs.find_all(Wanted(tags={"team": "北"}))],
            "messages": await runs.threads.messages("imported"),
            "recalled": await runs.threads.search("imported", "locker", 1),
            "upload": (await runs.workspaces.read("imported", "notes/收据.txt")).decode(),
            "facts": await runs.retrieval.facts("ana"),
            "passages": [await runs.retrieval.search("handbook", text, 1) for text in ("paid leave", "报销")],
        }
    repeated = await project.run("digest", {"text": "last"}, id="digest-last")
    [child] = [run.id async for run in runs.find_all(Wanted(name="papers"))]
    await project.signal(child, "papers", "签好了")
    parent = await project.settle("budgeted")
    found["refund"] = await give_up_on_the_refund(project)
    return found | {"debounced": [repeated["id"], repeated["output"]], "parent": parent["output"]}


async def give_up_on_the_refund(project):
    await project.settle("refund")
    project.clock.advance("2h")
    run = await project.settle("refund")
    keys = (project.folder / "refunds.txt").read_text().split()
    return {"tasks": run["tasks"], "error": run["error"], "attempts": len(keys), "keys": len(set(keys))}
