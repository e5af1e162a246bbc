import pytest

from hames.errors import Forbidden

FILES = {
    "hames.toml": '[roles.clerk]\npermissions = ["run:*"]\n[roles.boss]\npermissions = ["runs:approve"]',
    "workflows/ask.yaml": "{dag: {name: ask}, tasks: [{name: one, type: value, value: 1, approval: true}]}",
}


async def test_someone_at_this_machine_sees_every_run_and_acts_by_their_roles(project):
    project.write(FILES)
    run = await project.run("ask", caller=await project.caller("ana", ["clerk"]))
    boss = await project.runs(await project.caller("bo", ["boss"]))
    assert [each["id"] for each in await boss.newest(9)] == [run["id"]]
    with pytest.raises(Forbidden, match="runs:manage"):
        await boss.cancel(run["id"])
    await boss.approve(run["id"], None, True)
    assert (await project.settle(run))["status"] == "succeeded"
