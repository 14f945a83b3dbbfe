"""PPO with action masks, where one network plays every seat of a turn-based game.

    python extras/ppo_selfplay_mask.py
    python extras/ppo_selfplay_mask.py --env-kwargs '{"num_players": 4}'
    python extras/ppo_selfplay_mask.py --env-id classic/connect_four-v3 --total-timesteps 1e6

`grep TURNS: extras/ppo_selfplay_mask.py` lists what self-play adds to ppo_mask.py.
"""

import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from gymnasium.spaces import Discrete, Space
from torch import Tensor, nn
from torch.distributions import Categorical

sys.path.append(str(Path(__file__).parent.parent))  # finds mask_tools in a clone that is not installed

from mask_tools import (
    ByComponent,
    GameArgs,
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
class Args(GameArgs):  # GameArgs has the flags for the env, wandb, checkpoints and evaluation
    algorithm = "ppo_selfplay_mask"  # names this script in its checkpoints
    # When a checkpoint is opened, these flags come from it, since they give its weights their meaning.
    network_flags = ("hidden_sizes", "cnn", "relu", "norm_obs", "norm_reward")

    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run's name
    env_id: str = "envs:CardsAEC-v0"  # PettingZoo AEC id, module:Id, module:Class or module:factory
    total_timesteps: int = 100_000  # moves to train on, such as 1e6
    learning_rate: float = 2e-3  # of Adam
    anneal_lr: bool = True  # lower the learning rate and --mask-ent-coef linearly to zero
    num_envs: int = 32  # games played at once
    num_steps: int = 64  # steps of each env per rollout
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # lambda of generalised advantage estimation
    num_minibatches: int = 4  # minibatches per epoch
    update_epochs: int = 4  # passes over each rollout
    norm_adv: bool = False  # standardise each minibatch's advantages, which underweights rare rewards
    clip_coef: float = 0.2  # how far the probability ratio may move from 1
    clip_vloss: bool = False  # clip the change of the value too
    mask_ent_coef: float = 0.2  # weight of the entropy, as a share of its maximum under the mask
    ent_coef: float | None = None  # CleanRL's plain entropy bonus, in place of that one
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # limit on the gradient's norm
    target_kl: float | None = None  # end an update's epochs early above this approximate KL

    hidden_sizes: tuple[int, ...] = (64, 64)  # layer widths of the actor and of the critic
    cnn: Literal["none", "chw", "hwc"] = "none"  # start with a small CNN, for channels first or last
    relu: bool = False  # ReLU in place of tanh, which learns the patterns of a board sooner
    norm_obs: bool = True  # centre and scale observations by their running statistics
    norm_reward: bool = True  # divide rewards by the recent size of returns; the logs keep raw ones

    kl_coef: float = 0.0  # weight of the KL regularisation towards a reference policy, for hidden information
    reference_every: int = 200_000  # moves between refreshes of the reference, which at first is the new policy
    barrier_coef: float = 0.0  # weight of a log barrier that keeps all legal moves in use, for hidden information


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


def masked_kl(p: CategoricalMasked, q: CategoricalMasked) -> Tensor:
    """The mean of KL(p || q) over a batch, for two policies under one mask."""
    logratio = torch.where(p.mask, p.logits - q.logits, 0.0)  # MASK: -inf minus -inf would be NaN
    return (p.probs * logratio).sum((-2, -1)).mean()


def layer_init(layer: nn.Linear, std: float = 2**0.5) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, std)
    nn.init.zeros_(layer.bias)
    return layer


class Network(nn.Sequential):
    """An MLP, to whose first layer the seat's embedding is added."""

    def forward(self, x: Tensor, seat_embedding: Tensor) -> Tensor:  # type: ignore[override]
        first, *rest = self
        x = first(x) + seat_embedding
        for layer in rest:
            x = layer(x)
        return x


def network(obs_space: Space, outputs: int, args: Args, std: float) -> Network:
    activation = nn.ReLU if args.relu else nn.Tanh
    # After an embedding, ReLUs can all die for some states, which then look alike for good.
    first_activation = nn.Tanh if isinstance(obs_space, Discrete) else activation
    net = Network(input_layer(obs_space, args.hidden_sizes[0], args.cnn), first_activation())
    for width, next_width in pairwise(args.hidden_sizes):
        net.extend([layer_init(nn.Linear(width, next_width)), activation()])
    return net.append(layer_init(nn.Linear(args.hidden_sizes[-1], outputs), std))


class Agent(nn.Module):
    """`nvec` has the size of each component of an action: [n] for Discrete(n). Logits and masks are concatenated."""

    def __init__(self, obs_space: Space, nvec: list[int], num_players: int, args: Args) -> None:
        super().__init__()
        self.nvec = nvec
        self.normalise = ObsNorm(obs_space, args.norm_obs)
        self.actor = network(obs_space, sum(nvec), args, std=0.01)
        self.critic = network(obs_space, 1, args, std=1.0)
        # TURNS: players may have different goals that no observation shows, so each seat has an embedding, at first
        # zero. Seats count from 1. In half of the games `seat` is 0, so that the policy can also play without one.
        zeros = torch.zeros(num_players + 1, args.hidden_sizes[0])
        self.actor_seat = nn.Embedding.from_pretrained(zeros, freeze=False, padding_idx=0)
        self.critic_seat = deepcopy(self.actor_seat)
        self.by_component = ByComponent(nvec)  # from (batch, sum(nvec)) to (batch, len(nvec), max(nvec))

    def get_logits(self, x: Tensor, seat: Tensor) -> Tensor:
        return self.actor(x, self.actor_seat(seat))

    def get_value(self, x: Tensor, seat: Tensor) -> Tensor:
        return self.critic(x, self.critic_seat(seat)).squeeze(-1)

    def distribution(self, logits: Tensor, mask: Tensor) -> CategoricalMasked:
        # MASK: a smaller component is padded with zeros, which in the mask are just more illegal actions.
        return CategoricalMasked(self.by_component(logits), self.by_component(mask))

    @torch.no_grad()
    def policy(self, obs: Tensor, mask: Tensor, seat: Tensor) -> CategoricalMasked:
        """Of raw observations. Training, evaluation, `load` and export all act through this."""
        return self.distribution(self.get_logits(self.normalise(obs), seat), mask)

    def act(self, obs: Tensor, mask: Tensor, seat: Tensor, greedy: bool = False) -> Tensor:
        dist = self.policy(obs, mask, seat)
        return dist.mode if greedy else dist.sample()

    def probs(self, obs: Tensor, mask: Tensor, seat: Tensor) -> Tensor:
        """The probability of each action, laid out like the mask."""
        probs = self.policy(obs, mask, seat).logits.double().softmax(-1)
        return torch.cat([probs[:, k, :n] for k, n in enumerate(self.nvec)], -1)


def gae(steps: Step, rewards: Tensor, values: Tensor, next_values: Tensor, args: Args) -> Tensor:
    """All are (num_steps, num_envs * num_players). A time limit is `done` but not `terminated`, so it bootstraps."""
    deltas = rewards + args.gamma * next_values * ~steps.terminated - values
    decay = args.gamma * args.gae_lambda * ~steps.done
    advantages = torch.zeros_like(deltas)
    following = torch.zeros_like(deltas[0])
    for t in reversed(range(len(deltas))):
        # TURNS: a transition is followed by the same player's next one, however many others moved in between.
        following = torch.where(steps.valid[t], deltas[t] + decay[t] * following, following)
        advantages[t] = following
    return advantages


class Batch(NamedTuple):
    """The transitions of a rollout. Each field is (batch_size, ...)."""

    obs: Tensor  # normalised
    seats: Tensor
    masks: Tensor
    actions: Tensor
    logprobs: Tensor
    values: Tensor
    advantages: Tensor
    reference_logits: Tensor


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, frac: float, args: Args) -> dict:
    """Several epochs on one batch. As in CleanRL, the logged losses are those of the last minibatch."""
    clipfracs = []
    for _ in range(args.update_epochs):
        for mb_inds in torch.randperm(len(batch.obs), device=batch.obs.device).chunk(args.num_minibatches):
            mb = Batch(*(field[mb_inds] for field in batch))  # obs[mb_inds], masks[mb_inds], and so on
            logits = agent.get_logits(mb.obs, mb.seats)
            dist = agent.distribution(logits, mb.masks)  # MASK: the mask that was stored when sampling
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
            newvalue = agent.get_value(mb.obs, mb.seats)
            v_error = (newvalue - returns) ** 2
            if args.clip_vloss:
                v_clipped = newvalue.clamp(mb.values - args.clip_coef, mb.values + args.clip_coef)
                v_error = torch.max(v_error, (v_clipped - returns) ** 2)
            v_loss = 0.5 * v_error.mean()

            # MASK: the maximum entropy, log(legal actions), varies by state and task. Divided by it, one weight suits
            # them all. The clamp is for forced moves, whose maximum is 0.
            max_entropy = dist.mask.sum(-1).log().sum(-1)
            mask_ent_coef = frac * args.mask_ent_coef / max_entropy.clamp(min=1)
            ent_coef = mask_ent_coef if args.ent_coef is None else args.ent_coef
            loss = pg_loss - (ent_coef * entropy).mean() + args.vf_coef * v_loss
            # TURNS: players who chase each other's best response go round in circles. This damps that.
            if args.kl_coef > 0:
                reference_kl = masked_kl(dist, agent.distribution(mb.reference_logits, mb.masks))
                loss = loss + args.kl_coef * reference_kl
            # TURNS: positions behind a dropped move go untrained, and an opponent can steer there. The entropy's
            # gradient fades as a probability nears 0, but that of KL(uniform || policy) does not.
            if args.barrier_coef > 0:
                uniform = agent.distribution(torch.zeros_like(logits), mb.masks)
                loss = loss + args.barrier_coef * masked_kl(uniform, dist)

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
        "losses/reference_kl": reference_kl if args.kl_coef > 0 else None,
    }


def train(args: Args) -> dict:
    """Trains, evaluates, and returns what result.json holds."""
    with Run(args) as run:  # the folder, envs, seeds and logs; it saves however it ends
        args = run.args  # with a checkpoint's network_flags
        envs = run.envs  # holds the current `obs` and `mask` as tensors; `step` moves on and returns the transition
        agent = Agent(envs.obs_space, envs.nvec, envs.num_players, args).to(run.device)
        agent.normalise.update(envs.obs)
        reward_scale = RewardScale(args.gamma, args.norm_reward)
        optimizer = torch.optim.Adam(agent.parameters(), lr=args.learning_rate, eps=1e-5, fused=True)
        reference = deepcopy(agent).eval()  # for --kl-coef
        run.restore(agent=agent, optimizer=optimizer, reward_scale=reward_scale, reference=reference)  # checkpointed

        while run.should_train():
            frac = 1.0 - envs.global_step / args.total_timesteps if args.anneal_lr else 1.0
            if args.anneal_lr:
                optimizer.param_groups[0]["lr"] = frac * args.learning_rate

            first_step = envs.global_step
            rollout = []
            for _ in range(args.num_steps):
                dist = agent.policy(envs.obs, envs.mask, envs.seat)  # MASK: each game under its own mask
                action = dist.sample()
                # TURNS: a move may wait for its outcome until after the next update, so it takes its logprob along.
                rollout.append(envs.step(action, dist.log_prob(action).sum(-1)))
            # TURNS: each field is (num_steps, num_envs * num_players, ...). A transition leads from a player's move
            # to its own next turn, with all that it earned in between. `valid` marks where one has just ended.
            steps = Step.stack(rollout)
            reward_scale.update(steps)
            moves = steps.select(steps.valid)  # those alone, flattened

            with torch.no_grad():
                obs, seats = agent.normalise(moves.obs), moves.seat
                values, next_values = torch.zeros_like(steps.reward), torch.zeros_like(steps.reward)
                values[steps.valid] = agent.get_value(obs, seats)
                next_values[steps.valid] = agent.get_value(agent.normalise(moves.next_obs), seats)
                advantages = gae(steps, reward_scale(steps.reward), values, next_values, args)
                values, advantages = values[steps.valid], advantages[steps.valid]
                metrics = mask_metrics(agent.get_logits(obs, seats), moves.mask, agent.nvec, moves.action)
                reference_logits = reference.get_logits(reference.normalise(moves.obs), seats)

            if len(obs) > 0:  # in a very short rollout, every move may still be waiting
                batch = Batch(obs, seats, moves.mask, moves.action, moves.logprob, values, advantages, reference_logits)
                metrics |= update(agent, optimizer, batch, frac, args)
                returns = values + advantages
                metrics["losses/explained_variance"] = 1 - advantages.var(correction=0) / returns.var(correction=0)
            if envs.global_step // args.reference_every > first_step // args.reference_every:
                reference.load_state_dict(agent.state_dict())  # TURNS: in rare jumps, so it only slows learning down
            agent.normalise.update(moves.obs)  # only now, so that sampling and the update saw the same inputs

            metrics["charts/learning_rate"] = optimizer.param_groups[0]["lr"]
            run.log(metrics)  # also evaluates and saves, when either is due
        return run.finish()  # MASK: the evaluation goes through `agent.act`, so it is masked too


def load(run_dir: str | Path, env: Any = None, best: bool = False) -> Policy:
    """A trained `policy(obs, mask, seat=None)` for any seat. `policy.probs` gives each move's probability."""
    saved = SavedRun(Args, run_dir, env, best)
    return saved.policy(Agent(saved.obs_space, saved.nvec, saved.num_players, saved.args))


def load_agent(run_dir: str | Path, env: Any = None, best: bool = False) -> tuple[Agent, Callable, Args]:
    """Returns the trained agent, a function from the env's observation to its input array, and its training flags."""
    policy = load(run_dir, env, best)
    return policy.agent, policy.observations, policy.args


if __name__ == "__main__":
    train(Args.from_command_line(__doc__))
