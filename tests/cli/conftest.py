import pytest

TOOLS = """
import os
from pathlib import Path

import hames

@hames.tool(effect="once", display="Paid {{ args.amount }}")
def pay(amount: int) -> dict:
    print("a tool's own chatter")
    with open("ledger", "a") as ledger:
        ledger.write(f"{amount}\\n")
    if Path("crash").exists():
        os._exit(9)
    return {"paid": amount}

@hames.tool(effect="read", retries=0)
def flaky() -> str:
    if not Path("mended").exists():
        raise hames.ToolError("[bold]not[/] \\x1b[2Jyet")
    return "mended"

def hold():
    if not Path("mended").exists():
        print("holding", flush=True)
        Path("gate").read_text()
    return "through"

@hames.tool(effect="read")
def slow_read() -> str:
    return hold()

@hames.tool(effect="once")
def slow_write() -> str:
    return hold()
"""
WORKFLOWS = {
    "pay": """
        dag: {name: pay, output: "{{ send }}"}
        tasks:
          - {name: amount, type: value, value: "{{ params.amount | int }}"}
          - name: send
            type: tool
            tool: pay
            args: {amount: "{{ amount }}"}
            approval: {when: "{{ amount > 100 }}", message: "{{ params.why | default('') }}"}
        """,
    "echo": """
        dag:
          name: echo
          output: "{{ same }}"
          params: {properties: {count: {type: integer}}}
        tasks: [{name: same, type: value, value: "{{ params }}"}]
        """,
    "papers": """
        dag: {name: papers, output: "{{ signed }}"}
        tasks: [{name: signed, type: wait, schema: {type: object}}]
        """,
} | {
    tool: f"{{dag: {{name: {tool}, output: '{{{{ call }}}}'}}, tasks: [{{name: call, type: tool, tool: {tool}}}]}}"
    for tool in ("flaky", "slow_read", "slow_write")
}


@pytest.fixture
def shop(project):
    project.write({"tools/shop.py": TOOLS} | {f"workflows/{name}.yaml": text for name, text in WORKFLOWS.items()})
    return project
