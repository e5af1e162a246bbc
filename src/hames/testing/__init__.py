"""Helpers for testing programs that run on Hames."""

from hames.testing.clock import MovableClock

__all__ = ["MovableClock"]
