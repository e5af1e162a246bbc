"""Requests to an A2A agent, over JSON-RPC in version 1.0 or 0.3.

The SDK supplies the types, and converts between the versions. Requests go through Hames's own HTTP client, which has
the tokens, the egress policy and the limits, and knows which failures prove that nothing happened.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypedDict

from yarl import URL

from hames.definitions.base import Effect
from hames.definitions.templates.engine import as_text
from hames.definitions.tools import ToolSpec
from hames.errors import OutcomeUnknown, ToolError
from hames.extras import needs_extra
from hames.journal.secrets import shorten
from hames.journal.values import File, Json, JsonObject, encode, files_in, is_file
from hames.kernel.steps import Attempt
from hames.tools.contract import BadArguments, UnusableReply, preparing_to_send
from hames.tools.transports.http import HttpClient, HttpRequest, parse_url, traceparent_of

with needs_extra("a2a", "A tool with `a2a`"):
    from a2a.client.card_resolver import parse_agent_card
    from a2a.compat.v0_3 import conversions
    from a2a.compat.v0_3 import types as older
    from a2a.types import a2a_pb2 as a2a
    from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH, VERSION_HEADER
    from google.protobuf.json_format import MessageToDict, ParseDict, ParseError
    from google.protobuf.struct_pb2 import Value

# An agent with this extension on its card takes a repeated message for the same one, and lists its waits as data.
EXTENSION = "urn:hames:a2a:1"
PARAM = "param"  # The key, in a file part's metadata, of the argument that holds the file.
NEW_TASK = "new_task"  # In a message's metadata, it says that the message answers no question of its context.
TASK_NOT_FOUND = -32001
MAX_DRAFT_CHARS = 2000
# These errors say that a request was turned away. Any other may have come halfway through the work.
_REFUSALS = (-32700, -32600, -32601, -32602, -32001, -32002, -32003, -32004, -32005, -32008, -32009)
_MAX_EXACT_INTEGER = 2**53
_STATES = {
    a2a.TASK_STATE_COMPLETED: "completed",
    a2a.TASK_STATE_FAILED: "failed",
    a2a.TASK_STATE_CANCELED: "cancelled",
    a2a.TASK_STATE_REJECTED: "rejected",
    a2a.TASK_STATE_INPUT_REQUIRED: "input-required",
    a2a.TASK_STATE_AUTH_REQUIRED: "auth-required",
}


class Card(TypedDict):
    """As much of an agent's card as a call needs. It is recorded."""

    url: str
    version: str
    tenant: str
    is_hames: bool


class TaskStatus(TypedDict):
    """A remote task at one moment. It is recorded."""

    id: str
    context: str
    state: str  # One of `_STATES`, or working. Hames adds `lost` for a task that its agent no longer knows.
    text: str  # What the agent says about that state.
    mark: str  # It differs from one request for input to the next.
    wait: JsonObject | None  # What another Hames waits for.
    draft: str  # The start of its artifacts, as text.
    output: Json


@dataclass(frozen=True, slots=True)
class RemoteAgent:
    http: HttpClient
    spec: ToolSpec
    headers: Mapping[str, str]

    async def card(self) -> Card:
        assert self.spec.a2a
        url = base = URL(self.spec.a2a)
        if not url.path.endswith(".json"):
            url = url.with_path(url.raw_path.rstrip("/") + AGENT_CARD_WELL_KNOWN_PATH, encoded=True, keep_query=True)
        _, body = await self.http.fetch(HttpRequest("GET", url, dict(self.headers), auth=self.spec.auth))
        try:
            card = parse_agent_card(json.loads(body))
        except (ValueError, RecursionError, ParseError) as error:
            raise self._unusable(f"has no valid agent card: {shorten(str(error), 300)}") from None
        offered = [each for each in card.supported_interfaces if each.protocol_binding == "JSONRPC"]
        if not offered:
            raise self._unusable("does not offer JSON-RPC, which is the binding that Hames speaks")
        interface = min(offered, key=lambda each: each.protocol_version.startswith("0."))
        is_hames = any(extension.uri == EXTENSION for extension in card.capabilities.extensions)
        # Another Hames answers where its card is, even if the card names its public address.
        endpoint = base if is_hames and url is not base else self._reachable(parse_url(interface.url, url), base)
        version = "0.3" if interface.protocol_version.startswith("0.") else "1.0"
        return Card(url=str(endpoint), version=version, tenant=interface.tenant, is_hames=is_hames)

    async def send(
        self, card: Card, attempt: Attempt, args: JsonObject, effect: Effect, *, context: str = "", task: str = ""
    ) -> TaskStatus:
        """The message's id is the step's key, so it is the same in every attempt."""
        with preparing_to_send():
            parts, id = await _parts(attempt, args), attempt.key or attempt.run.host.token()
            message = a2a.Message(message_id=id, role=a2a.ROLE_USER, parts=parts, context_id=context, task_id=task)
            if card["is_hames"] and not task:
                message.metadata[NEW_TASK] = True
            configuration = a2a.SendMessageConfiguration(return_immediately=True)
            request = a2a.SendMessageRequest(tenant=card["tenant"], message=message, configuration=configuration)
            method, params = "SendMessage", MessageToDict(request)
            if card["version"] == "0.3":
                converted = conversions.to_compat_send_message_request(request, id).params
                method, params = "message/send", converted.model_dump(mode="json", by_alias=True, exclude_none=True)
        headers = {"traceparent": traceparent_of(attempt), "Idempotency-Key": id}
        try:
            result = await self._call(card, method, params, effect, headers)
        except UnusableReply as error:  # Without the task's id, nobody can tell what becomes of it.
            raise OutcomeUnknown(error.message, code=error.code) from None
        return self._status(card, result, is_wrapped=True)

    async def status(self, card: Card, task: str) -> TaskStatus:
        return self._status(card, await self._about_task(card, task, "GetTask", "tasks/get"))

    async def cancel(self, card: Card, task: str) -> TaskStatus:
        return self._status(card, await self._about_task(card, task, "CancelTask", "tasks/cancel"))

    async def _about_task(self, card: Card, task: str, method: str, older_method: str) -> Json:
        params = {"id": task} | ({"tenant": card["tenant"]} if card["tenant"] else {})
        return await self._call(card, older_method if card["version"] == "0.3" else method, params, "idempotent", {})

    async def _call(self, card: Card, method: str, params: JsonObject, effect: Effect, more: dict[str, str]) -> Json:
        assert self.spec.a2a
        url, body = URL(card["url"]), encode({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        headers = {**self.headers, **more, "Content-Type": "application/json", VERSION_HEADER: card["version"]}
        is_trusted = url.origin() == URL(self.spec.a2a).origin()
        _, body = await self.http.fetch(HttpRequest("POST", url, headers, body, effect, is_trusted, self.spec.auth))
        try:
            reply = json.loads(body)
        except (ValueError, RecursionError):
            reply = None
        match reply:
            case {"error": {"code": int(code), **error}}:
                message = f"{self.spec.name} answered with an error: {shorten(str(error.get('message')), 2000)}"
                failure = ToolError if code in _REFUSALS else OutcomeUnknown
                raise failure(message, code="a2a_error", details={"rpc_code": code})
            case {"result": result}:
                return result
        raise OutcomeUnknown(f"the reply of {self.spec.name} is not JSON-RPC", code="a2a_error")

    def _reachable(self, named: URL, own: URL) -> URL:
        """A card is data, so it cannot have the tool's credentials sent to another host."""
        if (named.host, named.port, own.scheme) == (own.host, 80, "https"):  # Its server is behind a proxy.
            return own.origin().join(named.relative())
        if named.origin() != own.origin() and (self.headers or self.spec.auth):
            raise self._unusable(f"answers at {named.origin()} by its card, and its credentials are for {own.origin()}")
        return named

    def _status(self, card: Card, result: Json, *, is_wrapped: bool = False) -> TaskStatus:
        try:
            reply = _parse(card, result, is_wrapped)
        except (ValueError, TypeError, AttributeError, ParseError) as error:
            message = f"the reply of {self.spec.name} is no task or message: {shorten(str(error), 300)}"
            raise OutcomeUnknown(message, code="a2a_error") from None
        if isinstance(reply, a2a.Message):
            status = a2a.TaskStatus(state=a2a.TASK_STATE_COMPLETED, message=reply)
            reply = a2a.Task(id=reply.task_id, context_id=reply.context_id, status=status)
        state, said = _STATES.get(reply.status.state, "working"), reply.status.message
        data = [value_of(part.data) for part in said.parts if part.HasField("data")]
        waits = [wait for each in data if card["is_hames"] for wait in each.get("waits", ())]
        wait = next((wait for wait in waits if wait["may_answer"] and wait["kind"] != "signal"), None)
        mark = hashlib.sha256(reply.status.SerializeToString(deterministic=True)).hexdigest()[:16]
        return TaskStatus(
            id=reply.id,
            context=reply.context_id,
            state=state,
            text="\n".join(part.text for part in said.parts if part.text),
            mark=wait["id"] if wait else mark,
            wait=wait,
            draft=shorten("".join(_in_words(part) for each in reply.artifacts for part in each.parts), MAX_DRAFT_CHARS),
            output=_output(reply) if state == "completed" else None,
        )

    def _unusable(self, reason: str) -> ToolError:
        return ToolError(f"the agent {self.spec.name} {reason}", code="a2a_error")


def _parse(card: Card, result: Json, is_wrapped: bool) -> "a2a.Task | a2a.Message":
    if card["version"] == "0.3":
        if result.get("kind") == "message":
            return conversions.to_core_message(older.Message.model_validate(result))
        return conversions.to_core_task(older.Task.model_validate(result))
    reply = ParseDict(result if is_wrapped else {"task": result}, a2a.SendMessageResponse(), ignore_unknown_fields=True)
    if reply.HasField("message"):
        return reply.message
    if not reply.task.id:
        raise ValueError("it has no id")
    return reply.task


async def _parts(attempt: Attempt, args: JsonObject) -> "list[a2a.Part]":
    """`message` is the text, a file is a part of its own, and the other arguments are one data part."""
    parts, data = list[a2a.Part](), JsonObject()
    for name, value in args.items():
        items = value if isinstance(value, list) else [value]
        if name == "message" and isinstance(value, str):
            parts.insert(0, a2a.Part(text=well_formed(value)))
        elif items and all(map(is_file, items)):
            parts += [file_part(await attempt.run.read_file(item), {PARAM: name}) for item in items]
        elif any(files_in(value)):
            raise BadArguments(f"{name} holds a file inside it; give a file, or a list of files, as an argument")
        else:
            data[name] = value
    return [*parts, data_part(data)] if data or not parts else parts


def _output(task: "a2a.Task") -> object:
    """An agent with no artifact has its answer in its last message."""
    said = [task.status.message, *(each for each in reversed(task.history) if each.role == a2a.ROLE_AGENT)]
    groups = [each.parts for each in task.artifacts] or [each.parts for each in said if each.parts][:1]
    values: list[object] = []
    for parts in groups:
        if text := "".join(part.text for part in parts):  # Streamed text is kept as many parts.
            values.append(text)
        values += [_content(part) for part in parts if part.WhichOneof("content") not in ("text", None)]
    return values[0] if len(values) == 1 else values or None


def _in_words(part: "a2a.Part") -> str:
    return as_text(value_of(part.data)) if part.HasField("data") else part.text or part.filename


def _content(part: "a2a.Part") -> object:
    if part.HasField("data"):
        return value_of(part.data)
    return file_of(part) if part.HasField("raw") else {"url": part.url, "name": part.filename or None}


# The server shares these conversions.


def file_of(part: "a2a.Part") -> File:
    return File(part.raw, part.filename or "file", part.media_type or "application/octet-stream")


def file_part(file: File, metadata: JsonObject | None = None) -> "a2a.Part":
    return a2a.Part(raw=file.data, filename=well_formed(file.name), media_type=file.content_type, metadata=metadata)


def data_part(value: Json) -> "a2a.Part":
    return a2a.Part(data=ParseDict(_sendable(value), Value()), media_type="application/json")


def value_of(data: "Value") -> Json:
    """The protocol has only one kind of number, so a whole one is taken to be an integer."""
    return json.loads(json.dumps(MessageToDict(data)), parse_float=_number)


def well_formed(text: str) -> str:
    """Protobuf refuses lone surrogates, which models sometimes produce."""
    return text.encode("utf-8", "replace").decode()


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() and abs(number) <= _MAX_EXACT_INTEGER else number


def _sendable(value: Json) -> Json:
    """An integer that the protocol's numbers would round, such as a long id, goes as text."""
    text = well_formed(json.dumps(value, ensure_ascii=False))
    return json.loads(text, parse_int=lambda digits: digits if abs(int(digits)) > _MAX_EXACT_INTEGER else int(digits))
