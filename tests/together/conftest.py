import asyncio

import pytest

import hames
from support.project import TestProject


@pytest.fixture(name="project")
async def project_on_each_store(tmp_path, store_url):
    (folder := tmp_path / "project").mkdir()
    made = TestProject(folder)
    made.write({"hames.toml": f'store = "{store_url}"\n[roles.clerk]\npermissions = ["run:*"]\n'})
    yield made
    await made.restart()


class Shop:
    """Tools that write a ledger. `faults` maps a tool to what its next calls raise, and `gates` to what they await."""

    def __init__(self):
        self.ledger, self.keys, self.faults, self.gates = [], [], {}, {}
        self.tools = [self._tool(name) for name in ("reserve", "release", "charge", "refund", "ship")]
        self.tools += [self._tool(f"{name}_keyed", key="{{ args.id }}") for name in ("charge", "refund")]

    def _tool(self, name, **options):
        async def call(id: str = "") -> dict:
            fault = next(iter(self.faults.get(name, ())), None)
            self.faults[name] = self.faults.get(name, [])[1:]
            if isinstance(fault, hames.ToolError):
                raise fault
            self.ledger.append(f"{name} {id}".strip())
            self.keys.append(hames.idempotency_key())
            if gate := self.gates.get(name):
                await gate.wait()
            if fault:
                raise fault
            return {"id": f"{name}{len(self.ledger)}"}

        return hames.tool(call, name=name, effect="once", retries=0, **options)

    def refuse(self, name, times=1):
        self.faults[name] = [hames.ToolError(f"{name} refused") for _ in range(times)]

    def hold(self, name):
        self.gates[name] = asyncio.Event()
        return self.gates[name]


@pytest.fixture
def shop(project):
    made = Shop()
    project.objects += made.tools
    return made
