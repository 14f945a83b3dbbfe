"""A batched Gymnasium env as Stable-Baselines3 wants it, so that MaskablePPO needs no loop over the envs either."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv


class AsVecEnv(VecEnv):
    """For an env that resets within the step, has no time limit and offers `action_masks()`."""

    def __init__(self, env: Any) -> None:
        self.env = env
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self.infos: list[dict[str, Any]] = [{} for _ in range(env.num_envs)]

    def action_masks(self) -> np.ndarray:
        return self.env.action_masks()

    def reset(self) -> Any:
        return self.env.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        obs, reward, terminated, _, _ = self.env.step(self.actions)
        return obs, reward, terminated, self.infos

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> Any:
        return getattr(self, method_name)(*args, **kwargs)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [getattr(self, attr_name, None)] * self.num_envs

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self, attr_name, value)

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    def close(self) -> None:
        self.env.close()
