"""The state of one model in this process: its provider, its limits, and what earlier calls revealed about it."""

import contextlib
import hashlib
from dataclasses import replace

from hames.definitions.models import ModelSpec
from hames.errors import ModelError
from hames.journal.secrets import Secrets
from hames.journal.values import JsonObject, Usage, encode
from hames.kernel.host import Host
from hames.models.breaker import ModelBreaker
from hames.models.limits import RateLimiter
from hames.models.prices import Pricer, find_pricer
from hames.models.provider import Completion, Dialect, ProviderClient, Request, first_dialect
from hames.models.quirks import has_open_part
from hames.models.tokens import estimate, estimate_request
from hames.slots import FairSlots

MAX_DIALECTS = 256
MAX_PRICED_MODELS = 256
FIRST_OUTPUT_GUESS = 256


class ModelEndpoint:
    def __init__(self, host: Host, name: str, spec: ModelSpec, provider: ProviderClient) -> None:
        self.name = name
        self.spec = spec
        self.provider = provider
        self.origin = _digest(spec.provider, spec.base_url, spec.model)  # Tags this model's `private` data.
        self.secrets = Secrets({"api_key": spec.api_key or ""} | _credentials(spec.headers))
        account = _digest(self.origin, spec.api_key, spec.headers, spec.region)
        self.breaker = ModelBreaker(host, account, name)
        self.limiter = RateLimiter(host, account, spec) if spec.rpm or spec.tpm else None
        # The embedded server handles few requests at once, and time in the queue must not count toward a timeout.
        self._slots = FairSlots(spec.local.parallel) if spec.provider == "local" else None
        self.pricer: Pricer | None = None
        self._priced = False
        self._pricers: dict[str | None, Pricer | None] = {}  # For the other models that replies have named.
        self._first_dialect = first_dialect(spec)
        self._dialects: dict[bytes, Dialect] = {}  # Keyed by output schema, since a server may refuse only some.
        self._uncounted_tokens = 0  # How far the last prompt exceeded its estimate, for example by a chat template.
        self._usual_output_tokens: int | None = None

    def labels(self) -> JsonObject:
        return {"entry": self.name, "provider": self.spec.provider, "model": self.spec.model}

    def slot_for(self, tenant: str) -> contextlib.AbstractAsyncContextManager[None]:
        return self._slots.held_by(tenant) if self._slots else contextlib.nullcontext()

    async def look_up_price(self) -> None:
        if not self._priced:
            self.pricer = await find_pricer(self.spec)
            self._priced = True

    async def look_up_price_of(self, named: str | None) -> None:
        """An entry may name a deployment or an alias, while a reply names the model that is billed."""
        if self.spec.price or not named or named == self.spec.model or self.spec.provider == "local":
            return
        if named not in self._pricers and len(self._pricers) < MAX_PRICED_MODELS:
            self._pricers[named] = await find_pricer(self.spec.model_copy(update={"model": named}))
        # Later calls reserve at this price. An entry with none stays so, or a budget would work only in a warm process.
        self.pricer = self.pricer and (self._pricers.get(named) or self.pricer)

    def dialect(self, schema: JsonObject | None) -> Dialect:
        first = self._first_dialect
        if self._dialects and (known := self._dialects.get(encode(schema))):
            return known
        if "closed_outputs" in first.quirks and first.output_mode == "schema" and has_open_part(schema):
            return replace(first, output_mode="prompt")
        return first

    def remember(self, schema: JsonObject | None, dialect: Dialect) -> None:
        if dialect is not self._first_dialect and len(self._dialects) < MAX_DIALECTS:
            self._dialects[encode(schema)] = dialect

    def expected_input(self, estimated: int) -> int:
        return estimated + self._uncounted_tokens

    def expected_output(self, max_tokens: int | None) -> int:
        return max_tokens or self._usual_output_tokens or FIRST_OUTPUT_GUESS

    def highest_cost(self, input_tokens: int, output_tokens: int) -> float | None:
        """The dollars for a call that reads nothing from the cache, and writes all that it may."""
        if self.pricer is None:
            return None
        may_write = "explicit_cache" in self._first_dialect.quirks and self.spec.cache is not False
        for_an_hour = b'"ttl":"1h"' in encode(self.spec.extra_body)
        writes = {0, input_tokens * (may_write or for_an_hour)}
        return max(self.pricer(input_tokens, output_tokens, 0, each, each * for_an_hour) for each in writes)

    def learn(self, estimated: int, usage: Usage) -> None:
        # The correction is capped, so that one unusual prompt cannot make all later prompts look huge.
        self._uncounted_tokens = min(max(usage.input_tokens - estimated, 0), 1000)
        self._usual_output_tokens = (usage.output_tokens + 3 * (self._usual_output_tokens or usage.output_tokens)) // 4

    def usage_of(self, request: Request, completion: Completion) -> Usage:
        """Estimate the counts that the server did not report, so that budgets still apply."""
        tokens_in, tokens_out = completion.input_tokens, completion.output_tokens
        if tokens_in is None or not (tokens_in or tokens_out):
            tokens_in, tokens_out = estimate_request(request.messages, request.tools), tokens_out or None
        if tokens_out is None:
            written = estimate(completion.text) + sum(estimate(call.arguments) for call in completion.calls)
            tokens_out = min(written, request.max_tokens or written)
        usd, cached = completion.usd, min(completion.cached_tokens, tokens_in)
        written = min(completion.cache_write_tokens, tokens_in - cached)
        pricer = self._pricers.get(completion.model) or self.pricer
        if pricer and (usd is None or self.spec.price):
            usd = pricer(tokens_in, tokens_out, cached, written, min(completion.hour_write_tokens, written))
        return Usage(tokens_in, tokens_out, usd, cached, written, min(completion.reasoning_tokens, tokens_out))

    def masked(self, error: ModelError) -> ModelError:
        error.message = self.secrets.redact(error.message)
        error.args = (error.message,)
        return error


def _credentials(headers: dict[str, str]) -> dict[str, str]:
    marks = ("auth", "key", "token", "secret", "cookie")
    return {name: value.rpartition(" ")[2] for name, value in headers.items() if any(m in name.lower() for m in marks)}


def _digest(*parts: object) -> str:
    return hashlib.sha256(encode(parts)).hexdigest()[:16]
