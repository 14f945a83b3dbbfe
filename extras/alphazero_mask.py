"""Gumbel AlphaZero with action masks: a tree search improves on the network, and the network learns from the search.

    python extras/alphazero_mask.py
    python extras/alphazero_mask.py --env-id mask_tools:OpenSpiel --env-kwargs '{"game": "connect_four"}'

It takes turn-based games and one-player puzzles in which nothing is hidden or left to chance. The method is that of
Danihelka et al., "Policy improvement by planning with Gumbel" (2022). `grep MASK:` lists where legality enters.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Space
from torch import Tensor, nn

sys.path.append(str(Path(__file__).parent.parent))  # finds mask_tools in a clone that is not installed

from mask_tools import ObsNorm, Policy, Position, ReplayBuffer, Run, SavedRun, SearchArgs, input_layer

C_VISIT = 50  # the paper's c_visit: Q-values weigh as if the best move had this many more visits


@dataclass
class Args(SearchArgs):  # SearchArgs has the flags for the env, wandb, checkpoints and evaluation
    algorithm = "alphazero_mask"  # names this script in its checkpoints
    # When a checkpoint is opened, these flags come from it, since they give its weights their meaning.
    network_flags = ("hidden_sizes", "cnn", "channels", "norm_obs")

    exp_name: str = Path(__file__).stem  # name of the experiment, part of the run's name
    env_id: str = "envs:TicTacToe-v0"  # PettingZoo AEC or Gymnasium id, module:Id, module:Class or module:factory
    total_timesteps: int = 60_000  # moves to train on, such as 1e6
    learning_rate: float = 3e-3  # of Adam
    anneal_lr: bool = True  # lower the learning rate linearly to zero
    num_envs: int = 256  # games played at once, whose leaves share one call of the network
    num_steps: int = 16  # moves of each game per rollout
    gamma: float = 0.99  # discount factor, for each move of any player
    td_lambda: float = 0.8  # weight of what followed a move, against the search's own value of it, in the value target
    buffer_size: int = 100_000  # positions in the replay buffer
    batch_size: int = 256  # positions per gradient step
    replay_ratio: float = 4.0  # how often a position is trained on, on average
    vf_coef: float = 1.0  # weight of the value loss
    opening_moves: int = 12  # half of the games open with up to this many random moves, for variety

    simulations: int = 16  # of the search for each move in training
    candidates: int = 16  # the most moves that it tries at the root, and at most half as many as the simulations
    q_scale: float = 0.04  # how far the search's values outweigh the network's logits; c_scale in the paper
    play_q_scale: float = 0.12  # the same in evaluation and matches, where the search has no need to explore

    hidden_sizes: tuple[int, ...] = (256, 256)  # layer widths
    cnn: Literal["auto", "none", "chw", "hwc"] = "auto"  # start with a convolution; auto: if the observation is 3-D
    channels: int = 48  # of that convolution
    norm_obs: bool = True  # centre and scale observations by their running statistics


class BoardLayer(nn.Module):
    """One convolution over every patch of 4 x 4 cells, and then a linear layer."""

    def __init__(self, shape: tuple[int, ...], args: Args) -> None:
        super().__init__()
        looks_hwc = abs(shape[0] - shape[1]) < abs(shape[1] - shape[2])  # a board is about square
        self.channel_axis = 3 if args.cnn == "hwc" or (args.cnn == "auto" and looks_hwc) else 1
        board = torch.zeros(1, *shape).movedim(self.channel_axis, 1)
        _, planes, height, width = board.shape
        stride = math.ceil(max(height, width) / 20)  # 1 for any board, and more for an image
        self.conv = nn.Conv2d(planes, args.channels, (min(height, 4), min(width, 4)), stride)
        self.linear = nn.Linear(self.conv(board).numel(), args.hidden_sizes[0])

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.conv(x.movedim(self.channel_axis, 1)).relu().flatten(1))


class Agent(nn.Module):
    def __init__(self, obs_space: Space, num_actions: int, num_players: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.num_players = num_players
        self.normalise = ObsNorm(obs_space, args.norm_obs)
        shape, width = obs_space.shape or (), args.hidden_sizes[0]
        is_board = len(shape) == 3 and args.cnn != "none"
        self.first = BoardLayer(shape, args) if is_board else input_layer(obs_space, width)
        # Observations may not show who moves, so each seat has an embedding. Seats count from 1, and 0 is unknown.
        self.seat = nn.Embedding.from_pretrained(torch.zeros(num_players + 1, width), freeze=False, padding_idx=0)
        self.body = nn.Sequential(nn.LayerNorm(width), nn.ReLU())
        for width, next_width in pairwise(args.hidden_sizes):
            self.body.extend([nn.Linear(width, next_width), nn.ReLU()])
        self.actor = nn.Linear(args.hidden_sizes[-1], num_actions)
        self.critic = nn.Linear(args.hidden_sizes[-1], num_players)
        for weight in [*self.actor.parameters(), *self.critic.parameters()]:
            nn.init.zeros_(weight)  # so that the first searches follow rewards, and no noise
        self.value_scale = nn.Buffer(torch.tensor(1.0))  # the root mean square of values, so that no unit matters

    def forward(self, obs: Tensor, mask: Tensor, seat: Tensor) -> tuple[Tensor, Tensor]:
        """Of raw observations: log-probabilities, and a value for each player, with the mover's first."""
        hidden = self.body(self.first(self.normalise(obs)) + self.seat(seat))
        logits = torch.where(mask, self.actor(hidden), -torch.inf)  # MASK: the prior of an illegal move is exactly 0
        return logits.log_softmax(-1), self.critic(hidden) * self.value_scale

    @torch.no_grad()
    def act(self, obs: Tensor, mask: Tensor, seat: Tensor) -> Tensor:
        """The moves (batch, 1) of the network alone. `load` and export act through this."""
        return self(obs, mask, seat)[0].argmax(-1, keepdim=True)

    def search(self, roots: list[Position], simulations: int) -> np.ndarray:
        """The moves (batch,) of a search without noise. Evaluation, matches and `policy.search` act through this."""
        args = replace(self.args, q_scale=self.args.play_q_scale)
        return Trees(self, roots, simulations, args).search(gumbel=np.zeros(1))

    @torch.no_grad()
    def evaluate(self, positions: list[Position]) -> tuple[np.ndarray, np.ndarray]:
        """Log-probabilities (batch, num_actions), and values (batch, num_players) with player 0's first."""
        player = np.array([position.player for position in positions])
        obs, mask = np.array([p.obs for p in positions]), np.array([p.mask for p in positions])
        logprobs, values = self(*(torch.from_numpy(x).to(self.value_scale.device) for x in (obs, mask, player + 1)))
        return logprobs.cpu().numpy(), rotated(values.cpu().numpy(), -player)


def rotated(values: np.ndarray, first: np.ndarray) -> np.ndarray:
    """Each row of `values` (batch, num_players), turned so that it begins with its entry `first` (batch,)."""
    num_players = values.shape[1]
    return np.take_along_axis(values, (first[:, None] + np.arange(num_players)) % num_players, 1)


@cache
def halving_schedule(candidates: int, simulations: int) -> list[int]:
    """For each simulation, how many visits the root's move that it tries has had so far.

    Each round shares its simulations evenly among the candidates, and then drops the worse half. For 4 candidates
    and 8 simulations that is [0, 0, 0, 0, 1, 1, 2, 2].
    """
    rounds = max(math.ceil(math.log2(candidates)), 1)
    schedule: list[int] = []
    visits = 0
    while len(schedule) < simulations:
        for _ in range(max(simulations // (rounds * candidates), 1)):
            schedule += [visits] * candidates
            visits += 1
        if candidates > 2:
            candidates = max(candidates // 2, 2)
    return schedule[:simulations]


class Trees:
    """A search tree for each game, all grown in lockstep. Node 0 is the root, and simulation k may add node k."""

    def __init__(self, agent: Agent, roots: list[Position], simulations: int, args: Args) -> None:
        self.agent, self.simulations, self.args = agent, simulations, args
        self.games = np.arange(len(roots))
        nodes, num_actions = (len(roots), simulations + 1), len(roots[0].mask)
        self.positions: list[list[Position]] = []  # by node, then by game
        self.logprobs = np.zeros((*nodes, num_actions), np.float32)  # the prior, which is -inf where illegal
        self.child = np.zeros((*nodes, num_actions), np.int32)  # where each move leads, or 0 if it has not been tried
        self.player = np.zeros(nodes, np.int64)
        self.done = np.zeros(nodes, bool)
        self.value = np.zeros((*nodes, agent.num_players))  # the network's
        # These three belong to the move that leads to the node. So the root has no visits, like an untried move.
        self.reward = np.zeros_like(self.value)
        self.total = np.zeros_like(self.value)  # the sum of the returns of its visits
        self.visits = np.zeros(nodes, np.int64)
        self.add_nodes(roots)

    def add_nodes(self, positions: list[Position]) -> None:
        node = len(self.positions)
        self.positions.append(positions)
        self.logprobs[:, node], self.value[:, node] = self.agent.evaluate(positions)  # one call for all the games
        self.value[[position.terminated for position in positions], node] = 0  # a time limit keeps its value
        self.reward[:, node] = [position.reward for position in positions]
        self.player[:, node] = [position.player for position in positions]
        self.done[:, node] = [position.done for position in positions]

    def improved_logits(self, games: np.ndarray, node: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """The paper's logits + sigma(completed Q) for the mover, and the visits. Both are (len(games), num_actions)."""
        logprobs, child, player = self.logprobs[games, node], self.child[games, node], self.player[games, node]
        visits = self.visits[games[:, None], child]
        q = self.total[games[:, None], child, player[:, None]] / np.maximum(visits, 1)
        # MASK: an untried move's Q is completed with a mix of the network's value and the Q of the tried moves, each
        # by its prior. Only legal moves are ever tried, so no illegal one has a say in it.
        weights = np.where(visits > 0, np.exp(logprobs) + 1e-12, 0.0)
        tried_q = (weights * q).sum(1) / np.maximum(weights.sum(1), 1e-12)
        mixed = (self.value[games, node, player] + visits.sum(1) * tried_q) / (1 + visits.sum(1))
        q = np.where(visits > 0, q, mixed[:, None]) / self.agent.value_scale.item()
        return logprobs + self.args.q_scale * (C_VISIT + visits.max(1, keepdims=True)) * q, visits  # -inf stays -inf

    def policy(self, games: np.ndarray, node: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """The improved policy, and the visits. At the root it is the target that the network learns."""
        logits, visits = self.improved_logits(games, node)
        weights = np.exp(logits - logits.max(1, keepdims=True))  # MASK: exp(-inf) gives an illegal move exactly 0
        return weights / weights.sum(1, keepdims=True), visits

    def simulate(self, action: np.ndarray) -> None:
        """Each game goes down from its root by `action` to a new node or an ending, and passes that value back up."""
        leaves = list(self.positions[0])  # a game that adds no node leaves its root here, which nothing links to
        games, node = self.games, np.zeros_like(self.games)  # those still on their way down
        last = np.zeros_like(self.games)
        path = []
        while len(games):
            is_new = self.child[games, node, action] == 0
            for game, parent, move in np.stack([games, node, action], 1)[is_new].tolist():
                leaves[game] = self.positions[parent][game].after(move)
            self.child[games[is_new], node[is_new], action[is_new]] = len(self.positions)
            node = self.child[games, node, action]
            last[games] = node
            path.append((games, node))
            goes_on = ~is_new & ~self.done[games, node]
            games, node = games[goes_on], node[goes_on]
            # Below the root, try the move whose share of the visits lags furthest behind the improved policy.
            policy, visits = self.policy(games, node)
            lag = policy - visits / (1 + visits.sum(1, keepdims=True))
            action = np.where(policy > 0, lag, -np.inf).argmax(1)  # MASK: an illegal move never lags
        self.add_nodes(leaves)

        returns = self.value[self.games, last]  # one for each player, so it does not matter who moves when
        for games, node in reversed(path):
            returns[games] = self.reward[games, node] + self.args.gamma * returns[games]
            self.total[games, node] += returns[games]
            self.visits[games, node] += 1

    def search(self, gumbel: np.ndarray) -> np.ndarray:
        """Runs all simulations, and gives each game's move. With Gumbel noise, that samples the improved policy."""
        most = max(min(self.args.candidates, self.simulations // 2), 1)  # so that some are left for looking deeper
        # MASK: there are no more candidates than legal moves, and an illegal move's score is -inf, whatever its noise.
        candidates = np.isfinite(self.logprobs[:, 0]).sum(1).clip(1, most)
        schedules = np.array([halving_schedule(count, self.simulations) for count in candidates.tolist()])
        for required in schedules.T:  # a move that was dropped falls behind in visits, so it never matches again
            logits, visits = self.improved_logits(self.games, 0)
            self.simulate(np.where(visits == required[:, None], gumbel + logits, -np.inf).argmax(1))
        logits, visits = self.improved_logits(self.games, 0)
        return np.where(visits == visits.max(1, keepdims=True), gumbel + logits, -np.inf).argmax(1)


class Move(NamedTuple):
    """What the search made of one position of each game. Each field is (num_envs, ...)."""

    obs: np.ndarray
    mask: np.ndarray
    player: np.ndarray
    policy: np.ndarray
    q: np.ndarray  # of the search's move, for each player
    reward: np.ndarray  # of that move, for each player
    goes_on: np.ndarray  # that move was played, and did not end the game


def play_move(agent: Agent, roots: list[Position], args: Args) -> tuple[np.ndarray, Move]:
    trees = Trees(agent, roots, args.simulations, args)
    obs, mask = np.array([root.obs for root in roots]), np.array([root.mask for root in roots])
    best = trees.search(gumbel=-torch.empty(mask.shape).exponential_().log().numpy())
    policy, _ = trees.policy(trees.games, 0)
    chosen = (trees.games, trees.child[trees.games, 0, best])  # an index: the node that each best move leads to
    q = trees.total[chosen] / trees.visits[chosen][:, None]

    opening = np.linspace(-args.opening_moves, args.opening_moves, len(roots))  # random moves, for half of the envs
    at_random = (torch.rand(mask.shape).numpy() + mask).argmax(1)  # MASK: uniform over the legal moves
    action = np.where([root.length for root in roots] < opening, at_random, best)
    goes_on = (action == best) & ~trees.done[chosen]
    return action, Move(obs, mask, trees.player[:, 0], policy.astype(np.float32), q, trees.reward[chosen], goes_on)


def value_targets(rollout: list[Move], args: Args) -> np.ndarray:
    """TD(lambda) over the search's values, (num_steps * num_envs, num_players), with the mover's first."""
    targets = [rollout[-1].q]
    for move in reversed(rollout[:-1]):
        followed = move.reward + args.gamma * targets[0]
        mixed = (1 - args.td_lambda) * move.q + args.td_lambda * followed
        targets.insert(0, np.where(move.goes_on[:, None], mixed, move.q))
    return np.concatenate([rotated(target, move.player) for target, move in zip(targets, rollout)], dtype=np.float32)


def update(agent: Agent, optimizer: torch.optim.Optimizer, batch: list[Tensor], args: Args) -> dict:
    """One gradient step."""
    obs, mask, player, policy, target = batch
    is_told = torch.rand(len(player), device=player.device) < 0.75  # so that it can also play without its seat
    logprobs, values = agent(obs, mask, (player + 1) * is_told)
    logprobs = torch.where(mask, logprobs, 0.0)  # MASK: an illegal move adds 0 * 0, not 0 * -inf = NaN
    policy_loss = -(policy * logprobs).sum(-1).mean()
    value_loss = ((values - target) / agent.value_scale).square().mean()

    optimizer.zero_grad()
    (policy_loss + args.vf_coef * value_loss).backward()
    optimizer.step()
    entropy = -(logprobs.exp() * logprobs).sum(-1).mean()
    return {"losses/policy_loss": policy_loss, "losses/value_loss": value_loss, "losses/entropy": entropy}


def train(args: Args) -> dict:
    """Trains, evaluates, and returns what result.json holds."""
    with Run(args) as run:  # the folder, envs, seeds and logs. It refuses an env in which a search could peek
        args = run.args  # with a checkpoint's network_flags
        envs = run.envs
        agent = Agent(envs.obs_space, envs.nvec[0], envs.num_players, args).to(run.device)
        agent.normalise.update(envs.obs)
        optimizer = torch.optim.Adam(agent.parameters(), lr=args.learning_rate, fused=True)
        rb = ReplayBuffer(args.buffer_size, run, has_next_obs=False)
        run.restore(agent=agent, optimizer=optimizer, replay=rb)  # what checkpoints hold, loaded on a resume

        while run.should_train():
            if args.anneal_lr:
                optimizer.param_groups[0]["lr"] = (1 - envs.global_step / args.total_timesteps) * args.learning_rate

            rollout = []
            for _ in range(args.num_steps):
                action, move = play_move(agent, Position.of(envs), args)  # in copies of the envs
                envs.step(torch.from_numpy(action[:, None]))
                rollout.append(move)
            obs, mask, player, policy, *_ = (torch.from_numpy(np.concatenate(field)) for field in zip(*rollout))
            target = torch.from_numpy(value_targets(rollout, args))
            rb.add(obs, mask, player, policy, target)

            agent.normalise.update(obs)
            weight = max(len(target) / envs.global_step, 0.05)  # a mean of the rollouts, and later of the recent ones
            agent.value_scale.lerp_(target.square().mean().sqrt().clamp(min=1e-8).to(run.device), weight)
            for _ in range(math.ceil(args.replay_ratio * len(target) / args.batch_size)):
                metrics = update(agent, optimizer, rb.sample(args.batch_size), args)

            metrics["charts/learning_rate"] = optimizer.param_groups[0]["lr"]
            metrics["masks/legal_share"] = mask.float().mean()
            run.log(metrics)  # also evaluates and saves, when either is due
        return run.finish()


def load(run_dir: str | Path, env: Any = None, best: bool = False) -> Policy:
    """`policy(obs, mask)` plays by the network alone, and `policy.search(env, simulations=200)` by the search."""
    saved = SavedRun(Args, run_dir, env, best)
    return saved.policy(Agent(saved.obs_space, saved.nvec[0], saved.num_players, saved.args))


def load_agent(run_dir: str | Path, env: Any = None, best: bool = False) -> tuple[Agent, Callable, Args]:
    """Returns the trained agent, a function from the env's observation to its input array, and its training flags."""
    policy = load(run_dir, env, best)
    return policy.agent, policy.observations, policy.args


if __name__ == "__main__":
    train(Args.from_command_line(__doc__))
