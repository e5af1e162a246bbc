"""Calls an embedding or reranking model outside any step. The entry's timeout, retries and rate limits apply."""

from collections.abc import Callable
from typing import TypeVar

from hames.errors import ModelError
from hames.journal.secrets import shorten
from hames.journal.values import JsonObject
from hames.kernel.host import Host
from hames.models.failures import MALFORMED, failure
from hames.models.pipeline import ModelPipeline
from hames.models.tokens import estimate
from hames.retries import pause_after, retry

T = TypeVar("T")

SERVER_PATIENCE_S = 10


def patience_s(models: ModelPipeline, entry: str) -> float | None:
    """How long a search waits for this model. An embedded one may still be downloading, and reports its progress."""
    return None if models.router.spec(entry).provider == "local" else SERVER_PATIENCE_S


async def post_to_model(
    host: Host, models: ModelPipeline, entry: str, path: str, fields: JsonObject, read: Callable[[bytes], T]
) -> T:
    from hames.models.media.client import post  # Importing aiohttp would slow every command down.

    endpoint = models.router.chain(entry, "text embedding")[0]
    spec = endpoint.spec

    async def send() -> T:
        url = await models.router.embedded_url(spec, "text embedding")
        if endpoint.limiter:
            await endpoint.limiter.admit(estimate(fields))
        try:
            async with host.clock.timeout(spec.timeout):
                reply = await post(spec, url, path, {"model": spec.model} | fields, host.clock)
        except TimeoutError:
            raise failure("timeout", f"no reply within {spec.timeout:g} s") from None
        try:
            return read(reply)
        except MALFORMED:
            raise failure(
                "bad_reply", f"its reply is malformed: {shorten(reply.decode(errors='replace'), 200)!r}"
            ) from None

    async def pause(error: Exception, failures: int) -> None:
        assert isinstance(error, ModelError)
        await host.clock.sleep(pause_after(error, failures, host.random))

    try:
        return await retry(send, spec.retries, pause, lambda error: isinstance(error, ModelError) and error.retryable)
    except ModelError as error:
        raise endpoint.masked(error) from None
