"""hames.toml. Every key is optional, and so is the file."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PrivateAttr

from hames.definitions.base import Spec
from hames.definitions.documents import Document
from hames.definitions.fleet import ArchiveSettings, TemporalSettings
from hames.definitions.models import ModelSpec, fallback_problems
from hames.definitions.server import ServerSettings
from hames.definitions.sources import Origin, Sources, read_environment
from hames.definitions.sync import SyncSettings
from hames.definitions.telemetry import AlertSettings, TelemetrySettings
from hames.definitions.tool_settings import EgressSettings, SmtpSettings, ToolSettings
from hames.definitions.validation import describe, validate
from hames.errors import DefinitionError, Problem

SETTINGS_FILES = ("hames.toml", "hames.yaml", "hames.yml")
DEFAULT_STORE = "sqlite:///.hames/hames.db"


def _with_default_model(entries: Any) -> Any:
    return {"default": {"provider": "local"}} | entries if isinstance(entries, dict) else entries


class Role(Spec):
    permissions: list[str] = Field([], description="Such as run:support or orders:*")


class Settings(Spec):
    store: str = Field(DEFAULT_STORE, repr=False, description="sqlite:///PATH or postgresql://...; HAMES_STORE wins")
    public: list[str] = Field([], description="Variables that are no secrets, and so are not masked")
    models: Annotated[dict[str, ModelSpec], BeforeValidator(_with_default_model)] = Field({}, validate_default=True)
    smtp: SmtpSettings = Field(default_factory=SmtpSettings)
    egress: EgressSettings = Field(default_factory=EgressSettings)
    tools: ToolSettings = Field(default_factory=ToolSettings)
    roles: dict[str, Role] = Field({})
    server: ServerSettings = Field(default_factory=ServerSettings)
    temporal: TemporalSettings | None = None
    archive: ArchiveSettings = Field(default_factory=ArchiveSettings)
    telemetry: TelemetrySettings = Field(default_factory=TelemetrySettings)
    alerts: AlertSettings = Field(default_factory=AlertSettings)
    sync: SyncSettings | None = None

    _secrets: dict[str, str] = PrivateAttr(default_factory=dict)
    _for_replay: bool = False

    @property
    def secrets(self) -> dict[str, str]:
        """The `${NAME}`s that the file read."""
        return self._secrets

    @property
    def for_replay(self) -> bool:
        """Nothing will be executed, so the project's variables need not be set."""
        return self._for_replay


def load_settings(folder: Path, *, for_replay: bool = False) -> Settings:
    settings, problems = read_settings(folder, for_replay=for_replay)
    if problems:
        raise DefinitionError(problems)
    return settings


def read_settings(folder: Path, *, for_replay: bool = False) -> tuple[Settings, list[Problem]]:
    """If there are problems, the settings lack the bad keys: they serve to check the other files, never to run."""
    sources = Sources(folder)
    try:
        environment = read_environment(folder, for_replay=for_replay)
        document = _read_document(folder, sources)
    except DefinitionError as error:
        return Settings(), error.problems
    if (store := environment.get("HAMES_STORE")) and isinstance(document.content, dict):
        document.content.pop("store", None)  # what it replaces may name a variable that is not set here
    reading = validate(Settings, document, environment, Origin(document.path, sources))
    settings = reading.spec or Settings()
    settings = settings.model_copy(update={"store": store or settings.store})
    settings._for_replay = for_replay
    settings.secrets.update(environment.secrets)
    if reading.problems:
        return settings, reading.problems
    findings = [*fallback_problems(settings.models), *settings.alerts.problems(settings.smtp)]
    return settings, describe(document, findings, environment.secrets)


def _read_document(folder: Path, sources: Sources) -> Document:
    match [name for name in SETTINGS_FILES if (folder / name).exists()]:
        case []:
            return Document(SETTINGS_FILES[0], {})
        case [name]:
            return sources.parse(name)
        case names:
            raise DefinitionError([Problem(names[1], "", f"{names[0]} is there too; keep one of them")])
