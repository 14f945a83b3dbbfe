"""Plays each evaluation problem many times, and keeps the best episode."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mask_tools.errors import InputError
from mask_tools.evaluating.episodes import Arena, Plays, Scores, rank_of, summarise
from mask_tools.evaluating.player import Player, in_eval_mode
from mask_tools.files import write_file
from mask_tools.reading.arrays import as_array
from mask_tools.stepping.envs import EVALUATION, TRAINING, Envs
from mask_tools.stepping.making import global_generators_kept
from mask_tools.stepping.stepper import Episode

DIFFERENCES = {"start": "its first observations differ", "return": "the same actions earned different returns"}


class FirstLegal:
    def begin(self) -> None:
        pass

    def act_in(self, envs: Envs, wanted: np.ndarray) -> Tensor:
        return envs.mask.byte().argmax(-1, keepdim=True)


def attempt(envs: Envs, first: int, count: int, player: Plays, number: int = 0) -> list[Episode]:
    """One episode in each of the first `count` envs. `first` is the number of the first of these problems."""
    envs.restart([envs.args.seed, first, EVALUATION], envs.args.eval_max_steps)
    torch.manual_seed(envs.rng.integers(2**31) + number)  # the same problems, but other draws
    player.begin()
    starts = envs.now.obs
    actions = []
    ended: dict[int, Episode] = {}
    while not ended.keys() >= set(range(count)):
        action = player.act_in(envs, np.ones(envs.num_envs, bool))
        actions.append(as_array(action))
        envs.episodes.clear()
        envs.step(action)
        ended = {episode["env"]: episode for episode in envs.episodes} | ended
    taken = np.array(actions)
    return [ended[i] | {"start": starts[i], "actions": taken[: ended[i]["length"], i]} for i in range(count)]


def require_same(episodes: list[Episode], others: list[Episode], key: str) -> None:
    for one, other in zip(episodes, others):
        if np.shape(one[key]) != np.shape(other[key]) or not np.allclose(one[key], other[key], 1e-9, 0):
            raise InputError(
                f"--eval-best-of needs the same problem after the same reset(seed=...), but {DIFFERENCES[key]}. Let "
                "the env draw everything from self.np_random, and carry nothing over from earlier episodes"
            )


def require_same_problems(envs: Envs) -> None:
    """Before training, so that a refusal wastes none. The envs then start as they would have."""
    step = envs.global_step
    once, again = (attempt(envs, 0, envs.num_envs, FirstLegal()) for _ in range(2))
    require_same(once, again, "start")
    require_same(once, again, "return")
    envs.global_step = step
    envs.restart([envs.args.seed, step, TRAINING])


@global_generators_kept()
def evaluate_best_of(agent: Any, arena: Arena, attempts: int) -> Scores:
    """The best of that many sampled episodes for each problem. Their actions go to best_episodes.json."""
    envs, args = arena.envs, arena.args
    player = Player(agent, envs.form, greedy=False)
    best: list[Episode] = []
    kept = []
    with in_eval_mode(agent):
        for first in range(0, args.eval_episodes, envs.num_envs):
            count = min(envs.num_envs, args.eval_episodes - first)
            arena.begin(first)
            leaders = attempt(envs, first, count, player)
            for number in range(1, attempts):
                rivals = attempt(envs, first, count, player, number)
                require_same(leaders, rivals, "start")
                leaders = [max(pair, key=lambda episode: rank_of([episode])) for pair in zip(leaders, rivals)]
            best += leaders
            for env, episode in enumerate(leaders):
                actions = episode["actions"][:, 0] + envs.action_space.start
                seed = envs.seeds[0 if envs.batched else env]
                kept.append({"seed": seed, "copy": env, "return": episode["return"], "actions": actions.tolist()})
    kwargs = json.loads(args.env_kwargs)
    files = [value for value in kwargs.values() if isinstance(value, str) and os.path.isfile(value)]
    hashes = {file: hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files}  # to notice a later edit
    made_by = {"env_id": args.env_id, "env_kwargs": kwargs, "sha256": hashes, "num_envs": envs.num_envs}
    write_file(Path(args.run_dir or "", "best_episodes.json"), json.dumps(made_by | {"episodes": kept}))
    return summarise(best, args.log_info, "eval_best_of")
