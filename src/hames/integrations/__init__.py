"""Runs the agents of other frameworks on Hames. `hames.adapt` is the way in."""

from hames.integrations.turn import step

__all__ = ["step"]
