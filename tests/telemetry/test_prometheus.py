"""The files under deploy/, held against a real Prometheus."""

import asyncio
import contextlib
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from hames.server.supervisor import listen
from support.server import Client, hames_process
from support.watched import furnish, samples

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "deploy/prometheus"
RULES = YAML().load(FOLDER / "rules.yml")["groups"][0]["rules"]
DASHBOARDS = [json.loads(file.read_text()) for file in (ROOT / "deploy/grafana").iterdir()]
TRAFFIC = [
    *(("order", {"order": order}) for order in ("a", "lost", "dropped")),
    *(("judge", {"text": text}) for text in ("fine", "vague", "forbidden")),
]

needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")


def test_every_rule_has_a_runbook_and_a_test():
    headings = re.findall(r"^### (\w+)$", (ROOT / "docs/observability.md").read_text(), re.MULTILINE)
    assert headings == [rule["alert"] for rule in RULES]
    for rule in RULES:
        assert rule["annotations"]["runbook_url"] == f"docs/observability.md#{rule['alert'].lower()}"
        assert f"alertname: {rule['alert']}\n" in (FOLDER / "rules_test.yml").read_text()
    assert {rule["labels"]["severity"] for rule in RULES} == {"critical", "error", "warning", "info"}


@pytest.mark.heavy
@needs_prometheus
def test_promtool_passes_the_rules():
    for arguments in (["check", "config", "prometheus.yml"], ["test", "rules", "rules_test.yml"]):
        done = subprocess.run(["promtool", *arguments], cwd=FOLDER, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


@contextlib.asynccontextmanager
async def prometheus(folder, url):
    """Gives a function that runs a query. The server is scraped as two instances, as a fleet would be."""
    with listen("127.0.0.1", 0) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    targets = [{"targets": [url.removeprefix("http://")], "labels": {"instance": name}} for name in "ab"]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(FOLDER / "rules.yml")],
        "scrape_configs": [{"job_name": "hames", "static_configs": targets}],
    }
    (folder / "config.yml").write_text(json.dumps(config))
    command = ["prometheus", "--config.file=config.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
    process = subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True)
    try:
        assert await asyncio.to_thread(any, ("ready to receive" in line for line in process.stderr))
        async with Client(f"http://{address}", None) as client:

            async def query(expression):
                found = (await client.ok("GET", "/api/v1/query", query=expression))["data"]["result"]
                return [float(each["value"][1]) for each in found if each["value"][1] != "NaN"]

            yield query
    finally:
        process.kill()
        process.communicate()


def dashboard_queries():
    for dashboard in DASHBOARDS:
        for panel in dashboard["panels"]:
            yield re.sub(r"\$__\w+", "5m", panel["targets"][0]["expr"]).replace("$job", "hames")


@pytest.mark.heavy
@needs_prometheus
async def test_prometheus_scrapes_two_workers_and_every_dashboard_query_has_data(project, model, tmp_path):
    furnish(project, model)
    async with (
        hames_process(project, "serve", "--port", "0", "--workers", "2") as server,
        prometheus(tmp_path, server.url) as query,
        Client(server.url, server.key, {"Connection": "close"}) as client,
    ):
        unanswered, rounds = [*dashboard_queries(), 'ALERTS{alertname="HamesEffectInDoubt", alertstate="firing"}'], 0
        deadline = asyncio.get_running_loop().time() + 60
        while unanswered and asyncio.get_running_loop().time() < deadline:
            await asyncio.gather(*(client.start(*each) for each in TRAFFIC), client.start("clerk", message="Hello"))
            unanswered, rounds = [each for each in unanswered if not await query(each)], rounds + 1
        assert len(DASHBOARDS) == 3 and not unanswered

        async with asyncio.timeout(20):
            while await query("sum(max without (instance) (hames_runs_ended_total))") != [6 * rounds]:
                await client.get("/metrics")
        exposition = (await client.get("/metrics")).text
        assert samples(exposition)["hames_effects_in_doubt"] == rounds
        checked = subprocess.run(["promtool", "check", "metrics"], input=exposition, capture_output=True, text=True)
        assert checked.returncode == 0, checked.stderr
        named = set(re.findall(r"hames_\w+", " ".join(rule["expr"] for rule in RULES)))
        assert named <= set(re.findall(r"# TYPE (\w+)", exposition))
