import asyncio
import json
import tempfile
import zlib
from contextlib import closing
from pathlib import Path
from urllib.parse import quote, quote_plus

import apsw
import pytest
from aiohttp import web
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

import hames
from hames.journal.compression import decompress_event
from hames.journal.secrets import Secrets
from hames.testing import ScriptedModel
from support.server import Served

SITE = "https://shop.example.com"


def declare(folder, variables, more=""):
    """Make a project read these variables, as it would in a header."""
    quoted = {name: value.replace("\\", "\\\\").replace('"', '\\"') for name, value in variables.items()}
    (folder / ".env").write_text("".join(f'{name}="{value}"\n' for name, value in quoted.items()), "utf-8")
    headers = {f"X-{name}": f"${{{name}}}" for name in variables}
    tool = {"name": "unused", "endpoint": "http://127.0.0.1/", "method": "GET", "headers": headers}
    (folder / "tools").mkdir(exist_ok=True)
    (folder / "tools/unused.yaml").write_text(json.dumps(tool))
    (folder / "hames.toml").write_text(more)


def stored_texts(folder):
    """Every string in the store, but for what was sent in: a run's start and its mail."""

    def strings(value):
        if isinstance(value, dict | list):
            for item in [*value, *value.values()] if isinstance(value, dict) else value:
                yield from strings(item)
        elif isinstance(value, str):
            yield value

    with closing(apsw.Connection(str(folder / ".hames/hames.db"))) as store:
        store.create_scalar_function("plain", decompress_event)
        plain = "SELECT plain(data) FROM events WHERE kind != 'run.started' AND kind NOT LIKE 'mail.%' UNION ALL "
        plain += "SELECT summary FROM runs UNION ALL SELECT value FROM shared_values UNION ALL "
        plain += "SELECT outcome FROM effect_keys"
        in_mail = "SELECT 1 FROM events WHERE kind LIKE 'mail.%' AND instr(CAST(plain(events.data) AS TEXT), digest)"
        packed = f"SELECT data FROM blobs WHERE tenant != '' AND NOT EXISTS ({in_mail}) "
        packed += "UNION ALL SELECT block FROM thread_blocks UNION ALL SELECT data FROM passages"
        bodies = [body for (body,) in store.execute(plain)]
        bodies += [zlib.decompress(body) for (body,) in store.execute(packed)]
        terms = [text for (text,) in store.execute("SELECT terms FROM passages")]
    return terms + [text for body in bodies if body for text in strings(json.loads(body))]


SPELLINGS = [str, quote, quote_plus, json.dumps, repr, lambda text: json.dumps(json.dumps(text, ensure_ascii=False))]
# Each holds a Q, which none of Hames's own words do.
VALUES = st.text("abQ0 \"\\'/%:${}|.é好", min_size=5, max_size=12).map(lambda text: f"Q{text}z")
VARIABLES = st.dictionaries(st.sampled_from(["A", "AB", "KEY"]), VALUES, min_size=1)


@st.composite
def variables_and_data(draw):
    variables = draw(VARIABLES)
    secrets = st.sampled_from(sorted(variables.values()))
    pieces = st.one_of(
        st.builds(lambda spell, secret: spell(secret), st.sampled_from(SPELLINGS), secrets),
        st.builds(lambda secret, size: f"{secret[:size]}...{secret[size:]}", secrets, st.integers(0, 12)),
        st.sampled_from(["${A}", "${AB|url}", "${KEY|first6}", "${$}", "$", "${", "}", "...", "x" * 2100]),
        st.text(max_size=3),
    )
    texts = st.lists(pieces, max_size=4).map("".join)
    nested = lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3)  # noqa: E731
    return variables, draw(st.recursive(texts | st.integers() | st.none(), nested, max_leaves=5))


@given(variables_and_data())
@settings(max_examples=500, deadline=None)
def test_unmasking_is_the_inverse_of_masking(case):
    variables, data = case
    secrets, record = Secrets(variables), {"type": "tool", "request": {"tool": "t", "args": data}, "output": data}
    assert secrets.unmask(json.loads(json.dumps(secrets.mask(record)))) == record


@given(variables_and_data())
@settings(max_examples=40, deadline=None, phases=[Phase.generate], suppress_health_check=[HealthCheck.too_slow])
def test_a_step_gets_the_same_value_live_resumed_and_in_the_next_turn_and_no_secret_is_stored(case):
    variables, data = case
    assume(not any(secret in repr(variables.keys()) for secret in variables.values()))
    seen, told = [], []

    @hames.tool(effect="once", key="the same", fallback={"cache": "1h"})
    def produce():
        return data

    def fail():
        raise hames.StepError(json.dumps(data)[:3000], details={"data": data})

    @hames.workflow
    async def flow(ctx):
        seen.append(await ctx.tool(produce))
        seen.append(await ctx.step("echo", lambda value: value, data, effect="idempotent"))
        try:
            await ctx.step("fail", fail, effect="read")
        except hames.StepError as error:
            seen.append(error.details["data"])
        await ctx.wait("first")
        seen.append(await ctx.wait("queued"))
        return data

    def reply(request):
        told.extend(message["content"] for message in request.messages if message["role"] == "tool")
        return "Done." if told else ScriptedModel.call("produce")

    agent = hames.Agent("agent", model=ScriptedModel(reply), tools=[produce], context={"result_tokens": 100_000})

    async def play(folder):
        async with hames.Runtime(folder, include=[flow]) as runtime:
            handle = await runtime.start("flow", id="a")
            await handle.signal("queued", data)
            await handle.settled()
            await runtime.run(agent, message="One", thread="t")
        async with hames.Runtime(folder, include=[flow]) as runtime:
            handle = await runtime.find("a")
            await handle.signal("first")
            await handle.result()
            for message in ("Two", "Three"):
                await runtime.run(agent, message=message, thread="t")

    with tempfile.TemporaryDirectory() as folder:
        declare(Path(folder), variables)
        asyncio.run(play(folder))
        texts = stored_texts(Path(folder))
    assert len(seen) >= 7 and all(value == data for value in seen)
    assert len(told) == 3 and all((text if isinstance(data, str) else json.loads(text)) == data for text in told)
    hidden = {
        spelling for secret in variables.values() for spelling in (secret, quote(secret), json.dumps(secret)[1:-1])
    }
    assert not [(secret, text) for secret in hidden for text in texts if secret in text]


FINANCE = """
dag: {name: pay}
tasks:
  - {name: finance_check, type: wait, signal: finance_ok}
  - {name: pay, type: value, value: paid, depends_on: [finance_check], approval: {permission: "finance:approve"}}
"""
FINANCE_ROLE = '[roles.finance]\npermissions = ["runs:read", "finance:approve"]'


@pytest.mark.parametrize("format", [1, 2])
async def test_names_and_permissions_are_never_masked(project, format):
    async def as_format_1():
        """Release 0.1.0 masked every field."""
        await project.restart()
        with closing(apsw.Connection(str(project.folder / ".hames/hames.db"))) as store:
            for word in ("_ok", ":approve") if format == 1 else ():
                masked = f"CAST(replace(CAST(COLUMN AS TEXT), 'finance{word}', '${{TEAM}}{word}') AS BLOB)"
                store.execute(f"UPDATE events SET data = {masked.replace('COLUMN', 'data')} WHERE seq > 0")
                store.execute(f"UPDATE runs SET format = 1, summary = {masked.replace('COLUMN', 'summary')}")

    declare(project.folder, {"TEAM": "finance"}, FINANCE_ROLE)
    project.write({"workflows/pay.yaml": FINANCE})
    run = await project.run("pay")
    await as_format_1()
    assert (await project.settle(run))["waits"][0]["signal"] == "finance_ok"
    [wait] = (await project.signal(run, "finance_ok"))["waits"]
    await as_format_1()
    async with Served(project) as server:
        clerk = await server.client("fay", "finance")
        run = await clerk.ok("POST", f"/v1/runs/{run['id']}/waits/{wait['id']}", {"approved": True}, wait=60)
    assert run["status"] == "succeeded"


async def test_a_signal_that_format_1_masked_in_its_queue_arrives_as_it_was_sent(project):
    @hames.workflow
    async def flow(ctx):
        await ctx.wait("first")
        return (await ctx.wait("link")).upper()

    declare(project.folder, {"SITE": SITE})
    project.objects = [flow]
    run = await project.signal(await project.run("flow"), "link", f"{SITE}/a")
    await project.restart()
    with closing(apsw.Connection(str(project.folder / ".hames/hames.db"))) as store:
        store.execute(f"UPDATE events SET data = CAST(replace(CAST(data AS TEXT), '{SITE}', '${{SITE}}') AS BLOB)")
    assert (await project.signal(run, "first"))["output"] == f"{SITE}/a".upper()


async def test_a_cached_fallback_gives_what_was_produced(project):
    replies = [f"{SITE}/a?next={quote(SITE, safe='')}"]

    @hames.tool(effect="read", retries=0, fallback={"cache": "1h"})
    def link() -> str:
        return replies.pop()

    @hames.workflow
    async def flow(ctx):
        return (await ctx.tool("link")).upper()

    declare(project.folder, {"SITE": SITE})
    project.objects, expected = [link, flow], replies[0].upper()
    assert [(await project.run("flow"))["output"] for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize(
    ("before", "after", "public"),
    [
        ({}, {"REGION": "eu-west-1"}, []),
        ({"REGION": "eu-west-1"}, {"REGION": "us-east-1"}, []),
        ({"REGION": "eu-west-1"}, {"REGION": "eu-west-1"}, ["REGION"]),
    ],
    ids=["added", "changed", "made public"],
)
async def test_a_run_whose_arguments_hold_a_variables_value_goes_on(project, before, after, public):
    @hames.workflow
    async def flow(ctx, region: str):
        await ctx.step("deploy", len, f"to {region} now", effect="once")
        return await ctx.wait("go")

    def configure(variables, public):
        project.write({".env": "".join(f"{name}={value}\n" for name, value in variables.items())})
        header = '[smtp]\nhost = "${REGION}"' if variables else ""
        project.write({"hames.toml": f"public = {json.dumps(public)}\n{header}" if public else header})

    project.objects = [flow]
    configure(before, [])
    run = await project.run("flow", {"region": "eu-west-1"})
    await project.restart()
    configure(after, public)
    assert (await project.signal(run, "go", "done"))["output"] == "done"


async def test_a_public_variable_shows_in_the_output(project):
    declare(project.folder, {"SITE": SITE, "KEY": "very-secret"}, 'public = ["SITE"]')
    project.write({"workflows/a.yaml": "{dag: {name: a}, tasks: [{name: b, type: value, value: '${SITE} ${KEY}'}]}"})
    assert (await project.run("a"))["output"] == {"b": f"{SITE} ${{KEY}}"}


@pytest.mark.parametrize("padding", [0, 455, 480])
async def test_a_token_is_masked_even_where_an_error_cuts_it(project, site, padding):
    token = "tok_" + "a1B2c3D4e5F" * 4
    site.routes["/"] = lambda _: web.Response(status=401, text=f"{'x' * padding} wrong: {token} {'y' * 600}")
    declare(project.folder, {"TOKEN": token})
    project.write({"tools/get.yaml": f"{{name: get, endpoint: '{site.url}/', method: GET}}"})
    project.write({"agents/a.yaml": "agent: {name: a, instructions: Get it., tools: [get]}"})
    model = project.models["default"] = ScriptedModel(ScriptedModel.call("get"), "It failed.")
    await project.run("a", message="Go", thread="t")
    assert token[:10] in model.requests[1].prompt
    assert not [text for text in stored_texts(project.folder) if token[:6] in text]


async def test_a_secret_that_two_pages_of_a_result_share_is_masked_in_both(project):
    token = "Zq7" * 200 + "-end-of-it"

    @hames.tool(effect="read")
    def dump() -> str:
        return f"{'word ' * 30}{token}"

    def reply(request):
        if request.messages[-1]["role"] != "tool":
            return ScriptedModel.call("dump")
        if "read_result with" not in request.prompt:
            return "Read."
        return ScriptedModel.call("read_result", handle="1.1", offset=int(request.prompt.split()[-1].rstrip(".]")))

    declare(project.folder, {"TOKEN": token})
    model = ScriptedModel(reply)
    project.objects = [hames.Agent("a", model=model, tools=[dump], context={"result_tokens": 400})]
    await project.run("a", message="Go")
    assert len(model.requests) == 3
    assert not [text for text in stored_texts(project.folder) if "Zq7Zq7Zq7" in text]


@pytest.mark.parametrize("output", ["plain", SITE])
async def test_a_parent_gets_its_child_s_result_in_a_project_with_secrets(project, output):
    @hames.workflow
    async def child(ctx):
        return output

    @hames.workflow
    async def parent(ctx):
        return await (await ctx.start("child")).result() == output

    declare(project.folder, {"SITE": SITE})
    project.objects = [parent, child]
    assert (await (await project.runs()).settled(await project.start("parent")))["output"] is True
