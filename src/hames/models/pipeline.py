"""The pipeline of every model call, for chat and media alike. A call is one durable step that runs these loops:

for each hook                                                           ModelPipeline
    for each endpoint of the fallback chain
        until the output is valid, showing the model its mistakes       ChatCall
            until there is a reply, backing off or simplifying          EndpointCall
                reserve the budget, wait for the rate limits, send
"""

# The annotations of nested functions would otherwise be built again at each call.
from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, TypeVar

from hames.definitions.models import OnOverflow
from hames.embedded.job import Work
from hames.errors import ModelError
from hames.journal.secrets import shorten
from hames.journal.values import Json, JsonObject, Usage
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.models import spending
from hames.models.endpoint import ModelEndpoint
from hames.models.failures import failure, input_was_cut, invisible_characters
from hames.models.live import LiveOutput
from hames.models.media.files import attached_to, is_picture, read_attached
from hames.models.mending import mend
from hames.models.messages import Message, Reply, ToolDefinition, assistant_message, system_message, user_message
from hames.models.outputs import CUT_OFF, Check, Reading
from hames.models.provider import Completion, Dialect, Request, max_tokens_of, step_down
from hames.models.question import Question, Review
from hames.models.record import ITEMIZED, MAX_RAW_CHARS, CallRecord
from hames.models.router import DEFAULT, GivenModel, ModelRouter
from hames.models.tokens import SUMMARY_INSTRUCTIONS, estimate, estimate_request, summarize, truncate
from hames.models.tool_calls import settle_calls, without_descriptions
from hames.retries import FOR_THROTTLED_CALLS, pause_after, retry

T = TypeVar("T")

MAX_REFITS = 6
MAX_PAUSES = 10
MIN_ROOM_TOKENS = 32
# Token estimates are high, so Hames refuses a prompt only if this share of its estimate is already too long.
CERTAIN_OVERFLOW_SHARE = 0.8
UNREVIEWED = "it does not fit the schema"
_TOOL_KEYS = ("name", "description", "input_schema")

log = logging.getLogger("hames.models")


class RoutedCall(NamedTuple):
    attempt: Attempt
    work: Work
    model: str | None  # The name after routing. None means the default model.
    timeout_s: float | None = None  # `timeout_s` and `retries` override the values in the model's entry.
    retries: int | None = None


class ModelHook:
    """The extension point around every model call. Override either method."""

    def route(self, model: str | None, work: Work) -> str | None:
        """Return the model to call instead. The step records this name, so it must be the same on resume."""
        return model

    async def around(self, call: RoutedCall, proceed: Callable[[], Awaitable[T]]) -> T:
        """Wrap the call. This runs inside the step, so a resume does not repeat it."""
        return await proceed()


class OneModel(ModelHook):
    """Sends every chat call to one model, for a fork or an eval. Speech and embeddings keep their own models."""

    def __init__(self, name: str) -> None:
        self._name = name

    def route(self, model: str | None, work: Work) -> str | None:
        return self._name if work == "chat" else model


@dataclass(frozen=True, slots=True)
class ModelPipeline:
    router: ModelRouter
    hooks: tuple[ModelHook, ...] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)

    def with_hook(self, hook: ModelHook) -> ModelPipeline:
        return replace(self, hooks=(*self.hooks, hook))

    def with_model(self, name: str, given: GivenModel) -> ModelPipeline:
        """Return a pipeline in which `name` means `given`. Other runs may use that name for another model."""
        return replace(self, aliases={**self.aliases, name: self.router.name_of(given, name)})

    def names(self) -> set[str]:
        return self.router.names() | self.aliases.keys()

    def route(self, model: str | None, work: Work) -> str | None:
        for hook in self.hooks:
            model = hook.route(model, work)
        return self.aliases.get(model, model) if model else None

    def context_window(self, model: str | None = None) -> int:
        return self.router.spec(self.route(model, "chat")).window

    async def ask(
        self,
        scope: Scope,
        name: str,
        prompt: str,
        *,
        model: str | None = None,
        system: str | None = None,
        output_schema: JsonObject | None = None,
        check: Check | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        on_overflow: OnOverflow = "fail",
        timeout_s: float | None = None,
        retries: int | None = None,
        files: Sequence[JsonObject] = (),
    ) -> Json:
        """Return text, or JSON that matches `output_schema`. The model is asked to fix what `check` reports too."""

        def question(text: str) -> Question:
            messages = [system_message(system), user_message(text, files)] if system else [user_message(text, files)]
            return Question(messages, (), output_schema, check, temperature, max_tokens, timeout_s, retries)

        async def summarize_piece(name: str, text: str, length: int, scope: Scope) -> str:
            messages = [system_message(SUMMARY_INSTRUCTIONS), user_message(text)]
            piece = Question(messages, max_tokens=length, timeout_s=timeout_s, retries=retries)
            return (await self._chat_step(scope, name, model, piece)).text

        if on_overflow == "fail":
            return (await self._chat_step(scope, name, model, question(prompt))).output
        room = scope.decide(f"{name}:room", lambda: self._prompt_room(model, question("")))
        step, refits = name, 0
        while True:
            try:
                if on_overflow == "truncate":
                    fitted = truncate(prompt, room)
                else:
                    fitted = await summarize(scope, step, prompt, room, summarize_piece)
                return (await self._chat_step(scope, step, model, question(fitted))).output
            except ModelError as error:
                # The server's window may be smaller than its entry says, or it may count more tokens than estimated.
                refits += 1
                room, step = min(room, estimate(prompt)) // 2, f"{name}:refit{refits}"
                was_refused = error.code == "context_overflow" and error.path is not None
                if not was_refused or refits > MAX_REFITS or room < MIN_ROOM_TOKENS:
                    raise

    async def chat(
        self,
        scope: Scope,
        name: str,
        messages: Sequence[Message],
        *,
        model: str | None = None,
        tools: Sequence[ToolDefinition] = (),
        output_schema: JsonObject | None = None,
        check: Check | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        timeout_s: float | None = None,
        retries: int | None = None,
        detail: JsonObject | None = None,
        review: Review | None = None,
    ) -> Reply:
        """`detail` is added to the step's record, and is not compared on resume."""
        offered = [tool if tuple(tool) == _TOOL_KEYS else {key: tool[key] for key in _TOOL_KEYS} for tool in tools]
        question = Question(list(messages), offered, output_schema, check, temperature, max_tokens, timeout_s, retries)
        question.detail, question.review = detail or {}, review
        return await self._chat_step(scope, name, model, question)

    async def perform(self, call: RoutedCall, ask: Callable[[EndpointCall], Awaitable[T]]) -> T:
        """Run the hooks around the call, and call `ask` for each endpoint in turn until one answers."""
        proceed: Callable[[], Awaitable[T]] = partial(self._first_answer, call, ask)
        for hook in reversed(self.hooks):
            proceed = partial(hook.around, call, proceed)
        return await proceed()

    async def _first_answer(self, call: RoutedCall, ask: Callable[[EndpointCall], Awaitable[T]]) -> T:
        """If every endpoint fails, the error lists every reason and has the code of the last failure."""
        chain, reasons = self.router.chain(call.model, call.work), []
        if call.work.endswith("embedding"):  # The vectors of two models cannot be compared.
            return await ask(EndpointCall(call, chain[0], has_fallback=False))
        for endpoint in chain:
            try:
                return await ask(EndpointCall(call, endpoint, has_fallback=endpoint is not chain[-1]))
            except ModelError as error:
                reasons.append(f"model {endpoint.name!r}: {error.message}")
                last = error
                log.info("%s: %s", call.attempt.path, call.attempt.run.secrets.redact(reasons[-1]))
        raise ModelError("; then ".join(reasons), code=last.code, details=last.details)

    async def _chat_step(self, scope: Scope, name: str, model: str | None, question: Question) -> Reply:
        model = self.route(model, "chat")
        # A single prompt is cheaper to store whole. Calls in a conversation repeat messages, so each is stored once.
        itemized = len(question.messages) > 2 or bool(question.tools)

        async def execute(attempt: Attempt) -> JsonObject:
            work: Work = "chat"
            if attached_to(question.messages):
                max_edge = min(endpoint.spec.max_image_edge for endpoint in self.router.chain(model, "chat"))
                question.messages, question.files = await read_attached(scope.run, question.messages, max_edge)
                work = "vision" if any(map(is_picture, attached_to(question.messages))) else "chat"
            chat = ChatCall(attempt, question, CallRecord(attempt.detail, itemized=itemized))
            attempt.detail |= question.detail
            try:
                return await self.perform(
                    RoutedCall(attempt, work, model, question.timeout_s, question.retries), chat.ask
                )
            except _Vetoed as veto:
                raise veto.error from None

        optional = {
            "tools": question.tools or None,
            "output_schema": question.output_schema,
            "temperature": question.temperature,
            "max_tokens": question.max_tokens,
        }
        request: JsonObject = {"model": (model or DEFAULT).partition("#")[0], "messages": question.messages}
        request |= {key: value for key, value in optional.items() if value is not None}
        step = Step("model", request, execute, itemized=ITEMIZED if itemized else (), error_class=ModelError)
        step.slot, step.essence = self.router.slot(scope, model, "chat"), without_descriptions
        return Reply.from_json(await scope.step(name, step))

    def _prompt_room(self, model: str | None, empty: Question) -> int:
        """Return how many tokens of the context window are left for the prompt."""
        spec = self.router.spec(self.route(model, "chat"))
        for_reply = empty.max_tokens or max_tokens_of(spec) or min(spec.window // 4, 4096)
        room = spec.window - for_reply - estimate_request(empty.messages) - estimate(empty.output_schema)
        if room < MIN_ROOM_TOKENS:
            message = f"the system prompt, schema and max_tokens leave no room in a window of {spec.window:,} tokens"
            raise ModelError(message, code="context_overflow")
        return room


class EndpointCall:
    """One call to one endpoint, under that endpoint's circuit breaker, retries, rate limits and timeout."""

    def __init__(self, call: RoutedCall, endpoint: ModelEndpoint, *, has_fallback: bool) -> None:
        self.attempt = call.attempt
        self.endpoint = endpoint
        self._has_fallback = has_fallback
        self._timeout_s = call.timeout_s or endpoint.spec.timeout
        self._retries = endpoint.spec.retries if call.retries is None else call.retries
        self._host = call.attempt.run.host

    async def admit(self) -> None:
        await self.endpoint.breaker.admit(self._timeout_s, has_fallback=self._has_fallback)

    async def retrying(
        self,
        send: Callable[[], Awaitable[T]],
        simplify: Callable[[ModelError], bool],
        on_retry: Callable[[ModelError], None] | None = None,
    ) -> T:
        """If `simplify` changes a refused request and returns True, it is resent at once without using a retry."""

        async def send_until_accepted() -> T:
            while True:
                try:
                    return await send()
                except ModelError as error:
                    if not simplify(error):
                        raise

        def may_retry(error: Exception) -> bool:
            has_better_option = self._has_fallback and self.endpoint.breaker.is_open
            return isinstance(error, ModelError) and error.retryable and not has_better_option

        async def pause(error: Exception, failures: int) -> None:
            assert isinstance(error, ModelError)
            if on_retry:
                on_retry(error)
            await self._host.clock.sleep(pause_after(error, failures, self._host.random))

        return await retry(send_until_accepted, self._retries, pause, may_retry)

    async def paced(self, send: Callable[[], Awaitable[T]], expected_tokens: int = 0) -> T:
        """Send one request when the endpoint's limits allow it, and report the outcome to the circuit breaker."""
        endpoint, limiter = self.endpoint, self.endpoint.limiter
        async with endpoint.slot_for(self.attempt.run.record.tenant):
            if limiter:
                await limiter.admit(expected_tokens)
            try:
                result = await send()
            except ModelError as error:
                await endpoint.breaker.note_failure(endpoint.masked(error), self._timeout_s)
                if limiter and error.code == "throttled" and error.retryable:  # Other calls must wait too.
                    await limiter.pause(error.retry_after_s or FOR_THROTTLED_CALLS.first_s)
                raise
        await endpoint.breaker.note_answer()
        return result

    async def timed(self, reply: Awaitable[T]) -> T:
        try:
            async with self._host.clock.timeout(self._timeout_s):
                return await reply
        except TimeoutError:
            raise failure("timeout", f"no reply within {self._timeout_s:g} s") from None


class _Vetoed(Exception):
    """Carries a review's error past the fallback chain, which must not ask another model instead."""

    def __init__(self, error: ModelError) -> None:
        self.error = error


class ChatCall:
    """The parts of a call that only chat needs: dialects, reply budgets, live output and repair of invalid output."""

    def __init__(self, attempt: Attempt, question: Question, record: CallRecord) -> None:
        self._attempt = attempt
        self._question = question
        self._record = record
        self._run = attempt.run
        self._clock = self._run.clock
        self._live = LiveOutput(attempt.emit)
        self._is_correcting = False

    async def ask(self, call: EndpointCall) -> JsonObject:
        """Ask one endpoint until its output is valid, and return the step's output."""
        endpoint, question, corrections = call.endpoint, self._question, list[Message]()
        try:
            await call.admit()
            self._require_room(endpoint)
        except ModelError as error:
            self._record.add_skipped(endpoint, error)
            raise
        for _ in range(endpoint.spec.output_retries + 1):
            completion, dialect = await self._get_whole_reply(call, corrections)
            unusable = completion.unusable
            reading = Reading(None, [unusable.problem]) if unusable else question.read(completion, dialect)
            problems, objection = reading.problems if reading else [], None
            # A problem may quote the reply, so with a review only the model is told of it.
            shown = (
                [UNREVIEWED] if problems and question.review and not unusable and problems != [CUT_OFF] else problems
            )
            if reading:
                self._record.note(output_mode=dialect.output_mode, problems=shown)
                self._note_reading(completion, reading, was_corrected=bool(corrections))
            if not problems:
                try:
                    reading = await self._review(completion, reading)
                except ModelError as error:
                    self._record.note(problems=[error.message])
                    if not error.retryable:
                        raise _Vetoed(error) from None
                    problems, objection = [error.message], error
                else:
                    return self._output(endpoint, completion, reading)
            corrections = question.corrections(completion.text, problems, dialect)
        if unusable:
            raise ModelError(f"it gave no usable reply: {unusable.problem}", code=unusable.code)
        raise _Vetoed(objection) if objection else _invalid_output_error(shown)

    def _note_reading(self, completion: Completion, reading: Reading, *, was_corrected: bool) -> None:
        if not reading.problems:
            unaided = "lenient" if reading.lenient else "none"
            self._attempt.detail["defence"] = "feedback" if was_corrected else unaided
        elif not self._question.review:
            self._record.note(rejected_text=shorten(completion.text, MAX_RAW_CHARS))

    async def _review(self, completion: Completion, reading: Reading | None) -> Reading | None:
        """Put the reviewed texts into `completion`. A reply that only calls tools has no text of its own."""
        review = self._question.review
        if review is None:
            return reading
        has_text = completion.text or not completion.calls
        text = await review.check(self._attempt, completion.text) if has_text else ""
        is_changed, completion.text = text != completion.text, text
        is_changed |= await self._review_calls(review, completion)
        # A provider's private data may repeat the text. It is needed only to continue after tool calls.
        completion.private = completion.private if completion.calls and not is_changed else None
        if is_changed and not completion.calls and (reading := self._question.read_answer(text)) and reading.problems:
            message = f"a hook's reply does not fit the output schema: {'; '.join(reading.problems)}"
            raise ModelError(message, code="invalid_output")
        return reading

    async def _review_calls(self, review: Review, completion: Completion) -> bool:
        """Review what the reply's calls say to the user, and return whether any of it was changed."""
        question, calls, is_changed = self._question, list(completion.calls), False
        for index, call in enumerate(settle_calls(completion, question.tools, question.messages, self._run.host.token)):
            argument = review.spoken.get(call["name"], "")
            said = call["args"].get(argument) if argument else None
            if isinstance(said, str) and (text := await review.check(self._attempt, said)) != said:
                calls[index], is_changed = replace(calls[index], arguments=call["args"] | {argument: text}), True
        completion.calls = calls
        return is_changed

    def _require_room(self, endpoint: ModelEndpoint) -> None:
        """Refuse a prompt that is too long, because some servers would silently drop its start."""
        if endpoint.spec.context_window or endpoint.spec.provider == "local":
            tokens = estimate_request(self._question.messages, self._question.tools)
            if tokens * CERTAIN_OVERFLOW_SHARE > endpoint.spec.window:
                message = f"the input is about {tokens:,} tokens, and the context window is {endpoint.spec.window:,}"
                raise failure("context_overflow", message)

    async def _get_whole_reply(self, call: EndpointCall, corrections: Sequence[Message]) -> tuple[Completion, Dialect]:
        """Claude may pause a long reply. It goes on when it is sent what it has written so far."""
        so_far: list[Message] = []
        for _ in range(MAX_PAUSES + 1):
            completion, dialect = await self._get_reply(call, [*corrections, *so_far])
            if completion.stop_reason != "paused":
                return completion, dialect
            private = (completion.private or {}) | {"origin": call.endpoint.origin}
            so_far = [assistant_message(completion.text) | {"private": private}]
        raise failure("cut_off", f"it paused its reply more than {MAX_PAUSES} times")

    async def _get_reply(self, call: EndpointCall, corrections: Sequence[Message]) -> tuple[Completion, Dialect]:
        schema, self._is_correcting = self._question.output_schema, bool(corrections)
        dialect = call.endpoint.dialect(schema)
        request: Request

        async def send() -> Completion:
            nonlocal request
            request = self._request(call.endpoint, dialect, corrections)
            return await self._send_within_budget(call, request)

        def simplify(error: ModelError) -> bool:
            nonlocal dialect
            simpler = step_down(request, error)
            dialect = simpler or dialect
            return simpler is not None

        try:
            completion = await call.retrying(send, simplify)
        except ModelError as error:
            raise _with_invisible_characters(error, self._question.messages) from None
        call.endpoint.remember(schema, dialect)
        return completion, dialect

    def _request(self, endpoint: ModelEndpoint, dialect: Dialect, corrections: Sequence[Message]) -> Request:
        request = self._question.request(endpoint.spec, dialect, corrections)
        request.id = f"req_{self._run.host.token()}"
        request.messages = [
            _without_private(message)
            if "private" in message and message["private"]["origin"] != endpoint.origin
            else message
            for message in request.messages
        ]
        self._live.start(show_text=not self._question.is_choice(dialect))
        wanted = self._is_watched() if endpoint.spec.stream is None else endpoint.spec.stream
        request.live = self._live if wanted and dialect.streams and not self._question.review else None
        return request

    async def _send_within_budget(self, call: EndpointCall, request: Request) -> Completion:
        endpoint, budget = call.endpoint, self._attempt.budget
        await endpoint.provider.prepare()
        await endpoint.look_up_price()
        estimated = estimate_request(request.messages, request.tools) if budget.allowances or endpoint.limiter else 0
        expected = endpoint.expected_input(estimated) + endpoint.expected_output(request.max_tokens)
        reservation = spending.reserved(budget, endpoint, request, estimated) if budget.allowances else nullcontext()
        async with reservation as cut_off:
            completion, usage = await call.paced(partial(self._send, call, request, self._clock.now()), expected)
        if estimated:
            endpoint.learn(estimated, usage)
        if endpoint.limiter:
            await endpoint.limiter.settle(expected, usage.tokens)
        if completion.stop_reason == "content_filter":
            said = "" if self._question.review else shorten(completion.text, 300)
            raise failure("content_filter", f"the provider withheld its reply. {said}".strip())
        if cut_off and completion.stop_reason == "length":
            raise cut_off
        return completion

    async def _send(self, call: EndpointCall, request: Request, queued_at: float) -> tuple[Completion, Usage]:
        endpoint, started_at = call.endpoint, self._clock.now()
        try:
            try:
                completion = await call.timed(endpoint.provider.complete(request))
                completion.raw = request.raw_reply or completion.text
                await endpoint.look_up_price_of(completion.model)
            finally:
                if self._question.review:  # The raw reply is unreviewed, and so is the one that a correction repeats.
                    request.raw_reply, request.body = None, None if self._is_correcting else request.body
                self._record.add(endpoint, request, self._clock.now() - started_at, started_at - queued_at)
        except ModelError as error:
            self._record.note_error(endpoint.masked(error))
            if request.received:
                self._attempt.charge(usage := endpoint.usage_of(request, request.received))
                self._record.note_usage(request.received, usage)
            raise
        except asyncio.CancelledError:  # The request was sent, so its input is billed, as for the loser of a race.
            self._attempt.charge(endpoint.usage_of(request, request.received or Completion("")))
            raise
        usage = endpoint.usage_of(request, completion)
        self._attempt.charge(usage)
        self._record.note_reply(completion, usage)
        if completion.input_was_cut:
            self._record.note_error(cut := input_was_cut(usage.input_tokens))
            raise cut
        mend(completion, request)
        return completion, usage

    def _output(self, endpoint: ModelEndpoint, completion: Completion, reading: Reading | None) -> JsonObject:
        question, message = self._question, assistant_message(completion.text)
        if completion.stop_reason == "length" and not (completion.text or completion.calls):
            raise failure("cut_off", "it reached the length limit before it began to answer; raise max_tokens")
        if completion.calls:
            message["tool_calls"] = settle_calls(completion, question.tools, question.messages, self._run.host.token)
        if completion.private:
            message["private"] = completion.private | {"origin": endpoint.origin}
        self._record.note_mended(completion)
        if completion.was_rewritten:  # What was streamed is not the reply.
            self._live.start(show_text=True)
        if self._is_watched():
            self._live.finish(completion.text)
        output = {
            "message": message,
            "stop_reason": "tool_calls" if completion.calls else completion.stop_reason,
            "usage": self._attempt.usage.to_json(),
            "model": endpoint.name,
        }
        return output | {"output": reading.value} if reading and not completion.calls else output

    def _is_watched(self) -> bool:
        return "stream" in self._run.state.started.data or self._run.store.notifications.is_watched(
            self._run.record.uid
        )


def _without_private(message: Message) -> Message:
    return {name: value for name, value in message.items() if name != "private"}


def _invalid_output_error(problems: list[str]) -> ModelError:
    if problems == [CUT_OFF]:
        return failure("cut_off", "its output was cut off by the length limit; raise max_tokens")
    message = f"its output is not valid: {'; '.join(problems)}"
    return ModelError(message, code="invalid_output", details={"problems": problems})


def _with_invisible_characters(error: ModelError, messages: Sequence[Message]) -> ModelError:
    if error.code == "bad_request" and (found := invisible_characters(each["content"] for each in messages)):
        message = f"{error.message} (the prompt holds invisible characters: {', '.join(found)})"
        return ModelError(message, code=error.code, details=error.details)
    return error
