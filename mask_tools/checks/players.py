"""Notices players who take turns in one Gymnasium env, and works out HotSeat's options."""

import shlex
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise

import numpy as np

from mask_tools.adapters.hot_seat import as_label
from mask_tools.checks.places import State, is_private, keys, layers, name_words, sources
from mask_tools.checks.plan import Refusal, adapter
from mask_tools.checks.random_play import Record

# Names as `plain_name` leaves them, so "player" stands for `current_player` too.
SURE = {"to play", "to move", "active player", "player to move", "side to move", "whose turn", "player turn"}
SURE |= {"next player", "acting player", "turn player", "on turn", "mover", "agent selection", "active agent"}
UNSURE = {"player", "turn", "side", "agent", "color", "colour", "mark", "seat"}
ENDINGS = (" player", " turn", " to move", " to play")  # as in `is_white_turn`
MAX_PLAYERS = 10


def plain_name(source: str) -> str:
    return " ".join(word for word in name_words(source) if word not in ("id", "idx", "index", "num", "number"))


def is_sure(source: str) -> bool:
    return plain_name(source) in SURE or ("cur" in source.lower() and plain_name(source) in ("player", "agent"))


def is_likely(source: str) -> bool:
    name = plain_name(source)
    if source.startswith("method:"):  # one called `turn` or `mark` may well be an order
        return is_sure(source) or name == "player"
    return name in SURE | UNSURE or name.endswith(ENDINGS)


def watch_turns(first: State) -> Callable[[State], dict[str, object]]:
    """Notes each number or word in a place that has a likely name, or can be read without running the env's code."""
    likely = list(filter(is_likely, sources(first)))

    def labels(state: State) -> dict[str, object]:
        attributes = [f"attr:{name}" for layer in layers(state.env) for name in getattr(layer, "__dict__", ())]
        found: dict[str, object] = {}
        for source in [*likely, *keys(state.obs, "obs:"), *keys(state.info, "info:"), *attributes]:
            value = state.get(source)
            if state.batched and isinstance(value, np.ndarray | tuple) and np.iterable(value) and len(value):
                value = value[0]  # one env shows enough
            if getattr(value, "size", 1) == 1 and isinstance(as_label(value), int | float | str):
                found[source] = as_label(value)
        return found

    return labels


def find_mover(record: Record, notes: list[str]) -> str | None:
    """The place that says who moves, if that changes within episodes."""
    questions, doubts = [], []
    places = dict.fromkeys(source for labels in record.seen for source in labels)
    for source in sorted(places, key=lambda name: (name not in record.seen[0], not is_sure(name), is_private(name))):
        seen = [labels.get(source) for labels in record.seen]
        moves = [pair for pair, end in zip(pairwise(seen), record.ends) if not end and None not in pair]
        changes = {(now, then) for now, then in moves if now != then}
        if not changes:
            continue
        count = len(set(seen) - {None})
        share = np.mean([now != then for now, then in moves])
        # Players go round in a ring. A position goes both ways, and a counter never comes back.
        is_ring = len(changes) == count == len({now for now, _ in changes})
        if count <= MAX_PLAYERS and (is_sure(source) or (is_likely(source) and is_ring and share > 0.7)):
            if None in seen:
                raise Refusal(
                    f"{source} alternates, so players take turns, but it is not always there. reset() and every step() "
                    "but the last must say who moves next. If there is one player, say --one-player"
                )
            return source
        advice = (
            f"{source} may show turns. If players share the env and that place holds who moves, add --env-wrapper "
            f"{shlex.quote(adapter('HotSeat', player=source))}. If the mover is elsewhere, give info['current_player']"
        )
        if count == 2 and is_likely(source):
            questions.append(f"{advice}. If there is one player, say --one-player")
        if (count == 2 and is_ring and share == 1) or plain_name(source) == "turn":  # more likely a clock
            doubts.append(advice)
    if questions:
        raise Refusal(questions[0])
    notes += doubts[:1]
    return None


def hot_seats(source: str, record: Record, notes: list[str]) -> dict[str, str]:
    """The words for --env-wrapper, by whose they take the reward for. One, unless play leaves a doubt."""
    movers = [labels[source] for labels in record.seen]
    labels = list(dict.fromkeys(movers))
    if all(type(label) is int for label in labels):
        labels.sort(reverse=min(labels) < 0)  # 0, 1 and 1, 2, but 1, -1
    seated = partial(adapter, "HotSeat", player=source, players=labels)
    notes.append("the observation is left as it is: it should hold only what the mover may see")
    if isinstance(record.rewards[0], Mapping) or np.size(record.rewards[0]) > 1:
        notes.append(f"each step pays every player. A list of rewards is read in the order {labels}")
        return {"each player's": seated()}

    last_moves = [(mover, reward) for mover, reward, end in zip(movers, record.rewards, record.ends) if end]
    gainers = {mover for mover, reward in last_moves if reward > 0}
    losers = {mover for mover, reward in last_moves if reward < 0}
    if gainers == {labels[0]} and losers and not gainers & losers:
        notes.append(
            f"the last reward is positive only after a move of {labels[0]!r}, so it is read as that player's, whoever "
            "moved. If it is the mover's, leave out HotSeat's \"reward\""
        )
        return {f"player {labels[0]!r}'s": seated(reward="first")}
    # Where the last move can both win and lose, or only some players' is ever paid, play cannot tell whose side it is.
    if (gainers and losers) or set() < gainers | losers < {mover for mover, _ in last_moves}:
        words = {"the mover's, and the others lose as much": seated(reward="zero_sum")}
        for seat, label in enumerate(labels):
            words[f"player {label!r}'s, whoever moved"] = seated(players=labels[seat:] + labels[:seat], reward="first")
        return words
    notes.append(
        "the reward is read as the mover's, and the others get 0, so a loss costs no more than a draw. HotSeat's "
        '"reward" can also be "zero_sum" (they get its negative), "first" (always the first player\'s) or "shared"'
    )
    return {"the mover's": seated()}
