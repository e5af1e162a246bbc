"""Log lines that say which run and which request they are about, as JSON or as text."""

import json
import logging
import sys
from contextvars import ContextVar

from hames.clock import iso_time
from hames.definitions.settings import TelemetrySettings
from hames.journal.secrets import Secrets
from hames.journal.values import JsonObject
from hames.kernel.steps import current_attempt
from hames.kernel.view import RunView
from hames.store.records import RunRecord
from hames.tools.contract import span_id

current_request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
current_run: ContextVar[RunView | None] = ContextVar("run", default=None)


def log_to_stderr(settings: TelemetrySettings, secrets: Secrets) -> None:
    as_text = sys.stderr.isatty() if settings.log_format is None else settings.log_format == "text"
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(secrets, as_text=as_text))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("hames").setLevel(settings.log_level.upper())


class Formatter(logging.Formatter):
    """A line is about the run whose code wrote it, or about the `RunRecord` given as `extra={"run": ...}`."""

    def __init__(self, secrets: Secrets, *, as_text: bool) -> None:
        super().__init__()
        self._secrets = secrets
        self._as_text = as_text

    def format(self, record: logging.LogRecord) -> str:
        said = {"message": record.getMessage()}
        if record.exc_info:
            said["exception"] = self.formatException(record.exc_info)
        if run := current_run.get():
            said = run.secrets.redact(said)
        said, ids, time = self._secrets.redact(said), _ids(record), iso_time(record.created)
        if not self._as_text:
            line = {"time": time, "level": record.levelname.lower(), "logger": record.name}
            return json.dumps(line | said | ids, ensure_ascii=False)
        about = "".join(f" {name}={ids[name]}" for name in ("run_id", "path", "request_id") if name in ids)
        return f"{time} {record.levelname} {record.name}{about}: " + "\n".join(said.values())


def _ids(record: logging.LogRecord) -> JsonObject:
    active, attempt = current_run.get(), current_attempt.get()
    ids = {"request_id": active.state.started.data.get("request_id") if active else current_request_id.get()}
    if isinstance(run := getattr(record, "run", active and active.record), RunRecord):
        ids |= {"run_id": run.id, "tenant": run.tenant, "trace_id": run.uid}
        if attempt:
            ids |= {"path": attempt.path, "span_id": span_id(run.uid, attempt.path)}
    return {name: value for name, value in ids.items() if value is not None}
