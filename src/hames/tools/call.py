"""One call through the gate. Its steps, whose names are part of the stored format:

NAME:check      permission, schema and hooks, if an approval or a hook comes before the call
NAME:approval
NAME            the call itself, or its refusal
NAME:fallback   a cached result, or the call of another tool
NAME:after      hooks
"""

import hashlib
import inspect
import json
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, NoReturn

from hames.definitions.schemas import explain, violations
from hames.definitions.templates import off_loop, render, render_text
from hames.errors import StepError, ToolError
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.tools.approvals import require_approval
from hames.tools.contract import BadArguments, Tool, ToolResult, describe_call, violation_details
from hames.tools.delivery import Delivery, judge_output
from hames.tools.hooks import Hook

if TYPE_CHECKING:
    from hames.tools.gate import Gate

# The caller is at fault, so no fallback may hide it.
REFUSALS = ("forbidden", "bad_arguments", "template")


class Call:
    def __init__(self, gate: "Gate", place: Scope, tool: Tool, standing_in_for: "Call | None" = None) -> None:
        self._gate = gate
        self._hub = gate.hub
        self._place = place
        self._run = place.run
        self._tool = tool
        self._policy = tool.policy
        self._original = standing_in_for
        self._args: JsonObject = {}
        # A fallback inherits the key: whichever tool does the effect, it is done.
        self._key: str | None = standing_in_for._key if standing_in_for else None

    async def make(self, args: Json, timeout_s: float | None = None, retries: int | None = None) -> ToolResult:
        self._args = await self._bound(self._tool, self._run.recorder.to_json(args, "args"))
        await self._check_and_approve()
        try:
            if self._policy.fallback:
                await self._hub.monitor(self._tool).refresh()
            output = await self._place.step("", await self._delivery(timeout_s, retries))
            result = ToolResult(output, self._recorded_caption() or await self._caption(output))
        except StepError as error:
            if error.happened or error.code in REFUSALS or not self._policy.fallback:
                raise
            result = await self._fall_back(error)
            self._place.mark("degraded")
        return await self._after(result) if self._gate.hooks("after", self._tool.name) else result

    # Before

    async def _check_and_approve(self) -> None:
        """A call that was made keeps the steps that it had, whatever a deploy has since added to its tool."""
        place, approval, hooks = self._place, self._policy.approval, self._gate.hooks("before", self._tool.name)
        was_made = place.was_reached("")
        if place.was_reached(":check") or (not was_made and (approval or hooks)):
            self._args = await place.step(":check", self._step("check", self._check, hooks))
        if approval and (not was_made or place.was_reached(":approval")):
            await require_approval(place, approval, self._names(), self._args, tool=self._tool.name)

    async def _bound(self, tool: Tool, args: Json) -> Json:
        bind = tool.policy.bind
        if not (bind and isinstance(args, dict)):
            return args
        given = {name: value for name, value in args.items() if name not in bind}
        return given | await off_loop(render, bind, {"args": given, "run": self._run.facts()})

    def _admit(self, args: Json) -> None:
        permission = self._policy.permission
        if permission and not self._run.may(permission):
            message = f"{self._tool.name} needs the permission {permission}, which this run does not have"
            raise ToolError(message, code="forbidden", details={"permission": permission})
        _require_valid_args(self._tool, args)

    async def _check(self, attempt: Attempt) -> Json:
        args = self._args
        self._admit(args)
        for hook in self._gate.hooks("before", self._tool.name):
            call = describe_call(self._run, self._tool.name, args)
            if (changed := await attempt.call(hook.function, call)) is not None:
                args = await self._bound(self._tool, self._run.recorder.to_json(changed, "args"))
                self._admit(args)
        return args

    # The call

    async def _delivery(self, timeout_s: float | None, retries: int | None) -> Step:
        """A refusal is recorded in the call's place. Since it rides there, a call that has finished stays so."""
        tool, policy = self._tool, self._policy
        try:
            self._admit(self._args)
            if self._key is None and policy.key is not None:
                self._key = f"{tool.name}:{await off_loop(self._render_key)}"
        except StepError as error:
            return self._step("tool", _raising(error))
        timeout_s = timeout_s or self._hub.timeout_s(tool)
        monitor, capacity = self._hub.monitor(tool), self._hub.capacity(tool)
        delivery = Delivery(self._place, tool, self._args, timeout_s, monitor, capacity, self._on_success)
        step = self._step("tool", delivery.execute)
        step.effect, step.key, step.timeout_s = tool.effect, self._key, timeout_s
        step.retries = policy.retries if retries is None else retries
        step.check, step.slot = delivery.check, lambda: delivery
        step.reconcile = self._reconcile if policy.reconcile else None
        step.needs_thread, step.output_schema = tool.needs_thread, tool.output_schema
        return step

    def _step(self, type: str, execute: Callable[[Attempt], Awaitable[object]], hooks: Iterable[Hook] = ()) -> Step:
        request = {"tool": self._tool.name, "args": self._args}
        step = Step(type, request, execute, timeout_s=self._hub.settings.timeout, error_class=ToolError)
        step.needs_thread = any(not inspect.iscoroutinefunction(hook.function) for hook in hooks)
        return step

    def _render_key(self) -> str:
        try:
            key = render(self._policy.key, self._names())
        except StepError as error:
            raise BadArguments(f"the key of {self._tool.name} cannot be made from these arguments: {error}") from None
        if key is None or key == "":
            raise BadArguments(f"the key of {self._tool.name} is empty for these arguments")
        return key if isinstance(key, str) else json.dumps(key, sort_keys=True)

    async def _on_success(self, attempt: Attempt, output: Json) -> None:
        if caption := await self._caption(output):
            attempt.detail["display"] = caption
        if self._policy.fallback and (ttl_s := self._policy.fallback.cache):
            entry = self._run.recorder.secrets.mask({"output": output})
            self._hub.chores.start(self._run.store.shared.put(await self._cache_key(), entry, ttl_s))

    async def _reconcile(self, attempt: Attempt) -> JsonObject:
        """The runtime's own question, so it needs no permission or approval."""
        finder = self._gate.find(self._policy.reconcile or "")
        if finder.policy.effect not in (None, "read"):
            raise ToolError(f"{finder.name} is not a read tool")
        args = await self._bound(finder, {"key": attempt.key, "args": self._args})
        _require_valid_args(finder, args)
        # Sent under the effect's key, the question could be answered from a cache, or be taken for the effect.
        keyless = Attempt(attempt.scope, attempt.path)
        thread = keyless.reserving_thread() if finder.needs_thread else nullcontext()
        async with thread, self._run.clock.timeout(self._hub.timeout_s(finder)):
            verdict: JsonObject = self._run.recorder.to_json(await finder.send(keyless, args), "reconcile")
        await off_loop(judge_output, self._place, finder, args, verdict)
        if not (isinstance(verdict, dict) and isinstance(verdict.get("happened"), bool)):
            raise ToolError(f"{finder.name} must return {{happened: true or false, output}}")
        return verdict

    # After

    async def _fall_back(self, error: StepError) -> ToolResult:
        fallback = self._policy.fallback
        assert fallback
        if fallback.tool:
            return (await self._call_backup(fallback.tool, error))._replace(degraded=True)
        if fallback.cache:
            cached = await self._place.step(":fallback", self._step("cache", self._look_in_cache))
            if cached is None:
                raise error
            output = cached["output"]
        else:
            names = self._names(error={"code": error.code, "message": error.message})
            output = await off_loop(render, fallback.value, names)
        return ToolResult(output, degraded=True)

    async def _call_backup(self, ref: str, error: StepError) -> ToolResult:
        try:
            backup = self._gate.find(ref)
            if not self._has_tried(backup):
                return await Call(self._gate, self._place.within(":fallback"), backup, self).make(self._args)
        except StepError as second:
            if second.happened or second.code == "rejected":
                raise
            error.message += f"; its fallback failed too: {second.message}"
            error.args = (error.message,)
        raise error  # the first failure, so that a retry of the run begins with the first tool

    def _has_tried(self, tool: Tool) -> bool:
        return tool is self._tool or (self._original is not None and self._original._has_tried(tool))

    async def _look_in_cache(self, _: Attempt) -> Json:
        """A reply that cannot be given exactly as it came is a miss."""
        recorder = self._run.recorder
        entry = await self._run.store.shared.get(await self._cache_key())
        if entry is None or recorder.secrets.changed(entry, "output") or not await recorder.hold_files(entry):
            return None
        return recorder.secrets.unmask(entry)

    async def _cache_key(self) -> str:
        variant = self._tool.variant and await self._tool.variant(self._place, self._args)
        call = json.dumps([self._run.record.tenant, self._tool.label, self._args, variant], sort_keys=True)
        return f"tool:cache:{hashlib.sha256(call.encode()).hexdigest()}"

    async def _after(self, result: ToolResult) -> ToolResult:
        async def run_hooks(attempt: Attempt) -> Json:
            output = result.output
            for hook in self._gate.hooks("after", self._tool.name):
                changed = await attempt.call(
                    hook.function, describe_call(self._run, self._tool.name, self._args), output
                )
                output = output if changed is None else changed
            return output

        try:
            output = await self._place.step(
                ":after", self._step("hook", run_hooks, self._gate.hooks("after", self._tool.name))
            )
        except StepError as error:
            error.happened = self._tool.effect != "read"
            raise
        return ToolResult(output, await self._caption(output), result.degraded)

    def _recorded_caption(self) -> str | None:
        detail = self._run.state.outcomes[self._place.path].data.get("detail")
        return detail.get("display") if isinstance(detail, dict) else None

    async def _caption(self, output: Json) -> str | None:
        if self._policy.display is not None:
            with suppress(StepError):  # a caption must not fail a call that has happened
                return await off_loop(render_text, self._policy.display, self._names(output=output))
        return None

    def _names(self, **more: Json) -> JsonObject:
        return {"args": self._args, "run": self._run.facts(), **more}


def _require_valid_args(tool: Tool, args: Json) -> None:
    if not isinstance(args, dict):
        raise BadArguments(f"the arguments of {tool.name} must be an object")
    if not (schema := tool.policy.schemas.input):
        return
    if tool.policy.bind:  # a schema need not mention what no caller gives
        unmentioned = tool.policy.bind.keys() - {*schema.get("properties", ()), *schema.get("required", ())}
        args = {name: value for name, value in args.items() if name not in unmentioned}
    if found := violations(schema, args):
        raise BadArguments(f"bad arguments for {tool.name}: {explain(found)}", details=violation_details(found))


def _raising(error: StepError) -> Callable[[Attempt], Awaitable[NoReturn]]:
    async def refuse(_: Attempt) -> NoReturn:
        raise error

    return refuse
