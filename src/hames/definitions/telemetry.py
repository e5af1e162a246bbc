"""The [telemetry] and [alerts] sections of hames.toml."""

import re
from typing import Annotated, Literal, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field

from hames.definitions.base import Duration, HeaderName, HeaderValue, Spec, as_list
from hames.definitions.documents import Findings
from hames.definitions.tool_settings import SmtpSettings
from hames.definitions.tools import Url

Severity: TypeAlias = Literal["info", "warning", "error", "critical"]


def _check_address(address: str) -> str:
    if not re.fullmatch(r"[^@\s,<>]+@[\w.-]+", address):
        raise ValueError(f"{address!r} is not one email address; give several as a list")
    return address


Rate: TypeAlias = Annotated[float, Field(ge=0, le=1)]
Addresses: TypeAlias = Annotated[
    list[Annotated[str, AfterValidator(_check_address)]],
    BeforeValidator(as_list, json_schema_input_type=str | list[str]),
]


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
    repeat_after: Duration = Field(3600, description="The same alert is sent no more often, unless it was resolved")

    def problems(self, smtp: SmtpSettings) -> Findings:
        if self.email and not (smtp.host or smtp.outbox):
            yield ("alerts", "email"), "to send email, set host or outbox under [smtp]"
