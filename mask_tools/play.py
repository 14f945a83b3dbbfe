"""A match in a PettingZoo AEC game, with the seats rotated. The results are the first player's.

    python -m mask_tools.play --env-id envs:CardsAEC-v0 --players human envs.bots:shed_lowest
    python -m mask_tools.play --env-id classic/connect_four-v3 --players dqn_mask:runs/first envs.bots:win_or_block

A player is random, human, module:function, or a saved run as MODULE:RUN_DIR.
"""

import secrets
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from pettingzoo import AECEnv
from scipy.stats import binomtest

from mask_tools.adapters.players import Player, PlayError, Policy, Seat
from mask_tools.errors import run_program
from mask_tools.evaluating.games import teams_in
from mask_tools.human import Human
from mask_tools.runs.flags import env_keywords
from mask_tools.stepping.making import make_env, seed_globals, wrap

OUTCOMES = ("win", "draw", "loss")
TRIAL_GAMES = 30  # of random play, which show who is whose teammate


@dataclass
class Args:
    env_id: str  # PettingZoo AEC id, module:Id, module:Class or module:factory
    players: tuple[str, ...]  # one for each seat; or two, and the second takes all the other seats
    games: int = 240  # number of games; the first player moves one seat on after each
    seed: int | None = None  # the same seed gives the same match (None: 1, or new deals for a human)
    sample: bool = False  # saved runs draw their actions; by default each plays as it did best in its evaluation
    greedy: bool = False  # saved runs take their likeliest actions
    simulations: int = 200  # search simulations per move of a run of alphazero_mask.py (0: its network alone)
    random_moves: int = 0  # open each game with this many random moves, so that deterministic players meet variety
    max_moves: int = 10_000  # cut a game here, and judge it by the returns so far
    render: bool = False  # show a human the game's own text rendering, which may include hidden cards
    env_kwargs: str = "{}"  # keywords for the env, as JSON
    env_wrapper: tuple[str, ...] = ()  # module:Name, applied in order; keywords follow as JSON
    mask_source: str = "auto"  # auto, none, method:NAME, obs:KEY, info:KEY or attr:NAME
    mask_indices: bool = False  # the game lists its legal action numbers; a run trained with this flag implies it


class Game(NamedTuple):
    seat: Any  # the first player's agent
    outcome: str  # for the first player: win, draw or loss
    total: float  # the first player's return
    moves: str  # everyone's, to tell whether two games were the same
    cut: bool


@dataclass
class Results:
    """The first player's games in a match. An outcome is "win", "draw" or "loss", and `str` gives a table."""

    games: list[Game]

    def count(self, outcome: str) -> int:
        return [game.outcome for game in self.games].count(outcome)

    def rate(self, outcome: str) -> float:
        return self.count(outcome) / len(self.games)

    def interval(self, outcome: str) -> tuple[float, float]:
        """Wilson's 95% interval for that rate. Unlike the normal approximation, it holds up near 0 and 1."""
        return binomtest(self.count(outcome), len(self.games)).proportion_ci(method="wilson")

    def by_seat(self) -> dict[Any, "Results"]:
        seats = dict.fromkeys(game.seat for game in self.games)
        return {seat: Results([game for game in self.games if game.seat == seat]) for seat in seats}

    def cells(self) -> list[str]:
        cells = [str(len(self.games))]
        for outcome in OUTCOMES:
            low, high = self.interval(outcome)
            cells.append(f"{self.count(outcome)} = {self.rate(outcome):.1%} ({100 * low:.1f}-{100 * high:.1f})")
        return [*cells, f"{np.mean([game.total for game in self.games]):.3f}"]

    def __str__(self) -> str:
        if not self.games:
            return "No game was finished."
        seats = self.by_seat()
        rows = [["seat", "games", "wins (95% interval)", "draws", "losses", "mean return"], ["all", *self.cells()]]
        rows += [[str(seat), *results.cells()] for seat, results in seats.items()]
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        cut = sum(game.cut for game in self.games)
        if cut:
            lines.append(f"note: {cut} games were cut at --max-moves, and judged by the returns so far")
        if len(self.games) > 2 * len(seats) and len(set(self.games)) == len(seats):
            lines.append("note: each seat's games were all the same, so this says little: try --random-moves 2")
        return "\n".join(lines)


def outcome_for(agent: Any, returns: dict[Any, float], team: Sequence[Any]) -> str:
    """As in the scripts' evaluation, to win is to earn more than all who are not in the agent's team."""
    best_other = max((total for other, total in returns.items() if other not in team), default=0.0)
    if returns[agent] == best_other:
        return "draw"
    return "win" if returns[agent] > best_other else "loss"


def play_game(
    game: AECEnv, table: dict[Any, Player], rng: np.random.Generator, random_moves: int, max_moves: int
) -> tuple[dict[Any, float], list[Any]]:
    """Each agent's return, and the moves. The game has been reset, and `table` has a player for each agent."""
    humans = {agent: player.policy for agent, player in table.items() if isinstance(player.policy, Human)}
    for agent, human in humans.items():
        human.sit_down(table[agent].seat)
    for player in table.values():
        player.reset(rng)
    returns = dict.fromkeys(table, 0.0)
    waiting = set()  # those whose last move awaits its outcome
    moves: list[Any] = []
    while game.agents:
        agent = game.agent_selection
        obs, reward, terminated, truncated, info = game.last()
        if terminated or truncated:
            returns[agent] += np.asarray(reward).item()
            waiting.discard(agent)
            if agent in humans:
                humans[agent].show(obs)
            game.step(None)
            continue
        if len(moves) == max_moves:
            for other in game.agents:  # what `last` would give each at its next turn
                returns[other] += np.asarray(game._cumulative_rewards[other]).item()
            break
        returns[agent] += np.asarray(reward).item()
        waiting.add(agent)
        seat = table[agent].seat
        if len(moves) < random_moves:
            action = seat.random_action(obs, seat.read_mask(obs, info), rng)
        else:
            action = table[agent].move(obs, info)
        for human in humans.values():
            human.see_move(agent, action)
        moves.append(action)
        game.step(action)
    if not waiting <= set(game.agents):
        raise PlayError("a player left env.agents before its last turn, so its last reward would be lost")
    if not np.isfinite(list(returns.values())).all():
        raise PlayError(f"the returns are not all finite: {returns}")
    return returns, moves


def find_teams(game: AECEnv, seats: list[Seat], max_moves: int) -> dict[Any, list[Any]]:
    """For each agent, those that earn the same as it in every game of random play, itself among them."""
    agents = [seat.agent for seat in seats]
    if len(agents) == 2:
        return {agent: [agent] for agent in agents}
    rng = np.random.default_rng(0)
    table = {seat.agent: Player("random", seat, None, 0) for seat in seats}
    returns = []
    for seed in range(TRIAL_GAMES):
        game.reset(seed=seed)
        returns.append(list(play_game(game, table, rng, 0, max_moves)[0].values()))
    return {agent: [agents[seat] for seat in team] for agent, team in zip(agents, teams_in(np.array(returns)))}


def match(
    game: AECEnv,
    players: Sequence[str | Policy],
    games: int = Args.games,
    seed: int = 1,
    *,
    sample: bool | None = None,
    simulations: int = Args.simulations,
    random_moves: int = 0,
    max_moves: int = Args.max_moves,
    render: bool = False,
    mask_source: str = "auto",
    mask_indices: bool = False,
) -> Results:
    """The first player's results. A player is a name as on the command line, or a `policy(obs, mask)`."""
    if not isinstance(game, AECEnv) or len(game.possible_agents) < 2:
        raise PlayError(f"a match needs one PettingZoo AEC game for two or more, not {game}")
    seats = [Seat(game, agent, mask_source) for agent in game.possible_agents]
    if len(players) not in (2, len(seats)):
        raise PlayError(f"give two players, or one for each of the game's {len(seats)} seats, not {len(players)}")
    if min(games, max_moves) < 1 or min(seed, random_moves, simulations) < 0:
        raise PlayError("--games and --max-moves must be at least 1, and the other numbers at least 0")
    lineup = [*players, *[players[-1]] * (len(seats) - len(players))]
    if lineup.count("human") > 1:
        raise PlayError("only one seat can be a human's, or each would see the other's cards: name human first, once")
    has_human = "human" in lineup
    lineup = [Human(game, render) if player == "human" else player for player in lineup]
    tables = [
        {seat.agent: Player(player, seat, sample, simulations) for player, seat in zip(lineup, order)}
        for order in (seats[first:] + seats[:first] for first in range(len(seats)))
    ]
    if mask_indices or any(player.takes_lists for player in tables[0].values()):
        for seat in seats:
            seat.expect_lists()

    teams = find_teams(game, seats, max_moves)
    rng = np.random.default_rng(seed)
    results = Results([])
    for number in range(games):
        first = number % len(seats)
        agent = seats[first].agent
        # Each game has a deal of its own: the intervals need independent games, and a human would remember the cards.
        game.reset(seed=int(rng.integers(2**31)))
        try:
            returns, moves = play_game(game, tables[first], rng, random_moves, max_moves)
        except (EOFError, KeyboardInterrupt):
            if not has_human:
                raise
            print("\nThanks for playing. The unfinished game is not counted.")
            break
        outcomes = {other: outcome_for(other, returns, teams[other]) for other in returns}
        for other, player in tables[first].items():
            if isinstance(player.policy, Human):
                player.policy.see_result(outcomes[other], returns[other])
        results.games.append(Game(agent, outcomes[agent], returns[agent], str(moves), bool(game.agents)))
    return results


def main(args: Args) -> Results:
    if args.sample and args.greedy:
        raise PlayError("give --sample or --greedy, not both")
    seed = args.seed
    if seed is None:
        seed = secrets.randbits(31) if "human" in args.players else 1
    torch.set_num_threads(1)  # one observation at a time runs slower on more
    seed_globals(seed % 2**32)  # for games and players that draw from the global generators
    kwargs = env_keywords(args.env_kwargs) | ({"render_mode": "ansi"} if args.render else {})
    game = make_env(args.env_id, kwargs, num_envs=1, seed=seed)
    for wrapper in args.env_wrapper:
        game = wrap(game, wrapper)
    if args.render and "ansi" not in getattr(game, "metadata", {}).get("render_modes", ["ansi"]):
        raise PlayError(f"{args.env_id} has no text rendering of its own: leave out --render")
    sample = args.sample if args.sample or args.greedy else None
    names = ("simulations", "random_moves", "max_moves", "render", "mask_source", "mask_indices")
    with closing(game):
        results = match(game, args.players, args.games, seed, sample=sample, **{n: getattr(args, n) for n in names})
    print(f"{args.players[0]} against {', '.join(args.players[1:])}, seed {seed}\n{results}")
    return results


if __name__ == "__main__":
    run_program(main, Args, __doc__)
