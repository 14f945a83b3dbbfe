"""The twelve tasks, the one evaluation that every policy gets, and what to compare its score with."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from scipy import ndimage

from benchmark.judges.exact import taxi_return
from benchmark.outside import envs
from benchmark.training import Obs, Policy
from envs.knapsack import best_value

EVAL_SEED = 1_000_000


class Task(NamedTuple):
    title: str
    make: Callable[..., Any]
    episodes: int  # of an evaluation. One is enough where nothing is random
    reference_name: str
    reference: Callable[["Task"], float]
    max_steps: int = 1000  # of an evaluation episode, since a greedy policy can go round in circles

    @property
    def batched(self) -> bool:
        return "num_envs" in inspect.signature(self.make).parameters


def start(task: Task, episodes: int) -> tuple[Any, Obs]:
    """An env for each episode, and the first observations, which are the same at every call."""
    if task.batched:
        batch = task.make(episodes, EVAL_SEED)
        return batch, batch.reset()[0]
    batch = gym.vector.SyncVectorEnv([task.make] * episodes)
    return batch, batch.reset(seed=EVAL_SEED)[0]


def play(task: Task, policy: Policy, episodes: int) -> float:
    """The mean return of each env's first episode, or of its first `max_steps` steps."""
    batch, obs = start(task, episodes)
    returns = np.zeros(episodes)
    playing = np.ones(episodes, bool)
    for _ in range(task.max_steps):
        actions = obs["action_mask"].argmax(1)  # for the envs that have finished
        actions[playing] = policy({name: entry[playing] for name, entry in obs.items()})
        if not obs["action_mask"][playing, actions[playing]].all():
            raise ValueError(f"the policy chose an illegal action on {task.title}")
        obs, reward, terminated, truncated, _ = batch.step(actions)
        returns += reward * playing
        playing &= ~(terminated | truncated)
        if not playing.any():
            break
    batch.close()
    return float(returns.mean())


def score(task: Task, policy: Policy) -> float:
    if task.make is envs.taxi:  # exactly, over all of its start states
        taxi = task.make().unwrapped
        states = np.arange(taxi.observation_space.n)
        actions = policy({"state": states, "action_mask": np.array([taxi.action_mask(state) for state in states])})
        return taxi_return(lambda state, _: actions[state])
    return play(task, policy, task.episodes)


def random_legal(rng: np.random.Generator, obs: Obs) -> np.ndarray:
    return np.where(obs["action_mask"], rng.random(obs["action_mask"].shape), -1).argmax(1)


def random_play(task: Task) -> float:
    return play(task, partial(random_legal, np.random.default_rng(0)), max(task.episodes, 100))


def rule(policy: Policy) -> Callable[[Task], float]:
    return partial(score, policy=policy)


def first_fit(obs: Obs) -> np.ndarray:
    return obs["action_mask"].argmax(1)


def best_fit(obs: Obs) -> np.ndarray:
    """An action is the level of the bin to fill, and 0 opens a new one."""
    return (obs["action_mask"] * np.arange(obs["action_mask"].shape[1])).argmax(1)


def keep_to_a_corner(obs: Obs) -> np.ndarray:
    preference = np.array([4, 2, 1, 3])  # of up, right, down and left
    return (obs["action_mask"] * preference).argmax(1)


def towards_the_fruit(obs: Obs) -> np.ndarray:
    head, fruit = (np.argwhere(obs["board"][..., plane])[:, None, 1:] for plane in (1, 3))  # (episodes, 1, 2)
    moves = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]])
    return np.where(obs["action_mask"], np.abs(head + moves - fruit).sum(-1), np.inf).argmin(1)


def count_the_mines(obs: Obs) -> np.ndarray:
    """Opens a cell that one number shows to be safe, or else the first that no number shows to be a mine."""

    def around(cells: np.ndarray) -> np.ndarray:
        return ndimage.convolve(cells.astype(int), np.ones((1, 3, 3)), mode="constant")

    board = obs["board"]  # (episodes, 10, 10), with -1 for a closed cell
    closed = board < 0
    mines = closed & (around(board == around(closed)) > 0)
    safe = ~mines & (around(board == around(mines)) > 0)
    return np.where(closed, 1 + safe - mines, -1).reshape(len(board), -1).argmax(1)


def nearest_city(obs: Obs) -> np.ndarray:
    cities = obs["coordinates"]  # (episodes, 20, 2)
    distances = np.linalg.norm(cities - cities[np.arange(len(cities)), obs["position"], None], axis=-1)
    return np.where(obs["action_mask"], distances, np.inf).argmin(1)


def knapsack_optimum(task: Task) -> float:
    batch, obs = start(task, task.episodes)
    capacity = batch.config["knapsack_total_budget"]
    return float(np.mean([best_value(*items, capacity) for items in zip(obs["weights"], obs["values"])]))


def unbounded_optimum(task: Task) -> float:
    """An item may be packed many times, so the best value for each capacity follows from those for smaller ones."""
    env = task.make().unwrapped
    best = np.zeros(env.max_weight + 1)
    for capacity in range(len(best)):
        fits = env.item_weights <= capacity
        best[capacity] = np.max(env.item_values[fits] + best[capacity - env.item_weights[fits]], initial=0)
    return float(best[-1])


def tiles_optimum(task: Task) -> float:
    """The return is the gain in cells that are right, so solving a puzzle pays for each that began wrong."""
    _, obs = start(task, task.episodes)
    solved = np.roll(np.arange(25), -1).reshape(5, 5)
    return float((obs["board"] != solved).sum((1, 2)).mean())


# No default may be chosen by its results on these. They were picked before any learner had run on them.
HELD_OUT = {
    "snake": Task("Snake (envpool)", envs.snake, 32, "towards the fruit", rule(towards_the_fruit), max_steps=300),
    "minesweeper": Task("Minesweeper (envpool)", envs.minesweeper, 256, "count the mines", rule(count_the_mines)),
    "tiles": Task("SlidingTilePuzzle (envpool)", envs.sliding_tiles, 32, "optimum", tiles_optimum),
    "bin-packing": Task("BinPacking (or-gymnasium)", envs.bin_packing, 100, "best fit", rule(best_fit)),
}
# No default was chosen by these either, but their results were known while the defaults changed.
SEEN = {
    "colouring": Task("GraphColoring (envpool)", envs.graph_colouring, 256, "first fit", rule(first_fit)),
    "tsp": Task("TSP (envpool)", envs.plain_tsp, 256, "nearest neighbour", rule(nearest_city)),
}
TUNED = {
    "taxi": Task("Taxi", envs.taxi, 300, "optimum", lambda task: 7.93),
    "vm-packing": Task("VMPacking (or-gymnasium)", envs.vm_packing, 100, "first fit", rule(first_fit)),
    "knapsack": Task("Knapsack (envpool)", envs.knapsack, 256, "optimum", knapsack_optimum),
    "unbounded": Task("Knapsack (or-gymnasium)", envs.unbounded_knapsack, 1, "optimum", unbounded_optimum),
    "2048": Task("2048 (envpool)", envs.game_2048, 128, "keep to a corner", rule(keep_to_a_corner)),
    "ft06": Task("ft06 (graph-jsp-env)", envs.ft06, 1, "optimum", lambda task: -55),
}
GROUPS = {"held-out": HELD_OUT, "seen": SEEN, "tuned": TUNED}
TASKS = HELD_OUT | SEEN | TUNED
