"""Imitation under a mask: behaviour cloning from a log, or DAgger with a live teacher, for another script's network.

    python extras/imitate_mask.py --env-id envs:Vault-v0 --teacher envs.vault:apprentice --run-dir runs/clone
    python ppo_mask.py --env-id envs:Vault-v0 --init-from runs/clone
    python extras/imitate_mask.py --student ppo_full_mask --teacher method:scripted_action
    python extras/imitate_mask.py --env-id my_env:MyEnv --demonstrations my_log.npz --student my_ppo.py

The run is stored as one of the student's, which can load it, export it, and go on from it with PPO. For that, the
critic learns the value of the clone's own play, and every legal action keeps some probability.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

sys.path.append(str(Path(__file__).parent.parent))  # finds mask_tools in a clone that is not installed

from mask_tools import Envs, ImitationArgs, InputError, Labels, RewardScale, Run, Step, Teacher


@dataclass
class Args(ImitationArgs):  # which has --student, --teacher, --demonstrations, and the flags of every run
    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run's name
    total_timesteps: int = 30_000  # env steps, which a live teacher labels and the critic learns from
    learning_rate: float = 3e-3  # of Adam
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    num_envs: int = 16  # parallel envs
    num_steps: int = 32  # steps of each env per rollout
    num_updates: int = 32  # gradient steps per rollout
    batch_size: int = 128  # labels for the actor in each, and as many transitions for the critic
    buffer_size: int = 50_000  # the latest labels of a live teacher that are kept. A log is kept whole
    teacher_fraction: float = 0.5  # of the run, over which a live teacher's share of the moves falls from 1 to 0
    dagger: bool = True  # without it, a live teacher makes every move, and labels only its own states
    label_smoothing: float = 0.05  # the probability that is spread over the legal actions, for PPO to explore with
    gamma: float = 0.99  # discount factor of the critic. Give the one that PPO will go on with
    gae_lambda: float = 0.95  # lambda of the critic's targets
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 0.5  # limit on the gradient's norm


class Flat:
    """How the `train` of ppo_mask.py calls its Agent. The classes below do the same for the other students.

    An edited copy that calls its Agent in another way needs the same edit here.
    """

    def __init__(self, args: Any, envs: Envs) -> None:
        self.agent = args.script.Agent(envs.obs_space, envs.nvec, args)

    def update_statistics(self, obs: Tensor, mask: Tensor) -> None:
        self.agent.normalise.update(obs)

    def act(self, envs: Envs, greedy: bool = False) -> Tensor:
        return self.agent.act(envs.obs, envs.mask, greedy)

    def value(self, obs: Tensor, mask: Tensor) -> Tensor:
        return self.agent.get_value(self.agent.normalise(obs))

    def decisions(self, labels: Labels) -> tuple[Any, Tensor]:
        """The student's CategoricalMasked for each decision, and the teacher's action, (decisions, len(nvec))."""
        logits = self.agent.actor(self.agent.normalise(labels.obs))
        return self.agent.distribution(logits, labels.mask), labels.action  # MASK: the one that the teacher had


class Conditional(Flat):
    def act(self, envs: Envs, greedy: bool = False) -> Tensor:
        return self.agent.act(envs.obs, envs.mask_after, greedy)

    def decisions(self, labels: Labels) -> tuple[Any, Tensor]:
        # MASK: each component's logits and mask are those that follow the teacher's earlier components.
        logits = self.agent.get_logits(self.agent.normalise(labels.obs), labels.action)
        return self.agent.distribution(logits, labels.mask), labels.action


class Items(Flat):
    def __init__(self, args: Any, envs: Envs) -> None:
        self.agent = args.script.Agent(envs.obs_space, args)

    def update_statistics(self, obs: Tensor, mask: Tensor) -> None:
        self.agent.update_statistics(obs, mask)

    def value(self, obs: Tensor, mask: Tensor) -> Tensor:
        return self.agent.in_pieces(self.agent.get_value, obs, mask)

    def decisions(self, labels: Labels) -> tuple[Any, Tensor]:
        logits = self.agent.in_pieces(self.agent.get_logits, labels.obs, labels.mask)
        return self.agent.distribution(logits, labels.mask), labels.action


class Team(Flat):
    def update_statistics(self, obs: Tensor, mask: Tensor) -> None:
        self.agent.update_statistics(obs)

    def value(self, obs: Tensor, mask: Tensor) -> Tensor:
        return self.agent.get_value(self.agent.critic_input(obs))

    def decisions(self, labels: Labels) -> tuple[Any, Tensor]:
        step, unit = labels.mask.any(-1).nonzero(as_tuple=True)  # MASK: a unit whose mask is empty decides nothing
        logits = self.agent.actor(self.agent.actor_input(labels.obs, step, unit))
        return self.agent.distribution(logits, labels.mask[step, unit]), labels.action[step, unit]


STUDENTS = {"masked": Flat, "conditional": Conditional, "items": Items, "team": Team}


@torch.no_grad()
def require_one_policy(student: Flat, envs: Envs) -> None:
    """After an edit to the student, `decisions` might train another policy than the one that acts."""
    student.agent.eval()
    action = student.act(envs, greedy=True)
    dist, action = student.decisions(Labels(envs.obs, envs.mask, action))
    student.agent.train()
    if (dist.log_prob(action) < dist.logits.amax(-1) - 1e-3).any():
        raise InputError(
            f"the student's Agent.act does not follow the logits of {type(student).__name__}.decisions in {__file__}: "
            "make your edit there too, or move it into the Agent's networks"
        )


def cross_entropy(dist: Any, action: Tensor, smoothing: float) -> Tensor:
    """The mean over the decisions that have a choice. `dist` is (decisions, len(nvec), max(nvec))."""
    num_legal = dist.mask.sum(-1)
    # MASK: smoothing goes to the legal actions only. An illegal one's log-probability is -inf.
    mean_legal_logprob = dist.logits.masked_fill(~dist.mask, 0.0).sum(-1) / num_legal
    losses = -(1 - smoothing) * dist.log_prob(action) - smoothing * mean_legal_logprob
    # MASK: a forced move has probability 1, so it adds nothing to the sum. Nor is it counted.
    return losses.sum() / (num_legal > 1).any(-1).sum().clamp(min=1)


def gae(steps: Step, rewards: Tensor, values: Tensor, next_values: Tensor, args: Args) -> Tensor:
    """All are (num_steps, num_envs). A time limit is `done` but not `terminated`, so it bootstraps."""
    deltas = rewards + args.gamma * next_values * ~steps.terminated - values
    decay = args.gamma * args.gae_lambda * ~steps.done
    advantages = deltas.clone()
    for t in reversed(range(len(deltas) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


def update(
    student: Flat, optimizer: torch.optim.Optimizer, teacher: Teacher, steps: Step, returns: Tensor, args: Args
) -> dict:
    """The actor learns from all the labels so far, and the critic from the last rollout, which is flattened."""
    for _ in range(args.num_updates):
        dist, action = student.decisions(teacher.sample(args.batch_size))
        imitation_loss = cross_entropy(dist, action, args.label_smoothing)

        mb_inds = torch.randint(len(returns), (args.batch_size,), device=returns.device)
        v_loss = 0.5 * ((student.value(steps.obs[mb_inds], steps.mask[mb_inds]) - returns[mb_inds]) ** 2).mean()

        optimizer.zero_grad()
        (imitation_loss + args.vf_coef * v_loss).backward()
        nn.utils.clip_grad_norm_(student.agent.parameters(), args.max_grad_norm)
        optimizer.step()
    return {
        "losses/imitation_loss": imitation_loss,
        "losses/value_loss": v_loss,
        "losses/entropy": dist.entropy().sum(-1).mean(),
    }


def train(args: Args) -> dict:
    """Trains, evaluates the student and the teacher, and returns what result.json holds."""
    args = args.with_student()  # which adds its module as `args.script`, and flags such as `hidden_sizes`
    with Run(args, needs_next_mask=args.form == "items") as run:  # the folder, envs, seeds and logs
        args, envs = run.args, run.envs  # with a checkpoint's network_flags; with the current `obs` and `mask`
        teacher = Teacher(run, args.buffer_size)  # which refuses any action that its mask forbids
        student = STUDENTS[args.form](args, envs)
        agent = student.agent.to(run.device)
        student.update_statistics(envs.obs, envs.mask)
        reward_scale = RewardScale(args.gamma, getattr(args, "norm_reward", False))
        optimizer = torch.optim.Adam(agent.parameters(), lr=args.learning_rate, fused=True)
        run.restore(agent=agent, optimizer=optimizer, reward_scale=reward_scale)  # what checkpoints hold

        while run.should_train():
            progress = envs.global_step / args.total_timesteps
            if args.anneal_lr:
                optimizer.param_groups[0]["lr"] = (1 - progress) * args.learning_rate
            beta = max(0.0, 1 - progress / max(args.teacher_fraction, 1e-9)) if args.dagger else 1.0

            rollout = []
            for _ in range(args.num_steps):
                label = teacher.label(envs) if teacher.is_live else None  # DAgger: whoever brought the env here
                action = label if label is not None and torch.rand(()) < beta else student.act(envs)
                rollout.append(envs.step(action))  # an env whose episode ends is reset
            steps = Step.stack(rollout)  # fields such as obs, mask, action and reward: (num_steps, num_envs, ...)
            reward_scale.update(steps)
            if len(teacher) == 0:  # MASK: every move so far was forced
                run.log({})
                continue

            with torch.no_grad():
                student.update_statistics(*teacher.sample(args.num_envs * args.num_steps)[:2])
                values = torch.stack([student.value(step.obs, step.mask) for step in rollout])
                next_values = torch.stack([student.value(step.next_obs, step.next_mask) for step in rollout])
                advantages = gae(steps, reward_scale(steps.reward), values, next_values, args)[steps.valid]
                returns = values[steps.valid] + advantages  # `valid` leaves out a vector env's resets, and flattens

            metrics = update(student, optimizer, teacher, steps.select(steps.valid), returns, args)
            require_one_policy(student, envs)
            metrics["losses/explained_variance"] = 1 - advantages.var(correction=0) / returns.var(correction=0)
            metrics["charts/learning_rate"] = optimizer.param_groups[0]["lr"]
            run.log(metrics)  # also evaluates and saves, when either is due
        return run.finish(teacher.scores)  # MASK: the evaluation goes through `agent.act`, so it is masked too


if __name__ == "__main__":
    train(Args.from_command_line(__doc__))
