"""Sends every request of a scripted model over the wire to a vendor's stand-in, which gives the script's reply.

Any test of agents then also shows that the vendor accepts its requests. As a plugin, it does so for a whole test run:

    pytest -p support.through_vendor --vendor anthropic tests/agents
"""

import asyncio
import contextlib
import dataclasses
import weakref

import pytest

from hames.clock import Clock
from hames.definitions.models import ModelSpec
from hames.errors import ModelError
from hames.models.provider import first_dialect, step_down
from hames.models.providers.adapter import Adapter
from hames.models.providers.chat import ChatClient
from hames.models.tool_calls import wire_name
from hames.testing.model import _Script
from support.chat_server import Call, says
from support.vendors import VENDORS


@contextlib.contextmanager
def through(vendor, monkeypatch, *, stream=False):
    """Yields the refusals that Hames could not get around. `vendor` is a stand-in that is serving."""
    spec, scripted, refused = ModelSpec(**vendor.entry()), _Script.complete, []
    adapters = weakref.WeakKeyDictionary()

    async def exchange(request):
        if spec.provider == "openai":
            async with contextlib.AsyncExitStack() as stack:
                stack.push_async_callback((client := ChatClient(spec, Clock())).close)
                return await client.complete(request)
        adapter = adapters.setdefault(asyncio.get_running_loop(), Adapter(spec, Clock()))
        await adapter.prepare()
        return await adapter.complete(request)

    async def complete(script, request):
        wanted = await scripted(script, request)
        reply = says(wanted.text, calls=[Call(wire_name(each.name), each.arguments) for each in wanted.calls])
        dialect = dataclasses.replace(first_dialect(spec), native_tools=request.dialect.native_tools)
        sent = dataclasses.replace(request, live=_Unwatched() if stream else None, dialect=dialect)
        while True:
            vendor.by_request_id[sent.id] = reply
            try:
                got = await exchange(sent)
            except ModelError as error:
                if simpler := step_down(sent, error):
                    sent.dialect = simpler
                    continue
                refused.append(error.message)
                raise
            # The script's own usage is kept, since tests of budgets count on it.
            return dataclasses.replace(got, input_tokens=None, output_tokens=None)

    with monkeypatch.context() as patched:
        patched.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patched.setattr(_Script, "complete", complete)
        yield refused


class _Unwatched:
    def __getattr__(self, _):
        return lambda *_: None


def pytest_addoption(parser):
    parser.addoption("--vendor", choices=VENDORS, required=True)


@pytest.fixture(scope="session")
def vendor_of_the_run(request):
    with VENDORS[request.config.getoption("vendor")]() as vendor:
        yield vendor


@pytest.fixture(autouse=True)
def every_script_through_the_vendor(vendor_of_the_run, monkeypatch):
    with through(vendor_of_the_run, monkeypatch) as refused:
        yield
    assert not refused
