"""Builds the program that the kernel advances for a stored run, from the definitions that the run started with."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial

from hames.definitions.base import label_of
from hames.definitions.settings import Settings
from hames.errors import ToolError, UsageError
from hames.evals.interceptors import with_interceptor
from hames.journal.secrets import Secrets
from hames.journal.values import JsonObject
from hames.kernel.execution import Program
from hames.kernel.halts import Finish
from hames.kernel.scope import Body, Scope
from hames.runtime.catalog import PLAN, TRIAL, Catalog, Runnable, from_tool
from hames.runtime.catalogs import Catalogs
from hames.services import Services
from hames.store.records import RunRecord
from hames.store.store import Store
from hames.telemetry.logs import current_run


class ProgramLoader:
    def __init__(self, catalogs: Catalogs, store: Store, todays_settings: Callable[[], Settings]) -> None:
        self._catalogs = catalogs
        self._store = store
        self._todays_settings = todays_settings

    def has_deps(self) -> bool:
        return self._catalogs.objects.deps is not None

    def python_names(self) -> list[str]:
        return self._catalogs.names_for_python_runs()

    async def load(self, run: RunRecord, started: JsonObject, bound: object, *, has_code: bool) -> Program:
        catalog = await self._catalogs.of_snapshot(run.snapshot)
        stop_reason = stop_reason_if_cancelled(run, started)
        if not has_code:
            return Program(None, catalog.secrets, stop_reason_if_cancelled=stop_reason)
        runnable = bound if isinstance(bound, Runnable) else _runnable_of(run, catalog)
        deps = self._catalogs.objects.deps
        program = Program(
            body_of(runnable, catalog.for_run(started).services),
            catalog.secrets,
            await self._grants(started),
            stop_reason_if_cancelled=stop_reason,
            open_deps=deps.open if deps and runnable is not TRIAL else None,
        )
        return with_interceptor(program, started)

    async def secrets_of(self, run: RunRecord) -> Secrets:
        try:
            return (await self._catalogs.of_snapshot(run.snapshot)).secrets
        except UsageError:
            return Secrets()

    async def output_schema(self, run: RunRecord, tool: str) -> JsonObject | None:
        """Return the output schema of one of the run's tools, or None if the tool or its schema is missing."""
        try:
            return (await self._catalogs.of_snapshot(run.snapshot)).services.tools.find(tool).output_schema
        except (UsageError, ToolError):
            return None

    async def _grants(self, started: JsonObject) -> list[Iterable[str]]:
        """A run has only the permissions that its starter had at the start and still has now."""
        roles_now = await self._store.keys.roles_of_holder(started["key"]) if "key" in started else None
        limits = (started["roles"] or None, roles_now)
        return [_Permissions(self._todays_settings, roles) for roles in limits if roles is not None]


class _Permissions:
    """The permissions of some roles. They are looked up at each check, so reloaded roles apply to runs in flight."""

    def __init__(self, todays_settings: Callable[[], Settings], roles: Iterable[str]) -> None:
        self._todays_settings = todays_settings
        self._roles = roles

    def __iter__(self) -> Iterator[str]:
        return iter(self._todays_settings().permissions_of(self._roles))


def body_of(runnable: Runnable, services: Services) -> Body[Finish]:
    return partial(_begin, runnable, services)


def _begin(runnable: Runnable, services: Services, scope: Scope) -> Awaitable[Finish]:
    current_run.set(scope.run)
    return runnable.run(services, scope, scope.run.request)


def stop_reason_if_cancelled(run: RunRecord, started: JsonObject) -> str | None:
    """Only an agent's run has a stop reason."""
    return "user" if run.kind == "agent" or started.get("agent") else None


def _runnable_of(run: RunRecord, catalog: Catalog) -> Runnable:
    if run.kind == "tool":
        return from_tool(run.name, run.version)
    if run.kind == PLAN.kind:
        return PLAN
    if run.kind == TRIAL.kind:
        return TRIAL
    if run.kind == "python":  # Python code is always today's, whatever version the run started on.
        return catalog.find(run.name)
    return catalog.find_to_resume(run.name if run.name in catalog.objects.agents else label_of(run.name, run.version))
