"""Runs a workflow. `Scheduling` decides which tasks come next, with no I/O, and `run_workflow` executes them.

- A task is ready when all its dependencies have ended.
- It is skipped if a task that it needs was skipped or, with `join = "any"`, if all its dependencies were.
- An option is skipped unless a decision chose it.
"""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count
from typing import NamedTuple

from hames.definitions.templates.render import off_loop, render
from hames.definitions.workflow.graph import Graph, Node
from hames.definitions.workflow.spec import WorkflowSpec
from hames.definitions.workflow.tasks import DecisionTask
from hames.errors import HamesError, StepError
from hames.journal import paths
from hames.journal.events import error_to_json
from hames.journal.summary import describe_error
from hames.journal.values import Json, JsonObject
from hames.kernel.halts import Finish
from hames.kernel.scope import Scope
from hames.services import Services
from hames.workflows.task import TaskRun, describe_task, retries_around, skip
from hames.workflows.undo import saga_of

MAX_NESTING = 16
# A workflow that calls itself twice doubles in width at each level, long before it reaches `MAX_NESTING`.
WIDE_NESTING, MAX_WIDTH = 5, 2000


class Ended(NamedTuple):
    node: Node
    value: Json
    status: str


class Scheduling:
    def __init__(self, graph: Graph, params: JsonObject) -> None:
        self.values: JsonObject = {"params": params}
        self._graph = graph
        self._unmet = {name: len(node.dependencies) for name, node in graph.nodes.items() if name not in graph.handlers}
        self._skipped: set[str] = set()
        self._chosen: set[str] = set(graph.handlers)

    def first(self) -> list[Node]:
        return [self._graph.nodes[name] for name, unmet in self._unmet.items() if not unmet]

    def record(self, ended: Ended) -> list[Node]:
        """Record that a task ended, and return the tasks that are now ready. Each edge is visited only once."""
        task = ended.node.task
        self.values[task.name] = ended.value
        if ended.status == "skipped":
            self._skipped.add(task.name)
        elif isinstance(task, DecisionTask):
            self._chosen |= set(_choices(ended.value)).intersection(task.options or ())
        for name in ended.node.dependents:
            self._unmet[name] -= 1
        return [self._graph.nodes[name] for name in ended.node.dependents if not self._unmet[name]]

    def skips(self, node: Node) -> bool:
        if (node.decisions or node.task.on_demand) and node.task.name not in self._chosen:
            return True
        if node.task.join == "any":
            return bool(node.needs) and self._skipped.issuperset(node.dependencies)
        return not self._skipped.isdisjoint(node.needs)

    def names(self, node: Node) -> JsonObject:
        return {name: self.values.get(source) for name, source in node.bindings.items()}


def _choices(value: Json) -> Iterator[str]:
    """A decision's value is a list under `for_each`, and may be anything when it is a `fallback`."""
    for decided in value if isinstance(value, list) else [value]:
        steps = decided.get("next_steps") if isinstance(decided, dict) else None
        if isinstance(steps, list):
            yield from (step for step in steps if isinstance(step, str))


async def run_workflow(services: Services, scope: Scope, spec: WorkflowSpec, params: JsonObject) -> Finish:
    """The caller must already have checked `spec` and `params`."""
    if refusal := _nesting_error(scope, spec.name):
        return Finish(error=refusal)
    if budget := spec.dag.budget:
        scope.limit_budget(tokens=budget.tokens, usd=budget.usd)
    workflow, on_failure = _WorkflowRun(services, scope, spec, params), spec.dag.on_failure
    try:
        async with saga_of(services, scope, spec.graph) or contextlib.nullcontext():
            output = await scope.limit_time(spec.dag.timeout, workflow.run)
    except HamesError as error:
        if on_failure:
            await workflow.handle_failure(on_failure, error)
        return Finish(error=error)
    if on_failure:
        await workflow.close_handler(scope, on_failure)
    return Finish(output)


def _nesting_error(scope: Scope, name: str) -> StepError | None:
    depth = scope.path.count("/") + 1
    if depth > MAX_NESTING:
        message = f"workflow {name!r} is nested more than {MAX_NESTING} deep, which is the limit"
        return StepError(message, code="too_deep")
    if depth > WIDE_NESTING and scope.run.branch_count > MAX_WIDTH:
        message = f"workflow {name!r} is nested {depth} deep, where the limit is {MAX_WIDTH:,} tasks under way at once"
        return StepError(message, code="too_deep")
    return None


class _WorkflowRun:
    def __init__(self, services: Services, root: Scope, spec: WorkflowSpec, params: JsonObject) -> None:
        self._services = services
        self._root = root
        self._state = root.run.state
        self._graph = spec.graph
        self._scheduling = Scheduling(self._graph, params)

    async def run(self, scope: Scope) -> Json:
        scheduling = self._scheduling
        ready = scheduling.first()
        async with scope.branches() as running:
            while ready or running:
                if len(ready) == 1 and not running:  # A task that runs alone needs no branch of its own.
                    ended = await self._run_task(ready[0], scope)
                else:
                    for node in ready:
                        running.start(partial(self._run_task, node))
                    ended = await running.next()
                ready = scheduling.record(ended)
        for name, role in self._graph.handlers.items():
            if role == "reminder":
                await self.close_handler(scope, name)
        return await off_loop(self._output)

    async def close_handler(self, scope: Scope, name: str) -> None:
        """Mark a reminder or failure handler as skipped, unless it has already run."""
        with contextlib.suppress(StepError):
            await scope.child(name, skip, type=self._graph.nodes[name].task.type)

    async def handle_failure(self, name: str, error: HamesError) -> None:
        """Run the `on_failure` task. If it fails too, that is recorded, but the workflow keeps its original error."""
        scope, node = self._root, self._graph.nodes[name]
        name = self._name_since_retry(name)
        await scope.wait_for_resolutions(before=name)

        def snapshot() -> JsonObject:
            return {"error": describe_error(error_to_json(error, scope.path)), "tasks": self._tasks(self._graph.nodes)}

        # Record what the handler sees, because a resume may stop the other tasks at a different point.
        seen = scope.decide(f"{name}:seen", snapshot)
        for source in node.bindings.values():
            if source in seen["tasks"] and seen["tasks"][source]["status"] in ("succeeded", "degraded"):
                self._scheduling.values[source] = await scope.run.output_at(self._path(source))
        with contextlib.suppress(StepError):
            await self._task_run(node, {"run": scope.run.facts() | seen}).run(scope, name)

    async def _run_task(self, node: Node, scope: Scope, item: JsonObject | None = None) -> Ended:
        name = node.task.name
        if self._scheduling.skips(node):
            return Ended(node, *await scope.child(name, skip, type=node.task.type))
        more = {"run": self._run_facts(node.dependencies)} if node.reads_run else {}
        return Ended(node, *await self._task_run(node, more | (item or {})).run(scope, name))

    def _task_run(self, node: Node, more_names: JsonObject) -> TaskRun:
        return TaskRun(self._services, self._graph, node.task, self._scheduling.names(node) | more_names, self._remind)

    async def _remind(self, scope: Scope, name: str, item: JsonObject) -> None:
        """Run a reminder inside its wait, which continues even if it fails. The first one sets the task's status."""
        node = self._graph.nodes[name]
        try:
            status = (await self._run_task(node, scope, item)).status
        except StepError:
            status = "failed"
            scope.mark("degraded")

        async def show_status(marker: Scope) -> None:
            marker.mark(status)

        if status != "skipped":
            workflow_scope = self._root.on_branch_of(scope)
            await workflow_scope.child(name, show_status, type=node.task.type)

    def _output(self) -> Json:
        graph, values = self._graph, self._scheduling.values
        tasks = {name: values.get(name) for name in graph.nodes}
        if graph.output is None:
            return tasks
        reads_run = any(read.chain[0] == "run" for read in graph.output_reads)
        return render(graph.output, tasks | values | ({"run": self._run_facts(graph.nodes)} if reads_run else {}))

    def _run_facts(self, tasks: Iterable[str]) -> JsonObject:
        return self._root.run.facts() | {"tasks": self._tasks(tasks)}

    def _tasks(self, names: Iterable[str]) -> JsonObject:
        return {name: describe_task(self._state, self._path(name)) for name in names}

    def _path(self, name: str) -> str:
        return paths.join(self._root.path, name)

    def _name_since_retry(self, handler: str) -> str:
        """A workflow that fails again after a retry runs its handler again, as `name#2`."""
        retried_at = max((event.seq for event in retries_around(self._state, self._root.path)), default=0)
        for name in (handler if number == 1 else f"{handler}#{number}" for number in count(1)):
            seen = self._state.outcomes.get(self._path(f"{name}:seen"))
            if seen is None or seen.seq > retried_at:
                break
        return name
