"""PPO with a Beta policy, for continuous actions inside bounds that move with the state.

    python extras/ppo_bounded.py
    python extras/ppo_bounded.py --env-kwargs '{"wage": 0.2}'

`grep BOUNDS: extras/ppo_bounded.py` lists what moving bounds add to plain PPO.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import torch
from gymnasium.spaces import Box, Discrete, Space, flatdim
from torch import Tensor, nn
from torch.distributions import Beta

sys.path.append(str(Path(__file__).parent.parent))  # finds mask_tools in a clone that is not installed

from mask_tools import BoundedArgs, ObsNorm, Policy, RewardScale, Run, SavedRun, Step, bound_metrics, input_layer


@dataclass
class Args(BoundedArgs):  # BoundedArgs has the flags for the env, wandb, checkpoints and evaluation
    algorithm = "ppo_bounded"  # marks the checkpoints
    network_flags = ("hidden_sizes", "cnn", "norm_obs", "norm_reward")  # a checkpoint's values count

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


# The policy chooses a `unit` action from 0 to 1 in each dimension, which says where between the bounds to act.


def rescale(unit: Tensor, bounds: Tensor) -> Tensor:
    """Actions (..., action_size) from unit actions and bounds (..., 2, action_size), in the bounds' float64."""
    low, high = bounds.unbind(-2)
    return low + unit * (high - low)  # BOUNDS: every unit action gives a legal one, so nothing is clipped


def bound_features(bounds: Tensor) -> Tensor:
    """(..., 2 * action_size), on a log scale so that bounds of 1e6 do not swamp the observation."""
    # BOUNDS: the networks see them, since what a unit action means depends on them and the observation may not tell.
    return (bounds.sign() * bounds.abs().log1p()).float().flatten(-2)


def layer_init(layer: nn.Linear, std: float = 2**0.5) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, std)
    nn.init.zeros_(layer.bias)
    return layer


class Network(nn.Module):
    """An MLP on an observation and `extra` more numbers. Images and Discrete observations are encoded first."""

    def __init__(self, obs_space: Space, extra: int, outputs: int, std: float, args: Args) -> None:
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
    def __init__(self, obs_space: Space, action_space: Box, args: Args) -> None:
        super().__init__()
        size = flatdim(action_space)
        self.normalise = ObsNorm(obs_space, args.norm_obs)
        self.actor = Network(obs_space, 2 * size, 2 * size, 0.01, args)
        self.critic = Network(obs_space, 2 * size, 1, 1.0, args)

    def get_value(self, x: Tensor, bounds: Tensor) -> Tensor:
        return self.critic(x, bound_features(bounds)).squeeze(-1)

    def shapes(self, x: Tensor, bounds: Tensor) -> tuple[Tensor, ...]:
        """The Beta's alpha - 1 and beta - 1, each (batch, action_size). Positive, so no density is infinite."""
        outputs = self.actor(x, bound_features(bounds))
        return outputs.clamp(-10, 8).exp().chunk(2, -1)  # the clamp keeps the Beta from becoming a point

    def log_prob_and_entropy(self, x: Tensor, bounds: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
        # BOUNDS: of the unit action. The width would cancel in the ratio, and its log is -inf where low == high.
        a, b = self.shapes(x, bounds)
        dist = Beta(1 + a, 1 + b, validate_args=False)
        is_choice = bounds[:, 0] < bounds[:, 1]  # BOUNDS: a dimension of zero width would only add noise to the ratio
        return (dist.log_prob(unit) * is_choice).sum(-1), (dist.entropy() * is_choice).sum(-1)

    @torch.no_grad()
    def choose(self, obs: Tensor, bounds: Tensor, greedy: bool = False) -> Tensor:
        """Unit actions (batch, action_size). Training, evaluation and `load` all act through this."""
        a, b = self.shapes(self.normalise(obs), bounds)
        if greedy:
            return a / (a + b)  # the mode
        # BOUNDS: a Beta has no mass outside (0, 1). The margin only keeps float32 from rounding to log(0).
        return Beta(1 + a, 1 + b, validate_args=False).sample().clamp(1e-6, 1 - 1e-6)

    def act(self, obs: Tensor, bounds: Tensor, greedy: bool = False) -> Tensor:
        return rescale(self.choose(obs, bounds, greedy), bounds)


def gae(steps: Step, rewards: Tensor, values: Tensor, next_values: Tensor, args: Args) -> Tensor:
    """All are (num_steps, num_envs). A time limit is `done` but not `terminated`, so it bootstraps."""
    deltas = rewards + args.gamma * next_values * ~steps.terminated - values
    decay = args.gamma * args.gae_lambda * ~steps.done
    advantages = deltas.clone()
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: list[Tensor], frac: float, args: Args) -> dict:
    """Several epochs on one batch. The metrics are those of the last minibatch."""
    for _ in range(args.update_epochs):
        for inds in torch.randperm(len(batch[0]), device=batch[0].device).chunk(args.num_minibatches):
            obs, bounds, unit, logprob, value, advantage = (column[inds] for column in batch)
            newlogprob, entropy = agent.log_prob_and_entropy(obs, bounds, unit)  # BOUNDS: those stored when sampling
            logratio = newlogprob - logprob
            ratio = logratio.exp()

            returns = value + advantage
            if args.norm_adv and len(inds) > 1:
                advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
            clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
            pg_loss = -torch.min(advantage * ratio, advantage * clipped).mean()

            newvalue = agent.get_value(obs, bounds)
            v_error = (newvalue - returns) ** 2
            if args.clip_vloss:
                v_clipped = newvalue.clamp(value - args.clip_coef, value + args.clip_coef)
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
        "losses/clipfrac": ((ratio - 1).abs() > args.clip_coef).float().mean(),
    }


def train(args: Args) -> dict:
    """Trains, evaluates, and returns what result.json holds."""
    with Run(args) as run:  # the folder, envs, seeds and logs; it saves however it ends
        args, envs = run.args, run.envs
        agent = Agent(envs.obs_space, envs.action_space, args).to(run.device)
        agent.normalise.update(envs.obs)
        reward_scale = RewardScale(args.gamma, args.norm_reward)
        optimizer = torch.optim.Adam(agent.parameters(), lr=args.learning_rate, eps=1e-5, fused=True)
        run.restore(agent=agent, optimizer=optimizer, reward_scale=reward_scale)  # these are saved and resumed

        while run.should_train():
            frac = 1.0
            if args.anneal_lr:
                frac = 1.0 - envs.global_step / args.total_timesteps
                optimizer.param_groups[0]["lr"] = frac * args.learning_rate

            rollout, chosen = [], []
            for _ in range(args.num_steps):
                chosen.append(agent.choose(envs.obs, envs.bounds))
                rollout.append(envs.step(rescale(chosen[-1], envs.bounds)))  # an env whose episode ends is reset
            # obs, bounds, reward, next_obs, next_bounds, terminated, done: each is (num_steps, num_envs, ...)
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

            metrics = update(agent, optimizer, [obs, bounds, units, logprobs, values, advantages], frac, args)
            metrics |= bound_metrics(steps.action, steps.bounds)
            agent.normalise.update(steps.obs)  # only now, so that sampling and the update saw the same inputs

            returns = values + advantages
            metrics["losses/explained_variance"] = 1 - advantages.var(correction=0) / returns.var(correction=0)
            metrics["charts/learning_rate"] = optimizer.param_groups[0]["lr"]
            run.log(metrics)  # also evaluates and saves, when either is due
        return run.finish()  # the evaluation goes through `agent.act`


def load(run_dir: str | Path, env: Any = None, best: bool = False) -> Policy:
    """A trained `policy(obs, low, high)`, for observations and bounds as the env gives them."""
    saved = SavedRun(Args, run_dir, env, best)
    return saved.policy(Agent(saved.obs_space, saved.action_space, saved.args))


def load_agent(run_dir: str | Path, env: Any = None, best: bool = False) -> tuple[Agent, Callable, Args]:
    """A trained agent, what turns the env's observations into arrays for it, and the flags that it was trained with."""
    policy = load(run_dir, env, best)
    return policy.agent, policy.observations, policy.args


if __name__ == "__main__":
    train(Args.from_command_line(__doc__))
