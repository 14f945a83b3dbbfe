"""PPO with action masks and an LSTM, for envs whose observation does not tell the whole state.

    python extras/ppo_lstm_mask.py
    python extras/ppo_lstm_mask.py --env-id my_env:MyEnv --lstm-size 128

`grep MEMORY: extras/ppo_lstm_mask.py` lists what the LSTM adds to ppo_mask.py.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.distributions import Categorical

sys.path.append(str(Path(__file__).parent.parent))  # finds mask_tools in a clone that is not installed

from mask_tools import (
    ByComponent,
    ObsNorm,
    Policy,
    RewardScale,
    Run,
    RunArgs,
    SavedRun,
    Step,
    input_layer,
    mask_metrics,
)


@dataclass
class Args(RunArgs):  # RunArgs has the flags for the env, wandb, checkpoints and evaluation
    algorithm = "ppo_lstm_mask"  # names this script in its checkpoints
    # When a checkpoint is opened, these flags come from it, since they give its weights their meaning.
    network_flags = ("hidden_sizes", "cnn", "lstm_size", "norm_obs", "norm_reward")

    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run's name
    env_id: str = "envs:MazeLocal-v0"  # Gymnasium id, module:Id, module:Class or module:factory
    total_timesteps: int = 100_000  # env steps to train on, such as 1e6
    learning_rate: float = 2e-3  # of Adam
    anneal_lr: bool = True  # lower the learning rate linearly to zero, and --mask-ent-coef with its cube
    num_envs: int = 32  # parallel envs
    num_steps: int = 32  # steps of each env per rollout
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # lambda of generalised advantage estimation
    num_minibatches: int = 2  # minibatches per epoch, each the whole rollout of some envs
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
    lstm_size: int = 64  # width of the LSTM that follows those layers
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


class Recurrent(nn.Module):
    """An MLP, an LSTM and a head. A `memory` holds the LSTM's h and c, (num_envs, 2, lstm_size)."""

    def __init__(self, obs_space: Space, outputs: int, args: Args, std: float) -> None:
        super().__init__()
        self.body = nn.Sequential(input_layer(obs_space, args.hidden_sizes[0], args.cnn), nn.Tanh())
        for width, next_width in pairwise(args.hidden_sizes):
            self.body.extend([layer_init(nn.Linear(width, next_width)), nn.Tanh()])
        self.lstm = nn.LSTMCell(args.hidden_sizes[-1], args.lstm_size)
        self.head = layer_init(nn.Linear(args.lstm_size, outputs), std)

    def step(self, x: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs for one observation of each env, and the next memory."""
        h, c = self.lstm(self.body(x), memory.unbind(1))
        return self.head(h), torch.stack([h, c], 1)

    def forward(self, x: Tensor, wipe: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The same for a sequence. `x`, `wipe` and both results begin with (num_steps, num_envs)."""
        features = self.body(x.flatten(0, 1)).unflatten(0, wipe.shape)
        memories = []
        for feature, keep in zip(features, ~wipe):
            memories.append(torch.stack(self.lstm(feature, memory.unbind(1)), 1))
            memory = memories[-1] * keep[:, None, None]  # MEMORY: a new episode starts with none
        stacked = torch.stack(memories)
        return self.head(stacked[:, :, 0]), stacked


class Agent(nn.Module):
    """`nvec` has the size of each component of an action: [n] for Discrete(n). Logits and masks are concatenated."""

    def __init__(self, obs_space: Space, nvec: list[int], args: Args) -> None:
        super().__init__()
        self.nvec = nvec
        self.lstm_size = args.lstm_size
        self.normalise = ObsNorm(obs_space, args.norm_obs)
        self.actor = Recurrent(obs_space, sum(nvec), args, std=0.01)
        self.critic = Recurrent(obs_space, 1, args, std=1.0)
        self.by_component = ByComponent(nvec)  # from (batch, sum(nvec)) to (batch, len(nvec), max(nvec))

    def no_memory(self, obs: Tensor) -> Tensor:
        return torch.zeros(len(obs), 2, self.lstm_size, device=obs.device)

    def distribution(self, logits: Tensor, mask: Tensor) -> CategoricalMasked:
        # MASK: a smaller component is padded with zeros, which in the mask are just more illegal actions.
        return CategoricalMasked(self.by_component(logits), self.by_component(mask))

    @torch.no_grad()
    def act(self, obs: Tensor, mask: Tensor, memory: Tensor | None, greedy: bool = False) -> tuple[Tensor, Tensor]:
        """Actions (batch, len(nvec)), and the next memory. Training, evaluation and `load` all act through this."""
        logits, memory = self.actor.step(self.normalise(obs), self.no_memory(obs) if memory is None else memory)
        dist = self.distribution(logits, mask)
        return dist.mode if greedy else dist.sample(), memory


def gae(steps: Step, rewards: Tensor, values: Tensor, next_values: Tensor, args: Args) -> Tensor:
    """All are (num_steps, num_envs). A time limit is `done` but not `terminated`, so it bootstraps."""
    deltas = rewards + args.gamma * next_values * ~steps.terminated - values
    decay = args.gamma * args.gae_lambda * ~steps.done
    advantages = deltas.clone()
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, batch: list[Tensor], memories: Tensor, frac: float, args: Args
) -> dict:
    """Several epochs on one batch of (num_steps, num_envs, ...). The logged losses are those of the last minibatch.

    `memories` holds the actor's and the critic's, as the rollout began.
    """
    obs, wipe, valid, *columns = batch
    played = valid.any(0).nonzero().flatten()  # the envs that did more than a reset
    clipfracs = []
    for _ in range(args.update_epochs):
        for inds in played[torch.randperm(len(played), device=played.device)].chunk(args.num_minibatches):
            # MEMORY: a minibatch is whole sequences. They are flattened only once the LSTMs have run over them.
            logits, _ = agent.actor(obs[:, inds], wipe[:, inds], memories[0, inds])
            newvalue, _ = agent.critic(obs[:, inds], wipe[:, inds], memories[1, inds])
            kept = valid[:, inds]
            logits, newvalue = logits[kept], newvalue[kept].squeeze(-1)
            mask, action, logprob, value, advantage = (column[:, inds][kept] for column in columns)
            dist = agent.distribution(logits, mask)  # MASK: the mask that was stored when sampling
            entropy = dist.entropy().sum(-1)
            logratio = dist.log_prob(action).sum(-1) - logprob
            ratio = logratio.exp()
            clipfracs.append(((ratio - 1).abs() > args.clip_coef).float().mean())

            returns = value + advantage
            if args.norm_adv and len(advantage) > 1:
                advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
            pg_loss1 = -advantage * ratio
            pg_loss2 = -advantage * ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
            pg_loss = torch.max(pg_loss1, pg_loss2).mean()

            v_error = (newvalue - returns) ** 2
            if args.clip_vloss:
                v_clipped = newvalue.clamp(value - args.clip_coef, value + args.clip_coef)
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
        actor_memory = critic_memory = agent.no_memory(envs.obs)

        while run.should_train():
            frac = 1.0 - envs.global_step / args.total_timesteps if args.anneal_lr else 1.0
            if args.anneal_lr:
                optimizer.param_groups[0]["lr"] = frac * args.learning_rate

            memories = torch.stack([actor_memory, critic_memory])  # MEMORY: the update replays the rollout from these
            rollout = []
            for _ in range(args.num_steps):
                action, actor_memory = agent.act(envs.obs, envs.mask, actor_memory)  # MASK: each env under its own mask
                step = envs.step(action)  # `valid` is False only where a batched env spends a step on its reset
                actor_memory[step.done | ~step.valid] = 0  # MEMORY: a new episode starts with none
                rollout.append(step)
            # Its fields, such as obs, mask, action, reward, next_obs and done, are (num_steps, num_envs, ...)
            steps = Step.stack(rollout)
            reward_scale.update(steps)

            with torch.no_grad():
                obs, next_obs = agent.normalise(steps.obs), agent.normalise(steps.next_obs)
                wipe = steps.done | ~steps.valid
                values, after_each = agent.critic(obs, wipe, critic_memory)
                # MEMORY: the next state is valued with the memory before any wipe, so that a time limit bootstraps.
                next_values, _ = agent.critic.step(next_obs.flatten(0, 1), after_each.flatten(0, 1))
                critic_memory = after_each[-1] * ~wipe[-1, :, None, None]
                values, next_values = values.view_as(steps.reward), next_values.view_as(steps.reward)
                advantages = gae(steps, reward_scale(steps.reward), values, next_values, args)

                logits, _ = agent.actor(obs, wipe, memories[0])
                logprobs = agent.distribution(logits, steps.mask).log_prob(steps.action).sum(-1)
                valid = steps.valid
                metrics = mask_metrics(logits[valid], steps.mask[valid], agent.nvec, steps.action[valid])

            batch = [obs, wipe, valid, steps.mask, steps.action, logprobs, values, advantages]
            metrics |= update(agent, optimizer, batch, memories, frac, args)
            agent.normalise.update(steps.obs)  # only now, so that sampling and the update saw the same inputs

            advantages, returns = advantages[valid], (values + advantages)[valid]
            metrics["losses/explained_variance"] = 1 - advantages.var(correction=0) / returns.var(correction=0)
            metrics["charts/learning_rate"] = optimizer.param_groups[0]["lr"]
            run.log(metrics)  # also evaluates and saves, when either is due
        return run.finish()  # MASK: the evaluation goes through `agent.act`, so it is masked too


def load(run_dir: str | Path, env: Any = None, best: bool = False) -> Policy:
    """A trained `policy(obs, mask)`. It remembers what it has seen: call `policy.reset()` between episodes."""
    saved = SavedRun(Args, run_dir, env, best)
    return saved.policy(Agent(saved.obs_space, saved.nvec, saved.args))


def load_agent(run_dir: str | Path, env: Any = None, best: bool = False) -> tuple[Agent, Callable, Args]:
    """Returns the trained agent, a function from the env's observation to its input array, and its training flags."""
    policy = load(run_dir, env, best)
    return policy.agent, policy.observations, policy.args


if __name__ == "__main__":
    train(Args.from_command_line(__doc__))
