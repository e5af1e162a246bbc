"""How often the canary rule rolls back, in seeded simulations. The figures depend on no hardware."""

import statistics
from random import Random

from hames.evals.rollouts import Rollout

SEEDS = range(1000)


def canary_runs_until_rollback(seed: int, share: float, rates: tuple[float, float], limit: int) -> int | None:
    """None if it survives `limit` of its runs. `rates` are the failure rates of the stable version and the canary."""
    random, runs = Random(seed), 0
    rollout = Rollout("id", "name", "workflow", "1", 0, "2", "running", share)
    while runs < limit:
        on_canary = random.random() < share
        runs += on_canary
        rollout.count(on_canary, random.random() < rates[on_canary])
        if rollout.state == "rolled_back":
            return runs
    return None


if __name__ == "__main__":
    for share in (0.05, 0.1, 0.25, 0.5):
        caught = [runs for seed in SEEDS if (runs := canary_runs_until_rollback(seed, share, (0.02, 0.3), 50))]
        survived = sum(canary_runs_until_rollback(seed, share, (0.02, 0.02), 1000) is None for seed in SEEDS)
        print(
            f"share {share:.0%}: 30% against 2% is rolled back within 50 runs in {len(caught)} of {len(SEEDS)} seeds "
            f"(median {statistics.median(caught):g} runs); an equal one survives 1,000 runs in {survived}"
        )
