"""Cases for Pydantic AI's conformance suite that use the capabilities of pydantic-ai-harness.

The harness's own suite is in no release yet. Its latest release also pins a Pydantic AI that has no suite at all, so
`make test-heavy` installs it apart, without its dependencies.
"""

import importlib
import sys
from collections import Counter
from pathlib import Path

from pydantic_ai import Agent, FunctionToolset, ModelResponse, TextPart, Tool
from pydantic_ai.capabilities import LocalWorkspace
from pydantic_ai.capabilities.conformance import Calls
from pydantic_ai.models.function import FunctionModel

FOLDER = Path(sys.prefix) / "harness"
done = Counter()  # What has happened outside Hames, which a recovery must not add to.


def harness(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"pydantic_ai_harness.{module}"), name)


def shop(**options):
    async def refund(order: str) -> str:
        """Pay an order back."""
        done["refund"] += 1
        return f"refunded {order}"

    return FunctionToolset([Tool(refund, **options)])


def helper(_):
    def reply(messages, info):
        done["helper"] += 1
        return ModelResponse([TextPart("Checked.")])

    agent = Agent(FunctionModel(reply), name="checker")
    return [harness("sub_agents.SubAgents")(agents=[harness("sub_agents.SubAgent")(agent)])]


def memory(_):
    class Store(harness("memory.InMemoryMemoryStore")):
        async def write(self, *args, **keywords):
            done["memory"] += 1
            return await super().write(*args, **keywords)

    return [harness("memory.Memory")(store=Store())]


def planning(folder):
    class Store(harness("planning.SqlitePlanStore")):
        async def add_item(self, *args, **keywords):
            done["plan"] += 1
            return await super().add_item(*args, **keywords)

    return [harness("planning.Planning")(store=Store(database=str(folder / "plans.db")))]


def in_a_workspace(*paths):
    def build(folder):
        (folder / ".git").mkdir()
        (folder / "AGENTS.md").write_text("Refund at most once.")
        (folder / "orders.txt").write_text("A1 open")
        return [*(harness(path)() for path in paths), LocalWorkspace(folder)]

    return build


def skills(folder):
    (folder / "refunds").mkdir()
    (folder / "refunds" / "SKILL.md").write_text("---\ndescription: How to refund.\n---\nAsk for the order first.")
    return [harness("skills.Skills")(folder), LocalWorkspace(folder, authority="none")]


def around_the_shop(path, **options):
    return lambda _: [harness(path)(**options), shop()]


def compaction(_):
    return [harness("compaction.SlidingWindowCompaction")(keep_messages=2), harness("compaction.CompactOnRequest")()]


REFUND = ("refund", {"order": "A1"})
READ = ("read_file", {"path": "orders.txt"})
EDITS = (("edit_file", {"path": "orders.txt", "old_text": "open", "new_text": "closed"}), READ)
COMMAND = ("run_command", {"command": "cat orders.txt"})

CASES = {
    "BackgroundTools": Calls(
        (REFUND,), build=lambda _: [harness("background_tools.BackgroundTools")(), shop(metadata={"background": True})]
    ),
    "CodeMode": Calls(
        (("run_code", {"code": "await refund(order='A1')"}),), build=around_the_shop("code_mode.CodeMode")
    ),
    "Coder": Calls(EDITS, build=in_a_workspace("coder.Coder")),
    "CompactOnRequest": Calls((("compact_context", {}),), build=compaction),
    "FileSystem": Calls(EDITS, build=in_a_workspace("file_system.FileSystem")),
    "Memory": Calls(
        (("write_memory", {"file": "kim.md", "content": "Pays by card."}), ("search_memory", {"query": "card"})),
        build=memory,
    ),
    "Planning": Calls((("add_task", {"content": "Refund A1"}),), build=planning),
    "PruneToolResults": Calls(
        (REFUND, ("prune_tool_result", {"tool_call_id": "call_0", "summary": "Ok."})),
        build=around_the_shop("compaction.PruneToolResults"),
    ),
    "RepoContext": Calls((READ,), build=in_a_workspace("repo_context.RepoContext", "file_system.FileSystem")),
    "ReportToolErrors": Calls((REFUND,), build=around_the_shop("report_tool_errors.ReportToolErrors")),
    "Shell": Calls((COMMAND,), build=in_a_workspace("shell.Shell")),
    "Skills": Calls((("load_skill", {"name": "refunds"}),), build=skills),
    "StepPersistence": Calls((REFUND,), build=around_the_shop("step_persistence.StepPersistence")),
    "SubAgents": Calls((("delegate_task", {"agent_name": "checker", "task": "Check A1"}),), build=helper),
    "ToolBridge": Calls(
        (("tool_call", {"name": "refund", "args_json": '{"order": "A1"}'}),),
        build=around_the_shop("tool_bridge.ToolBridge"),
    ),
    "ToolBudgets": Calls((REFUND,), build=around_the_shop("tool_budgets.ToolBudgets")),
    "ToolGuardrail": Calls((REFUND,), build=around_the_shop("guardrails.ToolGuardrail", id="guard")),
}
