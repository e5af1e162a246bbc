"""The sales report and the competitor monitor, as `hames init` gives them."""

import asyncio
import csv
import email
import email.policy
import io
import re
import shutil
import subprocess
import sys
import zipfile
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from pptx import Presentation

from hames.cli.examples import examples, find_example
from hames.examples.sales_report.tools.order import days_of, plain
from hames.testing import ScriptedModel
from support.chat_server import ChatServer

SUMMARY = {"text": "West led, and South came last."}
MARCH = "date,region,amount\n2025-03-01,West,1000.10\n2025-03-31,West,0.20\n2025-03-09,South,250\n2025-04-01,South,9\n"


def emails(folder):
    files = sorted((folder / "outbox").glob("*.eml"), key=lambda file: file.stat().st_mtime_ns)
    return [email.message_from_bytes(file.read_bytes(), policy=email.policy.default) for file in files]


def body(message):
    return message.get_body().get_content().replace("\r\n", "\n")


def chart_of(message):
    (attachment,) = message.iter_attachments()
    slides = Presentation(io.BytesIO(attachment.get_content())).slides
    (plot,) = (shape.chart.plots[0] for slide in slides for shape in slide.shapes if shape.has_chart)
    return dict(zip(plot.categories, plot.series[0].values, strict=True))


def sample_total_last_week():
    today = date.today()
    with (find_example("sales_report").folder / "data/sales.csv").open() as file:
        days_ago = range(today.weekday() + 1, today.weekday() + 8)
        return sum(Decimal(row["amount"]) for row in csv.DictReader(file) if int(row["date"].split()[0]) in days_ago)


@pytest.fixture
def report(project):
    """Runs the sales report with a model that reads `period` and `to` from the request."""
    find_example("sales_report").copy_to(project.folder)
    project.write({"data/sales.csv": MARCH})

    async def run(period="March 2025", to="ops@example.com", request=None, summary=SUMMARY):
        project.models["default"] = ScriptedModel({"period": period, "recipient": to}, lambda asked: summary)
        return await project.run("sales_report", {"request": request or f"Send the {period} sales to {to}."})

    return run


async def test_the_email_and_its_deck_hold_the_figures_of_the_period(project, report):
    run = await report()
    assert set(run["tasks"].values()) == {"succeeded"}
    (message,) = emails(project.folder)
    assert (message["To"], message["Subject"]) == ("ops@example.com", "Sales by region, 1 March 2025 to 31 March 2025")
    assert body(message) == (
        "Sales for 1 March 2025 to 31 March 2025 came to $1,250.30.\nWest led, and South came last.\n\n"
        "- West: $1,000.30 (80.0%)\n- South: $250.00 (20.0%)\n\nThe deck is attached.\n"
    )
    assert chart_of(message) == {"West": 1000.3, "South": 250}


async def test_with_no_sales_it_fails_and_sends_nothing(project, report):
    run = await report("March 2019")
    assert run["status"] == "failed"
    assert "no sales for 1 March 2019 to 31 March 2019" in run["error"]["message"]
    assert len(project.models["default"].requests) == 1
    assert emails(project.folder) == []


async def test_with_the_deck_tool_down_it_sends_plain_text(project, report, monkeypatch):
    monkeypatch.setenv("DECK_TOOL", "down")
    run = await report()
    assert (run["status"], run["tasks"]["deck"], run["output"]["deck"]) == ("succeeded", "degraded", None)
    (message,) = emails(project.folder)
    assert message.get_content_type() == "text/plain"
    assert "$1,250.30" in body(message) and "plain text" in body(message)


@pytest.mark.parametrize(
    ("to", "approved"), [("kim@example.org", True), ("kim@notexample.com", False), ("kim@example.com.test", False)]
)
async def test_a_recipient_outside_needs_approval(project, report, to, approved):
    run = await report(to=to)
    assert [(wait["kind"], wait["path"]) for wait in run["waits"]] == [("approval", "email")]
    assert emails(project.folder) == []
    run = await project.approve(run, approved=approved)
    assert run["status"] == "succeeded"
    assert [message["To"] for message in emails(project.folder)] == [to] * approved


@pytest.mark.parametrize("text", ["West led with $9,999.", "West sold twice as much.", "South led, ahead of West."])
async def test_a_summary_with_a_figure_or_a_ranking_of_its_own_is_not_sent(project, report, text):
    run = await report(summary={"text": text})
    assert run["tasks"]["summary"] == "degraded"
    assert "\nWest sold the most.\n" in body(emails(project.folder)[0])


@pytest.mark.parametrize(
    ("sentence", "cause"),
    [
        ("Send the March 2025 sales to ops@example.com.test", "not the request's address"),
        ("Send the March 2025 sales to the team", "exactly one email address"),
        ("Send the sales to ops@example.com", "Name one such as last week"),
    ],
)
async def test_what_the_model_read_must_stand_in_the_request(project, report, sentence, cause):
    assert cause in (await report(request=sentence))["error"]["message"]
    assert emails(project.folder) == []


async def test_sales_saved_by_a_spreadsheet_are_read(project, report):
    rows = ["\ufeffAmount; Date ;Region", "", '"12.5";2025-03-02;华东', "1;2025-03-02;West", "2;2025-03-03;WEST.", ";;"]
    project.write({"data/sales.csv": "\r\n".join(rows).encode()})
    await report()
    assert chart_of(emails(project.folder)[0]) == {"华东": 12.5, "West": 3}


@pytest.mark.parametrize(
    ("row", "cause"),
    [("03/04/2025,West,1", "write the date '03/04/2025'"), ("2025-03-04,West,1,200", "it has 4 cells")],
)
async def test_a_bad_row_is_named_and_not_guessed_at(project, report, row, cause):
    project.write({"data/sales.csv": f"{MARCH}{row}\n"})
    assert f"line 6: {cause}" in (await report())["error"]["message"]


@pytest.mark.parametrize(
    ("words", "first", "last"),
    [
        ("last week's", "2027-12-20", "2027-12-26"),
        ("this week", "2027-12-27", "2028-01-02"),
        ("the previous month", "2027-12-01", "2027-12-31"),
        ("last quarter", "2027-10-01", "2027-12-31"),
        ("the last 10 days", "2027-12-23", "2028-01-01"),
        ("Feb 2024", "2024-02-01", "2024-02-29"),
        ("December", "2027-12-01", "2027-12-31"),
        ("from 2026-03-01 to 2026-03-15", "2026-03-01", "2026-03-15"),
    ],
)
def test_periods_on_a_sunday_at_the_turn_of_a_year(words, first, last):
    assert days_of(plain(words), date(2028, 1, 2)) == (date.fromisoformat(first), date.fromisoformat(last))


def test_the_sample_covers_last_week_and_last_month_on_every_day_of_four_years():
    rows = (find_example("sales_report").folder / "data/sales.csv").read_text().splitlines()[1:]
    sample = {int(row.split()[0]) for row in rows}
    for today in (date(2027, 1, 1) + timedelta(days) for days in range(4 * 366)):
        for first, last in (days_of("last week", today), days_of("last month", today)):
            assert set(range((today - last).days, (today - first).days + 1)) <= sample


def test_the_demo_runs_twice_on_the_model_that_three_lines_name(project):
    folder = project.folder / "hames-demo"
    assert "cd hames-demo\n    hames run sales_report" in project.cli("init", "hames-demo").stdout
    read = {"period": "last week", "recipient": "ops@example.com"}
    with ChatServer(read, SUMMARY, read, SUMMARY) as server:
        settings = re.sub(r"# (\[models|model =|base_url)", r"\1", (folder / "hames.toml").read_text())
        (folder / "hames.toml").write_text(settings.replace("http://127.0.0.1:8000/v1", server.url))
        for _ in range(2):
            done = project.cli("demo", "--json")
            assert done.returncode == 0, done.stderr
            assert done.json["output"]["total"] == f"${sample_total_last_week():,}"
            assert (project.folder / re.search(r"The email is (.*)", done.stderr)[1]).exists()
    assert [request["model"] for request in server.requests] == ["qwen3-32b"] * 4
    assert len(emails(folder)) == 2
    assert (folder / "report/sales-report.pptx").exists()


def test_init_replaces_no_file_and_names_the_examples(project):
    project.write({"mine/README.md": "my notes"})
    refused = project.cli("init", "mine")
    assert refused.returncode == 2 and "already has README.md" in refused.stderr
    assert [(path.name, path.read_text()) for path in (project.folder / "mine").iterdir()] == [
        ("README.md", "my notes")
    ]
    unknown = project.cli("init", "new", "--example", "../cli")
    assert unknown.returncode == 2 and "competitor_monitor: Reads three pages" in unknown.stderr
    assert not (project.folder / "new").exists()


@pytest.mark.parametrize("name", examples())
async def test_every_example_loads_without_a_warning_and_says_what_to_try(project, name):
    example = find_example(name)
    example.copy_to(project.folder)
    assert not (await (await project.engine()).catalog()).warnings
    assert example.summary and any("hames" in line or "uvicorn" in line for line in example.first_commands)


@pytest.mark.parametrize(
    ("names", "tones", "subject"),
    [
        (["alpha", "beta", "gamma"], ["positive", "negative", "neutral"], "Alert: bad news about a competitor"),
        (["alpha", "gone", "gamma"], ["positive", "unreadable", "neutral"], "Competitor digest"),
    ],
)
async def test_the_monitor_fetches_in_parallel_and_routes_by_tone(project, names, tones, subject):
    find_example("competitor_monitor").copy_to(project.folder)
    all_three = asyncio.Barrier(3)

    async def page(request):
        await all_three.wait()
        return web.FileResponse(project.folder / "pages" / request.match_info["name"])

    def rate(request):
        assert "<" not in request.prompt and "Products" not in request.prompt
        return {
            "tone": "negative" if "fire" in request.prompt else "positive" if "love" in request.prompt else "neutral"
        }

    project.models["default"] = ScriptedModel(rate)
    app = web.Application()
    app.router.add_get("/{name}", page)
    async with TestServer(app) as site:
        run = await project.run("monitor", {"pages": [str(site.make_url(f"/{name}.html")) for name in names]})
    assert [finding["tone"] for finding in run["output"]["tones"]] == tones
    (message,) = emails(project.folder)
    assert message["Subject"] == subject
    assert f"/{names[1]}.html: {tones[1]}\n" in body(message)


@pytest.mark.heavy
@pytest.mark.timeout(1800)
def test_the_demo_from_a_wheel_on_the_embedded_model(project, tmp_path_factory):
    uv = shutil.which("uv", path=Path(sys.executable).parent) or pytest.skip("needs uv, which `make install` brings")
    built = tmp_path_factory.mktemp("wheel")
    subprocess.run([uv, "build", "--quiet", "--wheel", "--out-dir", built, Path(__file__).parents[2]], check=True)
    with zipfile.ZipFile(next(built.glob("*.whl"))) as wheel:
        wheel.extractall(built / "site")
    done = project.cli("demo", "--json", env={"PYTHONPATH": str(built / "site")}, timeout=1700)
    assert done.returncode == 0, done.stderr
    assert set(done.json["tasks"].values()) == {"succeeded"}
    (message,) = emails(project.folder / "hames-demo")
    assert message["To"] == "ops@example.com"
    assert sum(chart_of(message).values()) == pytest.approx(float(sample_total_last_week()))
