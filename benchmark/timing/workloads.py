"""The envs of the speed comparison, and the stopwatch that both sides are timed by."""

import time
from multiprocessing.connection import Connection
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

TURNS = 8


class Free(gym.Env):
    """A nearly free env: 64 floats in, half of each component masked, both read from a table. Episodes of 200."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (64,))

    def __init__(self, nvec: list[int]) -> None:
        self.action_space = gym.spaces.Discrete(nvec[0]) if len(nvec) == 1 else gym.spaces.MultiDiscrete(nvec)
        rng = np.random.default_rng(0)
        self.table = rng.standard_normal((201, 64), np.float32)
        self.masks = np.array([np.concatenate([rng.permutation(n) < (n + 1) // 2 for n in nvec]) for _ in self.table])

    def action_masks(self) -> np.ndarray:
        return self.masks[self.t]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.t = 0
        return self.table[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.t += 1
        return self.table[self.t], self.t % 3 - 1.0, self.t == 200, False, {}


class Ring(gym.Env):
    """A Graph in which each node has an edge to each of the next three. An action picks a node. Episodes of 20."""

    observation_space = gym.spaces.Graph(gym.spaces.Box(0, 1, (4,)), gym.spaces.Box(0, 1, (1,)))

    def __init__(self, nodes: int) -> None:
        self.action_space = gym.spaces.Discrete(nodes)
        rng = np.random.default_rng(0)
        links = np.array([(node, (node + hop) % nodes) for node in range(nodes) for hop in (1, 2, 3)])
        self.nodes = rng.random((nodes, 4), np.float32)
        self.graph = gym.spaces.GraphInstance(self.nodes, rng.random((len(links), 1), np.float32), links)

    def action_masks(self) -> np.ndarray:
        return self.nodes[:, 1] < 0.5

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.t = 0
        return self.graph, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.t += 1
        return self.graph, float(self.nodes[action, 0]), self.t == 20, False, {}


class Stopwatch:
    """Times `steps` steps after `warm_up`, counted over all envs, in CPU seconds.

    With a `baton`, a pipe to another process's stopwatch, the two take `TURNS` turns each. A shared machine changes
    speed from second to second, and short turns let both sides meet the same conditions.
    """

    def __init__(self, warm_up: int, steps: int, baton: Connection | None = None, first: bool = False) -> None:
        self.marks = range(warm_up, warm_up + steps + 1, steps // TURNS)
        self.baton = baton
        self.first = first
        self.count = 0
        self.began = 0.0
        self.seconds = 0.0

    def tick(self, steps: int = 1) -> None:
        if self.count in self.marks:
            if self.count != self.marks[0]:
                self.seconds += time.process_time() - self.began
            if self.baton:
                self.hand_over(self.baton)
            self.began = time.process_time()
        self.count += steps

    def hand_over(self, baton: Connection) -> None:
        if not (self.first and self.count == self.marks[0]):  # the first side starts once the other is warm
            baton.send(None)
        if self.first or self.count != self.marks[-1]:  # the second side has the last turn
            baton.recv()

    def steps_a_second(self) -> float:
        return (self.marks[-1] - self.marks[0]) / self.seconds


class Timed(gym.Wrapper):
    """Reports to `Timed.watch`, and offers the mask as `action_masks()`, which is where sb3-contrib wants it."""

    watch = Stopwatch(0, TURNS)

    def __init__(self, env_id: str, **kwargs: Any) -> None:
        ours = {"Free": Free, "Ring": Ring}
        super().__init__(ours[env_id](**kwargs) if env_id in ours else gym.make(env_id, **kwargs))
        self.action_masks = getattr(self.unwrapped, "action_masks", lambda: self.info["action_mask"])

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, self.info = self.env.reset(**kwargs)
        return obs, self.info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self.watch.tick()
        obs, reward, terminated, truncated, self.info = self.env.step(action)
        return obs, reward, terminated, truncated, self.info


class TimedBatch(gym.vector.VectorEnv):
    """`Free` with all envs stepped at once, which reports to `Timed.watch` too."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def __init__(self, num_envs: int, nvec: list[int]) -> None:
        self.free = Free(nvec)
        self.num_envs = num_envs
        self.single_observation_space = self.free.observation_space
        self.single_action_space = self.free.action_space
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)

    def action_masks(self) -> np.ndarray:
        return self.free.masks[self.t]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.t = np.arange(self.num_envs) % 200  # so that the episodes end at different times
        return self.free.table[self.t], {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        Timed.watch.tick(self.num_envs)
        self.t = (self.t + 1) % 200
        ended = self.t == 0
        reward = (self.t % 3 - 1).astype(np.float32)
        obs = self.free.table[self.t]
        return obs, reward, ended, np.zeros_like(ended), {}
