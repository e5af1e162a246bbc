import pytest

from hames.agents.workspace import state
from hames.tools import approvals, untrusted
from simulation.desk import play

FEATURES = {"handoffs", "answers", "edited approvals", "edited approvals in scripts", "edits of a file"}


def edits_are_ignored(monkeypatch):
    consent = approvals.Consent
    monkeypatch.setattr(approvals, "Consent", lambda *fields: consent(*fields[:2]))


def the_mark_is_ignored(monkeypatch):
    monkeypatch.setattr(untrusted, "exposure", lambda scope: None)


def a_threads_files_are_lost(monkeypatch):
    async def nothing(*_):
        return state.Tree(), None

    monkeypatch.setattr(state, "tree_of_thread", nothing)


def test_the_promises_hold_for_a_few_seeds(tmp_path):
    broken, reached = play(range(10), tmp_path)
    assert broken == [] and reached.keys() >= FEATURES


def test_an_answer_that_comes_with_a_cancel_reaches_the_next_turn_as_text(tmp_path):
    assert play([2763], tmp_path)[0] == []


@pytest.mark.heavy
def test_the_promises_hold_for_more_seeds(tmp_path):
    broken, reached = play(range(10, 50), tmp_path)
    assert broken == [] and reached.keys() >= {*FEATURES, "effects after untrusted mail", "kill", "freeze", "cancel"}


@pytest.mark.heavy
@pytest.mark.parametrize("bug", [edits_are_ignored, the_mark_is_ignored, a_threads_files_are_lost])
def test_a_planted_bug_is_caught(tmp_path, monkeypatch, bug):
    bug(monkeypatch)
    assert any(play([seed], tmp_path)[0] for seed in range(100))
