"""Applies the egress policy to the addresses that a name resolves to."""

import socket

from aiohttp.abc import ResolveResult
from aiohttp.resolver import ThreadedResolver

from hames.tools.transports.egress import EgressPolicy, denied


class GuardedResolver(ThreadedResolver):
    """Checks the addresses that are really connected to, so a name cannot pass a check and then resolve elsewhere."""

    def __init__(self, policy: EgressPolicy) -> None:
        super().__init__()
        self._policy = policy

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await super().resolve(host, port, family)
        permitted = [result for result in found if self._policy.permits(host, result["host"])]
        if not permitted:
            raise denied(host)
        return permitted
