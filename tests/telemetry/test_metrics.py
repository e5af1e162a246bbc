import pytest

from hames.runs.following import settle
from hames.runs.service import RunService
from hames.runtime.engine import Engine
from hames.telemetry import metrics
from support.server import Served
from support.watched import furnish, samples


async def scrape(server):
    response = await (await server.client_with(None)).get("/metrics")
    assert response.status_code == 200, response.text
    return samples(response.text)


async def test_every_outcome_is_counted_once_by_whichever_process(project, model, store_url, flush):
    furnish(project, model, f'store = "{store_url}"\n')
    async with Engine(project.folder) as other:
        for order in ("a", "lost"):
            await settle(other, await RunService(other).start("order", {"order": order}))
    async with Served(project) as server:
        for text in ("fine", "vague " * 500, "forbidden"):
            await project.run("judge", {"text": text})
        await project.run("clerk", message="Hello")
        doubted = await project.run("order", {"order": "dropped"})
        seen = await scrape(server)
        expected = {
            "hames_runs_started_total workflow order": 3,
            "hames_runs_ended_total workflow order succeeded": 1,
            "hames_run_failures_total content_filter judge": 1,
            "hames_run_duration_seconds_bucket +Inf order": 2,
            "hames_model_requests_total default ok": 5,
            "hames_model_requests_total default content_filter": 1,
            "hames_model_tokens_total default input": 60,
            "hames_model_cost_usd_total default": pytest.approx(0.12),
            "hames_model_first_outputs_total default valid": 1,
            "hames_model_first_outputs_total default invalid": 1,
            "hames_tool_calls_total ok look": 2,
            "hames_tool_calls_total error look": 1,
            "hames_tool_refusals_total unknown_tool": 1,
            "hames_runs blocked": 1,
            "hames_effects_in_doubt": 1,
        }
        assert {name: seen.get(name) for name in expected} == expected
        assert "made_up_tool" not in str(seen)
        await project.resolve(doubted, "done", "paid")
        seen = await scrape(server)
        assert (seen["hames_effects_in_doubt"], seen["hames_tool_calls_total ok pay"]) == (0, 2)


async def test_series_past_the_limit_share_one(project):
    tally = (await project.engine()).telemetry.tally
    for number in range(metrics.MAX_SERIES + 30):
        tally.count(metrics.RUN_FAILURES, "order", f"code {number}")
    await tally.save(project.clock.now())
    totals = await tally.totals(metrics.RUN_FAILURES)
    assert (len(totals), totals["_other", "_other"]) == (metrics.MAX_SERIES + 1, [30])


async def test_a_commit_that_is_repeated_counts_once(project, monkeypatch):
    engine = await project.engine()
    update = engine.store.shared.update

    async def twice(*args):
        await update(*args)
        await update(*args)

    monkeypatch.setattr(engine.store.shared, "update", twice)
    engine.telemetry.tally.count(metrics.TOOL_REFUSALS, "forbidden")
    await engine.telemetry.catch_up()
    assert await engine.telemetry.tally.totals(metrics.TOOL_REFUSALS) == {("forbidden",): [1]}


async def test_a_metrics_key_closes_the_route(project):
    project.write({"hames.toml": '[telemetry]\nmetrics_key = "open sesame"'})
    async with Served(project) as server:
        clients = [await server.client_with(key) for key in (None, "wrong", "open sesame")]
        assert [(await client.get("/metrics")).status_code for client in clients] == [401, 401, 200]
