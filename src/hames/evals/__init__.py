"""Ways to test a change to a project: recordings, replay, forks, datasets, scoring and rollouts."""
