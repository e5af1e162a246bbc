import json

import pytest

from hames.testing import ScriptedModel
from support.server import Served

TRACE, SPAN = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.mark.parametrize(("header", "joins"), [(f"00-{TRACE}-{SPAN}-01", True), (f"00-{'0' * 32}-{SPAN}-01", False)])
async def test_a_run_joins_its_caller_s_trace_without_its_internal_steps(project, site, receiver, flush, header, joins):
    site.routes["*"] = "shipped"
    files = {
        "hames.yaml": {"telemetry": {"otlp_endpoint": receiver.url, "sample_rate": int(not joins)}},
        "tools/look.yaml": {"name": "look", "endpoint": site.url, "method": "GET"},
        "agents/clerk.yaml": {"agent": {"name": "clerk", "instructions": "Help.", "tools": ["look"]}},
    }
    project.write({path: json.dumps(content) for path, content in files.items()})
    project.models["default"] = ScriptedModel(ScriptedModel.call("look"), "Shipped")
    async with Served(project) as server:
        await (await server.client(headers={"traceparent": header})).start("clerk", message="Where?", thread="t")
    await flush()
    names = ["chat scripted", "chat scripted", "execute_tool look", "invoke_agent clerk"]
    assert sorted(span.name for span in receiver.spans) == names
    [run], [look] = receiver.named("invoke_agent clerk"), receiver.named("execute_tool look")
    assert ({span.trace for span in receiver.spans} == {TRACE}, run.parent) == (joins, SPAN if joins else "")
    assert site.received[0].headers["traceparent"] == f"00-{run.trace}-{look.id}-01"
