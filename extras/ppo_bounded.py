"""PPO for continuous actions inside bounds that move with the state, alone or beside masked discrete choices.

    python extras/ppo_bounded.py
    python extras/ppo_bounded.py --env-id envs:Restock-v0  # pick a supplier, then how much of each product

An action is a Box, or a Tuple or Dict of discrete and Box parts that are chosen in order. For an amount the policy
draws a `unit` action from a Beta, which says where between the bounds to act. A discrete part is one-hot, and its
upper bounds are its mask. `grep -E 'BOUNDS:|MASK:' extras/ppo_bounded.py` lists what all this adds to plain PPO.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from gymnasium.spaces import Discrete, Space, flatdim
from torch import Tensor, nn
from torch.distributions import Beta, Categorical

sys.path.append(str(Path(__file__).parent.parent))  # finds mask_tools in a clone that is not installed

from mask_tools import MixedArgs, ObsNorm, Policy, RewardScale, Run, SavedRun, Step, bound_metrics, input_layer


@dataclass
class Args(MixedArgs):  # MixedArgs has the flags for the env, wandb, checkpoints and evaluation
    algorithm = "ppo_bounded"  # names this script in its checkpoints
    # When a checkpoint is opened, these flags come from it, since they give its weights their meaning.
    network_flags = ("hidden_sizes", "cnn", "norm_obs", "norm_reward")

    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run's name
    env_id: str = "envs:Savings-v0"  # Gymnasium id, module:Id, module:Class or module:factory
    total_timesteps: int = 150_000  # env steps to train on, such as 1e6
    learning_rate: float = 3e-3  # of Adam
    anneal_lr: bool = True  # lower the learning rate and --ent-coef linearly to zero
    num_envs: int = 16  # parallel envs
    num_steps: int = 64  # steps of each env per rollout
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.8  # lambda of generalised advantage estimation
    num_minibatches: int = 4  # minibatches per epoch
    update_epochs: int = 4  # passes over each rollout
    norm_adv: bool = False  # standardise each minibatch's advantages, which underweights rare rewards
    clip_coef: float = 0.2  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # clip the change of the value too
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # limit on the gradient's norm
    target_kl: float | None = None  # end an update's epochs early above this approximate KL

    hidden_sizes: tuple[int, ...] = (64, 64)  # layer widths of the actor and of the critic
    cnn: Literal["none", "chw", "hwc"] = "none"  # start with a small CNN, for channels first or last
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


def rescale(unit: Tensor, bounds: Tensor) -> Tensor:
    """Actions (..., action_size) from unit actions and bounds (..., 2, action_size), in the bounds' float64."""
    low, high = bounds.unbind(-2)
    return low + unit * (high - low)  # BOUNDS: every unit action gives a legal one, so nothing is clipped


def encode_bounds(bounds: Tensor) -> Tensor:
    """(..., 2 * action_size), on a log scale so that bounds of 1e6 do not swamp the observation."""
    # BOUNDS: the networks see them, since what a unit action means depends on them and the observation may not tell.
    return (bounds.sign() * bounds.abs().log1p()).float().flatten(-2)


def layer_init(layer: nn.Linear, std: float = 2**0.5) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, std)
    nn.init.zeros_(layer.bias)
    return layer


class Network(nn.Module):
    """An MLP on an observation and `extra` more numbers. Images and Discrete observations are encoded first."""

    def __init__(self, obs_space: Space, extra: int, outputs: int, args: Args, std: float) -> None:
        super().__init__()
        is_encoded = args.cnn != "none" or isinstance(obs_space, Discrete)
        size = args.hidden_sizes[0] if is_encoded else flatdim(obs_space)
        self.encoder = input_layer(obs_space, size, args.cnn) if is_encoded else nn.Flatten()
        self.mlp = nn.Sequential()
        for width, next_width in pairwise([size + extra, *args.hidden_sizes]):
            self.mlp.extend([layer_init(nn.Linear(width, next_width)), nn.SiLU()])
        self.mlp.append(layer_init(nn.Linear(args.hidden_sizes[-1], outputs), std))

    def forward(self, x: Tensor, *extra: Tensor) -> Tensor:
        return self.mlp(torch.cat([self.encoder(x), *extra], -1))


class Agent(nn.Module):
    """Each of the action's `parts` has an actor, which sees the observation, the earlier parts and its own bounds."""

    def __init__(self, obs_space: Space, parts: list[Space], args: Args) -> None:
        super().__init__()
        self.is_discrete = [isinstance(part, Discrete) for part in parts]
        self.sizes = [flatdim(part) for part in parts]
        self.starts = [0, *accumulate(self.sizes[:-1])]  # where each part begins in an action
        self.normalise = ObsNorm(obs_space, args.norm_obs)
        self.actor: Any = nn.ModuleList()
        for is_discrete, size, start in zip(self.is_discrete, self.sizes, self.starts):
            outputs = size if is_discrete else 2 * size  # logits, or the Beta's two shapes
            self.actor.append(Network(obs_space, start + 2 * size, outputs, args, std=0.01))
        self.critic = Network(obs_space, 2 * self.sizes[0], 1, args, std=1.0)

    @torch.no_grad()
    def start_from(self, middle: Tensor) -> None:
        """Puts each Beta's mode at `middle`, (action_size,), and narrows it near a bound to keep its mean close."""
        # BOUNDS: from 0.5, each part would take half of a budget that is left, which starves the last ones.
        for k, logit in enumerate(middle.logit().split(self.sizes)):
            if not self.is_discrete[k]:
                head = [layer for layer in self.actor[k].modules() if isinstance(layer, nn.Linear)][-1]
                head.bias.copy_(torch.cat([logit.abs() + logit / 2, logit.abs() - logit / 2]))

    def get_value(self, x: Tensor, bounds: Tensor) -> Tensor:
        first = bounds[..., : self.sizes[0]]  # BOUNDS: the later ones depend on the action, which a value must not
        return self.critic(x, encode_bounds(first)).squeeze(-1)

    def distribution(self, k: int, x: Tensor, prefix: Tensor, bounds: Tensor) -> CategoricalMasked | Beta:
        """Of part k. `prefix` (batch, starts[k]) holds the earlier parts, and `bounds` (batch, 2, sizes[k]) its own."""
        outputs = self.actor[k](x, encode_bounds(prefix[:, None]), encode_bounds(bounds))
        if self.is_discrete[k]:
            return CategoricalMasked(outputs, bounds[:, 1] > 0)
        a, b = outputs.clamp(-10, 8).exp().chunk(2, -1)  # the clamp keeps the Beta from becoming a point
        return Beta(1 + a, 1 + b, validate_args=False)  # both above 1, so no density is infinite

    def get_unit_action(self, k: int, x: Tensor, prefix: Tensor, bounds: Tensor, greedy: bool = False) -> Tensor:
        """Of part k, (batch, sizes[k])."""
        dist = self.distribution(k, x, prefix, bounds)
        if isinstance(dist, CategoricalMasked):
            return nn.functional.one_hot(dist.mode if greedy else dist.sample(), self.sizes[k]).float()
        if greedy:
            a, b = dist.concentration1 - 1, dist.concentration0 - 1
            return a / (a + b)  # the mode
        # BOUNDS: a Beta has no mass outside (0, 1). The margin only keeps float32 from rounding to log(0).
        return dist.sample().clamp(1e-6, 1 - 1e-6)

    @torch.no_grad()
    def get_action(self, obs: Tensor, bounds_after: Callable, greedy: bool = False) -> tuple[Tensor, Tensor]:
        """Actions and unit actions, (batch, action_size). Training, evaluation and `load` all act through this."""
        x = self.normalise(obs)
        action = torch.zeros(obs.shape[0], 0, dtype=torch.float64, device=obs.device)
        units = []
        for k in range(len(self.sizes)):
            bounds = bounds_after(action)  # BOUNDS: each env says what may follow its k parts so far
            units.append(self.get_unit_action(k, x, action, bounds, greedy))
            action = torch.cat([action, units[k] if self.is_discrete[k] else rescale(units[k], bounds)], -1)
        return action, torch.cat(units, -1)

    def act(self, obs: Tensor, bounds_after: Callable, greedy: bool = False) -> Tensor:
        return self.get_action(obs, bounds_after, greedy)[0]

    def log_prob_and_entropy(self, x: Tensor, all_bounds: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
        """Under the distributions that `get_action` had on its way to `units`, and summed over the parts."""
        action = rescale(units, all_bounds)  # which leaves a legal one-hot as it is
        logprobs, entropies = [], []
        for k, (bounds, unit) in enumerate(zip(all_bounds.split(self.sizes, -1), units.split(self.sizes, -1))):
            dist = self.distribution(k, x, action[:, : self.starts[k]], bounds)
            if self.is_discrete[k]:
                logprobs.append(dist.log_prob(unit.argmax(-1)))
                entropies.append(dist.entropy())
            else:
                # BOUNDS: of the unit action. The width would cancel in the ratio, and its log is -inf at zero width.
                is_choice = bounds[:, 0] < bounds[:, 1]  # BOUNDS: where there is none, a draw would only add noise
                logprobs.append((dist.log_prob(unit) * is_choice).sum(-1))
                entropies.append((dist.entropy() * is_choice).sum(-1))
        return torch.stack(logprobs).sum(0), torch.stack(entropies).sum(0)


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
    bounds: Tensor
    unit_actions: Tensor
    logprobs: Tensor
    values: Tensor
    advantages: Tensor


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, frac: float, args: Args) -> dict:
    """Several epochs on one batch. As in CleanRL, the logged losses are those of the last minibatch."""
    clipfracs = []
    for _ in range(args.update_epochs):
        for mb_inds in torch.randperm(len(batch.obs), device=batch.obs.device).chunk(args.num_minibatches):
            mb = Batch(*(field[mb_inds] for field in batch))  # obs[mb_inds], masks[mb_inds], and so on
            # BOUNDS: those that were stored when sampling, with the masks, for the env has moved on.
            newlogprob, entropy = agent.log_prob_and_entropy(mb.obs, mb.bounds, mb.unit_actions)
            logratio = newlogprob - mb.logprobs
            ratio = logratio.exp()
            clipfracs.append(((ratio - 1).abs() > args.clip_coef).float().mean())

            mb_advantages = mb.advantages
            if args.norm_adv and len(mb_inds) > 1:
                mb_advantages = (mb_advantages - mb_advantages.mean()) / (mb_advantages.std(correction=0) + 1e-8)
            pg_loss1 = -mb_advantages * ratio
            pg_loss2 = -mb_advantages * ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
            pg_loss = torch.max(pg_loss1, pg_loss2).mean()

            returns = mb.values + mb.advantages
            newvalue = agent.get_value(mb.obs, mb.bounds)
            v_error = (newvalue - returns) ** 2
            if args.clip_vloss:
                v_clipped = newvalue.clamp(mb.values - args.clip_coef, mb.values + args.clip_coef)
                v_error = torch.max(v_error, (v_clipped - returns) ** 2)
            v_loss = 0.5 * v_error.mean()
            loss = pg_loss - frac * args.ent_coef * entropy.mean() + args.vf_coef * v_loss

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
        envs = run.envs  # holds the current `obs` and `bounds` as tensors; `step` moves on and returns the transition
        agent = Agent(envs.obs_space, envs.parts, args).to(run.device)
        agent.start_from(envs.middle())
        agent.normalise.update(envs.obs)
        reward_scale = RewardScale(args.gamma, args.norm_reward)
        optimizer = torch.optim.Adam(agent.parameters(), lr=args.learning_rate, eps=1e-5, fused=True)
        run.restore(agent=agent, optimizer=optimizer, reward_scale=reward_scale)  # what checkpoints hold

        while run.should_train():
            frac = 1.0 - envs.global_step / args.total_timesteps if args.anneal_lr else 1.0
            if args.anneal_lr:
                optimizer.param_groups[0]["lr"] = frac * args.learning_rate

            rollout, chosen = [], []
            for _ in range(args.num_steps):
                action, unit = agent.get_action(envs.obs, envs.bounds_after)
                chosen.append(unit)
                rollout.append(envs.step(action))  # BOUNDS: the step keeps those of all parts, concatenated
            # Its fields, such as obs, bounds, reward, next_obs, next_bounds and done, are (num_steps, num_envs, ...)
            steps = Step.stack(rollout)
            reward_scale.update(steps)

            with torch.no_grad():  # scoring the rollout in one pass is quicker than step by step
                bounds, units = steps.bounds.flatten(0, 1), torch.cat(chosen)
                obs = agent.normalise(steps.obs).flatten(0, 1)
                next_obs = agent.normalise(steps.next_obs).flatten(0, 1)
                values = agent.get_value(obs, bounds).view_as(steps.reward)
                next_values = agent.get_value(next_obs, steps.next_bounds.flatten(0, 1)).view_as(steps.reward)
                advantages = gae(steps, reward_scale(steps.reward), values, next_values, args).flatten()
                values = values.flatten()
                logprobs, _ = agent.log_prob_and_entropy(obs, bounds, units)

            metrics = update(agent, optimizer, Batch(obs, bounds, units, logprobs, values, advantages), frac, args)
            metrics |= bound_metrics(steps.action, steps.bounds, envs.parts)
            agent.normalise.update(steps.obs)  # only now, so that sampling and the update saw the same inputs

            returns = values + advantages
            metrics["losses/explained_variance"] = 1 - advantages.var(correction=0) / returns.var(correction=0)
            metrics["charts/learning_rate"] = optimizer.param_groups[0]["lr"]
            run.log(metrics)  # also evaluates and saves, when either is due
        return run.finish()  # the evaluation goes through `agent.act`


def load(run_dir: str | Path, env: Any = None, best: bool = False) -> Policy:
    """A trained `policy(obs, low, high)`, or for an action of parts `policy(obs, env.conditional_action_mask)`."""
    saved = SavedRun(Args, run_dir, env, best)
    return saved.policy(Agent(saved.obs_space, saved.parts, saved.args))


def load_agent(run_dir: str | Path, env: Any = None, best: bool = False) -> tuple[Agent, Callable, Args]:
    """Returns the trained agent, a function from the env's observation to its input array, and its training flags."""
    policy = load(run_dir, env, best)
    return policy.agent, policy.observations, policy.args


if __name__ == "__main__":
    train(Args.from_command_line(__doc__))
