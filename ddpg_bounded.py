"""DDPG for continuous actions inside bounds that move with the state, such as spending from 0 to one's wealth.

    python ddpg_bounded.py
    python ddpg_bounded.py --env-kwargs '{"wage": 0.2}'
    python ddpg_bounded.py --env-id Pendulum-v1 --bounds-source none

`grep BOUNDS: ddpg_bounded.py` lists what moving bounds add to CleanRL's ddpg_continuous_action.py.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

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
    algorithm = "ddpg_bounded"  # marks the checkpoints
    network_flags = ("hidden_sizes", "cnn", "bounding", "norm_obs", "norm_reward")  # a checkpoint's values count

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


# The policy chooses a `unit` action from 0 to 1 in each dimension, which says where between the bounds to act.


def rescale(unit: Tensor, bounds: Tensor) -> Tensor:
    """Actions (..., action_size) from unit actions and bounds (..., 2, action_size), in the bounds' float64."""
    low, high = bounds.unbind(-2)
    return low + unit * (high - low)  # BOUNDS: every unit action gives a legal one, so nothing is clipped


def bound_features(bounds: Tensor) -> Tensor:
    """(..., 2 * action_size), on a log scale so that bounds of 1e6 do not swamp the observation."""
    # BOUNDS: the networks see them, since what a unit action means depends on them and the observation may not tell.
    return (bounds.sign() * bounds.abs().log1p()).float().flatten(-2)


def explore(unit: Tensor, noise: float) -> Tensor:
    noisy = unit + torch.randn_like(unit) * noise / 2  # `noise` is in half-widths, and the unit width is 1
    # BOUNDS: noise that overshoots is reflected back. Clipping it would pile probability on the bound.
    noisy = noisy % 2  # reflecting at 0 and at 1 repeats every 2
    return torch.where(noisy > 1, 2 - noisy, noisy)


def fixed_range(space: Box, first_bounds: Tensor) -> Tensor:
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
        self.actor = Network(obs_space, 2 * size, size, 0.01, args)  # its sigmoid is the unit action
        self.qf1 = Network(obs_space, 3 * size, 1, 1.0, args)
        self.clips = args.bounding == "clip"
        self.fixed_range = nn.Buffer(torch.zeros(2, size, dtype=torch.float64))  # for --bounding clip

    def q_value(self, x: Tensor, features: Tensor, unit: Tensor) -> Tensor:
        return self.qf1(x, features, 4 * unit - 2).squeeze(-1)  # the action is centred, with a spread of about 1

    @torch.no_grad()
    def choose(self, obs: Tensor, bounds: Tensor) -> Tensor:
        """Unit actions (batch, action_size), without noise."""
        return self.actor(self.normalise(obs), bound_features(bounds)).sigmoid()

    def to_action(self, unit: Tensor, bounds: Tensor) -> Tensor:
        if self.clips:
            return rescale(unit, self.fixed_range).clamp(bounds[:, 0], bounds[:, 1])
        return rescale(unit, bounds)

    def act(self, obs: Tensor, bounds: Tensor) -> Tensor:
        """Evaluation and `load` act through this."""
        return self.to_action(self.choose(obs, bounds), bounds)


def td_target(target: Agent, reward: Tensor, next_obs: Tensor, next_features: Tensor, discount: Tensor) -> Tensor:
    with torch.no_grad():
        # BOUNDS: a unit action is valued beside the next state's bounds, so the target's action lies inside those.
        next_unit = target.actor(next_obs, next_features).sigmoid()
        return reward + discount * target.q_value(next_obs, next_features, next_unit)


def actor_loss(agent: Agent, obs: Tensor, features: Tensor, saturation_coef: float) -> Tensor:
    logits = agent.actor(obs, features)
    q_values = agent.q_value(obs, features, logits.sigmoid())
    # BOUNDS: where a bound looks best, the logit would grow until the sigmoid had no gradient left to come back with.
    return saturation_coef * logits.square().mean() - q_values.mean()


def train(args: Args) -> dict:
    """Trains, evaluates, and returns what result.json holds."""
    with Run(args) as run:  # the folder, envs, seeds and logs; it saves however it ends
        args, envs = run.args, run.envs
        agent = Agent(envs.obs_space, envs.action_space, args).to(run.device)
        agent.normalise.update(envs.obs)
        agent.fixed_range.copy_(fixed_range(envs.action_space, envs.bounds))
        target = deepcopy(agent)
        # A gamma of 0 scales by single rewards. Scaled by returns, the critic's slope in the action drowns in noise.
        reward_scale = RewardScale(0.0, args.norm_reward, window=args.buffer_size)
        q_optimizer = torch.optim.Adam(agent.qf1.parameters(), lr=args.learning_rate, fused=True)
        actor_optimizer = torch.optim.Adam(agent.actor.parameters(), lr=args.learning_rate, fused=True)
        rb = ReplayBuffer(args.buffer_size, run)
        optimizers = {"q_optimizer": q_optimizer, "actor_optimizer": actor_optimizer}
        run.restore(agent=agent, target=target, replay=rb, reward_scale=reward_scale, **optimizers)  # all are saved

        while run.should_train():
            if args.anneal_lr:
                for optimizer in optimizers.values():
                    optimizer.param_groups[0]["lr"] = (1 - envs.global_step / args.total_timesteps) * args.learning_rate

            played = []
            metrics: dict = {}
            log_at = min(envs.global_step + LOG_STEPS, args.total_timesteps)
            while envs.global_step < log_at:
                first_step = envs.global_step
                if first_step < args.learning_starts:  # BOUNDS: uniform between this state's bounds, not over the Box
                    unit = torch.rand_like(envs.bounds[:, 0], dtype=torch.float32)
                else:
                    unit = explore(agent.choose(envs.obs, envs.bounds), args.exploration_noise)
                step = envs.step(agent.to_action(unit, envs.bounds))  # an env whose episode ends is reset
                features, next_features = bound_features(step.bounds), bound_features(step.next_bounds)
                # A time limit is not an ending, so `terminated` is stored, and not `done`.
                rb.add(step.obs, step.next_obs, features, next_features, unit, step.reward, step.terminated)
                reward_scale.update(step)  # at once, so that a new, large reward never meets the old scale
                played.append(step)

                # One pass for each env's step, so that the frequencies mean the same for any --num-envs.
                for global_step in range(max(first_step, args.learning_starts) + 1, envs.global_step + 1):
                    if global_step % args.train_frequency != 0:
                        continue
                    obs, next_obs, features, next_features, unit, reward, terminated = rb.sample(args.batch_size)
                    obs, next_obs = agent.normalise(obs), agent.normalise(next_obs)
                    discount = args.gamma * ~terminated
                    next_q_value = td_target(target, reward_scale(reward), next_obs, next_features, discount)
                    qf1_values = agent.q_value(obs, features, unit)
                    qf1_loss = nn.functional.mse_loss(qf1_values, next_q_value)
                    q_optimizer.zero_grad()
                    qf1_loss.backward()
                    q_optimizer.step()
                    metrics |= {"losses/qf1_loss": qf1_loss, "losses/qf1_values": qf1_values}

                    if global_step % (args.train_frequency * args.policy_frequency) == 0:
                        metrics["losses/actor_loss"] = loss = actor_loss(agent, obs, features, args.saturation_coef)
                        actor_optimizer.zero_grad()
                        actor_weights = [weight for weight in agent.actor.parameters() if weight.requires_grad]
                        loss.backward(inputs=actor_weights)  # the critic's gradients would only be thrown away
                        actor_optimizer.step()
                        for target_weight, weight in zip(target.parameters(), agent.parameters()):
                            target_weight.data.lerp_(weight.data, args.tau)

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
    """A trained agent, what turns the env's observations into arrays for it, and the flags that it was trained with."""
    policy = load(run_dir, env, best)
    return policy.agent, policy.observations, policy.args


if __name__ == "__main__":
    train(Args.from_command_line(__doc__))
