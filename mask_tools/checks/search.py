"""Finds out whether the doctor can also offer a search, by the script's own test of the env."""

from contextlib import ExitStack
from dataclasses import replace

import tyro

from mask_tools.checks.plan import SELF_PLAY, Plan
from mask_tools.errors import InputError
from mask_tools.runs.args import SearchArgs
from mask_tools.searching.fairness import require_searchable_run
from mask_tools.stepping.envs import Envs


def with_search(plan: Plan) -> Plan | None:
    if plan.script not in ("ppo_mask.py", SELF_PLAY):
        return None
    try:
        with ExitStack() as stack:
            require_searchable_run(Envs(tyro.cli(SearchArgs, args=[*plan.words()[1:], "--num-envs", "8"]), 0, stack))
    except InputError:
        return None
    return replace(plan, script="extras/alphazero_mask.py")
