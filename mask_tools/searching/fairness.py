"""Finds out by random play whether a search in copies of an env would be honest and right.

A copy holds all of the env's state. If the mover cannot see all of it, a search would cheat and report a fine score.
"""

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from itertools import cycle
from typing import Any

import numpy as np

from mask_tools.errors import InputError
from mask_tools.reading.places import attribute
from mask_tools.searching.copies import generators_in
from mask_tools.searching.positions import Position, inner_env, is_plain_spiel, position_in
from mask_tools.stepping.envs import TRAINING, Envs
from mask_tools.stepping.making import global_generators_kept, seed_globals

RESETS = 300  # among which to find pairs that begin alike
MOST_ENVS = 16  # so that each is reset often, since it may take its secrets from a list
FEWEST_PAIRS = 5
MOST_PAIRS = 60
MOST_MOVES = 100  # of one episode
COPIED_EPISODES = 5
INSTEAD = "Use extras/ppo_selfplay_mask.py for a game, or ppo_mask.py for one player"
UNTRUE = (
    f"If it draws random numbers as it steps, it has chance, which a search cannot take. {INSTEAD}. If not, give it a "
    "clone() method that returns an env in the same state, which shares nothing that a step or a reset changes"
)


def require_searchable_run(envs: Envs) -> None:
    if envs.batched or envs.args.async_envs:
        raise InputError("a search copies one env at a time, so it takes neither a batched env nor --async-envs")
    if len(envs.nvec) > 1:
        raise InputError(f"a search needs Discrete actions, not {envs.action_space}. {INSTEAD}")
    require_searchable([inner_env(stepper.env) for stepper in envs.steppers[:MOST_ENVS]], envs.form, envs.args)
    envs.restart([envs.args.seed, envs.global_step, TRAINING])


def require_searchable(envs: Sequence[Any], form: Any, args: Any) -> None:
    """Resets and plays `envs`. There are several, since an env may draw what it hides when it is built."""
    for declared, what in ("hidden_moves", "hidden information"), ("has_chance", "chance"):
        if attribute(envs[0], declared):
            raise InputError(f"this game has {what}, which a search in copies of it would see or foresee. {INSTEAD}")
    if is_plain_spiel(envs[0]):  # whose declarations and copies are exact
        return

    rng = np.random.default_rng(0)
    alike = defaultdict(list)
    with global_generators_kept():
        for seed, env in zip(range(RESETS), cycle(envs)):
            seed_globals(seed)
            start = position_in(env, form, args.end_on_empty_mask).restart(seed)
            if seed < COPIED_EPISODES:
                require_true_copies(start, rng)
            else:
                start.detach()
                alike[seen(start)].append(start)
        groups = [rng.permutation(np.array(group)) for group in alike.values()]
        pairs = [pair for group in groups for pair in zip(group[::2], group[1::2])]
        for number, index in enumerate(rng.permutation(len(pairs))[:MOST_PAIRS]):
            require_nothing_unseen(pairs[index], rng, changes_a_move=number % 2 == 1)
    if len(pairs) < FEWEST_PAIRS and not args.perfect_information:
        raise InputError(
            f"hardly any of {RESETS} episodes began alike, so it cannot be tested whether the env holds anything that "
            "its observation does not show, such as cards to come. A search would see that, and cheat. If the "
            f"observation shows the whole state, add --perfect-information. Otherwise: {INSTEAD}"
        )


def seen(position: Position) -> tuple[Any, ...]:
    view = () if position.terminated else (position.player, position.obs.tobytes(), position.mask.tobytes())
    return *view, *position.reward, position.done


def random_move(position: Position, rng: np.random.Generator) -> int:
    return int(rng.choice(np.flatnonzero(position.mask)))


def require_nothing_unseen(pair: Sequence[Position], rng: np.random.Generator, changes_a_move: bool) -> None:
    """What a player has seen and done must settle what its move leads to.

    The second episode repeats the moves of the first where it can. One changed move shows whether moves are secret.
    """
    outcomes: dict[tuple[Any, ...], tuple[Any, ...]] = {}
    moves: dict[int, int] = {}  # by their number
    for position in pair:
        histories: dict[int, tuple[Any, ...]] = defaultdict(tuple)  # by player
        while not position.done and position.length < MOST_MOVES:
            if position.length not in moves or not position.mask[moves[position.length]]:
                moves[position.length] = random_move(position, rng)
            mover, move = position.player, moves[position.length]
            histories[mover] += (position.obs.tobytes(), position.mask.tobytes(), move)
            position.play(move)
            if outcomes.setdefault(histories[mover], seen(position)) != seen(position):
                raise InputError(
                    f"in two episodes, player {mover} saw and did the same, but move {position.length} had different "
                    f"outcomes. So the env has chance or hidden state, with which a search would cheat. {INSTEAD}"
                )
        if changes_a_move:
            del moves[rng.choice(list(moves))]


def require_true_copies(position: Position, rng: np.random.Generator) -> None:
    """The env and a chain of its copies must play the same episode, whatever other copies do."""
    twin, other = copy(position), copy(position)
    twin.detach()
    other.detach()
    moves, views = [], []
    while not position.done and position.length < MOST_MOVES:
        moves.append(random_move(position, rng))
        position.play(moves[-1])
        views.append(seen(position))
    other.restart(RESETS)
    for generator in generators_in(twin.env):  # a clone() may have kept the env's, deep inside
        generator.random()
    for move, view in zip(moves, views):
        try:
            twin.after(random_move(twin, rng))
            twin = twin.after(move)
        except Exception as error:
            raise InputError(f"a copy of the env failed with {error!r}, where the env did not. {UNTRUE}") from error
        if seen(twin) != view:
            raise InputError(f"at move {twin.length}, a copy of the env played otherwise than the env. {UNTRUE}")
