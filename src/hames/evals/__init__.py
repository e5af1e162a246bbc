"""Changing a project with confidence: recordings, replay, forks, datasets, scores and rollouts."""
