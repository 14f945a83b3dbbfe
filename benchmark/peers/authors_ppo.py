"""The learner of Huang and Ontañón's logged runs on the 10x10 map, with a switch for each way in which ours departs.

    python -m benchmark.peers.authors_ppo --strategies naive --learners theirs+ratio ours-ratio-entropy --seeds 1

`theirs+ratio` is their learner with our ratio, and `ours-ratio` is ours, a PPO in CleanRL's style, with their
ratio. One departure has no switch: the observations' statistics move after each rollout, where theirs move at each
step. A state then has one input for a whole rollout, so the networks see each distinct state once, which saves time.
"""

import re
from functools import partial
from itertools import product
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
import tyro
from gymnasium.wrappers.utils import RunningMeanStd
from torch import Tensor, nn

from benchmark import store
from envs.microrts import MicrortsMiningEnv

Strategy = Literal["masking", "naive", "penalty"]
DEPARTURES = {"batches", "rates", "network", "inputs", "ratio", "entropy", "advantages", "vloss", "gradient", "limit"}
NVEC = [100, 6, 4, 4, 4, 4, 7, 100]
SHAPE = (10, 10, 27)
CLIP = 0.2
IN_USE = np.arange(100) < np.array(NVEC)[:, None]  # (8, 100): a row for each component, True up to its size


class Args(NamedTuple):
    strategy: Strategy = "masking"  # the penalty is -0.01, with no mask
    ours: frozenset[str] = frozenset()  # the departures to do our way
    seed: int = 1
    total_timesteps: int = 500_000


def network(outputs: int, gain: float, args: Args) -> nn.Module:
    if "network" not in args.ours:  # with torch's own initial weights
        convolutions = nn.Conv2d(27, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.Flatten()
        return nn.Sequential(*convolutions, nn.Linear(32 * 6 * 6, 128), nn.ReLU(), nn.Linear(128, outputs))
    first, second, last = nn.Linear(2700, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for layer, layer_gain in (first, 2**0.5), (second, 2**0.5), (last, gain):
        nn.init.orthogonal_(layer.weight, layer_gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(nn.Flatten(), first, nn.Tanh(), second, nn.Tanh(), last)


class States:
    """The distinct states of one rollout, numbered, with the network's input and the actor's logits for each."""

    def __init__(self, actor: nn.Module, statistics: RunningMeanStd, args: Args) -> None:
        self.actor = actor
        self.mean = statistics.mean
        # Theirs turns a rare 1 into a 10. Ours divides only by a deviation above 1, which a one-hot input never has.
        self.std = 1.0 if "inputs" in args.ours else np.sqrt(statistics.var + 1e-8)
        self.numbers: dict[bytes, int] = {}
        self.raw: list[np.ndarray] = []
        self.inputs: list[Tensor] = []
        self.logits: list[np.ndarray] = []

    @torch.no_grad()
    def number(self, obs: np.ndarray) -> int:
        number = self.numbers.setdefault(obs.tobytes(), len(self.raw))
        if number == len(self.raw):
            x = torch.as_tensor((obs - self.mean) / self.std).clamp(-10, 10).movedim(-1, 0)  # channels first
            self.raw.append(obs)
            self.inputs.append(x)
            self.logits.append(self.actor(x[None])[0].numpy())
        return number


def sample(logits: np.ndarray, mask: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The argmax of logits plus Gumbel noise."""
    scores = np.full(IN_USE.shape, -np.inf)
    scores[IN_USE] = np.where(mask, logits + rng.gumbel(size=len(logits)), -np.inf)
    return scores.argmax(-1)


class Step(NamedTuple):
    state: int
    mask: np.ndarray
    action: np.ndarray
    reward: float
    next_state: int
    ended: bool


class Player:
    """One env. It adds the return of each episode, without the penalties, to `returns`."""

    def __init__(self, r_invalid: float, returns: list[float]) -> None:
        self.env = MicrortsMiningEnv(10, r_invalid)
        self.returns = returns
        self.reset()

    def reset(self) -> None:
        self.obs, _ = self.env.reset()

    def play(self, steps: int, states: States, masked: bool, rng: np.random.Generator) -> list[Step]:
        played = []
        state = states.number(self.obs)
        for _ in range(steps):
            mask = self.env.action_masks() if masked else np.ones(sum(NVEC), bool)
            action = sample(states.logits[state], mask, rng)
            self.obs, reward, terminated, truncated, info = self.env.step(action)
            next_state = states.number(self.obs)
            played.append(Step(state, mask, action, reward, next_state, terminated or truncated))
            state = next_state
            if terminated or truncated:
                self.returns.append(info["unpenalised_return"])
                self.reset()
                state = states.number(self.obs)
        return played


def gae(steps: list[Step], values: list[float], args: Args) -> list[float]:
    """The advantages of one env's steps. `values` are those of the numbered states."""
    gamma, gae_lambda = (0.98, 0.95) if "rates" in args.ours else (0.99, 0.97)
    advantages = [0.0]
    for step in reversed(steps):
        bootstraps = not step.ended or "limit" in args.ours  # no run on this map mines out both piles
        delta = step.reward + gamma * values[step.next_state] * bootstraps - values[step.state]
        advantages.append(delta + gamma * gae_lambda * advantages[-1] * (not step.ended))
    return advantages[:0:-1]


def log_probs(logits: Tensor, masks: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """The log-probability of each component's choice, (batch_size, 8), and the whole action's mean entropy."""
    logprobs = torch.cat([part.log_softmax(-1) for part in logits.masked_fill(~masks, -1e8).split(NVEC, -1)], -1)
    starts = torch.tensor(np.cumsum([0, *NVEC[:-1]]))
    legal = torch.where(masks, logprobs, 0.0)  # the same entropy, and exp(-1e8) is slow
    return logprobs.gather(-1, actions + starts), -(legal.exp() * legal).sum(-1).mean()


def standardised(advantages: Tensor) -> Tensor:
    return (advantages - advantages.mean()) / (advantages.std() + 1e-10)


def actor_loss(logprobs: Tensor, old_logprobs: Tensor, entropy: Tensor, advantages: Tensor, args: Args) -> Tensor:
    logratio = logprobs - old_logprobs  # (batch_size, 8): they clip each component's ratio on its own
    if "ratio" in args.ours:
        logratio = logratio.sum(-1, keepdim=True)
    ratio = logratio.exp()
    advantages = advantages[:, None]
    loss = -torch.min(advantages * ratio, advantages * ratio.clamp(1 - CLIP, 1 + CLIP)).mean()
    if "entropy" in args.ours:
        return loss - 0.05 * entropy
    return loss + 0.01 * -(logprobs.exp() * logprobs).mean()  # of the sampled choices only, and added


def update(
    nets: nn.ModuleList, optimizer: torch.optim.Adam, states: States, rollouts: list[list[Step]], args: Args
) -> float:
    """Returns their KL estimate: the mean fall of a component's log-probability, on the last minibatch."""
    actor, critic = nets
    inputs = torch.stack(states.inputs)
    with torch.no_grad():
        state_values = critic(inputs).view(-1)
    steps = [step for rollout in rollouts for step in rollout]
    numbers = torch.tensor([step.state for step in steps])
    actions = torch.as_tensor(np.array([step.action for step in steps]))
    masks = torch.as_tensor(np.array([step.mask for step in steps]))
    if args.strategy == "naive":
        masks = torch.ones_like(masks)
    old_logprobs, _ = log_probs(torch.as_tensor(np.array(states.logits))[numbers], masks, actions)
    values = state_values[numbers]
    advantages = torch.tensor([gae(rollout, state_values.tolist(), args) for rollout in rollouts]).flatten()
    returns = values + advantages
    if "advantages" not in args.ours:
        advantages = standardised(advantages)

    for _ in range(4 if "batches" in args.ours else 10):
        for mb in torch.randperm(len(steps)).split(256):
            distinct, places = numbers[mb].unique(return_inverse=True)
            x = inputs[distinct]
            logprobs, entropy = log_probs(actor(x)[places], masks[mb], actions[mb])
            mb_advantages = standardised(advantages[mb]) if "advantages" in args.ours else advantages[mb]
            pg_loss = actor_loss(logprobs, old_logprobs[mb], entropy, mb_advantages, args)
            newvalue = critic(x).view(-1)[places]
            clipped = newvalue if "vloss" in args.ours else newvalue.clamp(values[mb] - CLIP, values[mb] + CLIP)
            v_loss = 0.5 * torch.max((newvalue - returns[mb]) ** 2, (clipped - returns[mb]) ** 2).mean()

            optimizer.zero_grad()
            if "gradient" in args.ours:
                (pg_loss + 0.5 * v_loss).backward()
                nn.utils.clip_grad_norm_(nets.parameters(), 0.5)
            else:  # Adam works on each weight alone, so one optimiser is the same as their two
                (pg_loss + v_loss).backward()
                nn.utils.clip_grad_norm_(actor.parameters(), 0.5)
                nn.utils.clip_grad_norm_(critic.parameters(), 0.5)
            optimizer.step()
    return (old_logprobs[mb] - logprobs).mean().item()


def train(args: Args) -> store.Row:
    """The mean return of the last 10 episodes, that of 20 more with no mask, and the mean KL of the run."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # a sharp policy has many tiny probabilities, on which a CPU is very slow
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    nets = nn.ModuleList([network(sum(NVEC), 0.01, args), network(1, 1.0, args)])
    learning_rate = 2e-3 if "rates" in args.ours else 3e-4
    optimizer = torch.optim.Adam(nets.parameters(), eps=1e-5 if "gradient" in args.ours else 1e-8, fused=True)
    num_envs, num_steps = (16, 64) if "batches" in args.ours else (1, 2048)
    returns: list[float] = []
    players = [Player(-0.01 if args.strategy == "penalty" else 0.0, returns) for _ in range(num_envs)]
    statistics = RunningMeanStd(shape=SHAPE, dtype=np.float32)
    statistics.update(players[0].obs[None].astype(np.float32))

    kls = []
    for global_step in range(0, args.total_timesteps, num_envs * num_steps):
        optimizer.param_groups[0]["lr"] = learning_rate * (1 - global_step / args.total_timesteps)
        if "batches" not in args.ours:  # each of their rollouts starts a new episode
            players[0].reset()
        states = States(nets[0], statistics, args)
        rollouts = [player.play(num_steps, states, args.strategy != "penalty", rng) for player in players]
        kls.append(update(nets, optimizer, states, rollouts, args))
        statistics.update(np.array([states.raw[step.state] for rollout in rollouts for step in rollout], np.float32))

    unmasked_returns: list[float] = []
    Player(0.0, unmasked_returns).play(20 * 200, States(nets[0], statistics, args), False, rng)
    figures = {"return": returns[-10:], "mask_removed": unmasked_returns, "kl": kls}
    return {name: f"{np.mean(values):.5g}" for name, values in figures.items()}


def done_our_way(learner: str) -> frozenset[str]:
    base, *changed = re.split("[+-]", learner)
    sign = "+" if base == "theirs" else "-"
    if base not in ("theirs", "ours") or not set(changed) <= DEPARTURES or sign.join([base, *changed]) != learner:
        raise SystemExit(f"error: a learner is like theirs+ratio or ours-ratio, with any of {sorted(DEPARTURES)}")
    return frozenset(changed if base == "theirs" else DEPARTURES - set(changed))


def main(
    strategies: tuple[Strategy, ...] = get_args(Strategy),
    learners: tuple[str, ...] = ("theirs", "ours", "ours-entropy"),
    seeds: tuple[int, ...] = (1, 2, 3, 4),
) -> None:
    switches = {learner: done_our_way(learner) for learner in learners}
    for seed, strategy, learner in product(seeds, strategies, learners):
        key = {"task": strategy, "learner": learner, "seed": seed}
        store.run_once(store.NEW / "departures.csv", key, partial(train, Args(strategy, switches[learner], seed)))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
