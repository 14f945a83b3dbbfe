"""One small task in any unit of reward and input. The best return is 5 in the task's own unit."""

import contextlib
import importlib
import io
import json
import tempfile
from typing import Any

import gymnasium as gym
import numpy as np

STEPS = {"ppo_mask": 12_000, "dqn_mask": 8_000, "ddpg_bounded": 6_000, "extras.ppo_bounded": 24_000}


class Signals(gym.Env):
    """Five steps. One of three lamps is lit, and the action of twice its number pays 1. Blind play earns about 3."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space: gym.Space = gym.spaces.Discrete(6)

    def __init__(self, reward_scale: float = 1.0, scale: float = 1.0, offset: float = 0.0) -> None:
        self.reward_scale = reward_scale
        self.scale = scale
        self.offset = offset

    def show(self) -> tuple[np.ndarray, dict[str, Any]]:
        self.lamp = int(self.np_random.integers(3))
        return np.eye(3)[self.lamp] * self.scale + self.offset, self.offer()

    def offer(self) -> dict[str, Any]:
        return {"action_mask": (self.np_random.random(6) < 0.5) | (np.arange(6) == 2 * self.lamp)}

    def pay(self, action: Any) -> float:
        return float(action == 2 * self.lamp)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.t = 0
        return self.show()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = self.reward_scale * self.pay(action)
        self.t += 1
        obs, info = self.show()
        return obs, reward, self.t == 5, False, info


class Dial(Signals):
    """The same with a moving cap: the lamp's own number pays 1, and any other amount less. Blind play: about 1.7."""

    action_space = gym.spaces.Box(-1, 4, (1,))

    def offer(self) -> dict[str, Any]:
        return {"action_bounds": (-1.0, self.np_random.uniform(3, 4))}

    def pay(self, action: Any) -> float:
        return 1 - (action.item() - self.lamp) ** 2


def learned_return(script: str, units: dict[str, float], seed: int, **flags: Any) -> float:
    """The evaluation return, in the task's own unit."""
    module = importlib.import_module(script)
    env = {"env_id": f"unit_envs:{'Dial' if 'bounded' in script else 'Signals'}", "env_kwargs": json.dumps(units)}
    flags = {"total_timesteps": STEPS[script]} | flags
    with tempfile.TemporaryDirectory() as run_dir, contextlib.redirect_stdout(io.StringIO()):
        result = module.train(module.Args(**env, seed=seed, run_dir=run_dir, cuda=False, **flags))
    return result["eval_return_mean"] / units.get("reward_scale", 1.0)
