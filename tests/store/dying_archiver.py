"""Archives the store at the URL given into ./cold, and kills itself at the step given."""

import asyncio
import os
import signal
import sys
from pathlib import Path

from hames.clock import Clock
from hames.definitions.settings import ArchiveSettings
from hames.store.archive import mover
from hames.store.store import open_store


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


async def main(url, step):
    store = await open_store(url, Path.cwd(), Clock(), ArchiveSettings(url="cold"))
    if step == "writing":
        os.fsync = die
    else:
        owner, name = {
            "uploaded": (store.archive.bucket, "put"),
            "verified": (store.archive.bucket, "get"),
            "deleting": (mover, "drop_archived_contents"),
            "committed": (store.database, "transact"),
        }[step]
        original = getattr(owner, name)

        async def then_die(*args):
            die(await original(*args))

        setattr(owner, name, then_die)
    await mover.archive_runs(store, 1e12)


asyncio.run(main(*sys.argv[1:]))
