"""Trains with the default flags, records the CPU time, and judges the run. A finished run is skipped on a restart.

python -m benchmark.search.strength --only 'tictactoe/*' 'connect-four/alphazero'
"""

import importlib
import json
import shlex
import shutil
import time
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from benchmark import store
from benchmark.judges.exact import tictactoe_losses
from benchmark.search import exact_value
from envs import bots

SIMULATIONS = 200
ALPHAZERO = "extras.alphazero_mask"
PEGS = "--env-id benchmark.tasks.peg_solitaire:PegSolitaire"


def on_spiel(game: str, moves: int) -> str:
    kwargs = shlex.quote(json.dumps({"game": game}))
    return f"{ALPHAZERO} --env-id mask_tools:OpenSpiel --env-kwargs {kwargs} --total-timesteps {moves}"


CASES = {
    "tictactoe/alphazero": ALPHAZERO,
    "connect-four/alphazero": on_spiel("connect_four", 1_000_000),
    "hex/alphazero": on_spiel("hex(board_size=7)", 200_000),
    "breakthrough/alphazero": on_spiel("breakthrough(rows=6,columns=6)", 150_000),
    "dots-and-boxes/alphazero": on_spiel("dots_and_boxes(num_rows=3,num_cols=3)", 200_000),
    "pegs/alphazero": f"{ALPHAZERO} {PEGS} --total-timesteps 100000",
    "pegs/ppo": f"ppo_mask {PEGS} --total-timesteps 780000",
}


def mcts_bot(obs: Any, mask: Any, game: Any, rng: np.random.Generator) -> int:
    """OpenSpiel's own, with the settings of its example: a random rollout at each leaf, and solved endings kept."""
    import pyspiel

    seed = int(rng.integers(2**31))
    rollouts = pyspiel.RandomRolloutEvaluator(1, seed)
    return pyspiel.MCTSBot(game.game, rollouts, 2.0, SIMULATIONS, 1000, True, seed, False).step(game.spiel_state)


def measure(task: str, command: str, seed: int, folder: Path) -> store.Row:
    name, *words = shlex.split(command)
    script = importlib.import_module(name)

    def run(*flags: str) -> dict[str, Any]:
        return script.train(tyro.cli(script.Args, args=[*words, "--seed", str(seed), "--run-dir", str(folder), *flags]))

    record = folder / "training.json"
    if not record.exists() or json.loads(record.read_text("utf-8"))["command"] != command:
        shutil.rmtree(folder, ignore_errors=True)  # a resumed run would hide some of its CPU time
        start = time.process_time()
        run()
        record.write_text(json.dumps({"command": command, "seconds": time.process_time() - start}), "utf-8")
    row = {"CPU_minutes": f"{json.loads(record.read_text('utf-8'))['seconds'] / 60:.1f}"}
    policy = script.load(folder)
    if task == "tictactoe":
        return row | {"lines_lost": sum(tictactoe_losses(policy))}
    with_search = "--eval-only", "--eval-simulations", str(SIMULATIONS)
    if task == "pegs":
        if name != ALPHAZERO:
            return row | {"network_alone": run("--eval-only")["eval_return_mean"]}
        result = run(*with_search, "--eval-episodes", "1")  # the puzzle and the player are both deterministic
        return row | {"network_alone": result["eval_network_return_mean"], "with_search": result["eval_return_mean"]}
    if task == "connect-four":
        for column, simulations in ("kept_alone", 1), ("kept", SIMULATIONS):  # one simulation follows the network
            row[column] = f"{exact_value.kept(partial(exact_value.searched, policy, simulations)):.3f}"
    opponent = "envs.bots:depth_6" if task == "connect-four" else "benchmark.search.strength:mcts_bot"
    result = run(*with_search, "--eval-opponent", opponent, "--eval-episodes", "100" if "four" in task else "50")
    return row | {"network_alone": result["eval_network_win_rate"], "with_search": result["eval_win_rate"]}


def baseline(name: str, ppo_run: Path) -> store.Row:
    """The share of moves that keep Connect Four's value."""
    rng = np.random.default_rng(0)
    players: dict[str, Any] = {
        "random": lambda obs, mask, rng: rng.choice(np.flatnonzero(mask)),
        "depth-4": bots.depth_4,
        "depth-6": bots.depth_6,
    }
    if name == "selfplay-ppo":
        policy = importlib.import_module("extras.ppo_selfplay_mask").load(ppo_run)
        players[name] = lambda obs, mask, rng: policy(obs, mask, True, seat=int(obs["observation"].sum()) % 2)

    def move(game: Any) -> int:
        obs = game.last()[0]
        return players[name](obs | {"observation": bots.own_planes(obs)}, obs["action_mask"], rng)

    return {"kept": f"{exact_value.kept(lambda games: list(map(move, games))):.3f}"}


def main(
    only: tuple[str, ...] = ("*",),
    seeds: tuple[int, ...] = (11, 12, 13),
    ppo_run: Path = Path("runs/learning/connect-four/selfplay/11"),
    results: Path = store.NEW / "search.csv",
) -> None:
    """
    Args:
        only: patterns of task/learner.
        ppo_run: a run of self-play PPO on Connect Four, which is judged if it is there.
    """
    for case, command in CASES.items():
        task, learner = case.split("/")
        for seed in seeds if any(fnmatch(case, pattern) for pattern in only) else ():
            folder = results.parent / "search" / case / str(seed)
            key = {"task": task, "learner": learner, "seed": seed, "command": command}
            store.run_once(results, key, partial(measure, task, command, seed, folder))
    for name in "random", "depth-4", "depth-6", *["selfplay-ppo"] * ppo_run.exists():
        if any(fnmatch(f"connect-four/{name}", pattern) for pattern in only):
            store.run_once(
                results, {"task": "connect-four", "learner": name, "seed": 0}, partial(baseline, name, ppo_run)
            )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
