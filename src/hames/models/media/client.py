"""Sends one request to an OpenAI-style audio or embedding endpoint."""

from collections.abc import Mapping

import aiohttp

from hames.clock import Clock
from hames.definitions.models import ModelSpec
from hames.journal.values import File, Json
from hames.models.failures import failure, refusal
from hames.models.provider import CONNECT_TIMEOUT_S
from hames.models.providers.chat import endpoint, headers_for, proxy_for, read_body

MAX_REPLY_BYTES = 100 * 2**20


async def post(spec: ModelSpec, embedded_url: str | None, path: str, fields: Mapping[str, Json], clock: Clock) -> bytes:
    """Return the reply's body. The fields are sent as JSON, or as a form if one of them is a file."""
    url = endpoint(embedded_url or spec.base_url, path)
    has_file = any(isinstance(value, File) for value in fields.values())
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_S)) as session,
            session.post(
                url,
                data=_form(fields) if has_file else aiohttp.JsonPayload(fields),
                headers=headers_for(spec),
                proxy=None if embedded_url else proxy_for(url),
                allow_redirects=False,
            ) as response,
        ):
            body = await read_body(response, MAX_REPLY_BYTES)
    except (aiohttp.ClientError, OSError) as error:
        # The error's own text is not used, because it may contain the URL's query.
        place = "the embedded server" if embedded_url else url.with_query(None)
        raise failure("unreachable", f"no reply from {place}: {type(error).__name__}") from None
    if response.status >= 300:
        raise refusal(response.status, body.decode(errors="replace"), response.headers, clock.now())
    return body


def _form(fields: Mapping[str, Json]) -> aiohttp.FormData:
    form = aiohttp.FormData()
    for name, value in fields.items():
        if isinstance(value, File):
            extension = value.name.rpartition(".")[2]  # Servers need only the extension of the name.
            form.add_field(name, value.data, filename=f"audio.{extension}", content_type=value.content_type)
        else:
            form.add_field(name, str(value))
    return form
