import pytest

from support.peers import Billing


@pytest.fixture
async def billing(tmp_path, site):
    async with Billing(tmp_path / "billing", site) as opened:
        yield opened
