# /// script
# requires-python = ">=3.11"
# dependencies = ["gymnasium>=1.4", "numpy", "pettingzoo>=1.28", "tensorboard", "torch>=2.6", "tqdm", "tyro", "wandb"]
# ///
"""PPO with action masks and an LSTM, for envs whose observation does not tell the whole state.

    python extras/ppo_lstm_mask.py
    python extras/ppo_lstm_mask.py --env-id my_env:MyEnv --lstm-size 128

`grep MEMORY: extras/ppo_lstm_mask.py` lists what the LSTM adds to ppo_mask.py.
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
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from itertools import accumulate, pairwise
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
    eval_episodes: int = 100  # episodes of masked evaluation at the end (0: none)
    eval_max_steps: int = 10_000  # cut an evaluation episode here, since a greedy policy can loop for ever
    eval_sample: bool = False  # sample in the evaluation, in place of taking the likeliest action

    env_id: str = "envs:MazeLocal-v0"  # Gymnasium id, module:Id, module:Class or module:factory
    env_kwargs: str = "{}"  # keywords for the env, as JSON
    num_envs: int = 32  # copies of the env
    async_envs: bool = False  # step each copy in its own process
    mask_source: str = "auto"  # auto, none, method:NAME, obs:KEY, info:KEY or attr:NAME
    mask_indices: bool = False  # the env lists its legal action numbers in place of a 0/1 mask
    end_on_empty_mask: bool = False  # a state with no legal action ends the episode, in place of being an error

    total_timesteps: int = 100_000  # decisions to train on
    learning_rate: float = 2e-3  # Adam's step size
    anneal_lr: bool = True  # lower the step size linearly to zero
    num_steps: int = 32  # steps of each env copy per rollout
    gamma: float = 0.98  # discount factor
    gae_lambda: float = 0.95  # lambda of generalised advantage estimation
    num_minibatches: int = 2  # minibatches per epoch, each the whole rollout of some env copies
    update_epochs: int = 4  # passes over each rollout
    norm_adv: bool = True  # standardise the advantages of each minibatch
    clip_coef: float = 0.2  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # clip the change of the value too
    ent_coef: float = 0.05  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # limit on the gradient's norm
    target_kl: float | None = None  # end an update's epochs early above this approximate KL
    hidden_sizes: tuple[int, ...] = (64, 64)  # layer widths of the actor and of the critic
    cnn: Literal["none", "chw", "hwc"] = "none"  # start with a small CNN, for channels first or last
    lstm_size: int = 64  # width of the LSTM that follows those layers


# The masked categorical. An action has components of sizes `nvec` (one for Discrete), whose logits and masks lie
# side by side: both are (..., sum(nvec)), and an action is (..., len(nvec)).


def sample(logits: np.ndarray, mask: np.ndarray, nvec: list[int], rng: np.random.Generator | None) -> np.ndarray:
    """The argmax of logits plus Gumbel noise is an exact draw from their softmax. With no `rng`, the likeliest."""
    noise = -np.log(rng.standard_exponential(mask.shape), dtype=np.float32) if rng else 0
    # MASK: illegal actions score -inf. Any finite score would beat a low enough legal logit.
    scores = np.where(mask, logits + noise, -np.inf)
    if len(set(nvec)) == 1:
        return scores.reshape(*mask.shape[:-1], len(nvec), -1).argmax(-1)
    return np.stack([scores[..., a:b].argmax(-1) for a, b in pairwise([0, *accumulate(nvec)])], -1)


def log_prob_and_entropy(logits: Tensor, mask: Tensor, nvec: list[int], action: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the whole action, (...) each: the sums over its components."""
    # MASK: -inf gives an illegal action probability 0 and gradient 0, exactly.
    logits = logits + torch.where(mask, 0.0, -math.inf)
    if len(nvec) == 1:
        logprobs = logits.log_softmax(-1)
    else:
        logprobs = torch.cat([part.log_softmax(-1) for part in logits.split(nvec, -1)], -1)
        action = action + torch.tensor([0, *accumulate(nvec[:-1])]).to(action.device, non_blocking=True)
    # MASK: an illegal action's p * log(p) would be 0 * -inf = NaN. With its log(p) set to 0, the term is 0.
    finite = nn.functional.threshold(logprobs, -math.inf, 0.0)
    return logprobs.gather(-1, action).sum(-1), -(finite.exp() * finite).sum(-1)


class Recurrent(nn.Module):
    def __init__(self, obs_space: spaces.Space, args: Args, outputs: int, gain: float) -> None:
        super().__init__()
        width = args.hidden_sizes[-1]
        self.body = network(obs_space, replace(args, hidden_sizes=args.hidden_sizes[:-1]), width, gain=math.sqrt(2))
        self.lstm = nn.LSTM(width, args.lstm_size)
        self.head = initialise(nn.Linear(args.lstm_size, outputs), gain)

    def forward(self, obs: Tensor, done: np.ndarray, state: Tensor) -> tuple[Tensor, Tensor]:
        """Outputs (steps, envs, outputs) for obs (steps, envs, ...), and the next state, (2, envs, lstm_size)."""
        inputs, outputs = self.body(obs.flatten(0, 1)).tanh().unflatten(0, done.shape), []
        keep = torch.as_tensor(~done, device=obs.device)
        # The LSTM takes a whole stretch in which no episode ends in one call, which is faster than step by step.
        for a, b in pairwise([0, *np.flatnonzero(done[:-1].any(1)) + 1, len(done)]):
            output, (h, c) = self.lstm(inputs[a:b], (state[:1], state[1:]))
            outputs.append(output)
            # MEMORY: wiped after a done row, not before it, so a time limit bootstraps with the episode's own state.
            state = torch.cat([h, c]) * keep[b - 1, :, None]
        return self.head(torch.cat(outputs)), state


class Agent(nn.Module):
    def __init__(self, obs_space: spaces.Space, action_space: spaces.Space, args: Args) -> None:
        super().__init__()
        self.nvec = Actions(action_space).nvec
        self.normalise = Normaliser(obs_space)
        self.actor = Recurrent(obs_space, args, sum(self.nvec), gain=0.01)
        self.critic = Recurrent(obs_space, args, 1, gain=1.0)

    def forget(self, num_envs: int) -> None:
        self.actor_state = self.critic_state = self.normalise.mean.new_zeros(2, num_envs, self.actor.lstm.hidden_size)

    @torch.no_grad()
    def act(self, obs: np.ndarray, mask: np.ndarray, done: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        logits, self.actor_state = self.actor(self.normalise(obs[None]), done[None], self.actor_state)
        return sample(finite_array(logits[0]), mask, self.nvec, rng)


class Row(NamedTuple):
    """What the env copies show at one step. The row after a `done` row is the first of a new episode."""

    obs: np.ndarray  # (num_envs, *obs_shape)
    mask: np.ndarray  # (num_envs, sum(nvec)), True where legal
    reward: np.ndarray  # (num_envs,), for the decision that led here
    terminated: np.ndarray  # (num_envs,), nothing more can be earned
    done: np.ndarray  # (num_envs,), terminated or out of time: no decision here, and the action is ignored


def gae(rows: Row, values: np.ndarray, gamma: float, gae_lambda: float) -> np.ndarray:
    """Advantages (num_steps, num_envs) from the num_steps + 1 stacked rows of a rollout and their values."""
    # A time limit is not an ending: the value of the episode's last observation stands in for what was cut off.
    deltas = rows.reward[1:] + gamma * values[1:] * ~rows.terminated[1:] - values[:-1]
    advantages = np.zeros_like(values)
    for t in reversed(range(len(deltas))):
        # A done row's advantage is 0, which keeps the next episode out of this one's sum.
        advantages[t] = (deltas[t] + gamma * gae_lambda * advantages[t + 1]) * ~rows.done[t]
    return advantages[:-1]


class Batch(NamedTuple):
    obs: Tensor  # (num_steps, num_envs, *obs_shape), normalised
    masks: Tensor  # (num_steps, num_envs, sum(nvec))
    actions: Tensor  # (num_steps, num_envs, len(nvec))
    logprobs: Tensor  # (num_steps, num_envs), like the next two
    values: Tensor
    advantages: Tensor
    actor_state: Tensor  # MEMORY: (2, num_envs, lstm_size), as the rollout began, to replay it from
    critic_state: Tensor


@torch.no_grad()
def make_batch(agent: Agent, rows: Row, actions: np.ndarray, actor_state: Tensor, args: Args) -> tuple[Batch, Metrics]:
    """The rollout, scored in one pass. Done rows stay in it, since a sequence must have no gaps."""
    obs, critic_state = agent.normalise(rows.obs), agent.critic_state  # (num_steps + 1, num_envs, *obs_shape)
    # MEMORY: the last row opens the next rollout, so the state that is carried over must not have seen it.
    first_values, agent.critic_state = agent.critic(obs[:-1], rows.done[:-1], critic_state)
    last_value, _ = agent.critic(obs[-1:], rows.done[-1:], agent.critic_state)
    values = finite_array(torch.cat([first_values, last_value])[..., 0])
    advantages = gae(rows, values, args.gamma, args.gae_lambda)
    b_masks, b_actions, b_values, b_advantages = (
        torch.as_tensor(column, device=obs.device) for column in (rows.mask[:-1], actions, values[:-1], advantages)
    )
    logits, _ = agent.actor(obs[:-1], rows.done[:-1], actor_state)
    decided = np.nonzero(~rows.done[:-1])
    metrics = mask_metrics(logits[decided], b_masks[decided], agent.nvec, b_actions[decided])
    b_logprobs, _ = log_prob_and_entropy(logits, b_masks, agent.nvec, b_actions)
    return Batch(obs[:-1], b_masks, b_actions, b_logprobs, b_values, b_advantages, actor_state, critic_state), metrics


def policy_loss(ratio: Tensor, advantages: Tensor, args: Args) -> Tensor:
    if args.norm_adv and len(advantages) > 1:
        advantages = nn.functional.layer_norm(advantages, advantages.shape, eps=1e-16)  # mean 0, deviation 1
    return -torch.min(advantages * ratio, advantages * ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)).mean()


def value_loss(newvalue: Tensor, values: Tensor, returns: Tensor, args: Args) -> Tensor:
    if not args.clip_vloss:
        return 0.5 * nn.functional.mse_loss(newvalue, returns)
    v_clipped = newvalue.clamp(values - args.clip_coef, values + args.clip_coef)
    return 0.5 * torch.max((newvalue - returns).square(), (v_clipped - returns).square()).mean()


def update(agent: Agent, optimizer: Adam, batch: Batch, done: np.ndarray, args: Args) -> Metrics:
    """Several epochs on one batch. The metrics are those of the last minibatch."""
    copies = np.flatnonzero(~done.all(0))
    for _ in range(args.update_epochs):
        b_inds = copies[torch.randperm(len(copies)).numpy()]
        for mb_inds in np.array_split(b_inds, min(args.num_minibatches, len(copies))):
            # MEMORY: a minibatch is whole sequences. Its done rows are dropped only once the LSTM has run.
            mb, decided = Batch(*(column[:, mb_inds] for column in batch)), np.nonzero(~done[:, mb_inds])
            logits = agent.actor(mb.obs, done[:, mb_inds], mb.actor_state)[0][decided]
            newvalue = agent.critic(mb.obs, done[:, mb_inds], mb.critic_state)[0][decided].view(-1)
            # MASK: the masks stored while sampling, so that the ratio compares one distribution, then and now.
            newlogprob, entropy = log_prob_and_entropy(logits, mb.masks[decided], agent.nvec, mb.actions[decided])
            logratio, values, advantages = newlogprob - mb.logprobs[decided], mb.values[decided], mb.advantages[decided]
            pg_loss = policy_loss(logratio.exp(), advantages, args)
            v_loss = value_loss(newvalue, values, values + advantages, args)
            optimizer.descend(pg_loss - args.ent_coef * entropy.mean() + args.vf_coef * v_loss, args.max_grad_norm)
        approx_kl = (logratio.expm1() - logratio).mean()
        if args.target_kl is not None and approx_kl > args.target_kl:
            break
    advantages, returns = batch.advantages[~done], (batch.values + batch.advantages)[~done]
    return {
        "losses/policy_loss": pg_loss,
        "losses/value_loss": v_loss,
        "losses/entropy": entropy.mean(),
        "losses/old_approx_kl": -logratio.mean(),
        "losses/approx_kl": approx_kl,
        "losses/clipfrac": (logratio.expm1().abs() > args.clip_coef).float().mean(),
        "losses/explained_variance": 1 - advantages.var(correction=0) / returns.var(correction=0),
    }


def train(args: Args) -> dict[str, Any]:
    """Train, evaluate, and return what result.json holds."""
    with ExitStack() as stack:
        run = Run(args, EnvCopy, stack)
        envs = run.envs
        agent = Agent(envs.obs_space, envs.action_space, run.args).to(run.device)
        agent.normalise.update(envs.row.obs)
        agent.forget(args.num_envs)
        optimizer = Adam(agent, eps=1e-5)
        run.restore(agent=agent, optimizer=optimizer)

        while run.goes_on():
            optimizer.lr = args.learning_rate * (1 - envs.global_step / args.total_timesteps if args.anneal_lr else 1)

            rollout, first_step, actor_state = [envs.row], envs.global_step, agent.actor_state
            actions: list[np.ndarray] = []
            while len(actions) < args.num_steps or envs.global_step == first_step:  # a batch needs a decision
                # MASK: each copy acts under its own mask, which stays in the rollout for the update.
                actions.append(agent.act(envs.row.obs, envs.row.mask, envs.row.done, envs.rng))
                rollout.append(envs.step(actions[-1]))
            rows = Row(*map(np.array, zip(*rollout)))  # each (num_steps + 1, num_envs, ...)

            batch, metrics = make_batch(agent, rows, np.array(actions), actor_state, args)
            metrics |= update(agent, optimizer, batch, rows.done[:-1], args)
            agent.normalise.update(rows.obs)  # only now, so that sampling and the update saw the same inputs
            run.log(metrics | {"charts/learning_rate": optimizer.lr})

        agent.forget(args.num_envs)  # MEMORY: evaluation starts new episodes
        # MASK: the network has learned nothing about illegal actions, so evaluation needs the mask too.
        greedy = not args.eval_sample
        result = evaluate(envs, lambda row: agent.act(row.obs, row.mask, row.done, None if greedy else envs.rng))
        return run.finish(result)


# ======================================================================================================================
# Plumbing. The algorithm ends here; the rest is layers, envs, finding masks, evaluation, checkpoints and logging.
# ======================================================================================================================

SCRIPT = "ppo_lstm_mask"  # marks this script's checkpoints, whatever the file is called
NETWORK_FLAGS = ("hidden_sizes", "cnn", "lstm_size")  # these come from the checkpoint when there is one
FORMAT_VERSION = 1
NUMBER = float | int | np.number | np.bool_
SOURCE_KEYS = ("action_mask", "valid_actions")  # looked for in the observation and in info
MASK_METHODS = ("action_masks", "valid_action_mask")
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


def mask_metrics(logits: Tensor, masks: Tensor, nvec: list[int], actions: Tensor) -> Metrics:
    parts = list(zip(logits.split(nvec, -1), masks.split(nvec, -1), actions.split(1, -1)))
    legal_probability = torch.stack([(part.softmax(-1) * mask).sum(-1) for part, mask, _ in parts]).prod(0)
    sent_legal = torch.stack([mask.gather(-1, action) for _, mask, action in parts]).all(0)
    return {
        "masks/legal_share": masks.count_nonzero() / masks.numel(),
        "masks/illegal_probability": 1 - legal_probability.mean(),
        "masks/illegal_actions": (~sent_legal).sum(),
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


class Actions:
    """Sees an action space as components of sizes `nvec`, and translates masks and actions."""

    def __init__(self, space: Any, mask_indices: bool = False) -> None:
        if isinstance(space, spaces.MultiBinary):
            space = spaces.MultiDiscrete(np.full(space.shape, 2), dtype=np.int8)
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            raise InputError(f"masks need Discrete, MultiDiscrete or MultiBinary, not {space}. Box: ddpg_bounded.py")
        self.space, self.mask_indices, self.discrete = space, mask_indices, isinstance(space, spaces.Discrete)
        self.nvec: list[int] = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
        self.start, self.offsets, self.size = np.ravel(space.start), np.cumsum([0, *self.nvec[:-1]]), sum(self.nvec)

    def to_env(self, indices: np.ndarray) -> Any:
        if self.discrete:
            return indices.item() + self.start.item()
        return (indices + self.start).astype(self.space.dtype).reshape(self.space.shape)

    def mask(self, raw: Any) -> np.ndarray:
        """A new flat bool array from a mask in any of the accepted forms."""
        if type(raw) is np.ndarray and raw.dtype.kind == "b" and raw.shape == (self.size,) and not self.mask_indices:
            return raw.copy()
        raw = raw.cpu().numpy() if isinstance(raw, Tensor) else raw
        raw = list(raw) if self.mask_indices and isinstance(raw, set) else raw
        if not isinstance(raw, list | tuple) and not np.ndim(raw):
            raise InputError(f"expected a mask of {self.size} zeros and ones, found {raw!r}")
        if self.mask_indices:
            listed = [np.ravel(part) for part in ([raw] if self.discrete else raw)]
            raw = [np.isin(np.arange(n) + start, part) for n, start, part in zip(self.nvec, self.start, listed)]
            if len(listed) != len(self.nvec) or [part.sum() for part in raw] != [len(part) for part in listed]:
                raise InputError(f"--mask-indices expects distinct actions of {self.space}, found {listed}")
        if len(raw) and not isinstance(raw[0], np.generic | int) and np.ndim(raw[0]):
            if (sizes := [len(part) for part in raw]) != self.nvec:
                raise InputError(f"expected one mask per component, of sizes {self.nvec}, found {sizes}. {INDEX_HINT}")
            raw = np.concatenate(raw, axis=None)
        values = np.asarray(raw)
        mask = values.astype(bool)
        if mask.shape != (self.size,) or (values.dtype != bool and np.count_nonzero(mask != values)):
            found = f"{values.size} values {np.array2string(values, threshold=12)}"
            raise InputError(f"expected a mask of {self.size} zeros and ones, 1 for legal, found {found}. {INDEX_HINT}")
        return mask

    def has_choice(self, mask: np.ndarray, required: bool = True) -> bool:
        any_legal = mask if self.discrete else np.logical_or.reduceat(mask, self.offsets)
        if (empty := np.count_nonzero(any_legal) < len(self.nvec)) and required:
            raise InputError(
                f"the mask is empty for action component {any_legal.argmin()} (1 means legal). Allow one value, which "
                "costs no log-probability, entropy or gradient, or end the episode (Gymnasium: --end-on-empty-mask)"
            )
        return not empty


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


class EnvCopy(Copy):
    """`begin` and `advance` give this copy's part of a Row, followed by the episode that just ended or None."""

    @staticmethod
    def as_gymnasium(env: Any) -> gym.Env:
        if not isinstance(env, gym.Env):
            advice = "For copies use --num-envs, and for PettingZoo dqn_mask.py or extras/ppo_selfplay_mask.py"
            raise InputError(f"{env} is no single Gymnasium env. {advice}")
        return env

    def begin(self, seed: int | None) -> tuple[Any, ...]:
        obs, info = self.env.reset(seed=seed)
        if not self.source:
            self.actions = Actions(self.action_space, self.args.mask_indices)
            self.source = self.find_source(obs, info)
            self.observations = Observations(self.observation_space, self.source)
        self.total, self.length, self.done = 0.0, 0, False
        self.obs, self.mask = self.observations(obs), self.read_mask(obs, info)
        self.actions.has_choice(self.mask)
        return self.obs, self.mask, 0.0, False, False, None

    def advance(self, action: np.ndarray) -> tuple[Any, ...]:
        if self.done:
            return self.begin(None)
        obs, reward, terminated, truncated, info = self.env.step(self.actions.to_env(action))
        reward = finite_reward(reward)
        self.total, self.length = self.total + reward, self.length + 1
        if not terminated:  # nothing is learned from a terminal observation or mask, so anything goes there
            self.obs, self.mask = self.observations(obs), self.read_mask(obs, info)
            terminated = not truncated and not self.actions.has_choice(self.mask, not self.args.end_on_empty_mask)
        self.done = bool(terminated or truncated or self.length >= self.max_steps)
        episode = self.episode(self.total, self.length, info) if self.done else None
        return self.obs, self.mask, reward, bool(terminated), self.done, episode

    def find_source(self, obs: Any, info: dict[str, Any]) -> str:
        return find_mask(self.env, obs, info, self.actions.mask, self.args.mask_source)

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


class RecurrentPolicy:
    """`policy(obs, mask, deterministic=True)` remembers what it has seen: call `policy.reset()` between episodes."""

    def __init__(self, run_dir: str | Path, env: gym.Env) -> None:
        self.agent, self.observations, args = load_agent(run_dir, env)
        self.actions, self.rng = Actions(env.action_space, args.mask_indices), np.random.default_rng()
        self.reset()

    def reset(self) -> None:
        self.agent.forget(1)

    def __call__(self, obs: Any, mask: Any, deterministic: bool = True) -> Any:
        self.actions.has_choice(mask := self.actions.mask(mask))
        obs, rng = np.array([self.observations(obs)]), None if deterministic else self.rng
        return self.actions.to_env(self.agent.act(obs, mask[None], np.zeros(1, bool), rng)[0])


def load(run_dir: str | Path, env: gym.Env) -> RecurrentPolicy:
    """A trained policy, for observations and masks as `env` gives them."""
    return RecurrentPolicy(run_dir, env)


if __name__ == "__main__":
    try:
        train(tyro.cli(Args, description=__doc__))
    except InputError as error:
        sys.exit(f"error: {error}")
