"""Brings an env with the old gym API up to Gymnasium's."""

import inspect
import math
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from mask_tools.adapters.bases import Info, PassesOn, Step


def convert_space(space: Any) -> spaces.Space:
    """The Gymnasium space for one of old gym's, whose classes have the same names."""
    if isinstance(space, spaces.Space):
        return space
    kind = type(space).__name__
    if kind == "Box":
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if kind == "Discrete":
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(space.nvec)
    if kind == "MultiBinary":
        return spaces.MultiBinary(space.n)
    if kind == "Tuple":
        return spaces.Tuple([convert_space(part) for part in space.spaces])
    if kind == "Dict":
        return spaces.Dict([(key, convert_space(part)) for key, part in space.spaces.items()])
    raise TypeError(f"OldGym cannot convert the space {space!r}")


def has_info(answer: Any, observation_space: spaces.Space) -> bool:
    """Whether what `reset` returned is (obs, info), and not an observation that happens to be such a pair."""
    if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], dict)):
        return False
    if isinstance(observation_space, spaces.Tuple) and len(observation_space) == 2:
        second = observation_space[1]
        return not (isinstance(second, spaces.Dict) and set(second.keys()) == set(answer[1]))
    return True


def without_checks(env: Any) -> tuple[Any, float]:
    """The wrappers that `gymnasium.make` adds fail on another API. This gives the env inside, and their time limit."""
    max_steps = math.inf
    while isinstance(env, TimeLimit | OrderEnforcing | PassiveEnvChecker):
        if isinstance(env, TimeLimit):
            max_steps = env._max_episode_steps
        env = env.env
    return env, max_steps


def seeded_reset(env: Any, seed: int | None, options: Info | None) -> Any:
    keywords: Info = {} if options is None else {"options": options}
    # Old gym's wrappers take any keywords and pass them on, so it is the innermost reset that decides.
    if "seed" in inspect.signature(getattr(env, "unwrapped", env).reset).parameters:
        keywords["seed"] = seed
    elif seed is not None and callable(getattr(env, "seed", None)):
        env.seed(seed)
    elif seed is not None and isinstance(env, gym.Env):
        gym.Env.reset(env.unwrapped, seed=seed)  # seeds its np_random
    return env.reset(**keywords)


class OldGym(PassesOn, gym.Env):
    """Turns an env with any part of the old gym API into a Gymnasium env.

    `reset` may take no seed and return no info, `step` may return four values, and the class and its spaces may come
    from the old `gym` package. shimmy does this only for envs that are old in every part, and needs `gym` installed.
    """

    def __init__(self, env: Any) -> None:
        env, self.max_steps = without_checks(env)
        for name in ("observation_space", "action_space", "reset", "step"):
            if not hasattr(env, name):
                raise TypeError(f"OldGym needs an env with `{name}`, and {type(env).__name__} has none")
        self.hold(env)
        self.observation_space = convert_space(env.observation_space)
        self.action_space = convert_space(env.action_space)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        answer = seeded_reset(self.env, seed, options)
        self.steps = 0
        self.follow_box()
        return answer if has_info(answer, self.observation_space) else (answer, {})

    def step(self, action: Any) -> Step:
        answer = self.env.step(action)
        if len(answer) == 5:
            obs, reward, terminated, truncated, info = answer
        elif len(answer) == 4:
            obs, reward, done, info = answer
            truncated = done and (info or {}).get("TimeLimit.truncated", False)
            terminated = done and not truncated
        else:
            raise ValueError(f"step() must return (obs, reward, done, info) or five values, not {len(answer)}")
        self.steps += 1
        self.follow_box()
        return obs, reward, bool(terminated), bool(truncated or self.steps >= self.max_steps), info or {}

    def follow_box(self) -> None:
        """Some envs give their bounds by changing the action space."""
        if isinstance(self.action_space, spaces.Box):
            self.action_space = convert_space(self.env.action_space)
