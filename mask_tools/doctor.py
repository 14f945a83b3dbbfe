"""Examines an env, and ends with the command that trains it.

    python -m mask_tools.doctor --env-id Taxi-v4
    python -m mask_tools.doctor --env-id my_env:MyEnv --env-kwargs '{"size": 9}'

It works out the API, finds the mask or bounds, and plays at random. It tests a mask by sending actions that it allows
and ones that it forbids. Then it tries the command for a few steps. Where no command would be right it gives the
cause, and where several might be it gives each with the question that decides. In both cases it exits with 1.
"""

import sys
from contextlib import ExitStack, redirect_stdout, suppress
from dataclasses import dataclass, field, replace

import numpy as np
import tyro
from gymnasium import spaces

from mask_tools.adapters.conventions import component_sizes
from mask_tools.checks import bounds, conditional, contracts, mask_flags, masks, players, teams
from mask_tools.checks.by_part import ByPart
from mask_tools.checks.experiment import report_evidence
from mask_tools.checks.interface import examine_interface
from mask_tools.checks.places import State
from mask_tools.checks.plan import SELF_PLAY, Doubt, Plan, Refusal, Report, adapter
from mask_tools.checks.random_play import OldApi, Player, first_state, play
from mask_tools.errors import InputError, errors_as_messages, refuse_repeated_wrappers
from mask_tools.reading.actions import MOST_ACTIONS
from mask_tools.reading.items import ItemObservations, varies
from mask_tools.reading.observations import find_entries
from mask_tools.runs.args import SearchArgs
from mask_tools.searching.fairness import require_searchable_run
from mask_tools.stepping.envs import Envs

PER_ACTION = "extras/ppo_per_action.py"
TRIAL_STEPS = 1024  # or as many as random play had time for


@dataclass
class Args:
    env_id: str  # Gymnasium or PettingZoo id, module:Id, module:Class or module:factory
    env_kwargs: str = "{}"  # keywords for the env, as JSON
    env_wrapper: tuple[str, ...] = ()  # module:Name, applied in order; keywords follow as JSON
    mask_source: str = "auto"  # to settle a doubt: none, method:NAME, obs:KEY, info:KEY or attr:NAME
    bounds_source: str = "auto"  # the same for a Box action; also space and attr:LOW,HIGH
    one_player: bool = False  # the env has one player, even if something like `current_player` alternates


@dataclass
class Legal:
    """How the env says what is legal."""

    player: Player  # for the env without the adapters that the commands add
    answers: dict[str, Plan]  # the commands, the likeliest first, each under the answer that makes it right
    questions: list[str] = field(default_factory=list)  # none if there is no doubt
    source: str = "none"  # of a flat mask


def examine_conditional(plan: Plan, state: State, method: str, report: Report) -> Legal:
    report.facts.append(f"mask: {method}, which depends on the sub-actions chosen so far")
    player = ByPart("auto" if method == conditional.MICRORTS else method, state.action_space)
    if method != conditional.MICRORTS:
        plan = plan.flagged("--mask-source", method)
    return examine_parts(replace(plan, script="ppo_full_mask.py"), player, report)


def examine_parts(plan: Plan, player: ByPart, report: Report) -> Legal:
    return Legal(player.draw, {"it is": plan}, conditional.examine_by_part(plan, player, report))


def examine_mask(plan: Plan, state: State, wanted: str, report: Report) -> Legal:
    finding = masks.find_mask(plan, state, wanted)
    reading, evidence = finding.reading, finding.evidence
    report.facts.append(f"mask: {reading}")
    report.notes += [*finding.notes, *mask_flags.mask_notes(finding, state)]
    if finding.masks_something:
        report_evidence([evidence], report)
    if finding.record.dead_ends:
        plan = plan.flagged("--end-on-empty-mask")
    legal = Legal(reading.draw, {f"it is {reading}": mask_flags.with_mask(plan, reading, state)}, source=reading.source)
    for rival in finding.rivals:
        if rival.late:
            legal.questions.append(f"the experiment suggests that {masks.LATE}. Is it right as it is?")
        else:
            with suppress(Refusal):  # no adapter gives this reading for this API
                legal.answers[f"it is {rival}"] = mask_flags.with_mask(plan, rival, state)
    if finding.rivals and not legal.questions:
        hint = " The experiment suggests that the mask is inverted." if evidence.best and reading.invert else ""
        legal.questions.append(f"what does {reading.source} hold?{hint}")
    return legal


def require_discrete(space: spaces.Space) -> None:
    try:
        size = sum(component_sizes(space))
    except TypeError:
        raise Refusal(
            f"no script takes the action space {space}: use discrete parts, a Box, or one Tuple or Dict of both"
        ) from None
    if size > MOST_ACTIONS:
        raise Refusal(f"a mask for {space} has {size:,} entries, and the limit is {MOST_ACTIONS:,}. Split the action")


def seat_players(legal: Legal, words: dict[str, str]) -> None:
    """Makes self-play of each command. `words` are HotSeat's, by whose they take the reward for."""
    answers = {}
    for answer, plan in legal.answers.items():
        if plan.script != "ppo_mask.py":
            raise Refusal("players take turns here, and self-play needs a flat mask. If there is one: --one-player")
        if "--end-on-empty-mask" in plan.flags:
            raise Refusal("a player had no legal move in a game that was not over: end the game there, or allow a pass")
        for whose, word in words.items():
            condition = f"{answer}, and the reward is {whose}" if legal.questions else f"the reward is {whose}"
            answers[condition] = replace(plan, script=SELF_PLAY).wrapped(word)
    legal.answers = answers
    if len(words) > 1:
        legal.questions.append("is the reward the mover's, or from one player's side?")


def with_items(plan: Plan, state: State, source: str, notes: list[str]) -> Plan:
    """Sees whether each action picks an item of the observation. Shapes that merely fit may do so by chance."""
    space = state.space("observation_space")
    entries = find_entries(space, source)
    per_action = replace(plan, script=PER_ACTION)
    if any(map(varies, entries.values())):
        return per_action
    try:
        ItemObservations(space, state.action_space, source)
    except InputError:
        return plan
    if "rows" in entries:
        return per_action
    if not (isinstance(space, spaces.Box) and len(space.shape) == 1):
        notes.append(f"if action i picks item i of the observation, this may learn much faster: {per_action.command()}")
    return plan


def with_search(plan: Plan) -> Plan | None:
    """The command for a search, if the env passes that script's own test of it."""
    if plan.script not in ("ppo_mask.py", SELF_PLAY):
        return None
    try:
        with ExitStack() as stack:
            require_searchable_run(Envs(tyro.cli(SearchArgs, args=[*plan.words()[1:], "--num-envs", "8"]), 0, stack))
    except InputError:
        return None
    return replace(plan, script="extras/alphazero_mask.py")


def examine_players(args: Args, plan: Plan, state: State, legal: Legal, report: Report) -> None:
    """Plays at random, and turns the commands into self-play if players take turns."""
    settled = plan.script == SELF_PLAY or args.one_player
    record = play(plan, legal.player, None if settled else players.watch_turns(state))
    mover = None if settled else players.find_mover(record, report.notes)
    if mover and state.batched:
        raise Refusal(
            f'{mover} alternates. A vector env of a game must give info["current_player"], and rewards of '
            "(num_envs, players). If there is one player, say --one-player"
        )
    if mover:
        report.facts.append(f"players: they take turns, as {mover} shows. If there is only one, say --one-player")
        words = players.hot_seats(mover, record, report.notes)
        seat_players(legal, words)
        # Again as a game, so that the return is one seat's and not the sum over all.
        plan = replace(plan, script=SELF_PLAY).wrapped(next(iter(words.values())))
        record = play(plan, lambda turn, record: legal.player(turn._replace(env=turn.env.env, agent=None), record))
    elif state.single and (isinstance(record.rewards[0], dict) or np.prod(np.shape(record.rewards[0])) != 1):
        raise Refusal(f"the reward is {record.rewards[0]!r:.100}, not one number, and nothing says who moves")
    contracts.sum_up(plan, record, report)


def examine(args: Args, plan: Plan, report: Report) -> Plan:
    if team := teams.examine_team(plan, args.mask_source, report):
        return team
    plan, api = examine_interface(plan, args.one_player)
    with first_state(plan) as state:
        is_mixed = conditional.is_mixed(state)
        is_bounded = isinstance(state.action_space, spaces.Box)
        if not (is_mixed or is_bounded):
            require_discrete(state.action_space)
        elif not state.single:
            raise Refusal(f"only one Gymnasium env can have a Box of floats among its actions: {state.action_space}")
        method = None if is_mixed or is_bounded else conditional.find_conditional(state, args.mask_source)
        if is_mixed:
            plan, source = conditional.with_parts(plan, state, args.mask_source, args.bounds_source, report)
        elif method:
            plan = conditional.with_flat_actions(plan, state, method)
        elif state.single and (team := teams.examine_rows(plan, state, args.mask_source, report)):
            return team
        elif args.mask_source == "auto" and (word := mask_flags.mask_per_part(state)):
            report.notes.append("each part of the action has its own mask, matched by name or size. null means free")
            plan = plan.wrapped(word)
    with first_state(plan) as state:
        report.facts += [f"API: {api}", f"observations: {state.space('observation_space')}"]
        report.facts.append(f"actions: {state.action_space}")
        if is_mixed:
            is_linear = any("LinearConstraints" in word for word in plan.wrappers)
            report.facts.append(f"masks and bounds: {'method:action_constraints' if is_linear else source}")
            legal = examine_parts(plan, ByPart(source, state.action_space), report)
        elif is_bounded:
            bounded, place = bounds.examine_bounds(plan, state, args.bounds_source, report)
            legal = Legal(place.draw, {"": bounded})
        elif method:
            legal = examine_conditional(plan, state, method, report)
        else:
            legal = examine_mask(plan, state, args.mask_source, report)
        examine_players(args, plan, state, legal, report)
        report.notes += dict.fromkeys(contracts.contract_notes(plan, legal.player))
        answers = {
            answer: with_items(each, state, legal.source, report.notes) if each.script == "ppo_mask.py" else each
            for answer, each in legal.answers.items()
        }
    if legal.questions:
        raise Doubt(" And ".join(legal.questions), answers)
    return next(iter(answers.values()))


def diagnose(args: Args, report: Report) -> Plan:
    """The untried command. Fills in the report, also when it raises a Refusal."""
    plan = Plan(args.env_id, args.env_kwargs, flags=("--one-player",) if args.one_player else ())
    # The old API may show only at a step. Its adapter goes under the user's wrappers, unless they are old too.
    own, old = args.env_wrapper, adapter("OldGym")
    cause = None
    for wrappers in (own, (old, *own), (*own, old)):
        report.facts = [f"old gym API, since {cause}. With OldGym it is as follows"] if cause else []
        report.notes = []
        try:
            return examine(args, replace(plan, wrappers=wrappers), report)
        except OldApi as error:
            cause = error
    raise Refusal(f"the env has the old gym API in a place that OldGym cannot reach: {cause}")


def main(args: Args) -> None:
    report = Report()
    try:
        try:
            with redirect_stdout(sys.stderr):  # whatever the env prints must not follow the command
                plan = diagnose(args, report)
        finally:
            print(report, flush=True)
        plan.try_out(min(report.steps, TRIAL_STEPS))
    except Refusal as refusal:
        sys.exit(f"error: {refusal}")
    with redirect_stdout(sys.stderr):
        search = with_search(plan) if report.steps >= TRIAL_STEPS else None  # a slow env is no use to a search
    if search:
        print(f"Nothing seems hidden or left to chance, so a search may play better: {search.command()}")
    print("This command ran for a few steps, and trains the env:")
    print(plan.command())


if __name__ == "__main__":
    with errors_as_messages():
        refuse_repeated_wrappers()
    main(tyro.cli(Args, description=__doc__))
