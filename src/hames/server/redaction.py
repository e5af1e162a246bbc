"""What the holder of a minted key sees of a run. They are an end user, so they get no word of what went wrong inside.

An error keeps its code. Its message may hold an exception's text or a provider's reply, and a wait that blocks a run or
follows a failure has a traceback or a recorded request.
"""

from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send

from hames.journal.events import BLOCKING_WAITS
from hames.journal.values import JsonObject, decode
from hames.server.responses import to_bytes

WITHHELD = "something went wrong"
_OF_A_BLOCKING_WAIT = ("id", "kind", "path", "since", "run", "name", "user", "may_answer")


def of_call_error(error: JsonObject) -> JsonObject:
    """What a tool raises as a `ToolError` is meant to be read. Any other exception is not."""
    return error | {"message": WITHHELD} if error["code"] == "exception" else error


def sending_redacted(send: Send) -> Send:
    """For routes that answer with a run, or with a page of runs or waits. Each sends its JSON in one piece."""
    start: Message = {}

    async def send_redacted(message: Message) -> None:
        if message["type"] == "http.response.start":
            start.update(message)
            return
        body = to_bytes(_of_answer(decode(message["body"])))
        MutableHeaders(scope=start)["content-length"] = str(len(body))
        await send(start)
        await send({**message, "body": body})

    return send_redacted


def _of_answer(answer: JsonObject) -> JsonObject:
    if "items" in answer:
        return answer | {"items": list(map(_of_answer, answer["items"]))}
    return of_run(answer) if "waits" in answer else _of_wait(answer)


def of_run(run: JsonObject) -> JsonObject:
    error = run["error"] and run["error"] | {"message": WITHHELD}
    return run | {"error": error, "waits": list(map(_of_wait, run["waits"]))}


def _of_wait(wait: JsonObject) -> JsonObject:
    if wait.get("kind") in BLOCKING_WAITS:
        return {name: wait[name] for name in _OF_A_BLOCKING_WAIT if name in wait}
    if wait.get("kind") == "timer":
        return {name: value for name, value in wait.items() if name not in ("error", "traceback")}
    return wait
