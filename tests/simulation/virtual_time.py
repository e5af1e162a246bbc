"""An event loop on which waiting takes no time."""

import asyncio
import selectors

from hames.clock import Clock

EPOCH = 1_800_000_000.0


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.elapsed_s = 0.0
        super().__init__(_JumpingSelector(self))

    def time(self):
        return self.elapsed_s


class _JumpingSelector(selectors.SelectSelector):
    def __init__(self, loop):
        super().__init__()
        self._loop = loop

    def select(self, timeout=None):
        assert timeout is not None, "nothing is left that could happen"
        # Each turn takes a moment, so that code which waits for a time to pass cannot spin on a rounding error.
        self._loop.elapsed_s += timeout + 1e-6
        return []


class VirtualClock(Clock):
    def now(self):
        return EPOCH + asyncio.get_running_loop().time()
