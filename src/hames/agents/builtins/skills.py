"""`load_skill`: the model sees only each skill's name and description until it loads one, which then stays pinned."""

from hames.agents.builtins.contract import TEXT, AgentTurn, Feature, builtin_tool, record_call
from hames.agents.workspace.shell import SKILLS_FOLDER
from hames.definitions.skills import Skill
from hames.definitions.wording import unknown
from hames.errors import ToolError
from hames.journal.secrets import shorten
from hames.journal.values import Json, JsonObject
from hames.kernel.scope import Scope
from hames.kernel.steps import Attempt

NAME = "load_skill"
DESCRIPTION = "Load a skill's instructions. With `file`, read one of that skill's other files."
INTRODUCTION = f"You have these skills. Before a task that fits one, call {NAME} and follow what it says."


async def open_feature(turn: AgentTurn) -> Feature:
    skills, has_shell = turn.spec.agent.skills or {}, "shell" in turn.spec.agent.builtins

    async def load(scope: Scope, args: JsonObject) -> Json:
        skill, file = skills[args["name"]], args.get("file")

        async def read(_: Attempt) -> str:
            if file and file not in skill.files:
                raise ToolError(unknown("file", shorten(file, 200), skill.files), code="not_found")
            return skill.files[file] if file else _instructions(skill, has_shell)

        text = await record_call(scope, NAME, args, read)
        if not file:
            await turn.conversation.pin(scope, f"skill:{skill.name}", f"[The skill {skill.name}]\n{text}")
        return text

    name = {"type": "string", "enum": list(skills)}
    listing = [f"- {skill.name}: {skill.description}" for skill in skills.values()]
    tool = builtin_tool(NAME, DESCRIPTION, {"name": name}, {"file": TEXT}, perform=load)
    return Feature(instructions="\n".join([INTRODUCTION, *listing]), direct_tools=[tool])


def _instructions(skill: Skill, has_shell: bool) -> str:
    if not skill.files:
        return skill.instructions
    where = f" In the shell they are in {SKILLS_FOLDER}/{skill.name}." if has_shell else ""
    return f"{skill.instructions}\n\n[Its other files: {', '.join(skill.files)}.{where}]"
