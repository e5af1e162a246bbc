"""The gate that every tool call passes, whether a workflow, an agent or a request makes it.

The steps of a call have these names, which are part of the stored format:

NAME:check      checks the permission and the schema, and runs the "before" hooks (only with an approval or a hook)
NAME:approval   waits for a person's approval
NAME:edited     checks the arguments again, if the approver changed them
NAME            the call itself, or its refusal
NAME:fallback   a cached result, or a call to another tool
NAME:after      runs the "after" hooks

`transports/mcp_questions.py` and `transports/a2a_tasks.py` name the steps that come before the call's own.
"""

import asyncio
import copy
import hashlib
import inspect
import json
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import nullcontext, suppress
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import NoReturn, Self

from hames.definitions.agents import BUILTIN_TOOLS
from hames.definitions.base import Registry, label_of
from hames.definitions.loading.project import Project
from hames.definitions.schema.checks import Violation, explain, violations
from hames.definitions.templates.render import off_loop, render, render_text
from hames.definitions.tools import PLACEHOLDER, UNDECLARED_EFFECT
from hames.definitions.wording import suggest
from hames.errors import Problem, StepError, ToolError
from hames.journal.secrets import Secrets
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step, Unfinished
from hames.tools import untrusted
from hames.tools.approvals import Consent, require_approval, require_approval_if_exposed, was_made
from hames.tools.assembly import file_tools, python_tool
from hames.tools.attachments import attachments_of, without_attachments
from hames.tools.contract import BadArguments, Tool, ToolInfo, ToolResult, Transport, describe_call, violation_details
from hames.tools.delivery import Delivery, judge_output
from hames.tools.hooks import Hook
from hames.tools.hub import ToolHub
from hames.tools.python import PythonTool
from hames.tools.transports.email import email_step
from hames.tools.transports.http import HttpRequest, header_value, parse_url

DEFAULT_RETRIES = 3
# These errors are the caller's fault, so a fallback must not hide them.
REFUSALS = ("forbidden", "unknown_tool", "bad_arguments", "template")


class Gate:
    """The tools of one snapshot of the definitions. A `ref` is `name` or `name@version`."""

    def __init__(
        self, hub: ToolHub, tools: Iterable[Tool], hooks: Iterable[Hook], absent: dict[str, str], secrets: Secrets
    ) -> None:
        self.secrets = secrets
        self.hub = hub
        self.tools = list(tools)
        self.absent = absent  # The optional MCP servers that were down, each with the reason.
        self.built_in: dict[str, Tool] = {}  # These can be called by name, but are never listed or offered.
        self.versions: dict[str, str] = {}  # The version that a bare name selects, if not the highest one.
        self.adapted_tools: list[str] = []  # Tools of other frameworks' agents, which only those agents call.
        self._registry = Registry(self.tools)
        self._hooks = list(hooks)

    @classmethod
    def of(
        cls,
        hub: ToolHub,
        project: Project,
        functions: Iterable[PythonTool],
        hooks: Iterable[Hook],
        discovered: JsonObject,
    ) -> Self:
        """`discovered` is what `hub.discover` found when the project's snapshot was made."""
        tools, absent = [], {}
        for spec in project.tools.all_versions():
            offered = discovered.get(label_of(spec.name, spec.version), {})
            if "error" in offered:
                absent[spec.name] = offered["error"]
            tools += file_tools(hub, spec, offered.get("tools", []))
        tools += [python_tool(hub, function) for function in functions]
        return cls(hub, tools, hooks, absent, Secrets(project.secrets, project.settings.public))

    def including(self, functions: Iterable[PythonTool]) -> "Gate":
        """Return this gate with more tools. An added tool replaces any tool with the same name and version."""
        known = {tool.function for tool in self.tools}
        added = {tool.label: tool for tool in (python_tool(self.hub, each) for each in functions if each not in known)}
        if not added:
            return self
        gate = copy.copy(self)
        gate.tools = [*(tool for tool in self.tools if tool.label not in added), *added.values()]
        gate._registry = Registry(gate.tools)
        return gate

    def names(self) -> list[str]:
        return [tool.name for tool in self._registry]

    def has(self, ref: str) -> bool:
        return self._registry.get(ref) is not None or ref in self.built_in

    def find(self, ref: str) -> Tool:
        held = self._registry.get(label_of(ref, self.versions[ref])) if ref in self.versions else None
        if tool := held or self._registry.get(ref) or self.built_in.get(ref):
            return tool
        if reason := self.absent.get(ref.partition(".")[0]):
            raise ToolError(f"{ref} cannot be called: {reason}", code="tool_down")
        known = [tool.label for tool in self.tools] if "@" in ref else self.names()
        raise ToolError(f"unknown tool '{ref}'{suggest(ref, known)}", code="unknown_tool")

    def describe(self, ref: str) -> ToolInfo:
        """The `state` is from the last `refresh` and can differ on resume, so record any decision based on it."""
        return self._describe(self.find(ref))

    async def refresh(self) -> None:
        """Learn which tools other processes have found degraded or down."""
        watched = [tool for tool in self.tools if tool.policy.sla or tool.policy.health_check]
        await asyncio.gather(*(self.hub.health.monitor(tool).refresh() for tool in watched))

    async def check_health(self) -> None:
        await self.hub.health.check(self.tools, self.secrets)

    async def report(self) -> list[JsonObject]:
        """Every version of every tool, with its state and the latency of its recent calls."""
        rows = []
        for tool in sorted(self.tools, key=lambda tool: tool.name):
            monitor = self.hub.health.monitor(tool)
            await monitor.refresh()
            health_fields = {"state": monitor.state(tool.policy), "reason": monitor.reason(tool.policy)}
            rows.append(vars(self._describe(tool)) | {"kind": tool.kind} | health_fields | monitor.status.figures())
        return rows + [
            {"name": name, "kind": "mcp", "state": "down", "reason": reason} for name, reason in self.absent.items()
        ]

    def warnings(self) -> list[str]:
        """Warn about Python tools that declare no effect. Tools in files are checked with their project."""
        undeclared = [tool for tool in self.tools if tool.kind == "python" and tool.policy.effect is None]
        return [f"tool {tool.name}: {UNDECLARED_EFFECT}" for tool in undeclared]

    def idle_hooks(self, agents: Collection[str]) -> list[str]:
        """Warn of each name or glob of a hook that matches nothing, since a misspelt guard would silently be off."""
        tools = [*self.names(), *self.built_in, *BUILTIN_TOOLS, *(f"transfer_to_{agent}" for agent in agents)]
        tools += self.adapted_tools
        warnings = []
        for hook in self._hooks:
            kind, known = ("agent", list(agents)) if hook.when.endswith("_model") else ("tool", tools)
            for pattern in hook.tools:
                is_unknowable = pattern == "*" or pattern.partition(".")[0] in self.absent
                if not (is_unknowable or any(fnmatchcase(name, pattern) for name in known)):
                    name = getattr(hook.function, "__name__", "a hook")
                    warnings.append(
                        f"hook {name}: no {kind} of the project matches {pattern!r}{suggest(pattern, known)}"
                    )
        return warnings

    def problems(self) -> list[Problem]:
        """Find mistakes in the options of Python tools. Tools in files are checked with their project."""
        return [
            Problem(f"tool {tool.name}", ".".join(map(str, place)), message)
            for tool in self.tools
            if tool.kind == "python"
            for place, message in tool.policy.policy_problems(self._may_exist, self.names())
        ]

    def check_args(self, ref: str, args: Json) -> list[Violation]:
        """Validate a caller's arguments. Bound arguments are ignored, because the runtime replaces them."""
        tool = self.find(ref)
        if isinstance(args, dict):
            args = {name: value for name, value in args.items() if name not in tool.policy.bind}
        return violations(_offered_schema(tool), args)

    def hooks(self, when: str, *names: str) -> list[Hook]:
        """The hooks that apply to any of these tools or agents."""
        return [hook for hook in self._hooks if any(hook.applies(when, name) for name in names)]

    async def call(
        self,
        scope: Scope,
        name: str,
        ref: str | Tool,
        args: Json,
        *,
        timeout_s: float | None = None,
        retries: int | None = None,
    ) -> ToolResult:
        """Run the steps of one call at `name`. It raises `StepError` on failure, and never `OutcomeUnknown`."""
        place = scope.within(name)
        if isinstance(ref, Tool):
            return await GatedCall(self, place, ref).make(args, timeout_s, retries)
        try:
            tool = self.find(ref)
        except ToolError as error:
            # The refusal is recorded, so that a deploy which adds the tool cannot change a branch that was taken.
            outcome = scope.run.state.outcomes.get(place.path)
            was_refused = outcome is not None and outcome.data.get("error", {}).get("code") == error.code
            if was_refused or not (place.was_reached("") or scope.has_passed()):
                request = {"tool": ref.partition("@")[0], "args": args}
                await place.step("", Step("tool", request, _raising(error), error_class=ToolError))
            raise
        return await GatedCall(self, place, tool).make(args, timeout_s, retries)

    async def http_get(
        self,
        scope: Scope,
        name: str,
        url: Json,
        *,
        headers: JsonObject | None = None,
        trusted: bool = False,
        timeout_s: float | None = None,
        retries: int | None = None,
    ) -> Json:
        """`trusted` means that the host is written in a definition. Any other host must pass the egress policy."""

        async def get(attempt: Attempt) -> object:
            sent = {key: header_value(key, value) for key, value in (headers or {}).items() if value is not None}
            return await self.hub.http.call(attempt, HttpRequest("GET", parse_url(url), sent, trusted=trusted))

        step = Step("http_get", {"url": url, "headers": headers} if headers else {"url": url}, get)
        place = scope.within(name)
        if not trusted:
            await require_approval_if_exposed(place, step.request)
        return await place.step("", self._with_limits(step, timeout_s, retries))

    async def send_email(
        self,
        scope: Scope,
        name: str,
        *,
        to: Json,
        subject: Json,
        body: Json,
        attachments: Json = None,
        timeout_s: float | None = None,
        retries: int | None = None,
    ) -> Json:
        """Returns {message_id}."""
        fields = {"to": to, "subject": subject, "body": body, "attachments": attachments}
        step = email_step(self.hub.smtp, self.hub.folder, scope.run.to_json(fields, "email"))
        place = scope.within(name)
        await require_approval_if_exposed(place, step.request)
        return await place.step("", self._with_limits(step, timeout_s, retries))

    def _may_exist(self, ref: str) -> bool:
        return self._registry.get(ref) is not None or ref.partition(".")[0] in self.absent

    def _with_limits(self, step: Step, timeout_s: float | None, retries: int | None) -> Step:
        step.timeout_s = timeout_s or self.hub.settings.timeout
        step.retries = DEFAULT_RETRIES if retries is None else retries
        step.error_class = ToolError
        return step

    def _describe(self, tool: Tool) -> ToolInfo:
        policy = tool.policy
        return ToolInfo(
            name=tool.name,
            version=tool.version,
            description=policy.description,
            input_schema=_offered_schema(tool),
            effect=tool.effect,
            group=policy.group,
            permission=policy.permission,
            polling=policy.polling,
            state=self.hub.health.monitor(tool).state(policy),
        )


def _offered_schema(tool: Tool) -> JsonObject:
    """The input schema without the bound arguments. If none is declared, it is built from the URL's placeholders."""
    schema, bound = tool.policy.schemas.input, tool.policy.bind
    if schema is None:
        placeholders = list(dict.fromkeys(PLACEHOLDER.findall(tool.url or "")))
        properties = {name: {"type": ["string", "number"]} for name in placeholders}
        schema = {"properties": properties, "required": placeholders} if placeholders else {}
        if tool.kind == "a2a":
            schema = {"properties": {"message": {"type": "string", "description": "What to ask of the agent"}}}
    offered = {"type": "object", **schema}
    if bound and "properties" in schema:
        offered["properties"] = {name: value for name, value in schema["properties"].items() if name not in bound}
    if bound and "required" in schema:
        offered["required"] = [name for name in schema["required"] if name not in bound]
    return offered


def editable_schema(tool: Tool) -> JsonObject:
    """What an approver may give. They see the bound arguments too, so those may come back, and are bound again."""
    schema, bound = _offered_schema(tool), {name: {"readOnly": True} for name in tool.policy.bind}
    return schema | {"properties": schema.get("properties", {}) | bound} if bound else schema


class GatedCall:
    """One call to one tool, from the permission check to the "after" hooks."""

    def __init__(self, gate: Gate, place: Scope, tool: Tool, fallback_for: "GatedCall | None" = None) -> None:
        self._gate = gate
        self._hub = gate.hub
        self._place = place
        self._run = place.run
        self._tool = tool
        self._policy = tool.policy
        self._original = fallback_for
        self._args: JsonObject = {}
        # A fallback inherits the idempotency key, so the effect counts as done whichever tool does it.
        self._key: str | None = fallback_for._key if fallback_for else None

    async def make(self, args: Json, timeout_s: float | None = None, retries: int | None = None) -> ToolResult:
        self._args = await self._bind_args(self._tool, self._run.to_json(args, "args"))
        consent = await self._check_and_approve()
        try:
            if self._policy.fallback:
                await self._hub.health.monitor(self._tool).refresh()
            output = await self._perform(timeout_s, retries)
            result = ToolResult(output, self._recorded_caption() or await self._caption(output))
        except StepError as error:
            if error.happened or error.code in REFUSALS or not self._policy.fallback:
                if remark := consent.remark():
                    error.details = error.details | {"approval": remark}
                raise
            result = await self._fall_back(error)
            self._place.mark("degraded")
        if self._gate.hooks("after", self._tool.name):
            result = await self._after(result)
        if attachments := attachments_of(result.output):
            result = result._replace(output=without_attachments(result.output), attachments=attachments)
        return result._replace(remark=remark) if (remark := consent.remark()) else result

    async def _perform(self, timeout_s: float | None, retries: int | None) -> Json:
        """A refusal is raised inside the step, so that it cannot undo an outcome that is already recorded."""
        try:
            self._require_allowed(self._args)
            if self._policy.key is not None:
                self._key = await self._shared_key()
        except StepError as error:
            return await self._place.step("", self._step("tool", _raising(error)))
        if self._policy.untrusted:
            untrusted.add_mark(self._place, {"tool": self._tool.name, "was_read": False})
        if self._tool.perform:
            return await self._tool.perform(self._place, self._args)
        if self._tool.converse:
            return await self._tool.converse(self._place, self._args, partial(self._call_step, timeout_s, retries))
        return await self._place.step("", self._call_step(timeout_s, retries))

    async def _check_and_approve(self) -> Consent:
        """A call that was already made keeps its recorded steps, even if a deploy has since changed the tool."""
        place, hooks, is_new = self._place, self._gate.hooks("before", self._tool.name), not was_made(self._place)
        approval = self._policy.approval if is_new else None
        if place.was_reached(":check") or (is_new and (approval or hooks or self._exposure())):
            self._args = await place.step(":check", self._step("check", self._check, hooks))
        exposed_by = self._exposure() if is_new else None
        if not (approval or exposed_by or place.was_reached(":approval")):
            return Consent()
        shown = {"tool": self._tool.name, "schema": editable_schema(self._tool)}
        if self._policy.key is not None:
            with suppress(StepError):  # The call itself reports a key that cannot be made.
                shown["key"] = await self._shared_key()
        names = self._template_names()
        consent = await require_approval(place, approval, names, self._args, exposed_by=exposed_by, **shown)
        if consent.args is None:
            return consent
        self._args = await self._bind_args(self._tool, consent.args)
        self._args = await place.step(":edited", self._step("check", self._check, hooks))
        return replace(
            consent, args={name: value for name, value in consent.args.items() if name not in self._policy.bind}
        )

    def _exposure(self) -> str | None:
        source = untrusted.exposure(self._place)
        return (
            source
            if source and isinstance(self._args, dict) and untrusted.reaches_outside(self._tool, self._args)
            else None
        )

    async def _bind_args(self, tool: Tool, args: Json) -> Json:
        bind = tool.policy.bind
        if not (bind and isinstance(args, dict)):
            return args
        given = {name: value for name, value in args.items() if name not in bind}
        return given | await off_loop(render, bind, {"args": given, "run": self._run.facts()})

    def _require_allowed(self, args: Json) -> None:
        permission = self._policy.permission
        if permission and not self._run.may(permission):
            message = f"{self._tool.name} needs the permission {permission}, which this run does not have"
            raise ToolError(message, code="forbidden", details={"permission": permission})
        _require_valid_args(self._tool, args)

    async def _check(self, attempt: Attempt) -> Json:
        args = self._args
        self._require_allowed(args)
        for hook in self._gate.hooks("before", self._tool.name):
            call = describe_call(self._run, self._tool.name, args)
            if (changed := await attempt.call(hook.function, call)) is not None:
                args = await self._bind_args(self._tool, self._run.to_json(changed, "args"))
                self._require_allowed(args)
        return args

    def _call_step(self, timeout_s: float | None, retries: int | None, send: Transport | None = None) -> Step:
        tool, policy = replace(self._tool, send=send) if send else self._tool, self._policy
        timeout_s = timeout_s or self._hub.timeout_s(tool)
        monitor, capacity = self._hub.health.monitor(tool), self._hub.capacity(tool)
        delivery = Delivery(
            self._place, tool, self._args, timeout_s, monitor, capacity, self._on_success, self._hub.http.proxy_for
        )
        step = self._step("tool", delivery.execute)
        step.effect, step.key, step.timeout_s = tool.effect, self._key, timeout_s
        step.retries = policy.retries if retries is None else retries
        step.check = delivery.check
        step.slot = lambda: delivery  # As a context manager, it holds a place among the tool's calls in flight.
        step.reconcile = self._reconcile if policy.reconcile else None
        step.needs_thread, step.output_schema = tool.needs_thread, tool.output_schema
        return step

    def _step(self, type: str, execute: Callable[[Attempt], Awaitable[object]], hooks: Iterable[Hook] = ()) -> Step:
        request = {"tool": self._tool.name, "args": self._args}
        step = Step(type, request, execute, timeout_s=self._hub.settings.timeout, error_class=ToolError)
        step.needs_thread = any(not inspect.iscoroutinefunction(hook.function) for hook in hooks)
        return step

    async def _shared_key(self) -> str:
        return self._key or f"{self._tool.name}:{await off_loop(self._render_key)}"

    def _render_key(self) -> str:
        try:
            key = render(self._policy.key, self._template_names())
        except StepError as error:
            raise BadArguments(f"the key of {self._tool.name} cannot be made from these arguments: {error}") from None
        if key is None or key == "":
            raise BadArguments(f"the key of {self._tool.name} is empty for these arguments")
        return key if isinstance(key, str) else json.dumps(key, sort_keys=True)

    async def _on_success(self, attempt: Attempt, output: Json) -> None:
        if caption := await self._caption(output):
            attempt.detail["display"] = caption
        if self._policy.fallback and (ttl_s := self._policy.fallback.cache):
            entry = self._run.secrets.mask({"output": output})
            self._hub.background.start(self._run.store.shared.put(await self._cache_key(), entry, ttl_s))

    async def _reconcile(self, attempt: Attempt) -> JsonObject:
        """Ask the reconcile tool whether the effect happened. This call needs no permission or approval."""
        finder = self._gate.find(self._policy.reconcile or "")
        if finder.policy.effect not in (None, "read"):
            raise ToolError(f"{finder.name} is not a read tool")
        args = await self._bind_args(finder, {"key": attempt.key, "args": self._args})
        _require_valid_args(finder, args)
        # With the effect's key, the target could answer from a cache or mistake this question for the effect.
        keyless = attempt.beside()
        thread = keyless.reserving_thread() if finder.needs_thread else nullcontext()
        async with thread, self._run.clock.timeout(self._hub.timeout_s(finder)):
            try:
                verdict: JsonObject = self._run.to_json(await finder.send(keyless, args), "reconcile")
            except Unfinished:
                raise ToolError(f"{finder.name} must answer at once, with no question or task") from None
        await off_loop(judge_output, self._run, finder, args, verdict)
        if not (isinstance(verdict, dict) and isinstance(verdict.get("happened"), bool)):
            raise ToolError(f"{finder.name} must return {{happened: true or false, output}}")
        return verdict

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
            names = self._template_names(error={"code": error.code, "message": error.message})
            output = await off_loop(render, fallback.value, names)
        return ToolResult(output, degraded=True)

    async def _call_backup(self, ref: str, error: StepError) -> ToolResult:
        try:
            backup = self._gate.find(ref)
            if not self._has_tried(backup):
                return await GatedCall(self._gate, self._place.within(":fallback"), backup, self).make(self._args)
        except StepError as second:
            if second.happened or second.code == "rejected":
                raise
            error.message += f"; its fallback failed too: {second.message}"
            error.args = (error.message,)
        raise error  # Raise the first failure, so that a retry of the run begins with the first tool.

    def _has_tried(self, tool: Tool) -> bool:
        return tool is self._tool or (self._original is not None and self._original._has_tried(tool))

    async def _look_in_cache(self, _: Attempt) -> Json:
        """A cached reply that cannot be restored exactly, with its secrets and files, counts as a miss."""
        entry = await self._run.store.shared.get(await self._cache_key())
        if entry is None or self._run.secrets.changed(entry, "output") or not await self._run.hold_files(entry):
            return None
        return self._run.secrets.unmask(entry)

    async def _cache_key(self) -> str:
        variant = self._tool.variant and await self._tool.variant(self._run, self._args)
        call = json.dumps([self._run.record.tenant, self._tool.label, self._args, variant], sort_keys=True)
        return f"tool:cache:{hashlib.sha256(call.encode()).hexdigest()}"

    async def _after(self, result: ToolResult) -> ToolResult:
        hooks = self._gate.hooks("after", self._tool.name)

        async def run_hooks(attempt: Attempt) -> Json:
            output = result.output
            for hook in hooks:
                call = describe_call(self._run, self._tool.name, self._args)
                if (changed := await attempt.call(hook.function, call, output)) is not None:
                    output = changed
            return output

        try:
            output = await self._place.step(":after", self._step("hook", run_hooks, hooks))
        except StepError as error:
            error.happened = self._tool.effect != "read"
            raise
        return ToolResult(output, await self._caption(output), result.degraded)

    def _recorded_caption(self) -> str | None:
        detail = self._run.state.outcomes[self._place.path].data.get("detail")
        return detail.get("display") if isinstance(detail, dict) else None

    async def _caption(self, output: Json) -> str | None:
        if self._policy.display is not None:
            with suppress(StepError):  # A broken caption must not fail a call that has already happened.
                return await off_loop(render_text, self._policy.display, self._template_names(output=output))
        return None

    def _template_names(self, **more: Json) -> JsonObject:
        return {"args": self._args, "run": self._run.facts(), **more}


def _require_valid_args(tool: Tool, args: Json) -> None:
    if not isinstance(args, dict):
        raise BadArguments(f"the arguments of {tool.name} must be an object")
    if not (schema := tool.policy.schemas.input):
        return
    if tool.policy.bind:  # Callers never give bound arguments, so the schema may leave them out.
        unmentioned = tool.policy.bind.keys() - {*schema.get("properties", ()), *schema.get("required", ())}
        args = {name: value for name, value in args.items() if name not in unmentioned}
    if found := violations(schema, args):
        raise BadArguments(f"bad arguments for {tool.name}: {explain(found)}", details=violation_details(found))


def _raising(error: StepError) -> Callable[[Attempt], Awaitable[NoReturn]]:
    async def refuse(_: Attempt) -> NoReturn:
        raise error

    return refuse
