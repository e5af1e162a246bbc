import pytest

from hames.models.limits import RateLimiter


async def test_embeddings_come_as_unit_vectors_in_the_order_of_the_texts(project, server, run_task):
    rows = [{"index": 1, "embedding": [0, 2]}, {"index": 0, "embedding": [3, 4]}]
    server.replies.append({"data": rows, "usage": {"prompt_tokens": 7}})
    run = await run_task('type = "tool"\ntool = "embed"\nargs.texts = ["a", "b"]')
    assert (run["output"], run["usage"]["input_tokens"]) == ({"vectors": [[0.6, 0.8], [0, 1]]}, 7)
    assert (server.requests[0]["path"], server.requests[0]["input"]) == ("/v1/embeddings", ["a", "b"])
    assert (await (await project.engine()).catalog()).services.tools.names() == []


async def test_embeddings_never_come_from_a_fallback(server, run_task):
    server.replies.append((404, "no such model"))
    assert (await run_task('type = "tool"\ntool = "embed"\nargs.texts = ["a"]'))["status"] == "failed"
    assert len(server.requests) == 1


@pytest.mark.parametrize(("budget", "code"), [("tokens = 10", "budget_exceeded"), ("usd = 1", "no_price")])
async def test_embeddings_stay_inside_the_budget(server, run_task, budget, code):
    server.replies.append({"data": [{"embedding": [1]}], "usage": {"prompt_tokens": 100}})
    run = await run_task(f'type = "tool"\ntool = "embed"\nargs.texts = ["{"word " * 100}"]\n[dag.budget]\n{budget}')
    assert (run["status"], server.requests) == ("failed", [])
    assert run["error"]["code"] == code


async def test_a_429_pauses_every_call_to_the_model(project, server, run_task, monkeypatch):
    pauses = []

    async def pause(_, duration_s):
        pauses.append(duration_s)

    monkeypatch.setattr(RateLimiter, "pause", pause)
    settings = (project.folder / "hames.toml").read_text()
    project.write({"hames.toml": settings.replace("fallback", "rpm = 6000\nretries = 0\nfallback")})
    server.replies.append((429, "slow down"))
    await run_task('type = "tool"\ntool = "embed"\nargs.texts = ["a"]')
    assert pauses == [1]
