"""Other people's envs in one form: a Dict observation that holds "action_mask". No learner gets the mask as an input.

Where an env packs its items into one array, they are split into entries with a row per action. Those are the same
numbers to a flat network. A factory that takes `num_envs` gives a batched env.
"""

import contextlib
import importlib
import io
import math
from collections.abc import Callable
from typing import Any
from unittest import mock

import gymnasium as gym
import matplotlib
import matplotlib.cm
import numpy as np

from benchmark.training import Obs

# The 6 x 6 job shop of Fisher and Thompson (1963): a row for each job, and a column for each of its operations.
FT06_MACHINES = [
    [2, 0, 1, 3, 5, 4],
    [1, 2, 4, 5, 0, 3],
    [2, 3, 5, 0, 1, 4],
    [1, 0, 2, 3, 4, 5],
    [2, 1, 4, 5, 0, 3],
    [1, 3, 5, 0, 4, 2],
]
FT06_DURATIONS = [
    [1, 3, 6, 7, 3, 6],
    [8, 5, 10, 10, 10, 4],
    [5, 4, 8, 9, 1, 7],
    [5, 5, 5, 3, 8, 9],
    [9, 3, 5, 4, 3, 1],
    [3, 3, 9, 10, 4, 1],
]


def box(shape: tuple[int, ...], dtype: Any = np.float32) -> gym.spaces.Box:
    return gym.spaces.Box(-(2**31), 2**31 - 1, shape, dtype)


class AsDict(gym.Wrapper):
    """`read` makes the Dict from the env's observation and info. An episode also ends when no action is left."""

    def __init__(self, env: Any, read: Callable[[Any, dict[str, Any]], Obs], **entries: gym.Space) -> None:
        super().__init__(env)
        self.read = read
        mask_space: gym.Space = gym.spaces.MultiBinary(int(env.action_space.n))
        self.observation_space = gym.spaces.Dict([("action_mask", mask_space), *entries.items()])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Obs, dict[str, Any]]:
        return self.read(*self.env.reset(seed=seed, options=options)), {}

    def step(self, action: Any) -> tuple[Obs, Any, bool, bool, dict[str, Any]]:
        raw, reward, terminated, truncated, info = self.env.step(int(action))
        obs = self.read(raw, info)
        return obs, reward, terminated or not obs["action_mask"].any(), truncated, {}


def taxi() -> gym.Env:
    def read(state: int, info: dict[str, Any]) -> Obs:
        return {"action_mask": info["action_mask"], "state": state}

    env = gym.make("Taxi-v4")
    return AsDict(env, read, state=env.observation_space)


def vm_packing() -> gym.Env:
    def read(obs: Obs, _: Any) -> Obs:
        return {"action_mask": obs["action_mask"], "machines": obs["state"][:-1], "request": obs["state"][-1]}

    env = gym.make("or_gymnasium:VMPacking-v0", disable_env_checker=True)
    return AsDict(env, read, machines=box((50, 3)), request=box((3,)))


def unbounded_knapsack() -> gym.Env:
    def read(obs: Obs, _: Any) -> Obs:
        weights, values, load = np.split(obs["state"], [200, 400])
        return {"action_mask": obs["action_mask"], "weights": weights, "values": values, "load": load}

    env = gym.make("or_gymnasium:Knapsack-v0", disable_env_checker=True)
    # It draws its 200 items once, unseeded. Every env here gets those of seed 0.
    with mock.patch.object(env.unwrapped, "randomize_params_on_reset", True):
        env.reset(seed=0)
    return AsDict(env, read, weights=box((200,), np.int32), values=box((200,), np.int32), load=box((1,), np.int32))


def bin_packing() -> gym.Env:
    def read(obs: Obs, _: Any) -> Obs:
        return {
            "action_mask": obs["action_mask"] > 0,
            "state": obs["state"].astype(int),
        }  # its mask holds counts of bins

    env: Any = gym.make("or_gymnasium:BinPacking-v0", disable_env_checker=True)
    env.unwrapped.mask = True  # it ignores the keyword
    return AsDict(env, read, state=box((10,), np.int64))


def ft06() -> gym.Env:
    def read(operations: np.ndarray, _: Any) -> Obs:
        return {"action_mask": np.array(env.valid_action_mask()), "operations": operations}

    with contextlib.redirect_stdout(io.StringIO()):  # it prints a banner
        module = importlib.import_module("graph_jsp_env.disjunctive_graph_jsp_env")
    # It picks its colours with a function that Matplotlib has removed.
    with mock.patch.object(matplotlib.cm, "get_cmap", matplotlib.colormaps.get_cmap, create=True):
        env = module.DisjunctiveGraphJspEnv(np.array([FT06_MACHINES, FT06_DURATIONS]), flat_observation_space=False)
    return AsDict(env, read, operations=env.observation_space)


def from_envpool(task: str, num_envs: int, seed: int) -> Any:
    """Env i plays the instances of `seed + i`."""
    return importlib.import_module("envpool").make_gymnasium(task, num_envs=num_envs, seed=seed, num_threads=1)


def knapsack(num_envs: int, seed: int) -> Any:
    return from_envpool("Knapsack-v1", num_envs, seed)


def game_2048(num_envs: int, seed: int) -> Any:
    return from_envpool("Game2048-v1", num_envs, seed)


def graph_colouring(num_envs: int, seed: int) -> Any:
    return from_envpool("GraphColoring-v1", num_envs, seed)


def plain_tsp(num_envs: int, seed: int) -> Any:
    return from_envpool("TSP-v1", num_envs, seed)


class Board(gym.vector.VectorWrapper):
    """Shows an envpool game's `entry` as "board", and its step count as one number, which would else be one-hot.

    A table of actions, such as Minesweeper's rows and columns, becomes one Discrete action.
    """

    def __init__(self, pool: Any, entry: str) -> None:
        super().__init__(pool)
        self.entry = entry
        self.table = pool.single_observation_space["action_mask"].shape
        num_actions = math.prod(self.table)
        self.single_action_space = gym.spaces.Discrete(num_actions)
        self.single_observation_space = gym.spaces.Dict(
            action_mask=gym.spaces.MultiBinary(num_actions),
            board=pool.single_observation_space[entry],
            step_count=box((1,), np.int32),
        )

    def read(self, obs: Obs) -> Obs:
        mask = obs["action_mask"].reshape(len(obs["action_mask"]), -1)
        return {"action_mask": mask, "board": obs[self.entry], "step_count": obs["step_count"][:, None]}

    def reset(self, *env_ids: Any, **kwargs: Any) -> tuple[Obs, dict[str, Any]]:
        obs, info = self.env.reset(*env_ids, **kwargs)
        return self.read(obs), info

    def step(self, actions: np.ndarray) -> Any:
        if len(self.table) > 1:
            actions = np.stack(np.unravel_index(actions, self.table), -1)
        obs, *rest = self.env.step(actions.astype(np.int32))
        return self.read(obs), *rest


def snake(num_envs: int, seed: int) -> Any:
    return Board(from_envpool("Snake-v1", num_envs, seed), "grid")


def minesweeper(num_envs: int, seed: int) -> Any:
    return Board(from_envpool("Minesweeper-v0", num_envs, seed), "board")


def sliding_tiles(num_envs: int, seed: int) -> Any:
    return Board(from_envpool("SlidingTilePuzzle-v0", num_envs, seed), "puzzle")


class Offsets(gym.vector.VectorObservationWrapper):
    """Gives each city of TSP-v1 a row. Its "trajectory" is left out: that has an entry for each step, not each city."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.single_observation_space = gym.spaces.Dict(
            action_mask=gym.spaces.MultiBinary(20),
            unvisited=gym.spaces.MultiBinary(20),
            coordinates=box((20, 2)),
            from_current=box((20, 2)),
            from_first=box((20, 2)),
        )

    def observations(self, observations: Obs) -> Obs:
        coordinates = observations["coordinates"]  # (num_envs, 20, 2)

        def offsets_from(city: np.ndarray) -> np.ndarray:
            origin = coordinates[np.arange(len(city)), city]
            return (coordinates - origin[:, None]) * (city >= 0)[:, None, None]  # -1 before the first move

        return {
            "action_mask": observations["action_mask"],
            "unvisited": observations["action_mask"],
            "coordinates": coordinates,
            "from_current": offsets_from(observations["position"]),
            "from_first": offsets_from(observations["trajectory"][:, 0]),
        }


def tsp(num_envs: int, seed: int) -> Any:
    return Offsets(plain_tsp(num_envs, seed))
