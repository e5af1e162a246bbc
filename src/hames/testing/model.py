"""A model for tests, which replies from a script."""

import inspect
from collections.abc import Iterable
from typing import Any, Unpack

from hames.api.model import Model, ModelOptions
from hames.errors import ModelError
from hames.journal.values import to_json
from hames.models.outputs import json_text
from hames.models.provider import Completion, RawCall, Request


class ScriptedModel(Model):
    """Gives its replies in order, through the same checks, retries and budgets as a real model.

    A reply is text, a value to send as JSON, a `ScriptedModel.call(...)` or a list of them, an exception to raise, or a
    function of the request that returns one of these. A function that comes last answers all further requests.

    `requests` lists every request. Only their `prompt`, `messages`, `tools` and `output_schema` are public.
    """

    def __init__(
        self, *replies: object, model: str = "scripted", fallback: Model | None = None, **entry: Unpack[ModelOptions]
    ) -> None:
        entry.setdefault("base_url", "http://scripted")
        super().__init__(model, fallback=fallback, **entry)
        self.requests: list[Request] = []
        self._stand_in = _Script(replies, self.requests)

    @staticmethod
    def call(tool: str, /, **args: Any) -> RawCall:
        return RawCall(None, tool, to_json(args, "args"))


class _Script:
    def __init__(self, replies: Iterable[Any], requests: list[Request]) -> None:
        self._replies = list(replies)
        self._requests = requests

    async def prepare(self) -> None:
        pass

    async def complete(self, request: Request) -> Completion:
        self._requests.append(request)
        if not self._replies:
            raise ModelError(f"the script has no reply for request {len(self._requests)}", code="script_ended")
        reply = self._replies[0] if len(self._replies) == 1 and callable(self._replies[0]) else self._replies.pop(0)
        if callable(reply):
            reply = reply(request)
        if inspect.isawaitable(reply):
            reply = await reply
        if isinstance(reply, BaseException):
            raise reply
        calls = reply if isinstance(reply, list) and reply else [reply]
        if all(isinstance(call, RawCall) for call in calls):
            return Completion("", calls)
        return Completion(reply if isinstance(reply, str) else json_text(to_json(reply, "the scripted reply")))

    async def close(self) -> None:
        pass
