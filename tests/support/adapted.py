"""One shop in each framework: it looks up two orders at once, passes the work to billing, and billing refunds.

The model is a function of the conversation, so it answers alike in every process. Its call ids repeat on purpose.
"""

import asyncio
import json
import os
from pathlib import Path

os.environ |= {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false"}

import hames

FRAMEWORKS = ["pydantic_ai", "openai_agents", "langgraph"]
EFFECTS = {"look_up": "read", "reserve": "once", "refund": "once"}
PRICE = {"input": 1, "output": 2}


class World:
    """What happened outside Hames. It is kept in a file, which outlives a killed process."""

    def __init__(self, folder):
        self.file = Path(folder) / "world.log"
        self.on_entry = lambda entry: None
        self.prompts = []

    def add(self, entry):
        with self.file.open("a") as log:
            log.write(entry + "\n")
        self.on_entry(entry)

    def entries(self, prefix=""):
        lines = self.file.read_text().splitlines() if self.file.exists() else []
        return [line for line in lines if line.startswith(prefix)]

    def reply(self, tools, said, results):
        """Text, or a list of calls. `said` has the user's messages, and `results` the results of tools, by name."""
        self.prompts.append((said, results))
        self.add(f"model {sorted(tools)[0]} {len(results)}")
        if said[-1] == "again":
            return f"You said {said[0]}, and it was {results.get('look_up', 'handled')}."
        if "refund" in tools:
            return f"Billing: {results['refund']}" if "refund" in results else [("refund", {"order": "A1"})]
        if "reserve" not in results:
            return [("look_up", {"order": "A1"}), ("reserve", {"order": "A2"})]
        passing = [name for name in tools if "billing" in name]
        if passing and passing[0] not in results:
            return [(passing[0], {})]
        return results[passing[0]] if passing else "Over to billing."

    def tools(self):
        async def look_up(order: str) -> str:
            """Find an order."""
            await asyncio.sleep(0.01)  # The first call ends last.
            return "broken"

        def reserve(order: str) -> str:
            """Reserve a spare."""
            self.add(f"effect reserve {order}")
            return "reserved"

        async def refund(order: str) -> str:
            """Pay an order back."""
            self.add(f"effect refund {order}")
            return f"refunded {order}"

        return look_up, reserve, refund


def pydantic_model(reply):
    from pydantic_ai import messages as m
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel
    from pydantic_ai.usage import RequestUsage

    def decide(messages, info):
        parts = [part for message in messages for part in message.parts]
        said = [part.content for part in parts if isinstance(part, m.UserPromptPart)]
        results = {part.tool_name: part.content for part in parts if isinstance(part, m.ToolReturnPart)}
        return reply([tool.name for tool in (*info.function_tools, *info.output_tools)], said, results)

    async def whole(messages, info):
        answer = decide(messages, info)
        if isinstance(answer, str):
            return m.ModelResponse([m.TextPart(answer)], usage=RequestUsage(input_tokens=10, output_tokens=5))
        calls = [m.ToolCallPart(name, args, f"c{n}") for n, (name, args) in enumerate(answer)]
        return m.ModelResponse(calls, usage=RequestUsage(input_tokens=10, output_tokens=5))

    async def stream(messages, info):
        if isinstance(answer := decide(messages, info), str):
            yield answer[:3]
            yield answer[3:]
        else:
            yield {
                n: DeltaToolCall(name, json.dumps(args), tool_call_id=f"c{n}") for n, (name, args) in enumerate(answer)
            }

    return FunctionModel(whole, stream_function=stream)


def openai_model(reply):
    from types import SimpleNamespace

    from openai.types import responses as r

    from agents import Model, ModelResponse, Usage

    class Scripted(Model):
        async def get_response(
            self, system_instructions, input, model_settings, tools, output_schema, handoffs, *_, **__
        ):
            said, results, names = [item["content"] for item in input if item.get("role") == "user"], {}, {}
            for item in input:
                if item.get("type") == "function_call":
                    names[item["call_id"]] = item["name"]
                elif item.get("type") == "function_call_output":
                    results[names[item["call_id"]]] = item["output"]
            answer = reply([tool.name for tool in tools] + [each.tool_name for each in handoffs], said, results)
            if isinstance(answer, str):
                text = r.ResponseOutputText(type="output_text", text=answer, annotations=[])
                output = [
                    r.ResponseOutputMessage(
                        id="m", type="message", role="assistant", status="completed", content=[text]
                    )
                ]
            else:  # This SDK refuses an id that an earlier call has used.
                output = [
                    r.ResponseFunctionToolCall(
                        type="function_call", call_id=f"c{len(input)}-{n}", name=name, arguments=json.dumps(args)
                    )
                    for n, (name, args) in enumerate(answer)
                ]
            return ModelResponse(output, Usage(1, input_tokens=10, output_tokens=5), None)

        async def stream_response(self, *args, **keywords):
            response = await self.get_response(*args, **keywords)
            if response.output[0].type == "message":
                text = response.output[0].content[0].text
                for piece in (text[:3], text[3:]):
                    yield SimpleNamespace(type="response.output_text.delta", delta=piece)
            yield SimpleNamespace(type="response.completed", response=response)

    return Scripted()


def langchain_model(reply):
    from langchain_core.language_models import BaseChatModel
    from langchain_core.messages import AIMessage, AIMessageChunk
    from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult

    class Scripted(BaseChatModel):
        @property
        def _llm_type(self):
            return "scripted"

        def bind_tools(self, tools, tool_choice=None, **settings):
            return self.bind(names=[tool.name for tool in tools], **settings)

        def _generate(self, messages, stop=None, run_manager=None, names=(), **_):
            said = [each.content for each in messages if each.type == "human"]
            answer = reply(names, said, {each.name: each.content for each in messages if each.type == "tool"})
            calls = (
                []
                if isinstance(answer, str)
                else [
                    {"name": name, "args": args, "id": f"c{len(messages)}-{n}"} for n, (name, args) in enumerate(answer)
                ]
            )
            usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
            message = AIMessage("" if calls else answer, tool_calls=calls, usage_metadata=usage)
            return ChatResult(generations=[ChatGeneration(message=message)])

        async def _agenerate(self, messages, stop=None, run_manager=None, **settings):
            return self._generate(messages, **settings)

        async def _astream(self, messages, stop=None, run_manager=None, **settings):
            whole = self._generate(messages, **settings).generations[0].message
            yield ChatGenerationChunk(message=AIMessageChunk(whole.content[:3], tool_calls=whole.tool_calls))
            yield ChatGenerationChunk(message=AIMessageChunk(whole.content[3:], usage_metadata=whole.usage_metadata))

    return Scripted()


def pydantic_ai_shop(world, own_pause):
    from pydantic_ai import Agent, Tool

    from hames.integrations.pydantic_ai import HamesCapability

    (look_up, reserve, refund), model = world.tools(), pydantic_model(world.reply)
    billing = Agent(model, tools=[Tool(refund, requires_approval=own_pause)], capabilities=[HamesCapability()])

    async def ask_billing() -> str:
        return (await billing.run("Refund it.")).output

    return Agent(model, instructions="Help.", tools=[look_up, reserve, ask_billing]), {"ask_billing": "delegate"}


def openai_agents_shop(world, own_pause):
    from agents import Agent, function_tool

    (look_up, reserve, refund), model = world.tools(), openai_model(world.reply)
    billing = Agent("billing", model=model, tools=[function_tool(refund, needs_approval=own_pause)])
    tools = [function_tool(look_up), function_tool(reserve)]
    return Agent("desk", instructions="Help.", model=model, tools=tools, handoffs=[billing]), {}


def langgraph_shop(world, own_pause):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langgraph.graph import START, MessagesState, StateGraph

    from hames.integrations.langgraph import HamesMiddleware

    (look_up, reserve, refund), model = world.tools(), langchain_model(world.reply)
    pauses = [HumanInTheLoopMiddleware({"refund": True})] if own_pause else []
    graph = StateGraph(MessagesState)
    graph.add_node(
        "desk", create_agent(model, [look_up, reserve], system_prompt="Help.", middleware=[HamesMiddleware()])
    )
    graph.add_node("billing", create_agent(model, [refund], middleware=[*pauses, HamesMiddleware()]))
    return graph.add_edge(START, "desk").add_edge("desk", "billing").compile(), {}


def shop(framework, world, *, own_pause=False, **options):
    """With `own_pause`, the framework asks for the approval in its own way."""
    agent, effects = globals()[f"{framework}_shop"](world, own_pause)
    options = {"approval": [] if own_pause else ["refund"], "price": PRICE} | options
    return hames.adapt(agent, name="shop", effects=EFFECTS | effects, **options)


def single(framework, reply, *functions, output=None):
    """The framework's own agent, with these tools."""
    if framework == "pydantic_ai":
        from pydantic_ai import Agent

        return Agent(pydantic_model(reply), name="solo", tools=functions, output_type=output or str)
    if framework == "openai_agents":
        from agents import Agent, function_tool

        return Agent("solo", model=openai_model(reply), tools=list(map(function_tool, functions)), output_type=output)
    from langchain.agents import create_agent

    from hames.integrations.langgraph import HamesMiddleware

    model = langchain_model(reply)
    return create_agent(model, functions, name="solo", response_format=output, middleware=[HamesMiddleware()])
