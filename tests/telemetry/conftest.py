import pytest

from support import watched
from support.chat_server import ChatServer


@pytest.fixture
async def model():
    async with ChatServer(watched.reply) as server:
        yield server


@pytest.fixture
async def receiver():
    async with watched.Receiver() as opened:
        yield opened


@pytest.fixture
def flush(project):
    async def flush():
        await (await project.engine()).telemetry.flush()

    return flush
