"""Loads and caches catalogs: one of today's definitions, and one for each snapshot that a run started with."""

import asyncio
import functools
from collections.abc import Iterable
from pathlib import Path

from hames.definitions.loading.project import Project, load_project, python_files
from hames.definitions.settings import Settings
from hames.errors import DefinitionError, Problem
from hames.journal.values import JsonObject, decode
from hames.models.pipeline import ModelPipeline
from hames.retrieval.engine import Retrieval
from hames.runtime.catalog import Catalog
from hames.runtime.objects import PythonObjects, import_files
from hames.store.store import Store
from hames.store.tables.blobs import SNAPSHOT_HOLDER, SNAPSHOT_TENANT
from hames.tools.hub import ToolHub

MAX_SNAPSHOTS_IN_MEMORY = 32


class Catalogs:
    """Without a folder there is no project, and only the `given` Python objects are known."""

    def __init__(
        self,
        folder: Path | None,
        settings: Settings,
        store: Store,
        models: ModelPipeline,
        hub: ToolHub,
        given: Iterable[object],
    ) -> None:
        self._folder = folder
        self._settings = settings
        self._store = store
        self._models = models
        self._hub = hub
        self.retrieval = Retrieval(hub.host, models, settings, hub.folder)
        self._given = list(given)
        self._today: Catalog | None = None
        self._offline: Catalog | None = None
        self._snapshots: dict[str, Catalog] = {}
        self._stored: set[str] = set()
        self._loading = asyncio.Lock()

    @property
    def objects(self) -> PythonObjects:
        """The Python objects that could be imported. A broken file must not stop the runs that do not use it."""
        return self._imported[0]

    def names_for_python_runs(self) -> list[str]:
        """List the names that can replace the Python object that a run started with, once its process has ended."""
        return [*self.objects.workflows, *(self._today.services.agents if self._today else self.objects.agents)]

    async def today(self) -> Catalog:
        if self._today is None:
            async with self._loading:
                self._today = self._today or await self._load(*self._imported)
        return self._today

    async def reload(self) -> Catalog:
        """If the files are broken, this raises and the last good catalog stays."""
        async with self._loading:
            imported = self._import()
            self._today = await self._load(*imported)
            self._imported, self._offline = imported, None
            self._snapshots.clear()
        return self._today

    async def offline(self, discovered: JsonObject) -> Catalog:
        """Load today's files with MCP tools that were `discovered` earlier, without contacting the MCP servers."""
        if self._today and self._today.discovered == discovered:
            return self._today
        if self._offline is None or self._offline.discovered != discovered:
            self._offline = await self._load(*self._imported, discovered)
        return self._offline

    async def store_snapshot(self, catalog: Catalog) -> str:
        digest = catalog.snapshot.digest
        if digest not in self._stored:
            await self._store.blobs.put(SNAPSHOT_TENANT, SNAPSHOT_HOLDER, catalog.snapshot)
            self._stored.add(digest)
        return digest

    async def of_snapshot(self, digest: str) -> Catalog:
        if self._today and self._today.snapshot.digest == digest:
            return self._today
        if digest not in self._snapshots:
            async with self._loading:
                if digest not in self._snapshots:
                    self._cache_snapshot(digest, await self._store.blobs.get(SNAPSHOT_TENANT, digest))
        return self._snapshots[digest]

    @functools.cached_property
    def _imported(self) -> tuple[PythonObjects, list[Problem]]:
        return self._import()

    def _import(self) -> tuple[PythonObjects, list[Problem]]:
        if self._folder is None:
            return PythonObjects().including(self._given), []
        objects, problems = import_files(self._folder, python_files(self._folder))
        return objects.including(self._given), problems

    async def _load(
        self, objects: PythonObjects, import_problems: list[Problem], discovered: JsonObject | None = None
    ) -> Catalog:
        project = Project(self._folder or Path.cwd(), self._settings, None if self._folder else {})
        discovered = await self._hub.discover(project) if discovered is None else discovered
        catalog = Catalog(project, objects, discovered, self._models, self._hub, self.retrieval)
        if problems := import_problems + catalog.problems:
            raise DefinitionError(problems)
        return catalog

    def _cache_snapshot(self, digest: str, snapshot: bytes) -> None:
        stored = decode(snapshot)
        project = load_project(self._folder or Path.cwd(), self._settings, stored["sources"])
        if len(self._snapshots) >= MAX_SNAPSHOTS_IN_MEMORY:
            del self._snapshots[next(iter(self._snapshots))]
        self._snapshots[digest] = Catalog(
            project, self.objects, stored["discovered"], self._models, self._hub, self.retrieval
        )
