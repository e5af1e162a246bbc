import pytest

from support.rig import Rig
from support.stores import own_postgres as own_postgres
from support.stores import rig_on_each_store as rig_on_each_store


@pytest.fixture
async def other(rig):
    """What a second process has: its own connections and worker, on the same store."""
    async with Rig(rig.folder, rig.url, rig.clock) as opened:
        opened.bodies = rig.bodies
        yield opened
