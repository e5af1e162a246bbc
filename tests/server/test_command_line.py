import asyncio
import socket

import pytest

from support.server import Client

pytestmark = pytest.mark.heavy


async def test_keys_are_created_listed_and_revoked(shop, server):
    created = shop.cli("keys", "create", "--tenant", "acme", "--user", "安", "--role", "greeter")
    [key] = created.stdout.split()
    async with Client(server.url, key) as client:
        me = {"user": "安", "tenant": "acme", "roles": ["greeter"], "permissions": ["run:greet"]}
        assert await client.ok("GET", "/v1/me") == me
        [listed] = shop.cli("keys", "list", "--json").json
        assert key[-32:] not in str(listed)
        assert shop.cli("keys", "revoke", listed["id"]).returncode == 0
        assert (await client.get("/v1/me")).status_code == 401
    refused = shop.cli("keys", "create", "--user", "u", "--role", "greter")
    assert (refused.returncode, refused.stdout) == (2, "") and "greeter" in refused.stderr


async def test_run_commands_work_against_a_server(shop, server, admin, tmp_path):
    def hames(*args, key=admin.key):
        return asyncio.to_thread(shop.cli, *args, "--url", server.url, "--json", env={"HAMES_KEY": key}, cwd=tmp_path)

    waiting = await hames("run", "returns", "--id", "a/1", "--user", "安", "--role", "member")
    assert (waiting.returncode, waiting.json["user"], waiting.json["waits"][0]["kind"]) == (3, "安", "signal")
    assert (await hames("signal", "a/1", "parcel", '"A17"')).json["waits"][0]["kind"] == "approval"
    done = await hames("approve", "a/1")
    assert (done.returncode, done.json["output"]) == (0, "refunded A17")
    assert (await hames("list")).json == [done.json]
    refused = await hames("show", "a/1", key="hames_wrong")
    assert (refused.returncode, refused.json["error"]["code"]) == (2, "unauthorized")


async def test_list_with_a_user_lists_their_runs_for_any_key_that_sees_them(shop, server, admin):
    ana, bob = [await server.client(user, "member") for user in ("ana", "bob")]
    for client, id in ((ana, "a"), (bob, "b")):
        await client.start("greet", {"who": "x"}, id=id)
    reader = await server.client("auditor", "reader")
    for client, ids in ((admin, ["b"]), (reader, ["b"]), (bob, ["b"]), (ana, [])):
        args = ("list", "--user", "bob", "--url", server.url, "--json")
        listed = await asyncio.to_thread(shop.cli, *args, env={"HAMES_KEY": client.key})
        assert listed.returncode == 0, listed.stderr
        assert [run["id"] for run in listed.json] == ids


async def test_a_python_failure_on_a_server_names_its_line(shop, server, admin, tmp_path):
    shop.write({"workflows/w.py": "import hames\n@hames.workflow\nasync def w(ctx):\n    return {}['x']"})
    await server.node.reloader.check()
    failed = await asyncio.to_thread(shop.cli, "run", "w", "--url", server.url, env={"HAMES_KEY": admin.key})
    assert (failed.returncode, "workflows/w.py:4, in w" in failed.stderr) == (1, True), failed.stderr


async def test_files_go_up_and_come_down(shop, server, admin, tmp_path):
    shop.write(
        {"workflows/echo.yaml": '{dag: {name: echo}, tasks: [{name: same, type: value, value: "{{ params.doc }}"}]}'}
    )
    await server.node.reloader.check()
    (tmp_path / "报告.bin").write_bytes(b"\xff\x00")
    args = ("run", "echo", "-p", "doc=@报告.bin", "--out", "out", "--url", server.url)
    done = await asyncio.to_thread(shop.cli, *args, env={"HAMES_KEY": admin.key}, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out/报告.bin").read_bytes() == b"\xff\x00"


def test_a_port_in_use_and_a_broken_project_are_named(project):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = project.cli("serve", "--port", taken.getsockname()[1])
    assert refused.returncode == 2 and "cannot listen on 127.0.0.1" in refused.stderr
    project.write({"workflows/bad.yaml": "dag: {name: bad}\ntask: []"})
    refused = project.cli("serve", "--port", 0, "--workers", 2)
    assert refused.returncode == 2 and "workflows/bad.yaml" in refused.stderr
