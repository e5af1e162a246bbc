"""Fixtures for real servers, and for running one test on each kind of store."""

import asyncio

import pytest

import servers
from hames.errors import StoreUnavailable
from support.rig import Rig


def running(kind):
    try:
        server = kind()
    except servers.MissingProgram as error:
        pytest.skip(str(error))
    with server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    yield from running(servers.Postgres)


@pytest.fixture
def own_postgres():
    """For a test that restarts it."""
    yield from running(servers.Postgres)


@pytest.fixture(scope="session")
def temporal():
    yield from running(servers.Temporal)


@pytest.fixture(scope="session")
def s3():
    yield from running(servers.S3)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.heavy)])
def store_url(request):
    if request.param == "sqlite":
        return "sqlite:///hames.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture(name="rig")
async def rig_on_each_store(tmp_path, store_url):
    async with Rig(tmp_path, store_url) as opened:
        yield opened


def lose_commit_replies(store):
    """From now on, every transaction commits, reports an outage, and is repeated."""
    transact, repeating = store.database.transact, False

    async def losing(work):
        nonlocal repeating
        result = await transact(work)
        if repeating := not repeating:
            raise StoreUnavailable("the reply was lost")
        return result

    store.database.transact = losing


async def eventually(check):
    """For what another process or a server does, and gives no signal of. The test's timeout bounds it."""
    while not (result := await check()):
        await asyncio.sleep(0.05)
    return result
