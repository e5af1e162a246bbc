"""The device's side of syncing. A run is marked as sent only once the server has stored it, so a crash loses none."""

import hashlib
import logging
import os
from collections.abc import Container
from dataclasses import dataclass, field

import aiohttp

from hames.clock import Clock
from hames.definitions.proxies import proxy_for
from hames.definitions.settings import SyncSettings
from hames.errors import HamesError, UsageError
from hames.journal.values import JsonObject, encode
from hames.store.store import Store
from hames.sync.bundles import MEDIA_TYPE, pack

RESEND_REFUSED_AFTER_S = 3600
_RUN_REFUSED_STATUSES = (400, 409, 413)
_TIMEOUT = aiohttp.ClientTimeout(total=3600, sock_connect=10, sock_read=120)

log = logging.getLogger("hames.sync")


class Interrupted(HamesError):
    """No run can be sent for now."""

    code = "server_unavailable"


@dataclass(slots=True)
class Report:
    sent: int = 0
    refused: dict[str, str] = field(default_factory=dict)  # The reason for each refusal, by the run's id.


async def send_finished_runs(
    store: Store, settings: SyncSettings, *, again: bool = False, skipping: Container[str] = (), proxy: bool = False
) -> Report:
    """With `again`, also resend runs that the server has acknowledged. A refused run does not stop the others."""
    url, report = f"{settings.url.rstrip('/')}/v1/sync", Report()
    async with aiohttp.ClientSession(
        headers=_authorization(settings), timeout=_TIMEOUT, proxy=proxy_for(url) if proxy else None
    ) as session:
        server = await _request(session, url)
        target = hashlib.sha256(encode([url, server["tenant"]])).hexdigest()[:32]
        async for page in store.synced_runs.to_send(target, again=again):
            for run in (run for run in page if run.tenant == settings.tenant and run.id not in skipping):
                try:
                    if packed := await pack(store, run, server["max_bytes"]):
                        await _request(session, url, packed)
                        await store.synced_runs.mark_sent(run, target)
                        report.sent += 1
                except Interrupted:
                    raise
                except HamesError as error:
                    report.refused[run.id] = error.message
    return report


async def keep_sending(store: Store, settings: SyncSettings, clock: Clock, *, proxy: bool = False) -> None:
    """Send finished runs at every interval. It is safe for several workers to do this at once."""
    refused: dict[str, float] = {}  # When to send each refused run again, by its id.
    last_error_code = None
    while True:
        refused = {id: again_at for id, again_at in refused.items() if again_at > clock.now()}
        try:
            report, last_error_code = await send_finished_runs(store, settings, skipping=refused, proxy=proxy), None
        except HamesError as error:
            if error.code != last_error_code:  # Outages are routine on a device, so log each only once.
                log.warning("runs are not being synced: %s", error.message)
            last_error_code = error.code
        else:
            refused |= dict.fromkeys(report.refused, clock.now() + RESEND_REFUSED_AFTER_S)
            for id, reason in report.refused.items():
                message = f"run {id} was not synced: {reason}"
                log.warning("%s", message)
                store.notifications.alert("sync_refused", "warning", "sync", message)
        await clock.sleep(settings.interval)


def _authorization(settings: SyncSettings) -> dict[str, str]:
    key = (settings.key or os.environ.get("HAMES_KEY", "")).strip()
    if not (key and key.isascii() and key.isprintable()):
        raise UsageError("sync needs a key in HAMES_KEY, of a role with the permission runs:sync", code="unauthorized")
    return {"Authorization": f"Bearer {key}"}


async def _request(session: aiohttp.ClientSession, url: str, bundle: bytes | None = None) -> JsonObject:
    method, body = ("POST", aiohttp.BytesPayload(bundle, content_type=MEDIA_TYPE)) if bundle else ("GET", None)
    try:
        async with session.request(method, url, data=body, allow_redirects=False) as reply:
            is_json = reply.content_type in ("application/json", "application/problem+json")
            answer = await reply.json(content_type=None) if is_json else None
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise Interrupted(f"cannot reach {url}: {str(error) or type(error).__name__}") from None
    answer = answer if isinstance(answer, dict) else {}
    if reply.status == 200 and answer.keys() >= ({"id"} if bundle else {"tenant", "max_bytes"}):
        return answer
    kind = UsageError if bundle and reply.status in _RUN_REFUSED_STATUSES else Interrupted
    detail = answer.get("detail", "it is not the answer of a Hames server")
    raise kind(f"{url} answered {reply.status}: {detail}", code=answer.get("code"))
