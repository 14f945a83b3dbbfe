"""Trains sb3-contrib's MaskablePPO on a task of benchmark.outside, on the clock."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from sb3_contrib import MaskablePPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

import ppo_mask
from benchmark.outside.envs import Obs, box
from benchmark.outside.ours import Clock
from benchmark.outside.tasks import Policy, Task, play, random_legal, start
from benchmark.peers.sb3_vec_env import AsVecEnv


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
    """Like our script, it finishes the rollout and the update that the time runs out in."""

    def __init__(self, clock: Clock, policy: Policy, ent_coef: Callable[[float], float] | None) -> None:
        super().__init__()
        self.ent_coef = ent_coef  # by the share of the time that is left
        self.policy = policy
        self.clock = clock

    def _on_rollout_start(self) -> None:
        left = 1 - self.clock.read()
        if self.ent_coef:
            self.model.ent_coef = self.ent_coef(left)  # type: ignore[attr-defined]
        self.clock.judge_if_due(lambda: self.policy)
        self.steps = self.model.num_timesteps

    def _on_step(self) -> bool:
        return self.clock.used < self.clock.seconds


def plain_ent_coef(task: Task, args: ppo_mask.Args) -> Callable[[float], float]:
    """MaskablePPO has one weight for all masks. It gets the mean of ours over the states of random play, annealed."""
    rng = np.random.default_rng(0)
    num_legal = []

    def at_random(obs: Obs) -> np.ndarray:
        num_legal.extend(obs["action_mask"].sum(1))
        return random_legal(rng, obs)

    play(task, at_random, 10)
    first = args.mask_ent_coef * float(np.mean(1 / np.log(num_legal).clip(min=1)))
    return lambda left: first * (left if args.anneal_lr else 1) if args.ent_coef is None else args.ent_coef


def translate(args: ppo_mask.Args, clock: Clock) -> dict[str, Any]:
    """Our settings under MaskablePPO's names."""
    return {
        # The clock was last read before the rollout, which is when our script sets its learning rate.
        "learning_rate": lambda _: args.learning_rate * (1 - args.anneal_lr * clock.used / clock.seconds),
        "n_steps": args.num_steps,
        "batch_size": args.num_envs * args.num_steps // args.num_minibatches,
        "n_epochs": args.update_epochs,
        "gamma": args.gamma,
        "gae_lambda": args.gae_lambda,
        "normalize_advantage": args.norm_adv,
        "clip_range": args.clip_coef,
        "vf_coef": args.vf_coef / 2,  # our value loss has a factor of one half
        "max_grad_norm": args.max_grad_norm,
        "target_kl": args.target_kl,
        "policy_kwargs": {"net_arch": list(args.hidden_sizes)},
    }


def train(task: Task, seed: int, args: ppo_mask.Args | None, clock: Clock) -> int:
    """With our `args` and VecNormalize, or else with its own defaults, on one env. Returns the steps taken."""
    num_envs = args.num_envs if args else 1
    envs: VecEnv
    if task.batched:
        envs = PoolForPeer(task.make(num_envs, 1000 * seed))
    else:
        envs = DummyVecEnv([lambda: OneForPeer(task.make())] * num_envs)
    space = start(task, 1)[0].single_observation_space
    if args:
        envs = VecNormalize(envs, norm_obs=isinstance(envs.observation_space, gym.spaces.Box), gamma=args.gamma)
    model = MaskablePPO("MlpPolicy", envs, seed=seed, device="cpu", **translate(args, clock) if args else {})

    def policy(obs: Obs) -> np.ndarray:
        x: Any = inputs(obs, space)
        if isinstance(envs, VecNormalize):
            x = envs.normalize_obs(x)
        return model.predict(x, action_masks=obs["action_mask"], deterministic=True)[0]

    stop = StopOnTime(clock, policy, plain_ent_coef(task, args) if args else None)
    model.learn(10**12, callback=stop)
    envs.close()
    return stop.steps
