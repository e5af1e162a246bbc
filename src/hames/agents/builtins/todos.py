"""`write_todos`: the agent's own plan, which stays in view however much of the history is summarised."""

from hames.agents.builtins.contract import TEXT, AgentTurn, Feature, builtin_tool, record_call
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt

NAME = "write_todos"
DESCRIPTION = "Write your todo list for a task of several steps, and keep it up to date. It replaces the whole list."
MAX_TODOS = 100
_TODO = {
    "type": "object",
    "properties": {"content": TEXT, "status": {"type": "string", "enum": ["pending", "in_progress", "completed"]}},
    "required": ["content"],
}


async def open_feature(turn: AgentTurn) -> Feature:
    async def write(scope: Scope, args: JsonObject) -> Json:
        lines = [f"- [{todo.get('status', 'pending')}] {todo['content']}" for todo in args["todos"]]

        async def confirm(_: Attempt) -> str:
            completed = sum(todo.get("status") == "completed" for todo in args["todos"])
            return f"Saved. {completed} of {len(lines)} are completed."

        output = await record_call(scope, NAME, args, confirm)
        await turn.conversation.pin(scope, "todos", "\n".join(["[Your todo list]", *(lines or ["It is empty."])]))
        return output

    todos = {"type": "array", "items": _TODO, "maxItems": MAX_TODOS}
    return Feature(direct_tools=[builtin_tool(NAME, DESCRIPTION, {"todos": todos}, perform=write)])
