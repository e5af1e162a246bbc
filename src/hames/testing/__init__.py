"""Helpers for testing programs that run on Hames."""

from hames.testing.clock import MovableClock
from hames.testing.model import ScriptedModel
from hames.testing.recorded import replay

__all__ = ["MovableClock", "ScriptedModel", "replay"]
