"""Run seeds from the tests folder: python -m simulation FIRST [COUNT [WORLD]]. One seed alone prints its journals."""

import gc
import importlib
import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path

logging.disable(logging.WARNING)
first, count = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 1
simulate = importlib.import_module(f"simulation.{sys.argv[3] if sys.argv[3:] else 'world'}").simulate
gc.freeze()  # With these, collecting garbage no longer takes a tenth of the time.
gc.set_threshold(100_000)
faults, failed = Counter(), 0
with tempfile.TemporaryDirectory() as folder:
    for seed in range(first, first + count):
        world = simulate(seed, Path(folder))
        faults.update(world.faults)
        if world.promises.broken:
            failed += 1
            print(f"seed {seed}: {world.promises.broken[0]}", flush=True)
    if count == 1:
        for file in Path(folder).glob("*/*.toml"):
            print(file.read_text())
        for run, seq, kind, path, at, data in world.connection.execute(
            "SELECT run, seq, kind, path, at, plain(data) FROM events ORDER BY run, seq"
        ):
            print(f"{run[-4:]} {seq:3} {at % 1000:8.3f} {kind:14} {path:20} {data.decode()[:200]}")
print(f"{count:,} seeds from {first:,}: {failed} failed. Faults: {dict(faults)}")
sys.exit(bool(failed))
