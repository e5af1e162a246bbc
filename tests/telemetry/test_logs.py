import json

from hames.journal.secrets import Secrets
from hames.telemetry.logs import Formatter
from support.server import Client, hames_process
from support.watched import furnish


async def test_a_tools_log_line_is_json_with_the_ids_of_its_run_and_request(project, model):
    furnish(project, model, '[telemetry]\nmetrics_key = "${METRICS_KEY}"\n')
    project.write({".env": "METRICS_KEY=very-secret-words"})
    async with hames_process(project, "serve", "--port", "0") as server, Client(server.url, server.key) as client:
        body = {"name": "order", "params": {"order": "订单\n"}, "id": "first"}
        response = await client.post("/v1/runs?wait=60", json=body, headers={"X-Request-Id": "req-1"})
        assert response.headers["x-request-id"] == "req-1"
        await client.start("order", {"order": "very-secret-words"})
        refused = await client.get("/nowhere", headers={"X-Request-Id": "not an id"})
        assert len(refused.headers["x-request-id"]) == 16
    lines = [json.loads(line) for line in (project.folder / "process.log").read_text().splitlines()]
    first, second = (line for line in lines if line["logger"] == "hames.shop")
    assert (first["message"], first["run_id"], first["request_id"]) == ("looking up 订单\n", "first", "req-1")
    assert first["path"].startswith("find") and len(first["trace_id"]) == 32
    assert second["request_id"] != "req-1" and "very-secret" not in second["message"]


async def test_a_text_line_names_its_run_and_step(project, model, caplog):
    furnish(project, model)
    caplog.set_level("INFO", "hames.shop")
    caplog.handler.setFormatter(Formatter(Secrets(), as_text=True))
    await project.run("order", {"order": "a"}, id="first")
    assert "INFO hames.shop run_id=first path=find:call: looking up a\n" in caplog.text
