"""Sends the notifications of `[[notify]]` from the store's outbox, at least once.

- A notice is committed with its event, so a crash cannot lose it. It is deleted when its URL answers with a 2xx.
- A process claims a notice before it sends it, so many processes can share the outbox.
- A process that advances every run sends every notice. Any other begins to send once it has caused one.
- Each URL has a sender of its own, so one that hangs holds up no other.
"""

import asyncio
import contextlib
import hashlib
import html
import json
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING
from urllib.parse import quote, urlsplit

from hames.clock import iso_time, retry_after_s
from hames.definitions.proxies import proxy_for
from hames.definitions.settings import Settings
from hames.definitions.templates.engine import as_text
from hames.definitions.webhooks import NotifySpec
from hames.evals.results import is_trial
from hames.journal.events import Event, Kind
from hames.journal.secrets import shorten
from hames.journal.summary import describe_error, describe_wait
from hames.journal.values import JsonObject
from hames.kernel.host import Host
from hames.retries import Backoff
from hames.runtime.catalog import TRIAL
from hames.runtime.signatures import standard_headers
from hames.store.records import RunRecord
from hames.store.tables.notices import CAUSES, Notice, Notices, occasion_of

if TYPE_CHECKING:
    import aiohttp

TIMEOUT_S = 10
CLAIM_S = 15  # It outlasts the timeout, so two live processes do not send the same notice.
POLL_S = 1
AT_ONCE = 32
BACKOFF = Backoff(1, 3600)
GIVE_UP_AFTER_S = 3 * 86400
LAST_SENDS_S = 3
MAX_SLACK_DATA_CHARS = 1500
_HEADLINES = {
    "approval": "needs an approval",
    "question": "has a question",
    "blocked": "is blocked",
    "failed": "failed",
    "succeeded": "succeeded",
}

log = logging.getLogger("hames.notify")


class Notifier:
    def __init__(self, host: Host, settings: Settings, takes_all: Callable[[], bool]) -> None:
        specs = [] if settings.for_replay else settings.notify
        self._host = host
        self._notices = Notices(host.store.database, host.store.commits)
        self._subscriptions = [(_target_of(spec), spec) for spec in specs]
        self._public_url = settings.server.public_url
        self.set_address(settings.server.host, settings.server.port)
        self._takes_all = takes_all
        self._proxy = settings.egress.proxy
        self._has_caused_one = False
        self._closing = False
        self._session: aiohttp.ClientSession | None = None
        self._woken = {target: asyncio.Event() for target, _ in self._subscriptions}
        self._senders = [asyncio.create_task(self._keep_sending(*each)) for each in dict(self._subscriptions).items()]
        if specs:
            host.store.journals.subscribers = self._subscribers
            host.observers.append(self._observe)

    def set_address(self, host: str, port: int) -> None:
        """Say where the server listens. Links lead there, unless there is a `public_url`."""
        self._own_url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    async def close(self) -> None:
        """Give what is due a moment to go out. What is left stays in the store for the next worker."""
        self._closing = True
        for woken in self._woken.values():
            woken.set()
        if self._senders:
            await asyncio.wait(self._senders, timeout=LAST_SENDS_S)
            for sender in self._senders:
                sender.cancel()
            await asyncio.wait(self._senders)
        if self._session:
            await self._session.close()

    def _subscribers(self, run: RunRecord, occasion: str) -> set[str]:
        if is_trial(run) or run.kind == TRIAL.kind:
            return set()
        return {target for target, spec in self._subscriptions if occasion in spec.on}

    def _observe(self, run: RunRecord, events: list[Event]) -> None:
        for event in events:
            if event.kind in CAUSES:
                for target in self._subscribers(run, occasion_of(event.kind, event.data)):
                    self._has_caused_one = True
                    self._woken[target].set()

    async def _keep_sending(self, target: str, spec: NotifySpec) -> None:
        woken = self._woken[target]
        while True:
            woken.clear()
            is_last_round, pause_s = self._closing, float(POLL_S)
            if self._has_caused_one or self._takes_all():
                try:
                    pause_s = await self._send_due(target, spec)
                except Exception:
                    log.exception("could not send notifications")
            if is_last_round:
                return
            with contextlib.suppress(TimeoutError):
                async with self._host.clock.timeout(pause_s):
                    await woken.wait()

    async def _send_due(self, target: str, spec: NotifySpec) -> float:
        """Returns how long to pause before looking again."""
        clock = self._host.clock
        while (due_at := await self._notices.next_due_at(target)) is not None and due_at <= clock.now():
            again_at = clock.now() + CLAIM_S - self._host.random.random() / 10  # No two claims may have the same.
            if not (claimed := await self._notices.claim(target, clock.now(), again_at, AT_ONCE)):
                return POLL_S
            await asyncio.gather(*(self._send(notice, spec) for notice in claimed))
        return POLL_S if due_at is None else min(due_at - clock.now(), POLL_S)

    async def _send(self, notice: Notice, spec: NotifySpec) -> None:
        store, now = self._host.store, self._host.clock.now()
        runs = await store.runs.by_uids([notice.run])
        if not runs:  # The run was erased a moment ago, and its notices with it.
            return
        try:
            failure, asked_pause_s = await self._post(notice, spec, await self._body(runs[0], notice.seq, spec))
        except Exception as error:  # Its message may hold the URL, which is a secret.
            failure, asked_pause_s = type(error).__name__, 0
        if failure is None:
            await self._notices.remove(notice)
            return
        message = f"could not notify {urlsplit(spec.url).hostname} about run {runs[0].id}: {failure}"
        if now - notice.created_at >= GIVE_UP_AFTER_S:
            log.error("%s; given up after %d attempts", message, notice.attempts)
            store.notifications.alert("notification_failed", "error", "notify", message)
            await self._notices.remove(notice)
        else:
            log.warning("%s; it will be tried again", message)
            pause_s = max(BACKOFF.pause_s(notice.attempts) * self._host.random.uniform(0.5, 1), asked_pause_s)
            await self._notices.postpone(notice, self._host.clock.now() + min(pause_s, BACKOFF.longest_s))

    async def _post(self, notice: Notice, spec: NotifySpec, body: bytes) -> tuple[str | None, float]:
        """Returns why it failed, if it did, and the pause that the receiver asked for."""
        import aiohttp  # It is slow to import, and most commands send nothing.

        self._session = self._session or aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(TIMEOUT_S), cookie_jar=aiohttp.DummyCookieJar()
        )
        # A run's uid is the seed of its idempotency keys, so the id does not show it.
        id, now = f"msg_{_digest(*notice[:3])}", self._host.clock.now()
        headers = standard_headers(spec.secret, id, now, body) | {"content-type": "application/json"}
        proxy = proxy_for(spec.url) if self._proxy else None
        async with self._session.post(
            spec.url, data=body, headers=headers, allow_redirects=False, proxy=proxy
        ) as reply:
            if 200 <= reply.status < 300:
                return None, 0
            return f"HTTP {reply.status}", retry_after_s(reply.headers.get("retry-after", ""), now) or 0

    async def _body(self, run: RunRecord, seq: int, spec: NotifySpec) -> bytes:
        store = self._host.store
        [event] = await store.journals.read(run.uid, seq, limit=1)
        event.data = await store.blobs.restore(run.tenant, event.data)
        link = f"{(self._public_url or self._own_url).rstrip('/')}/#/runs/{quote(run.id, safe='')}"
        occasion, details = occasion_of(event.kind, event.data), _details(event, spec.include_data)
        if spec.format == "slack":
            return json.dumps(_for_slack(run, occasion, link, details if spec.include_data else {})).encode()
        about = {"id": run.id, "name": run.name, "tenant": run.tenant, "url": link} | details
        return json.dumps({"type": f"run.{occasion}", "timestamp": iso_time(event.at), "data": about}).encode()


def _details(event: Event, include_data: bool) -> JsonObject:
    """Values are as they were stored, so secrets in them stay masked."""
    if event.kind == Kind.WAIT_OPENED:
        wait = describe_wait(event)
        return {"wait": wait if include_data else {"id": wait["id"], "kind": wait["kind"]}}
    if "error" in event.data:
        error = describe_error(event.data["error"])
        return {"error": error if include_data else {"code": error["code"]}}
    return {"output": event.data.get("output")} if include_data else {}


def _for_slack(run: RunRecord, occasion: str, link: str, details: JsonObject) -> JsonObject:
    """Slack reads `<` as the start of a link or a mention, so users' text is escaped."""
    text = f"{run.name} {_HEADLINES[occasion]}: <{link}|{html.escape(run.id, quote=False)}>"
    for value in details.values():
        shown = html.escape(shorten(as_text(value), MAX_SLACK_DATA_CHARS), quote=False).replace("```", "` ` `")
        text += f"\n```{shown}```"
    return {"text": text}


def _target_of(spec: NotifySpec) -> str:
    """The secret is no part of it, so that queued notices survive a change of secret."""
    return _digest(spec.url, spec.format, spec.include_data)


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]
