"""How time and memory grow with ten times the steps, the envs, the actions and a graph's nodes.

    python -m benchmark.scaling

Each figure comes from a new process. Run nothing else meanwhile.
"""

from functools import partial
from pathlib import Path

import tyro

from benchmark import store
from benchmark.speed import DQN, PPO, Workload, free
from benchmark.timing import sides
from benchmark.timing.workloads import Stopwatch

SMALL = {"num_envs": 2, "num_steps": 16}  # a default rollout of large graphs would not fit in memory
# What grows, its smaller size, and the run of a given size.
CASES = [
    ("steps", 16_384, lambda n: Workload("ppo_mask", free(10), PPO, n)),
    ("steps", 8192, lambda n: Workload("dqn_mask", free(10), DQN | {"buffer_size": 8192}, n)),
    ("envs", 8, lambda n: Workload("ppo_mask", free(10), PPO | {"num_envs": n}, 30_720, 10_240)),
    ("actions", 130, lambda n: Workload("ppo_mask", free(n), PPO, 15_360)),
    ("nodes", 1000, lambda n: Workload("extras.ppo_per_action", {"env_id": "Ring", "nodes": n}, SMALL, 32, 32)),
]


def measure(work: Workload) -> store.Row:
    with sides.new_process() as process:
        run = process.submit(
            sides.ours, work.script, work.env, work.flags, Stopwatch(work.warm_up, work.steps)
        ).result()
    return {"steps_a_second": f"{run['sps']:.1f}", "peak_MB": round(run["peak_mb"])}


def main(results: Path = store.NEW / "scaling.csv") -> None:
    for what, small, workload in CASES:
        for size in small, 10 * small:
            work = workload(size)
            store.run_once(
                results, {"task": work.script, "learner": f"{what}: {size}", "seed": 1}, partial(measure, work)
            )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
