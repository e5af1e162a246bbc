"""One long-lived process: its engine, and what its requests and duties share."""

from dataclasses import replace

from hames.runtime.engine import Engine
from hames.server.pressure import Pressure
from hames.server.reloading import Reloader
from hames.store.probe import StoreProbe


class Node:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.pressure = Pressure(engine)
        self.reloader = Reloader(engine)
        self.store_probe = StoreProbe(engine.store)
        self.closing = False  # streams end, and requests that wait answer with what they have

    def take_all_runs(self) -> None:
        """From now on, advance whatever is due, including what dead processes left."""
        engine, worker, limits = self.engine, self.engine.worker, self.engine.settings.server
        engine.store.hints.always_watched = True
        worker.settings = replace(
            worker.settings, max_runs=limits.max_runs, max_runs_per_tenant=limits.max_runs_per_tenant
        )
        worker.takes_all = True
        worker.nudge()
