"""A small project with every kind of outcome, and a loopback receiver for its traces and alerts."""

import asyncio
import json
from types import SimpleNamespace

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from support.chat_server import call, says

MODEL = """
[models.default]
base_url = "{url}"
model = "small"
price = {{ input = 1000, output = 2000 }}
"""
FILES = {
    "tools/shop.py": """
        import logging
        import hames
        from hames.errors import OutcomeUnknown

        @hames.tool(effect="read")
        def look(order: str) -> dict:
            logging.getLogger("hames.shop").info("looking up %s", order)
            if order == "lost":
                raise hames.ToolError("no order of Mr Private")
            return {"total": "many" if order == "odd" else 3}

        @hames.tool(effect="once")
        def pay(order: str) -> str:
            if order == "dropped":
                raise OutcomeUnknown("the line dropped")
            return "paid"
    """,
    "workflows/order.yaml": """
        dag: {name: order}
        tasks:
          - {name: find, type: tool, tool: look, args: {order: "{{ params.order }}"}}
          - {name: charge, type: tool, tool: pay, args: {order: "{{ params.order }}"}, depends_on: [find]}
    """,
    "workflows/judge.yaml": """
        dag: {name: judge}
        tasks:
          - name: rate
            type: llm
            prompt_template: "Rate {{ params.text }}"
            output_schema: {type: object, required: [stars], properties: {stars: {type: integer}}}
    """,
    "agents/clerk.yaml": """
        agent: {name: clerk, instructions: Help., tools: [look]}
    """,
}


def reply(body):
    said = str(body["messages"])
    if body.get("tools"):
        return "Done." if body["messages"][-1]["role"] == "tool" else says(calls=[call("made_up_tool")])
    if "forbidden" in said:
        return says("", finish="content_filter")
    return says("no idea" if "vague" in said and "cannot be used" not in said else '{"stars": 4}')


def furnish(project, model, settings=""):
    project.write(FILES | {"hames.toml": settings + MODEL.format(url=model.url)})


def samples(exposition):
    """Values by name and label values, such as `hames_runs waiting`."""
    return {
        " ".join([sample.name, *sample.labels.values()]): sample.value
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
    }


class Receiver:
    """`statuses` are its next answers. While `open` is clear, it answers nothing."""

    def __init__(self):
        self.spans, self.alerts, self.headers, self.statuses = [], [], [], []
        self.open, self.asked = asyncio.Event(), asyncio.Event()
        self.open.set()

    async def __aenter__(self):
        app = web.Application(client_max_size=2**24)
        app.router.add_post("/{path:v1/traces|hook}", self._take)
        self._runner = web.AppRunner(app)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        self.open.set()
        await self._runner.cleanup()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    async def _take(self, request):
        body = await request.read()
        self.headers.append(request.headers)
        self.asked.set()
        await self.open.wait()
        if self.statuses:
            return web.Response(status=self.statuses.pop(0))
        if request.path == "/hook":
            self.alerts.append(json.loads(body))
        else:
            [resource] = ExportTraceServiceRequest.FromString(body).resource_spans
            self.spans += map(_decoded, resource.scope_spans[0].spans)
        return web.Response()


def _decoded(span):
    return SimpleNamespace(
        name=span.name,
        trace=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        attributes={each.key: _plain(each.value) for each in span.attributes},
        events=[each.name for each in span.events],
        error=span.status.message if span.status.code == 2 else None,
    )


def _plain(value):
    kind = value.WhichOneof("value")
    return [_plain(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)
