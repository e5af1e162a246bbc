import inspect
import textwrap

import pytest

from hames.kernel.effects import EffectInProgress
from hames.kernel.run import ActiveRun
from hames.runtime.catalogs import Catalogs
from hames.store import journals
from simulation.world import simulate

SEEDS_TO_FIND_A_BUG = 300

# For each: the function, a piece of its source, what replaces it, and the promise that then breaks.
PLANTED_BUGS = {
    "no epoch check": (journals._append_all, "epoch != append.run.epoch or ", "", 4),
    "an effect starts before its intent is on disk": (
        EffectInProgress._record_intent,
        "await self._recorder.commit()",
        "pass",
        3,
    ),
    "a once effect in doubt is sent again": (
        EffectInProgress._may_send_again,
        'self._step.effect == "idempotent" and ',
        "",
        3,
    ),
    "parking ignores the inbox": (journals._placement, "result is Appended.MAIL", "False", 5),
    "a run resumes on today's files": (Catalogs.of_snapshot, " and self._today.snapshot.digest == digest", "", 6),
    "permissions are not checked": (ActiveRun.may, "return all(", "return True or all(", 7),
}


def first_failure(seeds, folder):
    for seed in seeds:
        if broken := simulate(seed, folder).promises.broken:
            return f"{broken[0]}. Repeat it in the tests folder with: python -m simulation {seed}"
    return None


def test_the_promises_hold_for_a_few_seeds(tmp_path):
    assert first_failure(range(50), tmp_path) is None


@pytest.mark.heavy
@pytest.mark.parametrize("first", range(0, 1000, 250))
def test_the_promises_hold_for_a_thousand_seeds(tmp_path, first):
    assert first_failure(range(first, first + 250), tmp_path) is None


def test_a_seed_repeats_exactly(tmp_path):
    once, again = ([simulate(seed, tmp_path).fingerprint() for seed in range(8)] for _ in range(2))
    assert once == again
    assert len(set(once)) == 8


@pytest.mark.heavy
@pytest.mark.parametrize("bug", PLANTED_BUGS)
def test_a_planted_bug_is_caught(tmp_path, monkeypatch, bug):
    function, sound, faulty, promise = PLANTED_BUGS[bug]
    source, scratch = textwrap.dedent(inspect.getsource(function)), {}
    assert sound in source
    exec(source.replace(sound, faulty), function.__globals__, scratch)
    monkeypatch.setattr(function, "__code__", scratch[function.__name__].__code__)
    broken = (each for seed in range(SEEDS_TO_FIND_A_BUG) for each in simulate(seed, tmp_path).promises.broken)
    assert any(each.startswith(f"promise {promise}:") for each in broken)
