"""The `[models.NAME]` tables of hames.toml: providers, limits, prices, fallbacks and embedded llama.cpp options."""

from collections.abc import Mapping
from typing import Literal, Self, TypeAlias
from urllib.parse import urlsplit

from pydantic import ConfigDict, Field, field_validator, model_validator

from hames.definitions.base import Duration, HeaderName, HeaderValue, Spec, header_value
from hames.definitions.loading.locations import Findings
from hames.journal.values import JsonObject

Quantization: TypeAlias = Literal["q4_0", "q8_0", "f16"]
ProviderName: TypeAlias = Literal["openai", "local", "anthropic", "google", "openai-responses", "bedrock"]
OutputMode: TypeAlias = Literal["schema", "json", "prompt"]
OnOverflow: TypeAlias = Literal["fail", "truncate", "summarize"]

EMBEDDED_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
EMBEDDED_WINDOW = 8192
ASSUMED_WINDOW = 128_000


class LocalOptions(Spec):
    quantization: Quantization = Field("q4_0", description="For weights that Hames converts to GGUF")
    threads: int | None = Field(None, gt=0, description="By default half of the logical cores, at most 8")
    parallel: int = Field(1, gt=0, le=64, description="Requests answered at once, each with a whole context window")
    projector: str | None = Field(None, description="The mmproj GGUF that lets a GGUF model see pictures")
    speculative: Literal["ngram", "draft"] | None = Field(
        None, description="Guess tokens ahead, and check them at once"
    )
    draft: str | None = Field(None, description="The small model that guesses; it needs the same vocabulary")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.speculative == "draft") != (self.draft is not None):
            raise ValueError('speculative = "draft" and draft go together')
        return self


class Price(Spec):
    """Dollars for a million tokens."""

    input: float = Field(ge=0, allow_inf_nan=False)
    output: float = Field(ge=0, allow_inf_nan=False)
    cached_input: float | None = Field(None, ge=0, allow_inf_nan=False, description="By default, as for input")
    cache_write: float | None = Field(
        None, ge=0, allow_inf_nan=False, description="By default 1.25 times the input's for Claude, else the input's"
    )


class ModelSpec(Spec):
    model_config = ConfigDict(hide_input_in_errors=True)

    provider: ProviderName = "openai"
    model: str = Field(min_length=1)
    base_url: str | None = Field(None, repr=False)
    api_key: str | None = Field(None, repr=False)
    headers: dict[HeaderName, HeaderValue] = Field({}, repr=False)
    region: str | None = None
    context_window: int | None = Field(None, gt=0)
    rpm: int | None = Field(None, gt=0)
    tpm: int | None = Field(None, gt=0)
    fallback: str | None = None
    timeout: Duration = Field(600.0, gt=0)
    stall_timeout: Duration = Field(120.0, gt=0)
    retries: int = Field(3, ge=0, le=100)
    output_retries: int = Field(2, ge=0, le=100)
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False)
    max_tokens: int | None = Field(None, gt=0)
    stream: bool | None = None  # None means stream only when a client is watching.
    output_mode: OutputMode = "schema"
    tool_calls: Literal["native", "schema"] | None = None  # None means "schema" for the embedded model only.
    max_image_edge: int = Field(1568, ge=16, description="Pictures are scaled down to this many pixels a side")
    cache: bool | None = Field(None, description="Prompt caching on Claude and Bedrock; by default, in conversations")
    price: Price | None = None
    extra_body: JsonObject = Field({})
    local: LocalOptions = Field(default_factory=LocalOptions)

    @property
    def window(self) -> int:
        """The context window to plan for."""
        return self.context_window or (EMBEDDED_WINDOW if self.provider == "local" else ASSUMED_WINDOW)

    @property
    def thinking_tokens(self) -> int:
        """The budget for Claude's extended thinking, which counts toward a reply's `max_tokens`."""
        thinking = self.extra_body.get("thinking")
        budget = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
        return budget if isinstance(budget, int) else 0

    @model_validator(mode="before")
    @classmethod
    def _default_to_the_embedded_model(cls, entry: object) -> object:
        if isinstance(entry, dict) and entry.get("provider") == "local":
            return {"model": EMBEDDED_MODEL} | entry
        return entry

    @field_validator("base_url")
    @classmethod
    def _check_url(cls, url: str | None) -> str | None:
        if url is not None:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("must be an http or https URL, such as http://127.0.0.1:8000/v1")
            if parts.username is not None:
                raise ValueError("must hold no user or password; use api_key or headers")
        return url

    @field_validator("api_key")
    @classmethod
    def _check_key(cls, key: str | None) -> str | None:
        return header_value(key or "") or None

    @model_validator(mode="after")
    def _check_provider_keys(self) -> Self:
        if self.provider == "local" and self.base_url:
            raise ValueError('the embedded model has no base_url; for a server of your own, set provider = "openai"')
        return self


def fallback_problems(entries: Mapping[str, ModelSpec]) -> Findings:
    """Report each `fallback` that names an unknown model or forms a cycle."""
    for name, spec in entries.items():
        if spec.fallback is not None and spec.fallback not in entries:
            yield ("models", name, "fallback"), f"unknown model {spec.fallback!r}; there are {', '.join(entries)}"
        chain = fallback_chain(entries, name)
        if entries[chain[-1]].fallback == name:
            yield ("models", name, "fallback"), f"the fallbacks form a circle: {' -> '.join([*chain, name])}"


def fallback_chain(entries: Mapping[str, ModelSpec], first: str) -> list[str]:
    chain = [first]
    while (following := entries[chain[-1]].fallback) and following in entries and following not in chain:
        chain.append(following)
    return chain
