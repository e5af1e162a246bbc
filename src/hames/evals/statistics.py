"""The few statistics that evals and rollouts need."""

import math
from collections.abc import Sequence

Z_95 = 1.96
# The canary is thought this many times as likely to fail, with these weights: much worse, or somewhat.
RATIOS = (10.0, 2.0)
WEIGHTS = (0.75, 0.25)
# By Ville's inequality, an equal canary ever gets evidence this strong in at most 1 of so many rollouts.
ENOUGH_EVIDENCE = 25


def interval(rate: float, count: int) -> tuple[float, float]:
    """Wilson's 95% interval."""
    if not count:
        return 0.0, 1.0
    spread = Z_95**2 / count
    half = math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    low, high = ((rate + spread / 2 + sign * half) / (1 + spread) for sign in (-1, 1))
    return max(round(low, 4), 0.0), min(round(high, 4), 1.0)


def sign_test(better: int, worse: int) -> float:
    """How often two equal variants would split the cases on which they differ at least this unevenly."""
    total = better + worse
    return min(1.0, 2 * sum(math.comb(total, count) for count in range(min(better, worse) + 1)) / (1 << total))


def percentile(values: Sequence[float], share: float) -> float | None:
    return sorted(values)[math.ceil(share * len(values)) - 1] if values else None


def after_failure(evidence: Sequence[float], on_canary: bool, share: float) -> list[float]:
    """A sequential probability ratio test on whose failure it was. `evidence` has a log ratio for each of `RATIOS`.

    If the versions are equal, a failure is the canary's as often as a run is, however high the rate of failures and
    however it drifts. So no baseline is needed, and an outage that hits both proves nothing.
    """
    return [
        logged + math.log((ratio if on_canary else 1) / (share * ratio + 1 - share))
        for logged, ratio in zip(evidence, RATIOS, strict=True)
    ]


def is_worse(evidence: Sequence[float]) -> bool:
    odds = sum(weight * math.exp(min(logged, 100)) for logged, weight in zip(evidence, WEIGHTS, strict=True))
    return odds >= ENOUGH_EVIDENCE
