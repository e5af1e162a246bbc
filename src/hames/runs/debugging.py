"""`DebuggingService`: looking into one run, and learning from it. Everything here needs a run that the caller sees.

- A trial spends money on any prompt at all, so it needs `prompts:try`. It is the caller's own run, and so is its cost.
- Saving a case writes in the project's folder, which all tenants share. It needs `evals:write`, in the default tenant.
"""

import asyncio
from collections.abc import Mapping

from hames.definitions.wording import unknown
from hames.dispatch.in_flight import reads_in_flight
from hames.errors import Conflict, Forbidden, NotFound, UsageError
from hames.evals.recording import load_files
from hames.evals.trials import edited_request
from hames.journal import blobs
from hames.journal.events import ENDED, Event
from hames.journal.outline import lacks_tool_name, outline_of
from hames.journal.values import JsonObject, checked_json, encode
from hames.runs.recordings import recording_of
from hames.runs.service import RunService
from hames.runs.starting import NewRun
from hames.runs.views import list_view
from hames.runtime.catalog import TRIAL
from hames.store.records import DEFAULT_TENANT, TRIAL_OF, RunRecord, require_unreserved
from hames.store.tables.runs import RunFilter

MAX_TRIALS_SHOWN = 50
MAX_BYTES_FOR_NAMES = 4 * 2**20
TURNS_AHEAD = 20  # An import of messages takes a turn's number too, so the next run's may not be the next number.


class DebuggingService:
    def __init__(self, runs: RunService) -> None:
        self._runs = runs
        self._engine = runs.engine
        self._store = runs.engine.store
        self._caller = runs.caller

    # Looking

    async def outlines(self, run: RunRecord, events: list[Event]) -> list[JsonObject]:
        """Large arguments are loaded only to name their tools, newest first and up to a limit."""
        outlines, loaded_bytes = [], 0
        for event in reversed(events):
            outline = outline_of(event, run.created_at)
            if lacks_tool_name(event) and loaded_bytes < MAX_BYTES_FOR_NAMES:
                request = await self._request_of(run, event)
                outline["tool"], loaded_bytes = request["tool"], loaded_bytes + len(encode(request))
            outlines.append(outline)
        return outlines[::-1]

    async def in_flight(self, run: RunRecord, path: str | None) -> list[JsonObject]:
        return await reads_in_flight(self._engine.host, run.uid, path) if run.owner else []

    async def turn(self, run: RunRecord) -> JsonObject:
        """A run's neighbours in its thread, and the turn that it is queued behind, if the caller sees them."""
        runs, found = self._store.runs, dict[str, RunRecord | None]()
        if run.thread is not None and run.turn is not None:
            earlier = await runs.turns_before(run.tenant, run.thread, run.turn, 1)
            near = await runs.turns_before(run.tenant, run.thread, run.turn + TURNS_AHEAD + 1, TURNS_AHEAD)
            found["previous"] = next(iter(earlier), None)
            found["next"] = next((each for each in reversed(near) if (each.turn or 0) > run.turn), None)
            found["behind"] = await runs.current_turn(run) if run.held and run.status == "queued" else None
        seen = {name: each for name, each in found.items() if each and self._caller.sees(each.username)}
        shown = {name: {"id": each.id, "status": each.status} for name, each in seen.items()}
        return dict.fromkeys(("previous", "next", "behind")) | shown | {"is_held": bool(found.get("behind"))}

    # Trying a prompt again

    async def start_trial(
        self, run: RunRecord, seq: int, edits: Mapping[int, str], *, model: str | None, id: str | None
    ) -> RunRecord:
        """`seq` is that of the event with which the model call ended."""
        self._caller.require("prompts:try")
        if id is not None:
            require_unreserved(id)
        if run.kind == TRIAL.kind:
            raise UsageError(f"run {run.id} is itself a trial; edit the prompt of the run that it came from")
        events = await self._store.journals.read(run.uid, seq, 1)
        recorded = await self._request_of(run, events[0]) if events and events[0].data.get("type") == "model" else {}
        if "messages" not in recorded:
            raise NotFound(f"event {seq} of run {run.id} is not the end of a chat model's call")
        params = checked_json(edited_request(recorded, edits, model), "the prompt")
        if params["model"] not in (names := await self._model_names()):
            raise UsageError(unknown("model", params["model"], names), code="unknown_model")
        snapshot = await self._engine.catalogs.store_snapshot(await self._engine.catalog())
        source = {"run": run.id, "path": events[0].path}
        new = NewRun(TRIAL.name, TRIAL.kind, snapshot, {"params": params | source}, self._caller, id)
        new.tags = _trial_tags(run, seq)
        new.files = await load_files(self._store, run.tenant, params["messages"])
        return await self._runs.create(new)

    async def trials(self, run: RunRecord, seq: int) -> JsonObject:
        """The newest trials of one call that the caller sees, and the models that another could use."""
        self._caller.require("prompts:try")
        wanted = RunFilter(run.tenant, name=TRIAL.name, tags=_trial_tags(run, seq))
        found = [each for each in await self._runs.records(MAX_TRIALS_SHOWN, wanted) if each.kind == TRIAL.kind]
        return {"items": [await list_view(self._engine, each) for each in found], "models": await self._model_names()}

    # Saving a case

    async def case(self, run: RunRecord) -> JsonObject:
        """The run as `hames export --format dataset` writes it."""
        from hames.evals.datasets import as_case  # Most processes run no agent and no eval.

        if run.kind not in ("workflow", "agent", "python"):
            raise UsageError(f"an eval runs a workflow or an agent, and run {run.id} is a {run.kind}")
        if run.status not in ENDED:
            raise Conflict(f"run {run.id} has not ended, so it has no result to compare with yet")
        return as_case(await recording_of(self._engine, run))

    async def datasets(self) -> list[str] | None:
        """The names of the project's datasets, or None if the caller may not add to them."""
        from hames.evals.saving import dataset_names

        return await asyncio.to_thread(dataset_names, self._engine.folder) if self._may_save else None

    async def save_case(self, run: RunRecord, dataset: str, changes: JsonObject) -> JsonObject:
        """`changes` replace the case's own keys, and None removes one. Saving the same case again changes nothing."""
        from hames.evals.saving import add_case, dataset_file

        if not self._may_save:
            raise Forbidden(f"saving a case needs the permission evals:write, in the tenant {DEFAULT_TENANT}")
        file, case = dataset_file(dataset), await self.case(run) | checked_json(changes, "the case")
        case = {key: value for key, value in case.items() if changes.get(key, True) is not None}
        is_new = await asyncio.to_thread(add_case, self._engine.folder, file, case)
        return {"file": file, "id": case["id"], "added": is_new}

    @property
    def _may_save(self) -> bool:
        return self._caller.may("evals:write") and self._caller.tenant == DEFAULT_TENANT

    async def _model_names(self) -> list[str]:
        return sorted((await self._engine.catalog()).services.models.names())

    async def _request_of(self, run: RunRecord, event: Event) -> JsonObject:
        return dict((await self._store.blobs.restore(run.tenant, blobs.only(event.data, "request"))).get("request", {}))


def _trial_tags(run: RunRecord, seq: int) -> dict[str, str]:
    return {TRIAL_OF: run.id, "trial_at": str(seq)}
