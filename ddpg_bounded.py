"""DDPG for continuous actions inside bounds that move with the state, such as spending from 0 to one's wealth.

    python ddpg_bounded.py
    python ddpg_bounded.py --env-kwargs '{"wage": 0.2}'
    python ddpg_bounded.py --env-id Pendulum-v1 --bounds-source none

The policy chooses a `unit` action, from 0 to 1 in each dimension, which says where between the bounds to act.
`grep BOUNDS: ddpg_bounded.py` lists what moving bounds add to CleanRL's ddpg_continuous_action.py.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from gymnasium.spaces import Box, Discrete, Space, flatdim
from torch import Tensor, nn

from mask_tools import (
    BoundedArgs,
    ObsNorm,
    Policy,
    ReplayBuffer,
    RewardScale,
    Run,
    SavedRun,
    Step,
    bound_metrics,
    input_layer,
)

LOG_STEPS = 1000  # env steps between log entries


@dataclass
class Args(BoundedArgs):  # BoundedArgs has the flags for the env, wandb, checkpoints and evaluation
    algorithm = "ddpg_bounded"  # names this script in its checkpoints
    # When a checkpoint is opened, these flags come from it, since they give its weights their meaning.
    network_flags = ("hidden_sizes", "cnn", "bounding", "norm_obs", "norm_reward")

    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run's name
    env_id: str = "envs:Savings-v0"  # Gymnasium id, module:Id, module:Class or module:factory
    total_timesteps: int = 30_000  # env steps to train on, such as 1e6; the schedules below count env steps too
    learning_rate: float = 3e-3  # of Adam
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    num_envs: int = 8  # parallel envs
    buffer_size: int = 200_000  # transitions in the replay buffer
    gamma: float = 0.99  # discount factor
    tau: float = 0.1  # how far the target networks move towards the online ones at each actor update
    batch_size: int = 256  # transitions per update
    exploration_noise: float = 0.1  # standard deviation of the noise, in half-widths of the bounds
    learning_starts: int = 1_000  # steps of uniform random play before the first update
    train_frequency: int = 4  # steps per critic update
    policy_frequency: int = 2  # critic updates per actor update
    saturation_coef: float = 1e-4  # weight of the penalty that keeps the actor's sigmoid from saturating for good

    hidden_sizes: tuple[int, ...] = (64, 64)  # layer widths of the actor and of the critic
    cnn: Literal["none", "chw", "hwc"] = "none"  # start with a small CNN, for channels first or last
    norm_obs: bool = True  # centre and scale observations by their running statistics
    norm_reward: bool = True  # divide rewards by their running size; the logs and the replay buffer keep raw ones

    bounding: Literal["rescale", "clip"] = "rescale"  # ablation: clip acts in the whole Box, then clips to the bounds


def rescale(unit: Tensor, bounds: Tensor) -> Tensor:
    """Actions (..., action_size) from unit actions and bounds (..., 2, action_size), in the bounds' float64."""
    low, high = bounds.unbind(-2)
    return low + unit * (high - low)  # BOUNDS: every unit action gives a legal one, so nothing is clipped


def encode_bounds(bounds: Tensor) -> Tensor:
    """(..., 2 * action_size), on a log scale so that bounds of 1e6 do not swamp the observation."""
    # BOUNDS: the networks see them, since what a unit action means depends on them and the observation may not tell.
    return (bounds.sign() * bounds.abs().log1p()).float().flatten(-2)


def explore(unit: Tensor, noise: float) -> Tensor:
    noisy = unit + torch.randn_like(unit) * noise / 2  # `noise` is in half-widths, and the unit width is 1
    # BOUNDS: noise that overshoots is reflected back. Clipping it would pile probability on the bound.
    noisy = noisy % 2  # reflecting at 0 and at 1 repeats every 2
    return torch.where(noisy > 1, 2 - noisy, noisy)


def clip_range(space: Box, first_bounds: Tensor) -> Tensor:
    """What --bounding clip acts in: the Box, or where that is infinite the widest bounds of the first states."""
    box = torch.stack([first_bounds.new_tensor(side).flatten() for side in (space.low, space.high)])
    widest = torch.stack([first_bounds[:, 0].amin(0), first_bounds[:, 1].amax(0)])
    return torch.where(box.isfinite(), box, widest)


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
    def __init__(self, obs_space: Space, action_space: Box, args: Args) -> None:
        super().__init__()
        size = flatdim(action_space)
        self.normalise = ObsNorm(obs_space, args.norm_obs)
        self.actor = Network(obs_space, 2 * size, size, args, std=0.01)  # also sees low and high
        self.qf1 = Network(obs_space, 3 * size, 1, args, std=1.0)  # also sees low, high and the action
        self.clips = args.bounding == "clip"
        self.fixed_range = nn.Buffer(torch.zeros(2, size, dtype=torch.float64))  # for --bounding clip

    def q_value(self, x: Tensor, encoded_bounds: Tensor, unit: Tensor) -> Tensor:
        return self.qf1(x, encoded_bounds, 4 * unit - 2).squeeze(-1)  # from [0, 1] to [-2, 2]: a variance of about 1

    @torch.no_grad()
    def get_unit_action(self, obs: Tensor, bounds: Tensor) -> Tensor:
        """Unit actions (batch, action_size), without noise."""
        return self.actor(self.normalise(obs), encode_bounds(bounds)).sigmoid()

    def to_action(self, unit: Tensor, bounds: Tensor) -> Tensor:
        if self.clips:
            return rescale(unit, self.fixed_range).clamp(bounds[:, 0], bounds[:, 1])
        return rescale(unit, bounds)

    def act(self, obs: Tensor, bounds: Tensor) -> Tensor:
        """Evaluation and `load` act through this."""
        return self.to_action(self.get_unit_action(obs, bounds), bounds)


class Batch(NamedTuple):
    """Transitions as the replay buffer holds them. Each field is (batch_size, ...)."""

    obs: Tensor
    next_obs: Tensor
    encoded_bounds: Tensor
    next_encoded_bounds: Tensor  # BOUNDS: for the target
    unit: Tensor
    reward: Tensor
    terminated: Tensor  # and not `done`, so that a time limit bootstraps


def update_critic(agent: Agent, target: Agent, optimizer: torch.optim.Optimizer, data: Batch, args: Args) -> dict:
    with torch.no_grad():
        next_obs = agent.normalise(data.next_obs)
        # BOUNDS: a unit action is valued beside the next state's bounds, so once rescaled it lies inside those.
        next_unit = target.actor(next_obs, data.next_encoded_bounds).sigmoid()
        qf1_next_target = target.q_value(next_obs, data.next_encoded_bounds, next_unit)
        next_q_value = data.reward + args.gamma * ~data.terminated * qf1_next_target
    qf1_a_values = agent.q_value(agent.normalise(data.obs), data.encoded_bounds, data.unit)
    qf1_loss = nn.functional.mse_loss(qf1_a_values, next_q_value)

    optimizer.zero_grad()
    qf1_loss.backward()
    optimizer.step()
    return {"losses/qf1_loss": qf1_loss, "losses/qf1_values": qf1_a_values}


def update_actor(agent: Agent, optimizer: torch.optim.Optimizer, data: Batch, args: Args) -> dict:
    obs = agent.normalise(data.obs)
    logits = agent.actor(obs, data.encoded_bounds)
    actor_loss = -agent.q_value(obs, data.encoded_bounds, logits.sigmoid()).mean()
    # BOUNDS: where a bound looks best, the logit would grow until the sigmoid had no gradient left to come back with.
    loss = actor_loss + args.saturation_coef * logits.square().mean()

    optimizer.zero_grad()
    actor_weights = [weight for weight in agent.actor.parameters() if weight.requires_grad]  # you may freeze some
    loss.backward(inputs=actor_weights)  # the critic's gradients would only be thrown away
    optimizer.step()
    return {"losses/actor_loss": actor_loss}


def train(args: Args) -> dict:
    """Trains, evaluates, and returns what result.json holds."""
    with Run(args) as run:  # the folder, envs, seeds and logs; it saves however it ends
        args = run.args  # with a checkpoint's network_flags
        envs = run.envs  # holds the current `obs` and `bounds` as tensors; `step` moves on and returns the transition
        agent = Agent(envs.obs_space, envs.action_space, args).to(run.device)
        agent.normalise.update(envs.obs)
        agent.fixed_range.copy_(clip_range(envs.action_space, envs.bounds))
        target = deepcopy(agent)
        # Scales by single rewards (gamma 0): scaled by returns, dQ/da would be too small beside the critic's noise.
        # It never clips. But a one-off reward over 100 times any other is in the end replayed as 0, as a glitch.
        reward_scale = RewardScale(0.0, args.norm_reward, window=args.buffer_size)
        q_optimizer = torch.optim.Adam(agent.qf1.parameters(), lr=args.learning_rate, fused=True)
        actor_optimizer = torch.optim.Adam(agent.actor.parameters(), lr=args.learning_rate, fused=True)
        rb = ReplayBuffer(args.buffer_size, run)
        optimizers = {"q_optimizer": q_optimizer, "actor_optimizer": actor_optimizer}
        run.restore(agent=agent, target=target, replay=rb, reward_scale=reward_scale, **optimizers)  # checkpointed

        while run.should_train():
            if args.anneal_lr:
                for optimizer in optimizers.values():
                    optimizer.param_groups[0]["lr"] = (1 - envs.global_step / args.total_timesteps) * args.learning_rate

            played = []
            metrics: dict = {}
            log_at = min(envs.global_step + LOG_STEPS, args.total_timesteps)
            while envs.global_step < log_at:
                first_step = envs.global_step
                if first_step < args.learning_starts:  # BOUNDS: once rescaled, uniform between this state's bounds
                    unit = torch.rand_like(envs.bounds[:, 0], dtype=torch.float32)
                else:
                    unit = explore(agent.get_unit_action(envs.obs, envs.bounds), args.exploration_noise)
                step = envs.step(agent.to_action(unit, envs.bounds))  # an env whose episode ends is reset
                bounds, next_bounds = encode_bounds(step.bounds), encode_bounds(step.next_bounds)
                rb.add(step.obs, step.next_obs, bounds, next_bounds, unit, step.reward, step.terminated)
                reward_scale.update(step)  # at once, so that a new, large reward never meets the old scale
                played.append(step)

                # Each env's step counts, so that the frequencies mean the same for any --num-envs.
                new_steps = range(max(first_step, args.learning_starts) + 1, envs.global_step + 1)
                for global_step in new_steps:
                    if global_step % args.train_frequency == 0:
                        data = Batch(*rb.sample(args.batch_size))
                        data = data._replace(reward=reward_scale(data.reward))
                        metrics |= update_critic(agent, target, q_optimizer, data, args)
                    if global_step % (args.train_frequency * args.policy_frequency) == 0:  # so `data` is fresh
                        metrics |= update_actor(agent, actor_optimizer, data, args)
                        for target_weight, weight in zip(target.parameters(), agent.parameters()):
                            target_weight.data.lerp_(weight.data, args.tau)  # tau * weight + (1 - tau) * itself

            steps = Step.stack(played)  # each field is (steps, num_envs, ...)
            agent.normalise.update(steps.obs)
            metrics |= bound_metrics(steps.action, steps.bounds)
            metrics["charts/learning_rate"] = q_optimizer.param_groups[0]["lr"]
            run.log(metrics)  # also evaluates and saves, when either is due
        return run.finish()  # the evaluation goes through `agent.act`


def load(run_dir: str | Path, env: Any = None, best: bool = False) -> Policy:
    """A trained `policy(obs, low, high)`, for observations and bounds as the env gives them."""
    saved = SavedRun(Args, run_dir, env, best)
    return saved.policy(Agent(saved.obs_space, saved.action_space, saved.args))


def load_agent(run_dir: str | Path, env: Any = None, best: bool = False) -> tuple[Agent, Callable, Args]:
    """Returns the trained agent, a function from the env's observation to its input array, and its training flags."""
    policy = load(run_dir, env, best)
    return policy.agent, policy.observations, policy.args


if __name__ == "__main__":
    train(Args.from_command_line(__doc__))
