import json

import numpy as np
import pytest

from hames.retrieval import vectors
from hames.retrieval.passages import Passage
from hames.store.maintenance.erasure import erase_run
from hames.store.search import lookup
from hames.store.search.collections import Owner
from hames.testing import ScriptedModel
from release.frozen import STORES, thaw


def said(*texts, **keys):
    return [{"role": "user", "content": text, **keys} for text in texts]


def chatter(count):
    return said(*(f"Some idle chatter about nothing much, number {number}." for number in range(count)))


@pytest.fixture
async def threads(library):
    library.model = library.project.models["default"] = ScriptedModel(lambda _: "Noted.", context_window=6000)
    capped = "agent: {name: capped, context: {recall: 2}}"
    library.project.write({"agents/chat.yaml": "agent: {name: chat}", "agents/capped.yaml": capped})
    return (await library.project.runs()).threads


async def best(threads, text):
    return (await threads.search("t", text, 1))[0]


async def test_a_message_is_found_by_its_date_its_speaker_and_the_question_before_it(threads):
    await threads.append("t", said("We went hiking.", name="Ana", at="2023-05-08T10:00:00Z"))
    await threads.append("t", said("We went hiking.", name="Bob", at="2023-07-02T10:00:00Z"))
    await threads.append("t", said("Which instrument do you play?", "The cello.", at="2023-09-01T10:00:00Z"))
    await threads.append("t", chatter(5))
    assert (await best(threads, "Where did they go on 8 May?"))["index"] == 0
    assert [(await best(threads, f"Did {name} go hiking?"))["name"] for name in ("Ana", "Bob")] == ["Ana", "Bob"]
    assert [each["index"] for each in await threads.search("t", "What instrument?", 2)] == [2, 3]


async def test_search_follows_turns_imports_and_erasure_and_embeds_each_message_once(library, threads):
    project = library.project
    await threads.append("t", said("An apple."))
    await project.run("chat", message="A banana.", thread="t")
    assert (await best(threads, "banana"))["index"] == 1
    await threads.append("t", said("A cherry."))
    last = await project.run("chat", message="A damson.", thread="t")
    await project.restart()
    threads, everything = (await project.runs()).threads, await (await project.runs()).threads.messages("t")
    for index, word in [(0, "apple"), (1, "banana"), (3, "cherry"), (4, "damson")]:
        assert await best(threads, word) == everything[index]
    assert library.vectors.texts.count("User: A banana.") == 1
    await erase_run((await project.engine()).store, await project.record(last))
    assert await library.count("passages WHERE terms LIKE '%damson%'") == 0
    await project.run("chat", message="An elderberry.", thread="t")
    assert (await best(threads, "elderberry"))["index"] == 4
    assert "damson" not in str(await threads.search("t", "damson", 10))
    await threads.delete("t")
    assert [await library.count(table) for table in ("collections", "passages", "sign_pages")] == [0, 0, 0]


@pytest.mark.parametrize(("agent", "count"), [("chat", 6), ("capped", 2)])
async def test_recalled_passages_have_dates_and_fill_their_share_unless_capped(library, threads, agent, count):
    facts = [f"My laptop {name} is broken." for name in "ABCDEF"]
    await threads.append("t", [*said(*facts, at="2023-05-08T10:00:00Z"), *chatter(150)])
    await library.project.run(agent, message="Hello", thread="t")
    await library.project.run(agent, message="Which notebook?", thread="t")
    recalled = library.model.requests[-1].messages[-2]["content"]
    assert recalled.count("[2023-05-08] User: My laptop") == count


async def test_a_backlog_of_vectors_does_not_hold_up_a_turn(library, threads, monkeypatch):
    monkeypatch.setattr("hames.agents.context.thread_index.WAIT_S", 0)
    library.vectors.is_open.clear()
    await threads.append("t", [*said("My laptop is green."), *chatter(150)])
    run = await library.project.run("chat", message="Which laptop?", thread="t")
    [recall] = [event for event in await library.project.events(run, "step.done") if event.data["type"] == "recall"]
    assert "green" in recall.data["output"][0] and "no vector yet" in recall.data["detail"]["search"]
    library.vectors.is_open.set()
    assert [each["index"] for each in await threads.search("t", "green notebook", 2)] == [0, 151]


async def test_the_vector_index_finds_near_vectors_across_pages(library, monkeypatch):
    monkeypatch.setattr(lookup, "PAGES_PER_READ", 2)
    random = np.random.default_rng(1)
    stored = random.normal(size=(1500, 384))
    collection = await (await library.project.engine()).retrieval.open(Owner("test"), create=True)
    rows = [Passage(str(number)).to_row(number) for number in range(len(stored))]
    await collection.put_source("all", rows, {})
    await collection.use_embedder("random")
    made = [(row.number, row.digest, vectors.embedding_of(vectors.compress(stored[row.number]))) for row in rows]
    assert not await collection.add_embeddings("another", made) and await collection.add_embeddings("random", made)
    for number in (0, 511, 512, 1499):
        wanted = vectors.compress(stored[number] + 1.5 * random.normal(size=384))
        assert await vectors.nearest(wanted, lookup.sign_pages(collection, 1500), 1500, 1) == [number]
        assert number not in await vectors.nearest(wanted, lookup.sign_pages(collection, number), number, 10)


async def test_a_huge_message_of_distinct_terms_is_indexed(threads):
    text = "".join(map(chr, np.random.default_rng(1).integers(0x20000, 0x2A000, 200_000)))
    await threads.append("t", said(text, "Hello"))
    assert (await best(threads, text[100:104]))["index"] == 0


async def test_a_thread_of_release_0_1_0_is_indexed_and_its_tool_calls_hide_no_message(tmp_path):
    project = thaw(
        STORES / "0.1.0", tmp_path / "old", json.loads((STORES / "0.1.0/expected.json").read_text())["frozen_at"]
    )
    try:
        threads = (await project.runs()).threads
        first = (await threads.messages("chat"))[0]
        assert await threads.search("chat", first["content"], 1) == [first]
    finally:
        await project.restart()
