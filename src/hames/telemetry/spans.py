"""Builds a run's spans from its journal, with attributes from OpenTelemetry's GenAI conventions.

- A trace is complete however many processes advanced the run, because it is a fold over the journal.
- The trace id is the run's uid, and a span's id is derived from its path. Tools receive both in `traceparent`.
- A run that was started with a `traceparent` has that trace's id instead, and its span is under the caller's.
- A path that runs again after a retry gets a new span id, so that no id is used twice.
- A retried run gets another span, under its first span.
- A child run has a trace of its own, whose first span links to the step that started it.
"""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, field

from hames.journal import blobs, paths
from hames.journal.events import Event, Kind
from hames.journal.values import Json, JsonObject
from hames.store.records import RunRecord
from hames.store.store import Store
from hames.telemetry.calls import CALL_STEPS, RecordedCall, load_call
from hames.tools.contract import span_id

MAX_MARKS = 128
MAX_CONTENT_CHARS = 32_000
_PROVIDERS = {"openai-responses": "openai", "google": "gcp.gen_ai", "bedrock": "aws.bedrock"}
_INTERNAL_STEPS = ("memory", "recall", "route")  # They get a span only if they fail.
_ATTEMPT_FIELDS = ("entry", "request_id", "status", "code", "stop_reason", "took")


@dataclass(slots=True)
class Span:
    id: str
    parent_id: str | None
    name: str
    started_at: float
    attributes: JsonObject  # Attributes that are None are not exported.
    ended_at: float = 0.0
    is_client: bool = False
    error: str | None = None
    link: tuple[str, str] | None = None  # The trace and the span of the step that started a child run.
    marks: list[tuple[str, float, JsonObject]] = field(default_factory=list)

    def mark(self, name: str, at: float, attributes: JsonObject) -> None:
        if len(self.marks) < MAX_MARKS:
            self.marks.append((name, at, attributes))


class SpanFold:
    def __init__(self, store: Store, run: RunRecord, with_content: bool) -> None:
        self.trace_id = run.uid
        self._store = store
        self._run = run
        self._with_content = with_content
        self._open: dict[str, Span] = {}
        self._intents: dict[str, Event] = {}
        self._uses: Counter[str] = Counter()
        self._retries: Counter[str] = Counter()
        self._first_own_seq = 0  # A fork's inherited events come before this one, and get no spans.
        self._start_run(run.created_at)

    async def add(self, event: Event) -> list[Span]:
        """Fold in the next event, and return the spans that it ends."""
        if event.seq < self._first_own_seq:
            return []
        if event.kind == Kind.RUN_STARTED and (joined := event.data.get("trace")):
            self.trace_id, self._open[""].parent_id = joined["id"], joined["parent"]
        match event.kind:
            case Kind.STEP_DONE if event.data.get("type") in _INTERNAL_STEPS:
                return []
            case Kind.STEP_DONE | Kind.STEP_FAILED if "instant" not in event.data:
                return [await self._end_step(event)]
            case Kind.SCOPE_DONE | Kind.SCOPE_FAILED if not event.path.endswith(":try"):
                return [self._end_task(event)]
            case Kind.RUN_ENDED:
                return self._end_run(event)
        self._note(event)
        return []

    def _note(self, event: Event) -> None:
        path, data = event.path, event.data
        match event.kind:
            case Kind.RUN_STARTED if "fork" in data:
                self._first_own_seq = data["fork"]["inherited"]
            case Kind.RUN_STARTED if parent := data.get("parent"):
                self._open[""].link = parent.get("trace", parent["uid"]), span_id(parent["uid"], parent["path"])
            case Kind.SCOPE_STARTED if data["type"] != "try":
                self._span_at(path, event.at, "task").attributes["hames.task.type"] = data["type"]
            case Kind.INTENT:
                self._intents[path] = event
                self._span_at(path, event.at, data["type"]).attributes["hames.effect"] = data["effect"]
            case Kind.WAIT_OPENED if "type" in data or path in self._open:
                self._span_at(path, event.at, data["kind"]).mark(f"wait.{data['kind']}", event.at, {})
            case Kind.SCOPE_RETRIED:
                self._retries[paths.shown(path)] += 1
                if not path:
                    self._start_run(event.at)
            case Kind.RUN_RESUMED | Kind.RUN_PARKED if "" in self._open:
                self._open[""].mark(event.kind, event.at, blobs.only(data, "status", "worker"))

    def _span_at(self, path: str, started_at: float, type: str) -> Span:
        if path not in self._open:
            uid, uses = self._run.uid, self._uses[path]
            self._uses[path] += 1
            around = [self._open[each].id for each in ("", *paths.ancestors(path)) if each in self._open]
            parent_id = around[-1] if around else span_id(uid, "") if path or uses else None
            id = span_id(uid, f"{path}\0{uses}" if uses else path)
            name = f"{type} {paths.top(path)}".strip()
            self._open[path] = Span(id, parent_id, name, started_at, {"hames.path": path or None})
        return self._open[path]

    def _start_run(self, at: float) -> None:
        run, span = self._run, self._span_at("", at, "run")
        span.name, span.attributes = describe_run(run)
        facts = {"id": run.id, "name": run.name, "kind": run.kind, "version": run.version, "tenant": run.tenant}
        span.attributes |= {f"hames.run.{name}": value for name, value in facts.items()}
        span.attributes |= {"hames.retries": self._retries[""], "hames.run.parent": run.parent}

    def _end(self, path: str, at: float, state: str, error: JsonObject | None = None) -> Span:
        span = self._open.pop(path)
        span.ended_at = max(at, span.started_at)
        span.attributes["hames.state"] = state
        if error:
            span.attributes["error.type"] = error["code"]
            span.error = error["message"] if self._with_content else error["code"]  # A message may quote a reply.
        return span

    def _end_run(self, event: Event) -> list[Span]:
        stopped = [self._end(path, event.at, "stopped") for path in list(self._open) if path]
        self._span_at("", event.at, "run").attributes["hames.run.stop_reason"] = event.data.get("stop_reason")
        return [*stopped, self._end("", event.at, event.data["status"], event.data.get("error"))]

    def _end_task(self, event: Event) -> Span:
        self._span_at(event.path, event.at, "task").attributes["hames.retries"] = self._retries[event.path]
        return self._end(event.path, event.at, event.data.get("status", "failed"), event.data.get("error"))

    async def _end_step(self, event: Event) -> Span:
        path, data = event.path, event.data
        span = self._span_at(path, event.at - data.get("took", 0), data.get("type", "step"))
        intent = self._intents.pop(path, None)
        if data.get("type") in CALL_STEPS:
            call = await load_call(self._store, self._run.tenant, event, intent)
            await self._describe_call(span, call, event)
            self._retries[paths.shown(path)] += call.retries
        return self._end(path, event.at, "failed" if "error" in data else "succeeded", data.get("error"))

    async def _describe_call(self, span: Span, call: RecordedCall, event: Event) -> None:
        output = await self._load(event, "output") if call.is_model or self._with_content else None
        span.is_client = call.is_model
        span.name, attributes = describe_model_call(call, output) if call.is_model else describe_tool_call(call)
        span.attributes |= attributes | {"hames.retries": call.retries}
        for attempt in call.detail.get("attempts", ()):
            span.mark("attempt", event.at, {f"hames.attempt.{name}": attempt.get(name) for name in _ATTEMPT_FIELDS})
        if self._with_content and event.data["type"] == "model":
            span.attributes |= chat_content((await self._load(event, "request") or {}).get("messages", []), output)
        elif self._with_content and not call.is_model:
            span.attributes |= tool_content(call, output)

    async def _load(self, event: Event, name: str) -> Json:
        return (await self._store.blobs.restore(self._run.tenant, blobs.only(event.data, name))).get(name)


def describe_run(run: RunRecord) -> tuple[str, JsonObject]:
    """Return the span's name and attributes, as `describe_model_call` and `describe_tool_call` also do."""
    if run.kind == "tool":
        return f"run {run.name}", {}
    if run.kind == "agent":
        agent = {"gen_ai.agent.name": run.name, "gen_ai.agent.version": run.version}
        return _operation("invoke_agent", run.name, agent | {"gen_ai.conversation.id": run.thread})
    return _operation("invoke_workflow", run.name, {"gen_ai.workflow.name": run.name})


def describe_model_call(call: RecordedCall, output: Json) -> tuple[str, JsonObject]:
    last = next(reversed(call.model_attempts), {})
    usage, is_chat = call.outcome.get("usage", {}), call.outcome["type"] == "model"
    stop_reason = output["stop_reason"] if is_chat and output else last.get("stop_reason")
    attributes = {
        "gen_ai.provider.name": _PROVIDERS.get(last.get("provider", ""), last.get("provider")),
        "gen_ai.request.model": last.get("model"),
        "gen_ai.request.temperature": call.request.get("temperature"),
        "gen_ai.request.max_tokens": call.request.get("max_tokens"),
        "gen_ai.output.type": "json" if "output_schema" in call.request else None,
        "gen_ai.response.finish_reasons": stop_reason and [stop_reason],
        "gen_ai.usage.input_tokens": usage.get("input_tokens"),
        "gen_ai.usage.output_tokens": usage.get("output_tokens"),
        "gen_ai.usage.cache_read.input_tokens": usage.get("cache_read_tokens"),
        "gen_ai.usage.cache_creation.input_tokens": usage.get("cache_write_tokens"),
        "gen_ai.usage.reasoning.output_tokens": usage.get("reasoning_tokens"),
        "hames.model.entry": last.get("entry"),
        "hames.model.cost_usd": usage.get("usd"),
        "hames.model.content_filtered": call.met_content_filter,
    }
    return _operation("chat" if is_chat else call.outcome["type"], last.get("model") or "", attributes)


def describe_tool_call(call: RecordedCall) -> tuple[str, JsonObject]:
    canonical = json.dumps(_arguments(call), sort_keys=True, separators=(",", ":"))
    attributes = {
        "gen_ai.tool.name": call.tool,
        "hames.tool.version": call.detail.get("version"),
        "hames.tool.input_hash": hashlib.sha256(canonical.encode()).hexdigest(),
        "hames.tool.status": call.tool_outcome,
        "hames.tool.output_valid": {"ok": True, "invalid_output": False}.get(call.tool_outcome),
    }
    return _operation("execute_tool", call.tool, attributes)


def chat_content(messages: list[JsonObject], output: JsonObject | None) -> JsonObject:
    replies = output and [_message(output["message"]) | {"finish_reason": output["stop_reason"]}]
    return {
        "gen_ai.input.messages": _as_json([_message(each) for each in messages]),
        "gen_ai.output.messages": replies and _as_json(replies),
    }


def tool_content(call: RecordedCall, output: Json) -> JsonObject:
    return {
        "gen_ai.tool.call.arguments": _as_json(_arguments(call))[:MAX_CONTENT_CHARS],
        "gen_ai.tool.call.result": None if call.error_code else _as_json(output)[:MAX_CONTENT_CHARS],
    }


def _operation(operation: str, target: str, attributes: JsonObject) -> tuple[str, JsonObject]:
    return f"{operation} {target}".strip(), {"gen_ai.operation.name": operation, **attributes}


def _arguments(call: RecordedCall) -> Json:
    return call.request.get("args", call.request)


def _message(message: JsonObject) -> JsonObject:
    text = message["content"][:MAX_CONTENT_CHARS]
    if message["role"] == "tool":
        parts = [{"type": "tool_call_response", "id": message["tool_call_id"], "response": text}]
    else:
        parts = [{"type": "text", "content": text}] if text else []
    for call in message.get("tool_calls", ()):
        parts.append({"type": "tool_call", "id": call["id"], "name": call["name"], "arguments": call["args"]})
    return {"role": message["role"], "parts": parts}


def _as_json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
