"""Loopback stand-ins for model vendors. Each speaks its vendor's protocol, and refuses what its vendor refuses.

They take the scripts of `ChatServer`. Every rule names its source. A path is that of an installed package.
"""

import hashlib
import json
import re
import struct
import zlib
from typing import NamedTuple

from support.chat_server import DONE, ChatServer, Raw, _as_says, _send, events, raw

SIGNATURE = "c2lnbmVk"


class Turn(NamedTuple):
    role: str
    texts: list
    calls: list  # Their ids.
    results: list  # The ids of the calls that they answer.


def rule(source):
    """Marks a method that returns the vendor's complaint about a request's body, or something false."""

    def mark(method):
        method.source = source
        return method

    return mark


def objects_in(value):
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from objects_in(item)


class Vendor(ChatServer):
    provider = "openai"
    model = ""

    def __init__(self, *replies):
        super().__init__(*replies)
        self.refusals = []
        self.by_request_id = {}

    def entry(self, **more):
        keys = {"provider": self.provider, "model": self.model, "base_url": self.url, "api_key": "test-key"}
        return keys | {"retries": 0} | more

    async def _answer(self, request):
        body = json.loads(await request.content.read())
        if request.path.endswith(("streamGenerateContent", "converse-stream")):
            body["stream"] = True
        self.requests.append(body)
        self.headers.append(request.headers)
        checks = [getattr(self, name) for name in dir(type(self)) if hasattr(getattr(type(self), name), "source")]
        if complaint := next(filter(None, (check(body) for check in checks)), None):
            self.refusals.append(complaint)
            return await _send(request, self.refusal(complaint))
        reply = self.by_request_id.pop(request.headers.get("X-Request-Id"), None) or await self._next_reply(body)
        return await _send(request, reply if isinstance(reply, Raw) else self._render(_as_says(reply), body))

    def refusal(self, message):
        return raw({"error": {"type": "invalid_request_error", "message": message}}, status=400)

    def next_id(self, prefix):
        self._calls += 1
        return f"{prefix}{self._calls:04}"

    def unpaired(self, body):
        """The id of a call with no result straight after it, or of a result with no call."""
        waiting = []
        for turn in self.turns(body):
            for id in turn.results:
                if id not in waiting:
                    return id
                waiting.remove(id)
            if waiting and not turn.results and not (turn.calls and self.provider == "openai-responses"):
                return waiting[0]
            waiting += turn.calls
        return next(iter(waiting), None)

    def call_ids(self, body):
        return [id for turn in self.turns(body) for id in turn.calls]


class ChatVendor(Vendor):
    def turns(self, body):
        return [
            Turn(
                each["role"],
                [each["content"]],
                [made["id"] for made in each.get("tool_calls", ())],
                [each["tool_call_id"]] if each["role"] == "tool" else [],
            )
            for each in body["messages"]
        ]

    def tools(self, body):
        return {each["function"]["name"]: each["function"]["parameters"] for each in body.get("tools", ())}

    @rule("openai/types/chat/chat_completion_tool_message_param.py")
    def results_answer_calls(self, body):
        return (id := self.unpaired(body)) and f"The tool call {id} and its tool message do not pair up."

    @rule("openai/types/shared_params/function_definition.py")
    def tool_names(self, body):
        bad = [name for name in self.tools(body) if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name)]
        return bad and f"Invalid 'tools.function.name': {bad[0]} does not match the pattern."


class OpenAiRules:
    @rule("pydantic_ai/profiles/openai.py, OpenAIJsonSchemaTransformer")
    def strict_schemas_are_closed(self, body):
        wanted = body.get("response_format", {}).get("json_schema") or body.get("text", {}).get("format") or {}
        for each in objects_in(wanted["schema"]) if wanted.get("strict") else ():
            is_closed = each.get("additionalProperties") is False and {*each.get("required", ())} == {
                *each.get("properties", ())
            }
            if each.get("type") == "object" and not is_closed:
                return "Invalid schema for response_format: every object must be closed, and all its keys required."
        return None

    @rule("github.com/anomalyco/opencode/issues/37916, which tells of the same mending for OpenAI")
    def plain_roots(self, body):
        return any({"oneOf", "anyOf", "allOf"} & {*each} for each in self.tools(body).values()) and (
            "Invalid schema for function: schema must not have 'oneOf'/'anyOf'/'allOf' at the top level."
        )

    @rule("pydantic_ai/profiles/openai.py, SAMPLING_PARAMS")
    def no_temperature_with_reasoning(self, body):
        return body.get("temperature", 1) != 1 and "Unsupported value: 'temperature' supports only the default (1)."


class OpenAi(OpenAiRules, ChatVendor):
    model = "gpt-5"

    @rule("openai/types/chat/completion_create_params.py, max_tokens")
    def max_completion_tokens(self, body):
        return "max_tokens" in body and "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."

    @rule("pydantic_ai/profiles/openai.py, openai_chat_function_tools_require_reasoning_off")
    def no_tools_with_reasoning(self, body):
        is_refused = body["model"].startswith("gpt-6") and "tools" in body and body.get("reasoning_effort") != "none"
        return is_refused and (
            "Function tools with reasoning_effort are not supported in /v1/chat/completions. Use /v1/responses."
        )


class Mistral(ChatVendor):
    model = "mistral-large-latest"

    def _wire_call(self, each):
        return super()._wire_call(each) | {"id": self.next_id("Mistr")}

    def refusal(self, message):
        return raw({"object": "error", "message": message, "type": "invalid_request_error"}, status=400)

    @rule("pydantic_ai/profiles/mistral.py; github.com/anomalyco/opencode/issues/1680")
    def nine_alphanumerics(self, body):
        bad = [id for id in self.call_ids(body) if not re.fullmatch(r"[a-zA-Z0-9]{9}", id)]
        return bad and f"Tool call id was {bad[0]} but must be a-z, A-Z, 0-9, with a length of 9."

    @rule("github.com/BerriAI/litellm/issues/6323")
    def no_user_after_tool(self, body):
        roles = " ".join(turn.role for turn in self.turns(body))
        return "tool user" in roles and "Unexpected role 'user' after role 'tool'"

    @rule("pydantic_ai/models/mistral.py")
    def no_empty_reply(self, body):
        is_empty = any(turn.role == "assistant" and not (turn.texts[0] or turn.calls) for turn in self.turns(body))
        return is_empty and "Assistant message must have either content or tool_calls, but not none."


class DeepSeek(ChatVendor):
    model = "deepseek-v4-pro"

    def _render(self, said, body):
        said.fields.setdefault("reasoning_content", "Hm.")
        return super()._render(said, body)

    @rule("pydantic_ai/providers/deepseek.py, openai_chat_thinking_requires_field_on_tool_calls")
    def reasoning_comes_back(self, body):
        is_missing = any("tool_calls" in each and "reasoning_content" not in each for each in body["messages"])
        return is_missing and "The `reasoning_content` in the thinking mode must be passed back to the API."

    @rule("pydantic_ai/providers/deepseek.py, openai_responses_supports_json_schema_output")
    def no_json_schema(self, body):
        return body.get("response_format", {}).get("type") == "json_schema" and (
            "This response_format type is unavailable now"
        )


class Responses(OpenAiRules, Vendor):
    provider, model = "openai-responses", "gpt-5"

    def turns(self, body):
        items = [each for each in body["input"] if each.get("type") != "reasoning"]
        ids = {"function_call": ("assistant", 0), "function_call_output": ("tool", 1)}
        return [
            Turn(ids[kind][0], [], *[[each["call_id"]] * (ids[kind][1] == side) for side in (0, 1)])
            if (kind := each.get("type")) in ids
            else Turn(each["role"], [], [], [])
            for each in items
        ]

    def tools(self, body):
        return {each["name"]: each["parameters"] for each in body.get("tools", ())}

    @rule("openai/types/responses/response_input_param.py, FunctionCallOutput")
    def results_answer_calls(self, body):
        return (id := self.unpaired(body)) and f"No tool output found for function call {id}."

    def _render(self, said, body):
        output = [{"type": "reasoning", "id": self.next_id("rs_"), "summary": [], "encrypted_content": SIGNATURE}]
        if said.text:
            content = [{"type": "output_text", "text": said.text, "annotations": []}]
            output.append({"type": "message", "id": self.next_id("msg_"), "role": "assistant", "content": content})
        for each in said.calls:
            ids = {"id": self.next_id("fc_"), "call_id": self.next_id("call_")}
            output.append({"type": "function_call", "name": each.name, "arguments": json.dumps(each.args), **ids})
        usage = {"input_tokens": said.usage[0], "output_tokens": said.usage[1], "total_tokens": sum(said.usage)}
        head = {"id": "resp_1", "object": "response", "created_at": 1, "model": body["model"]}
        whole = head | {"status": "completed", "output": output, "usage": usage}
        if not body.get("stream"):
            return raw(whole)
        stream = [{"type": "response.created", "response": head | {"status": "in_progress", "output": []}}]
        for index, item in enumerate(output):
            place = {"output_index": index, "item_id": item["id"], "content_index": 0}
            stream.append({"type": "response.output_item.added", "item": item, **place})
            if item["type"] == "message":
                stream.append({"type": "response.output_text.delta", "delta": said.text, "logprobs": [], **place})
            stream.append({"type": "response.output_item.done", "item": item, **place})
        stream.append({"type": "response.completed", "response": whole})
        return events(*(each | {"sequence_number": number} for number, each in enumerate(stream)), DONE)


class PromptCache:
    """Claude's cache: a prefix is written at a breakpoint, and read if it ends at most 20 blocks before one."""

    LOOKBACK_BLOCKS = 20
    MIN_TOKENS = 1024

    def __init__(self):
        self._written = set()

    def usage(self, blocks):
        """`blocks` are (content, is_breakpoint). Returns the tokens that are plain, read and written."""
        prefixes, digest, tokens = [], hashlib.sha256(), 0
        for content, _ in blocks:
            digest.update(text := json.dumps(content, sort_keys=True).encode())
            prefixes.append((digest.hexdigest(), tokens := tokens + len(text) // 4))
        marks = [index for index, (_, mark) in enumerate(blocks) if mark and prefixes[index][1] >= self.MIN_TOKENS]
        looked_at = [prefixes[at] for mark in marks for at in range(max(mark - self.LOOKBACK_BLOCKS, 0), mark + 1)]
        read = max((size for key, size in looked_at if key in self._written), default=0)
        self._written |= {prefixes[mark][0] for mark in marks}
        written = prefixes[marks[-1]][1] - read if marks else 0
        return tokens - read - written, read, written


class ClaudeRules:
    def __init__(self, *replies):
        super().__init__(*replies)
        self.cache = PromptCache()

    @rule("github.com/anthropics/claude-code/issues/40075")
    def plain_roots(self, body):
        return any({"oneOf", "anyOf", "allOf"} & {*each} for each in self.tools(body).values()) and (
            "tools.0.custom.input_schema: input_schema does not support oneOf, allOf, or anyOf at the top level"
        )

    @rule("github.com/diegosouzapw/OmniRoute/issues/13552, which quotes Anthropic's documentation")
    def plain_property_names(self, body):
        names = [name for each in objects_in([*self.tools(body).values()]) for name in each.get("properties", ())]
        return not all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in names) and (
            "tools.0.custom.input_schema.properties: Property keys should match pattern '^[a-zA-Z0-9_.-]{1,64}$'"
        )

    @rule("botocore/data/bedrock-runtime, ToolUseId and ToolResultBlock")
    def results_answer_calls(self, body):
        bad = [id for id in self.call_ids(body) if not re.fullmatch(r"[a-zA-Z0-9_.:-]{1,64}", id)]
        return (id := self.unpaired(body) or next(iter(bad), None)) and f"tool_use {id} is malformed or unanswered"

    @rule("pydantic_ai/models/anthropic/__init__.py, which sends no empty text")
    def no_blank_text(self, body):
        is_blank = any(not text.strip() for turn in self.turns(body) for text in turn.texts)
        return is_blank and "messages: text content blocks must be non-empty"

    @rule("anthropic/types/thinking_config_enabled_param.py; pydantic_ai/profiles/anthropic.py")
    def thinking_fits(self, body):
        thinking, max_tokens, temperature = self.sampling(body)
        if thinking and not 1024 <= thinking.get("budget_tokens", 1024) < max_tokens:
            return "`max_tokens` must be greater than `thinking.budget_tokens`, which must be 1024 or more"
        return thinking and temperature not in (None, 1) and "`temperature` may only be set to 1 when thinking"

    @rule("pydantic_ai/models/anthropic/__init__.py and models/bedrock.py, on the number of cache points")
    def four_breakpoints(self, body):
        count = sum("cache_control" in each or "cachePoint" in each for each in objects_in(body))
        return count > 4 and "A maximum of 4 blocks with cache_control may be provided."

    @rule("anthropic/lib/_parse/_transform.py")
    def output_objects_are_closed(self, body):
        is_open = any(
            each.get("type") == "object" and each.get("additionalProperties") is not False
            for each in objects_in(self.output_schema(body))
        )
        return is_open and "output_config.format.schema: 'additionalProperties' must be false for an object"


class Anthropic(ClaudeRules, Vendor):
    provider, model = "anthropic", "claude-sonnet-4-6"

    def blocks(self, message):
        content = message["content"]
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def turns(self, body):
        def listed(message, kind, key):
            return [each[key] for each in self.blocks(message) if each["type"] == kind]

        kinds = (("text", "text"), ("tool_use", "id"), ("tool_result", "tool_use_id"))
        return [Turn(each["role"], *(listed(each, *kind) for kind in kinds)) for each in body["messages"]]

    def tools(self, body):
        return {each["name"]: each["input_schema"] for each in body.get("tools", ())}

    def sampling(self, body):
        return body.get("thinking"), body["max_tokens"], body.get("temperature")

    def output_schema(self, body):
        return body.get("output_config", {}).get("format", {}).get("schema")

    def _render(self, said, body):
        content = [{"type": "thinking", "thinking": "Hm.", "signature": SIGNATURE}] if "thinking" in body else []
        content += [{"type": "text", "text": said.text}] if said.text else []
        for each in said.calls:
            content.append({"type": "tool_use", "id": self.next_id("toolu_"), "name": each.name, "input": each.args})
        system = self.blocks({"content": body.get("system", [])})
        sent = [*body.get("tools", ()), *system, *(block for each in body["messages"] for block in self.blocks(each))]
        plain, read, written = self.cache.usage(
            [({key: each[key] for key in each if key != "cache_control"}, "cache_control" in each) for each in sent]
        )
        usage = {"input_tokens": plain, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        usage["output_tokens"] = said.usage[1]
        stop = said.finish or ("tool_use" if said.calls else "end_turn")
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": body["model"], "usage": usage}
        if not body.get("stream"):
            return raw(head | {"content": content, "stop_reason": stop})
        return raw(*map(self.event, self.stream(head, content, stop)), headers={"Content-Type": "text/event-stream"})

    def stream(self, head, content, stop):
        yield {"type": "message_start", "message": head | {"content": []}}
        for index, block in enumerate(content):
            empty = {"text": {"text": ""}, "tool_use": {"input": {}}}.get(block["type"], {})
            yield {"type": "content_block_start", "index": index, "content_block": block | empty}
            if block["type"] == "text":
                yield {"type": "content_block_delta", "index": index, "delta": block | {"type": "text_delta"}}
            elif block["type"] == "tool_use":
                delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
                yield {"type": "content_block_delta", "index": index, "delta": delta}
            yield {"type": "content_block_stop", "index": index}
        yield {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": head["usage"]}
        yield {"type": "message_stop"}

    @staticmethod
    def event(data):
        return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"


class Bedrock(ClaudeRules, Vendor):
    provider, model = "bedrock", "us.anthropic.claude-sonnet-4-6"

    def entry(self, **more):
        return super().entry(base_url=self.origin, region="us-east-1") | more

    def refusal(self, message):
        return raw({"message": message}, status=400, headers={"x-amzn-ErrorType": "ValidationException"})

    def turns(self, body):
        def ids(message, kind):
            return [each[kind]["toolUseId"] for each in message["content"] if kind in each]

        return [
            Turn(
                each["role"],
                [block["text"] for block in each["content"] if "text" in block],
                ids(each, "toolUse"),
                ids(each, "toolResult"),
            )
            for each in body["messages"]
        ]

    def tools(self, body):
        listed = [each["toolSpec"] for each in body.get("toolConfig", {}).get("tools", ()) if "toolSpec" in each]
        return {each["name"]: each["inputSchema"]["json"] for each in listed}

    def sampling(self, body):
        config = body.get("inferenceConfig", {})
        thinking = body.get("additionalModelRequestFields", {}).get("thinking")
        return thinking, config.get("maxTokens", 4096), config.get("temperature")

    def output_schema(self, body):
        texts = [each["schema"] for each in objects_in(body.get("outputConfig")) if "schema" in each]
        return [json.loads(text) for text in texts]

    @rule("pydantic_ai/models/bedrock.py, _has_tool_blocks")
    def history_needs_tools(self, body):
        is_refused = self.call_ids(body) and "toolConfig" not in body
        return is_refused and "The toolConfig field must be defined when using toolUse and toolResult content blocks."

    def _render(self, said, body):
        content = [{"text": said.text}] if said.text else []
        for each in said.calls:
            content.append({"toolUse": {"toolUseId": self.next_id("tooluse_"), "name": each.name, "input": each.args}})
        sent = [*body.get("toolConfig", {}).get("tools", ()), *body.get("system", ())]
        sent += [block for each in body["messages"] for block in each["content"]]
        followed = zip(sent, [*sent[1:], {}], strict=True)
        plain, read, written = self.cache.usage([(a, "cachePoint" in b) for a, b in followed if "cachePoint" not in a])
        usage = {"inputTokens": plain, "cacheReadInputTokens": read, "cacheWriteInputTokens": written}
        usage |= {"outputTokens": said.usage[1], "totalTokens": plain + read + written + said.usage[1]}
        stop = {"stopReason": said.finish or ("tool_use" if said.calls else "end_turn")}
        if not body.get("stream"):
            return raw({"output": {"message": {"role": "assistant", "content": content}}, "usage": usage} | stop)
        stream = [aws_event("messageStart", {"role": "assistant"})]
        for index, block in enumerate(content):
            if used := block.get("toolUse"):
                start = {"toolUse": {"toolUseId": used["toolUseId"], "name": used["name"]}}
                stream.append(aws_event("contentBlockStart", {"contentBlockIndex": index, "start": start}))
            delta = {"toolUse": {"input": json.dumps(used["input"])}} if used else block
            stream.append(aws_event("contentBlockDelta", {"contentBlockIndex": index, "delta": delta}))
            stream.append(aws_event("contentBlockStop", {"contentBlockIndex": index}))
        stream += [aws_event("messageStop", stop), aws_event("metadata", {"usage": usage})]
        return raw(*stream, headers={"Content-Type": "application/vnd.amazon.eventstream"})


def aws_event(kind, payload):
    fields = {":message-type": "event", ":event-type": kind, ":content-type": "application/json"}
    headers = b"".join(
        struct.pack(f">B{len(k)}sBH", len(k), k.encode(), 7, len(v)) + v.encode() for k, v in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return message + struct.pack(">I", zlib.crc32(message))


class Gemini(Vendor):
    provider, model = "google", "gemini-3-pro-preview"

    def entry(self, **more):
        return super().entry(base_url=self.origin) | more

    def refusal(self, message):
        return raw({"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}, status=400)

    def turns(self, body):
        def names(content, kind):
            return [each[kind]["name"] for each in content["parts"] if kind in each]

        return [
            Turn(each["role"], [], names(each, "functionCall"), names(each, "functionResponse"))
            for each in body["contents"]
        ]

    def tools(self, body):
        listed = [each for tool in body.get("tools", ()) for each in tool["functionDeclarations"]]
        return {each["name"]: each.get("parameters_json_schema") or each["parametersJsonSchema"] for each in listed}

    @rule("google/genai/types.py, FunctionResponse")
    def results_answer_calls(self, body):
        return self.unpaired(body) and "A function response turn must come immediately after a function call turn."

    @rule("google/genai/types.py, FunctionDeclaration")
    def tool_names(self, body):
        bad = [name for name in self.tools(body) if not re.fullmatch(r"[a-zA-Z_][\w.:-]{0,127}", name, re.ASCII)]
        return bad and f"Invalid function name {bad[0]}. It must start with a letter or an underscore."

    @rule("pydantic_ai/models/google.py, skip_thought_signature_validator")
    def first_call_is_signed(self, body):
        firsts = [next((part for part in each["parts"] if "functionCall" in part), None) for each in body["contents"]]
        is_unsigned = any(part and "thoughtSignature" not in part for part in firsts)
        return is_unsigned and "Function call is missing a thought_signature in functionCall parts."

    def _render(self, said, body):
        calls = [{"functionCall": {"name": each.name, "args": each.args}} for each in said.calls]
        parts = [{"text": said.text}] if said.text else []
        parts += [each | {"thoughtSignature": SIGNATURE} if each is calls[0] else each for each in calls]
        candidate = {"content": {"role": "model", "parts": parts}, "finishReason": said.finish or "STOP"}
        usage = {"promptTokenCount": said.usage[0], "candidatesTokenCount": said.usage[1], "thoughtsTokenCount": 2}
        reply = {"candidates": [candidate], "usageMetadata": usage, "modelVersion": self.model}
        return events(reply, "") if body.get("stream") else raw(reply)


VENDORS = {
    "openai": OpenAi,
    "openai-responses": Responses,
    "anthropic": Anthropic,
    "gemini": Gemini,
    "bedrock": Bedrock,
    "mistral": Mistral,
    "deepseek": DeepSeek,
}
