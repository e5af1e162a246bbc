"""`Engine` opens and connects a project's store, models, tools and worker. `RunService` acts on runs through it."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from random import Random
from typing import Self

from hames.clock import Clock
from hames.definitions.settings import Settings, load_settings
from hames.dispatch.fleet import make_worker
from hames.dispatch.worker import WorkerSettings
from hames.errors import UsageError
from hames.evals.rollouts import Rollouts
from hames.kernel.host import Host
from hames.models.pipeline import ModelPipeline
from hames.models.router import GivenModel, ModelRouter
from hames.runtime.catalog import Catalog
from hames.runtime.catalogs import Catalogs
from hames.runtime.notifier import Notifier
from hames.runtime.programs import ProgramLoader
from hames.store.store import IN_MEMORY, open_store
from hames.telemetry.observer import Telemetry
from hames.tools.hub import ToolHub


class Engine:
    """Without a folder, the engine reads no project files and its store is in memory by default."""

    def __init__(
        self,
        folder: Path | str | None,
        *,
        settings: Settings | None = None,
        store: str | None = None,
        clock: Clock | None = None,
        models: Mapping[str, GivenModel] | None = None,
        objects: Iterable[object] = (),
        worker_settings: WorkerSettings | None = None,
        random: Random | None = None,
        streams: bool = False,
    ) -> None:
        """With `streams`, every model reply is streamed, since a follower may join in the middle of a reply."""
        self.folder = Path(folder or ".").resolve()
        if not self.folder.is_dir():
            raise UsageError(f"there is no project folder {self.folder}")
        self.settings = settings or (Settings() if folder is None else load_settings(self.folder))
        self.store_url = store or (IN_MEMORY if folder is None else self.settings.store)
        self._streams = streams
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
            self.store.notifications.always_watched = self._streams
            self.host = Host(self.store, self._clock, self._random)
            opened.callback(self.host.close)
            self.telemetry = Telemetry(self.host, settings, folder)
            opened.push_async_callback(self.telemetry.close)
            self.rollouts = Rollouts(self.host)
            opened.push_async_callback(self.rollouts.close)
            self.models = ModelPipeline(ModelRouter(self.host, settings.models, folder, self._given_models))
            opened.push_async_callback(self.models.router.close)
            self.tool_hub = ToolHub(self.host, settings, folder)
            opened.push_async_callback(self.tool_hub.close)
            project = folder if self._has_project else None
            self.catalogs = Catalogs(project, settings, self.store, self.models, self.tool_hub, self._given_objects)
            self.retrieval = self.catalogs.retrieval
            opened.push_async_callback(self.retrieval.close)
            temporal = None if self.store_url == IN_MEMORY else settings.temporal
            self.programs = ProgramLoader(self.catalogs, self.store, lambda: self.settings)
            self.worker = make_worker(self.host, self.programs, self._worker_settings, temporal, folder)
            self.notifier = Notifier(self.host, settings, lambda: self.worker.takes_all)
            opened.push_async_callback(self.notifier.close)
            await self.worker.start()
            opened.push_async_callback(self.worker.stop)
            self._opened = opened.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._opened.aclose()

    async def catalog(self) -> Catalog:
        """Return today's definitions, or raise a `DefinitionError` that lists all their problems."""
        return await self.catalogs.today()

    async def reload(self) -> Catalog:
        """Read the definitions, the roles and the knowledge bases again. The rest of hames.toml needs a restart."""
        read = load_settings(self.folder)
        self.settings = self.settings.model_copy(update={"roles": read.roles})
        # Every catalog shares this table, so a new permission also holds for the runs that are under way.
        self.retrieval.settings.knowledge.clear()
        self.retrieval.settings.knowledge.update(read.knowledge)
        return await self.catalogs.reload()
