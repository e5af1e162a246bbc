import pytest

from support.rig import Rig


@pytest.fixture
async def rig(tmp_path):
    async with Rig(tmp_path) as opened:
        yield opened
