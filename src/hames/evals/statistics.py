"""The few statistics that evals and rollouts need."""

import math
from collections.abc import Sequence

Z_95 = 1.96
# The test weighs two hypotheses: that the canary fails 10 times as often as the stable version, or twice as often.
RATIOS = (10.0, 2.0)
WEIGHTS = (0.75, 0.25)
# By Ville's inequality, a canary that is no worse reaches this much evidence in at most 1 rollout in 25.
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
    """The p-value: how often two equal variants would split the cases on which they differ at least this unevenly."""
    total = better + worse
    return min(1.0, 2 * sum(math.comb(total, count) for count in range(min(better, worse) + 1)) / (1 << total))


def percentile(values: Sequence[float], share: float) -> float | None:
    return sorted(values)[math.ceil(share * len(values)) - 1] if values else None


def after_failure(evidence: Sequence[float], on_canary: bool, share: float) -> list[float]:
    """Update a sequential probability ratio test with one failure. `evidence` has a log ratio for each of `RATIOS`.

    If the versions are equal, the canary's share of failures equals its share of runs, whatever the failure rate is and
    however it drifts. So the test needs no baseline, and an outage that hits both versions proves nothing.
    """
    return [
        logged + math.log((ratio if on_canary else 1) / (share * ratio + 1 - share))
        for logged, ratio in zip(evidence, RATIOS, strict=True)
    ]


def is_worse(evidence: Sequence[float]) -> bool:
    odds = sum(weight * math.exp(min(logged, 100)) for logged, weight in zip(evidence, WEIGHTS, strict=True))
    return odds >= ENOUGH_EVIDENCE
