"""A VecEnv of Stable-Baselines3, as a Gymnasium VectorEnv.

    --env-wrapper mask_tools:FromVecEnv

The mask is the envs' `action_masks()`, as for MaskablePPO, or is in their observation or info. A VecEnv resets an
env within its last step, so that step's observation and info go to `info["final_obs"]` and `info["final_info"]`.
"""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space


def is_vec_env(env: Any) -> bool:
    return all(hasattr(env, name) for name in ("num_envs", "step_async", "env_method"))


class FromVecEnv(VectorEnv):
    def __init__(self, env: Any) -> None:
        if not is_vec_env(env):
            self.closed = True  # or Gymnasium 1.1 tries to close it when it is collected
            raise TypeError(f"FromVecEnv needs a VecEnv of Stable-Baselines3, not {env}")
        self.venv = env
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.num_envs = env.num_envs
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.observation_space = batch_space(env.observation_space, env.num_envs)
        self.action_space = batch_space(env.action_space, env.num_envs)
        if all(env.env_method("has_wrapper_attr", "action_masks")):  # otherwise the scripts must find no such method
            self.action_masks = lambda: env.env_method("action_masks")

    def batch(self, infos: list[dict[str, Any]]) -> dict[str, Any]:
        """From a dict for each env to an array for each key."""
        batched: dict[str, Any] = {}
        for index, info in enumerate(infos):
            batched = self._add_info(batched, info, index)
        return batched

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.venv.seed(seed)
        if options is not None:
            self.venv.set_options(options)
        obs = self.venv.reset()
        return obs, self.batch(self.venv.unwrapped.reset_infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, rewards, dones, infos = self.venv.step(actions)
        infos = [dict(info) for info in infos]
        truncated = dones & np.array([info.pop("TimeLimit.truncated", False) for info in infos], bool)
        for index in np.flatnonzero(dones):
            final = {"final_obs": infos[index].pop("terminal_observation"), "final_info": infos[index]}
            infos[index] = self.venv.unwrapped.reset_infos[index] | final
        return obs, rewards, dones & ~truncated, truncated, self.batch(infos)

    def close_extras(self, **keywords: Any) -> None:
        self.venv.close()
