"""Posts to a URL from hames.toml, such as a trace receiver or a webhook, with retries."""

from collections.abc import Mapping

import aiohttp

from hames.clock import Clock
from hames.definitions.proxies import proxy_for
from hames.errors import HamesError
from hames.retries import FOR_TELEMETRY, retry

TIMEOUT_S = 10
RETRIES = 3
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class NotDelivered(HamesError):
    """The message never includes the URL, because a webhook's URL is a secret."""

    code = "not_delivered"


class Poster:
    def __init__(self, clock: Clock, url: str, headers: Mapping[str, str], proxy: bool = False) -> None:
        self._proxy = proxy_for(url) if proxy else None
        self._clock = clock
        self._url = url
        self._headers = headers
        self._session: aiohttp.ClientSession | None = None
        self.is_closing = False  # Once the process is exiting, a failed post is not retried.

    async def post(self, body: bytes) -> None:
        await retry(
            lambda: self._post_once(body),
            RETRIES,
            lambda _, failures: self._clock.sleep(FOR_TELEMETRY.pause_s(failures)),
            when=lambda error: isinstance(error, NotDelivered) and error.details["passing"] and not self.is_closing,
        )

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _post_once(self, body: bytes) -> None:
        self._session = self._session or aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(TIMEOUT_S), proxy=self._proxy
        )
        try:
            async with self._session.post(self._url, data=body, headers=self._headers, allow_redirects=False) as reply:
                status = reply.status
        except (aiohttp.ClientError, OSError) as error:
            raise NotDelivered(f"it is out of reach ({type(error).__name__})", details={"passing": True}) from None
        if status >= 300:
            raise NotDelivered(f"it answered with HTTP {status}", details={"passing": status in _TRANSIENT_STATUSES})
