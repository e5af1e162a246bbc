"""What tokens cost: by the entry's `price`, or else by genai-prices. An unknown model has no price, not one of 0."""

import asyncio
import functools
import importlib.util
import re
from collections.abc import Callable
from typing import TypeAlias
from urllib.parse import urlsplit

from hames.definitions.models import ModelSpec, Price

Pricer: TypeAlias = Callable[[int, int, int, int], float]  # of input, output, cached and cache-write tokens

_PROVIDER_IDS = {"anthropic": "anthropic", "google": "google", "bedrock": "aws"}
_VENDOR_MODEL = re.compile(r"gpt-\d|o\d|chatgpt|claude|gemini|grok|deepseek-(chat|reasoner)", re.IGNORECASE)
_OWN_HOST = re.compile(r"[\d.]+|.*:.*|[^.]+|.*\.(local|internal)")


async def find_pricer(spec: ModelSpec) -> Pricer | None:
    if spec.price:
        return functools.partial(_by_entry, spec.price)
    if spec.provider == "local":
        return functools.partial(_by_entry, Price(input=0, output=0))
    # An open model on one's own server costs nothing like a vendor's, and the list takes a second to load.
    is_own = _OWN_HOST.fullmatch(urlsplit(spec.base_url or "").hostname or "") and not _VENDOR_MODEL.match(spec.model)
    if (is_own and spec.provider not in _PROVIDER_IDS) or not _has_price_list():
        return None
    return await asyncio.to_thread(_listed, spec)


def how_to_price() -> str:
    advice = "set price = {input = ..., output = ...} in its entry, in dollars for a million tokens"
    return advice if _has_price_list() else f"{advice}, or install the 'providers' extra for the prices of known models"


def _has_price_list() -> bool:
    return importlib.util.find_spec("genai_prices") is not None


def _by_entry(price: Price, input_tokens: int, output_tokens: int, cached_tokens: int, _: int) -> float:
    discount = 0.0 if price.cached_input is None else (price.input - price.cached_input) * cached_tokens
    return (price.input * input_tokens - discount + price.output * output_tokens) / 1e6


def _listed(spec: ModelSpec) -> Pricer | None:
    from genai_prices import Usage, data_snapshot

    for provider_id, url in ((_PROVIDER_IDS.get(spec.provider), spec.base_url), (None, None)):
        try:
            provider, model = data_snapshot.get_snapshot().find_provider_model(spec.model, None, provider_id, url)
            break
        except LookupError:
            continue
    else:
        return None

    def price(input_tokens: int, output_tokens: int, cached_tokens: int, written_tokens: int) -> float:
        usage = Usage(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cache_read_tokens=cached_tokens,
            cache_write_tokens=min(written_tokens, input_tokens - cached_tokens),
        )
        return float(model.calc_price(usage, provider).total_price)

    return price
