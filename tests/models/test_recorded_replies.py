"""Replies of real providers, served from loopback. What each should give is read here by other, plainer code."""

import json
import os
import re
from pathlib import Path

import pytest

from hames.errors import ModelError
from support.chat_server import raw

PROVIDERS = {"chat": "openai", "anthropic": "anthropic", "gemini": "google", "responses": "openai-responses"}
ERRORS = {
    "model_not_found": "model_not_found",
    404: "model_not_found",
    "tool_use_failed": "invalid_output",
    "invalid_value": "bad_request",
    "unsupported_value": "bad_request",
}


@pytest.mark.heavy
@pytest.mark.parametrize("api", PROVIDERS)
async def test_every_recorded_reply_is_read_right(models, server, api):
    path = Path(os.environ.get("HAMES_TEST_DATA", "")) / "provider-replies.jsonl"
    if not path.exists():
        pytest.skip("HAMES_TEST_DATA does not name a folder with provider-replies.jsonl")
    rows = [(number, json.loads(line)) for number, line in enumerate(path.read_text("utf-8").split("\n"), 1) if line]
    rows = [(number, row) for number, row in rows if row["api"] == api]
    entry = {"provider": PROVIDERS[api], "api_key": "test-key", "retries": 0, "price": {"input": 1, "output": 1}}
    models.configure({"streamed": entry | {"stream": True}}, **entry)
    found, expected = {}, {}
    for number, row in rows:
        kind = "text/event-stream" if row["stream"] else "application/json"
        server.replies = [raw(row["body"], status=row["status"], headers={"Content-Type": kind})]
        expected[number] = expectation(row)
        try:
            reply = await models.chat(model="streamed" if row["stream"] else None)
        except ModelError as error:
            found[number] = error.code
        else:
            calls = [(call.name, call.args) for call in reply.tool_calls if not call.error]
            found[number] = (reply.text, calls, reply.usage.input_tokens, reply.usage.output_tokens)
    assert len(rows) >= 24
    assert {number: (found[number], each) for number, each in expected.items() if found[number] != each} == {}


def expectation(row):
    lines = [line[5:] for line in re.split("\r?\n", row["body"]) if line.startswith("data:") and "[DONE]" not in line]
    parts = [json.loads(each) for each in (lines if row["stream"] else [row["body"]])]
    if not parts:
        return "bad_reply"
    if error := parts[-1].get("error"):
        return ERRORS[error["code"]]
    return globals()[f"read_{row['api']}"](parts)


def read_chat(parts):
    text, calls = "", {}
    for choice in (part["choices"][0] for part in parts if part["choices"]):
        message = choice.get("message") or choice["delta"]
        content = message.get("content") or ""
        text += content if isinstance(content, str) else "".join(each.get("text", "") for each in content)
        for position, call in enumerate(message.get("tool_calls") or ()):
            made = calls.setdefault(
                call["index"] if "delta" in choice else position, [call["function"].get("name"), ""]
            )
            made[1] += call["function"].get("arguments", "")
    usage = [part["usage"] for part in parts if part.get("usage")][-1]
    text = re.sub(r"\A<think>.*?</think>\s*", "", text, flags=re.DOTALL)
    calls = [(name, json.loads(args or "{}") or {}) for name, args in calls.values()]
    return text, calls, usage["prompt_tokens"], usage["completion_tokens"]


def read_anthropic(parts):
    message = parts[0].get("message", parts[0])
    blocks, usage = message["content"], message["usage"]
    for event in parts[1:]:
        usage |= event.get("usage", {})
        if "content_block" in event:
            blocks.append(event["content_block"])
        for key in ("text", "partial_json"):
            if key in event.get("delta", {}):
                blocks[event["index"]][key] = blocks[event["index"]].get(key, "") + event["delta"][key]
    text = "".join(block["text"] for block in blocks if block["type"] == "text")
    used = [block for block in blocks if block["type"] == "tool_use"]
    calls = [(each["name"], json.loads(each.get("partial_json") or "0") or each["input"]) for each in used]
    # A compaction is billed beside the message. An advisor is another model, with tokens of its own.
    billed = [each for each in usage.get("iterations") or [usage] if each.get("type") != "advisor_message"]
    inputs = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    read = sum(each.get(key) or 0 for each in billed for key in inputs)
    return text, calls, read, sum(each["output_tokens"] for each in billed)


def read_gemini(parts):
    pieces = [piece for part in parts for piece in part["candidates"][0].get("content", {}).get("parts", ())]
    text = "".join(piece.get("text", "") for piece in pieces if not piece.get("thought"))
    calls = [(call["name"], call.get("args", {})) for piece in pieces if (call := piece.get("functionCall"))]
    usage = parts[-1]["usageMetadata"]
    read = usage["promptTokenCount"] + usage.get("toolUsePromptTokenCount", 0)
    return text, calls, read, usage.get("candidatesTokenCount", 0) + usage.get("thoughtsTokenCount", 0)


def read_responses(parts):
    response = parts[-1].get("response", parts[-1])
    output, usage = response["output"], response["usage"]
    text = "".join(each["text"] for item in output if item["type"] == "message" for each in item["content"])
    calls = [(item["name"], json.loads(item["arguments"])) for item in output if item["type"] == "function_call"]
    calls += [("search_tools", item["arguments"]) for item in output if item.get("execution") == "client"]
    return text, calls, usage["input_tokens"], usage["output_tokens"]
