"""Plays runs of extras/ppo_team_mask.py on the whole game of microRTS against each bot, from each corner.

    python -m mask_tools.study benchmark/studies/battle_wins.toml
    python -m benchmark.judges.battle runs/battle_wins
    python -m benchmark.judges.battle --baseline 8x8

Actions are sampled, since a scripted bot answers the same moves in the same way.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from PIL import Image

from benchmark import store
from envs.battle import MIX, worker_rush
from envs.microrts.game import BOTS, CORNERS
from extras import ppo_team_mask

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


def against(policy: Callable[..., Any], args: Any, bot: str, games: int = GAMES, **keywords: str) -> tuple[float, int]:
    """The share of games won, and how many games differed from each other in some board."""
    env = gym.make(args.env_id, **json.loads(args.env_kwargs) | {"bots": bot} | keywords)
    torch.manual_seed(EVAL_SEED)
    won = 0
    courses = set()
    for game in range(games):
        boards, wins = zip(*play(policy, env, game))
        courses.add(hashlib.sha256(np.array(boards).tobytes()).digest())
        won += wins[-1]
    return won / games, len(courses)


def judge(run_dir: Path | None, args: Any, corner: str, games: dict[str, int]) -> store.Row:
    """`games` has their number for each bot. With no run, the scripted worker rush plays."""
    rng = np.random.default_rng(EVAL_SEED)
    policy = ppo_team_mask.load(run_dir) if run_dir else lambda obs, masks, **_: worker_rush(obs, masks, rng)
    played = {bot: against(policy, args, bot, count, corner=corner) for bot, count in games.items() if count}
    shares = {bot: share for bot, (share, _) in played.items()}
    shares["mean"] = float(np.mean([shares[bot] for bot in MIX]))
    if unseen := [shares[bot] for bot in played if bot not in MIX]:
        shares |= {"unseen_mean": float(np.mean(unseen)), "unseen_worst": min(unseen)}
    figures: store.Row = {name: f"{share:.2f}" for name, share in shares.items()}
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


def main(
    folder: tyro.conf.Positional[Path | None] = None,
    baseline: str = "16x16",
    games: int = GAMES,
    unseen_games: int = 10,
    gif: Path | None = None,
) -> None:
    """
    Args:
        folder: a run, or a folder of runs. Without one, the scripted worker rush is judged.
        baseline: the board that it plays on.
        games: against each of the four bots of training, from each corner.
        unseen_games: the same for each of the other bots.
        gif: in place of judging, draw the first game that the first run wins against Coac.
    """
    players: list[tuple[Path | None, Any, store.Row]] = []
    if folder is None:
        args = ppo_team_mask.Args(env_id=f"envs:MicrortsBattle{baseline}-v0")
        players.append(
            (None, args, {"task": f"{baseline}, no training", "learner": "scripted worker rush", "seed": ""})
        )
    for path in sorted(folder.glob("**/result.json")) if folder else []:
        if "set-aside" in str(path):
            continue
        _, _, args = ppo_team_mask.load_agent(path.parent)
        if gif:
            return film(ppo_team_mask.load(path.parent), args.env_id, gif)
        board = args.env_id.removeprefix("envs:MicrortsBattle").removesuffix("-v0")
        key = {"task": f"{board}, {args.total_timesteps:,} steps", "learner": args.exp_name, "seed": args.seed}
        players.append((path.parent, args, key | {"weights": store.weights_digest(path.parent)}))
    if not players:
        raise SystemExit(f"error: no run in {folder} has finished: see docs/benchmarks.md")
    if games < 1 or unseen_games < 0:
        raise SystemExit("error: --games must be at least 1, and --unseen-games at least 0")
    counts = {bot: games if bot in MIX else unseen_games for bot in BOTS}
    for (run_dir, args, key), corner in product(players, CORNERS):
        key = key | {"task": f"{key['task']}, {corner}", "games": games, "unseen_games": unseen_games}
        store.run_once(store.NEW / "battle_corners.csv", key, partial(judge, run_dir, args, corner, counts))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
