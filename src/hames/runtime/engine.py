"""The one object behind every front door: a project's store, models, tools and worker, and starting runs on them."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from random import Random
from typing import Any, Self

from hames.clock import Clock
from hames.definitions.agents import AgentSpec
from hames.definitions.params import check_params
from hames.definitions.registry import label_of
from hames.definitions.schemas import explain
from hames.definitions.settings import Settings, load_settings
from hames.dispatch.control import Control, require_label
from hames.dispatch.fleet import make_worker
from hames.dispatch.programs import Caller, NewRun, Program
from hames.dispatch.worker import WorkerSettings
from hames.errors import Forbidden, NotFound, ToolError, UsageError
from hames.evals.rollouts import Rollouts, assignment
from hames.evals.understudies import cast_understudy
from hames.journal.blobs import Blob, to_json_with_files
from hames.journal.secrets import MARKER, Secrets
from hames.journal.values import BadValue, Json, JsonObject, require_shallow
from hames.kernel.host import Host
from hames.kernel.run import ActiveRun, Finish, HandOver
from hames.kernel.scope import Scope
from hames.models.layer import ModelLayer
from hames.permissions import EVERYTHING, allows
from hames.runtime.catalog import PLAN, Catalog, Runnable, from_tool
from hames.runtime.catalogs import Catalogs
from hames.runtime.following import settle
from hames.store.records import RunRecord
from hames.store.store import IN_MEMORY, open_store
from hames.telemetry.logs import current_run
from hames.telemetry.observer import Telemetry
from hames.tools.hub import ToolHub

ADMIN = "admin"
SHUTDOWN_GRACE_S = 25.0
LOCAL = Caller()


class Engine:
    """With no folder it reads no file, and its store is in memory."""

    def __init__(
        self,
        folder: Path | str | None,
        *,
        settings: Settings | None = None,
        store: str | None = None,
        clock: Clock | None = None,
        models: Mapping[str, Any] | None = None,
        objects: Iterable[object] = (),
        worker_settings: WorkerSettings | None = None,
        random: Random | None = None,
    ) -> None:
        self.folder = Path(folder or ".").resolve()
        if not self.folder.is_dir():
            raise UsageError(f"there is no project folder {self.folder}")
        self.settings = settings or (Settings() if folder is None else load_settings(self.folder))
        self.store_url = store or (IN_MEMORY if folder is None else self.settings.store)
        self.given: dict[str, Runnable] = {}  # programs that only this process has; they go before the project's
        self.shutdown_grace_s = SHUTDOWN_GRACE_S
        self._has_project = folder is not None
        self._clock = clock or Clock()
        self._random = random or Random()
        self._given_models = dict(models or {})
        self._given_objects = objects
        self._worker_settings = worker_settings

    async def __aenter__(self) -> Self:
        settings, folder = self.settings, self.folder
        async with contextlib.AsyncExitStack() as opened:
            archive = None if self.store_url == IN_MEMORY else settings.archive
            self.store = await open_store(self.store_url, folder, self._clock, archive)
            opened.push_async_callback(self.store.close)
            self.host = Host(self.store, self._clock, self._random)
            opened.callback(self.host.close)
            self.telemetry = Telemetry(self.host, settings, folder)
            opened.push_async_callback(self.telemetry.close)
            self.rollouts = Rollouts(self.host)
            opened.push_async_callback(self.rollouts.close)
            self.models = ModelLayer(self.host, settings.models, folder, self._given_models)
            opened.push_async_callback(self.models.close)
            self.tool_hub = ToolHub(self.host, settings, folder)
            opened.push_async_callback(self.tool_hub.close)
            project = folder if self._has_project else None
            self.catalogs = Catalogs(project, settings, self.store, self.models, self.tool_hub, self._given_objects)
            temporal = None if self.store_url == IN_MEMORY else settings.temporal
            self.worker = make_worker(self.host, self, self._worker_settings, temporal, folder)
            self.control = Control(self.host, self.worker, self)
            await self.worker.start()
            opened.push_async_callback(lambda: self.worker.stop(self.shutdown_grace_s))
            self._opened = opened.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._opened.aclose()

    async def catalog(self) -> Catalog:
        """Today's definitions, or a `DefinitionError` with all that is wrong with them."""
        return await self.catalogs.today()

    async def reload(self) -> Catalog:
        """Read the definitions and the roles again. The rest of hames.toml needs a restart."""
        roles = load_settings(self.folder).roles
        self.settings = self.settings.model_copy(update={"roles": roles})
        return await self.catalogs.reload()

    def caller(self, user: str | None = None, roles: Sequence[str] | None = None, tenant: str | None = None) -> Caller:
        """Someone at this machine. With `roles` left out they may do everything, and with an empty list nothing."""
        if isinstance(roles, str):
            raise UsageError(f"roles must be a list, such as [{roles!r}]")
        known = [ADMIN, *self.settings.roles]
        if strange := [role for role in roles or () if role not in known]:
            raise UsageError(f"unknown role {strange[0]!r}; hames.toml has: {', '.join(known)}")
        permissions = LOCAL.permissions if roles is None else self.permissions_of(roles)
        return Caller(user or LOCAL.user, tenant or LOCAL.tenant, tuple(roles or ()), permissions)

    def permissions_of(self, roles: Iterable[str]) -> tuple[str, ...]:
        """A role that no longer exists grants nothing."""
        defined = self.settings.roles
        granted = [
            [EVERYTHING] if role == ADMIN else defined[role].permissions for role in roles if role in (ADMIN, *defined)
        ]
        return tuple(dict.fromkeys(permission for permissions in granted for permission in permissions))

    async def start(
        self,
        target: str | Runnable,
        params: Mapping[str, Any] | None = None,
        *,
        message: str | None = None,
        id: str | None = None,
        thread: str | None = None,
        caller: Caller = LOCAL,
        here: bool = True,
        previous: JsonObject | None = None,
        context: JsonObject | None = None,
    ) -> RunRecord:
        """Check a request and store its run. Params may hold `File`s. `context` is recorded with the start."""
        name = target if isinstance(target, str) else target.name
        require_may_run(caller, name.partition("@")[0])
        thread_owner = None if thread is None else await self._thread_owner(caller, thread)
        catalog = await self.catalog()
        context = await self._versions(catalog, name, caller, thread, id) | (context or {})
        runnable = (
            target if isinstance(target, Runnable) else self.given.get(name) or catalog.for_run(context).find(name)
        )
        if message is not None and not isinstance(runnable.spec, AgentSpec):
            raise UsageError(f"{runnable.name} is a workflow, which takes params and no message")
        values, files = _with_files({} if params is None else params)
        request: JsonObject = {"params": check_params(runnable.params, values)}
        request |= {} if message is None else {"message": message}
        if previous and previous["output"] is not None:
            request["previous"] = previous["output"]
            context |= {MARKER: previous[MARKER]} if MARKER in previous else {}
        new = NewRun(runnable.name, runnable.kind, await self.catalogs.store_snapshot(catalog), request, caller, id)
        new.thread, new.version, new.tasks = thread, runnable.version, runnable.tasks
        new.context, new.files, new.thread_owner = context, files, thread_owner
        if isinstance(target, Runnable):
            # Its kind is `python` even for an agent, so that only a process that has such an object claims it.
            new.kind, new.bound = "python", target
            new.is_private = target.source not in (
                catalog.objects.workflows.get(name),
                catalog.objects.agents.get(name),
            )
            new.context |= {"agent": True} if target.kind == "agent" else {}
        return await self.control.start(new, here=here)

    async def start_tool(
        self,
        name: str,
        args: Mapping[str, Any],
        *,
        id: str | None = None,
        caller: Caller = LOCAL,
        here: bool = True,
        context: JsonObject | None = None,
    ) -> RunRecord:
        """One call through the gate, as a run. Bad arguments are refused before there is one."""
        catalog = await self.catalog()
        context = await self._versions(catalog, name, caller, None, id) | (context or {})
        gate = catalog.for_run(context).services.tools
        try:
            tool = gate.describe(name)
        except ToolError as error:
            raise NotFound(error.message, code=error.code) from None
        values, files = _with_files(args)
        if found := gate.check_args(name, values):
            details = {"violations": [violation._asdict() for violation in found]}
            raise UsageError(f"bad arguments for {name}: {explain(found)}", code="bad_arguments", details=details)
        new = NewRun(tool.name, "tool", await self.catalogs.store_snapshot(catalog), {"params": values}, caller, id)
        new.version, new.context, new.files = tool.version, context, files
        return await self.control.start(new, here=here)

    async def start_plan(
        self,
        goal: str,
        *,
        tools: Sequence[str] = ("*",),
        model: str | None = None,
        review: bool = True,
        id: str | None = None,
        caller: Caller = LOCAL,
    ) -> RunRecord:
        """A run in which a model writes a workflow for the goal, which then runs."""
        require_may_run(caller, PLAN.name)
        catalog = await self.catalog()
        snapshot = await self.catalogs.store_snapshot(catalog)
        params = {"goal": goal, "tools": list(tools), "model": model, "review": review}
        new = NewRun(PLAN.name, PLAN.kind, snapshot, {"params": params}, caller, id)
        new.context = await self._versions(catalog, PLAN.name, caller, None, id)
        return await self.control.start(new)

    async def settle(self, run: RunRecord) -> RunRecord:
        """Follow a run, taking it over if need be, until it ends, needs someone or needs code that is not here."""
        return await settle(self.control, self.host, run)

    # What the dispatcher asks

    def python_names(self) -> list[str]:
        return [*self.given, *self.catalogs.names_for_python_runs()]

    async def load(self, run: RunRecord) -> Program:
        catalog = await self.catalogs.of_snapshot(run.snapshot)
        if not await self.worker.has_code(run):
            return Program(_hand_over, catalog.secrets)
        runnable = self._runnable_of(run, catalog)

        async def body(scope: Scope) -> Finish:
            current_run.set(scope.run)
            await self._narrow_grants(scope.run)
            await cast_understudy(scope.run)
            return await runnable.run(catalog.for_run(scope.run.state.started.data).services, scope, scope.run.request)

        return Program(body, catalog.secrets)

    async def secrets_of(self, run: RunRecord) -> Secrets:
        try:
            return (await self.catalogs.of_snapshot(run.snapshot)).secrets
        except UsageError:
            return Secrets()

    async def output_schema(self, run: RunRecord, tool: str) -> JsonObject | None:
        try:
            return (await self.catalogs.of_snapshot(run.snapshot)).services.tools.find(tool).output_schema
        except (UsageError, ToolError):
            return None

    async def _thread_owner(self, caller: Caller, thread: str) -> str | None:
        """Whose a thread must be for the caller's turn. A new one becomes theirs only with its first run."""
        require_label(thread, "a thread's name")
        acts_for_others = caller.via is None
        if acts_for_others and allows(caller.permissions, "runs:manage"):
            return None
        owner = await self.store.owners.of_thread(caller.tenant, thread)
        if owner not in (None, caller.user) and acts_for_others and allows(caller.permissions, "runs:read"):
            raise Forbidden("steering another user's work needs the permission runs:manage")
        return caller.user

    async def _versions(
        self, catalog: Catalog, ref: str, caller: Caller, thread: str | None, id: str | None
    ) -> JsonObject:
        """What the rollouts give a new run. One that names a version of its own takes no part in that rollout."""
        chosen = []
        for rollout in await self.rollouts.current():
            version = rollout.version_for(caller.tenant, caller.user, thread, id or self.host.token())
            if version in catalog.versions(rollout.name, tool=rollout.kind == "tool") and not ref.startswith(
                f"{rollout.name}@"
            ):
                chosen.append((rollout, version))
        return assignment(chosen)

    def _runnable_of(self, run: RunRecord, catalog: Catalog) -> Runnable:
        if run.kind == "tool":
            return from_tool(run.name, run.version)
        if run.kind == PLAN.kind:
            return PLAN
        if run.kind == "python":  # Python code is always today's, whatever version the run started on
            bound = self.worker.bindings.get(run.uid)
            return bound if isinstance(bound, Runnable) else self.given.get(run.name) or catalog.find(run.name)
        in_python = run.name in catalog.objects.agents
        return catalog.find_to_resume(run.name if in_python else label_of(run.name, run.version))

    async def _narrow_grants(self, run: ActiveRun) -> None:
        """A run acts with the permissions that its starter had then and still has."""
        started = run.state.started.data
        if started["roles"]:
            run.grants.append(_Live(lambda: self.permissions_of(started["roles"])))
        if "key" in started and (roles := await self.store.keys.roles_of_holder(started["key"])) is not None:
            run.grants.append(self.permissions_of(roles))


class _Live:
    """Permissions that are looked up at each check, so that a reload reaches the runs in flight."""

    def __init__(self, look_up: Callable[[], Iterable[str]]) -> None:
        self._look_up = look_up

    def __iter__(self) -> Iterator[str]:
        return iter(self._look_up())


async def _hand_over(scope: Scope) -> None:
    """The program of a run whose code is not here. Its mail has been read, and another worker must do the rest."""
    scope.run.abort(HandOver())


def require_may_run(caller: Caller, name: str) -> None:
    if not allows(caller.permissions, f"run:{name}"):
        raise Forbidden(f"{caller.user} lacks the permission run:{name}")


def _with_files(params: object) -> tuple[Json, list[Blob]]:
    files: list[Blob] = []
    try:
        require_shallow(values := to_json_with_files(params, "params", files), "params")
        return values, files
    except BadValue as error:
        raise UsageError(error.message, code="bad_params") from None
