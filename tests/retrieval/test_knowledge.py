import asyncio
import io
import os
import zipfile

import pytest

import hames
from hames.errors import DefinitionError
from hames.retrieval import terms
from hames.retrieval.knowledge import WATCH_EVERY_S, keep_all_current
from hames.testing import ScriptedModel
from support.stores import eventually, lose_commit_replies

call = ScriptedModel.call
DOCS = {
    "docs/leave.md": "# Leave\n\n## Paid\nStaff get 28 days of leave.\n\n## Sick\nBring a doctor's note.\n",
    "docs/it/security.txt": "Report a lost laptop within one hour.",
}
AGENT = {"agents/ask.toml": '[agent]\nname = "ask"\nknowledge = ["handbook"]\n'}


def pdf(*pages):
    font = "/Resources << /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    kids = " ".join(f"{3 + 2 * number} 0 R" for number in range(len(pages)))
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"]
    for text in pages:
        drawn = f"BT /F 12 Tf 20 100 Td ({text}) Tj ET"
        objects.append(
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 600 200] {font} /Contents {len(objects) + 2} 0 R >>"
        )
        objects.append(f"<< /Length {len(drawn)} >>\nstream\n{drawn}\nendstream")
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF".encode()


def docx(heading, text):
    body = f'<w:p><w:pPr><w:pStyle w:val="Heading1"/></w:pPr><w:r><w:t>{heading}</w:t></w:r></w:p>'
    body += f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>"
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as file:
        file.writestr("word/document.xml", f'<w:document xmlns:w="{namespace}"><w:body>{body}</w:body></w:document>')
    return packed.getvalue()


async def test_each_kind_of_file_is_read_and_those_that_cannot_be_are_named(library, tmp_path):
    good = {
        "docs/guide.PDF": pdf("Welcome aboard", "Parking costs nothing"),
        "docs/rules.docx": docx("Canteen", "Lunch is served at noon 午餐"),
        "docs/page.html": "<script>hidden()</script><h1>Bikes</h1><p>Bicycles go in the cellar &amp; yard</p>",
    }
    bad = {"docs/scan.pdf": pdf(""), "docs/torn.pdf": b"%PDF-1.4 torn", "docs/torn.docx": b"PK", "docs/empty.md": ""}
    ignored = {"docs/logo.png": b"\x89PNG", "docs/.git/notes.md": "Parking", "docs/~$rules.docx": b""}
    library.project.write(DOCS | good | bad | ignored | {"docs/old.txt": "café".encode("cp1252")})
    library.project.write({"docs/wide.txt": "Bicycles".encode("utf-16-le")})
    (tmp_path / "private.md").write_text("Parking")
    (library.project.folder / "docs/link.md").symlink_to(tmp_path / "private.md")
    knowledge, seen = await library.knowledge(), []
    report = await knowledge.index(progress=seen.append)
    reasons = {each["source"]: each["reason"] for each in report["unreadable"]}
    assert set(reasons) == {"scan.pdf", "torn.pdf", "torn.docx", "empty.md", "old.txt", "wide.txt", "link.md"}
    assert "OCR" in reasons["scan.pdf"] and "UTF-8" in reasons["old.txt"]
    assert (report["indexed"], report["skipped"], report["to_embed"], report["done"]) == (5, ["logo.png"], 0, True)
    assert len({each["checked"] for each in seen}) > 5
    for query, expected in {
        "parking": ("guide.PDF", 2, None, "Parking costs nothing"),
        "午餐": ("rules.docx", None, "Canteen", "Lunch is served at noon 午餐"),
        "bicycle": ("page.html", None, "Bikes", "Bicycles go in the cellar & yard"),
        "notebook": ("it/security.txt", None, None, "Report a lost laptop within one hour."),
    }.items():
        [best] = await knowledge.search(query, 1)
        assert (best["source"], best["page"], best["heading"], best["text"]) == expected
    assert (await knowledge.index())["unreadable"] == report["unreadable"]


async def test_only_what_changed_is_read_and_embedded_again(library):
    library.project.write(DOCS | {"docs/same.md": "Nothing changes here."})
    knowledge, folder = await library.knowledge(), library.project.folder / "docs"
    first, second = await asyncio.gather(knowledge.index(), knowledge.index())
    assert (first["indexed"] + second["indexed"], second["passages"]) == (3, 4)
    await library.project.restart()
    library.vectors.texts.clear()
    (folder / "leave.md").write_text(DOCS["docs/leave.md"].replace("doctor", "nurse"))
    (folder / "it/security.txt").unlink()
    os.utime(folder / "same.md", (1, 1))
    report = await (await library.knowledge()).index()
    assert (report["indexed"], report["removed"], report["passages"]) == (1, 1, 3)
    assert [text.splitlines()[-1] for text in library.vectors.texts[1:]] == ["Bring a nurse's note."]
    found = await (await library.knowledge()).search("holiday", 10)
    assert len(found) == 3 and "doctor" not in str(found)


async def test_a_long_file_is_indexed_once_though_every_commit_is_repeated(library):
    library.project.write({"docs/long.md": "".join(f"# Part\nThe item n{number} is here.\n" for number in range(450))})
    lose_commit_replies((await library.project.engine()).store)
    assert (await (await library.knowledge()).index())["passages"] == await library.count("passages") == 450
    assert "n449 " in (await (await library.knowledge()).search("n449"))[0]["text"]


async def test_frequent_words_are_found_together_in_a_large_collection(library, monkeypatch):
    monkeypatch.setattr("hames.retrieval.search.MAX_POSTINGS", 20)
    monkeypatch.setattr("hames.retrieval.search.CANDIDATES", 5)
    lines = ["red fox", *["red hen", "old fox", "big cat"] * 100, "a rare owl"]
    library.project.write({"docs/a.md": "".join(f"# A\n{line}\n" for line in lines)})
    library.vectors.is_down = True
    for query, best in [("red fox", "red fox"), ("red owl", "a rare owl"), ("hen cat dog", "big cat|red hen")]:
        assert (await (await library.knowledge()).search(query))[0]["text"] in best.split("|")


@pytest.mark.parametrize("change", ["model", "length"])
async def test_another_model_embeds_everything_again_and_vectors_never_mix(library, change):
    library.project.write(DOCS)
    assert await library.sources("notebook", 1) == ["it/security.txt"]
    await library.project.restart()
    library.vectors.texts.clear()
    if change == "model":
        library.configure(model="second")
    else:
        library.vectors.dimensions = 300
    assert await library.sources("notebook", 1) == ["it/security.txt"]
    assert len(library.vectors.texts) == 1 + 3


async def test_new_rules_for_terms_index_again_and_keep_the_vectors(library, monkeypatch):
    library.project.write(DOCS)
    with monkeypatch.context() as old:
        old.setattr(terms, "VERSION", "0")
        old.setattr("hames.retrieval.passages.terms", lambda text: ["stale"])
        await (await library.knowledge()).index()
    assert await library.sources("notebook", 1) == ["it/security.txt"]
    library.vectors.is_down = True
    assert (await library.sources("laptops"), await library.sources("stale")) == (["it/security.txt"], [])


async def test_with_the_model_down_indexing_says_so_and_keywords_still_work(library):
    library.project.write(DOCS)
    library.vectors.is_down = True
    with pytest.raises(hames.ModelError, match=r"keywords only.*no vectors today"):
        await (await library.knowledge()).index()
    assert (await library.sources("laptop"), await library.sources("notebook")) == (["it/security.txt"], [])
    library.vectors.is_down = False
    assert await library.sources("notebook", 1) == ["it/security.txt"]


async def test_a_reranker_has_a_say_and_its_failure_loses_no_search(library):
    library.project.write({"docs/a.md": "Laptop rules", "docs/b.md": "Laptop rules, told at length"})
    assert await library.sources("laptop", 1) == ["a.md"]
    await library.project.restart()
    settings = library.project.folder / "hames.toml"
    settings.write_text(settings.read_text().replace("[retrieval]", '[retrieval]\nreranker = "vectors"'))
    assert await library.sources("laptop", 1) == ["b.md"]
    library.vectors.is_down = True
    assert await library.sources("laptop", 1) == ["a.md"]


async def test_a_missing_folder_is_an_error_and_leaves_the_index(library):
    library.project.write(DOCS)
    await (await library.knowledge()).index()
    await library.project.restart()
    (library.project.folder / "docs").rename(library.project.folder / "moved")
    with pytest.raises(hames.UsageError, match="needs the folder"):
        await (await library.knowledge()).index()
    assert await library.sources("laptop", 1) == ["it/security.txt"]


@pytest.mark.parametrize("text", ["\" OR * NEAR( '; -- & ! :*", "\0\ud800", "the", "", "字" * 10_000])
async def test_a_query_is_only_text(library, text):
    library.project.write(DOCS)
    library.vectors.is_down = True
    assert await library.sources(text) == []


async def test_a_server_keeps_the_index_current(library):
    engine = await library.project.engine()
    assert await library.sources("laptop") == []
    watcher = asyncio.create_task(keep_all_current(engine.retrieval))

    async def finds(expected):
        library.project.clock.advance(WATCH_EVERY_S)
        return await library.sources("laptop", 1) == expected

    library.project.write({"docs/a.txt": "A laptop"})
    await eventually(lambda: finds(["a.txt"]))
    (library.project.folder / "docs/a.txt").unlink()
    await eventually(lambda: finds([]))
    watcher.cancel()


async def test_an_answer_has_its_citations_in_the_runs_json_also_in_a_later_turn(library):
    library.project.write(DOCS | AGENT)
    replies = call("search_knowledge", query="holiday days"), "28 days [leave.md#1].", "As I said [leave.md#1]."
    library.project.models["default"] = ScriptedModel(*replies)
    cited = {"id": "leave.md#1", "source": "leave.md", "page": None, "heading": "Leave > Paid", "verified": True}
    for message in ("How much holiday?", "Again?"):
        run = await library.project.run("ask", message=message, thread="t")
        assert run["citations"] == [cited | {"text": "Staff get 28 days of leave."}]


async def test_a_turn_can_begin_with_the_passages_for_its_message(library):
    library.project.write(DOCS | {"agents/ask.toml": AGENT["agents/ask.toml"] + "context.prefetch = 1"})
    model = library.project.models["default"] = ScriptedModel("An hour [it/security.txt#1] [leave.md#1].", "An hour.")
    await library.project.run("ask", message="My notebook is gone")
    assert model.requests[0].messages[0]["content"].endswith("[it/security.txt#1] " + DOCS["docs/it/security.txt"])
    assert "No search gave leave.md#1." in model.requests[1].prompt


@pytest.mark.parametrize(("second", "verified"), [("leave.md#1", True), ("law.pdf#9", False)])
async def test_an_invented_citation_goes_back_to_the_model_once(library, second, verified):
    library.project.write(DOCS | AGENT)
    replies = call("search_knowledge", query="leave"), "30 days [law.pdf#9].", f"28 days [{second}]."
    model = library.project.models["default"] = ScriptedModel(*replies)
    run = await library.project.run("ask", message="How much?")
    assert "No search gave law.pdf#9" in model.requests[-1].prompt and run["output"] == f"28 days [{second}]."
    assert [(each["id"], each["verified"]) for each in run["citations"]] == [(second, verified)]


async def test_a_task_and_ctx_search_as_steps_that_a_resume_does_not_repeat(library):
    @hames.workflow
    async def coded(ctx: hames.Context) -> str:
        found = await ctx.search_knowledge("handbook", "notebook", limit=1)
        await ctx.wait("go")
        return found[0]["text"]

    filed = """
        dag: {name: filed, output: "{{ found[0].text }}"}
        tasks:
          - {name: found, type: knowledge, knowledge: handbook, query: "lost {{ params.what }}", limit: 1}
          - {name: go, type: wait, depends_on: found}
    """
    project = library.project
    project.write(DOCS | {"workflows/filed.yaml": filed})
    project.objects.append(coded)
    runs = [await project.run("coded"), await project.run("filed", {"what": "notebook"})]
    await project.restart()
    project.write({"docs/it/security.txt": "A laptop is never lost."})
    await (await library.knowledge()).index()
    for run in runs:
        ended = await project.signal(run, "go")
        assert (ended["output"], ended["usage"]["input_tokens"]) == (DOCS["docs/it/security.txt"], 7)


async def test_unknown_names_are_problems_of_the_definitions(library):
    task = "dag: {name: w}\ntasks: [{name: t, type: knowledge, knowledge: handbok, query: x}]"
    library.project.write({"agents/a.yaml": "agent: {name: a, knowledge: [handbok]}", "workflows/w.yaml": task})
    with pytest.raises(DefinitionError) as raised:
        await library.project.run("a")
    assert ["unknown knowledge base 'handbok'" in str(problem) for problem in raised.value.problems] == [True, True]
    library.project.write({"hames.toml": '[retrieval]\nmodel = "vector"'})
    with pytest.raises(DefinitionError, match="unknown model 'vector'"):
        hames.Runtime(library.project.folder)


async def test_the_commands(library):
    library.project.write(DOCS | {"docs/scan.pdf": pdf("")})
    done = await asyncio.to_thread(library.project.cli, "knowledge", "index")
    assert (done.returncode, done.stdout) == (0, "handbook: 3 files, 3 passages; 2 indexed, 0 removed, 1 unreadable\n")
    assert "scan.pdf" in done.stderr
    done = await asyncio.to_thread(library.project.cli, "knowledge", "search", "handbook", "notebook", "--json")
    assert done.json[0]["source"] == "it/security.txt"


@pytest.mark.heavy
@pytest.mark.parametrize("store_url", ["sqlite:///hames.db"])
async def test_indexes_and_facts_move_with_a_copy_to_postgresql(library, postgres):
    project, url = library.project, postgres.new_database()
    project.write(DOCS)
    await (await library.knowledge()).index()
    fact = await (await library.memory("ana")).add("She likes tea.")
    await project.restart()
    assert (await asyncio.to_thread(project.cli, "copy", url)).returncode == 0
    (project.folder / "docs").rename(project.folder / "moved")
    library.vectors.texts.clear()
    async with hames.Runtime(project.folder, store=url) as runtime:
        assert (await runtime.knowledge("handbook").search("notebook"))[0]["source"] == "it/security.txt"
        assert (await runtime.memory("ana").list(), library.vectors.texts) == ([fact], ["notebook"])


@pytest.mark.heavy
@pytest.mark.parametrize("store_url", ["sqlite:///hames.db"])
async def test_a_killed_pass_is_finished_by_the_next(library):
    project = library.project
    project.write({f"docs/{file}.md": "".join(f"# A\nItem f{file}n{n}\n" for n in range(450)) for file in range(4)})
    await project.engine()
    process = await asyncio.create_subprocess_exec(*project.command("knowledge", "index"), cwd=project.folder)
    await eventually(lambda: library.count("passages"))
    process.kill()
    await process.wait()
    assert await library.count("passages WHERE vector IS NOT NULL") < 1800
    assert (await (await library.knowledge()).index())["passages"] == await library.count("passages") == 1800
    assert await library.sources("f0n449", 1) == ["0.md"]


async def test_a_stalled_model_does_not_stall_a_search(library, monkeypatch, caplog):
    library.project.write(DOCS)
    monkeypatch.setattr("hames.retrieval.requests.SERVER_PATIENCE_S", 0.05)
    library.vectors.stalls = True
    library.vectors.is_open.clear()
    assert await library.sources("laptop") == ["it/security.txt"] and "no reply in time" in caplog.text
    library.vectors.is_open.set()


async def test_a_passage_that_the_model_refuses_is_named_and_blocks_no_other(library):
    library.project.write(DOCS | {"docs/odd.md": "POISON ivy"})
    report = await (await library.knowledge()).index()
    assert ([each["source"] for each in report["unreadable"]], report["to_embed"]) == (["odd.md"], 0)
    assert (await library.sources("notebook", 1), await library.sources("ivy", 1)) == (["it/security.txt"], ["odd.md"])


async def test_a_missing_folder_is_a_warning_of_the_definitions(library):
    library.configure('[knowledge.typo]\npath = "doc"')
    [warning] = (await (await library.project.engine()).catalog()).warnings
    assert "there is no folder doc" in str(warning)
