"""What a program may read about its run. Every change to the run goes through a `Scope`."""

from dataclasses import replace

from hames.clock import iso_time
from hames.journal.values import File, Json, JsonObject
from hames.kernel.run import ActiveRun
from hames.permissions import allows


class RunView:
    def __init__(self, run: ActiveRun, user: str | None) -> None:
        """With a `user`, the program sees the run as that user's."""
        self.record = run.record if user is None else replace(run.record, username=user)
        self.state = run.state  # Programs must not change it.
        self.host = run.host
        self.store = run.store
        self.clock = run.clock
        self.secrets = run.recorder.secrets
        self.deps: object = None  # What the program's `open_deps` gave. It is never journaled.
        # By path: the type, request and start of each read in flight, which the journal does not have yet.
        self.reads: dict[str, tuple[str, JsonObject, float]] = {}
        self._run = run

    @property
    def request(self) -> JsonObject:
        """The run's params, its message and, for a scheduled run, the previous run's output."""
        return self._run.request

    @property
    def branch_count(self) -> int:
        return len(self._run.activity.branches)

    def may(self, permission: str) -> bool:
        return all(allows(granted, permission) for granted in self._run.grants)

    def facts(self) -> JsonObject:
        """What every template sees as `run`."""
        return {
            "id": self.record.id,
            "user": self.record.username,
            "tenant": self.record.tenant,
            "started_at": iso_time(self.record.created_at),
            "previous": self.request.get("previous"),
        }

    def to_json(self, value: object, field: str) -> Json:
        """A value as it will read back from the journal. Its files are stored with the run's next event."""
        return self._run.recorder.to_json(value, field)

    async def read_file(self, file: JsonObject) -> File:
        recorder = self._run.recorder
        if staged := recorder.staged(file["file"]):
            return File(staged.data, file["name"], file["content_type"])
        await recorder.commit()
        return File(await self.store.blobs.get(self.record.tenant, file["file"]), file["name"], file["content_type"])

    async def hold_files(self, value: Json) -> bool:
        """Keep the files that another run stored for `value` as long as this run exists. False if a file is gone."""
        return await self._run.recorder.hold_files(value)

    async def output_at(self, path: str) -> Json:
        """The output of a step or a scope that has succeeded."""
        return await self._run.output_of(self.state.outcomes[path])

    async def started_with(self, field: str) -> Json:
        """A field of the run's first event, loaded from its blob if it is large."""
        return (await self._run.recorder.load(self.state.started, field))[field]
