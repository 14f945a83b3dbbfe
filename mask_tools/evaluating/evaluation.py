"""Evaluates an agent, and chooses whether it is best played greedily or by sampling."""

from contextlib import nullcontext
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from mask_tools.evaluating.episodes import Arena, Plays, Scores, rank_of, summarise
from mask_tools.evaluating.games import AtRandom, find_teams, is_clearly_positive, play_each_seat, summarise_games
from mask_tools.evaluating.opponent import Opponent
from mask_tools.evaluating.player import Player, Searcher, Unmasked, can_sample, in_eval_mode
from mask_tools.evaluating.ranges import RangeWatch
from mask_tools.runs.args import RunArgs
from mask_tools.stepping.envs import Envs
from mask_tools.stepping.making import global_generators_kept
from mask_tools.stepping.stepper import Episode


class Evaluation(NamedTuple):
    scores: Scores
    rank: list[float]  # of the headline, by `rank_of`
    greedy: bool  # how the headline was played, and how `load` plays
    needs_seat: bool  # in a game, the agent plays clearly worse if it is not told its seat


class Evaluator:
    def __init__(self, args: RunArgs, extremes: list[float], opponent: Opponent | None) -> None:
        self.args = args
        self.opponent = opponent
        self.simulations: int = getattr(args, "eval_simulations", 0)
        self.extremes = extremes  # the lowest and the highest return of training, once it has any
        self.arenas: dict[Envs, Arena] = {}
        self.teams: list[list[int]] = []
        self.snapshot: Any = None  # in a game, the agent at the last evaluation

    def note(self, episodes: list[Episode]) -> None:
        """Takes in episodes of training."""
        if returns := [*self.extremes, *(episode["return"] for episode in episodes)]:
            self.extremes = [min(returns), max(returns)]

    def take_snapshot(self, agent: Any, envs: Envs) -> None:
        if envs.num_players > 1:
            self.snapshot = deepcopy(agent).eval()

    def arena(self, envs: Envs) -> Arena:
        if envs not in self.arenas:
            self.arenas[envs] = Arena(envs)
        return self.arenas[envs]

    def __call__(self, agent: Any, envs: Envs, during_training: bool) -> Evaluation:
        if not self.args.eval_episodes:
            return Evaluation(summarise([], (), "eval"), [], greedy=True, needs_seat=False)
        watch = RangeWatch(agent).attached() if self.args.eval_only else nullcontext()  # only then may the env differ
        with global_generators_kept(), in_eval_mode(agent), watch:
            arena = self.arena(envs)
            if envs.num_players == 1:
                evaluation = self.alone(agent, arena)
            else:
                evaluation = self.in_a_game(agent, arena)
                if during_training:
                    evaluation.scores.update(self.against_snapshot(agent, arena))
        if cut := evaluation.scores["eval_episodes_cut"]:
            print(f"no mean return: {cut} evaluation episodes were cut at --eval-max-steps {self.args.eval_max_steps}")
        return evaluation

    def styles(self, agent: Any) -> list[bool]:
        """The values of `greedy` to evaluate."""
        return [True, False] if can_sample(agent) else [True]

    def alone(self, agent: Any, arena: Arena) -> Evaluation:
        form = arena.envs.form
        played = {greedy: arena.play(Player(agent, form, greedy)) for greedy in self.styles(agent)}
        greedy = self.better_style(played)
        headline, scores = played[greedy], by_style(played)
        if self.simulations:
            scores |= summarise(headline, self.args.log_info, "eval_network")
            headline = arena.play(Searcher(agent, form, self.simulations))
        scores = summarise(headline, self.args.log_info, "eval") | scores
        if self.args.eval_unmasked:
            player = Unmasked(agent, form)
            scores |= summarise(arena.play(player, unmasked=True), self.args.log_info, "eval_unmasked")
            scores["eval_unmasked_illegal_rate"] = float(np.mean(player.was_illegal))
        return Evaluation(scores, rank_of(headline), greedy, needs_seat=False)

    def better_style(self, played: dict[bool, list[Episode]]) -> bool:
        """Greedy, unless sampling leads by more than three lucky episodes explain: it may have missed a rare loss."""
        if False not in played or self.args.eval_sample:
            return False not in played
        returns = [*self.extremes, *(episode["return"] for episodes in played.values() for episode in episodes)]
        luck = 3 * (max(returns) - min(returns)) / max(len(played[True]), 100)
        never_stalls, mean = rank_of(played[True])
        return [never_stalls, mean + luck] >= rank_of(played[False])

    def in_a_game(self, agent: Any, arena: Arena) -> Evaluation:
        """The headline is against --eval-opponent, or else against random play."""
        self.teams = self.teams or find_teams(arena)
        form = arena.envs.form

        def games(player: Plays, opponent: Plays) -> list[Episode]:
            return play_each_seat(arena, player, opponent, self.teams)

        played = {greedy: games(Player(agent, form, greedy), AtRandom()) for greedy in self.styles(agent)}
        greedy = self.better_style(played)
        has_opponents = any(len(team) < len(self.teams) for team in self.teams)
        if has_opponents and can_sample(agent) and not self.args.eval_sample:
            # Random play cannot exploit a predictable policy. So greedy play must hold its own against the mixed one.
            duels = games(Player(agent, form, greedy=True), Player(agent, form, greedy=False))
            outcomes = [game["win_rate"] - game["loss_rate"] for game in duels]
            greedy = min(outcomes) >= 0 or is_clearly_positive(outcomes)
        blind = games(Player(agent, form, greedy, knows_seat=False), AtRandom())
        needs_seat = is_clearly_positive(
            [told["return"] - not_told["return"] for told, not_told in zip(played[greedy], blind)]
        )
        headline, scores = played[greedy], by_style(played)
        if self.opponent:
            scores = summarise_games(headline, self.args.log_info, "eval_random")
            headline = games(Player(agent, form, greedy), self.opponent)
        if self.simulations:
            scores |= summarise_games(headline, self.args.log_info, "eval_network")
            headline = games(Searcher(agent, form, self.simulations), self.opponent or AtRandom())
        scores = summarise_games(headline, self.args.log_info, "eval") | scores
        return Evaluation(scores, rank_of(headline), greedy, needs_seat)

    def against_snapshot(self, agent: Any, arena: Arena) -> Scores:
        """Both sample, or explore a little, since two greedy players would repeat one game."""
        share = 0.0 if can_sample(agent) else 0.1
        new, old = (AtRandom(Player(one, arena.envs.form, greedy=False), share) for one in (agent, self.snapshot))
        games = play_each_seat(arena, new, old, self.teams)
        self.take_snapshot(agent, arena.envs)
        return summarise_games(games, self.args.log_info, "eval_snapshot")


def by_style(played: dict[bool, list[Episode]]) -> Scores:
    """The mean return of each, if there are two."""
    names = {True: "eval_greedy_return_mean", False: "eval_sampled_return_mean"}
    means = {names[greedy]: summarise(episodes, (), "eval")["eval_return_mean"] for greedy, episodes in played.items()}
    return means if len(played) == 2 else {}
