"""Pydantic AI's own suite for durable engines, run against `hames.adapt`. No cell is declared unsupported."""

from dataclasses import dataclass, replace

import pytest
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

import hames
from hames.evals.fork import ForkRequest, stored
from hames.integrations.pydantic_ai import HamesCapability
from hames.journal.events import Kind
from hames.runs.caller import LOCAL
from hames.runs.recordings import check_fork, recording_of, replay_tree
from hames.runs.service import RunService
from hames.runtime.engine import Engine
from support import harness_cases

pytestmark = pytest.mark.filterwarnings("ignore:the tool .* is not named in `effects`")


@dataclass
class Nothing(AbstractCapability):
    """The suite puts a capability on every agent. With this one, the agent is as a user would bring it."""

    engine_spec = HamesCapability.engine_spec


class HamesEngine:
    """Each run and each recovery opens the store anew. A recovery resumes a copy of the first part of a journal."""

    name = "Hames"

    def __init__(self, folder, durability):
        self._folder, self.durability = folder, durability

    async def run(self, agent, prompt):
        self._agent = hames.adapt(agent)
        async with Engine(self._folder, objects=[self._agent]) as engine:
            run = await self._outcome(engine, await RunService(engine).start(agent.name, message=prompt))
        # The suite's model answers even if its calls went nowhere, so the suite would not notice that.
        assert not run.failed and any("tool#" in unit or unit.startswith("refund") for unit in run.units), run
        return run

    async def recover(self, run, *, after=None):
        async with Engine(self._folder, objects=[self._agent]) as engine:
            source = await (runs := RunService(engine)).find(run.id)
            [replay] = await replay_tree(engine, source)
            assert replay.to_json()["same"], replay.to_json()
            events = (await recording_of(engine, source)).events
            last = [event for event in events if event.kind == Kind.STEP_DONE][(after or 0) - 1]
            copy = await check_fork(engine, source, ForkRequest(last.path, redo_effects=True), LOCAL)
            copy.inherited, _ = stored(events[1 : last.seq + 1])
            return await self._outcome(engine, await runs._store_run(copy))

    async def _outcome(self, engine, run):
        shown = await RunService(engine).settled(run.id)
        events = await engine.store.journals.read(run.uid)
        units = [event.path for event in events if event.kind == Kind.STEP_DONE]
        failed = [event.path for event in events if event.kind == Kind.STEP_FAILED]
        output = shown["output"] if shown["status"] == "succeeded" else RuntimeError(shown["error"] or shown["waits"])
        return EngineRun(run.id, output, units, failed=failed)


class TestConformance(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture(params=[Nothing, HamesCapability])
    def engine(self, request, tmp_path_factory, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        return HamesEngine(tmp_path_factory.mktemp("project"), request.param)

    async def test_concurrent_units_keep_their_results(self, engine, monkeypatch):
        """The suite would excuse Hames, which numbers its model calls. Other steps have keys, so it need not."""
        spec = replace(HamesCapability.engine_spec, steps_identified_by_start_order=False)
        monkeypatch.setattr(engine.durability, "engine_spec", spec)
        await super().test_concurrent_units_keep_their_results(engine)


@pytest.mark.heavy
@pytest.mark.filterwarnings("ignore:.*UnknownCapabilityEvent")
@pytest.mark.filterwarnings("ignore:`BackgroundTools` runs 'refund' in the foreground")
class TestTheHarness(TestConformance):
    cases = harness_cases.CASES
    test_scenario = test_concurrent_units_keep_their_results = None

    @pytest.fixture
    def engine(self, case_name, tmp_path_factory):
        """Background tools must find the capability on the agent itself, and then run in the foreground."""
        return HamesEngine(
            tmp_path_factory.mktemp("project"), HamesCapability if "Background" in case_name else Nothing
        )

    @pytest.fixture
    def count_requests(self, monkeypatch):
        if not harness_cases.FOLDER.exists():
            pytest.skip("`make test-heavy` installs pydantic-ai-harness")
        monkeypatch.syspath_prepend(harness_cases.FOLDER)
        harness_cases.done.clear()
        return harness_cases.done.copy
