"""Health checks. However many workers there are, a tool is probed once in each interval."""

from functools import partial

import re2
from yarl import URL

from hames.clock import Clock
from hames.definitions.tool_settings import ToolSettings
from hames.definitions.tools import HealthCheck
from hames.errors import HamesError
from hames.journal.secrets import Secrets
from hames.tools.contract import Tool
from hames.tools.http import HttpClient, Request
from hames.tools.monitor import Monitor
from hames.tools.status import Status


async def check_if_due(
    tool: Tool, monitor: Monitor, client: HttpClient, clock: Clock, settings: ToolSettings, secrets: Secrets
) -> None:
    check = tool.policy.health_check
    assert check
    if _is_due(monitor.status, check, clock.now()) and await monitor.update(partial(_claim, check, clock)):
        error = secrets.redact(await _probe(tool, check, client, clock))
        await monitor.update(lambda status: status.add_check(error, settings))


def next_check_in_s(tool: Tool, monitor: Monitor, clock: Clock) -> float:
    """One that is due now is taken to be under way."""
    assert tool.policy.health_check
    interval_s = tool.policy.health_check.interval
    due_in_s = monitor.status.checked_at + interval_s - clock.now()
    return due_in_s if due_in_s > 0 else interval_s


def _is_due(status: Status, check: HealthCheck, now: float) -> bool:
    return now >= status.checked_at + check.interval


def _claim(check: HealthCheck, clock: Clock, status: Status) -> bool:
    if due := _is_due(status, check, clock.now()):
        status.checked_at = clock.now()
    return due


async def _probe(tool: Tool, check: HealthCheck, client: HttpClient, clock: Clock) -> str | None:
    """What is wrong, if anything."""
    home = URL(tool.url or "")
    url = home.join(URL(check.endpoint))
    headers = dict(tool.headers) if home.is_absolute() and url.origin() == home.origin() else {}
    try:
        async with clock.timeout(check.timeout_ms / 1000):
            _, body = await client.fetch(Request("GET", url, headers))
    except TimeoutError:
        return f"no reply within {check.timeout_ms:g} ms"
    except HamesError as error:
        return error.message
    if check.body_regex and not re2.search(check.body_regex, body.decode("utf-8", "replace")):
        return f"its reply does not match {check.body_regex}"
    return None
