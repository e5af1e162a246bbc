import pytest

from hames.testing import ScriptedModel
from support.server import Served

SETTINGS = """
[roles.member]
permissions = ["run:*", "orders:*"]
[roles.power]
permissions = ["run:*", "orders:*", "tools:call", "runs:approve", "runs:resolve", "refunds:approve"]
[roles.greeter]
permissions = ["run:greet"]
[roles.reader]
permissions = ["runs:read"]
[roles.manager]
permissions = ["runs:manage"]
[roles.finance]
permissions = ["runs:read", "refunds:approve"]
[roles.app]
permissions = ["users:act", "runs:read", "runs:manage"]
"""

FILES = {
    "hames.toml": SETTINGS,
    "tools/shop.py": '''
        import hames

        @hames.tool(effect="once", permission="orders:refund", approval={"permission": "refunds:approve"})
        def refund(order: str) -> str:
            """Refund an order."""
            return f"refunded {order}"

        @hames.tool(effect="read", permission="orders:read")
        def find_order(order: str) -> dict:
            """Look up an order."""
            return {"order": order, "state": "shipped"}
    ''',
    "workflows/greet.yaml": """
        dag:
          name: greet
          description: Greets someone
          params: {type: object, required: [who], properties: {who: {}}}
          output: "{{ text }}"
        tasks:
          - {name: text, type: value, value: "Hello {{ params.who }}"}
    """,
    "workflows/returns.yaml": """
        dag: {name: returns, output: "{{ pay }}"}
        tasks:
          - {name: parcel, type: wait, schema: {type: string}}
          - {name: pay, type: tool, tool: refund, args: {order: "{{ parcel }}"}}
    """,
    "workflows/twice.yaml": """
        dag: {name: twice}
        tasks:
          - {name: first, type: tool, tool: refund, args: {order: A}}
          - {name: second, type: tool, tool: refund, args: {order: B}, depends_on: [first]}
    """,
    "workflows/both.yaml": """
        dag: {name: both}
        tasks:
          - {name: first, type: tool, tool: refund, args: {order: A}}
          - {name: second, type: tool, tool: refund, args: {order: B}}
    """,
    "agents/helper.yaml": """
        agent: {name: helper, description: Helps with orders, instructions: Help., tools: [find_order, refund]}
    """,
}


def helpful(request):
    last = request.messages[-1]
    if last["role"] == "tool":
        return f"Done: {last['content']}"
    if request.prompt.startswith("refund "):
        return ScriptedModel.call("refund", order=request.prompt.removeprefix("refund "))
    return f"You said: {request.prompt}"


@pytest.fixture
def shop(project):
    project.write(FILES)
    project.reply = helpful  # for a test to replace
    project.models["default"] = ScriptedModel(lambda request: project.reply(request))
    return project


@pytest.fixture
def limits():
    """Lines of the [server] table, for a test to parametrize."""
    return ""


@pytest.fixture
async def server(shop, limits):
    shop.write({"hames.toml": f"{SETTINGS}[server]\n{limits}"})
    async with Served(shop) as served:
        yield served


@pytest.fixture
async def admin(server):
    return await server.client()
