"""What the requests and the background tasks of one `serve` or `worker` process share."""

from hames.runtime.engine import Engine
from hames.runtime.reloading import Reloader
from hames.server.pressure import BackPressure


class ServerState:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.pressure = BackPressure(engine)
        self.reloader = Reloader(engine)
        self.closing = False  # Once it is set, streams end, and requests that wait answer with what they have.
