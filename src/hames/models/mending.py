"""Mends a model's reply where it has one reading, and marks it as unusable where it has not. It does no I/O.

- Reasoning in think tags is no part of the answer, even if the chat template wrote the opening tag.
- A call that came as text is made only if the reply holds nothing else, and only offered tools. If tags are the
  model's own way to call, words may come before them, as they may before any native call.
- Markup in the middle of prose, or in code, is a quotation. That reply is an answer.
- Any other reply with such markup or with a call at either end, and an empty one, is unusable. The model is told
  why, and asked again.
"""

import contextlib
import json
import re
from collections.abc import Collection

from hames.definitions.schema.decoding import alternatives
from hames.journal.values import Json
from hames.models.live import THINK_CLOSE, THINK_OPEN, without_thinking
from hames.models.outputs import bracketed, is_balanced, strict_json
from hames.models.provider import Completion, RawCall, Request, Unusable
from hames.models.tool_calls import wire_name

EMPTY = Unusable("empty_reply", "the reply is empty")
MALFORMED_CALL = Unusable("bad_reply", "the reply was meant to hold a tool call, and holds no valid one")
CALL_AS_TEXT = Unusable("bad_reply", "a tool call came as text; call one of the tools properly, with no other text")
CALL_WITHOUT_TOOLS = Unusable("bad_reply", "no tool can be called now, so answer in words")

_BAR = "[|｜]"  # DeepSeek's markup has the full-width form.
_OPENER = re.compile(
    rf"\[TOOL_CALLS\]|<tool_call>|<function=|<function_calls>|<{_BAR}(tool.calls?|python_tag|DSML)|to=functions\."
)
_WRAPPERS = re.compile(r"(\s|,|;|\[TOOL_CALLS\]|</?tool_call>|<\|(tool_call|python_tag|eom_id)\|>)*+")
_NAME_THEN_JSON = re.compile(r"(?:<function=([\w.-]+)>\s*|([\w.-]+)(?:\[ARGS\])?)(?=\{)")
_XML_CALL = re.compile(r"<function=([\w.-]+)>")
_XML_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_XML_END = re.compile(r"\s*</function>")
_CODE = re.compile(r"```.*?```|`[^`\n]+`", re.DOTALL)
_FENCED = re.compile(r"```(?:json|xml|tool_call)?\s*(.*?)```", re.DOTALL)
_QUOTED_CLOSE = re.compile(rf"""[`"']{THINK_CLOSE}|\w {THINK_CLOSE} \w""")
_RESPONSE = re.compile(r"<response>(.*)</response>\s*", re.DOTALL)
_PYTHON_CALL = re.compile(r"(?:^\[?|\n\[)\s?([\w.-]+)\((?:\w+ ?=|\))")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_ARGUMENTS = re.compile(rf'"({"|".join(_ARGUMENT_KEYS)}|input)"\s*:')
_NAME = re.compile(r'"name"\s*:\s*"([^"]+)"')
_FUNCTION_TYPE = re.compile(r'"type"\s*:\s*"function"')
_decode_first = json.JSONDecoder().raw_decode


def mend(completion: Completion, request: Request) -> None:
    _remove_reasoning(completion)
    if completion.may_be_unfinished and completion.calls and _lacks_arguments(completion.calls[-1], request):
        completion.calls, completion.private, completion.unusable = [], None, MALFORMED_CALL
    if completion.calls or completion.unusable or completion.stop_reason not in ("stop", "tool_calls"):
        return
    if request.dialect.native_tools and (request.tools or any(each["role"] == "tool" for each in request.messages)):
        offered = {spell(tool["name"]) for tool in request.tools for spell in (str, wire_name)}
        _read_text_calls(completion, offered, has_native_tags="calls_in_tags" in request.dialect.quirks)
    if not (completion.calls or completion.unusable):
        if completion.stop_reason == "tool_calls" and request.tools:
            completion.unusable = MALFORMED_CALL
        elif not completion.text.strip() and request.output_schema is None:  # A schema's check says more.
            completion.unusable = EMPTY
    completion.stop_reason = "stop"


def _lacks_arguments(call: RawCall, request: Request) -> bool:
    """Whether only the name came, of a tool that takes arguments."""
    schemas = [tool["input_schema"] for tool in request.tools if call.name in (tool["name"], wire_name(tool["name"]))]
    is_blank = call.arguments is None or not str(call.arguments).strip()
    return is_blank and any(part.get("properties") for schema in schemas for part in alternatives(schema, schema))


def _remove_reasoning(completion: Completion) -> None:
    if THINK_CLOSE not in completion.text and THINK_OPEN not in completion.text:
        return
    before, closed, after = completion.text.partition(THINK_CLOSE)
    if completion.text.lstrip().startswith(THINK_OPEN):
        text = without_thinking(completion.text)
        completion.text = wrapped[1].strip() if (wrapped := _RESPONSE.fullmatch(text)) else text  # As Granite does.
    elif closed and THINK_OPEN not in before and not _quotes_closing_tag(completion.text, len(before)):
        completion.text, completion.was_rewritten = after.lstrip(), True
        completion.mended.append("the text before a lone closing think tag is reasoning")


def _quotes_closing_tag(text: str, position: int) -> bool:
    with contextlib.suppress(ValueError):
        strict_json(text)
        return True
    around = text[max(position - 2, 0) : position + len(THINK_CLOSE) + 2]
    return bool(_QUOTED_CLOSE.search(around)) or text.count("```", 0, position) % 2 == 1


def _read_text_calls(completion: Completion, offered: Collection[str], *, has_native_tags: bool) -> None:
    text = completion.text.strip()
    if text.startswith("```") and (fenced := _FENCED.fullmatch(text)):
        text = fenced[1].strip()
    start = max(text.find("\n<tool_call>"), 0) if has_native_tags and not text.startswith("<tool_call>") else 0
    calls = _parse_calls(text[start:].lstrip(), offered)
    if calls and all(call.name in offered for call in calls):
        completion.text, completion.calls, completion.was_rewritten = text[:start].rstrip(), calls, True
        completion.mended.append("the reply's text is a tool call")
    elif _has_unquoted_markup(text) or any(isinstance(call.arguments, dict) for call in calls):
        completion.unusable = CALL_AS_TEXT if offered else CALL_WITHOUT_TOOLS
    elif _has_call_at_an_end(text, offered):
        completion.unusable = CALL_AS_TEXT


def _has_call_at_an_end(text: str, offered: Collection[str]) -> bool:
    """With no markup, only an offered tool's name or a call's type tells a call from an answer."""
    if text.endswith((")", ")]")) and any(name in offered for name in _PYTHON_CALL.findall(text)):
        return True
    ends = [text[span] for span in bracketed(text) if span.start == 0 or span.stop == len(text)]
    return any(_is_bent_call(piece, offered) for piece in ends)


def _is_bent_call(piece: str, offered: Collection[str]) -> bool:
    """A call with keys to spare, or with no name, cannot be read, and is no answer either."""
    if not _ARGUMENTS.search(piece):
        return False
    names = _NAME.findall(piece)
    return any(name in offered for name in names) if names else bool(offered and _FUNCTION_TYPE.search(piece))


def _has_unquoted_markup(text: str) -> bool:
    """Markup is meant as a call if it starts the reply, ends it, or breaks off."""
    if not (opener := _OPENER.search(text)):
        return False
    prose = text if opener.start() == 0 else _CODE.sub("code", text)
    if not (opener := _OPENER.search(prose)):
        return False
    return opener.start() == 0 or prose.endswith((">", "]", "}")) or not is_balanced(prose[opener.end() :])


def _parse_calls(text: str, offered: Collection[str]) -> list[RawCall]:
    """The calls of a text that holds nothing else."""
    calls: list[RawCall] = []
    position, is_marked = 0, bool(_OPENER.match(text))
    try:
        while (position := _end_of(_WRAPPERS, text, position)) < len(text):
            if text[position] in "{[":
                value, position = _json_at(text, position)
                calls += [_from_json(each, offered) for each in (value if isinstance(value, list) else [value])]
            elif is_marked and (named := _NAME_THEN_JSON.match(text, position)):
                arguments, position = _json_at(text, named.end())
                calls.append(RawCall(None, named[1] or named[2], arguments))
                position = _end_of(_XML_END, text, position)
            else:
                call, position = _from_xml(text, position)
                calls.append(call)
    except (ValueError, RecursionError):
        return []
    return calls


def _end_of(pattern: re.Pattern[str], text: str, position: int) -> int:
    return found.end() if (found := pattern.match(text, position)) else position


def _json_at(text: str, position: int) -> tuple[Json, int]:
    end = _decode_first(text, position)[1]
    return strict_json(text[position:end]), end


def _from_json(value: Json, offered: Collection[str]) -> RawCall:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        match [key for key in value if key not in ("name", "id", "type")]:
            case [key] if key in _ARGUMENT_KEYS or (key == "input" and value["name"] in offered):
                return RawCall(None, value["name"], value[key])
    raise ValueError("not a call")


def _from_xml(text: str, position: int) -> tuple[RawCall, int]:
    """Qwen's form. Every value in it is text, which the tool's schema decodes later."""
    if not (named := _XML_CALL.match(text, position)):
        raise ValueError("not a call")
    arguments, position = {}, named.end()
    while parameter := _XML_PARAMETER.match(text, position):
        arguments[parameter[1]], position = parameter[2], parameter.end()
    if not (end := _XML_END.match(text, position)):
        raise ValueError("not a whole call")
    return RawCall(None, named[1], arguments), end.end()
