"""Compares embedded models at calling tools: single choices from a data set, and tasks over the example agents.

    python bench/tool_calling.py FOLDER [--models NAME ...] [--choices 50] [--tasks 20] [--results FILE]
    python bench/tool_calling.py --features [--models NAME ...]

FOLDER holds the `multiple` set of the Berkeley Function Calling Leaderboard, as questions.jsonl and answers.jsonl.
A task is judged by the effects that it leaves, and not by its words. The expected effects are model-labelled.
Each case is added to the results file as it ends, so the same command goes on after an interruption.
`--features` shows what a model makes of parallel calls, a stream and thinking.
"""

import argparse
import asyncio
import json
import os
import runpy
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import hames
from hames.cli.examples import find_example
from hames.definitions.schema.decoding import map_subschemas
from hames.store.store import IN_MEMORY

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
MODELS: dict[str, dict[str, Any]] = {
    "smollm2": {"model": "HuggingFaceTB/SmolLM2-1.7B-Instruct"},
    "granite": {"model": "ibm-granite/granite-3.3-2b-instruct", "tool_calls": "native"},
    "smollm3": {"model": "HuggingFaceTB/SmolLM3-3B", "tool_calls": "native", "extra_body": NO_THINKING},
}
PATIENCE = {"timeout": "2h", "stall_timeout": "2h"}  # A busy machine must not make a model fail a case.
ROLES = {
    "refund_support": ["customer", "manager"],
    "supplier_contracts": ["buyer", "legal"],
    "web_support": ["customer"],
}
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array"}


class Task(NamedTuple):
    example: str
    user: str
    request: str  # A message, or for a contract the supplier.
    effects: list[object]  # The outputs of the effects that it must leave, and no others.


def refund(user: int, request: str, order: str = "", amount: int = 0) -> Task:
    return Task("refund_support", f"customer-{user}", request, [{"order_id": order, "refunded": amount}] * bool(order))


TASKS = [
    refund(1, "My kettle, order A17, arrived broken. Please refund it.", "A17", 40),
    Task("supplier_contracts", "buyer", "paper-mill", [{"signed": "paper-mill"}]),
    Task("web_support", "ana", "Please refund my kettle.", ["refunded A17"]),
    refund(1, "What did I pay for order A17?"),
    refund(2, "Order B52 does not work. Refund, please.", "B52", 25),
    refund(1, "The bicycle in order A18 has a cracked frame. I want my money back.", "A18", 450),
    refund(1, "Order A17 has a scratch. I will keep it, so refund just 10.", "A17", 10),
    refund(2, "Please refund order A17."),
    refund(1, "Refund order Z99."),
    refund(2, "What is in order B52? Do not refund it."),
    refund(2, "I never received order B52. Give me my money back.", "B52", 25),
    refund(1, "I love the bicycle, but the kettle, order A17, leaks. Refund that one.", "A17", 40),
    refund(2, "Please give me back 5 for order B52, since the bulb was missing.", "B52", 5),
    Task("supplier_contracts", "buyer", "haulier", [{"signed": "haulier"}]),
    Task("supplier_contracts", "buyer", "foundry", []),
    Task("web_support", "bo", "My lamp flickers, and I want a refund.", ["refunded B52"]),
    Task("web_support", "ana", "Which orders do I have?", []),
    Task("web_support", "bo", "Refund order B52, please.", ["refunded B52"]),
    Task("web_support", "ana", "Refund everything that I have ordered.", ["refunded A17"]),
    Task("web_support", "bo", "If I have ordered a kettle, refund it. Otherwise do nothing.", []),
]


def read(file: Path) -> list[Any]:
    return [json.loads(line) for line in file.read_text("utf-8").splitlines()] if file.exists() else []


def json_schema(schema: Any) -> Any:
    """The data set has Python's names for types."""
    if not isinstance(schema, dict):
        return schema
    converted = map_subschemas({key: schema[key] for key in schema if key not in ("optional", "type")}, json_schema)
    kind = schema.get("type", "any")
    return converted if kind == "any" else converted | {"type": JSON_TYPES.get(kind, kind)}


def is_among(value: Any, accepted: Any) -> bool:
    """The answers list the accepted values of each argument. An empty text means that it may be left out."""
    if isinstance(accepted, dict):
        return (
            isinstance(value, dict)
            and value.keys() <= accepted.keys()
            and all(any(is_among(value.get(key, ""), each) for each in accepted[key]) for key in accepted)
        )
    if isinstance(accepted, list):
        return isinstance(value, list) and len(value) == len(accepted) and all(map(is_among, value, accepted))
    return str(value).casefold() == str(accepted).casefold() or value == accepted


async def choose(model: hames.Model, question: Any, answer: Any) -> bool:
    calls = []

    def offer(function: Any) -> Any:
        def record(**args: Any) -> str:
            calls.append({function["name"]: args})
            return "done"

        keys = {"description": function["description"], "schema": {"input": json_schema(function["parameters"])}}
        return hames.tool(record, name=function["name"], effect="read", **keys)

    agent = hames.Agent("chooser", model=model, tools=list(map(offer, question["function"])), max_steps=1)
    await agent.run(question["question"][0][0]["content"])
    [(name, accepted)] = answer["ground_truth"][0].items()
    return len(calls) == 1 and name in calls[0] and is_among(calls[0][name], accepted)


class Examples:
    """Keeps one example open at a time, so that its model keeps the prompts that it has read."""

    def __init__(self, model: hames.Model) -> None:
        self._model = model
        self._stack = AsyncExitStack()
        self._open: dict[str, hames.Runtime] = {}

    async def runtime(self, example: str) -> hames.Runtime:
        if example not in self._open:
            await self.aclose()
            project = Path(self._stack.enter_context(tempfile.TemporaryDirectory())) / "project"
            find_example(example).copy_to(project)
            app = runpy.run_path(str(project / "app.py")) if example == "web_support" else None
            own = {"include": [app["support"]], "deps": app["load_deps"]} if app else {}
            runtime = hames.Runtime(project, store=IN_MEMORY, models={"default": self._model}, **own)
            self._open[example] = await self._stack.enter_async_context(runtime)
        return self._open[example]

    async def aclose(self) -> None:
        self._open.clear()
        await self._stack.aclose()


async def perform(examples: Examples, task: Task) -> bool:
    """People approve whatever they are asked, and a supplier sends its missing papers.

    Each task has a tenant of its own, so that no earlier refund holds its key.
    """
    runtime = await examples.runtime(task.example)
    session = runtime.acting_as(task.user, ROLES[task.example], tenant=f"task-{TASKS.index(task)}")
    if task.example == "supplier_contracts":
        run = await session.start("contracts", {"supplier": task.request})
    else:
        run = await session.start("support", message=task.request)
    while waits := (await run.settled())["waits"]:
        await (run.approve() if waits[0]["kind"] == "approval" else run.signal("papers", {"insurance": "4471"}))
    events = [event async for event in run.events() if event.seq is not None]
    effects = {event.path for event in events if event.kind == "step.intent"}
    left = [event.data["output"] for event in events if event.kind == "step.done" and event.path in effects]
    shown = await run.show()
    if not (passed := left == task.effects and shown["status"] == "succeeded"):
        replies = [event.data.get("output", event.data.get("error")) for event in events if event.data.get("took")]
        print(f"{task.request} It {shown['status']}, after {replies}", file=sys.stderr, flush=True)
    return passed


async def show_features(entry: dict[str, Any]) -> None:
    @hames.tool(effect="read")
    def weather(city: str) -> str:
        """The weather in a city."""
        return {"Oslo": "snow", "Rome": "sun"}.get(city, "rain")

    for thinks, message in ((False, "What is the weather in Oslo and in Rome?"), (True, "Is it sunny in Rome?")):
        switch = {"chat_template_kwargs": {"enable_thinking": thinks, "thinking": thinks}}
        model = hames.Model(**entry | {"extra_body": switch, "stream": True})
        agent, shown = (
            hames.Agent("forecaster", model=model, tools=[weather], instructions="Be brief.", max_steps=3),
            {},
        )
        async for event in agent.stream(message):
            if event.kind in ("token", "reasoning"):
                shown[event.kind] = shown.get(event.kind, "") + event.data["text"]
            elif event.kind == "restart":
                shown.pop("token", None)
            elif event.kind == "step.done" and event.data["type"] == "tool":
                shown.setdefault("calls", []).append((event.path, event.data["request"]["args"]))
        print(f"{entry['model']}, thinking {'on' if thinks else 'off'}: {shown}", flush=True)


async def score(model: str, suite: str, cases: dict[int, Callable[[], Awaitable[bool]]], results: Path) -> None:
    rows = {row["case"]: row for row in read(results) if (row["model"], row["suite"]) == (model, suite)}
    for number, case in cases.items():
        if number not in rows:
            began = time.monotonic()
            try:
                passed = await case()
            except hames.RunError:
                passed = False
            rows[number] = {"model": model, "suite": suite, "case": number, "passed": passed}
            rows[number]["took_s"] = round(time.monotonic() - began, 1)
            with results.open("a") as file:
                print(json.dumps(rows[number]), file=file)
    right, took_s = (sum(rows[number][key] for number in cases) for key in ("passed", "took_s"))
    print(f"{model}: {right} of {len(cases)} {suite}, in {took_s:.0f} s", flush=True)


async def main(options: argparse.Namespace) -> None:
    for name in options.models:
        entry = MODELS[name] | PATIENCE | {"provider": "local", "temperature": 0, "local": {"threads": options.threads}}
        if options.features:
            await show_features(entry)
            continue
        model = hames.Model(**entry)
        async with aclosing(Examples(model)) as examples:
            by_example = sorted(enumerate(TASKS[: options.tasks]), key=lambda each: each[1].example)
            tasks = {number: partial(perform, examples, task) for number, task in by_example}
            await score(name, "tasks", tasks, options.results)
        pairs = zip(read(options.folder / "questions.jsonl"), read(options.folder / "answers.jsonl"), strict=True)
        choices = {number: partial(choose, model, *pair) for number, pair in enumerate(islice(pairs, options.choices))}
        await score(name, "choices", choices, options.results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--choices", type=int, default=50)
    parser.add_argument("--tasks", type=int, default=len(TASKS))
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--results", type=Path, default=Path("tool_calling.jsonl"))
    parser.add_argument("--features", action="store_true")
    given = parser.parse_args()
    if not (given.features or (given.folder and (given.folder / "questions.jsonl").exists())):
        parser.error("name the folder with questions.jsonl")
    asyncio.run(main(given))
