"""Opens the model.pt of a minimal script as a greedy policy, since those scripts have no `load`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch


def load(script: Any, run_dir: Path, env: Any) -> Callable[..., Any]:
    """For PPO, DQN and ACER with a Discrete action, and for DDPG with flat observations and actions."""
    weights = torch.load(run_dir / "model.pt", map_location="cpu")
    if script.__name__ == "minimal.ddpg_bounded":
        return load_bounded(script, weights, env)
    obs_size, num_actions = gym.spaces.flatdim(env.observation_space), int(env.action_space.n)
    if script.__name__ == "minimal.dqn_mask":
        network = scorer = script.QNetwork(obs_size, num_actions)
    else:
        network = script.Agent(obs_size, num_actions if script.__name__ == "minimal.acer_mask" else [num_actions])
        scorer = network.actor
    network.load_state_dict(weights)

    def policy(obs: Any, mask: np.ndarray) -> int:
        scores = scorer(torch.tensor(gym.spaces.flatten(env.observation_space, obs), dtype=torch.float32))
        return np.where(mask, scores.detach(), -np.inf).argmax() + env.action_space.start

    return policy


def load_bounded(script: Any, weights: dict[str, torch.Tensor], env: Any) -> Callable[..., Any]:
    wrapper = script.UnitActions(env)
    actor = script.mlp(gym.spaces.flatdim(wrapper.observation_space), gym.spaces.flatdim(env.action_space), std=1.0)
    actor.load_state_dict(weights)

    def policy(obs: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        wrapper.low, wrapper.high = low, high
        unit = actor(torch.tensor(wrapper.with_bounds(obs))).sigmoid().detach().numpy()
        return script.cast_inside(low + unit * (high - low), low, high, env.action_space.dtype)

    return policy
