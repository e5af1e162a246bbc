"""The inside of a model step.

for each entry of the fallback chain
    until the output is valid, showing the model its mistakes
        until there is a reply, backing off or putting the request more plainly
            reserve the budget, wait for the rate limits, send
"""

from collections.abc import Sequence

from hames.errors import ModelError
from hames.journal.secrets import shorten
from hames.journal.usage import Usage
from hames.journal.values import JsonObject
from hames.kernel.steps import Attempt
from hames.models import spending
from hames.models.dialects import step_down
from hames.models.entry import Entry
from hames.models.exchange import Completion, Dialect, Request
from hames.models.failures import backoff_s, failure, invisible_characters, is_worth_retrying
from hames.models.fallbacks import first_answer
from hames.models.live import LiveOutput, without_thinking
from hames.models.messages import Message, assistant_message
from hames.models.outputs import CUT_OFF, Reading
from hames.models.question import Question
from hames.models.record import CallRecord
from hames.models.tokens import estimate_request
from hames.models.tool_calls import settle_calls

SURE_SHARE = 0.8  # of an estimate, which leans high; about a prompt that may just fit, the server decides


class ModelCall:
    def __init__(self, attempt: Attempt, question: Question, record: CallRecord) -> None:
        self._attempt = attempt
        self._question = question
        self._record = record
        self._run = attempt.scope.run
        self._clock = self._run.clock
        self._live = LiveOutput(attempt.emit)

    async def through(self, chain: Sequence[Entry]) -> JsonObject:
        """The step's output, from the first entry that gives one."""
        self._attempt.detail |= self._question.detail
        return await first_answer(self._attempt, chain, self._ask)

    async def _ask(self, entry: Entry, has_fallback: bool) -> JsonObject:
        question, corrections = self._question, list[Message]()
        try:
            await entry.breaker.admit(self._timeout_s(entry), has_fallback=has_fallback)
            self._require_room(entry)
        except ModelError as error:
            self._record.add_skipped(entry, error)
            raise
        for _ in range(entry.spec.output_retries + 1):
            completion, dialect = await self._get_reply(entry, corrections, has_fallback)
            reading = question.read(completion, dialect)
            if reading is None:
                return self._output(entry, completion, None)
            problems = reading.problems
            self._record.note(output_mode=dialect.output_mode, problems=problems)
            if not problems:
                self._attempt.detail["defence"] = (
                    "feedback" if corrections else "lenient" if reading.lenient else "none"
                )
                return self._output(entry, completion, reading)
            corrections = question.corrections(completion.text, problems, dialect)
        raise _unusable(problems)

    def _require_room(self, entry: Entry) -> None:
        """Some servers drop the start of a prompt that is too long, and say nothing."""
        if entry.spec.context_window or entry.spec.provider == "local":
            tokens = estimate_request(self._question.messages, self._question.tools)
            if tokens * SURE_SHARE > entry.spec.window:
                message = f"the input is about {tokens:,} tokens, and the context window is {entry.spec.window:,}"
                raise failure("context_overflow", message)

    async def _get_reply(
        self, entry: Entry, corrections: Sequence[Message], has_fallback: bool
    ) -> tuple[Completion, Dialect]:
        question, failures = self._question, 0
        dialect = entry.dialect(question.output_schema)
        retries = entry.spec.retries if question.retries is None else question.retries
        while True:
            request = self._request(entry, dialect, corrections)
            try:
                completion = await self._spend(entry, request)
            except ModelError as error:
                if plainer := step_down(request, error):
                    dialect = plainer
                    continue
                failures += 1
                await entry.pause_if_throttled(error, failures)
                if failures > retries or not is_worth_retrying(error) or (has_fallback and entry.breaker.is_open):
                    raise _explained(error, request) from None
                await self._back_off(error, failures)
            else:
                entry.remember(question.output_schema, dialect)
                return completion, dialect

    def _request(self, entry: Entry, dialect: Dialect, corrections: Sequence[Message]) -> Request:
        request = self._question.request(entry.spec, dialect, corrections)
        request.id = f"req_{self._run.host.token()}"
        request.messages = [_as_seen_by(entry, message) for message in request.messages]
        self._live.start(show_text=not self._question.is_choice(dialect))
        wanted = self._is_watched() if entry.spec.stream is None else entry.spec.stream
        request.live = self._live if wanted and dialect.streams else None
        return request

    def _timeout_s(self, entry: Entry) -> float:
        return self._question.timeout_s or entry.spec.timeout

    def _is_watched(self) -> bool:
        return self._run.store.hints.is_watched(self._run.record.uid)

    async def _spend(self, entry: Entry, request: Request) -> Completion:
        await entry.prepare()
        budget = self._attempt.scope.budget
        estimated = estimate_request(request.messages, request.tools) if budget.allowances or entry.limiter else 0
        expected = entry.expected_input(estimated) + entry.expected_output(request.max_tokens)
        if not budget.allowances:
            return await self._pace(entry, request, estimated, expected)
        async with spending.reserved(budget, entry, request, estimated) as cut_off:
            completion = await self._pace(entry, request, estimated, expected)
        if cut_off and completion.stop_reason == "length":
            raise cut_off
        return completion

    async def _pace(self, entry: Entry, request: Request, estimated: int, expected: int) -> Completion:
        queued_at = self._clock.now()
        async with entry.slot_for(self._run.record.tenant):
            if entry.limiter:
                await entry.limiter.admit(expected)
            try:
                completion, usage = await self._send(entry, request, queued_at)
            except ModelError as error:
                await entry.breaker.note_failure(error, self._timeout_s(entry))
                raise
        await entry.breaker.note_answer()
        if estimated:
            entry.learn(estimated, usage)
        if entry.limiter:
            await entry.limiter.settle(expected, usage.tokens)
        if completion.stop_reason == "content_filter":
            raise failure("content_filter", f"the provider withheld its reply. {shorten(completion.text, 300)}".strip())
        return completion

    async def _send(self, entry: Entry, request: Request, queued_at: float) -> tuple[Completion, Usage]:
        timeout_s = self._timeout_s(entry)
        started_at = self._clock.now()
        try:
            try:
                async with self._clock.timeout(timeout_s):
                    completion = await entry.provider.complete(request)
            except TimeoutError:
                raise failure("timeout", f"no reply within {timeout_s:g} s") from None
            finally:
                self._record.add(entry, request, self._clock.now() - started_at, started_at - queued_at)
        except ModelError as error:
            self._record.note_error(entry.masked(error))
            raise
        usage = entry.usage_of(request, completion)
        self._attempt.charge(usage)
        self._record.note_reply(completion, usage)
        completion.text = without_thinking(completion.text)
        return completion, usage

    async def _back_off(self, error: ModelError, failures: int) -> None:
        pause_s = backoff_s(error, failures)
        await self._clock.sleep((error.retry_after_s or 0) + pause_s * self._run.host.random.uniform(0.5, 1))

    def _output(self, entry: Entry, completion: Completion, reading: Reading | None) -> JsonObject:
        question, message = self._question, assistant_message(completion.text)
        if completion.stop_reason == "length" and not (completion.text or completion.calls):
            raise failure("cut_off", "it reached the length limit before it began to answer; raise max_tokens")
        if completion.calls:
            message["tool_calls"] = settle_calls(completion, question.tools, question.messages, self._run.host.token)
        if completion.private:
            message["private"] = completion.private | {"origin": entry.origin}
        if self._is_watched():
            self._live.finish(completion.text)
        output = {
            "message": message,
            "stop_reason": "tool_calls" if completion.calls else completion.stop_reason,
            "usage": self._attempt.usage.to_json(),
            "model": entry.name,
        }
        return output | {"output": reading.value} if reading and not completion.calls else output


def _as_seen_by(entry: Entry, message: Message) -> Message:
    if "private" in message and message["private"]["origin"] != entry.origin:
        return {name: value for name, value in message.items() if name != "private"}
    return message


def _unusable(problems: list[str]) -> ModelError:
    if problems == [CUT_OFF]:
        return failure("cut_off", "its output was cut off by the length limit; raise max_tokens")
    message = f"its output is not valid: {'; '.join(problems)}"
    return ModelError(message, code="invalid_output", details={"problems": problems})


def _explained(error: ModelError, request: Request) -> ModelError:
    if error.code == "bad_request" and (found := invisible_characters(each["content"] for each in request.messages)):
        message = f"{error.message} (the prompt holds invisible characters: {', '.join(found)})"
        return ModelError(message, code=error.code, details=error.details)
    return error
