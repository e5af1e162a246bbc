"""`run_code`: the model writes one Python script that calls many tools, and pydantic-monty runs it.

- The script is a scope, and its calls are the steps `tool#1`, `tool#2` and so on inside it, in the order it makes them.
- No state of the interpreter is stored. A resumed script runs again from its start, and gets the recorded results.
  So its clock and its random seed are recorded too.
- Whenever the script can go no further, all the calls that it has made run together, and it gets all their results.
  So the order in which they end cannot change what it does.
- A call that waits for an approval, or is in doubt, does not return. The script has nothing to catch.
"""

import builtins
import keyword
import re
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

from hames.agents.builtins.contract import TEXT, builtin_tool
from hames.definitions.agents import CodeSpec
from hames.definitions.base import Effect
from hames.definitions.templates.engine import as_text
from hames.definitions.wording import suggest
from hames.errors import StepError, ToolError
from hames.extras import needs_extra
from hames.journal.secrets import shorten
from hames.journal.values import BadValue, Json, JsonObject, require_shallow, to_json
from hames.kernel.scope import Scope
from hames.tools import untrusted
from hames.tools.approvals import was_made
from hames.tools.contract import Tool, ToolResult

if TYPE_CHECKING:
    import pydantic_monty as monty

# It takes a scope, the step's name, the tool's name and the arguments.
CallTool: TypeAlias = Callable[[Scope, str, str, JsonObject], Awaitable[ToolResult]]

DESCRIPTION = (
    "Run a Python script. Use it for many tool calls, or to compute on their results, which then stay out of this "
    "conversation. {functions} Each takes keyword arguments, returns the tool's output as Python values, and raises "
    "RuntimeError if it fails. Use `await` at the top level, and `asyncio.gather` for calls in parallel. You get the "
    "value of the last expression, and what was printed. It has only basic modules, such as json, re and math, "
    "and no files or network of its own. Nothing lasts from one script to the next."
)
MAX_PARALLEL = 32
MAX_PRINTED_CHARS = 100_000
MAX_ERROR_CHARS = 3000
EFFECT_CHARS = 200
MAX_NAMED = 30  # With more tools than this, the description does not list them.


class _Stopped(Exception):
    """The script is over, and cannot catch this. The message is for the model."""


def code_tool(
    limits: CodeSpec, tools: Mapping[str, Effect], call: CallTool, keep: Callable[[JsonObject], None]
) -> Tool:
    """`keep` is given the latest output of each tool that a script called."""
    with needs_extra("code", "An agent's `code`"):
        import pydantic_monty  # noqa: F401

    # A tool whose name needs no change comes last, so it keeps that name.
    functions = {_function_name(tool): tool for tool in sorted(tools, key=str.isidentifier)}

    async def perform(scope: Scope, args: JsonObject) -> Json:
        script = _Script(args["code"], limits, functions, tools, call)
        ending: JsonObject = (await scope.child("", script.run, type="code")).value
        keep(ending["outputs"])
        if "error" in ending:
            raise ToolError(ending["error"], code="script_failed", details=ending["report"])
        return ending["report"]

    if len(functions) > MAX_NAMED:
        named = "Your tools are async functions in it, with _ for any dot or hyphen in their names."
    else:
        named = f"These tools are async functions in it: {', '.join(functions) or 'none'}."
    return builtin_tool("run_code", DESCRIPTION.format(functions=named), {"code": TEXT}, perform=perform)


@dataclass(slots=True)
class _Script:
    code: str
    limits: CodeSpec
    functions: Mapping[str, str]  # The tool behind each function.
    effects: Mapping[str, Effect]
    call: CallTool
    _printed: list[str] = field(default_factory=list)
    _printed_chars: int = 0
    _calls: int = 0
    _pending: dict[int, tuple[str, str, JsonObject]] = field(default_factory=dict)  # The step, tool and arguments.
    _outputs: JsonObject = field(default_factory=dict)
    _remarks: list[str] = field(default_factory=list)
    _done: list[str] = field(default_factory=list)  # The effects that have happened, in words.

    async def run(self, scope: Scope) -> JsonObject:
        """Returns {report, outputs}, and an `error` if the script failed. The calls that it made count either way."""
        import pydantic_monty as monty

        report: JsonObject = {}
        ending: JsonObject = {"report": report, "outputs": self._outputs}
        try:
            report["value"] = _as_json(await self._interpret(scope))
        except (_Stopped, monty.MontyError) as error:
            ending["error"] = self._explain(error)
        made = self._calls - len(self._pending)
        following = scope.within(f"tool#{made + 1}")
        if was_made(following) or following.has_history():
            scope.diverge(
                f"the script made more calls before, and now ends after {made}: {ending.get('error', 'done')}"
            )
        report["printed"] = shorten("".join(self._printed), MAX_PRINTED_CHARS)
        report |= {"approvals": self._remarks} if self._remarks else {}
        if "error" in ending:
            report["calls_made"] = made
            report |= {"effects_done": self._done} if self._done else {}  # Unless told, the model would repeat them.
        elif self._pending:
            report["warning"] = f"{len(self._pending)} calls were not made, because the script did not await them"
        return ending

    async def _interpret(self, scope: Scope) -> object:
        import pydantic_monty as monty

        host, tenant, timeout_s = scope.run.host, scope.run.record.tenant, self.limits.timeout
        start = scope.decide(":start", lambda: {"now": host.clock.now(), "seed": host.token()})
        limits: monty.ResourceLimits = {
            "max_feed_duration_secs": timeout_s,
            "max_memory": self.limits.memory_mb * 2**20,
            "max_suspensions": 2 * self.limits.max_calls + 1000,
        }
        now = datetime.fromtimestamp(start["now"], UTC)
        policy: monty.OSPolicy = {"datetime": now, "sleep": "zero", "random_start": {"seed": start["seed"]}}
        # Processor time does not depend on the machine's load, so a script that fitted its limit once fits it again.
        pool = monty.AsyncMonty(
            max_processes=1,
            execution_clock="cpu" if sys.platform == "linux" else "wall",
            request_timeout=10 * timeout_s + 30,
        )
        async with pool, pool.checkout(script_name="script.py", limits=limits, os_policy=policy) as session:
            await session.feed_run(_prelude(self.code))
            inputs = {name: _placeholder(name) for name in self.functions}
            advance: Callable[[], Awaitable[monty.AsyncSnapshot]]
            advance = partial(
                session.feed_start,
                self.code.encode(errors="replace").decode(),
                inputs=inputs,
                print_callback=self._print,
            )
            while True:
                async with host.cpu_slots.held_by(tenant):
                    paused = await advance()
                if isinstance(paused, monty.MontyComplete):
                    return paused.output
                if isinstance(paused, monty.AsyncFutureSnapshot):
                    advance = partial(paused.resume, await self._make_calls(scope))
                elif isinstance(paused, monty.AsyncNameLookupSnapshot):
                    advance = paused.resume
                elif paused.is_os_function:
                    advance = paused.resume_not_handled
                else:
                    advance = partial(paused.resume, self._accept(scope, paused))

    def _accept(self, scope: Scope, called: "monty.AsyncFunctionSnapshot") -> "monty.ExternalResult":
        name = str(called.function_name)
        if name not in self.functions:
            return {"exc_type": "NameError", "message": f"name {name!r} is not defined{suggest(name, self.functions)}"}
        if called.args:
            return {"exc_type": "TypeError", "message": f"{name}() takes only keyword arguments"}
        try:
            require_shallow(args := scope.run.to_json(called.kwargs, "args"), "args")
        except BadValue as error:
            return {"exc_type": "TypeError", "message": f"{name}(): {error.message}"}
        if self._calls == self.limits.max_calls:
            raise _Stopped(f"a script may make {self._calls:,} tool calls (code.max_calls)")
        self._calls += 1
        self._pending[called.call_id] = f"tool#{self._calls}", self.functions[name], args
        return {"future": ...}

    async def _make_calls(self, scope: Scope) -> dict[int, "monty.ExternalSettledResult"]:
        async def make(step: str, tool: str, args: JsonObject, scope: Scope) -> ToolResult | StepError:
            try:
                return await self.call(scope, step, tool, args)
            except StepError as error:
                return error

        calls, self._pending = self._pending, {}
        if not calls:
            raise _Stopped("the script waits for something that will never happen")
        ended = await scope.gather([partial(make, *call) for call in calls.values()], concurrency=MAX_PARALLEL)
        untrusted.add_mark(scope, untrusted.as_read(untrusted.mark_of(scope.run.state)))
        results: dict[int, monty.ExternalSettledResult] = {}
        for (id, (_, tool, args)), result in zip(calls.items(), ended, strict=True):
            if self.effects[tool] != "read" and (not isinstance(result, StepError) or result.happened):
                gave = "no usable result" if isinstance(result, StepError) else as_text(result.output)
                self._done.append(f"{tool} {shorten(as_text(args), EFFECT_CHARS)} gave {shorten(gave, EFFECT_CHARS)}")
            if isinstance(result, StepError):
                effect = " It may have taken effect." if result.happened else ""
                results[id] = {
                    "exc_type": "RuntimeError",
                    "message": f"{tool} failed ({result.code}): {result.message}{effect}",
                }
            else:
                results[id], self._outputs[tool] = {"return_value": result.output}, result.output
                self._remarks += [f"{tool}: {result.remark}"] if result.remark else []
        return results

    def _print(self, _stream: str, text: str) -> None:
        if self._printed_chars <= MAX_PRINTED_CHARS:
            self._printed.append(text)
            self._printed_chars += len(text)

    def _explain(self, error: Exception) -> str:
        """A limit's own message has measurements in it, which would differ in a replay."""
        import pydantic_monty as monty

        text = error.display() if isinstance(error, monty.MontyRuntimeError | monty.MontySyntaxError) else str(error)
        last_line = text.rpartition("\n")[2]
        if last_line.startswith("TimeoutError: feed time limit") or getattr(error, "timed_out", False):
            return f"the script ran for longer than its time limit of {self.limits.timeout:g} s (code.timeout)"
        if last_line.startswith("MemoryError: memory limit"):
            return f"the script needed more than its memory limit of {self.limits.memory_mb:,} MB (code.memory_mb)"
        return (
            text
            if len(text) <= MAX_ERROR_CHARS
            else f"{text[: MAX_ERROR_CHARS // 2]}\n[...]\n{text[-MAX_ERROR_CHARS // 2 :]}"
        )


def _prelude(code: str) -> str:
    """Models often forget these imports.

    In a top-level comprehension, pydantic-monty 1.7 reads a loop variable such as `id` as the builtin of that name,
    unless a global has the name too. So each such builtin is first bound as a global.
    """
    targets = {
        name for names in re.findall(r"\bfor\b([\w\s,()]{1,200}?)\bin\b", code) for name in re.findall(r"\w+", names)
    }
    shadowed = sorted(name for name in targets if name.islower() and hasattr(builtins, name))
    return "\n".join(["import asyncio, json", *(f"try: {name} = {name}\nexcept NameError: pass" for name in shadowed)])


def _function_name(tool: str) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", tool)
    return f"{name}_" if keyword.iskeyword(name) else name


def _placeholder(name: str) -> Callable[[], None]:
    """The interpreter pauses at a call of a host function and reports its name, so the function itself never runs."""

    def function() -> None:
        raise AssertionError(name)

    function.__name__ = name
    return function


def _as_json(value: object) -> Json:
    """What JSON cannot hold is shown as Python would print it."""
    try:
        require_shallow(plain := to_json(value, "the script's value", lambda part, _: repr(part)), "the script's value")
    except BadValue as error:
        try:
            return shorten(repr(value), MAX_PRINTED_CHARS)
        except (ValueError, RecursionError):
            raise _Stopped(error.message) from None
    return plain
