"""Tiny envs that each expose one kind of fault. All of them raise on a forbidden action."""

import multiprocessing
import os
import threading
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pettingzoo
import torch
from gymnasium import spaces

FORMS = {
    "bool": lambda mask: mask,
    "int8": lambda mask: mask.astype(np.int8),
    "float": lambda mask: mask.astype(np.float32),
    "list": lambda mask: mask.tolist(),
    "tensor": torch.tensor,
    "indices": np.flatnonzero,
    "short": lambda mask: mask[1:],
    "additive": lambda mask: np.where(mask, 0, -np.inf),
}
OBSERVATION_SPACES = {
    "box": spaces.Box(-1, 1, (3,)),
    "scalar": spaces.Box(-1, 1, ()),
    "float64": spaces.Box(-1, 1, (2, 2), np.float64),
    "int32": spaces.Box(0, 9, (2, 4), np.int32),
    "discrete": spaces.Discrete(5, start=-2),
    "multidiscrete": spaces.MultiDiscrete([2, 3]),
    "multibinary": spaces.MultiBinary(3),
    "nested": spaces.Dict(a=spaces.Discrete(2), b=spaces.Tuple([spaces.Box(0, 1, (2,)), spaces.MultiBinary(2)])),
    "chw": spaces.Box(0, 255, (3, 30, 20), np.uint8),
    "hwc": spaces.Box(0, 1, (4, 5, 2), np.int8),
    "text": spaces.Sequence(spaces.Discrete(2)),
}


SAMPLES = {}  # most tests use the same seeds, and sampling a space costs more than the rest of a step


def observation(space, seed):
    if (id(space), seed) not in SAMPLES:
        space.seed(seed)
        SAMPLES[id(space), seed] = space.sample(), space  # holding the space keeps its id from being reused
    return deepcopy(SAMPLES[id(space), seed][0])


class Toy(gym.Env):
    """Random observations in episodes of 2 to 5 steps. Subclasses draw what is legal, and offer it in `place`.

    `fault` breaks the contract from the env's `fault_at`-th step on. `reuse` overwrites what it has handed out.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(self, place, key, legal_space, obs="box", fault=None, fault_at=1, reuse=False, render_mode=None):
        self.place, self.key, self.fault, self.fault_at, self.reuse = place, key, fault, fault_at, reuse
        self.render_mode, self.lock, self.steps = render_mode, threading.Lock(), 0  # a lock cannot be pickled
        self.inner_space = OBSERVATION_SPACES[obs]
        self.observation_space = {
            "obs": spaces.Dict({"observations": self.inner_space, key: legal_space}),
            "tuple": spaces.Tuple([self.inner_space, legal_space]),
        }.get(place, self.inner_space)
        if place == "method":
            setattr(self, key, lambda: self.offered)

    def broken(self, fault):
        return self.fault == fault and self.steps >= self.fault_at

    def show(self):
        obs, offered = observation(self.inner_space, int(self.np_random.integers(2**31))), self.draw()
        if self.broken("nan_obs"):
            obs = obs * np.nan
        if self.broken("obs_shape"):
            obs = obs[1:]
        if self.reuse and hasattr(self, "obs"):
            self.obs[:], self.offered[:] = obs, offered
        else:
            self.obs, self.offered = obs, offered
        if self.place == "attr":
            setattr(self, self.key, self.offered)
        wrapped = {"obs": {"observations": self.obs, self.key: self.offered}, "tuple": (self.obs, self.offered)}
        info = {self.key: self.offered} if self.place == "info" and not self.broken("missing") else {}
        return wrapped.get(self.place, self.obs), info | {"left": self.left, "steps": self.steps}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.terminates = int(self.np_random.integers(2, 6)), bool(self.np_random.integers(2))
        return self.show()

    def step(self, action):
        assert self.left > 0, "stepped after the end"
        assert self.action_space.contains(action), f"{action!r} is outside {self.action_space}"
        assert self.allows(action), f"forbidden action {action}"
        self.steps, self.left = self.steps + 1, self.left - 1
        if self.broken("crash") and multiprocessing.current_process().name.endswith("-1"):  # the second worker
            os._exit(1)
        obs, info = self.show()
        reward = np.nan if self.broken("nan_reward") else float(np.sum(action)) / 10
        return obs, reward, self.terminates and not self.left, not self.terminates and not self.left, info

    def render(self):
        return np.full((16, 16, 3), 40 * self.left, np.uint8)


class Masked(Toy):
    """Half of the actions are masked, differently at each step. `nvec` makes the action a MultiDiscrete."""

    def __init__(self, n=6, nvec=None, start=0, binary=False, place="method", key=None, form="bool", **kwargs):
        self.nvec, self.start, self.form = [2] * n if binary else nvec or [n], start, form
        self.action_space = spaces.Discrete(n, start=start) if not nvec else None
        if nvec:
            self.action_space = spaces.MultiDiscrete(nvec, start=np.zeros(len(nvec), int) + start)
        if binary:
            self.action_space = spaces.MultiBinary(n)
        key = key or ("action_masks" if place == "method" else "action_mask")
        super().__init__(place, key, spaces.Box(0, 1, (sum(self.nvec),)), **kwargs)

    def draw(self):
        self.parts = [self.np_random.permutation(n) < max(n // 2, 1) for n in self.nvec]
        if self.broken("empty") or (self.fault == "empty_at_end" and not self.left):
            self.parts[-1][:] = False
        if self.form == "ragged":
            return tuple(self.parts)
        if self.form == "ragged_indices":
            return [np.flatnonzero(part) + start for part, start in zip(self.parts, self.action_space.start)]
        return FORMS[self.form](np.concatenate(self.parts))

    def allows(self, action):
        return all(part[index] for part, index in zip(self.parts, np.ravel(action) - self.start))


class Conditional(Masked):
    def conditional_action_mask(self, prefix):
        return self.parts[len(prefix)]


class Tolerant(Masked):
    """Counts the forbidden actions that it gets."""

    forbidden = 0

    def allows(self, action):
        Tolerant.forbidden += not super().allows(action)
        return True


class Bounded(Toy):
    """The bounds are a random part of [low, high], or one of `fixed`, held as float64."""

    def __init__(self, low=(-3.0, 2.0), high=(-1.0, 5.0), fixed=None, dtype="float32", place="method", **kwargs):
        self.action_space = spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
        self.fixed, key = fixed, kwargs.pop("key", "action_bounds")
        super().__init__(place, key, spaces.Box(-np.inf, np.inf, (2, len(low)), np.float64), **kwargs)

    def draw(self):
        box = self.action_space
        if self.fixed:
            self.bounds = np.array(self.fixed[self.np_random.integers(len(self.fixed))], float).reshape(2, -1)
        else:
            self.bounds = np.sort(self.np_random.uniform(box.low, box.high, (2, *box.shape)), axis=0)
        for fault, value in {"crossed": 99.0, "nan_bound": np.nan, "infinite": -np.inf}.items():
            if self.broken(fault):
                self.bounds[0, -1] = value
        if self.place == "sides":
            self.action_lower_bound, self.action_upper_bound = self.bounds
        if self.place == "upper":
            self.bounds[0], self.action_upper_bound = box.low, self.bounds[1]
        return self.bounds.copy()

    def allows(self, action):
        return np.all(self.bounds[0] <= action) and np.all(action <= self.bounds[1])


class Game(pettingzoo.AECEnv):
    """What the toy AEC envs share: the bookkeeping of rewards and of finished players."""

    metadata = {"name": "toy"}

    def begin(self):
        self.agents = list(self.possible_agents)
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0.0), dict.fromkeys(self.agents, 0.0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self._cumulative_rewards[agent] = 0.0
        self.move(action)
        self._accumulate_rewards()


class Solo(Game):
    """A Gymnasium env as a game for one, so that the self-play script can take the same tests."""

    possible_agents = ["solo"]
    agent_selection = "solo"

    def __init__(self, env):
        self.inner, self.render_mode = env, env.render_mode

    def __getattr__(self, name):
        return self.inner.get_wrapper_attr(name)

    def observation_space(self, agent):
        return self.inner.observation_space

    def action_space(self, agent):
        return self.inner.action_space

    def observe(self, agent):
        return self.seen

    def render(self):
        return self.inner.render()

    def reset(self, seed=None, options=None):
        self.begin()
        self.seen, self.infos["solo"] = self.inner.reset(seed=seed)

    def move(self, action):
        self.seen, self.rewards["solo"], self.terminations["solo"], self.truncations["solo"], self.infos["solo"] = (
            self.inner.step(action)
        )


def solo(name, **kwargs):
    return Solo(globals()[name](**kwargs))


class Scripted(Game):
    """Plays out `turns`, a list of (mover, the reward of each player). The observation is (turn, observer)."""

    def __init__(self, turns, truncate=False, odd_seat=False, vanish=False):
        self.turns, self.truncate, self.odd_seat, self.vanish = turns, truncate, odd_seat, vanish
        self.possible_agents = [f"seat_{i}" for i in range(len(turns[0][1]))]

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2,), np.int8)

    def action_space(self, agent):
        return spaces.Discrete(3 if self.odd_seat and agent == "seat_1" else 2)

    def observe(self, agent):
        return np.array([self.turn, self.possible_agents.index(agent)], np.int8)

    def action_masks(self):
        return [1, 1]

    def reset(self, seed=None, options=None):
        self.begin()
        self.turn, self.agent_selection = 0, self.agents[self.turns[0][0]]

    def move(self, action):
        self.rewards = dict(zip(self.agents, self.turns[self.turn][1]))
        self.turn += 1
        if self.turn < len(self.turns):
            self.agent_selection = self.agents[self.turns[self.turn][0]]
        elif self.vanish:
            self.agents = []
        else:
            (self.truncations if self.truncate else self.terminations).update(dict.fromkeys(self.agents, True))


class Simultaneous(pettingzoo.ParallelEnv):
    metadata = {"name": "simultaneous"}


class Stricter(gym.Wrapper):
    """Allows only the first of the legal actions, by overriding the method or under another `name`."""

    def __init__(self, env, name):
        super().__init__(env)
        setattr(self, name, lambda: np.arange(6) == self.unwrapped.offered.argmax())

    def step(self, action):
        assert action == self.unwrapped.offered.argmax(), "the outer mask was ignored"
        return self.env.step(action)


def wrapped(outer=None):
    env = gym.wrappers.TimeLimit(Stricter(Masked(), outer) if outer else Masked(), 99)
    return gym.wrappers.RecordEpisodeStatistics(env)


def two_masks():
    env = Masked(place="obs")
    env.action_masks = lambda: np.ones(6, bool)
    return env


class Forever(gym.Env):
    """Pays 1 at every step, until a time limit or, with `terminate`, a real ending."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def __init__(self, limit=5, terminate=False, box=False):
        self.limit, self.terminate = limit, terminate
        if box:
            self.action_space = spaces.Box(0, 1, (1,))

    def action_masks(self):
        return [True, False]

    def action_bounds(self):
        return 0, 1

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return 0, 1.0, self.terminate and self.t == self.limit, not self.terminate and self.t == self.limit, {}


class Counter(Forever):
    """Shows the number of steps taken, so a terminal observation is easy to tell."""

    observation_space = spaces.Discrete(9)

    def step(self, action):
        _, *rest = super().step(action)
        return self.t, *rest


class Mirage(gym.Env):
    """From the start, action 0 pays 0.5 and ends. Action 1 pays 0 and leads to a room that looks like a treasury.

    In a real treasury, where half of the episodes start, action 0 pays 2. In the room it is masked and action 1 pays
    0. So a target that ignores the mask values the room at 2, and walks in.
    """

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(2)

    def action_masks(self):
        return [self.state != "room", True]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = ["start", "treasury"][self.np_random.integers(2)]
        return int(self.state != "start"), {}

    def step(self, action):
        assert self.action_masks()[action]
        if self.state == "start" and action == 1:
            self.state = "room"
            return 1, 0.0, False, False, {}
        return 1, {"start": 0.5, "treasury": 2.0, "room": 0.0}[self.state] * (action == 0), True, False, {}


class Tree(gym.Env):
    """One-step episodes in which exactly the actions in `legal` are allowed. Answers cover `reach` components."""

    observation_space = spaces.Discrete(1)
    asked = 0

    def __init__(self, nvec, legal, start=None, reach=1):
        self.action_space = spaces.MultiDiscrete(nvec, start=start)
        self.legal, self.reach = [tuple(action) for action in legal], reach

    def conditional_action_mask(self, prefix):
        Tree.asked += 1
        following = [action for action in self.legal if action[: len(prefix)] == tuple(prefix)]
        components = list(enumerate(zip(self.action_space.nvec, self.action_space.start)))
        components = components[len(prefix) :][: self.reach if len(prefix) else 1]
        return [any(a[k] == start + i for a in following) for k, (n, start) in components for i in range(n)]

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        assert tuple(action) in self.legal, f"forbidden action {action}"
        return 0, float(tuple(action) == self.legal[0]), True, False, {}


class Echo(Tree):
    """Pays for a second sub-action that repeats the first, which the hidden mask picks at random."""

    def __init__(self):
        super().__init__([3, 3], [])

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.first = self.np_random.integers(3)
        return 0, {}

    def conditional_action_mask(self, prefix):
        return np.ones(3) if len(prefix) else np.arange(3) == self.first

    def step(self, action):
        return 0, float(action[0] == action[1]), True, False, {}


class OldMicrorts(Tree):
    """The two methods of gym-microrts, whose answer leaves a parameter that does not apply all zero."""

    def __init__(self):
        super().__init__([3, 2, 2], [(2, 1, 0)])

    @property
    def conditional_action_mask(self):
        raise AttributeError

    def get_unit_location_mask(self, player):
        return np.array([0, 0, player])

    def get_unit_action_mask(self, unit, player):
        assert (unit, player) == (2, 1)
        return np.array([0, 1, 0, 0])


class BadAnswer(Tree):
    def __init__(self, answer):
        super().__init__([3, 2, 2], [])
        self.answer = answer

    def conditional_action_mask(self, prefix):
        return self.answer if len(prefix) else [0, 0, 1]
