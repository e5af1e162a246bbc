"""Workers in one process, placed by a real Temporal server."""

import asyncio
import contextlib
import secrets
import ssl
import subprocess
from collections import Counter

import pytest
from temporalio.client import Client

from hames.definitions.settings import TemporalSettings
from hames.dispatch.fleet import make_worker
from hames.errors import UsageError
from hames.runs.following import follow_until
from hames.runs.views import view
from hames.testing import MovableClock
from servers import HOST, free_ports
from support.rig import Rig, call
from support.stores import eventually

pytestmark = pytest.mark.heavy


class Fleet:
    def __init__(self, folder, address, stack):
        self.folder, self.stack, self.bodies = folder, stack, {}
        self.clock = MovableClock()
        self.settings = {"address": address, "task_queue": secrets.token_hex(4), "pools": {"gpu": ["render*"]}}

    async def join(self, *, takes_all=True, **settings):
        rig = await self.stack.enter_async_context(Rig(self.folder, clock=self.clock))
        await rig.worker.stop(0)
        rig.worker = make_worker(rig.host, rig, None, TemporalSettings(**self.settings | settings), self.folder)
        rig.bodies = self.bodies
        await rig.worker.start()
        if takes_all:
            rig.worker.take_all_runs()
        return rig

    async def workflow(self, run):
        client = await Client.connect(self.settings["address"])
        return client.get_workflow_handle(f"{self.settings['task_queue']}-{run.uid}")


@pytest.fixture
async def fleet(tmp_path, temporal):
    async with contextlib.AsyncExitStack() as stack:
        yield Fleet(tmp_path, temporal.address, stack)


async def where(scope):
    return scope.decide("where", lambda: scope.run.record.owner)


async def ended(rig, run):
    return await view(rig, await follow_until(rig, run, lambda record: record.ended_at))


async def test_timers_are_temporal_s_and_it_sees_no_payload(fleet):
    async def program(scope):
        await scope.sleep("nap", 3)
        return await scope.wait_for_signal("go", "go")

    rig = await fleet.join()
    run = await rig.start(program, params={"card": "private"})
    await follow_until(rig, run, lambda record: record.needs_answer and record.is_settled)
    workflow = await fleet.workflow(run)
    await workflow.result()  # a run that waits for a person has no open workflow
    history = (await workflow.fetch_history()).events
    assert any(event.HasField("timer_started_event_attributes") for event in history)
    assert not any(b"private" in event.SerializeToString() for event in history)
    assert (await rig.signal(run.id, "go", 5))["output"] == 5


async def test_a_cancel_cuts_a_timer_short(fleet):
    rig = await fleet.join()
    assert (await rig.cancel(await rig.run(lambda scope: scope.sleep("nap", 86_400))))["status"] == "cancelled"


async def test_a_timer_that_temporal_lost_still_fires(fleet):
    rig = await fleet.join()
    run = await rig.record(await rig.run(lambda scope: scope.sleep("nap", 86_400)))
    await (await fleet.workflow(run)).terminate()
    fleet.clock.advance("25h")
    assert (await ended(rig, run))["status"] == "succeeded"


async def test_a_run_waits_for_a_worker_of_its_pool(fleet):
    general, laptop = await fleet.join(), await fleet.join(takes_all=False)
    render = await laptop.start(where, name="render_video")
    following = asyncio.ensure_future(ended(laptop, render))
    assert (await general.run(where))["output"] == general.worker.id
    assert (await laptop.record(render.id)).status == "queued"
    gpu = await fleet.join(pool="gpu")
    assert (await following)["output"] == gpu.worker.id


async def test_a_command_runs_its_own_pool_s_runs_with_no_worker(fleet):
    laptop = await fleet.join(takes_all=False)
    assert (await laptop.run(where))["output"] == laptop.worker.id


async def test_a_stopping_worker_hands_its_runs_over(fleet):
    steps, sent, reply = Counter(), asyncio.Event(), asyncio.Event()

    async def slow():
        steps["slow"] += 1
        sent.set()
        await reply.wait()

    async def program(scope):
        await scope.step("slow", call(slow, effect="once"))
        return await scope.step("after", call(lambda: scope.run.record.owner))

    first = await fleet.join()
    run = await first.start(program)
    await sent.wait()
    second = await fleet.join()
    asyncio.get_running_loop().call_later(1, reply.set)  # meanwhile the second is given the run, and must only watch
    await first.worker.drain(30)
    assert ((await ended(second, run))["output"], steps) == (second.worker.id, {"slow": 1})


async def test_runs_wait_for_an_unreachable_temporal_and_an_alert_says_so(fleet):
    alerts = []
    cut_off = await fleet.join(address=f"{HOST}:{free_ports(1)[0]}")

    async def is_reported():
        return alerts

    with cut_off.store.notifications.listen("alert", alerts.append):
        run = await cut_off.start(where)
        assert (await eventually(is_reported))[0]["name"] == "temporal_unreachable"
    connected = await fleet.join()
    assert (await ended(connected, run))["output"] == connected.worker.id


async def test_mutual_tls_and_an_api_key(fleet, temporal):
    for name in ("server", "client"):
        make = f"openssl req -x509 -newkey rsa:2048 -nodes -keyout {name}.key -out {name}.pem -subj /CN={name}"
        extensions = ["-addext", "subjectAltName=DNS:temporal.test", "-addext", "basicConstraints=CA:FALSE"]
        subprocess.run(make.split() + extensions, cwd=fleet.folder, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=fleet.folder / "client.pem")
    context.load_cert_chain(fleet.folder / "server.pem", fleet.folder / "server.key")
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2"])
    sent = bytearray()

    async def pipe(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(2**16):
                sent.extend(data)
                writer.write(data)

    async def terminate_tls(reader, client):
        answers, server = await asyncio.open_connection(HOST, temporal.port)
        await asyncio.gather(pipe(reader, server), pipe(answers, client))

    proxy = await fleet.stack.enter_async_context(await asyncio.start_server(terminate_tls, HOST, 0, ssl=context))
    tls = {"tls_ca": "server.pem", "tls_cert": "client.pem", "tls_key": "client.key"}
    address = f"{HOST}:{proxy.sockets[0].getsockname()[1]}"
    # HTTP/2 may send a header in its Huffman code, where each X takes exactly one byte, 0xFC, wherever it starts.
    rig = await fleet.join(address=address, tls_server_name="temporal.test", api_key="X" * 40, **tls)
    assert (await rig.run(where))["status"] == "succeeded"
    spellings = [b"X", *(bytes([(0xFCFC >> shift) & 0xFF]) for shift in range(8))]
    assert any(byte * 39 in sent for byte in spellings)
    with pytest.raises(UsageError, match=r"temporal\.tls_ca: cannot read missing\.pem"):
        await fleet.join(tls_ca="missing.pem")
