"""A trial asks a model a recorded call's question again, with an edited prompt. It is a run of its own, of one step.

- The model is offered the recorded tools, and nothing runs the calls that it asks for.
- The prompt is sent as it is stored, with `${NAME}` in place of each secret. Whoever edits a prompt could otherwise
  have the model spell the secrets out.
- The agent's hooks and budget are not applied, so a trial needs a permission of its own.
"""

from collections.abc import Mapping

from hames.errors import UsageError
from hames.journal.values import JsonObject
from hames.kernel.halts import Finish
from hames.kernel.scope import Scope
from hames.services import Services

_OPTIONS = ("tools", "output_schema", "temperature", "max_tokens")


def edited_request(recorded: JsonObject, edits: Mapping[int, str], model: str | None) -> JsonObject:
    """The params of a trial. `edits` has the new text of messages, by their positions."""
    messages = list(recorded["messages"])
    for index, content in edits.items():
        if not 0 <= index < len(messages):
            raise UsageError(f"the prompt has no message {index}; its messages are 0 to {len(messages) - 1}")
        # A provider's private data repeats the old text, and would be sent in place of the new.
        messages[index] = {key: value for key, value in messages[index].items() if key != "private"}
        messages[index]["content"] = content
    options = {name: recorded[name] for name in _OPTIONS if name in recorded}
    return {"model": model or recorded["model"], "messages": messages, "edited": sorted(edits), **options}


async def run_trial(services: Services, scope: Scope, request: JsonObject) -> Finish:
    params = request["params"]
    options = {name: params[name] for name in _OPTIONS if name in params}
    reply = await services.models.chat(scope, "reply", params["messages"], model=params["model"], **options)
    calls = [{"name": call.name, "args": call.args} for call in reply.tool_calls]
    return Finish({"model": reply.model, "content": reply.text, "tool_calls": calls})
