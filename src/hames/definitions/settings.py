"""hames.toml and its tables. Every key is optional, and so is the file."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator

from hames.definitions.base import NAME, Duration, HeaderName, HeaderValue, Spec, as_list
from hames.definitions.loading.documents import Document
from hames.definitions.loading.locations import Findings
from hames.definitions.loading.sources import Origin, Sources, read_environment
from hames.definitions.loading.validation import describe, validate
from hames.definitions.models import ModelSpec, fallback_problems
from hames.definitions.tools import Url
from hames.definitions.webhooks import NotifySpec
from hames.definitions.wording import unknown
from hames.errors import DefinitionError, Problem
from hames.permissions import EVERYTHING

SETTINGS_FILES = ("hames.toml", "hames.yaml", "hames.yml")
DEFAULT_STORE = "sqlite:///.hames/hames.db"
DEFAULT_POOL = "default"
MEBIBYTE = 2**20
ADMIN = "admin"  # This role always exists, and may do everything.


def _check_address(address: str) -> str:
    if not re.fullmatch(r"[^@\s,<>]+@[\w.-]+", address):
        raise ValueError(f"{address!r} is not one email address; give several as a list")
    return address


Pool: TypeAlias = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Severity: TypeAlias = Literal["info", "warning", "error", "critical"]
Rate: TypeAlias = Annotated[float, Field(ge=0, le=1)]
Addresses: TypeAlias = Annotated[
    list[Annotated[str, AfterValidator(_check_address)]],
    BeforeValidator(as_list, json_schema_input_type=str | list[str]),
]


class ToolSettings(Spec):
    timeout: Duration = Field(60, gt=0, description="For each attempt, unless a tool or a task says otherwise")
    max_reply_bytes: int = Field(10 * MEBIBYTE, gt=0, le=32 * MEBIBYTE)
    concurrency: int = Field(256, ge=1, description="Calls in flight to one tool, in each process")
    blocking_concurrency: int = Field(64, ge=1, description="The same limit, if a call needs a thread or process")
    window: Duration = Field(10, gt=0, description="The breaker judges calls in windows at least this long")
    window_calls: int = Field(5, ge=1, description="A window stays open until it has this many calls")
    slow_windows: int = Field(3, ge=1, description="Windows in a row over the p95 that degrade a tool")
    min_failures: int = Field(5, ge=1, description="Fewer failures in a window never degrade a tool")
    trial_interval: Duration = Field(5, gt=0, description="The pause between trial calls to a degraded tool")
    trials: int = Field(2, ge=1, description="Good trial calls in a row that bring a tool back")
    health_failures: int = Field(5, ge=1, description="Failed health checks in a row that take a tool down")


class EgressSettings(Spec):
    allow: list[str] = Field([], description="Private hosts, globs of hosts or networks that a URL from data may name")
    proxy: bool = Field(False, description="Send requests through the proxy that HTTPS_PROXY or HTTP_PROXY names")


class SmtpSettings(Spec):
    host: str | None = None
    port: int | None = Field(None, ge=1, le=65535, description="By default 25, or 587 or 465 under TLS")
    sender: str = "hames@localhost"
    username: str | None = None
    password: str | None = Field(None, repr=False)
    tls: bool | Literal["starttls", "implicit"] | None = Field(None, description="By default, on if there is a login")
    outbox: str | None = Field(None, description="A folder to write .eml files to, in place of sending")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.host and self.outbox:
            raise ValueError("give host or outbox, not both")
        if bool(self.username) != bool(self.password):
            raise ValueError("username and password go together")
        return self


def _check_origin(origin: str) -> str:
    """Browsers send an origin in one exact form, so any other would silently match nothing."""
    if origin != "*" and not re.fullmatch(
        r"[a-z][a-z0-9+.-]*://([\w.-]+|\[[0-9a-f:]+\])(:\d+)?/?", origin, re.A | re.I
    ):
        raise ValueError("must be a scheme and a host with no path, such as https://app.example.com, or * for all")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.lower().removesuffix("/"))


class ServerSettings(Spec):
    host: str = "127.0.0.1"
    port: int = Field(8700, ge=0, le=65535, description="0 picks a free port")
    public_url: Url | None = Field(None, description="Where people reach the console, for links in notifications")
    cors_origins: Annotated[list[Annotated[str, AfterValidator(_check_origin)]], BeforeValidator(as_list)] = Field(
        [], description="The sites whose pages may call the API, such as https://app.example.com"
    )
    workers: int = Field(1, ge=1, description="Processes, each serving HTTP and advancing runs")
    max_runs: int = Field(2000, ge=1, description="Runs that one process advances at once")
    max_runs_per_tenant: int = Field(1000, ge=1, description="Runs of one tenant that one process advances at once")
    max_queued_per_tenant: int = Field(10_000, ge=1, description="Past this many queued runs, a start gets 429")
    max_streams_per_tenant: int = Field(1000, ge=1, description="Open streams and waiting requests in one process")
    max_body_bytes: int = Field(4 * MEBIBYTE, ge=1)
    max_upload_bytes: int = Field(50 * MEBIBYTE, ge=1)
    max_sync_bytes: int = Field(256 * MEBIBYTE, ge=1, description="For one synced run with its files, unpacked")
    shutdown_grace: Duration = Field(25.0, description="How long steps in flight may take to finish after SIGTERM")


class TemporalSettings(Spec):
    address: str = Field(min_length=1, description="The Temporal server, as host:port")
    namespace: str = "default"
    task_queue: str = Field("hames", min_length=1, description="The prefix of every queue and workflow name")
    api_key: str | None = Field(None, repr=False)
    tls: bool | None = Field(None, description="By default, on if there is an API key or a certificate")
    tls_ca: str | None = Field(None, description="A PEM file with the authority that signed the server's certificate")
    tls_cert: str | None = Field(None, description="A PEM file with the client's certificate")
    tls_key: str | None = Field(None, description="A PEM file with the client's private key")
    tls_server_name: str | None = None
    pools: dict[Pool, list[str]] = Field({}, description="For each pool, the names or globs of what runs there")
    pool: Pool = Field(DEFAULT_POOL, description="The pool that this process works in")

    def pool_of(self, name: str) -> str:
        """The first pool that lists this workflow, agent or tool."""
        listing = (pool for pool, globs in self.pools.items() if any(fnmatchcase(name, glob) for glob in globs))
        return next(listing, DEFAULT_POOL)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("tls_cert and tls_key go together")
        if self.tls is False and (self.tls_ca or self.tls_cert or self.tls_server_name):
            raise ValueError("tls is false, but other tls_ keys are set")
        if self.pool not in (DEFAULT_POOL, *self.pools):
            raise ValueError(f"pool {self.pool!r} is not one of: {', '.join([DEFAULT_POOL, *self.pools])}")
        return self


class ArchiveSettings(Spec):
    url: str | None = Field(None, min_length=1, description="s3://bucket/prefix, or a folder")
    after: Duration = Field(24 * 3600, description="How long an ended run stays in the store")
    retention: Duration | None = Field(None, description="How long an ended run is kept at all; by default for good")
    interval: Duration = Field(600, gt=0, description="How often a worker archives in the background")
    endpoint: str | None = Field(None, description="For an S3 service other than Amazon's")
    region: str = "us-east-1"
    access_key_id: str | None = None
    secret_access_key: str | None = Field(None, repr=False)
    session_token: str | None = Field(None, repr=False)
    instance_credentials: bool = Field(False, description="Use the machine's own role in place of keys")

    @property
    def is_s3(self) -> bool:
        return self.url is not None and self.url.startswith("s3://")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.url and "://" in self.url and not self.is_s3:
            raise ValueError("url must be s3://bucket/prefix, or a folder's path")
        if self.is_s3 and not (self.instance_credentials or (self.access_key_id and self.secret_access_key)):
            raise ValueError("an S3 archive needs access_key_id and secret_access_key, or instance_credentials = true")
        return self


class TelemetrySettings(Spec):
    otlp_endpoint: Url | None = Field(None, description="An OTLP/HTTP receiver, such as http://localhost:4318")
    otlp_headers: dict[HeaderName, HeaderValue] = Field({}, repr=False)
    service_name: str = Field("hames", min_length=1)
    sample_rate: Rate = Field(0.05, description="The share of runs without any failure whose trace is exported")
    tool_sample_rates: dict[str, Rate] = Field({}, description="Replaces sample_rate for runs that call the tool")
    export_prompts: bool = Field(False, description="Put prompts, replies, arguments and error messages in spans")
    metrics_key: str | None = Field(None, min_length=1, repr=False, description="A bearer token that /metrics asks for")
    log_format: Literal["json", "text"] | None = Field(None, description="By default, text on a terminal, else JSON")
    log_level: Literal["debug", "info", "warning", "error"] = "info"


class AlertSettings(Spec):
    webhook: Url | None = Field(None, repr=False, description="Each alert is posted here as JSON")
    webhook_headers: dict[HeaderName, HeaderValue] = Field({}, repr=False)
    email: Addresses = Field([], description="Each alert is sent to these addresses, through [smtp]")
    min_severity: Severity = "warning"
    repeat_after: Duration = Field(3600, description="The least time between repeats of an unresolved alert")

    def problems(self, smtp: SmtpSettings) -> Findings:
        if self.email and not (smtp.host or smtp.outbox):
            yield ("alerts", "email"), "to send email, set host or outbox under [smtp]"


class SyncSettings(Spec):
    url: Url = Field(description="The central server")
    key: str | None = Field(None, repr=False, description="A key with runs:sync; by default HAMES_KEY")
    tenant: str = Field("default", description="The tenant of this store whose runs are sent")
    interval: Duration = Field(30, gt=0, description="How often a worker sends what has finished")


class RetrievalSettings(Spec):
    model: str | None = Field(None, description="The entry of [models] that embeds; by default a small English model")
    reranker: str | None = Field(None, description="An entry of [models] with a cross-encoder. It slows each search")

    def problems(self, models: Mapping[str, ModelSpec]) -> Findings:
        for key, name in (("model", self.model), ("reranker", self.reranker)):
            if name is not None and name not in models:
                yield ("retrieval", key), unknown("model", name, models)
            elif name and (provider := models[name].provider) not in ("openai", "openai-responses", "local"):
                yield ("retrieval", key), f'{provider} offers no such model; use provider "openai" or "local"'


class KnowledgeSettings(Spec):
    path: str = Field(min_length=1, description="A folder of Markdown, text, HTML, PDF and Word files")
    description: str = Field("", description="Tells an agent what it can find there")
    permission: str | None = Field(None, min_length=1, description="What a caller or a run needs in order to search it")
    tenants: list[str] | None = Field(None, description="The tenants that may search it; by default all")
    untrusted: bool = Field(False, description="Outsiders can write its documents")

    @property
    def is_restricted(self) -> bool:
        return self.permission is not None or self.tenants is not None or self.untrusted


def _with_default_model(entries: Any) -> Any:
    return {"default": {"provider": "local"}} | entries if isinstance(entries, dict) else entries


class Role(Spec):
    permissions: list[str] = Field([], description="Such as run:support or orders:*")


class Settings(Spec):
    store: str = Field(DEFAULT_STORE, repr=False, description="sqlite:///PATH or postgresql://...; HAMES_STORE wins")
    public: list[str] = Field([], description="Variables that are not secrets, and so are not masked")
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
    notify: list[NotifySpec] = Field([])
    sync: SyncSettings | None = None
    retrieval: RetrievalSettings = Field(default_factory=RetrievalSettings)
    knowledge: dict[Annotated[str, Field(pattern=NAME)], KnowledgeSettings] = Field({})

    _secrets: dict[str, str] = PrivateAttr(default_factory=dict)
    _for_replay: bool = False

    @property
    def secrets(self) -> dict[str, str]:
        """The values of the `${NAME}` variables that the settings file uses."""
        return self._secrets

    @property
    def for_replay(self) -> bool:
        """True if nothing will be executed, so that the project's variables need not be set."""
        return self._for_replay

    def permissions_of(self, roles: Iterable[str]) -> tuple[str, ...]:
        """A role that no longer exists grants nothing."""
        defined = {name: role.permissions for name, role in self.roles.items()} | {ADMIN: [EVERYTHING]}
        return tuple(dict.fromkeys(permission for role in roles for permission in defined.get(role, ())))


def load_settings(folder: Path, *, for_replay: bool = False) -> Settings:
    settings, problems = read_settings(folder, for_replay=for_replay)
    if problems:
        raise DefinitionError(problems)
    return settings


def read_settings(folder: Path, *, for_replay: bool = False) -> tuple[Settings, list[Problem]]:
    """If there are problems, the settings lack the bad keys. Use them only to check other files, never to run."""
    sources = Sources(folder)
    try:
        environment = read_environment(folder, for_replay=for_replay)
        document = _read_document(folder, sources)
    except DefinitionError as error:
        return Settings(), error.problems
    if (store := environment.get("HAMES_STORE")) and isinstance(document.content, dict):
        document.content.pop("store", None)  # The overridden value may name a variable that is not set here.
    parsed = validate(Settings, document, environment, Origin(document.path, sources))
    settings = parsed.spec or Settings()
    settings = settings.model_copy(update={"store": store or settings.store})
    settings._for_replay = for_replay
    settings.secrets.update(environment.secrets)
    if parsed.problems:
        return settings, parsed.problems
    findings = [*fallback_problems(settings.models), *settings.alerts.problems(settings.smtp)]
    findings += settings.retrieval.problems(settings.models)
    return settings, describe(document, findings, environment.secrets)


def _read_document(folder: Path, sources: Sources) -> Document:
    match [name for name in SETTINGS_FILES if (folder / name).exists()]:
        case []:
            return Document(SETTINGS_FILES[0], {})
        case [name]:
            return sources.parse(name)
        case names:
            raise DefinitionError([Problem(names[1], "", f"{names[0]} is there too; keep one of them")])
