"""All that users can spell, one fact a line. To renew surface.txt: `python -m release.surface`, in tests/."""

import ast
import asyncio
import dataclasses
import inspect
import json
import re
import textwrap
import typing
from pathlib import Path
from unittest import mock

import hames
import hames.testing
from hames.cli import command
from hames.definitions.schema.editors import FILES, editor_schema
from hames.definitions.templates import engine as templating
from hames.definitions.workflow.checks import RUN_FIELDS
from hames.journal.events import Kind
from hames.models.provider import Request
from hames.runtime.engine import Engine
from hames.server import problems
from hames.server.app import create_app
from hames.telemetry import exposition
from hames.telemetry.metrics import METRICS, Metric

SNAPSHOT = Path(__file__).with_name("surface.txt")
SOURCE = Path(hames.__file__).parent
# A ScriptedModel hands out the providers' own Request, of which no more than this is promised.
OF_A_REQUEST = ["prompt", "messages", "tools", "output_schema"]
# These lack an underscore only because other layers of Hames use them.
WIRING = {
    "Agent": {"model", "spec", "tools"},
    "Context": {"__init__"},
    "Model": {"fallback", "provider", "spec"},
    "MovableClock": {"call_later", "sleep", "timeout"},
    "RunError": {"__init__"},
    "RunHandle": {"__init__"},
    "ScriptedModel": {"provider"},
    "StepError": {"happened"},
    "Thread": {"__init__"},
    "Usage": {"to_json"},
}


def describe():
    sections = {
        "Python": python(),
        "Commands": commands(),
        "HTTP": http(),
        "Headers": found_in_source(r'headers\.get\("(hames-[a-z-]+)"', "header"),
        "Files": files(),
        "Templates": templates(),
        "Variables": found_in_source(r'"(HAMES_[A-Z_]+)"', "variable"),
        "Error codes": error_codes(),
        "Events": (f"event {kind}" for kind in Kind),
        "Metrics": metrics(),
        "Alerts": found_in_source(r'(?:alert\(\s*|name, severity, trouble = )"([a-z_]+)"', "alert"),
    }
    return "\n".join(f"# {title}\n" + "".join(f"{line}\n" for line in lines) for title, lines in sections.items())


# Python. Signatures come from the source, which reads the same on every version of Python.


def python():
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (hames, hames.testing)
        for name in module.__all__
    }
    public = set(exported.values())
    for name, value in exported.items():
        if inspect.isclass(value):
            bases = [base.__name__ for base in value.__mro__[1:] if base in public or base is Exception]
            yield f"class {name}({bases[0]})" if bases else f"class {name}"
            own = [base for base in value.__mro__ if base is value or (base not in public and is_ours(base))]
            found = {member: text for base in reversed(own) for member, text in members(base)}
            yield from (f"{name}.{found[member]}" for member in found if member not in WIRING.get(value.__name__, ()))
        else:
            yield f"{name}{signature(parse(value))}"
    request = dict(members(Request))
    yield from (f"hames.testing.ScriptedModel.requests[].{request[name]}" for name in OF_A_REQUEST)


def is_ours(cls):
    return cls.__module__.startswith("hames.")


def parse(value):
    return ast.parse(textwrap.dedent(inspect.getsource(value))).body[0]


def members(cls):
    if dataclasses.is_dataclass(cls):
        for node in parse(cls).body:
            if isinstance(node, ast.AnnAssign):
                yield node.target.id, re.sub(r" = (dataclasses\.)?field\(.*", "", ast.unparse(node))
    for node in parse(cls).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            if not node.name.startswith("_") or node.name in ("__init__", "__aenter__"):
                is_property = "property" in map(ast.unparse, node.decorator_list)
                yield node.name, node.name + (f": {ast.unparse(node.returns)}" if is_property else signature(node))
            for part in ast.walk(node) if node.name == "__init__" else ():
                if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store) and part.attr[0] != "_":
                    yield part.attr, part.attr


def signature(node):
    parameters = re.sub(r"^self(, |$)(/, )?", "", ast.unparse(node.args))
    returns = f" -> {ast.unparse(node.returns)}"
    return f"({parameters}){returns}" + " (async)" * isinstance(node, ast.AsyncFunctionDef)


# Commands


def commands():
    for name in sorted(file.stem for file in (SOURCE / "cli/commands").glob("[a-z]*.py")):
        yield from usage(f"hames {name}", command._load(name))


def usage(name, loaded):
    if subcommands := getattr(loaded, "commands", None):
        for word, subcommand in subcommands.items():
            yield from usage(f"{name} {word}", subcommand)
        return
    arguments = [each for each in loaded.params if each.param_type_name == "argument"]
    words = [(each.metavar or each.name.upper()).strip("[].") + "..." * (each.nargs == -1) for each in arguments]
    yield " ".join(
        [name, *(word if each.required else f"[{word}]" for word, each in zip(words, arguments, strict=True))]
    )
    for option in loaded.params:
        if option not in arguments:
            annotation = option.type_descriptor.annotation
            choices = typing.get_args(annotation) if typing.get_origin(annotation) is typing.Literal else ()
            value = "" if option.is_flag else " " + ("|".join(map(str, choices)) if choices else "VALUE")
            notes = ["required"] * option.required + ["repeatable"] * option.multiple
            notes += [f"default {option.default}"] * (
                isinstance(option.default, str | int | float) and not option.is_flag
            )
            yield f"{name} {'|'.join(option.opts + option.secondary_opts)}{value}" + "".join(f"; {n}" for n in notes)


# Routes and files, from their JSON Schemas


def http():
    document = create_app(None).openapi()
    tables = document["components"]["schemas"]
    for path, operations in sorted(document["paths"].items()):
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            answers = [each for status, each in operation["responses"].items() if status.startswith("2")]
            takes = f" takes {content(operation['requestBody'])}" if "requestBody" in operation else ""
            yield f"{route}{takes} gives {' | '.join(map(content, answers))}"
            for each in operation.get("parameters", ()):
                if each["in"] != "path":
                    yield f"{route} {each['in']} {field(each['name'], each['schema'], each['required'])}"
    for name, table in sorted(tables.items()):
        yield from (f"json {line}" for line in fields(name, table))


def content(holder):
    kinds = holder.get("content", {}).items()
    return " | ".join(f"{kind} {type_of(each.get('schema', {}))}" for kind, each in kinds) or "nothing"


def files():
    """By their paths in the file, so that no name of a class is promised."""
    for kind in FILES:
        root = editor_schema(kind)
        tables = root["$defs"]
        tasks = root["properties"].get("tasks", {}).get("items", {}).get("allOf", ())
        yield from keys(f"{kind}: ", root, tables)
        by_table = {}
        for task in tasks:
            by_table.setdefault(task["then"]["$ref"], []).append(task["if"]["properties"]["type"]["const"])
        listed = {"|".join(types): list(keys("", {"$ref": ref}, tables)) for ref, types in by_table.items()}
        common = [line for line in next(iter(listed.values()), ()) if all(line in each for each in listed.values())]
        yield from (f"{kind}: tasks[].{line}" for line in common)
        for types, lines in listed.items():
            yield from (f"{kind}: tasks[{types}].{line}" for line in lines if line not in common)


def keys(prefix, schema, tables):
    schema = tables[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    for name, inner in schema.get("properties", {}).items():
        yield prefix + re.sub(r"<\w+>", "table", field(name, inner, name in schema.get("required", ())))
        yield from keys(f"{prefix}{name}.", inner, tables)
    for option in schema.get("anyOf", ()):
        yield from keys(prefix, option, tables)
    if isinstance(schema.get("items"), dict):
        yield from keys(f"{prefix[:-1]}[].", schema["items"], tables)
    if isinstance(schema.get("additionalProperties"), dict):
        yield from keys(f"{prefix}NAME.", schema["additionalProperties"], tables)


def fields(name, table):
    for key, schema in table.get("properties", {}).items():
        yield f"{name}.{field(key, schema, key in table.get('required', ()))}"


def field(name, schema, required):
    default = "" if schema.get("default") in (None, [], {}) else f" = {json.dumps(schema['default'])}"
    return f"{name}: {type_of(schema)}{default}" + "; required" * required


def type_of(schema):
    if "$ref" in schema:
        return f"<{schema['$ref'].rpartition('/')[2]}>"
    if "anyOf" in schema:  # less the `${NAME}` that any value of a file may be
        options = [option for option in schema["anyOf"] if option.get("pattern") != r"\$\{"]
        return " | ".join(dict.fromkeys(map(type_of, options)))
    if "enum" in schema or "const" in schema:
        return " | ".join(map(json.dumps, schema.get("enum") or [schema["const"]]))
    if isinstance(values := schema.get("additionalProperties"), dict) and "enum" in values:
        return f"object of {type_of(values)}"
    return f"[{type_of(schema.get('items', {}))}]" if schema.get("type") == "array" else schema.get("type", "any")


# Names that have no table of their own


def templates():
    """A date filter's arguments can be given by name, so they count too."""
    yield from (f"filter {each.__name__}{signature(parse(each))}" for each in templating.FILTERS)
    added = re.search(r"filters=\{(.*)", inspect.getsource(templating))[1]
    yield from (f"filter {name}" for name in re.findall(r'"(\w+)":', added))
    yield from (f"name run.{name}" for name in RUN_FIELDS)


def metrics():
    """Gauges are made as they are scraped."""

    async def scrape():
        async with Engine(None) as engine:
            await exposition.expose(engine.host, engine.telemetry, (await engine.catalog()).services.tools)

    with mock.patch.object(exposition, "_gauge", wraps=exposition._gauge) as gauge:
        asyncio.run(scrape())
    gauges = [Metric(*call.args[:3]) for call in gauge.call_args_list]
    return [f"metric {metric.name}{{{', '.join(metric.labels)}}}" for metric in (*METRICS, *gauges)]


def error_codes():
    """Those that the source sets or compares by name, and those in the first column of the docs' tables of codes."""
    codes = set(found_in_source(r'(?:\bcode ?==? ?|\bfailure\(|\b_problem\(request, \d+, )"([a-z_]+)"', "code"))
    codes |= {f"code {code}" for code in problems._HTTP_CODES.values()}
    for page in (SOURCE.parents[1] / "docs").glob("*.md"):
        for table in re.findall(
            r"^\| (?:Code|Error code|`code`) \| Cause.*?\n\n", page.read_text() + "\n", re.M | re.S
        ):
            cells = [row.split("|")[1] for row in table.strip().splitlines()[2:]]
            codes |= {f"code {code}" for cell in cells for code in re.findall(r"`(\w+)`", cell)}
    return sorted(codes)


def found_in_source(pattern, label):
    sources = [
        file.read_text("utf-8") for file in SOURCE.rglob("*.py") if "examples" not in file.relative_to(SOURCE).parts
    ]
    return sorted({f"{label} {name}" for source in sources for name in re.findall(pattern, source)})


if __name__ == "__main__":
    SNAPSHOT.write_text(describe(), "utf-8")
