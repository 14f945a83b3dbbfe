"""DQN with action masks, on a Gymnasium env or in self-play on a turn-based PettingZoo game.

    python dqn_mask.py
    python dqn_mask.py --env-id Taxi-v4 --total-timesteps 300000
    python dqn_mask.py --env-id classic/connect_four-v3 --total-timesteps 1e6

`grep MASK: dqn_mask.py` lists what masking adds to CleanRL's dqn.py, and `grep TURNS:` what self-play adds.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from gymnasium.spaces import Discrete, Space
from torch import Tensor, nn

from mask_tools import (
    GameArgs,
    InputError,
    ObsNorm,
    Policy,
    ReplayBuffer,
    RewardScale,
    Run,
    SavedRun,
    Step,
    input_layer,
    mask_metrics,
)

LOG_STEPS = 1000  # env steps between log entries


@dataclass
class Args(GameArgs):  # GameArgs has the flags for the env, wandb, checkpoints and evaluation
    algorithm = "dqn_mask"  # names this script in its checkpoints
    # When a checkpoint is opened, these flags come from it, since they give its weights their meaning.
    network_flags = ("hidden_sizes", "cnn", "dueling", "norm_obs", "norm_reward")

    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run's name
    env_id: str = "envs:Maze-v0"  # Gymnasium or PettingZoo AEC id, module:Id, module:Class or module:factory
    total_timesteps: int = 100_000  # env steps to train on, such as 1e6; the schedules below count env steps too
    learning_rate: float = 2e-3  # of Adam
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    num_envs: int = 16  # parallel envs
    buffer_size: int = 200_000  # transitions in the replay buffer
    gamma: float = 0.99  # discount factor
    tau: float = 1.0  # how far the target network moves towards the online one when it is updated
    target_network_frequency: int = 500  # steps between updates of the target network
    batch_size: int = 256  # transitions per update
    start_e: float = 1.0  # epsilon at the start
    end_e: float = 0.05  # epsilon at the end
    exploration_fraction: float = 0.5  # the share of --total-timesteps over which epsilon falls
    learning_starts: int = 2_000  # steps of random legal play before the first update
    train_frequency: int = 16  # steps per update
    double_q: bool = True  # the online network picks the next action, and the target network values it

    hidden_sizes: tuple[int, ...] = (128, 128)  # layer widths of the Q-network
    cnn: Literal["none", "chw", "hwc"] = "none"  # start with a small CNN, for channels first or last
    dueling: bool = False  # split Q into a state value and advantages
    norm_obs: bool = True  # centre and scale observations by their running statistics
    norm_reward: bool = True  # divide rewards by the size of returns; the logs and the replay buffer keep raw ones

    mask_target: bool = True  # ablation: without it, the target's maximum is over illegal actions too


def layer_init(layer: nn.Linear, std: float = 2**0.5) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, std)
    nn.init.zeros_(layer.bias)
    return layer


class QNetwork(nn.Module):
    def __init__(self, obs_space: Space, outputs: int, args: Args) -> None:
        super().__init__()
        self.input_layer = input_layer(obs_space, args.hidden_sizes[0], args.cnn)
        # After an embedding, ReLUs can all die for some states, which then look alike for good.
        self.layers = nn.Sequential(nn.Tanh() if isinstance(obs_space, Discrete) else nn.ReLU())
        for width, next_width in pairwise(args.hidden_sizes):
            self.layers.extend([layer_init(nn.Linear(width, next_width)), nn.ReLU()])
        self.layers.append(layer_init(nn.Linear(args.hidden_sizes[-1], outputs), std=0.1))

    def forward(self, x: Tensor, seat_embedding: Tensor | float) -> Tensor:
        return self.layers(self.input_layer(x) + seat_embedding)


class Agent(nn.Module):
    def __init__(self, obs_space: Space, nvec: list[int], num_players: int, args: Args) -> None:
        super().__init__()
        if len(nvec) > 1:
            raise InputError(f"DQN needs Discrete actions, not components of sizes {nvec}: use ppo_mask.py")
        self.dueling = args.dueling
        self.normalise = ObsNorm(obs_space, args.norm_obs)
        self.q_network = QNetwork(obs_space, nvec[0] + 1 if args.dueling else nvec[0], args)
        # TURNS: players may have different goals that no observation shows, so each seat has an embedding, at first
        # zero. Seats count from 1. In half of the games `seat` is 0, so that the policy can also play without one.
        zeros = torch.zeros(num_players + 1, args.hidden_sizes[0])
        self.seat = nn.Embedding.from_pretrained(zeros, freeze=False, padding_idx=0) if num_players > 1 else None

    def forward(self, x: Tensor, seat: Tensor) -> Tensor:
        """The unmasked Q-values (batch, num_actions) of normalised observations."""
        outputs = self.q_network(x, self.seat(seat) if self.seat is not None else 0.0)
        if not self.dueling:
            return outputs
        # MASK: mask the finished Q-values, never the advantages, where one -inf would spoil the mean.
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(-1, keepdim=True)

    @torch.no_grad()
    def act(self, obs: Tensor, mask: Tensor, seat: Tensor, epsilon: float = 0.0) -> Tensor:
        """Actions (batch, 1). Training, evaluation, `load` and export all act through this."""
        return epsilon_greedy(self(self.normalise(obs), seat), mask, epsilon)


def epsilon_greedy(q_values: Tensor, mask: Tensor, epsilon: float) -> Tensor:
    scores = q_values
    if epsilon > 0:
        explores = torch.rand_like(q_values[:, :1]) < epsilon  # each env on its own coin
        scores = torch.where(explores, torch.rand_like(q_values), q_values)
    # MASK: exploring is masked too. The best of random scores is uniform over the legal actions.
    return torch.where(mask, scores, -torch.inf).argmax(-1, keepdim=True)


def epsilon_at(global_step: int, args: Args) -> float:
    if global_step < args.learning_starts:
        return 1.0
    duration = max(args.exploration_fraction * args.total_timesteps, 1)
    return args.start_e + min(global_step / duration, 1) * (args.end_e - args.start_e)


def next_value(chooser_q: Tensor, target_q: Tensor, next_mask: Tensor) -> Tensor:
    """The `target_q` of the next action that `chooser_q` likes best, (batch,)."""
    # MASK: an illegal action's Q-value is never trained, so a maximum that includes it is a maximum over noise.
    next_action = torch.where(next_mask, chooser_q, -torch.inf).argmax(-1, keepdim=True)
    return target_q.gather(-1, next_action).squeeze(-1)


class Batch(NamedTuple):
    """Transitions as the replay buffer holds them. Each field is (batch_size, ...)."""

    obs: Tensor
    next_obs: Tensor
    action: Tensor
    reward: Tensor
    next_mask: Tensor  # MASK: the next state's mask, for the target
    terminated: Tensor  # and not `done`, so that a time limit bootstraps
    seat: Tensor


def update(agent: Agent, target_network: Agent, optimizer: torch.optim.Optimizer, data: Batch, args: Args) -> dict:
    """One gradient step."""
    obs, next_obs = agent.normalise(data.obs), agent.normalise(data.next_obs)
    next_mask = data.next_mask if args.mask_target else torch.ones_like(data.next_mask)  # MASK: or the ablation's none

    with torch.no_grad():
        target_q = target_network(next_obs, data.seat)
        chooser_q = agent(next_obs, data.seat) if args.double_q else target_q
        td_target = data.reward + args.gamma * ~data.terminated * next_value(chooser_q, target_q, next_mask)
    old_val = agent(obs, data.seat).gather(-1, data.action).squeeze(-1)
    loss = nn.functional.mse_loss(old_val, td_target)

    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return {"losses/td_loss": loss, "losses/q_values": old_val}


def train(args: Args) -> dict:
    """Trains, evaluates, and returns what result.json holds."""
    with Run(args, needs_next_mask=True) as run:  # the folder, envs, seeds and logs; it saves however it ends
        args = run.args  # with a checkpoint's network_flags
        envs = run.envs  # holds the current `obs` and `mask` as tensors; `step` moves on and returns the transition
        agent = Agent(envs.obs_space, envs.nvec, envs.num_players, args).to(run.device)
        agent.normalise.update(envs.obs)
        target_network = deepcopy(agent)
        # It never clips. But a one-off reward over 100 times any other is in the end replayed as 0, as a glitch.
        reward_scale = RewardScale(args.gamma, args.norm_reward, window=args.buffer_size)
        optimizer = torch.optim.Adam(agent.parameters(), lr=args.learning_rate, fused=True)
        rb = ReplayBuffer(args.buffer_size, run)
        # This names what checkpoints hold, and loads it on a resume.
        run.restore(agent=agent, target=target_network, optimizer=optimizer, replay=rb, reward_scale=reward_scale)

        while run.should_train():
            if args.anneal_lr:
                optimizer.param_groups[0]["lr"] = (1 - envs.global_step / args.total_timesteps) * args.learning_rate

            played = []
            metrics: dict = {}
            log_at = min(envs.global_step + LOG_STEPS, args.total_timesteps)
            while envs.global_step < log_at:
                first_step = envs.global_step
                epsilon = epsilon_at(first_step, args)
                # TURNS: in a game, a transition leads from a player's move to its own next turn, with all that it
                # earned in between. `step.valid` marks those that have just ended.
                step = envs.step(agent.act(envs.obs, envs.mask, envs.seat, epsilon))
                data = (step.obs, step.next_obs, step.action, step.reward, step.next_mask, step.terminated, step.seat)
                rb.add(*data, where=step.valid)
                reward_scale.update(step)  # at once, so that a new, large reward never meets the old scale
                played.append(step)

                # Each env's step counts, so that the frequencies mean the same for any --num-envs.
                new_steps = range(max(first_step, args.learning_starts) + 1, envs.global_step + 1)
                for global_step in new_steps:
                    if global_step % args.train_frequency == 0 and len(rb) > 0:
                        batch = Batch(*rb.sample(args.batch_size))
                        batch = batch._replace(reward=reward_scale(batch.reward))
                        metrics = update(agent, target_network, optimizer, batch, args)
                    if global_step % args.target_network_frequency == 0:
                        for target_weight, weight in zip(target_network.parameters(), agent.parameters()):
                            target_weight.data.lerp_(weight.data, args.tau)  # tau * weight + (1 - tau) * itself

            steps = Step.stack(played)
            steps = steps.select(steps.valid)  # each field is now (transitions, ...)
            agent.normalise.update(steps.obs)
            with torch.no_grad():
                q_values = agent(agent.normalise(steps.obs), steps.seat)
            metrics |= mask_metrics(q_values, steps.mask, envs.nvec, steps.action, greedy=True)
            metrics |= {"charts/epsilon": epsilon, "charts/learning_rate": optimizer.param_groups[0]["lr"]}
            run.log(metrics)  # also evaluates and saves, when either is due
        return run.finish()  # MASK: the evaluation goes through `agent.act`, so it is masked too


def load(run_dir: str | Path, env: Any = None, best: bool = False) -> Policy:
    """A trained greedy `policy(obs, mask)`, for observations and masks as the env gives them."""
    saved = SavedRun(Args, run_dir, env, best)
    return saved.policy(Agent(saved.obs_space, saved.nvec, saved.num_players, saved.args))


def load_agent(run_dir: str | Path, env: Any = None, best: bool = False) -> tuple[Agent, Callable, Args]:
    """Returns the trained agent, a function from the env's observation to its input array, and its training flags."""
    policy = load(run_dir, env, best)
    return policy.agent, policy.observations, policy.args


if __name__ == "__main__":
    train(Args.from_command_line(__doc__))
