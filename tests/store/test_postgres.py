"""What only a database across a network can do to a store."""

import asyncio
import contextlib
import signal

import pytest

from hames.clock import Clock
from hames.errors import UsageError
from hames.store.store import open_store
from servers import HOST, free_ports
from support.rig import Rig, call

pytestmark = pytest.mark.heavy


@pytest.fixture
def store_url(request):
    server = "own_postgres" if "own_postgres" in request.fixturenames else "postgres"
    return request.getfixturevalue(server).new_database()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGQUIT], ids=["clean", "crash"])
async def test_runs_ride_out_a_restart_and_keep_their_worker(own_postgres, rig, other, how):
    sent, reply, charges = asyncio.Event(), asyncio.Event(), []

    async def charge():
        charges.append(1)
        sent.set()
        await reply.wait()

    async def program(scope):
        big = await scope.step("big", call(lambda: "x" * 5000))
        await scope.step("charge", call(charge, effect="once"))
        return len(big)

    run = await rig.start(program)
    await sent.wait()
    rig.store.liveness.renew = lambda worker: None
    await rig.store.database.read("UPDATE worker_leases SET renewed_at = now() - interval '1 minute'")
    await asyncio.to_thread(own_postgres.stop, how)
    reply.set()
    alive = asyncio.ensure_future(other.store.liveness.is_alive(rig.worker.id, 30))
    await asyncio.to_thread(own_postgres.start)
    assert await alive
    assert ((await rig.settle(run.id))["output"], charges) == (5000, [1])


async def test_a_connection_that_drops_around_each_commit_repeats_nothing(postgres, store_url, tmp_path):
    commits, charges = 0, []

    async def pipe(reader, writer, client):
        nonlocal commits
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(2**16):
                is_commit = data.endswith(b"COMMIT\0")
                commits += is_commit
                if is_commit and commits % 3:
                    client.close()
                if not (is_commit and commits % 3 == 1):  # lose the request, then the reply, then neither
                    writer.write(data)

    async def relay(reader, client):
        answers, server = await asyncio.open_connection(HOST, postgres.port)
        await asyncio.gather(pipe(reader, server, client), pipe(answers, client, client))

    async def program(scope):
        for number in range(3):
            await scope.step("charge", call(charges.append, number, effect="once"))
        return await scope.wait_for_signal("go", "go")

    async with await asyncio.start_server(relay, HOST, 0) as proxy:
        url = store_url.replace(f":{postgres.port}/", f":{proxy.sockets[0].getsockname()[1]}/")
        async with Rig(tmp_path, url) as rig:
            run = await rig.signal(await rig.run(program), "go", "done")
            assert (run["output"], charges, len(await rig.events(run, "mail.signal"))) == ("done", [0, 1, 2], 1)
    assert commits > 15


async def test_a_process_frozen_inside_a_transaction_does_not_hold_its_runs(rig, other):
    run = await rig.run(lambda scope: scope.wait_for_signal("go", "go"))
    locked, thawed = asyncio.Event(), asyncio.Event()

    async def freeze(transaction):
        await transaction.execute("SELECT 1 FROM runs FOR UPDATE")
        locked.set()
        await thawed.wait()

    frozen = other.store.commits.write(freeze)
    await locked.wait()
    assert (await rig.signal(run, "go", 1))["status"] == "succeeded"
    thawed.set()
    await frozen


async def test_commits_are_synchronous_whatever_the_database_prefers(rig):
    name = rig.url.rpartition("/")[2]
    await rig.store.database.read(f"ALTER DATABASE {name} SET synchronous_commit = off")
    await rig.restart()
    shown = await rig.store.commits.write(lambda transaction: transaction.execute("SHOW synchronous_commit"))
    assert shown == [("on",)]


async def test_a_bad_url_says_why_and_hides_the_password(postgres, tmp_path):
    here, closed = f"{HOST}:{postgres.port}", f"{HOST}:{free_ports(1)[0]}"
    for url, reason in [
        (f"postgresql://hames:s3cret@{here}/postgres", "password authentication failed"),
        (f"postgres://hames:s3cret@{closed}/postgres", closed),
        (f"postgresql://hames:s3cret@{HOST}:port/postgres", "malformed"),
        (postgres.url("missing"), '"missing" does not exist'),
    ]:
        with pytest.raises(UsageError, match=reason) as raised:
            await open_store(url, tmp_path, Clock())
        assert "s3cret" not in str(raised.value)
