"""A scripted model for the `researcher` example. Its replies depend only on the request, so it survives a kill."""

import json
import re

from hames.testing import ScriptedModel

call = ScriptedModel.call

QUESTION = "Which town's heat pumps were cheapest to run?"
SCRIPT = """
notes = [file["path"] for file in await list_files(path="notes")]
trials = [json.loads(text) for text in await asyncio.gather(*[read_file(path=path) for path in notes])]
costs = sorted([(round(each["drawn"] * each["price"] / each["heat"], 3), each["town"]) for each in trials])
await write_file(path="costs.csv", content="".join([f"{town},{cost}\\n" for cost, town in costs]))
costs[0]
"""


def reply(request):
    results = [message["content"] for message in request.messages if message["role"] == "tool"]
    step = sum(message["role"] == "assistant" for message in request.messages)
    is_reader = any(tool["name"] == "read_document" for tool in request.tools)
    return _read(request.messages[1]["content"], results, step) if is_reader else _research(results, step)


def _read(town, results, step):
    if step == 0:
        return call("read_document", name=town)
    if step == 1:
        drawn, heat, price = map(float, re.findall(r"([\d.]+) (?:a )?kWh", results[0]))
        figures = {"town": town, "drawn": drawn, "heat": heat, "price": price}
        return call("write_file", path=f"notes/{town}.json", content=json.dumps(figures))
    return f"notes/{town}.json has town, drawn, heat and price."


def _research(results, step):
    match step:
        case 0:
            todos = [{"content": content} for content in ("Read the trials", "Compare their costs", "Write the report")]
            return [call("write_todos", todos=todos), call("list_documents")]
        case 1:
            return [call("reader", message=town) for town in json.loads(results[-1])]
        case 2:
            return [call("load_skill", name="report-style"), call("run_code", code=SCRIPT)]
        case 3:
            cost, town = json.loads(results[-1])["value"]
            return call("write_file", path="report.md", content=f"The cheapest is TOWN, at {cost} a kWh.\n{town}\n")
        case 4:  # An edit that was made twice would fail, or show in the file.
            return call("edit_file", path="report.md", old_text="TOWN", new_text="the town below, of TOWNS three")
    return "Westhaven was cheapest."
