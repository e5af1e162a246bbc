"""What a template costs on each of its three paths, how soon a runaway is stopped, and how quickly help comes."""

import contextlib
import subprocess
import sys
import time
import timeit

from hames.definitions.templates.render import render
from hames.errors import StepError

NAMES = {"rate": {"tone": "bad", "score": 3}, "rows": [{"n": n} for n in range(100_000)]}
DOUBLING = "{% set n = namespace(v=[1]) %}{% for _ in range(60) %}{% set n.v = [n.v, n.v] %}{% endfor %}{{ n.v }}"
CASES = {
    "a field (no engine)": ("{{ rate.tone }}", 10_000),
    "a guard (in process)": ("{{ rate.tone == 'bad' }}", 2000),
    "a product (sandbox)": ("{{ rate.score * 2 }}", 1000),
    "a loop over 100,000 rows": ("{% for row in rows %}{{ row.n }}{% endfor %}", 1),
    "stopping an endless loop": ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", 1),
    "stopping an endless value": (DOUBLING, 1),
}


def attempt(template: str) -> None:
    with contextlib.suppress(StepError) if "range" in template else contextlib.nullcontext():
        render(template, NAMES)


def start_s() -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "hames", "--help"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


if __name__ == "__main__":
    for name, (template, number) in CASES.items():
        best_s = min(timeit.repeat(lambda template=template: attempt(template), number=number, repeat=3)) / number
        print(f"{name:<28}{best_s * 1000:10.4f} ms")
    print(f"{'hames --help':<28}{min(start_s() for _ in range(5)) * 1000:10.4f} ms")
