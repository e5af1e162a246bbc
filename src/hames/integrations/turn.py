"""One turn of an adapted agent. This is all that the adapters share; they only translate to and from it.

The framework runs its own loop, from the start on every resume. Its calls are keyed steps, with these stored paths:

turn#n               a model call, recorded in Hames's own message format, with the framework's reply as `native`
turn#n/tool#m        the call at position m of that reply. Ids repeat, so they are not part of a path
NAME-DIGEST          a call that may run beside others of its name, told apart by what it asks
"""

import hashlib
import math
import uuid
import warnings
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import chain, islice, repeat
from typing import Any, Literal, NamedTuple, NoReturn, TypeAlias, TypeVar, get_args

from hames.agents.context.conversation import Conversation
from hames.agents.context.memory import Memory, describe_failure
from hames.definitions.base import Effect
from hames.definitions.models import ModelSpec, Price
from hames.definitions.templates.engine import as_text
from hames.definitions.tools import Approval, Policy
from hames.definitions.wording import nearest
from hames.errors import ModelError, StepError, ToolError, UsageError
from hames.journal import paths
from hames.journal.frozen import Frozen
from hames.journal.values import Json, JsonObject, Usage, copy, encode, to_json
from hames.kernel.keyed import KeyedSteps
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step, current_attempt, is_being_cancelled
from hames.models.live import LiveOutput
from hames.models.messages import Message, ToolDefinition, assistant_message
from hames.models.prices import Pricer, find_pricer
from hames.models.tokens import estimate, estimate_request
from hames.services import Services
from hames.store.records import DEFAULT_TENANT
from hames.tools.contract import Tool, ToolResult

T = TypeVar("T")
ToolEffect: TypeAlias = Literal["read", "idempotent", "once", "delegate"]

DELEGATE = "delegate"
MOST_ITEMS_WATCHED = 200
current_turn: ContextVar["Turn | None"] = ContextVar("turn", default=None)


class Adapter:
    """What a framework's module provides."""

    name: str | None = None
    output_type: object = None
    tool_names: Sequence[str] = ()
    tools_that_run_again: Sequence[str] = ()
    operation_names: Sequence[str] = ()  # Other steps that the framework takes, which `effects` may name too.
    knows_all_tools = False  # False if more tools may appear during a run, as those of an MCP server do.

    async def run(self, turn: "Turn", history: list[Message], text: str, params: JsonObject) -> object:
        raise NotImplementedError


class Completion(NamedTuple):
    message: Message
    native: Json
    usage: Usage


class Declined(Exception):
    """A tool said, in its framework's way, that it did nothing. It is recorded as a `ToolError`, and not as doubt."""

    def __init__(self, code: str, message: str, **details: Json) -> None:
        self.error = ToolError(message, code=code, details=details)


@dataclass
class Rules:
    """What `hames.adapt` was told."""

    effects: dict[str, ToolEffect]
    approval: set[str]
    permissions: dict[str, str]
    untrusted: set[str]
    price: Price | None
    known_tools: set[str] = field(default_factory=set)
    _warned: set[str] = field(default_factory=set)
    _pricers: dict[str, Pricer | None] = field(default_factory=dict)

    def named_tools(self) -> set[str]:
        return {*self.effects, *self.approval, *self.permissions, *self.untrusted}

    def is_newly_undeclared(self, tool: str) -> bool:
        is_new = tool not in self.effects and tool not in self._warned
        self._warned.add(tool)
        return is_new

    def warn_of_misspelling(self, tool: str) -> None:
        """A guard whose name is misspelt is off. That is no certain mistake while more tools may appear."""
        for option in (self.approval, self.permissions.keys(), self.untrusted):
            unknown = option - {*self.known_tools, *self.effects}
            if tool not in option and (misspelt := nearest(tool, unknown)) and misspelt not in self._warned:
                self._warned.add(misspelt)
                warnings.warn(
                    f"hames.adapt guards {misspelt!r} and not the tool {tool!r}. Is it misspelt?", stacklevel=4
                )

    def advice_on(self, tool: str) -> str:
        return (
            f"the tool {tool} is not named in `effects`, so it counts as `once`: if a call of it is interrupted or "
            f'raises, a person must say what happened. If it only reads, pass effects={{"{tool}": "read"}}'
        )

    async def pricer(self, model: str) -> Pricer | None:
        if model not in self._pricers:
            self._pricers[model] = await find_pricer(ModelSpec.model_construct(model=model, price=self.price))
        return self._pricers[model]


class Turn:
    def __init__(
        self, services: Services, scope: Scope, rules: Rules, max_steps: int, conversation: Conversation
    ) -> None:
        self.deps = scope.run.deps
        self.max_steps = max_steps
        self.parent: Turn | None = None  # It is set inside a tool that delegates.
        self.delegating_tool: str | None = None
        # Names the piece of the framework's work that is running and counts its tries, if such pieces are repeated.
        self.locate: Callable[[], tuple[Hashable, int]] = lambda: (None, 1)
        self.gated_tools: set[str] = set()  # It is for an adapter whose framework may have other tools as well.
        self._ids_given = 0
        self._services = services
        self._scope = scope
        self._rules = rules
        self._conversation = conversation
        self._steps = KeyedSteps(scope)
        self._model_calls: Counter[str] = Counter()
        self._replies: dict[str, Message] = {}
        self._last_sent: dict[tuple[str, str], list[JsonObject]] = {}
        self._latest = ""  # The key of the latest reply in the agent's own conversation.
        self._results: JsonObject = {}
        self._taken: dict[Hashable, Json] = {}
        self._asked: Counter[Hashable] = Counter()

    async def run(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        async def in_this_turn() -> T:
            current_turn.set(self)
            return await work()

        return await self._steps.run(in_this_turn)

    @property
    def attempt(self) -> Attempt | None:
        """The step of this run that the calling code is inside, if any."""
        attempt = current_attempt.get()
        return attempt if attempt and attempt.run is self._scope.run else None

    @property
    def thread_id(self) -> str | None:
        """It differs between tenants. An agent that does not take part in a thread has none."""
        record = self._scope.run.record
        if not (record.thread and self._conversation.filed):
            return None
        return record.thread if record.tenant == DEFAULT_TENANT else f"{record.tenant}/{record.thread}"

    def next_id(self) -> str:
        """An id that is the same on resume."""
        self._ids_given += 1
        run = self._scope.run
        name = f"{run.record.uid}/{run.state.generation}/{self._scope.path}/{self._ids_given}"
        return str(uuid.uuid5(uuid.NAMESPACE_OID, name))

    def refuse(self, message: str) -> NoReturn:
        """Fail the turn, even if the framework catches the error."""
        error, turn = UsageError(message, code="not_durable"), self
        while turn.parent:
            turn = turn.parent
        turn._steps.fail(error)
        raise error

    def require_read_only(self, hosted_tool: str) -> None:
        """A provider runs such a tool inside a model call, which a crash may repeat and the gate cannot see."""
        rules = self._rules
        is_guarded = hosted_tool in {*rules.approval, *rules.permissions, *rules.untrusted}
        if rules.effects.get(hosted_tool) != "read" or is_guarded:
            self.refuse(
                f"the tool {hosted_tool} is not a function tool, so Hames cannot record or guard its calls. If it is "
                f'safe to repeat and needs no guard, pass effects={{"{hosted_tool}": "read"}} to hames.adapt'
            )

    def require_unguarded(self, tool: str) -> None:
        if self.names(tool):
            self.refuse(
                f"hames.adapt names the tool {tool}, but the framework adds it outside Hames's reach, so its calls "
                "can be neither recorded nor guarded. Name the tools that it calls instead"
            )

    def names(self, tool: str) -> bool:
        return tool in self._rules.named_tools()

    def only_reads(self, tool: str) -> bool:
        return self._rules.effects.get(tool) == "read"

    def effect_of_operation(self, name: str) -> Effect:
        """A framework's own operations are written for engines that repeat them after a crash."""
        declared = self._rules.effects.get(name, "read")
        return "read" if declared == "delegate" else declared

    # Model calls

    async def ask_model(
        self,
        model: str,
        messages: list[Message],
        tools: list[ToolDefinition],
        send: Callable[[LiveOutput | None], Awaitable[Completion]],
        lane: str = "",
    ) -> tuple[str, JsonObject]:
        """Return the call's key and its output. `send` streams if it is given somewhere to stream to.

        A `lane` names a part of a graph that has a conversation of its own. An edited reply has no `native`.
        """
        self._require_outside_steps()
        self._model_calls[lane] += 1
        if lane:
            key = _keyed(lane, [message for message in messages if message["role"] != "system"])
        elif self._model_calls[lane] > self.max_steps:
            raise StepError(f"the agent stopped: it has made {self.max_steps} model calls", code="max_steps")
        else:
            key = f"turn#{self._model_calls[lane]}"
        request: JsonObject = {"model": model, "messages": self._frozen(messages, (lane, "messages"))}
        if tools:
            request["tools"] = self._frozen(tools, (lane, "tools"))
        execute = partial(self._call_model, request, send)

        async def body(scope: Scope) -> tuple[str, JsonObject]:
            if not lane:
                await self._remember_results(
                    scope, {each.get("tool_call_id", ""): each["content"] for each in messages}
                )
            call = Step("model", request, execute, itemized=("messages", "tools"), error_class=ModelError)
            output, taken = await scope.step("", call), scope.path.removeprefix(self._scope.path).lstrip("/")
            self._replies[taken] = output["message"]
            if not lane:
                self._latest = taken
                await self._conversation.add(scope, output["message"])
            return taken, output

        return await self._steps.take(key, body)

    def _frozen(self, items: Sequence[JsonObject], place: tuple[str, str]) -> list[JsonObject]:
        """Reuse the items of the last request that have not changed, so that only new ones are encoded and hashed."""
        pairs = zip(items, chain(self._last_sent.get(place, ()), repeat(None)), strict=False)
        kept = self._last_sent[place] = [old if old and old == new else Frozen(to_json(new)) for new, old in pairs]
        return kept

    async def charge(self, attempt: Attempt, model: str, usage: Usage) -> None:
        if pricer := await self._rules.pricer(model):
            counts = usage.input_tokens, usage.output_tokens, usage.cache_read_tokens, usage.cache_write_tokens
            usage = replace(usage, usd=pricer(*counts))
        attempt.charge(usage)

    async def _call_model(
        self, request: JsonObject, send: Callable[[LiveOutput | None], Awaitable[Completion]], attempt: Attempt
    ) -> JsonObject:
        run, model, budget = attempt.run, request["model"], attempt.budget
        pricer, started_at = await self._rules.pricer(model), run.clock.now()
        if pricer is None and budget.left("usd") < math.inf:
            raise ModelError(f"a budget in dollars needs the price of {model}: pass price= to adapt", code="no_price")
        count_input = partial(estimate_request, request["messages"], request.get("tools", ()))
        expected = count_input() if budget.allowances else 0
        is_watched = "stream" in run.state.started.data or run.store.notifications.is_watched(run.record.uid)
        live, record = LiveOutput(attempt.emit), {"entry": model, "model": model}
        attempt.detail["attempts"] = [record]
        async with budget.reserve(Usage(expected, 0, pricer(expected, 0, 0, 0) if pricer and expected else None)):
            try:
                message, native, usage = await send(live if is_watched else None)
            except Exception as error:
                if isinstance(status := getattr(error, "status_code", None), int):  # As the vendors' clients have it.
                    raise ModelError(str(error), code="provider_failed", details={"status": status}) from error
                raise
            await self.charge(attempt, model, usage if usage.tokens else Usage(count_input(), estimate(message)))
        if is_watched:
            live.finish(message["content"])
        ending: JsonObject = {"stop_reason": "tool_calls" if "tool_calls" in message else "stop"}
        ending["usage"] = attempt.usage.to_json()
        attempt.detail["attempts"] = [record | ending | {"took": round(run.clock.now() - started_at, 6)}]
        return {"message": message, "native": native, "model": model, **ending}

    # Tool calls

    async def call_tool(
        self,
        name: str,
        call_id: str | None,
        args: JsonObject,
        invoke: Callable[[JsonObject], Awaitable[object]],
        *,
        reply: str | None = None,
        needs_approval: bool = False,
        timeout_s: float | None = None,
        runs_again: bool = False,
        on_resume: Callable[[JsonObject], Awaitable[None]] | None = None,
    ) -> ToolResult:
        """Pass a call through the gate. `invoke` gets the arguments as hooks and the approver have left them.

        A tool that `runs_again` is a part of the framework's loop, which a resume repeats, unless `effects` names it.
        `on_resume` gets the detail of a step that had ended before this execution reached it.
        """
        self._require_outside_steps()
        runs_again = runs_again and name not in self._rules.effects
        tool, reply = self._tool(name, invoke, needs_approval, runs_again), reply or self._latest
        number, recorded = self._position(reply, name, call_id, args), dict[str, Json]()

        async def body(scope: Scope) -> ToolResult:
            async def remember(text: str) -> None:
                if number and reply == self._latest:
                    await self._conversation.change(scope, amend={"results": {str(number): text}})

            if on_resume:
                recorded.update(await self._steps.recorded_detail(scope.path))
            try:
                result = await self._services.tools.call(scope, "", tool, args, timeout_s=timeout_s)
            except StepError as error:
                await remember(describe_failure(error))
                raise
            self._results[name] = result.output
            await remember(as_text(with_remark(result)))
            return result

        try:
            return await self._steps.take(f"{reply}/tool#{number}" if number else _keyed(name, args), body)
        finally:
            if on_resume and recorded and not is_being_cancelled():
                await on_resume(recorded)

    def _position(self, reply: str, name: str, call_id: str | None, args: JsonObject) -> int | None:
        calls = dict(enumerate(self._replies.get(reply, {}).get("tool_calls", ()), 1))
        fitting = [number for number, call in calls.items() if (call["id"], call["name"]) == (call_id, name)]
        return min(fitting, key=lambda number: calls[number]["args"] != args, default=None)

    def _tool(
        self, name: str, invoke: Callable[[JsonObject], Awaitable[object]], needs_approval: bool, runs_again: bool
    ) -> Tool:
        rules = self._rules
        if not runs_again and rules.is_newly_undeclared(name):
            warnings.warn(rules.advice_on(name), stacklevel=1)
        if name not in rules.known_tools:
            rules.known_tools.add(name)
            rules.warn_of_misspelling(name)

        async def send(attempt: Attempt, args: JsonObject) -> object:
            try:
                with _warning_of_changes(self.deps, name):
                    return await attempt.call(invoke, copy(args))
            except Declined as declined:
                raise declined.error from None

        async def delegate(args: JsonObject, scope: Scope) -> object:
            inner = Turn(self._services, scope, rules, self.max_steps, Conversation(Memory()))
            inner.parent, inner.delegating_tool, inner.locate = self, name, self.locate

            async def work() -> object:
                try:
                    return await invoke(args)
                except Declined as declined:
                    raise declined.error from None

            return await inner.run(work)

        async def perform(scope: Scope, args: JsonObject) -> Json:
            if runs_again:
                output = await delegate(args, scope)
                return await scope.step("", Step("tool", {"tool": name, "args": args}, lambda _: _as_it_is(output)))
            return (await scope.child("", partial(delegate, args), type="agent")).value

        declared = "delegate" if runs_again else rules.effects.get(name, "once")
        effect: Effect = "read" if declared == "delegate" else declared
        needs_approval = needs_approval or name in rules.approval
        policy = _policy(effect, needs_approval, rules.permissions.get(name), name in rules.untrusted)
        return Tool(name, None, "python", effect, policy, send, perform=perform if declared == DELEGATE else None)

    # Waits and plain steps

    async def ask_person(self, question: str) -> str:
        self._require_outside_steps()
        answer = await self._steps.take(_keyed("question", question), lambda at: at.wait_for_answer("", question))
        return str(answer["text"])

    async def ask_approval(self, args: Json, **shown: Json) -> JsonObject:
        """Returns {approved, by, comment}, and `args` if the approver changed them."""
        self._require_outside_steps()
        key = _keyed("approval", [shown.get("tool"), args])
        return await self._steps.take(key, lambda scope: scope.wait_for_approval("", args, **shown))

    async def sleep(self, duration_s: float) -> None:
        await self._steps.take("sleep", lambda scope: scope.sleep("", duration_s))

    async def take_step(self, name: str, call: Step) -> Json:
        self._require_outside_steps()
        key = _keyed(name, call.request)
        piece, tries = self.locate()
        self._asked[piece, tries, key] += 1
        if (occasion := (piece, key, self._asked[piece, tries, key])) not in self._taken:
            self._taken[occasion] = await self._steps.take(key, lambda scope: scope.step("", call))
        return copy(self._taken[occasion])

    def expect_repeats(self) -> None:
        """The framework is about to run its paused pieces again. Their plain steps then give their first results."""
        self._asked.clear()

    def _require_outside_steps(self) -> None:
        if attempt := self.attempt:
            message = (
                f"the step {paths.shown(attempt.path)} takes steps of its own. If it is a tool that only runs another "
                'agent, give it the effect "delegate" in hames.adapt'
            )
            if attempt.key is None:
                self.refuse(message)
            # An effect may have happened before this line, so it ends in doubt, with this as the reason.
            attempt.stray = UsageError(message, code="not_durable")
            raise attempt.stray

    # The thread

    def work_so_far(self) -> JsonObject:
        return {"text": self._replies.get(self._latest, {}).get("content", ""), "results": self._results}

    async def remember_answer(self, answer: str) -> None:
        """End the conversation with the answer, which may have come from an output tool or from a graph's node."""
        last = self._conversation.memory.blocks[-1]
        await self._remember_results(self._scope, {call.id: "Done." for call in last.calls.values()})
        if last.by_user or last.calls:
            await self._conversation.add(self._scope, assistant_message(answer))

    async def _remember_results(self, scope: Scope, by_id: dict[str, str]) -> None:
        """Add the results that the framework gave by itself, as it does for a handoff or for invalid arguments."""
        for last in self._conversation.memory.blocks[-1:]:
            missing = {number: call.id for number, call in last.calls.items() if number not in last.results}
            if results := {number: by_id[id] for number, id in missing.items() if id in by_id}:
                await self._conversation.change(scope, ":results", amend={"results": results})


@cache
def _policy(effect: Effect, needs_approval: bool, permission: str | None, untrusted: bool) -> Policy:
    approval = Approval() if needs_approval else None
    fields = {"effect": effect, "approval": approval, "permission": permission, "untrusted": untrusted}
    return Policy().model_copy(update=fields)


async def step(name: str, function: Callable[..., Any], /, *args: Any, effect: Effect, **kwargs: Any) -> Json:
    """Call a function as a recorded step, from a graph's node or any other async code of an adapted agent.

    The arguments must be JSON, and so is the result. Outside Hames, the function is simply called.
    """
    if effect not in get_args(Effect):
        raise UsageError(f"the effect of step {name!r} must be read, idempotent or once, not {effect!r}")
    if (turn := current_turn.get()) is None:
        result = function(*args, **kwargs)
        return to_json(await result if isinstance(result, Awaitable) else result)
    request = to_json({"args": args, "kwargs": kwargs}, f"the arguments of {name}")
    call = Step("function", request, lambda attempt: attempt.call(function, *args, **kwargs), effect)
    return await turn.take_step(name, call)


async def streamed_if_possible(stream: Callable[[], Awaitable[T]] | None, whole: Callable[[], Awaitable[T]]) -> T:
    """A model class of the user's own may have no streaming, and says so only when it is asked to stream."""
    if stream:
        with suppress(NotImplementedError, AssertionError):
            return await stream()
    return await whole()


def reply_message(text: str, calls: Sequence[tuple[str, str, JsonObject]]) -> Message:
    """Each call is its id, its tool and its arguments."""
    made = [{"id": id, "name": name, "args": args} for id, name, args in calls]
    return assistant_message(text) | ({"tool_calls": made} if made else {})


def result_message(call_id: str, name: str, content: str) -> Message:
    return {"role": "tool", "content": content, "tool_call_id": call_id, "name": name}


def with_remark(result: ToolResult) -> Json:
    """A result for the model, which must learn what the approver changed or said."""
    return f"[{result.remark}]\n{as_text(result.output)}" if result.remark else result.output


def describe_rejection(answer: JsonObject) -> str:
    return f"{answer['by']} rejected it. {answer.get('comment') or ''}".strip()


@contextmanager
def _warning_of_changes(deps: object, tool: str) -> Iterator[None]:
    """These frameworks invite tools to keep state in the dependencies, which a resume builds anew."""
    before = _plain_fields(deps)
    yield
    if changed := [name for name, value in _plain_fields(deps).items() if before.get(name) != value]:
        warnings.warn(
            f"{changed[0]!r} of the run's dependencies changed during the tool {tool}. A resume does not run that call "
            "again, so the change is lost at any wait or crash. Keep it in a store of your own, or return it",
            stacklevel=1,
        )


def _plain_fields(deps: object) -> dict[object, object]:
    """A shallow picture of the fields that hold plain data. Clients and the like may change as they please."""
    pictures: dict[object, object] = {}
    fields = deps if isinstance(deps, dict) else getattr(deps, "__dict__", {})
    for name, value in list(fields.items())[:MOST_ITEMS_WATCHED]:
        if isinstance(value, str | int | float | None):
            pictures[name] = value
        elif isinstance(value, list | set | dict):
            items = list(islice(value.values() if isinstance(value, dict) else value, MOST_ITEMS_WATCHED))
            pictures[name] = len(value), list(map(id, items))
    return pictures


async def _as_it_is(value: T) -> T:
    return value


def _keyed(name: str, asked: Json) -> str:
    return f"{paths.escape(name)}-{hashlib.sha256(encode(asked)).hexdigest()[:10]}"
