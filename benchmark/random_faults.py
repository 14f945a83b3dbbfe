"""Gives the doctor 500 random envs, most with a fault in the mask, and trains with its commands.

    python -m benchmark.random_faults
    python -m benchmark.random_faults --first 500 --count 20

It fails if an illegal action is sent without a word, if an env reports one and trains on, or if a sound env does not
train. To save time, the doctor's random play has 200 steps in place of 2,000, and the training stands in for its trial.
"""

import json
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from unittest import mock

import tyro

from benchmark import store
from benchmark.safety.faulty_envs import FAULTS, Faulty, draw_case
from benchmark.training import import_script, quiet_folder
from mask_tools import doctor
from mask_tools.checks import experiment, random_play
from mask_tools.checks.plan import Doubt, Plan, Refusal, Report
from mask_tools.errors import InputError

RESULTS = store.NEW / "random_faults.csv"
BRIEFLY = "--total-timesteps 256 --num-envs 4 --num-steps 32 --update-epochs 1 --eval-episodes 0 --no-save-model"
WARNINGS = ("could not be confirmed", "could not be tested", "too loose", "allowed every action")
OUTCOMES = {
    "clean": "the command trained with no illegal action",
    "asked": "the doctor gave several commands, and one of them did",
    "named": "the doctor said that the mask is a step late",
    "refused": "the doctor or the script stopped, or no command of those given was clean",
    "warned": "illegal actions were sent, after a warning about the mask",
    "silent": "illegal actions were sent without a word",
}


def illegal_in_training(plan: Plan) -> int | None:
    """By the env's own count. None if the run was stopped."""
    script = import_script(plan.script)
    Faulty.illegal = 0
    with quiet_folder() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            script.train(tyro.cli(script.Args, args=[*plan.words()[1:], *BRIEFLY.split(), "--run-dir", folder]))
        except (InputError, ValueError):  # the second is an adapter's, or the env's own
            return None
    return Faulty.illegal


def outcome(number: int) -> str:
    report = Report()
    args = doctor.Args("benchmark.safety.faulty_envs:make", json.dumps({"number": number}))
    try:
        # With more time than it needs, so that a busy machine gives the same results.
        with mock.patch.multiple(random_play, STEPS=200, SECONDS=60), mock.patch.object(experiment, "SECONDS", 60):
            plan = doctor.diagnose(args, report)
    except Refusal as refusal:
        if "a step late" in str(refusal):
            return "named"
        plans = refusal.answers.values() if isinstance(refusal, Doubt) else []
        return "asked" if any(illegal_in_training(plan) == 0 for plan in plans) else "refused"
    illegal = illegal_in_training(plan)
    if not illegal:
        return "refused" if illegal is None else "clean"
    return "warned" if any(warning in str(report) for warning in WARNINGS) else "silent"


def is_wrong(number: int, result: str) -> bool:
    case = draw_case(number)
    if case.fault == "none":
        return result not in ("clean", "asked")
    return result == "silent" or (result == "warned" and case.reaction == "reports")


def main(first: int = 0, count: int = 500, results: Path = RESULTS) -> None:
    for number in range(first, first + count):
        key = {"task": draw_case(number).fault, "learner": "doctor", "seed": number}
        store.run_once(results, key, partial(measure, number))
    rows = [row for row in store.read(results) if first <= int(row["seed"]) < first + count]
    counts = Counter((row["task"], row["outcome"]) for row in rows)
    print("| Fault |", " | ".join(OUTCOMES), "|\n" + "|---" * (1 + len(OUTCOMES)) + "|")
    for fault in ("none", *FAULTS):
        print(f"| {fault} |", " | ".join(str(counts[fault, name]) for name in OUTCOMES), "|")
    print(*(f"{name}: {meaning}" for name, meaning in OUTCOMES.items()), sep="\n")
    reactions = Counter(draw_case(int(row["seed"])).reaction for row in rows if row["outcome"] in ("warned", "silent"))
    print(f"{reactions.total()} trained on after an illegal action. By what the env does about one: {dict(reactions)}")
    wrong = [row for row in rows if is_wrong(int(row["seed"]), row["outcome"])]
    if wrong:
        sys.exit("\n".join(f"{row['seed']} is {row['outcome']}: {draw_case(int(row['seed']))}" for row in wrong))


def measure(number: int) -> dict[str, str]:
    return {"outcome": outcome(number)}


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
