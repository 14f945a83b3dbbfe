"""Trains sb3-contrib's MaskablePPO on a task of benchmark.outside, on the clock: with its defaults, or tuned.

The tuned settings are fixed, and do not follow our defaults. They are the best that we found, on the six tuned tasks,
for a PPO that standardises advantages and clips scaled rewards, as MaskablePPO does: the constants below, VecNormalize,
and a learning rate and an entropy bonus that fall linearly to zero.
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

from benchmark.outside.envs import box
from benchmark.outside.tasks import Task, play, random_legal, start
from benchmark.peers.sb3_vec_env import AsVecEnv
from benchmark.training import Clock, Obs, Policy

TUNED: dict[str, Any] = {"n_steps": 64, "batch_size": 256, "n_epochs": 4, "gae_lambda": 0.9, "vf_coef": 0.25}
NUM_ENVS = 16
LEARNING_RATE = 2e-3
MASK_ENT_COEF = 0.2  # weight of the entropy, as a share of its maximum under the mask
BIAS_STD = 0.5  # of the first layers' initial biases


def input_space(space: Any) -> gym.Space:
    """What our network gets too: the entries other than the mask, side by side, or Taxi's one number."""
    entries = [entry for name, entry in space.items() if name != "action_mask"]
    if len(entries) == 1 and isinstance(entries[0], gym.spaces.Discrete):
        return entries[0]
    return box((sum(map(gym.spaces.flatdim, entries)),))


def inputs(obs: Obs, space: Any) -> np.ndarray:
    """Of one observation of the Dict `space`, or of a batch. Beside other entries, a Discrete one is one-hot."""
    names = sorted(set(obs) - {"action_mask"})
    if len(names) == 1 and isinstance(space[names[0]], gym.spaces.Discrete):
        return obs[names[0]]
    batch = obs["action_mask"].shape[:-1]
    parts = []
    for name in names:
        part = obs[name].reshape(*batch, -1)
        if isinstance(space[name], gym.spaces.Discrete):
            part = part == space[name].start + np.arange(space[name].n)
        parts.append(part)
    return np.concatenate(parts, -1, dtype=np.float32)


class OneForPeer(gym.ObservationWrapper):
    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = input_space(env.observation_space)

    def observation(self, observation: Obs) -> np.ndarray:
        self.mask = observation["action_mask"]
        return inputs(observation, self.env.observation_space)

    def action_masks(self) -> np.ndarray:
        return self.mask


class PoolForPeer(AsVecEnv):
    """envpool resets an env at the step after its episode's end, and Stable-Baselines3 expects that at once."""

    def __init__(self, pool: Any) -> None:
        super().__init__(pool)
        self.observation_space = input_space(pool.single_observation_space)

    def action_masks(self) -> np.ndarray:
        return self.masks

    def reset(self) -> np.ndarray:
        obs, _ = self.env.reset()
        self.masks = obs["action_mask"].copy()
        return inputs(obs, self.env.single_observation_space)

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        obs, reward, terminated, truncated, _ = self.env.step(self.actions)
        x = inputs(obs, self.env.single_observation_space)
        self.masks = obs["action_mask"].copy()
        infos: list[dict[str, Any]] = [{} for _ in range(self.num_envs)]
        ended = np.flatnonzero(terminated | truncated)
        for i in ended:
            infos[i] = {"terminal_observation": x[i].copy(), "TimeLimit.truncated": not terminated[i]}
        if len(ended):
            first, info = self.env.reset(ended)
            x[info["env_id"]] = inputs(first, self.env.single_observation_space)
            self.masks[info["env_id"]] = first["action_mask"]
        return x, reward, terminated | truncated, infos


class StopOnTime(BaseCallback):
    """Like our script, it finishes the rollout and the update that the time runs out in. It anneals the entropy too."""

    def __init__(self, clock: Clock, policy: Policy, ent_coef: float) -> None:
        super().__init__()
        self.clock = clock
        self.policy = policy
        self.ent_coef = ent_coef

    def _on_rollout_start(self) -> None:
        self.model.ent_coef = self.ent_coef * (1 - self.clock.read())  # type: ignore[attr-defined]
        self.clock.judge_if_due(lambda: self.policy)
        self.steps = self.model.num_timesteps

    def _on_step(self) -> bool:
        return self.clock.used < self.clock.seconds


def tuned_ent_coef(task: Task) -> float:
    """MaskablePPO has one weight for all masks, so it gets the mean over the states of random play."""
    rng = np.random.default_rng(0)
    num_legal = []

    def at_random(obs: Obs) -> np.ndarray:
        num_legal.extend(obs["action_mask"].sum(1))
        return random_legal(rng, obs)

    play(task, at_random, 10)
    return MASK_ENT_COEF * float(np.mean(1 / np.log(num_legal).clip(min=1)))


def tuned_model(envs: VecEnv, seed: int, clock: Clock) -> MaskablePPO:
    def learning_rate(_: float) -> float:
        return LEARNING_RATE * (1 - clock.used / clock.seconds)  # as read before the rollout, like our script's

    is_box = isinstance(envs.observation_space, gym.spaces.Box)
    model = MaskablePPO(
        "MlpPolicy", VecNormalize(envs, norm_obs=is_box), learning_rate, seed=seed, device="cpu", **TUNED
    )
    if is_box:
        for net in model.policy.mlp_extractor.policy_net, model.policy.mlp_extractor.value_net:
            torch.nn.init.normal_(net.get_parameter("0.bias"), std=BIAS_STD)
    return model


def train(task: Task, seed: int, tuned: bool, clock: Clock) -> int:
    """Returns the steps taken."""
    num_envs = NUM_ENVS if tuned else 1
    envs: VecEnv
    if task.batched:
        envs = PoolForPeer(task.make(num_envs, 1000 * seed))
    else:
        envs = DummyVecEnv([lambda: OneForPeer(task.make())] * num_envs)
    space = start(task, 1)[0].single_observation_space
    model = tuned_model(envs, seed, clock) if tuned else MaskablePPO("MlpPolicy", envs, seed=seed, device="cpu")

    def policy(obs: Obs) -> np.ndarray:
        x: Any = inputs(obs, space)
        if isinstance(model.env, VecNormalize):
            x = model.env.normalize_obs(x)
        return model.predict(x, action_masks=obs["action_mask"], deterministic=True)[0]

    stop = StopOnTime(clock, policy, tuned_ent_coef(task) if tuned else 0.0)
    model.learn(10**12, callback=stop)
    envs.close()
    return stop.steps
