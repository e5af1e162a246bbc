"""Makes the tool calls that a model requests. A failure goes back to the model as an error that it can correct."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial

from hames.agents.context.conversation import Conversation
from hames.agents.context.memory import describe_failure
from hames.agents.context.recall import Recall
from hames.agents.context.window import Window, clip, page
from hames.agents.toolbox import FOUND_PER_SEARCH, Toolbox, require_valid
from hames.definitions.agents import AgentSpec
from hames.definitions.templates.engine import as_text
from hames.definitions.wording import suggest
from hames.errors import StepError, ToolError
from hames.journal.secrets import shorten
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt, Step
from hames.models.messages import RequestedCall, ToolDefinition
from hames.services import Services
from hames.tools.contract import ToolResult

MAX_PARALLEL = 32
RESULT_SHARE = 0.3  # The share of the window's room that one result may use.
ALL_RESULTS_SHARE = 0.45
MIN_RESULT_TOKENS = 50
PASSAGES_PER_SEARCH = 5


def _built_in(name: str, description: str, **properties: JsonObject) -> ToolDefinition:
    schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"name": name, "description": description, "input_schema": schema}


_TEXT = {"type": "string"}
SEARCH_TOOLS = _built_in("search_tools", "Find more tools, if none of these fits.", query=_TEXT)
SEARCH_MEMORY = _built_in("search_memory", "Search the earlier parts of this conversation.", query=_TEXT)
READ_RESULT = _built_in(
    "read_result", "Read more of a text that was cut short.", handle=_TEXT, offset={"type": "integer", "minimum": 0}
)


@dataclass(frozen=True, slots=True)
class CallResult:
    call: RequestedCall
    text: str  # The full text for the model, before any shortening.
    output: Json = None
    is_result: bool = False  # True if one of the agent's own tools succeeded.
    attachments: Json = None


@dataclass(frozen=True, slots=True)
class ToolCalls:
    """The tool calls in one model reply. That reply is the last block in memory."""

    services: Services
    spec: AgentSpec
    conversation: Conversation
    archive: Recall
    toolbox: Toolbox
    window: Window
    calls: Sequence[RequestedCall]

    async def make(self, scope: Scope) -> list[CallResult]:
        """Make the calls in parallel, and return their results in call order."""
        bodies = [partial(self._make_and_remember, number, call) for number, call in enumerate(self.calls, 1)]
        return await scope.gather(bodies, concurrency=MAX_PARALLEL)

    @property
    def _result_tokens(self) -> int:
        room = self.window.share(min(RESULT_SHARE, ALL_RESULTS_SHARE / len(self.calls)))
        return max(min(room, self.spec.agent.context.result_tokens), MIN_RESULT_TOKENS)

    async def _make_and_remember(self, number: int, call: RequestedCall, scope: Scope) -> CallResult:
        name, key = f"tool#{number}", str(number)
        try:
            result = await self._make(scope, name, call)
            # The remark comes first, since the end of a long result is cut off.
            text = (f"[{result.remark}]\n" if result.remark else "") + as_text(result.output)
            text += "".join(f"\n{as_text(part)}" for part in result.attachments or ())
            outcome = CallResult(call, text, result.output, self.toolbox.keeps_result(call.name), result.attachments)
        except StepError as error:
            outcome = CallResult(call, describe_failure(error))
        amend = {"results": {key: outcome.text}}
        if clip(outcome.text, self._result_tokens) != outcome.text:
            preview = page(outcome.text, f"{self.conversation.memory.end - 1}.{key}", self._result_tokens)
            amend = {"results": {key: preview}, "whole": {key: outcome.text}}
        await self.conversation.change(scope, name, amend=amend)
        return outcome

    async def _make(self, scope: Scope, name: str, call: RequestedCall) -> ToolResult:
        if call.error or not (call.name in self.toolbox.refs or call.name in self.toolbox.built_in):
            return ToolResult(await self._run_built_in(scope, name, call))
        return await self.toolbox.call(scope, name, call.name, call.args)

    async def _run_built_in(self, scope: Scope, name: str, call: RequestedCall) -> Json:
        """Run a tool of the context window, or refuse the call. Either is a step, like any other tool call."""
        built_in: list[tuple[ToolDefinition, Callable[[Attempt, JsonObject], Awaitable[Json]]]] = [
            (SEARCH_TOOLS, self._search_tools),
            (SEARCH_MEMORY, self._search_memory),
            (READ_RESULT, self._read_result),
        ]

        async def execute(attempt: Attempt) -> Json:
            if call.error:
                raise ToolError(call.error, code="bad_arguments")
            for tool, answer in built_in:
                if tool["name"] == call.name:
                    require_valid(call.name, call.args, tool["input_schema"])
                    return await answer(attempt, call.args)
            raise self._refusal(call.name)

        output = await scope.step(name, Step("tool", {"tool": call.name, "args": call.args}, execute))
        if call.name == SEARCH_TOOLS["name"]:
            self.toolbox.keep_offering(output["now_offered"])
        return output

    def _refusal(self, name: str) -> ToolError:
        offered = [tool["name"] for tool in self.window.tools]
        if any(name in self.spec.refs(stage, self.services.tools.names()) for stage in self.spec.stages):
            message = f"{name} is not allowed in the stage '{self.toolbox.stage.name}'"
            return ToolError(message, code="not_in_stage", details={"tools": offered})
        return ToolError(f"unknown tool {shorten(name, 200)!r}{suggest(name, offered)}", code="unknown_tool")

    async def _search_tools(self, attempt: Attempt, args: JsonObject) -> Json:
        limit = min(FOUND_PER_SEARCH, self.spec.agent.context.offer)
        return {"now_offered": await self.toolbox.rank(attempt, args["query"], limit)}

    async def _search_memory(self, attempt: Attempt, args: JsonObject) -> Json:
        tokens = self._result_tokens - 2 * PASSAGES_PER_SEARCH
        passages = await self.archive.search(attempt, args["query"], PASSAGES_PER_SEARCH, tokens)
        return "\n".join(passages) or "Nothing was found."

    async def _read_result(self, attempt: Attempt, args: JsonObject) -> Json:
        handle, offset = args["handle"], int(args.get("offset", 0))
        parts = re.fullmatch(r"([0-9]{1,9})\.([0-9]+)", handle)
        block = parts and await self.conversation.block(int(parts[1]))
        if not (parts and block and (text := block.whole.get(parts[2]))):
            raise ToolError(f"there is no handle {shorten(handle, 50)!r}", code="bad_arguments")
        if offset >= len(text):
            raise ToolError(f"the text has only {len(text)} characters", code="bad_arguments")
        # If the page starts inside a secret, masking recognizes the rest of it only after this mark.
        mark = "..." if attempt.run.secrets.is_split_at(text, offset) else ""
        return mark + page(text, handle, self._result_tokens - 1, offset)
