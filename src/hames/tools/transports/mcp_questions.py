"""What an MCP server asks in mid-call (elicitation) becomes a question for the run's user, and the run parks.

- An attempt that ends in a question has no outcome. The call's step is taken again with the answer.
- In the current protocol, the call is sent again with the server's own state, so any worker can go on.
- In older ones, the call stays open in the worker that made it.
- If that state or call is gone by the time of the answer, the call has to be made from the start. Nobody knows what it
  did before it asked, so a `once` tool needs an approval for that. So does a fork that would make the call.

The names of the steps are part of the stored format:

NAME:asked#n      what the server asked for the nth time
NAME:question#n   a question to the user
NAME:again#n      the approval to make a lost call again
"""

import itertools
import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias, TypedDict

from hames.definitions.schema.checks import explain, schema_mistake, violations
from hames.definitions.templates.engine import as_text
from hames.errors import UNCERTAIN
from hames.journal.state import RunState
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Unfinished
from hames.tools.contract import StepFor, UnusableReply, take_call

DECLINE = "decline"
_BOOLEANS = {"yes": True, "y": True, "true": True, "ok": True, "no": False, "n": False, "false": False}


class Asked(TypedDict, total=False):
    requests: dict[str, JsonObject]  # By the server's own keys, the params of each `elicitation/create`.
    state: str | None  # The current protocol has the client send this back.
    held: str  # The id of the call that is still open, in an older protocol.
    was_refused: bool  # The server refused the call until the user has visited a page.
    was_lost: bool  # There is no question. The call is gone, and making it again needs an approval.
    effect_of: str  # The tool's name, if it has an effect.


class ServerAsks(Unfinished):
    def __init__(self, asked: Asked) -> None:
        self.asked = asked


@dataclass(slots=True)
class Answers:
    """What the user has answered during one call."""

    asked: Asked = field(default_factory=Asked)  # The latest of the server's requests.
    latest: dict[str, JsonObject] = field(default_factory=dict)  # By the same keys, the answers to those.
    earlier: dict[str, JsonObject] = field(default_factory=dict)  # All answers, for a call that begins again.


Send: TypeAlias = Callable[[Answers, Attempt, JsonObject], Awaitable[object]]


def question_key(request: JsonObject) -> str:
    return json.dumps([request.get(name) for name in ("message", "requestedSchema", "url")], sort_keys=True)


async def call_with_questions(tool: str, send: Send, place: Scope, args: JsonObject, step_for: StepFor) -> Json:
    answers, rounds, questions = Answers(), itertools.count(1), itertools.count(1)

    async def ask(question: str) -> str:
        answer = await place.wait_for_answer(f":question#{next(questions)}", f"{tool} asks: {question}")
        return str(answer["text"]).strip()

    while True:
        number, asked = next(rounds), Asked()
        if not place.was_reached(f":asked#{number}"):
            step = step_for(partial(send, answers))
            try:
                return await take_call(place, step)
            except ServerAsks as server:
                asked = server.asked if step.effect == "read" else server.asked | Asked(effect_of=tool)
        answers.asked, answers.latest = place.decide(f":asked#{number}", asked.copy), {}
        for key, request in answers.asked.get("requests", {}).items():
            answers.latest[key] = answers.earlier[question_key(request)] = await _fill_in(request, ask)
        if answers.asked.get("was_lost"):
            message = f"the call of {tool} ended before its question was answered, and may have done part of its work"
            verdict = await place.wait_for_approval(
                f":again#{number}", args, message=f"{message}; approve to make it again, with the same answers"
            )
            if not verdict["approved"]:
                send = partial(_give_up, f"{verdict['by']} rejected making it again: {message}")


def unfinished_effects(state: RunState) -> Iterator[tuple[str, str]]:
    """The path and the tool of each effect that has asked a question, and has not been seen through."""
    for path, asked in state.outcomes.items():
        if path.endswith(":asked#1") and (tool := asked.data["output"].get("effect_of")):
            outcome = state.outcomes.get(place := path.removesuffix(":asked#1"))
            if outcome is None or not ("output" in outcome.data or outcome.data["error"].get("happened")):
                yield place, tool


async def _give_up(message: str, *_: object) -> None:
    raise UnusableReply(message, code="rejected", details={UNCERTAIN: True})


async def _fill_in(request: JsonObject, ask: Callable[[str], Awaitable[str]]) -> JsonObject:
    """Returns the result of the `elicitation/create`. An answer that does not fit is asked for again."""
    form, problem = _Form(request), ""
    while True:
        text = await ask(f"{form.question()}{problem}")
        if text.lower() == DECLINE or (form.field is None and _BOOLEANS.get(text.lower()) is False):
            return {"action": "decline"}
        problem = f" (That answer did not fit: {mistake})" if (mistake := form.take(text)) else ""
        if form.is_done:
            return {"action": "accept"} | ({} if "url" in request else {"content": form.values})


class _Form:
    """People answer in text, so they are asked for one field at a time. A JSON object answers several at once."""

    def __init__(self, request: JsonObject) -> None:
        schema = request.get("requestedSchema") or {}
        self._message = " ".join(filter(None, (request["message"], request.get("url"))))
        self._fields: JsonObject = {
            name: each if isinstance(each, dict) and not schema_mistake(each) else {}
            for name, each in schema.get("properties", {}).items()
        }
        self.values = {name: each["default"] for name, each in self._fields.items() if each.get("default") is not None}
        required = [name for name in schema.get("required") or () if name in self._fields and name not in self.values]
        self._needed = list(self._fields) if len(self._fields) == 1 else required
        self._optional = [name for name in self._fields if name not in self._needed]
        self.is_done = False

    @property
    def field(self) -> str | None:
        """The one to ask for next. A form that needs none is a question of yes or no."""
        return next(iter(self._needed), None)

    def question(self) -> str:
        hints = [self._describe(self.field) if self.field else "yes or no"]
        if self._optional:
            hints.append(f"a JSON object may also set {', '.join(self._optional)}")
        return f"{self._message} ({'; '.join(hints)})"

    def take(self, text: str) -> str | None:
        """Returns what is wrong with the answer, if anything is."""
        given = _parsed(text)
        if not (isinstance(given, dict) and given.keys() <= self._fields.keys()):
            if self.field is None and text.lower() not in _BOOLEANS:
                return "it must be yes or no"
            given = {self.field: _typed(self._fields[self.field], text)} if self.field else {}
        if found := violations({"properties": self._fields}, given):
            return explain(found)
        if not all(map(_is_flat, given.values())):
            return "a value must be text, a number, true, false or a list of texts"
        self.values |= given
        self._needed = [name for name in self._needed if name not in given]
        self.is_done = not self._needed
        return None

    def _describe(self, name: str) -> str:
        schema = self._fields[name]
        kinds = {"boolean": "yes or no", "integer": "a whole number", "number": "a number"}
        kind = kinds.get(str(schema.get("type")), schema.get("format"))
        if choices := [as_text(value) for value, _ in _choices(schema)]:
            kind = f"{'any' if schema.get('type') == 'array' else 'one'} of {', '.join(choices)}"
        return ": ".join(filter(None, (schema.get("description") or schema.get("title") or name, kind)))


def _choices(schema: JsonObject) -> Iterator[tuple[Json, str]]:
    """Each allowed value, with its title."""
    schema = items if isinstance(items := schema.get("items"), dict) else schema
    yield from ((value, "") for value in schema.get("enum", ()))
    options = (each for each in (*schema.get("oneOf", ()), *schema.get("anyOf", ())) if isinstance(each, dict))
    yield from ((each["const"], each.get("title", "")) for each in options if "const" in each)


def _typed(schema: JsonObject, text: str) -> Json:
    def chosen(word: str) -> Json:
        fitting = (
            value for value, title in _choices(schema) if word.lower() in (as_text(value).lower(), title.lower())
        )
        return next(fitting, word)

    match schema.get("type"):
        case "boolean":
            return _BOOLEANS.get(text.lower(), text)
        case "integer" | "number":
            return _parsed(text)
        case "array":
            return _parsed(text) if text.startswith("[") else [chosen(word.strip()) for word in text.split(",")]
    return chosen(text)


def _is_flat(value: Json) -> bool:
    return all(isinstance(each, str) for each in value) if isinstance(value, list) else not isinstance(value, dict)


def _parsed(text: str) -> Json:
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_constant=str)
    return text
