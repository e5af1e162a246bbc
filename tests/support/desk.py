"""A small shop's project, with something for each page of the console, and a browser to look at it."""

import contextlib
import shutil

from playwright.async_api import async_playwright

from hames.evals.datasets import Case
from hames.runs.caller import LOCAL
from hames.runs.evaluation import EvalPlan, Evaluation
from hames.runtime import releases
from support.chat_server import call, says

HOSTILE = '<img src=x onerror="window.hacked=1"><script>window.hacked=1</script>[a](javascript:hacked=1)'

SETTINGS = """
[models.default]
base_url = "{url}"
model = "desk-8b"
context_window = 4096
price = {{ input = 3, output = 15 }}

[models.careful]
base_url = "{url}"
model = "desk-70b"

[roles.member]
permissions = ["run:*"]
[roles.reader]
permissions = ["runs:read"]
"""

FILES = {
    "tools/shop.py": '''
        import hames
        from hames.errors import OutcomeUnknown

        @hames.tool(effect="read")
        def find_order(order: str) -> dict:
            """Look up an order."""
            return {"order": order, "item": "Espresso grinder", "total": 249.0, "state": "delivered"}

        @hames.tool(effect="read")
        def find_policy(topic: str) -> str:
            """Quote the returns policy."""
            return "Damaged goods are refunded in full within 30 days."

        @hames.tool(effect="read")
        def echo(value: str) -> dict:
            """Give back what was sent."""
            return {value: value}

        @hames.tool(effect="once", approval={"message": "Refunds need a second pair of eyes."})
        def refund(order: str, amount: float) -> str:
            """Refund an order."""
            return f"refunded {order}"

        @hames.tool(effect="once")
        def charge(account: int) -> dict:
            """Charge a card."""
            raise OutcomeUnknown("the connection dropped after the request was sent")
    ''',
    "workflows/triage.yaml": """
        dag:
          name: triage
          description: Reads a complaint and drafts the answer
          output: "{{ draft }}"
          params:
            type: object
            required: [complaint]
            properties:
              complaint: {type: string, description: What the customer wrote}
              order: {type: string, default: A-1042}
              urgent: {type: boolean}
        tasks:
          - {name: order, type: tool, tool: find_order, args: {order: "{{ params.order }}"}}
          - {name: policy, type: tool, tool: find_policy, args: {topic: damage}}
          - {name: summary, type: llm, prompt_template: "Sum up in one line: {{ params.complaint }}"}
          - name: verdict
            type: llm
            prompt_template: |-
              Decide on this claim: {{ summary }}
              Order: {{ order.item }}, ${{ order.total }}. Policy: {{ policy }}
            output_schema:
              type: object
              required: [refund]
              properties: {refund: {type: number}}
          - {name: draft, type: llm, prompt_template: "Tell the customer that we refund {{ verdict.refund }}."}
          - {name: ledger, type: value, value: {refund: "{{ verdict.refund }}"}}
          - {name: report, type: value, value: ["{{ draft }}", "{{ ledger }}"]}
    """,
    "workflows/returns.yaml": """
        dag: {name: returns, description: Refunds a parcel once it is back, output: "{{ pay }}"}
        tasks:
          - name: parcel
            type: wait
            schema:
              type: object
              required: [order, amount]
              properties: {order: {type: string, pattern: "^A"}, amount: {type: number}, state: {enum: [new, used]}}
          - {name: pay, type: tool, tool: refund, args: {order: "{{ parcel.order }}", amount: "{{ parcel.amount }}"}}
    """,
    "workflows/billing.yaml": """
        dag: {name: billing, description: Charges a subscription, output: "{{ pay }}"}
        tasks:
          - {name: pay, type: tool, tool: charge, args: {account: 9007199254740993}}
    """,
    "workflows/mirror.yaml": """
        dag: {name: mirror, params: {type: object, required: [value]}, output: "{{ params.value }}"}
        tasks:
          - {name: reply, type: tool, tool: echo, args: {value: "Got {{ params.value }}"}}
    """,
    "workflows/count.py": """
        import hames

        @hames.workflow
        async def count(ctx, steps: int):
            async def double(number):
                return 2 * number

            for number in range(steps):
                await ctx.step("double", double, number, effect="read")
    """,
    "agents/support.yaml": """
        agent:
          name: support
          description: Answers questions about orders, and refunds them
          instructions: You help the customers of a coffee shop. Look an order up before you speak of it.
          tools: [find_order, refund]
    """,
}

GREET = """
dag: {name: greet, version: "VERSION"}
tasks: [{name: text, type: value, value: Hello}]
"""


def reply(body):
    """A model that cannot put a number in JSON when a claim is vague, unless it is the careful one."""
    last, whole = body["messages"][-1], str(body["messages"])
    usage = (len(whole) // 3, 24)
    if "forbidden" in whole:
        return says("", finish="content_filter", usage=usage)
    if last["role"] == "tool":
        return says("Refunded." if "refunded" in last["content"] else "Your grinder was delivered.", usage=usage)
    if body.get("tools"):
        wanted = call("refund", order="A-1042", amount=249) if "refund" in last["content"] else None
        return says(calls=[wanted or call("find_order", order="A-1042")], usage=usage)
    if "Decide on" in whole:
        is_stumped = "somehow" in whole and body["model"] == "desk-8b"
        return says('{"refund": "most of it"}' if is_stumped else '{"refund": 249}', usage=usage)
    return says(last["content"].removeprefix("Sum up in one line: "), usage=usage)


def furnish(project, model_url):
    project.write({f"workflows/greet{version}.yaml": GREET.replace("VERSION", version) for version in "12"})
    project.write(FILES | {"hames.toml": SETTINGS.format(url=model_url)})


async def compare_models(engine):
    complaints = {"cracked": "It is cracked", "vague": "It is somehow wrong"}
    cases = [Case(id=id, params={"complaint": text}) for id, text in complaints.items()]
    plan = EvalPlan("triage", "claims.jsonl", models=["default", "careful"])
    await Evaluation(engine, plan, cases, LOCAL).run(2, lambda *_: None, fresh=False)


async def start_canary(engine):
    await releases.start(engine, "greet", "2", 0.25)


@contextlib.asynccontextmanager
async def chromium():
    """The system's. It can reach nothing but this machine."""
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        try:
            yield browser
        finally:
            await browser.close()
