"""Masked PPO for a team (MAPPO): one actor for all agents, a critic that sees the whole, and one reward.

    python extras/ppo_team_mask.py
    python extras/ppo_team_mask.py --env-id envs:MicrortsBattle8x8-v0 --norm-adv --mask-ent-coef 0.1
    python extras/ppo_team_mask.py --env-id my_env:MyParallelEnv --env-wrapper 'mask_tools:Team{"reward": "shared"}'

The team's agents are called units here, since `agent` is the network, as in CleanRL. The observation has a row for each
unit, or is a board with a unit for each cell. Each unit has a mask, and one whose mask is empty has nothing to decide.

`grep TEAM: extras/ppo_team_mask.py` lists what a team adds to ppo_mask.py.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from gymnasium.spaces import Box
from torch import Tensor, nn
from torch.distributions import Categorical

sys.path.append(str(Path(__file__).parent.parent))  # finds mask_tools in a clone that is not installed

from mask_tools import ByComponent, ObsNorm, Policy, RewardScale, Run, SavedRun, Step, TeamArgs, mask_metrics


@dataclass
class Args(TeamArgs):  # TeamArgs has the flags for the env, wandb, checkpoints and evaluation
    algorithm = "ppo_team_mask"  # names this script in its checkpoints
    # When a checkpoint is opened, these flags come from it, since they give its weights their meaning.
    network_flags = ("hidden_sizes", "sight", "unit_ids", "norm_obs", "norm_reward")

    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run's name
    env_id: str = "envs:Crates-v0"  # Gymnasium id, module:Id, module:Class or module:factory
    total_timesteps: int = 300_000  # steps of the whole team to train on, such as 1e6
    learning_rate: float = 2e-3  # of Adam
    anneal_lr: bool = True  # lower the learning rate and --mask-ent-coef linearly to zero
    num_envs: int = 16  # parallel envs
    num_steps: int = 64  # steps of each env per rollout
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # lambda of generalised advantage estimation
    num_minibatches: int = 4  # minibatches per epoch
    update_epochs: int = 4  # passes over each rollout
    norm_adv: bool = False  # standardise each minibatch's advantages, which underweights rare rewards
    clip_coef: float = 0.2  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # clip the change of the value too
    mask_ent_coef: float = 0.01  # weight of the entropy, as a share of its maximum under the mask
    ent_coef: float | None = None  # CleanRL's plain entropy bonus, in place of that one
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # limit on the gradient's norm
    target_kl: float | None = None  # end an update's epochs early above this approximate KL

    hidden_sizes: tuple[int, ...] = (128, 64)  # layer widths of the actor and of the critic
    sight: int = 3  # on a board, how many cells a unit sees in each direction
    unit_ids: bool = True  # tell each row's unit its number, so that units which see the same can act differently
    norm_obs: bool = True  # centre and scale observations by their running statistics
    norm_reward: bool = True  # divide rewards by the recent size of returns; the logs keep raw ones

    masking: Literal["on", "naive", "off"] = "on"  # ablations: naive unmasks the loss, off the sampling too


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


def network(inputs: int, outputs: int, args: Args, std: float) -> nn.Sequential:
    net = nn.Sequential()
    for width, next_width in pairwise([inputs, *args.hidden_sizes]):
        net.extend([layer_init(nn.Linear(width, next_width)), nn.ReLU()])
    return net.append(layer_init(nn.Linear(args.hidden_sizes[-1], outputs), std))


class Agent(nn.Module):
    """`nvec` has the size of each component of one unit's action. Logits and masks are concatenated.

    An observation is flat. `obs_space.split` parts it into "units", which are (num_units, features) or a board of
    (height, width, features), and the critic's "state", which is a single 0 if the env has none.
    """

    def __init__(self, obs_space: Any, nvec: list[int], args: Args) -> None:
        super().__init__()
        self.args = args
        self.nvec = nvec
        self.split = obs_space.split
        *self.grid, features = obs_space.shapes["units"]
        [state_size] = obs_space.shapes["state"]
        # TEAM: all units share the statistics of a feature, as they share the actor.
        self.normalise = ObsNorm(Box(-math.inf, math.inf, (features,)), args.norm_obs)
        self.normalise_state = ObsNorm(Box(-math.inf, math.inf, (state_size,)), args.norm_obs)
        self.is_board = len(self.grid) == 2
        if self.is_board:
            view_size = (2 * args.sight + 1) ** 2 * (features + 1) + 2
            self.critic_grid = [min(side, 8) for side in self.grid]  # so that weights carry over to a larger board
        else:
            view_size = features + self.grid[0] if args.unit_ids else features
            self.critic_grid = self.grid
        self.actor = network(view_size, sum(nvec), args, std=0.01)
        self.critic = network(math.prod(self.critic_grid) * features + state_size, 1, args, std=1.0)
        self.by_component = ByComponent(nvec)  # from (batch, sum(nvec)) to (batch, len(nvec), max(nvec))

    def update_statistics(self, obs: Tensor) -> None:
        self.normalise.update(self.split(obs)["units"])
        self.normalise_state.update(self.split(obs)["state"])

    def actor_input(self, obs: Tensor, step: Tensor, unit: Tensor) -> Tensor:
        """TEAM: what `unit[i]` sees of `obs[step[i]]`, (len(unit), view_size). It never sees the state."""
        units = self.split(obs)["units"]
        if self.is_board:
            return self.windows(units, step, unit)
        x = self.normalise(units[step, unit])
        return torch.cat([x, nn.functional.one_hot(unit, self.grid[0])], -1) if self.args.unit_ids else x

    def windows(self, boards: Tensor, step: Tensor, cell: Tensor) -> Tensor:
        """The cells around each unit, which of them lie off the board, and where on the board the unit is."""
        height, width = self.grid
        y, x = cell // width, cell % width
        offsets = torch.arange(-self.args.sight, self.args.sight + 1, device=boards.device)
        ys = y[:, None, None] + offsets[:, None]  # (units, side, 1)
        xs = x[:, None, None] + offsets  # (units, 1, side)
        seen = self.normalise(boards[step[:, None, None], ys % height, xs % width])  # (units, side, side, features)
        outside = (ys < 0) | (ys >= height) | (xs < 0) | (xs >= width)
        seen = seen * ~outside[..., None]  # the % only kept the indices in range
        position = torch.stack([y / height, x / width], -1)
        return torch.cat([seen.flatten(1), outside.flatten(1), position], -1)

    def critic_input(self, obs: Tensor) -> Tensor:
        """TEAM: all the units and the state, for a batch of observations."""
        x = self.normalise(self.split(obs)["units"])
        if self.critic_grid != self.grid:  # a large board, whose cells are summed in blocks
            height, width = self.critic_grid
            means = nn.functional.adaptive_avg_pool2d(x.movedim(-1, 1), (height, width)).movedim(1, -1)
            x = means * math.prod(self.grid) / (height * width)
        return torch.cat([x.flatten(1), self.normalise_state(self.split(obs)["state"])], -1)

    def get_value(self, x: Tensor) -> Tensor:
        return self.critic(x).squeeze(-1)

    def distribution(self, logits: Tensor, mask: Tensor) -> CategoricalMasked:
        # MASK: a smaller component is padded with zeros, which in the mask are just more illegal actions.
        return CategoricalMasked(self.by_component(logits), self.by_component(mask))

    @torch.no_grad()
    def act(self, obs: Tensor, mask: Tensor, greedy: bool = False) -> Tensor:
        """Actions (batch, num_units, len(nvec)). Training, evaluation, `load` and export all act through this."""
        # TEAM: only the units that have a legal action are scored. The others keep a 0, which their env ignores.
        env, unit = mask.any(-1).nonzero(as_tuple=True)
        dist = self.distribution(self.actor(self.actor_input(obs, env, unit)), mask[env, unit])
        action = unit.new_zeros((*mask.shape[:2], len(self.nvec)))
        action[env, unit] = dist.mode if greedy else dist.sample()
        return action


def gae(steps: Step, rewards: Tensor, values: Tensor, next_values: Tensor, args: Args) -> Tensor:
    """All are (num_steps, num_envs). A time limit is `done` but not `terminated`, so it bootstraps."""
    deltas = rewards + args.gamma * next_values * ~steps.terminated - values
    decay = args.gamma * args.gae_lambda * ~steps.done
    advantages = deltas.clone()
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


class ActorBatch(NamedTuple):
    """TEAM: an entry for each decision of a unit, with the advantage of its team's step."""

    obs: Tensor  # from `actor_input`
    masks: Tensor
    actions: Tensor
    logprobs: Tensor
    advantages: Tensor


class CriticBatch(NamedTuple):
    """TEAM: an entry for each step of a team."""

    obs: Tensor  # from `critic_input`
    values: Tensor
    returns: Tensor


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, batch: ActorBatch, team: CriticBatch, frac: float, args: Args
) -> dict:
    """Several epochs on one rollout. As in CleanRL, the logged losses are those of the last minibatch."""
    clipfracs = []
    num_minibatches = min(args.num_minibatches, len(batch.obs), len(team.obs))  # none may be empty
    for _ in range(args.update_epochs):
        actor_inds = torch.randperm(len(batch.obs), device=batch.obs.device).tensor_split(num_minibatches)
        critic_inds = torch.randperm(len(team.obs), device=batch.obs.device).tensor_split(num_minibatches)
        for mb_inds, mb_steps in zip(actor_inds, critic_inds):
            mb = ActorBatch(*(field[mb_inds] for field in batch))
            mb_team = CriticBatch(*(field[mb_steps] for field in team))
            dist = agent.distribution(agent.actor(mb.obs), mb.masks)  # MASK: the mask that was stored when sampling
            entropy = dist.entropy().sum(-1)  # over the components, like the log-probability
            # TEAM: a ratio for each unit. Their product would stray further with each unit, and be clipped too often.
            logratio = dist.log_prob(mb.actions).sum(-1) - mb.logprobs
            ratio = logratio.exp()
            clipfracs.append(((ratio - 1).abs() > args.clip_coef).float().mean())

            mb_advantages = mb.advantages
            if args.norm_adv and len(mb_inds) > 1:
                mb_advantages = (mb_advantages - mb_advantages.mean()) / (mb_advantages.std(correction=0) + 1e-8)
            pg_loss1 = -mb_advantages * ratio
            pg_loss2 = -mb_advantages * ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
            pg_loss = torch.max(pg_loss1, pg_loss2).mean()

            newvalue = agent.get_value(mb_team.obs)
            v_error = (newvalue - mb_team.returns) ** 2
            if args.clip_vloss:
                v_clipped = newvalue.clamp(mb_team.values - args.clip_coef, mb_team.values + args.clip_coef)
                v_error = torch.max(v_error, (v_clipped - mb_team.returns) ** 2)
            v_loss = 0.5 * v_error.mean()

            # MASK: the maximum entropy, log(legal actions), varies by state and task. Divided by it, one weight suits
            # them all. The clamp is for forced moves, whose maximum is 0.
            max_entropy = dist.mask.sum(-1).log().sum(-1)
            mask_ent_coef = frac * args.mask_ent_coef / max_entropy.clamp(min=1)
            ent_coef = mask_ent_coef if args.ent_coef is None else args.ent_coef
            loss = pg_loss - (ent_coef * entropy).mean() + args.vf_coef * v_loss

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
    ablation = args.masking != "on"  # which lets illegal actions reach the env
    with Run(args, ablation) as run:  # the folder, envs, seeds and logs; it saves however it ends
        args = run.args  # with a checkpoint's network_flags
        envs = run.envs  # holds the current `obs` and `mask` as tensors; `step` moves on and returns the transition
        agent = Agent(envs.obs_space, envs.nvec, args).to(run.device)
        agent.update_statistics(envs.obs)
        reward_scale = RewardScale(args.gamma, args.norm_reward)
        optimizer = torch.optim.Adam(agent.parameters(), lr=args.learning_rate, eps=1e-5, fused=True)
        run.restore(agent=agent, optimizer=optimizer, reward_scale=reward_scale)  # what checkpoints hold

        while run.should_train():
            frac = 1.0 - envs.global_step / args.total_timesteps if args.anneal_lr else 1.0
            if args.anneal_lr:
                optimizer.param_groups[0]["lr"] = frac * args.learning_rate

            rollout: list[Step] = []
            # TEAM: a short rollout in which no unit has decided goes on until one has.
            while len(rollout) < args.num_steps or not any(step.mask.any() for step in rollout):
                mask = envs.mask  # (num_envs, num_units, sum(nvec))
                if args.masking == "off":
                    mask = mask | mask.any(-1, keepdim=True)  # all actions, for the units that decide
                action = agent.act(envs.obs, mask)  # MASK: each unit under its own
                rollout.append(envs.step(action))  # an env whose episode ends is reset
            # Its fields, such as obs, mask, action, reward, next_obs and done, are (num_steps, num_envs, ...)
            steps = Step.stack(rollout)
            reward_scale.update(steps)

            with torch.no_grad():  # scoring the rollout in one pass is quicker than step by step
                obs, next_obs = steps.obs.flatten(0, 1), steps.next_obs.flatten(0, 1)
                critic_obs = agent.critic_input(obs)
                values = agent.get_value(critic_obs).view_as(steps.reward)
                next_values = agent.get_value(agent.critic_input(next_obs)).view_as(steps.reward)
                advantages = gae(steps, reward_scale(steps.reward), values, next_values, args).flatten()
                team = CriticBatch(critic_obs, values.flatten(), values.flatten() + advantages)

                masks, actions = steps.mask.flatten(0, 1), steps.action.flatten(0, 1)
                step, unit = masks.any(-1).nonzero(as_tuple=True)  # TEAM: of each decision
                b_obs, b_masks, b_actions = agent.actor_input(obs, step, unit), masks[step, unit], actions[step, unit]
                logits = agent.actor(b_obs)
                metrics = mask_metrics(logits, b_masks, agent.nvec, b_actions)
                if ablation:  # MASK: the loss goes without
                    b_masks = torch.ones_like(b_masks)
                b_logprobs = agent.distribution(logits, b_masks).log_prob(b_actions).sum(-1)
                batch = ActorBatch(b_obs, b_masks, b_actions, b_logprobs, advantages[step])

            metrics |= update(agent, optimizer, batch, team, frac, args)
            agent.update_statistics(obs)  # only now, so that sampling and the update saw the same inputs

            metrics["losses/explained_variance"] = 1 - advantages.var(correction=0) / team.returns.var(correction=0)
            metrics["charts/learning_rate"] = optimizer.param_groups[0]["lr"]
            run.log(metrics)  # also evaluates and saves, when either is due
        return run.finish()  # MASK: the evaluation goes through `agent.act`, so it is masked too


def load(run_dir: str | Path, env: Any = None, best: bool = False) -> Policy:
    """A trained `policy(obs, masks)` for the whole team, in the forms that the env uses. It needs no state."""
    saved = SavedRun(Args, run_dir, env, best)
    return saved.policy(Agent(saved.obs_space, saved.nvec, saved.args))


def load_agent(run_dir: str | Path, env: Any = None, best: bool = False) -> tuple[Agent, Callable, Args]:
    """Returns the trained agent, a function from the env's observation to its input array, and its training flags."""
    policy = load(run_dir, env, best)
    return policy.agent, policy.observations, policy.args


if __name__ == "__main__":
    train(Args.from_command_line(__doc__))
