"""A workflow file: its [dag] table and its tasks."""

import itertools
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from hames.definitions.base import NAME, VERSION, BudgetSpec, Duration, Known, Schema, Spec, Text
from hames.definitions.flow import FlowKeys
from hames.definitions.loading.locations import Findings
from hames.definitions.schema.checks import check_params
from hames.definitions.templates.render import Template
from hames.definitions.webhooks import WebhookSpec
from hames.definitions.wording import unknown
from hames.definitions.workflow.checks import Checks
from hames.definitions.workflow.graph import Graph, build_graph, infer_schemas
from hames.definitions.workflow.tasks import AnyTask, Names
from hames.errors import UsageError
from hames.journal.values import JsonObject

MAX_TASKS = 10_000
TOO_MANY_TASKS = f"there are too many tasks; the limit is {MAX_TASKS:,}"
MAX_FINDINGS = 100


def _check_cron(expression: str) -> str:
    from cronsim import CronSim, CronSimError

    try:
        next(CronSim(expression, datetime(2000, 1, 1, tzinfo=UTC)))
    except (CronSimError, StopIteration) as error:
        reason = str(error).lower() or "it never comes due"
        raise ValueError(f'{expression!r} is not a cron expression such as "0 9 * * MON": {reason}') from None
    return expression


def _check_timezone(name: str) -> str:
    import zoneinfo

    try:
        zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError(unknown("time zone", name, zoneinfo.available_timezones())) from None
    return name


def _refuse_too_many(tasks: Any) -> Any:
    if isinstance(tasks, list) and len(tasks) > MAX_TASKS:
        raise ValueError(TOO_MANY_TASKS)
    return tasks


class ScheduleSpec(Spec):
    cron: Annotated[str, AfterValidator(_check_cron)]
    timezone: Annotated[str, AfterValidator(_check_timezone)] = "UTC"
    params: JsonObject = Field({})
    user: str = "schedule"
    roles: Names | None = Field(None, description="By default, it has every permission")
    overlap: Literal["skip", "queue", "allow"] = Field("skip", description="While the last run has not ended")
    missed: Literal["skip", "once", "all"] = Field("once", description="For times that passed with no server up")


class DagSpec(FlowKeys):
    name: str = Field(pattern=NAME)
    version: Text | None = Field(None, pattern=VERSION)
    description: str = ""
    params: Schema | None = None
    output: Template = Field(None, description="By default, an object of every task's value")
    timeout: Duration | None = Field(None, gt=0, description="Working time; waiting does not count")
    budget: BudgetSpec | None = None
    on_failure: str | None = None
    webhook: WebhookSpec | None = None
    schedule: ScheduleSpec | None = None


class WorkflowSpec(Spec):
    """`dag` and `tasks` are as the user wrote them. Programs run `graph`, and only if `problems` finds nothing."""

    dag: DagSpec
    tasks: Annotated[list[AnyTask], Field(min_length=1), BeforeValidator(_refuse_too_many)]

    @property
    def name(self) -> str:
        return self.dag.name

    @property
    def version(self) -> str | None:
        return self.dag.version

    @property
    def description(self) -> str:
        return self.dag.description

    @property
    def params(self) -> JsonObject | None:
        return self.dag.params

    @property
    def schedule(self) -> ScheduleSpec | None:
        return self.dag.schedule

    @cached_property
    def graph(self) -> Graph:
        graph = build_graph(self.tasks, self.dag.output, self.dag.on_failure)
        for name, schema in infer_schemas(graph).items():
            node = graph.nodes[name]
            node.task, node.inferred_schema = node.task.model_copy(update={"output_schema": schema}), schema
        return graph

    @property
    def inferred_schemas(self) -> dict[str, JsonObject]:
        return {name: node.inferred_schema for name, node in self.graph.nodes.items() if node.inferred_schema}

    def problems(self, known: Known) -> Findings:
        found = itertools.chain(self._schedule_problems(), Checks(self.tasks, self.graph).problems(known))
        return _limited(found)

    def warnings(self) -> Findings:
        return _limited(Checks(self.tasks, self.graph).warnings(self.params))

    def _schedule_problems(self) -> Findings:
        if self.schedule:
            try:
                check_params(self.params, self.schedule.params)
            except UsageError as error:
                yield ("dag", "schedule", "params"), error.message


def _limited(findings: Findings) -> Findings:
    """Limit the findings. Each one searches for a similar name, so a large file full of errors could take minutes."""
    yield from itertools.islice(findings, MAX_FINDINGS)
    if next(findings, None):
        yield (), f"there is more; only the first {MAX_FINDINGS} are shown"
