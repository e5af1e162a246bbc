"""Opens a store again and again, dying after one more of its migration scripts each time. Prints how often it died."""

import asyncio
import itertools
import os
import signal
import sys
from pathlib import Path

from hames.clock import Clock
from hames.store.drivers import postgres, sqlite
from hames.store.store import open_store


def die_after(scripts):
    done = itertools.count()
    for kind in (sqlite._Transaction, postgres._Transaction):

        async def execute_script(transaction, sql, execute=kind.execute_script):
            await execute(transaction, sql)
            if next(done) == scripts:
                os.kill(os.getpid(), signal.SIGKILL)

        kind.execute_script = execute_script


async def migrate():
    async with await open_store(sys.argv[1], Path.cwd(), Clock()):
        pass


for kills in itertools.count():
    if not (child := os.fork()):
        die_after(kills)
        asyncio.run(migrate())
        os._exit(0)
    if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        print(kills)
        sys.exit(code)
