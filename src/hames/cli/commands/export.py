"""Write runs as files that replay, as a dataset, or as fine-tuning data."""

import json
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

import typer

from hames.cli.command import Invocation, TenantOption, command, time_before
from hames.cli.files import make_folder
from hames.cli.terminal import counted
from hames.errors import NotFound, UsageError
from hames.evals.datasets import as_case
from hames.evals.recording import Recording
from hames.evals.redaction import Redactor
from hames.evals.results import newest_outside_evals
from hames.evals.tuning import as_chats, longest
from hames.journal.values import JsonObject
from hames.runs.recordings import recording_of, replay_today, snapshot_of
from hames.runtime.engine import Engine
from hames.store.records import RunRecord
from hames.store.tables.runs import RunFilter

Format = Literal["run", "dataset", "chat"]
Status = Literal["succeeded", "failed", "cancelled", "waiting", "blocked"]


@command
async def main(
    call: Invocation,
    to: Annotated[Path, typer.Option(metavar="PATH", help="The file to write; for several runs, a folder.")],
    runs: Annotated[list[str] | None, typer.Argument(metavar="[RUN]...", help="Or choose by --name and so on.")] = None,
    format: Annotated[Format, typer.Option(help="dataset and chat write one JSON Lines file.")] = "run",
    redact: Annotated[
        list[str] | None, typer.Option(metavar="RULE", help="email, user, field:NAME or a regular expression.")
    ] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Only this workflow or agent.")] = None,
    status: Annotated[Status | None, typer.Option(help="For chat, succeeded by default.")] = None,
    user: Annotated[str | None, typer.Option(metavar="U", help="Only this user's runs.")] = None,
    since: Annotated[str | None, typer.Option(metavar="AGE", help='Only runs younger than this, such as "7d".')] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="At most the newest N.")] = 1000,
    tenant: TenantOption = "default",
) -> None:
    if format == "run" and to.suffix == ".jsonl":
        raise UsageError(f"{to} is JSON Lines; add --format dataset or --format chat")
    if bool(runs) == bool(name or status or user or since):
        raise UsageError("name either runs, or at least one of --name, --status, --user and --since")
    statuses = [status] if status else ["succeeded"] if format == "chat" else []
    wanted = RunFilter(tenant, statuses, name, user, since=time_before(since, "--since") if since else None)
    async with call.engine(makes_store=False) as engine:
        named = [await engine.store.runs.get(tenant, id) for id in runs or ()]
        records = named or (await newest_outside_evals(engine.store.runs, wanted, limit))[::-1]
        if not records:
            raise NotFound("no run fits")
        export = _Export(call, engine, redact or [])
        written = await (export.write_runs(records, to) if format == "run" else export.write_lines(records, to, format))
    document = {"runs": len(records), "files": list(map(str, written))}
    call.terminal.result(document, f"Wrote {counted(len(records), 'run')} to {to}.")
    if not runs and len(records) == limit:
        call.terminal.note(f"These are the newest {limit:,}; --limit takes more.")


class _Export:
    def __init__(self, call: Invocation, engine: Engine, rules: list[str]) -> None:
        self._terminal = call.terminal
        self._engine = engine
        self._redact = Redactor(rules) if rules else None

    async def write_runs(self, records: list[RunRecord], to: Path) -> list[Path]:
        is_file = to.suffix == ".json"
        if is_file and len(records) > 1:
            raise UsageError(f"{len(records):,} runs take a file each, so --to must name a folder, not {to}")
        files = []
        for record in records:
            recording = await self._recording(record)
            file = to if is_file else to / f"{quote(recording.run.id, safe='')[:240]}.json"
            files.append(_save(file, json.dumps(recording.to_json(), ensure_ascii=False, indent=1) + "\n"))
            if self._redact and (difference := (await replay_today(self._engine, recording)).difference):
                self._terminal.note(f"warning: {file} does not replay: {difference}", "yellow")
        return files

    async def write_lines(self, records: list[RunRecord], to: Path, format: Format) -> list[Path]:
        lines: list[JsonObject] = []
        for record in records:
            recording = await self._recording(record)
            lines += [as_case(recording)] if format == "dataset" else as_chats(recording)
        if not lines:
            raise NotFound("none of these runs has a model's reply to learn from")
        lines = longest(lines) if format == "chat" else lines  # Each turn of a chat repeats the earlier turns.
        return [_save(to, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))]

    async def _recording(self, record: RunRecord) -> Recording:
        recording = await recording_of(self._engine, record)
        if self._redact is None:
            return recording
        return self._redact(recording, "\n".join((await snapshot_of(self._engine, record)).get("sources", {}).values()))


def _save(file: Path, text: str) -> Path:
    """Write JSON text to a file. A lone surrogate has no UTF-8 form, so it is written as its JSON escape."""
    make_folder(file.parent)
    file.write_text(text, "utf-8", "backslashreplace")
    return file
