"""Posting to an address from hames.toml: a trace receiver or a webhook."""

from collections.abc import Mapping

import aiohttp

from hames.clock import Clock
from hames.errors import HamesError

TIMEOUT_S = 10
PAUSES_S = (0.25, 1, 4)
_PASSING = (408, 429, 500, 502, 503, 504)


class NotDelivered(HamesError):
    """Its message holds no URL, since a webhook's is a secret."""

    code = "not_delivered"


class Poster:
    def __init__(self, clock: Clock, url: str, headers: Mapping[str, str]) -> None:
        self._clock = clock
        self._url = url
        self._headers = headers
        self._session: aiohttp.ClientSession | None = None
        self._hurried = False

    async def post(self, body: bytes) -> None:
        for pause_s in PAUSES_S:
            try:
                return await self._post_once(body)
            except NotDelivered as error:
                if not error.details.get("passing") or self._hurried:
                    raise
            await self._clock.sleep(pause_s)
        return await self._post_once(body)

    def hurry(self) -> None:
        """The process wants to exit, so a receiver that is down is not waited for."""
        self._hurried = True

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _post_once(self, body: bytes) -> None:
        self._session = self._session or aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(TIMEOUT_S))
        try:
            async with self._session.post(self._url, data=body, headers=self._headers, allow_redirects=False) as reply:
                status = reply.status
        except (aiohttp.ClientError, OSError) as error:
            raise NotDelivered(f"it is out of reach ({type(error).__name__})", details={"passing": True}) from None
        if status >= 300:
            raise NotDelivered(f"it answered with HTTP {status}", details={"passing": status in _PASSING})
