"""How time and memory grow with steps, envs, actions and a graph's nodes, and the speed on microRTS and batched games.

    python -m benchmark.scaling
    python -m benchmark.scaling --only graph

Each figure comes from a new process. Run nothing else meanwhile.
"""

import importlib
import json
import tempfile
from typing import Literal, get_args

import tyro

from benchmark.speed import PPO, WORKLOADS, free
from benchmark.timing import sides
from benchmark.timing.sides import Settings
from benchmark.timing.workloads import Stopwatch

Part = Literal["steps", "envs", "actions", "graph", "microrts", "games"]


def run(script: str, env: Settings, flags: Settings, steps: int, warm_up: int = 2048) -> dict[str, float]:
    with sides.new_process() as process:
        return process.submit(sides.ours, script, env, flags, Stopwatch(warm_up, steps)).result()


def row(what: str, small: float, large: float) -> None:
    print(f"| {what} | {small:,.0f} | {large:,.0f} | {large / small:.2f} |", flush=True)


def self_play_speed(env_id: str, steps: int) -> float:
    script = importlib.import_module("extras.ppo_selfplay_mask")
    with tempfile.TemporaryDirectory() as run_dir:
        flags = {"num_envs": 256, "num_steps": 32, "eval_episodes": 0, "cuda": False}
        return script.train(script.Args(env_id=env_id, total_timesteps=steps, run_dir=run_dir, **flags))["sps"]


def main(only: tuple[Part, ...] = get_args(Part), graph_flags: str = '{"num_envs": 2, "num_steps": 16}') -> None:
    """
    Args:
        graph_flags: flags of extras/ppo_per_action.py, as JSON with `num_envs` and `num_steps`.
    """
    print("| Ten times the... | Before | After | Ratio |\n|---|---|---|---|")
    if "steps" in only:
        for name, steps in ("discrete-10", 20_000), ("dqn", 8000), ("ddpg", 4000):
            work = WORKLOADS[name]
            flags = work.flags | ({} if work.script == "ppo_mask" else {"buffer_size": steps})
            peaks = [run(work.script, work.env, flags, total - 2048)["peak_mb"] for total in (steps, 10 * steps)]
            row(f"steps, {work.script} from {steps:,}: peak MB", *peaks)
    if "envs" in only:
        times = [128e3 * n / run("ppo_mask", free(10), PPO | {"num_envs": n}, 30_720, 10_240)["sps"] for n in (8, 80)]
        row("envs, ppo_mask from 8: ms per rollout and update", *times)
    if "actions" in only:
        times = [1024e3 / run("ppo_mask", free(n), PPO, 15_360)["sps"] for n in (130, 1300)]
        row("actions, ppo_mask from 130: ms per rollout and update", *times)
    if "graph" in only:
        flags = json.loads(graph_flags)
        rollout = flags["num_envs"] * flags["num_steps"]
        graphs = [{"env_id": "Ring", "nodes": nodes} for nodes in (1000, 10_000)]
        runs = [run("extras.ppo_per_action", graph, flags, rollout, rollout) for graph in graphs]
        row(f"nodes, ppo_per_action from 1,000: ms per {rollout} steps", *(1e3 * rollout / r["sps"] for r in runs))
        row("nodes, ppo_per_action from 1,000: peak MB", *(r["peak_mb"] for r in runs))
    if "microrts" in only:
        print("\n| microRTS map, ppo_mask --sparse-obs | Seed | Steps/s | Time in the env |\n|---|---|---|---|")
        for size in "10x10", "24x24":
            for seed in 1, 2, 3:  # Java compiles the engine during the first steps, so the warm-up is long
                env = {"env_id": f"envs:MicrortsMining{size}-v0"}
                timed = run("ppo_mask", env, {"sparse_obs": True, "seed": seed}, 40_960, 40_960)
                print(f"| {size} | {seed} | {timed['sps']:.0f} | {timed['env_share']:.0%} |", flush=True)
    if "games" in only:
        batched = self_play_speed("envs.connect_four:ConnectFour", 200_000)
        separate = self_play_speed("classic/connect_four-v3", 30_000)
        print(f"\nConnect Four: {batched:,.0f} steps/s batched, {batched / separate:.1f} times those on PettingZoo's")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
