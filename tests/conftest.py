import asyncio
import os

import pytest

from support.llama import llama_url as llama_url
from support.rig import Rig
from support.site import Site
from support.stores import postgres as postgres
from support.stores import s3 as s3
from support.stores import store_url as store_url
from support.stores import temporal as temporal


@pytest.fixture
async def rig(tmp_path):
    async with Rig(tmp_path) as opened:
        yield opened


@pytest.fixture
async def project(tmp_path):
    from support.project import TestProject

    (folder := tmp_path / "project").mkdir()
    made = TestProject(folder)
    yield made
    await made.restart()


@pytest.fixture
async def site():
    async with Site() as opened:
        yield opened


@pytest.fixture
def until():
    async def until(condition):
        async with asyncio.timeout(60):
            while not condition():
                await asyncio.sleep(0.005)

    return until


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With HAMES_NO_SKIP set, a test that lacks a program or data fails."""
    report = yield
    if report.skipped and os.environ.get("HAMES_NO_SKIP"):
        report.outcome, report.longrepr = "failed", f"skipping is not allowed: {report.longrepr[-1]}"
    return report
