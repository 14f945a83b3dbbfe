"""The command that the doctor is working out, and what it tells the user on the way."""

import json
import shlex
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from mask_tools.errors import DOCTOR, InputError
from mask_tools.stepping.making import make_env, wrap

ROOT = Path(__file__).parents[2]  # the scripts lie beside mask_tools, in a clone and when installed
SELF_PLAY = "extras/ppo_selfplay_mask.py"
NUM_ENVS = 8  # of a vector env, while it is examined
TRIAL_SECONDS = 300


class Refusal(Exception):
    """No command would be right. The message gives the cause."""


@dataclass
class Report:
    facts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # doubts, and broken contracts that do not stop training
    steps: int = 0  # of the random play that it sums up

    def __str__(self) -> str:
        return "\n".join(self.facts + [f"note: {note}" for note in self.notes])


def describe(error: Exception) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}:{frame.lineno})"


def adapter(name: str, **options: object) -> str:
    """A word for --env-wrapper."""
    return f"mask_tools:{name}{json.dumps(options) if options else ''}"


@dataclass(frozen=True)
class Plan:
    env_id: str
    env_kwargs: str = "{}"
    wrappers: tuple[str, ...] = ()
    script: str = "ppo_mask.py"
    flags: tuple[str, ...] = ()

    def wrapped(self, *words: str) -> "Plan":
        return replace(self, wrappers=self.wrappers + words)

    def flagged(self, *words: str) -> "Plan":
        return replace(self, flags=self.flags + words)

    @contextmanager
    def build(self) -> Iterator[Any]:
        """A new env, as the script would make it."""
        try:
            kwargs = {**json.loads(self.env_kwargs)}
        except (ValueError, TypeError):
            raise Refusal(f"""--env-kwargs takes a JSON object like '{{"size": 9}}', not {self.env_kwargs}""") from None
        env: Any = None
        try:
            env = make_env(self.env_id, kwargs, num_envs=NUM_ENVS, seed=1)
            for word in self.wrappers:
                env = wrap(env, word)
            yield env
        except InputError as error:
            raise Refusal(str(error).removesuffix(DOCTOR).strip()) from error
        finally:
            if hasattr(env, "close"):
                env.close()

    def words(self) -> list[str]:
        path = (ROOT / self.script).resolve()
        if path.is_relative_to(Path.cwd()):
            path = path.relative_to(Path.cwd())
        words = [str(path), "--env-id", self.env_id]
        if kwargs := json.loads(self.env_kwargs):
            words += ["--env-kwargs", json.dumps(kwargs)]  # on one line, however it was typed
        if self.wrappers:
            words += ["--env-wrapper", *self.wrappers]
        return [*words, *self.flags]

    def command(self) -> str:
        return shlex.join(["python", *self.words()])

    def try_out(self, steps: int) -> None:
        """Runs the command as the user will. This is where the script's own checks of the env are made."""
        flags = ["--total-timesteps", str(steps + 64), "--eval-episodes", "1", "--eval-max-steps", "20"]
        flags += ["--learning-starts", str(steps)] if self.script == "ddpg_bounded.py" else ["--num-steps", "16"]
        with tempfile.TemporaryDirectory() as folder:
            words = [sys.executable, *self.words(), *flags, "--run-dir", f"{folder}/run"]
            try:
                trial = subprocess.run(words, capture_output=True, text=True, errors="replace", timeout=TRIAL_SECONDS)
            except subprocess.TimeoutExpired:
                raise Refusal(f"{self.script} did not finish a trial of {steps} steps in {TRIAL_SECONDS} s") from None
        if trial.returncode:
            last_lines = "\n".join(trial.stderr.replace(DOCTOR, "").splitlines()[-20:])
            raise Refusal(f"{self.script} failed in a trial, with exit code {trial.returncode}:\n{last_lines}")


class Doubt(Refusal):
    """Only the user knows which of several commands is right."""

    def __init__(self, question: str, answers: dict[str, Plan]) -> None:
        super().__init__(question + "".join(f"\nIf {answer}:\n  {plan.command()}" for answer, plan in answers.items()))
        self.answers = answers
