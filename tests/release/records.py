"""What a store holds beside journals since 0.2.0: tags, limits, imported threads, uploads, facts and documents."""

from contextlib import contextmanager
from unittest import mock

import pytest

from hames.errors import ModelError
from hames.retrieval import embedder
from hames.runs.interface import Wanted

HISTORY = [{"role": "user", "content": "My locker is 4471."}, {"role": "assistant", "content": "记住了"}]


@contextmanager
def without_vectors():
    """Vectors would need a download. They can be made again from the passages, which are kept."""
    with (
        mock.patch.object(embedder, "_fetch", side_effect=OSError("no downloads")),
        mock.patch.object(embedder, "_load", embedder._load.__wrapped__),
    ):
        yield


async def add_records(project):
    runs = await project.runs()
    for text in ("first", "last"):  # They are debounced into one run, which is left queued.
        await runs.start("digest", {"text": text}, id=f"digest-{text}", tags={"team": "北"})
    await runs.settled(await project.start("budgeted", id="budgeted"))
    with without_vectors():
        await runs.threads.append("imported", HISTORY)
        await runs.workspaces.write("imported", "notes/收据.txt", b"paid")
        await runs.retrieval.remember("ana", "She works part-time.", [])
        with pytest.raises(ModelError, match="keywords only"):
            await runs.retrieval.index("handbook", lambda _: None)


async def read_records(project):
    """It also ends the runs that `add_records` left."""
    runs = await project.runs()
    with without_vectors():
        found = {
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
    return found | {"debounced": [repeated["id"], repeated["output"]], "parent": parent["output"]}
