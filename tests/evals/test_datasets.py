"""Datasets as spreadsheets save them, through the front doors."""

import datetime
import json

import pytest
import xlsxwriter
from junitparser import JUnitXml

import hames
from hames.errors import UsageError

QUOTE = """
    dag:
      name: quote
      output: {code: "{{ params.code }}", total: "{{ params.count * 2 }}", rush: "{{ params.rush }}"}
      params:
        type: object
        required: [code, count]
        properties: {code: {type: string}, count: {type: integer}, rush: {type: boolean, default: false}}
    tasks: [{name: nothing, type: value, value: 1}]
"""
ECHO = """
    dag: {name: echo, output: "{{ said }}"}
    tasks: [{name: said, type: value, value: "{{ params.message }}"}]
"""
CLEAN = 'code,count,rush,expected.code,expected.total\n007,2,TRUE,007,4\n"退款, 1;2",03,,"退款, 1;2",7\n'
SEMICOLONS = 'code;count;rush;expected.code;expected.total\n007;2,0;TRUE;007;4,00\n"退款, 1;2";03;;"退款, 1;2";7\n'
OUTCOMES = [
    ("1", {"code": "007", "total": 4, "rush": True}, True),
    ("2", {"code": "退款, 1;2", "total": 6, "rush": False}, False),
]


@pytest.fixture
async def runtime(project):
    project.write({"workflows/quote.yaml": QUOTE, "workflows/echo.yaml": ECHO})
    async with hames.Runtime(project.folder, store="sqlite:///:memory:") as opened:
        yield opened


def outcomes(report):
    return [(result["case"], result["output"], result["passed"]) for result in report["results"]]


async def test_a_table_gives_the_same_however_it_was_saved(runtime, tmp_path):
    header, body = CLEAN.split("\n", 1)
    saved = {
        "clean.csv": CLEAN,
        "windows.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "semicolons.csv": SEMICOLONS,
        "declared.csv": f"sep=;\n{SEMICOLONS}",
        "tabs.tsv": header.replace(",", "\t") + "\n007\t2\ttrue\t007\t4\n退款, 1;2\t3\t\t退款, 1;2\t7",
        "title.csv": f"Quotes, March;;;;\n;;;;\n{SEMICOLONS};;;;\n",
        "status_as_a_title.csv": f"Status\n{CLEAN}",
        "gaps.csv": f"\n{header},\n\n{body}\n,,,,\n",
        "words.csv": f" Code , COUNT,Rush,Expected.Code,EXPECTED.total\n{body}",
    }
    for name, text in saved.items():
        (tmp_path / name).write_bytes(text.encode())
        assert outcomes(await runtime.evaluate("quote", tmp_path / name)) == OUTCOMES, name


async def test_a_workbook_gives_the_same_as_its_csv(runtime, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "cases.xlsx") as workbook:
        workbook.add_worksheet("Read me").write_row(0, 0, ["Status", "draft"])
        sheet = workbook.add_worksheet("Cases")
        sheet.merge_range("B1:F1", "Quotes")
        sheet.write_row("B3", CLEAN.partition("\n")[0].split(","))
        sheet.write_row("B4", ["007", 2, True, "007"])
        sheet.write_formula("F4", "=C4*2", value=4)
        sheet.write_row("B6", ["退款, 1;2", 3, None, "退款, 1;2", 7])
    assert outcomes(await runtime.evaluate("quote", tmp_path / "cases.xlsx")) == OUTCOMES

    with xlsxwriter.Workbook(tmp_path / "types.xlsx", {"default_date_format": "dd/mm/yy"}) as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column("A1", ["Message", 4711, 0.1 + 0.2, datetime.date(2026, 2, 1), False])
        sheet.write("B1", "expected")
        sheet.merge_range("B2:B3", "4711", workbook.add_format())
    found = outcomes(await runtime.evaluate("echo", tmp_path / "types.xlsx"))
    assert found == [("1", "4711", True), ("2", "0.3", False), ("3", "2026-02-01", True), ("4", "FALSE", True)]


async def test_a_json_array_and_a_list_are_datasets_too(runtime, tmp_path):
    cases = [{"params": {"message": 7}, "expected": 7}, {"id": "text", "params": {"message": 7}, "expected": "7"}]
    (tmp_path / "cases.json").write_text(json.dumps(cases, indent=2), "utf-8-sig")
    for dataset in (cases, tmp_path / "cases.json"):
        assert outcomes(await runtime.evaluate("echo", dataset)) == [("1", 7, True), ("text", 7, False)]


async def test_what_cannot_be_read_gets_a_message_with_the_cause(runtime, tmp_path):
    causes = {
        ("a.csv", "code,count\nx,1\n\nx, y,1"): "row 4: column C holds '1', and has no name",
        ("a.csv", 'code,count\n"x,1\ny,2'): "row 2 cannot be read.*quote",
        ("a.csv", 'code,count\nx,"1,200"'): 'row 2: .*count: "1,200" is not .*with a decimal point',
        ("a.csv", "code;count\nx;1.000"): 'row 2: .*count: "1.000" is not .*with a decimal comma',
        ("a.csv", "code,count,Code\nx,1,y"): "row 1: the columns 'code' and 'Code'",
        ("a.csv", "code,count,expected\nx,1,#N/A"): "row 2: the formula in column C",
        ("a.csv", "code,count,answers\nx,1,[{“tool”: 1}]"): "row 2: answers must be JSON.*quotation mark",
        ("a.csv", "Cases Q1,\nQuestion,Answer\nx,y"): "row 2: column B holds 'Answer'.*title",
        ("a.csv", "code,count,Status\nx,1,Open"): r"row 2: status is how a run must end.*meta\.status",
        ("a.json", '{"cases": [\n{"id": 1}]}'): "give an array",
        ("a.csv", "code,count\n"): "has 0 cases",
        ("a.csv", "code,count\né,1".encode("cp1252")): "not UTF-8",
        ("a.xlsx", CLEAN): "cannot be read as a workbook",
        ("a.txt", CLEAN): r"must end in \.csv",
        ("a.json", '[\n{"id": 1},\n]'): "line 3: not JSON",
        ("a.json", '[{"turns": ["Hi", {"mesage": 1}]}]'): "item 1: turns.1: unknown key 'mesage'; did you mean",
    }
    for (name, text), cause in causes.items():
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        with pytest.raises(UsageError, match=cause):
            await runtime.evaluate("quote", tmp_path / name)


async def test_a_param_that_is_named_like_a_key_takes_a_prefix(project, tmp_path):
    @hames.workflow
    async def find(ctx, id: str):
        return id

    async with hames.Runtime(project.folder, include=[find]) as runtime:
        (file := tmp_path / "cases.csv").write_text("ID,expected\n007,007")
        with pytest.raises(UsageError, match=r"name the param's column params\.id"):
            await runtime.evaluate("find", file)
        file.write_text("id,params.id,expected,meta.note\nbond,007,007,old")
        assert outcomes(await runtime.evaluate("find", file, expect="meta.note == 'old'")) == [("bond", "007", True)]
        file.write_text("params.id,Expected answer\n007,008")
        with pytest.raises(UsageError, match=r"meta\.NAME"):
            await runtime.evaluate("find", file)


async def test_cases_that_would_pass_unchecked_get_a_warning(runtime, tmp_path):
    (file := tmp_path / "cases.csv").write_text("message,Expected answer,expected\na,b,\nc,d,c")
    assert (await runtime.evaluate("echo", file))["warnings"] == [
        "the column 'Expected answer' is no key of a case, and echo reads no such param; did you mean 'expected'?",
        "1 of 2 cases have no expected, expect or tool_calls, so any output passes",
    ]


async def test_quotes_and_commas_that_are_only_text_stay(runtime, tmp_path):
    saved = {
        ("a.tsv", 'id\tmessage\n1\t"Urgent" he said'): ['"Urgent" he said'],
        ("a.tsv", 'id\tmessage\n1\t"It is\n2\tabout 5"'): ['"It is', 'about 5"'],
        ("a.tsv", 'id\tmessage\n1\t"Two\nlines"'): ["Two\nlines"],
        ("a.csv", "message\nYes, please"): ["Yes, please"],
    }
    for (name, text), messages in saved.items():
        (tmp_path / name).write_text(text)
        assert [output for _, output, _ in outcomes(await runtime.evaluate("echo", tmp_path / name))] == messages


async def test_a_scorer_that_exits_fails_only_its_case(runtime):
    def leaves(case, run):
        raise SystemExit(0)

    [result] = (await runtime.evaluate("echo", [{"params": {"message": 1}}], scorers=[leaves]))["results"]
    assert result["reasons"] == [
        f"leaves raised SystemExit at test_datasets.py:{leaves.__code__.co_firstlineno + 1}: 0"
    ]


def test_the_command_runs_a_csv_and_writes_junit(project):
    project.write({"workflows/echo.yaml": ECHO, "cases.csv": 'id,message,expected\na,007,007\n<b>,"x\x1b]]>",y\n'})
    done = project.cli("eval", "echo", "cases.csv", "--repeats", 2, "--junit", "out/evals.xml", "--threshold", 1)
    assert done.returncode == 1 and "pass every time  50%" in done.stdout, done.stderr
    [suite] = JUnitXml.fromfile(str(project.folder / "out/evals.xml"))
    assert (suite.name, suite.tests, suite.failures) == ("echo", 4, 2)
    assert [(test.name, test.is_passed) for test in suite][:2] == [("a (repeat 1)", True), ("<b> (repeat 1)", False)]
    assert "expected 'y', got" in list(suite)[1].result[0].message


async def test_a_report_that_cannot_be_written_is_refused_before_any_case_runs(runtime, tmp_path):
    (file := tmp_path / "cases.csv").write_text(CLEAN)
    for junit, cause in ((tmp_path, "cannot write"), (file, "would replace the dataset")):
        with pytest.raises(UsageError, match=cause):
            await runtime.evaluate("quote", file, junit=junit)
    assert [run async for run in runtime.list()] == [] and file.read_text() == CLEAN
