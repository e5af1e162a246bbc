"""OpenTelemetry's GenAI conventions. Their names still change, so no other module spells one."""

import hashlib
import json

from hames.journal.values import Json, JsonObject
from hames.store.records import RunRecord
from hames.telemetry.calls import Call

MAX_CONTENT_CHARS = 32_000

_PROVIDERS = {"openai-responses": "openai", "google": "gcp.gen_ai", "bedrock": "aws.bedrock"}


def describe_run(run: RunRecord) -> tuple[str, JsonObject]:
    """A span's name and attributes, as the other functions give too."""
    if run.kind == "tool":
        return f"run {run.name}", {}
    if run.kind == "agent":
        agent = {"gen_ai.agent.name": run.name, "gen_ai.agent.version": run.version}
        return _operation("invoke_agent", run.name, agent | {"gen_ai.conversation.id": run.thread})
    return _operation("invoke_workflow", run.name, {"gen_ai.workflow.name": run.name})


def describe_model_call(call: Call, output: Json) -> tuple[str, JsonObject]:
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
        "hames.model.entry": last.get("entry"),
        "hames.model.cost_usd": usage.get("usd"),
        "hames.model.content_filtered": call.met_content_filter,
    }
    return _operation("chat" if is_chat else call.outcome["type"], last.get("model") or "", attributes)


def describe_tool_call(call: Call) -> tuple[str, JsonObject]:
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


def tool_content(call: Call, output: Json) -> JsonObject:
    return {
        "gen_ai.tool.call.arguments": _as_json(_arguments(call))[:MAX_CONTENT_CHARS],
        "gen_ai.tool.call.result": None if call.error_code else _as_json(output)[:MAX_CONTENT_CHARS],
    }


def _operation(operation: str, target: str, attributes: JsonObject) -> tuple[str, JsonObject]:
    return f"{operation} {target}".strip(), {"gen_ai.operation.name": operation, **attributes}


def _arguments(call: Call) -> Json:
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
