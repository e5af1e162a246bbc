"""Bugs that the simulator must find. Each wraps a method that one layer offers another, whatever its code."""

import asyncio
from dataclasses import replace

from hames.journal.events import Kind
from hames.journal.state import RunState
from hames.kernel.scope import Scope
from hames.kernel.view import RunView
from hames.kernel.waits import Waits
from hames.runtime.catalogs import Catalogs
from hames.store.tables.journals import Appended, Journals
from hames.store.tables.runs import RunTable
from simulation.world import World


def wrap(monkeypatch, owner, name):
    """The decorated function replaces the method, and gets the sound one first."""
    sound = getattr(owner, name)
    return lambda faulty: monkeypatch.setattr(owner, name, lambda *args, **options: faulty(sound, *args, **options))


def epochs_are_not_checked(monkeypatch):
    class AnyEpoch(int):
        __hash__ = int.__hash__

        def __eq__(self, _):
            return True

        def __ne__(self, _):
            return False

    @wrap(monkeypatch, Journals, "append")
    def append(sound, journals, append, on_end):
        append.run = replace(append.run, epoch=AnyEpoch(append.run.epoch))
        sound(journals, append, on_end)


def an_effect_starts_before_its_intent_is_on_disk(monkeypatch):
    """The store acknowledges an intent at once, and writes it only before the run's next append."""
    unwritten = {}

    @wrap(monkeypatch, Journals, "append")
    def append(sound, journals, append, on_end):
        key = journals, append.run.uid, append.run.epoch
        if earlier := unwritten.pop(key, None):
            sound(journals, earlier, lambda result: sound(journals, append, on_end))
        elif append.release is None and any(Kind.INTENT in row for row in append.rows):
            if append.seal:
                append.seal()
            unwritten[key] = replace(append, seal=None)
            asyncio.get_running_loop().call_soon(on_end, Appended.OK)
        else:
            sound(journals, append, on_end)


def a_once_effect_in_doubt_is_sent_again(monkeypatch):
    @wrap(monkeypatch, Scope, "step")
    def step(sound, scope, name, step):
        return sound(scope, name, replace(step, effect="idempotent") if step.effect == "once" else step)


def parking_ignores_the_inbox(monkeypatch):
    @wrap(monkeypatch, World, "_start")
    def with_trigger(sound, world, *args):
        world.connection.execute(
            "CREATE TRIGGER IF NOT EXISTS deaf AFTER UPDATE OF owner ON runs "
            "WHEN OLD.owner IS NOT NULL AND NEW.owner IS NULL AND NEW.mail_posted > NEW.mail_read "
            "BEGIN UPDATE runs SET status = 'waiting', wake_at = NULL WHERE uid = NEW.uid; END"
        )
        return sound(world, *args)


def a_run_resumes_on_todays_files(monkeypatch):
    monkeypatch.setattr(Catalogs, "of_snapshot", lambda catalogs, _: catalogs.today())


def permissions_are_not_checked(monkeypatch):
    monkeypatch.setattr(RunView, "may", lambda *_: True)


def a_cancel_skips_the_undos(monkeypatch):
    monkeypatch.setattr(RunState, "open_sagas", [])


def a_parents_end_leaves_its_children_running(monkeypatch):
    @wrap(monkeypatch, Journals, "append")
    def append(sound, journals, append, on_end):
        def seal(sound_seal=append.seal):
            sound_seal()
            append.for_children().cancel = None

        append.seal = append.seal and seal
        sound(journals, append, on_end)


def a_run_that_wakes_takes_no_slot(monkeypatch):
    @wrap(monkeypatch, RunTable, "claim")
    def claim(sound, runs, run, worker):
        return sound(runs, replace(run, flow=None) if run.epoch else run, worker)


def the_loser_of_a_race_keeps_its_signal(monkeypatch):
    monkeypatch.setattr(Waits, "give_back", lambda *_: None)
