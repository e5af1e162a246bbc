"""The promises under ordinary use, with no crash. These tests go through the public API where they can."""

import functools

import pytest

import hames


@pytest.fixture
def open_runtime(project, store_url):
    return functools.partial(hames.Runtime, project.folder, store=store_url)


@pytest.fixture
async def runtime(open_runtime):
    async with open_runtime() as opened:
        yield opened
