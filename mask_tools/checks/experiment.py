"""Tests the readings of a mask: replays the env to some states, and there sends allowed and forbidden actions."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import count, islice, takewhile
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from mask_tools.adapters.conventions import action_at
from mask_tools.checks.places import Misfit, State
from mask_tools.checks.plan import Plan, Refusal, Report
from mask_tools.checks.random_play import Player, Record, fingerprint, first_rewards, reset, step
from mask_tools.checks.readings import Reading

STATES = 24
ENOUGH = 4  # states, to draw a conclusion
EPISODES = 60  # to find the states in
DEPTH = 80  # of the deepest
TRIES = 4  # in each state, for each reading
SECONDS = 6.0


class Try(NamedTuple):
    """What one action led to. In a vector env, all of it is about the first env."""

    allowed: dict[Reading, bool]  # without the readings that do not hold in this state
    refused: bool = True  # by an exception or a report, which is as bad as can be in every way
    still: bool = True
    ended: bool = True
    reward: float = -np.inf
    view: bytes = b""  # of the next state


def advance(state: State, action: Any) -> tuple[State, float, bool]:
    after, reward, done = step(state._replace(live=np.arange(len(state.live)) == 0), action)
    return after, first_rewards(reward if state.agent is None else reward.get(state.agent, 0), len(done))[0], done[0]


class Replays:
    """Episodes of random play in one env. The same seed gives the same actions, so a state can be reached again."""

    def __init__(self, env: Any, player: Player) -> None:
        self.env = env
        self.player = player
        self.actions: dict[tuple[int, int, bytes], Any] = {}  # kept, since drawing them takes longer than most steps

    def states(self, seed: int) -> Iterator[State]:
        """Those of one episode, up to any fault."""
        record = Record(np.random.default_rng([seed, 1]))
        with suppress(Refusal):
            state = reset(self.env, seed)
            for depth in count():
                yield state
                key = seed, depth, fingerprint(state)
                if key not in self.actions:
                    self.actions[key] = self.player(state, record)
                if self.actions[key] is None:
                    return
                state, _, ended = advance(state, deepcopy(self.actions[key]))
                if ended:
                    return

    def first_states(self, seed: int) -> Iterator[State]:
        return islice(self.states(seed), min(DEPTH, 4 * seed))  # few at first, for a slow env

    def state_at(self, seed: int, depth: int) -> State | None:
        return next(islice(self.states(seed), depth, None), None)


def try_action(state: State, masks: dict[Reading, np.ndarray], indices: tuple[int, ...]) -> Try:
    plain, late, *_ = masks
    allowed = {reading: reading.allows(mask, indices, state.action_space) for reading, mask in masks.items()}
    before = fingerprint(state)
    action = action_at(indices, state.action_space)
    if state.batched:
        action = np.array([action, *plain.draw(state, Record())[1:]])
    try:
        after, reward, ended = advance(state, action)
        view = b"" if ended else fingerprint(after)
        if view not in (b"", before) and not np.array_equal(plain.masks(after)[0], masks[late]):
            del allowed[late]  # a late mask is the same whatever the action
        return Try(allowed, False, view == before, ended, reward, view)
    except Refusal:
        return Try(allowed)


def try_state(replays: Replays, readings: list[Reading], seed: int, depth: int, next_mask: np.ndarray) -> list[Try]:
    rng = np.random.default_rng([seed, depth, 2])
    tries: dict[object, Try] = {}
    for aim in readings * TRIES:
        # The masks are read anew each time, so an env that does not repeat itself still gives evidence.
        state = replays.state_at(seed, depth)
        if state is None:
            continue
        masks = {}
        for reading in readings:
            with suppress(Misfit):
                masks[reading] = next_mask if reading.late else reading.masks(state)[0]
        if aim in masks and readings[0] in masks:
            # The first try is of an action that is about to be forbidden, since that tells a late mask apart.
            wanted = masks[aim] * (1 if tries else 1 + ~next_mask)
            indices = aim.best(wanted + rng.random(wanted.size), state.action_space)
            if (key := (fingerprint(state), indices)) not in tries:
                tries[key] = try_action(state, masks, indices)
    return list(tries.values())


def flat_findings(readings: list[Reading], replays: Replays) -> Iterator[list[Try]]:
    """The tries in each state. Play follows the first reading, and the second is the same a step late."""
    for seed in range(1, EPISODES + 1):
        masks = [readings[0].masks(state)[0] for state in takewhile(readings[0].fits, replays.first_states(seed))]
        pairs = list(zip(masks, masks[1:] or masks))  # a state's mask and the next one's
        depths = [depth for depth in np.random.default_rng(seed).permutation(len(pairs)) if not np.all(pairs[depth])]
        depths.sort(key=lambda depth: np.array_equal(*pairs[depth]))  # a mask that is about to change tells most
        for depth in depths[:2]:
            if tries := try_state(replays, readings, seed, depth, pairs[depth][1]):
                yield tries


def experiment(plan: Plan, player: Player, findings: Callable[[Replays], Iterator], pipe: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the env is closed
    for stream in (1, 2):  # the env's warnings about illegal actions would bury the report
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    with plan.build() as env:
        for finding in findings(Replays(env, player)):
            pipe.send(finding)


def run_experiment(plan: Plan, player: Player, findings: Callable[[Replays], Iterator], most: int) -> list[Any]:
    """What `findings` yields in a new env, until there are `most` or the time is up."""
    # In a process of its own, since a forbidden action crashes some envs (OpenSpiel's chess) and hangs others.
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=experiment, args=(plan, player, findings, theirs))
    process.start()
    theirs.close()
    deadline = time.monotonic() + SECONDS
    states: list[Any] = []
    with ours, suppress(EOFError):
        while len(states) < most and ours.poll(max(0, deadline - time.monotonic())):
            states.append(ours.recv())
    process.terminate()
    process.join(2)
    process.kill()
    return states


def alike(values: list[object]) -> list[bool]:
    """Which values recur. That means nothing unless at least two others differ from all."""
    recurs = [values.count(value) > 1 for value in values]
    return recurs if recurs.count(False) >= 2 else [False] * len(values)


# What envs do to an illegal action, as a badness for each of a state's tries. The surest sign comes first: where legal
# actions have a cost, an illegal one that does nothing pays most.
SIGNS: dict[str, Callable[[list[Try]], list[float] | list[bool]]] = {
    "were refused": lambda tries: [each.refused for each in tries],
    "left the state as it was": lambda tries: [each.still for each in tries],
    "all led to the same state": lambda tries: alike([each.view for each in tries]),
    "ended the episode": lambda tries: [each.ended for each in tries],
    "paid less than the allowed ones": lambda tries: [-each.reward for each in tries],
    "all paid the same": lambda tries: alike([each.reward for each in tries]),
}


def grade(reading: Reading, tries: list[Try], sign: str) -> tuple[int, bool]:
    """2 if the sign sets the forbidden actions apart, 1 if some allowed ones have it too, 0 if it is mute, else -1.

    And whether an allowed action fared like the forbidden ones.
    """
    if any(reading not in each.allowed for each in tries):
        return -1, False
    badness = np.array(SIGNS[sign](tries), float)
    allowed = np.array([each.allowed[reading] for each in tries])
    if allowed.all() or not allowed.any() or (badness == badness[0]).all():
        return 0, False
    mildest = badness[~allowed].min()
    rewards = np.array([each.reward for each in tries])  # so that a winning move is not taken for an illegal one
    loose = bool((allowed & (badness >= mildest) & (rewards <= rewards[~allowed].max())).any())
    if mildest > badness[allowed].max():
        return 2, loose
    return 1 if mildest == badness[allowed].max() > badness[allowed].min() else -1, loose


def prevails(margins: np.ndarray, needed: float = ENOUGH) -> bool:
    """Whether many are positive, and hardly any negative."""
    return bool((margins > 0).sum() >= max(ENOUGH, needed, 10 * (margins < 0).sum()))


class Evidence(NamedTuple):
    best: Reading | None  # the reading that the env bears out. Of several, the first, unless another is clearly better
    text: str
    loose: int = 0  # states in which an action that `best` allows fared like the forbidden ones
    what: str = "the mask"


TOO_FEW = "{} could not be tested: too little is forbidden, or the env is too slow or crashes"
UNTESTED = Evidence(None, TOO_FEW.format("the mask"))


def weigh(readings: list[Reading], states: list[list[Try]], what: str = "the mask") -> Evidence:
    for sign in SIGNS:
        grades = {reading: np.array([grade(reading, tries, sign)[0] for tries in states]) for reading in readings}
        best = None
        for reading in readings:
            stands_out = reading == readings[0] or prevails(grades[reading] - grades[best or readings[0]])
            if stands_out and prevails(grades[reading], len(states) / 4):
                best = reading
        if best:
            tested = sum(len({each.allowed.get(best) for each in tries}) > 1 for tries in states)
            share = f"{(grades[best] > 0).sum()} of the {tested} states in which both kinds were tried"
            text = f"with {best}, the forbidden actions {sign} in {share}"
            return Evidence(best, text, sum(grade(best, tries, sign)[1] for tries in states), what)
    if len(states) < ENOUGH:
        return Evidence(None, TOO_FEW.format(what))
    cause = "what is forbidden did not stand out. Either the env does not enforce it, or it is wrong"
    return Evidence(None, f"{what} could not be confirmed: in {len(states)} states, {cause}")


def gather_evidence(plan: Plan, plain: Reading, others: list[Reading]) -> Evidence:
    readings = [plain, replace(plain, late=True), *others]
    return weigh(readings, run_experiment(plan, plain.draw, partial(flat_findings, readings), STATES))


def report_evidence(found: list[Evidence], report: Report) -> None:
    """`found` is about a flat mask, or has one for each tested part of an action."""
    if not any(fact.startswith("experiment") for fact in report.facts):  # or an earlier one has confirmed the mask
        report.notes += [evidence.text for evidence in found if not evidence.best]
    report.facts += [f"experiment: {evidence.text}" for evidence in found if evidence.best]
    # One such action casts doubt on all its parts, so only the part in which it shows most often is named.
    loosest = max(found, key=lambda evidence: evidence.loose, default=UNTESTED)
    if loosest.loose:
        report.notes.append(
            f"in {loosest.loose} states an allowed action fared like the forbidden ones. That is right for a wait or "
            f"a pass. If it is illegal, {loosest.what} is too loose"
        )
