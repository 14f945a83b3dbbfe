"""Trains and evaluates every script on envs that check each action. Fails on a forbidden one or on any NaN.

    python -m benchmark.soak
    python -m benchmark.soak --share 10

Masks are random, from one legal action to all. Bounds and polytopes are random, from zero width to a million. The board
games need envpool. A case that has passed is stored in --results and skipped on a restart.
"""

import importlib
import importlib.util
import json
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import tyro
from gymnasium.envs.registration import EnvSpec
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmark import store
from benchmark.safety.raising_envs import Strict
from benchmark.safety.refereed_pool import Referee
from benchmark.training import quiet_folder

PPO = {"update_epochs": 2, "num_steps": 32}
REPLAY = {"train_frequency": 64}
SEARCH = {"simulations": 8, "eval_simulations": 8, "hidden_sizes": (64, 64), "perfect_information": True}
TEACHER = {"teacher": "method:teacher", "num_updates": 8}
POOL = {"env_wrapper": ("mask_tools:PlayerRows",), "mask_source": "info:legal_action_mask", "num_envs": 256}


class Case(NamedTuple):
    script: str
    env: str  # a name in benchmark/safety/raising_envs.py, or "envpool"
    keywords: dict[str, Any]  # for the env
    flags: dict[str, Any]
    steps: int = 80_000


CASES = [
    Case("ppo_mask", "Masks", {"nvec": [12]}, PPO, 300_000),
    Case("ppo_mask", "Masks", {"nvec": [9, 1, 4]}, PPO | {"sparse_obs": True}),
    Case("ppo_mask", "Masks", {"nvec": [2] * 4, "binary": True}, PPO),
    Case("ppo_full_mask", "Dependent", {"nvec": [6, 5]}, PPO),
    Case("dqn_mask", "Masks", {"nvec": [12]}, REPLAY | {"dueling": True}),
    Case("dqn_mask", "game", {}, REPLAY),
    Case("extras.ppo_selfplay_mask", "game", {}, PPO),
    Case("extras.ppo_lstm_mask", "Masks", {"nvec": [12]}, PPO),
    Case("extras.ppo_team_mask", "Units", {}, PPO),
    Case("extras.ppo_per_action", "Masks", {"nvec": [4]}, PPO),
    Case("extras.alphazero_mask", "Puzzle", {"nvec": [12]}, SEARCH, 10_000),
    Case("extras.alphazero_mask", "game", {"chance": False}, SEARCH, 4000),
    Case("extras.imitate_mask", "Masks", {"nvec": [9, 1, 4]}, TEACHER, 50_000),
    Case("extras.imitate_mask", "Dependent", {"nvec": [6, 5]}, TEACHER | {"student": "ppo_full_mask"}, 50_000),
    Case("extras.imitate_mask", "Masks", {"nvec": [4]}, TEACHER | {"student": "extras.ppo_per_action"}, 50_000),
    Case("extras.imitate_mask", "Units", {}, TEACHER | {"student": "extras.ppo_team_mask"}, 50_000),
    Case("ddpg_bounded", "Bounds", {}, REPLAY),
    Case("extras.ppo_bounded", "Bounds", {}, PPO),
    Case("extras.ppo_bounded", "Mixed", {}, PPO),
    Case("extras.ppo_bounded", "constrained", {}, PPO, 15_000),
    Case("minimal.ppo_mask", "Masks", {"nvec": [9, 1, 4]}, PPO, 50_000),
    Case("minimal.ppo_full_mask", "Dependent", {"nvec": [6, 5]}, PPO, 50_000),
    Case("minimal.dqn_mask", "Masks", {"nvec": [12]}, REPLAY, 50_000),
    Case("minimal.ddpg_bounded", "Bounds", {}, REPLAY, 50_000),
    Case("minimal.acer_mask", "Masks", {"nvec": [12]}, {}, 50_000),
    Case("minimal.ppo_mask_torchrun", "Masks", {"nvec": [12]}, PPO, 50_000),
    Case("dqn_mask", "envpool", {"task": "TicTacToe-v1", "threads": 4}, REPLAY | POOL),
    Case("dqn_mask", "envpool", {"task": "ConnectFour-v1", "threads": 4}, REPLAY | POOL),
    Case("dqn_mask", "envpool", {"task": "Hex-v1", "threads": 4}, REPLAY | POOL),
    Case("extras.ppo_selfplay_mask", "envpool", {"task": "TicTacToe-v1", "threads": 4}, PPO | POOL),
    Case("extras.ppo_selfplay_mask", "envpool", {"task": "ConnectFour-v1", "threads": 4}, PPO | POOL),
    Case("extras.ppo_selfplay_mask", "envpool", {"task": "Hex-v1", "threads": 4}, PPO | POOL),
]


def soak(case: Case) -> store.Row:
    """The actions that the envs checked, evaluation included, and how many of those had only one legal value."""
    began = time.process_time()
    Strict.checked = Strict.forced = Referee.illegal = 0
    script = importlib.import_module(case.script)
    env_id = "benchmark.safety." + ("refereed_pool:make" if case.env == "envpool" else f"raising_envs:{case.env}")
    if is_minimal := case.script.startswith("minimal."):  # which takes only registered envs
        gym.registry["Soak-v0"] = EnvSpec("Soak-v0", env_id, disable_env_checker=True)
        env_id = "Soak-v0"
    flags = {"total_timesteps": case.steps, "num_envs": 64, "eval_episodes": 8, "cuda": False} | case.flags
    with quiet_folder() as folder:
        script.train(script.Args(env_id=env_id, env_kwargs=json.dumps(case.keywords), run_dir=folder, **flags))
        if is_minimal:
            numbers = torch.load(f"{folder}/model.pt")
        else:
            numbers = torch.load(f"{folder}/checkpoint.pt")["state"]["agent"]
        events = EventAccumulator(folder, {"scalars": 0}).Reload()
        numbers |= {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    if Referee.illegal:
        raise RuntimeError(f"{Referee.illegal:,} of {Strict.checked:,} actions were forbidden")
    if broken := [name for name, values in numbers.items() if not np.isfinite(np.asarray(values)).all()]:
        raise FloatingPointError(f"NaN or infinity in {broken}")
    return {
        "checked": Strict.checked,
        "forced": int(Strict.forced),
        "CPU_seconds": f"{time.process_time() - began:.1f}",
    }


def main(share: float = 1.0, results: Path = store.NEW / "soak.csv") -> None:
    """
    Args:
        share: a factor on each case's steps. At 1, all take about five CPU minutes.
    """
    cases = [case._replace(steps=round(case.steps * share)) for case in CASES]
    if importlib.util.find_spec("envpool") is None:
        print("Leaving out the board games: they need envpool, of benchmark/requirements-outside.txt.")
        cases = [case for case in cases if case.env != "envpool"]
    passed = []
    for case in cases:
        task = " ".join([case.env, *(f"{name}={value}" for name, value in case.keywords.items())])
        key = {"task": task, "learner": case.script, "seed": 1, "steps": case.steps}
        try:
            passed.append(store.run_once(results, key, partial(soak, case)))
        except Exception as error:  # one case that fails does not stop the others
            print(f"FAILED: {case.script} on {task}: {error!r}", flush=True)
    if len(passed) < len(cases):
        raise SystemExit(f"{len(cases) - len(passed)} of {len(cases)} cases failed.")
    checked, forced = (sum(int(row[column]) for row in passed) for column in ("checked", "forced"))
    print(f"No forbidden action and no NaN in {checked:,} actions, {forced:,} of them with no choice.")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
