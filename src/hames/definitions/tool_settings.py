"""The [tools], [egress] and [smtp] sections of hames.toml."""

from typing import Literal, Self

from pydantic import Field, model_validator

from hames.definitions.base import Duration, Spec


class ToolSettings(Spec):
    timeout: Duration = Field(60, gt=0, description="For each attempt, unless a tool or a task says otherwise")
    max_reply_bytes: int = Field(10 * 2**20, gt=0, le=32 * 2**20)
    concurrency: int = Field(256, ge=1, description="Calls in flight to one tool, in each process")
    blocking_concurrency: int = Field(64, ge=1, description="The same, where a call takes a thread or a process")
    window: Duration = Field(10, gt=0, description="The breaker judges calls in windows at least this long")
    window_calls: int = Field(5, ge=1, description="A window stays open until it has this many calls")
    slow_windows: int = Field(3, ge=1, description="Windows in a row over the p95 that degrade a tool")
    min_failures: int = Field(5, ge=1, description="Fewer failures in a window never degrade a tool")
    trial_interval: Duration = Field(5, gt=0, description="The pause between trial calls to a degraded tool")
    trials: int = Field(2, ge=1, description="Good trial calls in a row that bring a tool back")
    health_failures: int = Field(5, ge=1, description="Failed health checks in a row that take a tool down")


class EgressSettings(Spec):
    allow: list[str] = Field([], description="Private hosts, globs of hosts or networks that a URL from data may name")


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
