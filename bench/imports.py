"""How long the usual import takes in a fresh process, without the start of Python itself."""

import statistics
import subprocess
import sys

IMPORT = "from hames import Runtime, Agent, Model"
TIMED = f"import time; began = time.perf_counter(); {IMPORT}; print(time.perf_counter() - began)"

if __name__ == "__main__":
    taken_s = [float(subprocess.check_output([sys.executable, "-c", TIMED])) for _ in range(9)]
    print(f"`{IMPORT}`: {statistics.median(taken_s):.2f} s")
