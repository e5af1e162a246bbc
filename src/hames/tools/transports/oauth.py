"""Access tokens by OAuth 2.0's client credentials grant. They are kept in memory, and never recorded."""

import asyncio
import base64
import json
import math
import re
import time
from collections.abc import Awaitable, Callable
from typing import TypeAlias
from urllib.parse import quote_plus, urlencode

from hames.definitions.tools import OAuth
from hames.errors import HamesError, OutcomeUnknown, StepError, ToolError

# It posts a body with these headers to a URL, and returns the body of a 2xx reply.
Post: TypeAlias = Callable[[str, dict[str, str], bytes], Awaitable[bytes]]

RENEW_BEFORE_S = 30
_TOKEN = re.compile(r"[!-~]+")


class TokenSource:
    """All calls with the same credentials share a token, and only one of them fetches the next."""

    def __init__(self, auth: OAuth, post: Post) -> None:
        self._auth = auth
        self._post = post
        self._fetching = asyncio.Lock()
        self._token: str | None = None
        self._renew_at = 0.0
        self._sends_basic = True

    async def token(self, refused: str | None = None) -> str:
        """`refused` is a token that got a 401. Any failure is a `ToolError`, since the tool has not been called."""
        async with self._fetching:
            if self._token is None or self._token == refused or time.time() >= self._renew_at:
                self._token = None
                try:
                    self._token = await self._fetch()
                except HamesError as error:
                    may_pass = isinstance(error, OutcomeUnknown) or (isinstance(error, StepError) and error.retryable)
                    raise ToolError(
                        f"could not get an access token: {error.message}", code="auth_failed", retryable=may_pass
                    ) from None
            return self._token

    async def _fetch(self) -> str:
        asked_at = time.time()
        try:
            body = await self._request(basic=self._sends_basic)
        except ToolError as error:
            if error.details.get("status") not in (400, 401, 403):
                raise
            # The standard has the credentials in a header, and some servers read them only from the form.
            body = await self._request(basic=not self._sends_basic)
            self._sends_basic = not self._sends_basic
        try:
            reply = json.loads(body)
            token: str = reply["access_token"]
            lasts_s = math.inf if reply.get("expires_in") is None else float(reply["expires_in"])
            if not _TOKEN.fullmatch(token):
                raise ValueError
        except (ValueError, LookupError, TypeError):
            raise ToolError("the token server's reply holds no usable access_token") from None
        self._renew_at = asked_at + lasts_s - min(RENEW_BEFORE_S, lasts_s / 10)
        return token

    async def _request(self, *, basic: bool) -> bytes:
        auth = self._auth
        form = {"grant_type": "client_credentials"} | ({"scope": " ".join(auth.scopes)} if auth.scopes else {})
        headers = {"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"}
        if basic:
            pair = f"{quote_plus(auth.client_id)}:{quote_plus(auth.client_secret)}"
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        else:
            form |= {"client_id": auth.client_id, "client_secret": auth.client_secret}
        return await self._post(auth.token_url or "", headers, urlencode(form).encode())
