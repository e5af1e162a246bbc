import pytest

from hames.integrations.turn import Turn
from simulation.visitors import simulate


def broken(seeds, folder):
    return (f"seed {seed}: {each}" for seed in seeds for each in simulate(seed, folder).promises.broken)


def test_the_promises_hold_for_an_adapted_agent(tmp_path):
    assert next(broken(range(25), tmp_path), None) is None


@pytest.mark.heavy
def test_calls_that_are_numbered_as_they_start_are_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(Turn, "_position", lambda *_: 1)
    assert "diverged" in next(broken(range(100), tmp_path))
