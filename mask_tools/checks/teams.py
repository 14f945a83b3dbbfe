"""Examines an env in which several agents act at once for one reward, for extras/ppo_team_mask.py."""

from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from mask_tools.adapters.team import Team, is_smac
from mask_tools.checks.contracts import sum_up
from mask_tools.checks.experiment import gather_evidence, report_evidence
from mask_tools.checks.mask_names import rank
from mask_tools.checks.masks import LATE
from mask_tools.checks.places import State, members
from mask_tools.checks.plan import SELF_PLAY, Doubt, Plan, Refusal, Report, adapter
from mask_tools.checks.random_play import Rejected, play
from mask_tools.checks.readings import Reading
from mask_tools.errors import InputError
from mask_tools.reading.masks import find_mask
from mask_tools.reading.teams import TeamActions, TeamObservations

TEAM = "extras/ppo_team_mask.py"
ADAPTED = Reading("info:action_mask", fill_empty=True)  # as Team gives the masks
ENOUGH = 10  # paid steps, to believe that the agents are always paid the same


def has_tuples_by_agent(env: Any) -> bool:
    """Whether it has an observation, an action and a reward for each agent."""
    both: list[Any] = [getattr(env, name, None) for name in ("action_space", "observation_space")]
    if all(isinstance(space, spaces.Tuple) and len(space) == len(env.action_space) > 1 for space in both):
        try:
            env.reset(seed=1)
            env.action_space.seed(1)
            return np.size(env.step(env.action_space.sample())[1]) == len(env.action_space)
        except Exception:  # it refused that action, so only the spaces can tell
            return all(part == space[0] for space in both for part in space)
    return False


def lasts(plan: Plan, reading: Reading) -> bool:
    with suppress(Refusal):
        return not play(plan, reading.draw).dead_ends
    return False


def find_masks(plan: Plan, wanted: str, notes: list[str]) -> dict[str, object]:
    """The keywords under which Team reads masks that the env accepts."""
    places = [wanted]
    if wanted == "auto":
        with plan.build() as env, suppress(Exception):
            env.reset()  # some attributes appear only then
            places += [source for source in members(env) if source.startswith("attr:") and rank(source)]
    failures: list[Refusal] = []
    for place, form in product(places, ({}, {"indices": True})):
        options: dict[str, object] = {**form} if place == "auto" else {"mask": place, **form}
        try:
            play(plan.wrapped(adapter("Team", **options)), ADAPTED.draw)
        except Refusal as failure:
            failures.append(failure)
        else:
            notes += [f"the usual masks were passed over: {one}" for one in failures[:1] if isinstance(one, Rejected)]
            return options
    if isinstance(failures[0], Rejected):
        raise Refusal(f"this env is for a team, but {failures[0]}\nAre the masks inverted, or a step late?")
    raise Refusal(f"this env is for a team, but {failures[0]}\nName the masks' place with --mask-source, or say none")


def examine_masks(plan: Plan, reading: Reading, report: Report) -> Plan:
    report.facts += ["API: a team, whose agents act at once", f"mask: {reading}, with a row for each agent"]
    record = play(plan, reading.draw)
    if min(record.shares) < 1:
        evidence = gather_evidence(plan, reading, [replace(reading, invert=True)])
        if evidence.best and evidence.best != reading:
            cause = LATE if evidence.best.late else "the masks are inverted: 1 must mean legal"
            raise Refusal(f"{cause}.\n  In an experiment {evidence.text}")
        report_evidence([evidence], report)
    sum_up(plan, record, report)
    return plan


def examine_team(plan: Plan, wanted: str, report: Report) -> Plan | None:
    """The command for an env that needs Team, or None if it is no team's."""
    with plan.build() as env:
        is_parallel = isinstance(env, ParallelEnv)
        pays_team = is_smac(env)  # and not each agent
        if not (is_parallel or pays_team or has_tuples_by_agent(env)):
            return None
    try:
        options = find_masks(plan, wanted, report.notes)
    except Refusal:
        if is_parallel:  # the checks for games know more forms of masks
            return None
        raise
    team = replace(plan, script=TEAM)
    summed, shared = (team.wrapped(adapter("Team", reward=reward, **options)) for reward in ("sum", "shared"))
    try:
        paid = np.count_nonzero(play(shared, ADAPTED.draw).rewards)
        if paid < ENOUGH and not pays_team:  # a rare reward is waited for
            paid = np.count_nonzero(play(shared, ADAPTED.draw, scale=20).rewards)
    except Rejected:  # by Team, since the agents' rewards differ
        if not is_parallel:
            report.facts.append("reward: the team earns the sum of what the env pays")
            return examine_masks(summed, ADAPTED, report)
        if not np.allclose(play(summed, ADAPTED.draw).rewards, 0):  # in a zero-sum game they are surely rivals
            report.notes.append(f"each agent learns for itself. If they are a team, for their sum: {summed.command()}")
        # When they take turns, only the last one's action meets the env at once. So the masks are tested here too.
        if (evidence := gather_evidence(summed, ADAPTED, [])).best == ADAPTED:
            report_evidence([evidence], report)
        return None
    examine_masks(shared, ADAPTED, report)
    if paid >= ENOUGH or pays_team:
        report.facts.append(f"reward: all agents got the same in {paid} paid steps, so it is counted once")
        return shared
    answers = {"each agent is told the team's reward": shared, "each is told its own part of it": summed}
    if is_parallel:
        answers["they are rivals"] = replace(plan, script=SELF_PLAY).wrapped(adapter("TakeTurns"))
    raise Doubt(f"is the reward shared? Random play was paid {paid} times, too few to tell", answers)


def examine_rows(plan: Plan, state: State, wanted: str, report: Report) -> Plan | None:
    """The command for an env with a row or a cell for each agent, or None if ppo_mask.py can take it."""
    try:
        actions = TeamActions(state.action_space, TeamObservations(state.space("observation_space"), wanted).num_units)
        source = find_mask(state.env, state.obs, state.info, actions.mask, wanted)
    except InputError:
        return None
    team = replace(plan, script=TEAM).flagged("--mask-source", source)
    with_idle_agents = Reading(source, fill_empty=True)
    if not isinstance(state.env, Team):
        if lasts(plan, Reading(source)):
            report.notes.append(f"if each row or cell is an agent's view, this may learn faster: {team.command()}")
            return None
        if not lasts(plan, with_idle_agents):
            return None
    return examine_masks(team, with_idle_agents, report)
