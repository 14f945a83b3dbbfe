"""Scores the finished runs of the learning study, each by the measure of its task.

python -m mask_tools.study benchmark/studies/learning.toml --only 'taxi/ppo/*'
python -m benchmark.judges.learning
"""

import importlib
import json
import shlex
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import tyro

from benchmark import store
from benchmark.judges import battle, exact, minimal_policies
from benchmark.outside import envs, ours, tasks
from benchmark.tasks import linear
from mask_tools import OpenSpiel
from mask_tools.play import match
from mask_tools.stepping.making import make_env, wrap

Scores = tuple[float, float | None]  # the score, and what to compare it with


class Trained:
    """A run of the study. `row` is its line of runs.csv."""

    def __init__(self, folder: Path, row: store.Row) -> None:
        path, *words = shlex.split(row["command"])
        self.folder = folder
        self.row = row
        self.script = importlib.import_module(path.removesuffix(".py").replace("/", "."))
        self.args = tyro.cli(self.script.Args, args=words)

    def make_env(self) -> Any:
        env = make_env(self.args.env_id, json.loads(self.args.env_kwargs))
        return reduce(wrap, getattr(self.args, "env_wrapper", ()), env)

    def greedy(self, env: Any) -> Callable[..., Any]:
        if self.script.__name__.startswith("minimal."):
            return minimal_policies.load(self.script, self.folder, env)
        return partial(self.script.load(self.folder, env), deterministic=True)


def evaluation(run: Trained) -> Scores:
    return float(run.row["eval_return"]), None


def sampled_and_greedy(run: Trained) -> Scores:
    return float(run.row["eval_sampled_return"]), float(run.row["eval_greedy_return"])


def taxi(run: Trained) -> Scores:
    return exact.taxi_return(run.greedy(run.make_env())), None


def maze(run: Trained) -> Scores:
    env = run.make_env()
    return exact.maze_return(run.greedy(env), env), env.unwrapped.optimal_return()


def harvest(run: Trained) -> Scores:
    return float(run.row["eval_return"]), exact.harvest_scripted_return(run.make_env())


def knapsack(run: Trained) -> Scores:
    """Every env draws its own items, so random play is averaged over new envs."""
    returns = [exact.masked_random_return(gym.make(run.args.env_id), seed) for seed in range(1000)]
    return float(run.row["eval_return"]), float(np.mean(returns))


def savings(run: Trained) -> Scores:
    env, gamma = run.make_env(), run.args.gamma
    return exact.consumption_error(run.greedy(env), env, gamma), exact.least_consumption_error(env, gamma)


def restock(run: Trained) -> Scores:
    env = run.make_env()
    return np.mean(exact.returns_by_part(run.greedy(env), env)).item(), exact.restock_rule_return(env)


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
    return earned / optimum, float(np.mean(feasible))


def tictactoe(run: Trained) -> Scores:
    return sum(exact.tictactoe_losses(run.greedy(make_env("classic/tictactoe-v3", {})))), None


def poker(name: str, run: Trained) -> Scores:
    env = OpenSpiel(game=name)
    return exact.exploitability(env, run.script.load(run.folder, env).probs), None


def wins(env_id: str, opponents: tuple[str, str], run: Trained) -> Scores:
    """The share of 1,000 games won, over all seats, against each of the two."""
    env = make_env(env_id, json.loads(run.args.env_kwargs))
    first, second = (match(env, [run.script.load(run.folder, env), name], games=1000) for name in opponents)
    return first.rate("win"), second.rate("win")


def win_rate(run: Trained) -> Scores:
    return float(run.row["eval_win_rate"]), None


def wins_against_bots(run: Trained) -> Scores:
    """The mean and the least, over the bots of its training, of the share of sampled games won."""
    bots = set(json.loads(run.args.env_kwargs)["bots"])
    shares = [battle.against(run.script.load(run.folder), run.args, bot)[0] for bot in bots]
    return float(np.mean(shares)), min(shares)


def tour(run: Trained) -> Scores:
    """Mean lengths, on the same 1,000 instances."""
    task = tasks.TASKS["tsp"]._replace(make=envs.tsp)
    policy = ours.load_batched(run.script, run.folder)
    nearest = tasks.play(tasks.TASKS["tsp"], tasks.nearest_city, 1000)
    return -tasks.play(task, policy, 1000), -nearest


CONNECT_FOUR = partial(wins, "classic/connect_four-v3", ("envs.bots:win_or_block", "envs.bots:depth_4"))
CARDS = partial(wins, "envs:CardsAEC-v0", ("envs.bots:shed_lowest", "random"))
# By the part of a task's name before any "+". Other tasks are scored by their evaluation return.
MEASURES: dict[str, tuple[str, Callable[[Trained], Scores]]] = {
    "taxi": ("exact Taxi return", taxi),
    "maze": ("exact maze return (optimum)", maze),
    "harvest": ("evaluation return (scripted)", harvest),
    "knapsack": ("evaluation return (masked random)", knapsack),
    "mining": ("sampled return (greedy)", sampled_and_greedy),
    "savings": ("consumption error (best constant share)", savings),
    "restock": ("greedy return (order-up-to rule)", restock),
    "blend": ("share of the optimum (feasible actions)", blend),
    "tictactoe": ("lines lost", tictactoe),
    "kuhn": ("exploitability", partial(poker, "kuhn_poker")),
    "leduc": ("exploitability", partial(poker, "leduc_poker")),
    "connect-four": ("win rate against win-or-block (depth 4)", CONNECT_FOUR),
    "connect-four-vs-random": ("win rate against random", win_rate),
    "battle": ("win rate against its bots (the worst)", wins_against_bots),
    "cards": ("win rate against a script (random)", CARDS),
    "tsp": ("tour length (nearest neighbour)", tour),
}


def judge(folder: Path, row: store.Row) -> store.Row:
    name, measure = MEASURES.get(row["task"].partition("+")[0], ("evaluation return", evaluation))
    score, yardstick = measure(Trained(folder, row))
    return {"score": f"{score:.5g}", "yardstick": "" if yardstick is None else f"{yardstick:.4g}", "measure": name}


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
