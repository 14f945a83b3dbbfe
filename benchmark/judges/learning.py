"""Scores the finished runs of the learning study, each by the measure of its task.

python -m mask_tools.study benchmark/studies/learning.toml --only 'taxi/ppo/*'
python -m benchmark.judges.learning
"""

import json
import shlex
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from statistics import fmean as mean
from typing import Any

import gymnasium as gym
import numpy as np
import tyro

from benchmark import store
from benchmark.judges import battle, exact, minimal_policies
from benchmark.outside import envs, tasks
from benchmark.tasks import linear
from benchmark.training import import_script, load_batched
from envs.battle import MIX
from envs.microrts.game import CORNERS
from mask_tools import OpenSpiel
from mask_tools.play import match
from mask_tools.stepping.making import make_env, wrap

Figures = dict[str, float]
Scores = tuple[Figures, Figures]  # the run's measures, and the baselines that its first measure is compared with

TOURS = 1000  # instances of the TSP, the same for every policy and rule
CONNECT_FOUR_BOTS = {"win-or-block": "envs.bots:win_or_block", "a search of depth 4": "envs.bots:depth_4"}
CARDS_BOTS = {"a scripted player": "envs.bots:shed_lowest", "random play": "random"}


class Trained:
    """A run of the study. `row` is its line of runs.csv."""

    def __init__(self, folder: Path, row: store.Row) -> None:
        path, *words = shlex.split(row["command"])
        self.folder = folder
        self.row = row
        self.script = import_script(path)
        self.args = tyro.cli(self.script.Args, args=words)

    def make_env(self) -> Any:
        env = make_env(self.args.env_id, json.loads(self.args.env_kwargs))
        return reduce(wrap, getattr(self.args, "env_wrapper", ()), env)

    def greedy(self, env: Any) -> Callable[..., Any]:
        if self.script.__name__.startswith("minimal."):
            return minimal_policies.load(self.script, self.folder, env)
        return partial(self.script.load(self.folder, env), deterministic=True)


def evaluation(run: Trained) -> Scores:
    return {"evaluation return": float(run.row["eval_return"])}, {}


def sampled_and_greedy(run: Trained) -> Scores:
    return {f"{kind} return": float(run.row[f"eval_{kind}_return"]) for kind in ("sampled", "greedy")}, {}


def taxi(run: Trained) -> Scores:
    return {"exact return": exact.taxi_return(run.greedy(run.make_env()))}, {"optimum": 7.93}


def maze(run: Trained) -> Scores:
    env = run.make_env()
    return {"exact return": exact.maze_return(run.greedy(env), env)}, {"optimum": env.unwrapped.optimal_return()}


def harvest(run: Trained) -> Scores:
    return evaluation(run)[0], {"scripted player": exact.harvest_scripted_return(run.make_env())}


def knapsack(run: Trained) -> Scores:
    """Every env draws its own items, so random play is averaged over new envs."""
    returns = [exact.masked_random_return(gym.make(run.args.env_id), seed) for seed in range(1000)]
    return evaluation(run)[0], {"masked random play": mean(returns)}


def savings(run: Trained) -> Scores:
    env, gamma = run.make_env(), run.args.gamma
    error = exact.consumption_error(run.greedy(env), env, gamma)
    return {"consumption error": error}, {"best constant share": exact.least_consumption_error(env, gamma)}


def restock(run: Trained) -> Scores:
    env = run.make_env()
    earned = mean(exact.returns_by_part(run.greedy(env), env))
    return {"greedy return": earned}, {"order-up-to rule": exact.restock_rule_return(env)}


def blend(run: Trained) -> Scores:
    """The greedy return after any projection over the optimum, and the share of actions that were feasible to 0.001."""
    env, judged = run.make_env(), linear.ProjectedBlend()
    policy = run.greedy(env)
    earned, optimum, feasible = 0.0, 0.0, []
    for seed in range(exact.EPISODES):
        obs, _ = env.reset(seed=seed)
        judged.reset(seed=seed)
        limits = [env.conditional_action_mask] if run.args.env_wrapper else [0.0, judged.action_space.high]
        action = np.ravel(policy(obs, *limits))
        feasible.append(judged.violation(action) < 1e-3)
        optimum += judged.optimal_return()
        earned += judged.step(action)[1]
    return {"share of the optimum": earned / optimum, "share of actions that are feasible": mean(feasible)}, {}


def tictactoe(run: Trained) -> Scores:
    return {"lines of play lost": sum(exact.tictactoe_losses(run.greedy(make_env("classic/tictactoe-v3", {}))))}, {}


def poker(name: str, run: Trained) -> Scores:
    env = OpenSpiel(game=name)
    return {"exploitability": exact.exploitability(env, run.script.load(run.folder, env).probs)}, {}


def wins(env_id: str, opponents: dict[str, str], run: Trained) -> Scores:
    """The share of 1,000 games won, over all seats, against each opponent."""
    env = make_env(env_id, json.loads(run.args.env_kwargs))
    policy = run.script.load(run.folder, env)
    rates = {name: match(env, [policy, player], games=1000).rate("win") for name, player in opponents.items()}
    return {f"win rate against {name}": rate for name, rate in rates.items()}, {}


def wins_against_bots(run: Trained) -> Scores:
    """Sampled games against each bot of MIX from each corner, whichever of those it was trained on."""
    policy = run.script.load(run.folder)
    rates = [battle.against(policy, run.args, bot, 50, corner=corner)[0] for bot in MIX for corner in CORNERS]
    return {"mean win rate, four bots from both corners": mean(rates), "worst of those eight": min(rates)}, {}


def tour_baselines() -> Figures:
    task = tasks.TASKS["tsp"]
    instances = tasks.start(task, TOURS)[1]["coordinates"]
    return {
        "farthest insertion": mean(map(exact.farthest_insertion, instances)),
        "nearest neighbour": -tasks.play(task, tasks.nearest_city, TOURS),
    }


def tour(run: Trained) -> Scores:
    task = tasks.TASKS["tsp"]._replace(make=envs.tsp)
    return {"tour length": -tasks.play(task, load_batched(run.script, run.folder), TOURS)}, tour_baselines()


# By the part of a task's name before any "+". Other tasks are scored by their evaluation return.
MEASURES: dict[str, Callable[[Trained], Scores]] = {
    "taxi": taxi,
    "maze": maze,
    "harvest": harvest,
    "knapsack": knapsack,
    "mining": sampled_and_greedy,
    "savings": savings,
    "restock": restock,
    "blend": blend,
    "tictactoe": tictactoe,
    "kuhn": partial(poker, "kuhn_poker"),
    "leduc": partial(poker, "leduc_poker"),
    "connect-four": partial(wins, "classic/connect_four-v3", CONNECT_FOUR_BOTS),
    "battle": wins_against_bots,
    "cards": partial(wins, "envs:CardsAEC-v0", CARDS_BOTS),
    "tsp": tour,
}


def as_json(figures: Figures) -> str:
    return json.dumps({name: float(f"{value:.5g}") for name, value in figures.items()})


def judge(folder: Path, row: store.Row) -> store.Row:
    scores, baselines = MEASURES.get(row["task"].partition("+")[0], evaluation)(Trained(folder, row))
    return {"scores": as_json(scores), "baselines": as_json(baselines)}


def main(study: Path = Path("runs/learning"), results: Path = store.NEW / "learning.csv") -> None:
    rows = store.read(study / "runs.csv")
    if not rows:
        raise SystemExit(f"error: no run has finished in {study}: first run benchmark/studies/learning.toml")
    for row in rows:
        folder = study / row["task"] / row["strategy"] / row["seed"]
        key = {"task": row["task"], "learner": row["strategy"], "seed": row["seed"], "command": row["command"]}
        store.run_once(results, key | {"weights": store.weights_digest(folder)}, partial(judge, folder, row))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
