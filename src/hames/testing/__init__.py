"""Helpers for testing programs that run on Hames."""

from hames.testing.clock import MovableClock
from hames.testing.model import ScriptedModel

__all__ = ["MovableClock", "ScriptedModel"]
