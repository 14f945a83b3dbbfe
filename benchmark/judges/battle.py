"""Plays runs of extras/ppo_team_mask.py on the whole game of microRTS against each bot.

    python -m mask_tools.study benchmark/studies/battle.toml
    python -m benchmark.judges.battle runs/battle

Actions are sampled, since a scripted bot answers the same moves in the same way.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tyro
from PIL import Image

from benchmark import store
from envs.battle import MIX
from extras import ppo_team_mask

UNMET = ("HeavyRush", "WorkerDefense")  # no training plays these
GAMES = 100
EVAL_SEED = 1_000_000


def play(policy: Callable[..., Any], env: Any, game: int) -> Iterator[tuple[np.ndarray, bool]]:
    """The board after each step of a game, and whether the game is won."""
    obs, _ = env.reset(seed=EVAL_SEED + game)
    terminated = truncated = False
    while not (terminated or truncated):
        legal = env.conditional_action_mask if hasattr(env, "conditional_action_mask") else env.action_masks()
        obs, _, terminated, truncated, info = env.step(policy(obs, legal, deterministic=False))
        yield obs, info["win"]


def against(policy: Callable[..., Any], args: Any, bot: str) -> tuple[float, int]:
    """The share of games won, and how many games differed from each other in some board."""
    env = gym.make(args.env_id, **json.loads(args.env_kwargs) | {"bots": bot})
    won = 0
    courses = set()
    for game in range(GAMES):
        boards, wins = zip(*play(policy, env, game))
        courses.add(hashlib.sha256(np.array(boards).tobytes()).digest())
        won += wins[-1]
    return won / GAMES, len(courses)


def judge(run_dir: Path, args: Any) -> store.Row:
    played = {bot: against(ppo_team_mask.load(run_dir), args, bot) for bot in (*MIX, *UNMET)}
    figures: store.Row = {bot: f"{share:.2f}" for bot, (share, _) in played.items()}
    return figures | {"distinct": sum(distinct for _, distinct in played.values())}


def film(policy: Callable[..., Any], env_id: str, path: Path) -> None:
    env = gym.make(env_id, bots="Coac", render_mode="rgb_array")
    for game in range(GAMES):
        frames, wins = zip(*((env.render(), won) for _, won in play(policy, env, game)))
        if wins[-1]:
            first, *rest = map(Image.fromarray, frames)
            first.save(path, save_all=True, append_images=rest, duration=[120] * len(rest) + [1500], loop=0)
            return
    raise SystemExit(f"error: the run won none of {GAMES} games against Coac")


def main(folder: tyro.conf.Positional[Path], gif: Path | None = None) -> None:
    """
    Args:
        folder: a run, or a folder of runs.
        gif: in place of judging, draw the first game that the first run wins against Coac.
    """
    finished = [path.parent for path in sorted(folder.glob("**/result.json")) if "set-aside" not in str(path)]
    if not finished:
        raise SystemExit(f"error: no run in {folder} has finished: see docs/battle.md")
    for run_dir in finished:
        _, _, args = ppo_team_mask.load_agent(run_dir)
        if gif:
            return film(ppo_team_mask.load(run_dir), args.env_id, gif)
        board = args.env_id.removeprefix("envs:MicrortsBattle").removesuffix("-v0")
        key = {"task": f"{board}, {args.total_timesteps:,} steps", "learner": args.exp_name, "seed": args.seed}
        key |= {"weights": store.weights_digest(run_dir)}
        store.run_once(store.NEW / "battle.csv", key, partial(judge, run_dir, args))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
