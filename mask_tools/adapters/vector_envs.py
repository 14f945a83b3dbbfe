"""Brings the batched envs of Stable-Baselines3 and envpool to the form of a Gymnasium VectorEnv."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from mask_tools.stepping.vector_envs import in_order_of_env_id


def is_vec_env(env: Any) -> bool:
    return all(hasattr(env, name) for name in ("num_envs", "step_async", "env_method"))


class FromVecEnv(VectorEnv):
    """Turns a VecEnv of Stable-Baselines3 into a Gymnasium VectorEnv.

    The mask is the envs' `action_masks()`, as for MaskablePPO, or is in their observation or info. A VecEnv resets an
    env within its last step, so that step's observation and info go to `info["final_obs"]` and `info["final_info"]`.
    """

    def __init__(self, env: Any) -> None:
        if not is_vec_env(env):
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


class PlayerRows(VectorWrapper):
    """Turns a batched game with an observation for each player, as in envpool, into one that shows only the mover's.

    Observations come as (num_envs * players, ...) and leave as (num_envs, ...). Rewards come as (num_envs * players,)
    and leave as (num_envs, players). `info["current_player"]` says who moves. With several threads, envpool gives the
    games in the order in which they finished their step, so everything is sorted by `info["env_id"]`.
    """

    def __init__(self, env: VectorEnv) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(f"PlayerRows needs a Gymnasium VectorEnv, not {env}")
        super().__init__(env)

    def by_id(self, answer: tuple[Any, ...]) -> tuple[Any, ...]:
        answer = in_order_of_env_id(answer, self.num_envs)
        ids = answer[-1].get("env_id")
        if ids is not None and not np.array_equal(ids, np.arange(self.num_envs)):
            raise ValueError(f'PlayerRows needs all {self.num_envs} games at every step, and info["env_id"] is {ids}')
        return answer

    def movers_rows(self, obs: Any, info: dict[str, Any]) -> Any:
        if isinstance(obs, dict):
            return {key: self.movers_rows(part, info) for key, part in obs.items()}
        players, left_over = divmod(len(obs), self.num_envs)
        if "current_player" not in info or players < 2 or left_over:
            raise ValueError(
                f'PlayerRows needs info["current_player"], and a row for each player of {self.num_envs} games. '
                f"The observation has {len(obs)} rows, and info has {list(info)}"
            )
        return obs[players * np.arange(self.num_envs) + info["current_player"]]

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        obs, info = self.by_id(self.env.reset(seed=seed, options=options))
        return self.movers_rows(obs, info), info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, rewards, terminated, truncated, info = self.by_id(self.env.step(actions))
        return self.movers_rows(obs, info), rewards.reshape(self.num_envs, -1), terminated, truncated, info
