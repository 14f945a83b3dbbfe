"""PPO with conditional masks: sample one component of the action, ask the env what may follow it, and go on.

    python ppo_full_mask.py
    python ppo_full_mask.py --masking partial  # for comparison: the env's unconditional mask
    python ppo_full_mask.py --env-id envs:MicrortsMining10x10-v0 --total-timesteps 200000

The env's `conditional_action_mask(prefix)` takes the components chosen so far and returns the next one's mask.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.distributions import Categorical

from mask_tools import (
    ByComponent,
    ConditionalArgs,
    ObsNorm,
    Policy,
    RewardScale,
    Run,
    SavedRun,
    Step,
    input_layer,
    mask_metrics,
)


@dataclass
class Args(ConditionalArgs):  # which has --masking, and the flags for the env, wandb, checkpoints and evaluation
    algorithm = "ppo_full_mask"  # names this script in its checkpoints
    # When a checkpoint is opened, these flags come from it, since they give its weights their meaning.
    network_flags = ("hidden_sizes", "cnn", "sparse_obs", "autoregressive", "norm_obs", "norm_reward")

    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run's name
    env_id: str = "envs:Harvest-v0"  # Gymnasium id, module:Id, module:Class or module:factory
    total_timesteps: int = 100_000  # env steps to train on, such as 1e6
    learning_rate: float = 2e-3  # of Adam
    anneal_lr: bool = True  # lower the learning rate linearly to zero, and --mask-ent-coef with its cube
    num_envs: int = 16  # parallel envs
    num_steps: int = 64  # steps of each env per rollout
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.9  # lambda of generalised advantage estimation
    num_minibatches: int = 4  # minibatches per epoch
    update_epochs: int = 4  # passes over each rollout
    norm_adv: bool = False  # standardise each minibatch's advantages, which underweights rare rewards
    clip_coef: float = 0.2  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # clip the change of the value too
    mask_ent_coef: float = 0.16  # weight of the loss for an entropy below its maximum under the mask
    ent_coef: float | None = None  # CleanRL's plain entropy bonus, in place of that one
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # limit on the gradient's norm
    target_kl: float | None = None  # end an update's epochs early above this approximate KL

    hidden_sizes: tuple[int, ...] = (64, 64)  # layer widths of the actor and of the critic
    cnn: Literal["none", "chw", "hwc"] = "none"  # start with a small CNN, for channels first or last
    sparse_obs: bool = False  # faster for a large board that is mostly constant
    autoregressive: bool = True  # later heads see the components chosen before them
    norm_obs: bool = True  # centre and scale observations by their running statistics
    norm_reward: bool = True  # divide rewards by the recent size of returns; the logs keep raw ones


class CategoricalMasked(Categorical):
    """A Categorical over the actions where `mask` is True. Both are (..., num_actions)."""

    def __init__(self, logits: Tensor, mask: Tensor) -> None:
        self.mask = mask
        logits = logits + torch.where(mask, 0.0, -torch.inf)  # MASK: probability and gradient exactly 0
        super().__init__(logits=logits, validate_args=False)  # `envs` has already raised if no action is legal

    def sample(self) -> Tensor:  # type: ignore[override]
        gumbel = -torch.log(-torch.log(torch.rand_like(self.logits).clamp(min=1e-20)))
        return (self.logits + gumbel).argmax(-1)  # the Gumbel-max trick: exact, and quicker than torch's own

    def entropy(self) -> Tensor:
        logprobs = self.logits.nan_to_num(neginf=0.0)  # MASK: an illegal action adds 1 * 0, not 0 * -inf = NaN
        return -(logprobs.exp() * logprobs).sum(-1)


def layer_init(layer: nn.Linear, std: float = 2**0.5) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, std)
    nn.init.zeros_(layer.bias)
    return layer


def body(obs_space: Space, args: Args) -> nn.Sequential:
    """The hidden layers, without the last one's activation."""
    net = nn.Sequential(input_layer(obs_space, args.hidden_sizes[0], args.cnn, args.sparse_obs))
    for width, next_width in pairwise(args.hidden_sizes):
        net.extend([nn.Tanh(), layer_init(nn.Linear(width, next_width))])
    return net


class Agent(nn.Module):
    """`nvec` has the size of each component of an action. Each has its own head, and their masks are concatenated."""

    def __init__(self, obs_space: Space, nvec: list[int], args: Args) -> None:
        super().__init__()
        width = args.hidden_sizes[-1]
        self.normalise = ObsNorm(obs_space, args.norm_obs, args.sparse_obs)
        self.body = body(obs_space, args)
        # A choice's embedding is added to the hidden layer, so that later heads know, say, which unit they command.
        sizes = nvec[:-1] if args.autoregressive else []
        self.chosen = nn.ModuleList(nn.Embedding(n, width) for n in sizes)
        self.heads = nn.ModuleList(layer_init(nn.Linear(width, n), std=0.01) for n in nvec)
        self.critic = body(obs_space, args).extend([nn.Tanh(), layer_init(nn.Linear(width, 1), std=1.0)])
        self.by_component = ByComponent(nvec)  # from (batch, sum(nvec)) to (batch, len(nvec), max(nvec))

    def get_value(self, x: Tensor) -> Tensor:
        return self.critic(x).squeeze(-1)

    @torch.no_grad()
    def act(self, obs: Tensor, mask_after: Callable[[Tensor], Tensor], greedy: bool = False) -> Tensor:
        """Actions (batch, len(nvec)). Training, evaluation, `load` and export all act through this."""
        hidden = self.body(self.normalise(obs))
        action = torch.zeros(obs.shape[0], 0, dtype=torch.long, device=obs.device)
        for k, head in enumerate(self.heads):
            mask = mask_after(action)  # MASK: each env says what may follow its k components so far, (batch, nvec[k])
            dist = CategoricalMasked(head(hidden.tanh()), mask)
            choice = dist.mode if greedy else dist.sample()
            action = torch.cat([action, choice[:, None]], -1)
            if k < len(self.chosen):
                hidden = hidden + self.chosen[k](choice)
        return action

    def get_logits(self, x: Tensor, action: Tensor) -> Tensor:
        """The logits that `act` had on its way to `action`, (batch, sum(nvec))."""
        hidden = self.body(x)
        logits = []
        for k, head in enumerate(self.heads):
            logits.append(head(hidden.tanh()))
            if k < len(self.chosen):
                hidden = hidden + self.chosen[k](action[:, k])
        return torch.cat(logits, -1)

    def distribution(self, logits: Tensor, mask: Tensor) -> CategoricalMasked:
        # MASK: a smaller component is padded with zeros, which in the mask are just more illegal actions.
        return CategoricalMasked(self.by_component(logits), self.by_component(mask))


def gae(steps: Step, rewards: Tensor, values: Tensor, next_values: Tensor, args: Args) -> Tensor:
    """All are (num_steps, num_envs). A time limit is `done` but not `terminated`, so it bootstraps."""
    deltas = rewards + args.gamma * next_values * ~steps.terminated - values
    decay = args.gamma * args.gae_lambda * ~steps.done
    advantages = deltas.clone()
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


class Batch(NamedTuple):
    """A flattened rollout. Each field is (batch_size, ...)."""

    obs: Tensor  # normalised
    masks: Tensor
    actions: Tensor
    logprobs: Tensor
    values: Tensor
    advantages: Tensor


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, frac: float, args: Args) -> dict:
    """Several epochs on one batch. As in CleanRL, the logged losses are those of the last minibatch."""
    clipfracs = []
    for _ in range(args.update_epochs):
        for mb_inds in torch.randperm(len(batch.obs), device=batch.obs.device).chunk(args.num_minibatches):
            mb = Batch(*(field[mb_inds] for field in batch))  # obs[mb_inds], masks[mb_inds], and so on
            logits = agent.get_logits(mb.obs, mb.actions)
            dist = agent.distribution(logits, mb.masks)  # MASK: those stored when sampling, for the env has moved on
            entropy = dist.entropy().sum(-1)
            logratio = dist.log_prob(mb.actions).sum(-1) - mb.logprobs
            ratio = logratio.exp()
            clipfracs.append(((ratio - 1).abs() > args.clip_coef).float().mean())

            mb_advantages = mb.advantages
            if args.norm_adv and len(mb_inds) > 1:
                mb_advantages = (mb_advantages - mb_advantages.mean()) / (mb_advantages.std(correction=0) + 1e-8)
            pg_loss1 = -mb_advantages * ratio
            pg_loss2 = -mb_advantages * ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
            pg_loss = torch.max(pg_loss1, pg_loss2).mean()

            returns = mb.values + mb.advantages
            newvalue = agent.get_value(mb.obs)
            v_error = (newvalue - returns) ** 2
            if args.clip_vloss:
                v_clipped = newvalue.clamp(mb.values - args.clip_coef, mb.values + args.clip_coef)
                v_error = torch.max(v_error, (v_clipped - returns) ** 2)
            v_loss = 0.5 * v_error.mean()

            # MASK: the maximum entropy, log(legal actions), varies by state and task, so the loss is on the share of
            # it that is given up. Being squared, it lets a nearly random policy follow even small advantages.
            max_entropy = dist.mask.sum(-1).log().sum(-1)
            given_up = (max_entropy - entropy) / max_entropy.clamp(min=1)  # a forced move's maximum is 0
            mask_ent_loss = frac**3 * args.mask_ent_coef * 0.5 * given_up**2  # it fades before the learning rate does
            entropy_loss = mask_ent_loss if args.ent_coef is None else -args.ent_coef * entropy
            loss = pg_loss + entropy_loss.mean() + args.vf_coef * v_loss

            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            optimizer.step()

        approx_kl = (ratio - 1 - logratio).mean()
        if args.target_kl is not None and approx_kl > args.target_kl:
            break
    return {
        "losses/policy_loss": pg_loss,
        "losses/value_loss": v_loss,
        "losses/entropy": entropy.mean(),
        "losses/old_approx_kl": -logratio.mean(),
        "losses/approx_kl": approx_kl,
        "losses/clipfrac": torch.stack(clipfracs).mean(),
    }


def train(args: Args) -> dict:
    """Trains, evaluates, and returns what result.json holds."""
    with Run(args) as run:  # the folder, envs, seeds and logs; it saves however it ends
        args = run.args  # with a checkpoint's network_flags
        envs = run.envs  # holds the current `obs` and `mask` as tensors; `step` moves on and returns the transition
        agent = Agent(envs.obs_space, envs.nvec, args).to(run.device)
        agent.normalise.update(envs.obs)
        reward_scale = RewardScale(args.gamma, args.norm_reward)
        optimizer = torch.optim.Adam(agent.parameters(), lr=args.learning_rate, fused=True)
        run.restore(agent=agent, optimizer=optimizer, reward_scale=reward_scale)  # what checkpoints hold

        while run.should_train():
            frac = 1.0 - envs.global_step / args.total_timesteps if args.anneal_lr else 1.0
            if args.anneal_lr:
                optimizer.param_groups[0]["lr"] = frac * args.learning_rate

            rollout = []
            for _ in range(args.num_steps):
                action = agent.act(envs.obs, envs.mask_after)
                rollout.append(envs.step(action))  # MASK: the step keeps the components' masks, concatenated
            # Its fields, such as obs, mask, action, reward, next_obs and done, are (num_steps, num_envs, ...)
            steps = Step.stack(rollout)
            reward_scale.update(steps)

            with torch.no_grad():  # scoring the rollout in one pass is quicker than step by step
                obs, next_obs = agent.normalise(steps.obs), agent.normalise(steps.next_obs)
                values = agent.get_value(obs.flatten(0, 1)).view_as(steps.reward)
                next_values = agent.get_value(next_obs.flatten(0, 1)).view_as(steps.reward)
                advantages = gae(steps, reward_scale(steps.reward), values, next_values, args)

                b_obs, b_masks, b_actions = obs.flatten(0, 1), steps.mask.flatten(0, 1), steps.action.flatten(0, 1)
                logits = agent.get_logits(b_obs, b_actions)
                metrics = mask_metrics(logits, b_masks, envs.nvec, b_actions)
                b_logprobs = agent.distribution(logits, b_masks).log_prob(b_actions).sum(-1)
                batch = Batch(b_obs, b_masks, b_actions, b_logprobs, values.flatten(), advantages.flatten())

            metrics |= update(agent, optimizer, batch, frac, args)
            agent.normalise.update(steps.obs)  # only now, so that sampling and the update saw the same inputs

            returns = batch.values + batch.advantages
            metrics["losses/explained_variance"] = 1 - batch.advantages.var(correction=0) / returns.var(correction=0)
            metrics["charts/learning_rate"] = optimizer.param_groups[0]["lr"]
            run.log(metrics)  # also evaluates and saves, when either is due
        return run.finish()  # MASK: the evaluation goes through `agent.act`, so it is masked too


def load(run_dir: str | Path, env: Any = None, best: bool = False) -> Policy:
    """A trained `policy(obs, env.conditional_action_mask)`. A flat mask does in place of the method."""
    saved = SavedRun(Args, run_dir, env, best)
    return saved.policy(Agent(saved.obs_space, saved.nvec, saved.args))


def load_agent(run_dir: str | Path, env: Any = None, best: bool = False) -> tuple[Agent, Callable, Args]:
    """Returns the trained agent, a function from the env's observation to its input array, and its training flags."""
    policy = load(run_dir, env, best)
    return policy.agent, policy.observations, policy.args


if __name__ == "__main__":
    train(Args.from_command_line(__doc__))
