import pytest

from support.llama import llama_url as llama_url
from support.rig import Rig


@pytest.fixture
async def rig(tmp_path):
    async with Rig(tmp_path) as opened:
        yield opened
