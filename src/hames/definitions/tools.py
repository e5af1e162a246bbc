"""A tool's file, and the policy keys that tool files share with Python tools."""

import re
import shlex
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, model_validator

from hames.definitions.base import (
    NAME,
    VERSION,
    Duration,
    Effect,
    HeaderName,
    Known,
    Schema,
    Spec,
    Text,
    as_list,
    check_url,
)
from hames.definitions.loading.locations import Findings
from hames.definitions.loading.sources import FileDocument, Origin
from hames.definitions.templates.render import Guard, Template, references
from hames.definitions.wording import unknown

PLACEHOLDER = re.compile(r"\{([^{}/]+)\}")
KINDS = ("endpoint", "command", "mcp", "openapi", "a2a")
SAFE_METHODS = ("GET", "HEAD")
UNDECLARED_EFFECT = (
    'no effect is declared, so it is "once": a call whose outcome is unknown blocks its run. '
    'Declare effect = "read", "idempotent" or "once"'
)
# The kinds of tool that each key applies to.
_KINDS_BY_KEY = {
    "method": ("endpoint",),
    "encoding": ("endpoint",),
    "headers": ("endpoint", "openapi", "mcp", "a2a"),
    "auth": ("endpoint", "openapi", "mcp", "a2a"),
    "credentials": ("openapi",),
    "env": ("command", "mcp"),
    "sandbox": ("command",),
    "base_url": ("openapi",),
    "trusted": ("mcp",),
    "optional": ("mcp",),
    "legacy": ("mcp",),
    "only": ("mcp", "openapi"),
    "overrides": ("mcp", "openapi"),
}


def _check_regex(pattern: str) -> str:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        re2.compile(pattern, options)
    except re2.error as error:
        raise ValueError(f"not a valid regular expression: {error.args[0].decode()}") from None
    return pattern


def _as_words(command: Any) -> Any:
    if isinstance(command, dict):
        raise ValueError("must be text or a list of words, not a table")
    return shlex.split(command) if isinstance(command, str) else command


Url: TypeAlias = Annotated[str, AfterValidator(check_url)]
Command: TypeAlias = Annotated[
    list[Text],
    BeforeValidator(_as_words, json_schema_input_type=str | list[Text]),
    Field(min_length=1),
]


class Approval(Spec):
    when: Guard = True
    permission: str | None = Field(None, description="The permission needed to answer")
    timeout: Duration | None = None
    message: Template | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_guard(cls, value: Any) -> Any:
        return {"when": value} if isinstance(value, str | bool) else value


class Schemas(Spec):
    input: Schema | None = None
    output: Schema | None = None


class Sla(Spec):
    p95_latency_ms: float | None = Field(None, gt=0)
    availability: float | None = Field(None, gt=0, le=1)


class HealthCheck(Spec):
    endpoint: str = Field(description="A URL, or a path on the tool's own host")
    timeout_ms: float = Field(5000, gt=0)
    body_regex: Annotated[str, AfterValidator(_check_regex)] | None = None
    interval: Duration = Field(30, gt=0)


class Fallback(Spec):
    tool: str | None = None
    cache: Duration | None = Field(None, gt=0, description="How long a cached result may be used as a fallback")
    value: Template = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give exactly one of tool, cache and value")
        return self


class OAuth(Spec):
    """OAuth 2.0 client credentials."""

    token_url: Url | None = Field(None, description="An OpenAPI document may name it instead")
    client_id: Text = Field(min_length=1)
    client_secret: Text = Field(min_length=1, repr=False)
    scopes: Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=str | list[str])] = Field([])


class Sandbox(Spec):
    memory_mb: int = Field(1024, ge=16, description="For each process")
    scratch_mb: int = Field(256, ge=1)
    read: list[str] = Field([], description="Further files and folders that the tool may read")


class Policy(Spec):
    """The rules for calling a tool, whatever its transport."""

    description: str = ""
    effect: Effect | None = None
    key: Template | None = None
    reconcile: str | None = None
    bind: dict[str, Template] = Field({})
    permission: str | None = None
    approval: Approval | None = None
    untrusted: bool = Field(False, description="Outsiders can write this tool's output, as with mail or web pages")
    after_untrusted: Literal["ask", "allow"] | None = Field(
        None,
        description="Whether a call needs approval once a model has read untrusted output. "
        "By default effects do, and so do reads that send their arguments outside",
    )
    group: str | None = None
    timeout: Duration | None = Field(None, gt=0)
    retries: int = Field(3, ge=0, le=100)
    concurrency: int | None = Field(None, ge=1, description="Calls in flight, in each process")
    polling: bool = Field(False, description="An agent may repeat the same call without being stopped for a loop")
    schemas: Schemas = Field(default_factory=Schemas, alias="schema")
    ok_when: Guard | None = None
    display: Template | None = None
    sla: Sla | None = None
    health_check: HealthCheck | None = None
    fallback: Fallback | None = None
    offline: Literal["fail", "wait"] = Field("fail", description="What a call does while its host cannot be reached")

    def policy_problems(self, has_tool: Callable[[str], bool], tools: Iterable[str]) -> Findings:
        fallback, approval = self.fallback or Fallback.model_construct(), self.approval or Approval.model_construct()
        for place, ref in ((("reconcile",), self.reconcile), (("fallback", "tool"), fallback.tool)):
            if ref and not has_tool(ref):
                yield place, unknown("tool", ref, tools)
        for key in ("key", "reconcile"):
            if self.effect == "read" and getattr(self, key) is not None:
                yield (key,), f"a read has no effect for {key} to protect"
        before_call = ("args", "run")
        yield from _unknown_names(("key",), self.key, before_call)
        yield from _unknown_names(("bind",), self.bind, before_call)
        yield from _unknown_names(("approval",), [approval.when, approval.message], before_call)
        yield from _unknown_names(("ok_when",), self.ok_when, (*before_call, "output"))
        yield from _unknown_names(("display",), self.display, (*before_call, "output"))
        yield from _unknown_names(("fallback", "value"), fallback.value, (*before_call, "error"))


def _unknown_names(place: tuple[str, ...], template: Any, names: tuple[str, ...]) -> Findings:
    for name in sorted({chain[0] for chain in references(template)} - set(names)):
        yield place, unknown("name", name, names)


class NamedTool(Policy):
    """Everything that a Python tool declares. Tool files have these keys too."""

    name: str = Field(pattern=NAME)
    version: Text | None = Field(None, pattern=VERSION)
    sandbox: Sandbox | None = None
    env: dict[str, Text] = Field({}, description="The variables that its process gets")

    @model_validator(mode="before")
    @classmethod
    def _expand_sandbox(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            sandbox = fields.get("sandbox", True if "command" in fields else None)
            if isinstance(sandbox, bool):
                return fields | {"sandbox": {} if sandbox else None}
        return fields

    @model_validator(mode="after")
    def _check_health_endpoint(self) -> Self:
        if self.health_check and not self.has_host and "://" not in self.health_check.endpoint:
            raise ValueError("this tool has no host of its own, so its health check needs a whole URL")
        self._require_host_to_wait_for(self)
        return self

    def _require_host_to_wait_for(self, policy: Policy) -> None:
        if policy.offline == "wait" and not self.has_host:
            if not (check := policy.health_check or self.health_check):
                raise ValueError('offline = "wait" needs a host: give this tool a health_check with a whole URL')
            check_url(check.endpoint)

    @property
    def has_host(self) -> bool:
        return False


class ToolSpec(NamedTool):
    endpoint: Url | None = None
    method: Annotated[
        Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"], BeforeValidator(lambda method: str(method).upper())
    ] = "POST"
    encoding: Literal["json", "form", "multipart"] = "json"
    headers: dict[HeaderName, Template] = Field({})
    auth: OAuth | None = None
    credentials: dict[str, Text] = Field(
        {}, repr=False, description="By the name of a security scheme: a key, a token, or USER:PASSWORD"
    )
    command: Command | None = None
    mcp: Command | None = Field(None, description="A server's URL, or the command that starts it")
    trusted: bool = Field(False, description="Trust the effects that the server declares for its tools")
    optional: bool = Field(False, description="Go on without the server when it is down")
    legacy: bool = Field(False, description="Speak the older protocol, even if the server knows the current one")
    a2a: Url | None = Field(None, description="The URL of an A2A agent, or of its card")
    openapi: FileDocument | None = None
    base_url: Url | None = None
    only: list[str] = Field(["*"], description="Names or globs of the tools to import")
    overrides: dict[str, Policy] = Field({}, description="For each name or glob, keys that replace this file's")
    _folder: str = "."

    @property
    def folder(self) -> str:
        """The folder of the tool's file, relative to the project."""
        return self._folder

    @property
    def has_host(self) -> bool:
        return bool(self.endpoint or self.openapi or self.a2a or self.mcp_url)

    @property
    def mcp_url(self) -> str | None:
        return self.mcp[0] if self.mcp and self.mcp[0].startswith(("http://", "https://")) else None

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind) is not None)

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        if isinstance(info.context, Origin):
            self._folder = info.context.folder
        if sum(getattr(self, kind) is not None for kind in KINDS) != 1:
            raise ValueError(f"give exactly one of {', '.join(KINDS)}")
        for key, kinds in _KINDS_BY_KEY.items():
            if key in self.model_fields_set and self.kind not in kinds:
                raise ValueError(f"{key} goes with {' or '.join(kinds)}, not with {self.kind}")
        if self.mcp and (references(self.headers) or (self.env if self.mcp_url else self.headers)):
            message = "an MCP server takes headers (with no templates) if it is a URL, and env if it is a command"
            raise ValueError(message)
        if self.auth and not self.has_host:
            raise ValueError("auth goes with an MCP server's URL, and not with a command")
        if self.auth and not (self.auth.token_url or self.openapi):
            raise ValueError("auth needs a token_url")
        if self.auth and "authorization" in map(str.lower, self.headers):
            raise ValueError("auth sets the header Authorization, so headers may not")
        for policy in self.overrides.values():
            self._require_host_to_wait_for(policy)
        return self

    def problems(self, known: Known) -> Findings:
        yield from self.policy_problems(known.has_tool, known.tools)
        yield from _unknown_names(("headers",), self.headers, ("args", "run"))
        for pattern, policy in self.overrides.items():
            found = policy.policy_problems(known.has_tool, known.tools)
            yield from ((("overrides", pattern, *place), message) for place, message in found)

    def warnings(self) -> Findings:
        if self.effect is None and self.kind in ("endpoint", "command") and self.method not in SAFE_METHODS:
            yield ("effect",), UNDECLARED_EFFECT
        components = (
            self.openapi.content.get("components") if self.openapi and isinstance(self.openapi.content, dict) else {}
        )
        schemes = components.get("securitySchemes") if isinstance(components, dict) else None
        if schemes and not (self.auth or self.credentials or self.headers or "?" in (self.base_url or "")):
            listed = ", ".join(map(str, schemes))
            yield ("openapi",), f"its document has security schemes ({listed}); give `credentials` or `auth` to use one"
