# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium>=1.4", "numpy", "pettingzoo>=1.28", "tensorboard", "torch>=2.6", "tqdm", "tyro", "wandb"]
# ///
"""DQN with action masks, on a Gymnasium env or in self-play on a turn-based PettingZoo game.

    python dqn_mask.py
    python dqn_mask.py --env-id Taxi-v4 --total-timesteps 300000
    python dqn_mask.py --env-id classic/connect_four-v3 --total-timesteps 1_000_000

`grep MASK: dqn_mask.py` lists what masking adds to plain DQN, and `grep TURNS:` what self-play adds.
"""

from __future__ import annotations

import csv
import importlib.util
import io
import json
import math
import os
import random
import re
import signal
import sys
import threading
import time
import traceback
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import asdict, dataclass, fields, replace
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import pettingzoo
import torch
import tyro
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

Metrics = dict[str, Any]  # TensorBoard tag -> a number, or a tensor whose mean is logged


@dataclass
class Args:
    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run's name
    seed: int = 1  # the same seed gives the same run on a CPU
    torch_deterministic: bool = True  # ask cuDNN for deterministic kernels
    cuda: bool = True  # use a GPU if there is one
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "masked-rl"  # the wandb project
    wandb_entity: str | None = None  # the wandb team
    capture_video: bool = False  # record some episodes of the first env copy in the run's folder
    log_info: tuple[str, ...] = ()  # info keys of each episode's last step to record in episodes.csv
    run_dir: str | None = None  # the run's folder (None: runs/{run_name})
    save_model: bool = True  # write checkpoint.pt
    checkpoint_seconds: float = 60.0  # time between checkpoints
    resume: bool = False  # go on from the checkpoint in --run-dir
    eval_only: bool = False  # evaluate the checkpoint in --run-dir and train no further
    eval_episodes: int = 100  # episodes of masked evaluation at the end, from each seat of a game (0: none)
    eval_max_steps: int = 10_000  # cut an evaluation episode here, since a greedy policy can loop for ever

    env_id: str = "envs:Maze-v0"  # Gymnasium or PettingZoo AEC id, module:Id, module:Class or module:factory
    env_kwargs: str = "{}"  # keywords for the env, as JSON
    num_envs: int = 16  # copies of the env
    async_envs: bool = False  # step each copy in its own process
    mask_source: str = "auto"  # auto, none, method:NAME, obs:KEY, info:KEY or attr:NAME
    mask_indices: bool = False  # the env lists its legal action numbers in place of a 0/1 mask
    end_on_empty_mask: bool = False  # a Gymnasium state with no legal action ends the episode, and is no error

    total_timesteps: int = 100_000  # decisions to train on; the schedules below count decisions too
    learning_rate: float = 2e-3  # Adam's step size
    anneal_lr: bool = True  # lower the step size linearly to zero
    buffer_size: int = 200_000  # transitions in the replay buffer
    gamma: float = 0.95  # discount factor
    tau: float = 1.0  # how far the target network moves towards the online one when it is updated
    target_network_frequency: int = 500  # decisions between updates of the target network
    batch_size: int = 256  # transitions per update
    start_e: float = 1.0  # epsilon at the start
    end_e: float = 0.05  # epsilon at the end
    exploration_fraction: float = 0.5  # the share of --total-timesteps over which epsilon falls
    learning_starts: int = 2_000  # decisions of random legal play before the first update
    train_frequency: int = 16  # decisions per update
    double_q: bool = True  # the online network picks the next action, and the target network values it
    mask_target: bool = True  # ablation: without it, the target's maximum is over illegal actions too
    dueling: bool = False  # split Q into a state value and advantages
    hidden_sizes: tuple[int, ...] = (128, 128)  # layer widths of the Q-network
    cnn: Literal["none", "chw", "hwc"] = "none"  # start with a small CNN, for channels first or last


def epsilon_greedy(q_values: np.ndarray, mask: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
    """Actions (num_envs, 1) from Q-values and masks (num_envs, num_actions). Each copy explores on its own coin."""
    scores = np.where(rng.random((len(mask), 1)) < epsilon, rng.random(mask.shape), q_values)
    # MASK: one mask per copy. The best of random scores is uniform over the legal actions, so this covers exploring.
    return np.where(mask, scores, -np.inf).argmax(-1, keepdims=True)


class Agent(nn.Module):
    def __init__(self, obs_space: spaces.Space, action_space: spaces.Space, args: Args) -> None:
        super().__init__()
        self.dueling = args.dueling
        self.normalise = Normaliser(obs_space)
        self.q_network = network(
            obs_space, args, spaces.flatdim(action_space) + args.dueling, gain=0.1, activation=nn.ReLU
        )

    def __call__(self, obs: Tensor) -> Tensor:
        """Q-values (batch_size, num_actions) of normalised observations."""
        outputs = self.q_network(obs)
        if not self.dueling:
            return outputs
        # MASK: not here. The mask goes on the finished Q-values: one -inf advantage would spoil the mean for all.
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(-1, keepdim=True)

    def q_values(self, obs: np.ndarray) -> np.ndarray:
        return numpy_forward(self.normalise, self if self.dueling else self.q_network)(obs)

    def act(self, obs: np.ndarray, mask: np.ndarray, epsilon: float, rng: np.random.Generator) -> np.ndarray:
        return epsilon_greedy(self.q_values(obs), mask, epsilon, rng)


class Row(NamedTuple):
    """What each env copy shows to the player whose turn it is. Every player's game ends with a `done` row."""

    player: np.ndarray  # (num_envs,), always 0 in a Gymnasium env
    obs: np.ndarray  # (num_envs, *obs_shape)
    mask: np.ndarray  # (num_envs, num_actions), True where legal
    reward: np.ndarray  # (num_envs,), all that this player has earned since its own last decision
    terminated: np.ndarray  # (num_envs,), this player can earn nothing more
    done: np.ndarray  # (num_envs,), terminated or out of time: no decision here, and the action is ignored


class ReplayBuffer:
    """A ring of transitions, which are tuples of arrays. Each column keeps the dtype that it arrives in."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.added = capacity, 0
        self.columns: list[np.ndarray] = []

    def add(self, *columns: np.ndarray) -> None:
        self.columns = self.columns or [np.zeros((self.capacity, *new.shape[1:]), new.dtype) for new in columns]
        start, end = self.added % self.capacity, self.added % self.capacity + len(columns[0])
        places = slice(start, end) if end <= self.capacity else np.arange(start, end) % self.capacity
        for column, new in zip(self.columns, columns):
            column[places] = new
        self.added += end - start

    def sample(self, batch_size: int, rng: np.random.Generator) -> list[np.ndarray]:
        places = rng.integers(min(self.added, self.capacity), size=batch_size)
        return [column.take(places, axis=0) for column in self.columns]

    def state_dict(self) -> dict[str, Any]:
        return {"added": self.added, "columns": [torch.from_numpy(column[: self.added]) for column in self.columns]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Adds the oldest first, so that a smaller --buffer-size keeps the newest."""
        if state["added"]:
            oldest = state["added"] % len(state["columns"][0])
            for part in (slice(oldest, None), slice(oldest)):
                self.add(*(column.numpy()[part][-self.capacity :] for column in state["columns"]))


class Decisions:
    """TURNS: each player's last decision in each copy. Its transition ends at that same player's next row."""

    def __init__(self, row: Row, num_players: int) -> None:
        self.copies = np.arange(len(row.done))
        self.waiting = np.zeros((num_players, len(row.done)), bool)  # (num_players, num_envs), as are the next two
        self.obs, self.actions = np.array([row.obs] * num_players), np.zeros((*self.waiting.shape, 1), int)

    def settle(self, row: Row, action: np.ndarray, next_row: Row) -> tuple[np.ndarray, ...]:
        """Notes the decisions made at `row`, and returns the transitions that `next_row` completes."""
        if len(self.waiting) == 1 and not np.count_nonzero(row.done):  # the usual step of one player needs no notes
            return row.obs, next_row.obs, action, next_row.reward.astype("f"), next_row.mask, next_row.terminated
        movers = row.player, self.copies
        self.obs[movers], self.actions[movers], self.waiting[movers] = row.obs, action, ~row.done
        copies = np.flatnonzero(self.waiting[next_row.player, self.copies])
        player, obs, mask, reward, terminated, _ = (column[copies] for column in next_row)
        # MASK: the next mask is stored for the target. A time limit is not an ending, so `done` is not stored.
        return self.obs[player, copies], obs, self.actions[player, copies], reward.astype("f"), mask, terminated


def td_target(
    rewards: Tensor, chooser_q: Tensor, target_q: Tensor, next_masks: Tensor, terminated: Tensor, gamma: float
) -> Tensor:
    """The reward plus the discounted `target_q` of the next action that `chooser_q` likes best, (batch_size,)."""
    # MASK: an illegal action's Q-value is never trained, so a maximum that includes it is a maximum over noise.
    best, next_actions = torch.where(next_masks, chooser_q, -math.inf).max(-1, keepdim=True)
    # MASK: a state with no legal action is worth 0, even at a time limit. Multiplying -inf by 0 would give NaN.
    next_values = target_q.gather(-1, next_actions).view(-1).masked_fill_(terminated | best.view(-1).isneginf(), 0)
    return rewards.add(next_values, alpha=gamma)


def update(agent: Agent, target: Agent, optimizer: Adam, data: list[np.ndarray], args: Args) -> Metrics:
    raw_obs, raw_next_obs, *rest = data
    obs, next_obs = agent.normalise(raw_obs), agent.normalise(raw_next_obs)
    actions, rewards, next_masks, terminated = (torch.from_numpy(column).to(obs.device) for column in rest)
    with torch.no_grad():
        target_q = target(next_obs)
        chooser_q = agent(next_obs) if args.double_q else target_q
        next_masks = next_masks if args.mask_target else torch.ones_like(next_masks)
        targets = td_target(rewards, chooser_q, target_q, next_masks, terminated, args.gamma)
    old_val = agent(obs).gather(-1, actions)
    loss = nn.functional.mse_loss(old_val, targets.view(-1, 1))
    optimizer.descend(loss)
    return {"losses/td_loss": loss, "losses/q_values": old_val}


@torch.no_grad()
def move_target(target_weights: list[Any], weights: list[Any], tau: float) -> None:
    torch._foreach_lerp_(target_weights, weights, tau)


def epsilon_at(step: int, args: Args) -> float:
    progress = min(step / max(args.exploration_fraction * args.total_timesteps, 1), 1)
    return 1.0 if step < args.learning_starts else args.start_e + progress * (args.end_e - args.start_e)


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate, and return what result.json holds."""
    with ExitStack() as stack:
        run = Run(args, TurnCopy, stack)
        envs = run.envs
        agent = Agent(envs.obs_space, envs.action_space, run.args).to(run.device)
        agent.normalise.update(envs.row.obs)
        target, rb = deepcopy(agent), ReplayBuffer(args.buffer_size)
        optimizer = Adam(agent)
        run.restore(agent=agent, target=target, optimizer=optimizer, replay=rb)
        decisions = Decisions(envs.row, envs.vector.call("num_players")[0])

        while run.goes_on():
            optimizer.lr = args.learning_rate * (1 - envs.global_step / args.total_timesteps if args.anneal_lr else 1)

            played, metrics, log_at = [], {}, min(envs.global_step + LOG_STEPS, args.total_timesteps)
            while (before := envs.global_step) < log_at:
                row, epsilon = envs.row, epsilon_at(before, args)
                action = agent.act(row.obs, row.mask, epsilon, envs.rng)
                rb.add(*decisions.settle(row, action, envs.step(action)))
                played.append((row.obs, row.mask, action, row.done))
                # One pass per decision, so that the frequencies mean the same for any --num-envs.
                for step in range(max(before, args.learning_starts) + 1, envs.global_step + 1):
                    if step % args.train_frequency == 0 and rb.added:
                        metrics = update(agent, target, optimizer, rb.sample(args.batch_size, envs.rng), args)
                    if step % args.target_network_frequency == 0:
                        move_target(list(target.parameters()), list(agent.parameters()), args.tau)

            obs, masks, actions, done = map(np.concatenate, zip(*played))
            metrics |= greedy_mask_metrics(agent, obs[~done], masks[~done], actions[~done])
            agent.normalise.update(obs)
            run.log(metrics | {"charts/learning_rate": optimizer.lr, "charts/epsilon": epsilon})

        # MASK: the network has learned nothing about illegal actions, so evaluation needs the mask too.
        def policy(row: Row, epsilon: float = 0.0) -> np.ndarray:
            return agent.act(row.obs, row.mask, epsilon, envs.rng)

        if envs.vector.call("turn_based")[0]:
            return run.finish(evaluate_seats(envs, policy, at_random=partial(policy, epsilon=1.0)))
        return run.finish(evaluate(envs, policy))


# ======================================================================================================================
# Plumbing. The algorithm ends here; the rest is layers, envs, finding masks, evaluation, checkpoints and logging.
# ======================================================================================================================

SCRIPT = "dqn_mask"  # marks this script's checkpoints, whatever the file is called
NETWORK_FLAGS = ("hidden_sizes", "cnn", "dueling")  # these come from the checkpoint when there is one
FORMAT_VERSION = 1
NUMBER = float | int | np.number | np.bool_
LOG_STEPS = 1000  # decisions between log entries
SOURCE_KEYS = ("action_mask", "valid_actions")  # looked for in the observation and in info
MASK_METHODS = ("action_masks", "valid_action_mask")
OUTCOMES = {"win": 1, "draw": 0, "loss": -1}
INDEX_HINT = "If the env lists its legal action numbers, add --mask-indices"


class InputError(Exception):
    """A flag, env or checkpoint is wrong. The command line shows the message without a traceback."""


class Adam(nn.Module):
    """The kernel of torch.optim.Adam(fused=True) without that class, which costs a small network more than the step."""

    def __init__(self, network: nn.Module, eps: float = 1e-8) -> None:
        super().__init__()
        self.lr, self.eps, self.weights = 1e-3, eps, [p for p in network.parameters() if p.requires_grad]
        sizes, zeros = [p.numel() for p in self.weights], self.weights[0].new_zeros
        self.step, self.moments = nn.Buffer(zeros(())), nn.Buffer(zeros(2, sum(sizes)))
        self.slots = [(p, *pair.view(2, *p.shape)) for p, pair in zip(self.weights, self.moments.split(sizes, 1))]

    def descend(self, loss: Tensor, max_grad_norm: float | None = None) -> None:
        """zero_grad, backward, clip_grad_norm_ and step in one. No other network's weights get gradients."""
        found = torch.autograd.grad(loss, self.weights, allow_unused=True)
        used = [(grad.contiguous(), *slot) for grad, slot in zip(found, self.slots) if grad is not None]
        grads, weights, *moments = zip(*used)
        if max_grad_norm is not None:
            excess = torch.stack(torch._foreach_norm(grads)).norm() / max_grad_norm
            grads = torch._foreach_div(grads, excess.clamp(min=1))
        settings = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0, "amsgrad": False, "maximize": False}
        steps = [self.step.add_(1)] * len(grads)
        torch._fused_adam_(weights, grads, *moments, [], steps, lr=self.lr, eps=self.eps, **settings)  # type: ignore


def finite_array(outputs: Tensor | np.ndarray) -> np.ndarray:
    array = outputs if isinstance(outputs, np.ndarray) else outputs.numpy(force=True)
    if np.count_nonzero(np.isfinite(array)) < array.size:
        raise InputError("the network has diverged to NaN or infinity: lower --learning-rate or scale the rewards")
    return array


def finite_reward(raw: Any) -> float:
    reward = raw.item() if isinstance(raw, np.ndarray) and raw.size == 1 else raw
    if not isinstance(reward, (float, int, np.generic, Tensor)) or not math.isfinite(reward):
        raise InputError(f"the reward is {raw}, not a finite number")
    return float(reward)


class Normaliser(nn.Module):
    """Makes tensors of observations, centred on their running mean. A feature's spread is shrunk to 1, never grown."""

    def __init__(self, space: spaces.Space) -> None:
        super().__init__()
        self.discrete = isinstance(space, spaces.Discrete)
        self.count, self.mean, self.var, self.std = (nn.Buffer(torch.zeros(space.shape or ())) for _ in range(4))

    def update(self, obs: np.ndarray) -> None:
        x = torch.from_numpy(obs.astype(np.float32)).to(self.mean.device).view(-1, *self.mean.shape)
        self.count.add_(1)
        self.mean.lerp_(x.mean(0), 1 / self.count)
        self.var.lerp_(x.sub_(self.mean).square_().mean(0), 1 / self.count)
        self.std.copy_(self.var.sqrt().clamp(min=1))

    def __call__(self, obs: np.ndarray) -> Tensor:
        """If the script has a `numpy_forward`, that repeats this formula: edit both."""
        if self.discrete:
            return torch.from_numpy(obs).to(self.mean.device)
        return torch.from_numpy(obs.astype(np.float32)).to((mean := self.mean).device).sub_(mean).div_(self.std)


def initialise(layer: Any, gain: float) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    if hasattr(layer, "bias"):
        nn.init.zeros_(layer.bias)
    return layer


class Layers(nn.Sequential):
    def __call__(self, x: Tensor) -> Tensor:
        """Skips nn.Module's hooks, which slow a small network down. Use nn.Sequential if you need them."""
        for layer in self:
            x = layer.forward(x)
        return x


class ChannelsFirst(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.movedim(-1, 1)


def network(space: spaces.Space, args: Args, outputs: int, gain: float, activation: type = nn.Tanh) -> Layers:
    """An MLP on a batch of observations. `gain` scales the first weights of its last layer."""
    shape, sizes = space.shape or (), [*args.hidden_sizes, outputs]
    layers: list[nn.Module] = []
    if args.cnn != "none":
        if len(shape) != 3:
            raise InputError(f"--cnn needs a Box observation with 3 dimensions, not {space}")
        channels, *sides = shape if args.cnn == "chw" else (shape[2], *shape[:2])
        stride = math.ceil(max(sides) / 12)  # boards keep every cell; images shrink to 12 x 12 at most
        layers += [ChannelsFirst()] if args.cnn == "hwc" else []
        layers += [nn.Conv2d(channels, 16, 2 * stride + 1, stride, padding=stride), nn.ReLU()]
        layers += [nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Flatten()]
        shape = (16, *(math.ceil(side / stride) for side in sides))
    elif len(shape) > 1:
        layers.append(nn.Flatten())
    # An embedding is a linear layer on a one-hot vector, without the multiplications by zero.
    discrete = isinstance(space, spaces.Discrete)
    layers.append(nn.Embedding(spaces.flatdim(space), sizes[0]) if discrete else nn.Linear(math.prod(shape), sizes[0]))
    for width, next_width in pairwise(sizes):
        # After an embedding, ReLUs can all die for some states, which then look alike for good.
        layers += [nn.Tanh() if isinstance(layers[-1], nn.Embedding) else activation(), nn.Linear(width, next_width)]
    for layer in layers:
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.Embedding):
            initialise(layer, gain if layer is layers[-1] else math.sqrt(2))
    return Layers(*layers)


@lru_cache(32)
def numpy_forward(normalise: Normaliser, net: Any) -> Callable[[np.ndarray], np.ndarray]:
    """`net(normalise(obs))` as an array. A small MLP on a CPU runs in NumPy, which has far less overhead a call."""
    in_torch = torch.inference_mode()(lambda obs: finite_array(net(normalise(obs))))
    known = {nn.Linear, nn.Embedding, nn.Flatten, nn.Tanh, nn.ReLU}
    if type(net) is not Layers or not {*map(type, net)} <= known or not normalise.mean.is_cpu:
        return in_torch
    # These are views of the tensors' memory, so they follow training.
    mean, std = normalise.mean.numpy(), normalise.std.numpy()
    layers = [(type(layer), [p.detach().numpy() for p in layer.parameters()]) for layer in net]
    max_rows = 2**18 // max(weights[0].size for kind, weights in layers if kind is nn.Linear)  # or it starts threads

    def forward(obs: np.ndarray) -> np.ndarray:
        x = obs if normalise.discrete else ((obs.astype(np.float32) - mean) / std).reshape(len(obs), -1)
        for kind, weights in layers:
            if kind is nn.Linear:
                x = x @ weights[0].T + (weights[1] if len(weights) > 1 else 0)  # the bias, if it has one
            elif kind is nn.Embedding:
                x = weights[0][x]
            elif kind is not nn.Flatten:
                x = np.tanh(x) if kind is nn.Tanh else np.maximum(x, 0)
        return finite_array(x)

    return lambda obs: forward(obs) if len(obs) <= max_rows else in_torch(obs)


def greedy_mask_metrics(agent: Agent, obs: np.ndarray, masks: np.ndarray, actions: np.ndarray) -> Metrics:
    unmasked_choice = agent.q_values(obs).argmax(-1, keepdims=True)
    return {
        "masks/legal_share": masks.mean(),
        "masks/illegal_probability": 1 - np.take_along_axis(masks, unmasked_choice, -1).mean(),
        "masks/illegal_actions": np.count_nonzero(~np.take_along_axis(masks, actions, -1)),
    }


class Observations:
    """Turns a raw observation, less the part that tells the legal actions, into a value of `self.space`."""

    def __init__(self, space: Any, source: str) -> None:
        self.keys: list[Any] = []
        if isinstance(space, spaces.Dict | spaces.Tuple):
            keys = space.keys() if isinstance(space, spaces.Dict) else range(len(space))
            self.keys = [key for key in keys if key not in SOURCE_KEYS and f"obs:{key}" != source]
            space = space[self.keys[0]] if len(self.keys) == 1 else spaces.Tuple([space[key] for key in self.keys])
        if not space.is_np_flattenable or not spaces.flatdim(space):
            raise InputError(f"cannot learn from the observation space {space}: use Box, Discrete or a Dict of these")
        self.raw_space, self.start = space, space.start if isinstance(space, spaces.Discrete) else None
        self.flatten = self.start is None and not (isinstance(space, spaces.Box | spaces.MultiBinary) and space.shape)
        self.space = spaces.flatten_space(space) if self.flatten else space
        self.shape, self.dtype = self.space.shape, self.space.dtype

    def __call__(self, obs: Any) -> Any:
        if self.keys:
            obs = obs[self.keys[0]] if len(self.keys) == 1 else tuple(obs[key] for key in self.keys)
        if self.start is not None:
            if not 0 <= obs - self.start < self.raw_space.n:
                raise InputError(f"the observation {obs} is outside {self.space}")
            return int(obs - self.start)
        # np.array copies, which matters because some envs write every observation into one buffer.
        obs = np.array(spaces.flatten(self.raw_space, obs) if self.flatten else obs, self.dtype)
        if obs.shape != self.shape:
            raise InputError(f"the observation has shape {obs.shape}, but its space says {self.space.shape}")
        if obs.dtype.kind == "f" and np.count_nonzero(np.isfinite(obs)) < obs.size:
            raise InputError("the observation holds NaN or infinity")
        return obs


class Choices:
    """Translates the masks and actions of a Discrete space."""

    def __init__(self, space: Any, mask_indices: bool) -> None:
        if not isinstance(space, spaces.Discrete):
            raise InputError(f"DQN needs Discrete actions, not {space}: use ppo_mask.py, or ddpg_bounded.py for a Box")
        self.space, self.mask_indices, self.size, self.start = space, mask_indices, int(space.n), int(space.start)

    def to_env(self, index: np.ndarray) -> int:
        return index.item() + self.start

    def mask(self, raw: Any) -> np.ndarray:
        """A new bool array from a mask in any of the accepted forms."""
        values = np.asarray(raw.cpu() if isinstance(raw, Tensor) else list(raw) if isinstance(raw, set) else raw)
        if self.mask_indices:
            mask = np.isin(np.arange(self.size) + self.start, values)
            if values.shape != (mask.sum(),):
                raise InputError(f"--mask-indices expects distinct actions of {self.space}, found {values}")
            return mask
        mask = (values := values[0] if values.shape == (1, self.size) else values).astype(bool)
        if mask.shape != (self.size,) or (values.dtype != bool and np.count_nonzero(mask != values)):
            found = f"{values.size} values {np.array2string(values, threshold=12)}" if values.ndim else repr(raw)
            raise InputError(f"expected a mask of {self.size} zeros and ones, 1 for legal, found {found}. {INDEX_HINT}")
        return mask

    def has_choice(self, mask: np.ndarray, required: bool = True) -> bool:
        if not (count := np.count_nonzero(mask)) and required:
            raise InputError("the mask is empty (1 means legal). Allow one value, or try --end-on-empty-mask")
        return bool(count)


def look_up(source: str, env: gym.Env, obs: Any, info: dict[str, Any]) -> Any:
    """What a source such as `info:action_mask` holds now, or None."""
    kind, _, name = source.partition(":")
    if kind in ("obs", "info"):
        place = info if kind == "info" else obs
        if isinstance(place, tuple):
            place = {str(i): part for i, part in enumerate(place)}
        return place.get(name) if isinstance(place, dict) else None
    try:
        value = env.get_wrapper_attr(name)
    except AttributeError:
        return None
    if callable(value):
        return value() if kind == "method" else None
    return value if kind == "attr" else None


def find_mask(env: gym.Env, obs: Any, info: dict[str, Any], parse: Callable[[Any], np.ndarray], wanted: str) -> str:
    """The source that holds the mask after a reset."""
    if wanted == "none":
        return wanted
    layer = env  # of two methods, the one on the outermost wrapper counts
    while isinstance(layer, gym.Wrapper) and not any(hasattr(layer, name) for name in MASK_METHODS):
        layer = layer.env
    methods = [name for name in MASK_METHODS if hasattr(layer, name)] or MASK_METHODS
    keys = [f"{kind}:{key}" for kind in ("obs", "info") for key in SOURCE_KEYS]
    places = [*(f"method:{name}" for name in methods), *keys, "attr:action_mask"] if wanted == "auto" else [wanted]
    found = {place: parse(raw) for place in places if (raw := look_up(place, env, obs, info)) is not None}
    if not found:
        raise InputError(
            f"no action mask in {', '.join(places)}. reset() must give a mask too, not only step(), and its info is "
            f"{info!r:.200}. Name the mask's place with --mask-source method:NAME, obs:KEY, info:KEY or attr:NAME, "
            "or train unmasked with --mask-source none"
        )
    if len({mask.tobytes() for mask in found.values()}) > 1:
        raise InputError(f"the masks in {' and '.join(found)} disagree: choose one with --mask-source")
    return next(iter(found))


def make_env(env_id: str, kwargs: dict[str, Any]) -> Any:
    module, _, name = env_id.replace(".py:", ":").rpartition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        if module and (factory := getattr(importlib.import_module(module), name, None)):
            return factory(**kwargs)
        if name in pettingzoo.aec_registry or name.startswith("classic/"):
            return pettingzoo.make("aec", name, **kwargs)
        return gym.make(name, **kwargs)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"cannot make --env-id {env_id}: {type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"
        package = sys.modules.get(module.partition(".")[0])
        if package and isinstance(error, ImportError | gym.error.UnregisteredEnv):
            message += f"\nIt was looked up in {package}, which hides any other module of that name."
        raise InputError(message) from error


class Copy(gym.Wrapper):
    """One copy of the env. It lives in a worker process under --async-envs, so all requests go through `serve`."""

    as_gymnasium: Callable[[Any], gym.Env]

    def __init__(self, args: Args, index: int, main_pid: int) -> None:
        record = args.capture_video and index == 0
        env = make_env(args.env_id, json.loads(args.env_kwargs) | ({"render_mode": "rgb_array"} if record else {}))
        super().__init__(self.as_gymnasium(env))
        if record:  # with --eval-only, episode 0 is only the reset that finds the mask or bounds
            trigger, folder = (lambda episode: episode == 1) if args.eval_only else None, f"{args.run_dir}/videos"
            name = f"{'eval' if args.eval_only else 'train'}-{time.time():.0f}"
            with warnings.catch_warnings(action="ignore"):  # of overwriting, which the name rules out
                self.env = gym.wrappers.RecordVideo(self.env, folder, trigger, name_prefix=name)
        self.args, self.index, self.in_worker, self.source = args, index, os.getpid() != main_pid, ""

    def serve(self, method: str, values: Any) -> Any:
        """Gymnasium sends all copies the same arguments, so each picks its own. A str that comes back is an error."""
        try:
            return getattr(self, method)(values[self.index])
        except InputError as error:
            return str(error)
        except Exception as error:  # the env's own: keep the traceback, which its author needs
            error.add_note(f"This came from env copy {self.index}.")
            raise

    def prepare(self, seed_and_limit: tuple[int, float]) -> None:
        seed, self.max_steps = seed_and_limit
        for seed_with in (random.seed, np.random.seed, self.action_space.seed):  # for envs that ignore reset's seed
            seed_with(seed)
        if self.in_worker:  # a signal to the whole process group must leave the main process time to save
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def episode(self, total: float, length: int, info: dict[str, Any]) -> dict[str, Any]:
        if missing := [key for key in self.args.log_info if key not in info]:  # no error: some keys come and go
            warnings.warn(f"--log-info {missing} is not in an episode's last info, {list(info)}", stacklevel=1)
        return {key: info.get(key) for key in self.args.log_info} | {"return": total, "length": length}


class Turns(gym.Env):
    """A PettingZoo AEC game as a stream of turns: `step` moves for one player and returns what the next one sees."""

    def __init__(self, game: pettingzoo.AECEnv) -> None:
        self.game, self.seats = game, list(game.possible_agents)
        self.observation_space = game.observation_space(self.seats[0])
        self.action_space = game.action_space(self.seats[0])
        for seat in self.seats:
            if (game.observation_space(seat), game.action_space(seat)) != (self.observation_space, self.action_space):
                raise InputError(f"one network plays every seat, but the spaces of {self.seats[0]} and {seat} differ")
        self.render_mode = getattr(game, "render_mode", None)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.game.reset(seed=seed)
        self.playing: set[int] = set()  # those whose last decision awaits its outcome
        obs, *_, info = self.turn()
        return obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.game.step(action if self.player in self.playing else None)  # a finished player must step with None
        return self.turn()

    def turn(self) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not (agents := self.game.agents) or not all(self.seats[player] in agents for player in self.playing):
            raise InputError("a player left env.agents before its last turn, so its last reward would be lost")
        obs, reward, terminated, truncated, info = self.game.last()
        self.player = self.seats.index(self.game.agent_selection)
        self.playing = self.playing - {self.player} if terminated or truncated else self.playing | {self.player}
        self.over = len(agents) == 1 and not self.playing
        return obs, reward, terminated, truncated, info

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self.game, name)

    def render(self) -> Any:
        return self.game.render()

    def close(self) -> None:
        self.game.close()


class TurnCopy(Copy):
    """`begin` and `advance` give this copy's part of a Row, followed by the game that just ended or None."""

    @staticmethod
    def as_gymnasium(env: Any) -> gym.Env:
        if isinstance(env, pettingzoo.ParallelEnv):
            raise InputError(f"{env} has PettingZoo's Parallel API, where all move at once: use a turn-based AEC env")
        if not isinstance(env, pettingzoo.AECEnv | gym.Env):
            raise InputError(f"--env-id must give a PettingZoo AEC env or a Gymnasium env, not {env}")
        return env if isinstance(env, gym.Env) else Turns(env)

    def begin(self, seed: int | None) -> tuple[Any, ...]:
        obs, info = self.env.reset(seed=seed)
        if not self.source:
            self.turns = self.unwrapped if isinstance(self.unwrapped, Turns) else None
            self.turn_based, self.num_players = bool(self.turns), len(self.turns.seats) if self.turns else 1
            self.actions = Choices(self.action_space, self.args.mask_indices)
            self.source = find_mask(self.env, obs, info, self.actions.mask, self.args.mask_source)
            self.observations = Observations(self.observation_space, self.source)
        self.totals, self.length = [0.0] * self.num_players, 0
        return self.row(obs, 0.0, False, False, info)

    def advance(self, action: np.ndarray) -> tuple[Any, ...]:
        if self.over:
            return self.begin(None)
        self.length += not self.done
        return self.row(*self.env.step(self.actions.to_env(action)))

    def row(self, obs: Any, reward: Any, terminated: bool, truncated: bool, info: dict[str, Any]) -> tuple[Any, ...]:
        reward = finite_reward(reward)
        player = self.turns.player if self.turns else 0
        self.totals[player] += reward
        if not terminated:  # nothing is learned from a terminal observation or mask, so anything goes there
            self.obs, self.mask = self.observations(obs), self.read_mask(obs, info)
            # An empty mask cannot end a game of several players: the others would never get their last rewards.
            may_end = not self.turns and self.length > 0 and self.args.end_on_empty_mask
            terminated = not truncated and not self.actions.has_choice(self.mask, not may_end)
        cut = self.length >= self.max_steps
        self.done = bool(terminated or truncated or cut)
        self.over = (self.turns.over or cut) if self.turns else self.done
        game = self.episode(self.totals[0], self.length, info) | {"returns": self.totals} if self.over else None
        return player, self.obs, self.mask, reward, bool(terminated), self.done, game

    def read_mask(self, obs: Any, info: dict[str, Any]) -> np.ndarray:
        if self.source == "none":
            return np.ones(self.actions.size, bool)
        if (raw := look_up(self.source, self.env, obs, info)) is None:
            raise InputError(f"the mask is missing from {self.source}, where it was after the first reset")
        return self.actions.mask(raw)


class Envs:
    """All copies. `row` is what they show now, and `episodes` collects the episodes as they end."""

    def __init__(self, args: Args, copy_class: type[Copy], global_step: int, stack: ExitStack) -> None:
        self.args, self.global_step = args, global_step
        makers: list[Any] = [partial(copy_class, args, index, os.getpid()) for index in range(args.num_envs)]
        self.vector = AsyncVectorEnv(makers, shared_memory=False) if args.async_envs else SyncVectorEnv(makers)
        stack.push(self.close)
        self.restart([args.seed, global_step, 0])  # so a resumed run gets new seeds
        self.source, self.action_space = self.vector.call("source")[0], self.vector.single_action_space
        self.obs_space = Observations(self.vector.single_observation_space, self.source).space

    def close(self, error_type: Any = None, *_: Any) -> None:
        if isinstance(self.vector, AsyncVectorEnv) and error_type not in (None, InputError, SystemExit):
            for process in self.vector.processes:  # an exchange may be half done, and a polite close would hang
                process.kill()
            self.vector.closed = True
        self.vector.close()

    def call(self, method: str, values: Any) -> tuple[Any, ...]:
        answers = self.vector.call("serve", method, values)
        for index, answer in enumerate(answers):
            if isinstance(answer, str):
                raise InputError(f"env copy {index}, step {self.global_step}: {answer}")
        return answers

    def restart(self, entropy: list[int], max_steps: float = math.inf) -> None:
        self.rng = np.random.default_rng(entropy)  # the learner draws from it too
        seeds = self.rng.integers(2**31, size=self.args.num_envs).tolist()
        torch.manual_seed(self.rng.integers(2**31))
        self.call("prepare", [(seed, max_steps) for seed in seeds])
        *columns, _ = zip(*self.call("begin", seeds))
        self.row = Row(*map(np.array, columns))
        self.episodes: list[dict[str, Any]] = []

    def step(self, actions: np.ndarray) -> Row:
        self.global_step += len(actions) - int(np.count_nonzero(self.row.done))
        *columns, ended = zip(*self.call("advance", actions))
        self.episodes += [episode | {"step": self.global_step, "copy": i} for i, episode in enumerate(ended) if episode]
        self.row = Row(*map(np.array, columns))
        return self.row


def play(envs: Envs, policy: Callable[[Row], np.ndarray]) -> list[dict[str, Any]]:
    """The evaluation episodes. Each copy plays a fixed number, since the first to end would be the short ones."""
    args, episodes = envs.args, []
    envs.restart([args.seed, 0, 1], args.eval_max_steps)
    left = [len(range(index, args.eval_episodes, args.num_envs)) for index in range(args.num_envs)]
    while any(left):
        envs.step(policy(envs.row))
        for episode in envs.episodes:
            if left[episode["copy"]]:
                left[episode["copy"]] -= 1
                episodes.append(episode)
        envs.episodes.clear()
    if cut := sum(episode["length"] >= args.eval_max_steps for episode in episodes):
        print(f"{cut} evaluation episodes were cut at --eval-max-steps {args.eval_max_steps}")
    return episodes


def evaluate(envs: Envs, policy: Callable[[Row], np.ndarray], name: str = "eval") -> dict[str, Any]:
    if not (episodes := play(envs, policy)):
        return {f"{name}_return_mean": None, f"{name}_return_std": None}
    numeric = [key for key in ("return", *envs.args.log_info) if all(isinstance(e[key], NUMBER) for e in episodes)]
    means = {f"{name}_{key}_mean": float(np.mean([e[key] for e in episodes])) for key in numeric}
    return means | {f"{name}_return_std": float(np.std([e["return"] for e in episodes]))}


def evaluate_seats(envs: Envs, policy: Callable[[Row], np.ndarray], at_random: Callable[[Row], np.ndarray]) -> Metrics:
    """--eval-episodes games from each seat against random play. To win is to have the highest return, alone."""

    def seated(seat: int, row: Row) -> np.ndarray:
        return np.where(row.player[:, None] == seat, policy(row), at_random(row))

    returns, margins = [], []
    for seat in range(envs.vector.call("num_players")[0]):
        for game in play(envs, partial(seated, seat)):
            returns.append(game["returns"].pop(seat))
            margins.append(returns[-1] - max(game["returns"], default=0.0))
    if not returns:
        return {"eval_return_mean": None, "eval_return_std": None}
    rates = {f"eval_{name}_rate": float(np.mean(np.sign(margins) == sign)) for name, sign in OUTCOMES.items()}
    return {"eval_return_mean": float(np.mean(returns)), "eval_return_std": float(np.std(returns)), **rates}


def check_args(args: Args) -> None:
    for field in fields(args):
        flag, value = "--" + field.name.replace("_", "-"), getattr(args, field.name)
        if isinstance(value, np.generic):
            raise InputError(f"{flag} is a NumPy scalar, which a checkpoint cannot hold: pass value.item()")
        low = 1 if field.type in (int, "int") and field.name not in ("seed", "eval_episodes", "learning_starts") else 0
        high = 1 if field.name in ("gamma", "gae_lambda", "tau", "start_e", "end_e") else math.inf
        if isinstance(value, int | float) and not low <= value <= high:
            raise InputError(f"{flag} must be from {low} to {high}, not {value}")
    if min(args.hidden_sizes, default=0) < 1:
        raise InputError(f"--hidden-sizes takes one or more positive widths, not {args.hidden_sizes}")
    if (args.resume or args.eval_only) and not args.run_dir:
        raise InputError("--resume and --eval-only need --run-dir")
    if args.capture_video and not importlib.util.find_spec("moviepy"):
        raise InputError("--capture-video needs moviepy: pip install moviepy")
    try:
        json.loads(args.env_kwargs).keys()
    except (ValueError, AttributeError):
        raise InputError(f"""--env-kwargs takes a JSON object like '{{"size": 9}}', not {args.env_kwargs}""") from None


def write_atomically(path: Path, write: Callable[[Any], Any]) -> None:
    """Whenever the process dies, `path` holds all of the old content or all of the new."""
    with open(draft := path.with_suffix(".tmp"), "wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def read_checkpoint(run_dir: str | Path) -> dict[str, Any]:
    if not (path := Path(run_dir) / "checkpoint.pt").is_file():
        raise InputError(f"there is no {path}: give the folder of a run that saved its model")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        script, version = dict(checkpoint)["script"], checkpoint["format_version"]
    except Exception as error:
        raise InputError(f"{path} is damaged or is not a masked-rl checkpoint: use another --run-dir") from error
    if (script, version) != (SCRIPT, FORMAT_VERSION):
        raise InputError(f"{path} is from {script} in format {version}; this is {SCRIPT} with format {FORMAT_VERSION}")
    return checkpoint


def load_state(part: Any, state: dict[str, Any]) -> None:
    try:
        part.load_state_dict(state)
    except RuntimeError as error:
        raise InputError(f"the checkpoint was trained on other spaces or by an edited script. {error}") from error


def start_wandb(args: Args, name: str, resumed_id: str | None) -> Any:
    try:
        import wandb

        run: Any = {"id": resumed_id, "resume": "allow"} if resumed_id else {"name": name}
        run |= {"entity": args.wandb_entity, "project": args.wandb_project_name, "config": asdict(args)}
        return wandb.init(**run, sync_tensorboard=True, save_code=True)
    except Exception as error:
        raise InputError(f"--track failed: {error}. Install wandb and log in, or set WANDB_MODE=offline") from error


class Run:
    """A run's envs, folder, logs and checkpoints. Whatever needs closing goes on `stack`."""

    def __init__(self, args: Args, copy_class: type[Copy], stack: ExitStack) -> None:
        check_args(args)
        self.name = re.sub(r"[^\w.-]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}__{int(time.time())}")
        self.dir, self.stack = Path(args.run_dir or f"runs/{self.name}"), stack
        self.saved: dict[str, Any] = {"global_step": 0, "seconds": 0.0, "wandb_id": None, "state": {}}
        taken = ["result.json"] if args.resume else ["result.json", "checkpoint.pt", "episodes.csv"]
        if args.eval_only or (args.resume and (self.dir / "checkpoint.pt").exists()):
            self.saved = read_checkpoint(self.dir)
            if args.env_id != (stored_id := self.saved["args"]["env_id"]):
                raise InputError(f"{self.dir} was trained with --env-id {stored_id}, not {args.env_id}")
            args = replace(args, **{flag: self.saved["args"].get(flag, getattr(Args, flag)) for flag in NETWORK_FLAGS})
        elif any((self.dir / name).exists() for name in taken):
            raise InputError(f"{self.dir} is taken: choose another --run-dir, or --resume if it holds a checkpoint")
        elif args.resume:
            print(f"no checkpoint in {self.dir} yet: starting from the beginning")
        self.args = replace(args, run_dir=str(self.dir))
        self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
        torch.backends.cudnn.deterministic = args.torch_deterministic
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)  # small networks run slower on more
        self.envs = Envs(self.args, copy_class, self.saved["global_step"], stack)
        print(f"{args.env_id} at step {self.envs.global_step}: legal actions from {self.envs.source}")

    def restore(self, **parts: Any) -> None:
        """Load `parts` from the checkpoint if there is one, and only then, with all accepted, write to the folder."""
        self.parts = parts
        for name, state in self.saved.pop("state").items():
            if name == "agent" or not self.args.eval_only:
                load_state(parts[name], state)
        if self.args.eval_only:
            return
        self.open_logs()
        self.signum, self.handlers = 0, self.stack.enter_context(ExitStack())
        if threading.current_thread() is threading.main_thread():
            for signum in (signal.SIGINT, signal.SIGTERM):
                old_handler = signal.signal(signum, self.on_signal)
                self.handlers.callback(signal.signal, signum, old_handler)
        self.logged_at = self.saved_at = self.printed_at = time.monotonic()

    def open_logs(self) -> None:
        args, step, enter = self.args, self.envs.global_step, self.stack.enter_context
        if args.track:  # first, so that a failed login leaves the folder free
            self.wandb = enter(start_wandb(args, self.name, self.saved["wandb_id"]))
            self.saved["wandb_id"] = self.wandb.id
        try:
            self.dir.mkdir(parents=True, exist_ok=True)
            (path := self.dir / "episodes.csv").touch(exist_ok=args.resume)  # of two runs started together, one wins
        except OSError as error:
            raise InputError(f"{self.dir} is taken or cannot be written: choose another --run-dir ({error})") from error
        # What was logged after the checkpoint is about to be played again, so both logs go back to it.
        self.writer = enter(SummaryWriter(self.dir, purge_step=step + 1 if args.resume else None))
        table = "".join(f"|{key}|{value}|\n" for key, value in asdict(args).items())
        self.writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n{table}", step)
        self.rewind_episodes(path)
        file = enter(path.open("a", 1, "utf-8", newline=""))
        self.episodes = csv.DictWriter(file, self.columns, extrasaction="ignore")
        self.bar = enter(tqdm(total=args.total_timesteps, initial=step, unit="step", disable=None))
        self.recent: deque[float] = deque(maxlen=100)

    def rewind_episodes(self, path: Path) -> None:
        old, new = csv.DictReader(io.StringIO(path.read_text("utf-8"))), io.StringIO()
        self.columns = list(dict.fromkeys(["step", "return", "length", *(old.fieldnames or ()), *self.args.log_info]))
        writer = csv.DictWriter(new, self.columns)
        writer.writeheader()
        writer.writerows(row for row in old if row["length"] and int(row["step"]) <= self.envs.global_step)
        write_atomically(path, lambda file: file.write(new.getvalue().encode()))

    def on_signal(self, signum: int, _: Any) -> None:
        self.signum = signum  # acted on between updates, where the state is whole
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a further Ctrl-C kills at once; schedulers may repeat SIGTERM

    def goes_on(self) -> bool:
        """Whether to train further. Saves when a checkpoint is due, and exits if a signal came."""
        if self.args.eval_only:
            return False
        stop = self.envs.global_step >= self.args.total_timesteps or bool(self.signum)
        if self.args.save_model and (stop or time.monotonic() - self.saved_at >= self.args.checkpoint_seconds):
            finite_array(nn.utils.parameters_to_vector(self.parts["agent"].parameters()))  # or keep the last good one
            self.saved.update(format_version=FORMAT_VERSION, script=SCRIPT, args=asdict(self.args))
            about = {"source": self.envs.source, "state": {name: x.state_dict() for name, x in self.parts.items()}}
            write_atomically(self.dir / "checkpoint.pt", partial(torch.save, self.saved | about))
            self.saved_at = time.monotonic()
        if stop:
            self.bar.close()
            self.handlers.close()
        if stop and self.signum:
            advice = f"go on with --resume --run-dir {self.dir}" if self.args.save_model else "no model was saved"
            print(f"stopped at step {self.envs.global_step}; {advice}")
            raise SystemExit(128 + self.signum)
        return not stop

    def log(self, metrics: Metrics) -> None:
        step, now, episodes = self.envs.global_step, time.monotonic(), self.envs.episodes
        self.saved.update(global_step=step, seconds=self.saved["seconds"] + now - self.logged_at)
        self.logged_at, self.envs.episodes, sps = now, [], step / self.saved["seconds"]
        self.episodes.writerows(episodes)
        if episodes:
            metrics |= {f"charts/episodic_{key}": np.mean([e[key] for e in episodes]) for key in ("return", "length")}
        for tag, value in (metrics | {"charts/SPS": sps}).items():
            self.writer.add_scalar(tag, value.float().mean() if isinstance(value, Tensor) else value, step)
        self.recent.extend(episode["return"] for episode in episodes)
        recent = f"return {np.mean(self.recent):.4g}" if self.recent else "no episode has ended yet"
        self.bar.set_postfix_str(recent, refresh=False)
        self.bar.update(min(step, self.args.total_timesteps) - self.bar.n)
        if self.bar.disable and now - self.printed_at >= 10:
            print(f"step {step}: {recent}, {sps:.0f} steps/s", flush=True)
            self.printed_at = now

    def finish(self, evaluation: dict[str, Any]) -> dict[str, Any]:
        step, seconds = self.saved["global_step"], self.saved["seconds"]
        result = {"global_step": step, "sps": step / seconds if step else 0.0, **evaluation, "run_dir": str(self.dir)}
        path = self.dir / ("eval.json" if self.args.eval_only else "result.json")
        write_atomically(path, lambda file: file.write(json.dumps(result, indent=2).encode()))
        self.envs.close()  # which finishes the last video
        if self.args.eval_episodes and not self.args.eval_only:
            for key, value in evaluation.items():
                self.writer.add_scalar(key.replace("eval_", "eval/"), value, step)
        if self.args.track and not self.args.eval_only:
            from wandb import Video

            for video in sorted(self.dir.glob("videos/*.mp4"), key=os.path.getmtime):
                self.wandb.log({"videos": Video(str(video), format="mp4")})
        for key, value in result.items():
            print(f"{key}: {round(value, 3) if isinstance(value, float) else value}")
        return result


def load_agent(run_dir: str | Path, env: gym.Env) -> tuple[Agent, Observations, Args]:
    checkpoint = read_checkpoint(run_dir)
    args = Args(**{name: value for name, value in checkpoint["args"].items() if hasattr(Args, name)})
    observations = Observations(env.observation_space, checkpoint["source"])
    agent = Agent(observations.space, env.action_space, args)
    load_state(agent, checkpoint["state"]["agent"])
    return agent, observations, args


def load(run_dir: str | Path, env: gym.Env | pettingzoo.AECEnv) -> Callable[[Any, Any], Any]:
    """A trained greedy `policy(obs, mask)`, for observations and masks as `env` gives them."""
    agent, observations, args = load_agent(run_dir, env := TurnCopy.as_gymnasium(env))
    actions, rng = Choices(env.action_space, args.mask_indices), np.random.default_rng()

    def policy(obs: Any, mask: Any) -> Any:
        actions.has_choice(mask := actions.mask(mask))
        return actions.to_env(agent.act(np.array([observations(obs)]), mask[None], 0.0, rng)[0])

    return policy


if __name__ == "__main__":
    try:
        train(tyro.cli(Args, description=__doc__))
    except InputError as error:
        sys.exit(f"error: {error}")
