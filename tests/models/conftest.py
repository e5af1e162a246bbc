import pytest

from support.chat_server import ChatServer
from support.model_rig import ModelRig


@pytest.fixture
async def server():
    async with ChatServer() as serving:
        yield serving


@pytest.fixture
async def models(rig, server):
    """Its default entry is `server`."""
    opened = ModelRig(rig, server.url)
    yield opened
    await opened.close()
