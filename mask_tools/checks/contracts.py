"""Notes the broken promises of an env's API that training would not notice, and sums random play up."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np

from mask_tools.checks.experiment import Replays
from mask_tools.checks.plan import SELF_PLAY, Plan, Report
from mask_tools.checks.random_play import Player, Record, fingerprint, first_state, reset


def contract_notes(plan: Plan, player: Player) -> Iterator[str]:
    with first_state(plan) as state, first_state(plan) as twin:
        env, start, record = state.env, fingerprint(state), Record()
        repeats = fingerprint(twin) == start
        for later in islice(Replays(env, player).states(seed=1), 100):
            if not (later.batched or later.space("observation_space").contains(later.obs)):
                yield "an observation is not in its space. The scripts do not mind if only a bound or the dtype differs"
        if not repeats:
            yield "two new envs with the same seed gave different first observations, so runs may not repeat"
        elif fingerprint(reset(env, seed=1)) != start:
            yield (
                "a second reset with the same seed gave another first observation. Either the env ignores reset's "
                "seed, or something leaks from one episode into the next"
            )
        if twin.agent is not None:
            owed = Counter(twin.env.rewards)  # to each agent, since its last turn
            for agent in twin.env.agent_iter(500):
                obs, reward, terminated, truncated, info = twin.env.last()
                if not np.allclose(reward, owed.pop(agent, 0)):
                    yield (
                        "last() and `rewards` disagree: last() must give the sum of an agent's `rewards` since its "
                        "last turn. The scripts learn from last(), so see that it pays nothing twice and drops nothing"
                    )
                is_out = terminated or truncated
                twin.env.step(None if is_out else player(twin._replace(obs=obs, info=info, agent=agent), record))
                owed.update({} if is_out else twin.env.rewards)


def sum_up(plan: Plan, record: Record, report: Report) -> None:
    report.steps = record.steps
    if shares := record.shares:
        report.facts.append(
            f"legal share: {np.mean(shares):.0%} on average, from {min(shares):.0%} to {max(shares):.0%}"
        )
    if returns := record.returns:
        whose = ", for the first seat" if plan.script == SELF_PLAY else ""
        spread = f"standard deviation {np.std(returns):.3g}, {len(returns)} episodes"
        report.facts.append(f"random return: {np.mean(returns):.4g} ({spread}){whose}")
    else:
        report.facts.append(f"random return: unknown, since no episode ended in {record.steps} steps")
    report.facts.append(f"speed: {record.steps / record.seconds:,.0f} steps/s with no network")
    if record.paid_resets:
        report.notes.append(
            "the step after an end gave a reward, which is not learned from. If the env has been reset before that "
            "step, its autoreset_mode must be SAME_STEP"
        )
