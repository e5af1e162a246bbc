"""Follows a run for a request, which may have to end before the run does."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, suppress

from fastapi import Request

from hames.runs.following import Follower, Update
from hames.server.state import ServerState
from hames.store.records import RunRecord

QUIET_S = 15.0
MAX_WAIT_S = 300
UNFOLLOWED_S = 3.0  # For this long, nothing notices that a waiting client has left.


class Watch:
    """A watch counts towards its tenant's limit of streams until `cleanup` closes."""

    def __init__(self, server: ServerState, request: Request, cleanup: ExitStack) -> None:
        cleanup.enter_context(server.pressure.stream(request.state.caller.tenant))
        self._server = server
        self._request = request
        self._cleanup = cleanup

    def follow(self, run: RunRecord, after_seq: int = -1, *, live: bool = True) -> Follower:
        return self._cleanup.enter_context(
            Follower(self._server.engine, run, advance=False, live=live, after_seq=after_seq)
        )

    async def updates(self, follower: Follower) -> AsyncIterator[tuple[Update, bool]]:
        """Yield (update, keep-alive is due) until the client leaves, its key is revoked or the server stops."""
        loop = asyncio.get_running_loop()
        checked_at = loop.time()
        while True:
            update = await follower.next_update()
            if closing := self._server.closing:
                update = update._replace(run=await follower.refresh())
            if update.is_poll and await self._request.is_disconnected():
                return
            if keep_alive := loop.time() - checked_at >= QUIET_S:
                checked_at = loop.time()
                if await self._is_revoked():
                    return
            yield update, keep_alive
            if closing:
                return

    async def _is_revoked(self) -> bool:
        """A minted key that expires ends no stream, since a page could not know when to open it again."""
        key = self._request.state.caller.key
        return key is not None and await self._server.engine.store.keys.with_id(key) is None

    async def until_rest(self, run: RunRecord, limit_s: float) -> Follower:
        """Return when the run has ended or needs someone, or after `limit_s`."""
        deadline = asyncio.get_running_loop().time() + limit_s
        if task := self._server.engine.worker.advancing(run.uid):
            # Most runs end soon in this process. Following one would read its row after each of its commits.
            await asyncio.wait([task], timeout=min(limit_s, UNFOLLOWED_S))
        follower = self.follow(run, live=False)
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                async for _ in self.updates(follower):
                    if await follower.is_at_rest():
                        return follower
        await follower.refresh()
        return follower
