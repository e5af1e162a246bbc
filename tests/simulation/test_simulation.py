import itertools

import pytest
from pydantic import TypeAdapter

from hames.journal import blobs
from hames.journal.events import Kind
from hames.journal.payloads import PAYLOADS
from hames.journal.secrets import MARKER
from hames.journal.values import decode
from simulation import bugs, orders
from simulation.world import simulate

SEEDS_TO_FIND_A_BUG = 300

# Each bug, with the promise that it breaks.
PLANTED_BUGS = {
    bugs.epochs_are_not_checked: 4,
    bugs.an_effect_starts_before_its_intent_is_on_disk: 3,
    bugs.a_once_effect_in_doubt_is_sent_again: 3,
    bugs.parking_ignores_the_inbox: 5,
    bugs.a_run_resumes_on_todays_files: 6,
    bugs.permissions_are_not_checked: 7,
}


BUGS_AMONG_ORDERS = {
    bugs.a_cancel_skips_the_undos: "saga",
    bugs.a_parents_end_leaves_its_children_running: "children",
    bugs.a_run_that_wakes_takes_no_slot: "limits",
    bugs.the_loser_of_a_race_keeps_its_signal: "signals",
}
WORLDS = {"world": simulate, "orders": orders.simulate}


def first_failure(seeds, folder, world="world"):
    for seed in seeds:
        if broken := WORLDS[world](seed, folder).promises.broken:
            return f"{broken[0]}. Repeat it in the tests folder with: python -m simulation {seed} 1 {world}"
    return None


def test_the_promises_hold_for_a_few_seeds(tmp_path):
    assert first_failure(range(50), tmp_path) is None


def test_an_effect_that_is_withdrawn_during_a_replay_does_not_block_its_siblings(tmp_path):
    assert first_failure([27646], tmp_path) is None


def test_a_thread_that_outlives_its_workers_lease_is_not_raced(tmp_path):
    assert first_failure([67459, 72659, 102565, 143146], tmp_path) is None


def test_a_retry_keeps_a_tolerated_failure_that_a_later_task_has_used(tmp_path):
    assert first_failure([44238], tmp_path) is None


@pytest.mark.heavy
def test_the_promises_hold_for_more_seeds(tmp_path):
    assert first_failure(range(50, 200), tmp_path) is None


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 125), marks=pytest.mark.heavy)], ids=str)
def test_the_promises_hold_for_runs_that_work_together(tmp_path, seeds):
    assert first_failure(seeds, tmp_path, "orders") is None


@pytest.mark.heavy
@pytest.mark.parametrize("bug", BUGS_AMONG_ORDERS)
def test_a_planted_bug_among_runs_that_work_together_is_caught(tmp_path, monkeypatch, bug):
    bug(monkeypatch)
    broken = (each for seed in range(SEEDS_TO_FIND_A_BUG) for each in orders.simulate(seed, tmp_path).promises.broken)
    assert any(each.startswith(f"promise {BUGS_AMONG_ORDERS[bug]}:") for each in broken)


@pytest.mark.parametrize("world", WORLDS)
def test_a_seed_repeats_exactly(tmp_path, world):
    once, again = ([WORLDS[world](seed, tmp_path).fingerprint() for seed in range(8)] for _ in range(2))
    assert once == again
    assert len(set(once)) == 8


@pytest.mark.heavy
@pytest.mark.parametrize("bug", PLANTED_BUGS)
def test_a_planted_bug_is_caught(tmp_path, monkeypatch, bug):
    bug(monkeypatch)
    broken = (each for seed in range(SEEDS_TO_FIND_A_BUG) for each in simulate(seed, tmp_path).promises.broken)
    assert any(each.startswith(f"promise {PLANTED_BUGS[bug]}:") for each in broken)


def test_every_event_fits_the_payload_of_its_kind(tmp_path):
    adapters, seen = {kind: TypeAdapter(payload) for kind, payload in PAYLOADS.items()}, set()
    for play, seed in itertools.product(WORLDS.values(), range(25)):
        for kind, stored in play(seed, tmp_path).connection.execute("SELECT kind, plain(data) FROM events"):
            if blobs.REFERENCES not in (data := decode(stored)):
                data.pop(MARKER, None)
                assert adapters[kind].validate_python(data, strict=True) == data, kind
                seen.add(kind)
    assert PAYLOADS.keys() == set(Kind)
    assert set(Kind) - seen <= {Kind.NOTE, Kind.MAIL_REFUSED}
