"""The page that Prometheus scrapes: the stored totals, and gauges that are read from the store at each scrape."""

import asyncio
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import Metric as Family
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from hames.kernel.host import Host
from hames.store.store import Store
from hames.telemetry.metrics import MAX_SERIES, METRICS, Labels, Metric, Series
from hames.telemetry.observer import Telemetry
from hames.tools.gate import Gate

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_UNENDED = ("queued", "running", "waiting", "blocked")
_TOOL_STATES = ("healthy", "degraded", "down")


@dataclass(frozen=True)
class _Scrape:
    families: list[Family]

    def collect(self) -> Iterable[Family]:
        return self.families


async def expose(host: Host, telemetry: Telemetry, gate: Gate) -> bytes:
    await telemetry.catch_up()
    families = [_family(metric, await telemetry.tally.totals(metric)) for metric in METRICS]
    families += [*await _run_gauges(host), await _tool_states(gate), await _standing_alerts(telemetry)]
    return await asyncio.to_thread(generate_latest, _Scrape(families))


def _family(metric: Metric, series: Series) -> Family:
    if not metric.buckets:
        counter = CounterMetricFamily(metric.name, metric.help, labels=metric.labels)
        for labels, [value] in series.items():
            counter.add_metric(labels, value)
        return counter
    histogram = HistogramMetricFamily(metric.name, metric.help, labels=metric.labels)
    bounds = [*(str(float(bound)) for bound in metric.buckets), "+Inf"]
    for labels, [*counts, total] in series.items():
        histogram.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), total)
    return histogram


def _gauge(name: str, help: str, labels: Labels, series: Mapping[Labels, float]) -> Family:
    gauge = GaugeMetricFamily(name, help, labels=labels)
    for values, value in series.items():
        gauge.add_metric(values, value)
    return gauge


async def _run_gauges(host: Host) -> list[Family]:
    counts = await host.store.runs.count_by_status(_UNENDED)
    delay_s = await host.store.runs.longest_delay_s(host.clock.now())
    return [
        _gauge("hames_runs", "Runs that have not ended", ("status",), {(each,): counts[each] for each in _UNENDED}),
        _gauge("hames_queue_delay_seconds", "How long a due run has had no worker", (), {(): delay_s}),
        _gauge(
            "hames_effects_in_doubt", "Effects that a person must resolve", (), {(): await _count_in_doubt(host.store)}
        ),
    ]


async def _count_in_doubt(store: Store) -> int:
    count = 0
    for run in await store.runs.possibly_in_doubt():
        count += sum(wait["kind"] == "in_doubt" for wait in await store.open_waits(run))
        await asyncio.sleep(0)
    return count


async def _tool_states(gate: Gate) -> Family:
    """If there are too many tools to list, the unhealthy ones are kept."""
    tools = sorted(await gate.report(), key=lambda tool: tool["state"] == "healthy")[:MAX_SERIES]
    series: dict[Labels, float] = {
        (tool["name"], str(tool.get("version") or ""), state): tool["state"] == state
        for tool in tools
        for state in _TOOL_STATES
    }
    return _gauge("hames_tool_state", "1 for the state that a tool is in", ("tool", "version", "state"), series)


async def _standing_alerts(telemetry: Telemetry) -> Family:
    labels = ("name", "subject", "severity")
    series = {tuple(alert[each] for each in labels): alert["raised_at"] for alert in await telemetry.alerts.standing()}
    return _gauge("hames_alert_raised_timestamp_seconds", "When an unresolved alert was last raised", labels, series)
