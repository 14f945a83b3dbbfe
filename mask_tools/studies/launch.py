"""Starts one run of a study in its folder, and tells how it ended."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from mask_tools.errors import InputError
from mask_tools.runs.origin import keep_script, record_origin
from mask_tools.studies.changes import changes_in_folder
from mask_tools.studies.grid import Trial, file_name
from mask_tools.studies.names import wandb_name
from mask_tools.studies.scripts import digest, outline

ATTEND = Path(__file__).with_name("attend.py")
SET_ASIDE = "set-aside-"


@dataclass
class Launch:
    trial: Trial
    folder: Path
    track: bool = False

    @property
    def exp_name(self) -> str:
        """A script with no --run-dir writes to runs/ENV__EXP-NAME__SEED__TIME, and is found there by this name."""
        if "run_dir" in self.trial.script.takes:
            return self.trial.strategy
        return f"{file_name(self.trial.strategy)}-{digest(self.folder.resolve().as_posix())}"

    @property
    def words(self) -> list[str]:
        """A full script always gets --resume, which starts afresh when there is no checkpoint yet."""
        script = self.trial.script
        words = [self.trial.path, *self.trial.words, "--seed", str(self.trial.seed)]
        if "exp_name" in script.takes:
            words += [f"--exp-name={self.exp_name}"] if self.exp_name[0] == "-" else ["--exp-name", self.exp_name]
        if "run_dir" in script.takes:
            words += ["--run-dir", str(self.folder)]
        if script.is_full:
            words.append("--resume")
        return [*words, "--track"] if self.track else words

    @property
    def variables(self) -> dict[str, str]:
        if not self.track:
            return {}
        names = {"RUN_GROUP": self.trial.strategy, "JOB_TYPE": self.trial.task, "TAGS": self.trial.study}
        return {f"WANDB_{key}": wandb_name(name) for key, name in names.items()}

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    @property
    def exit_code(self) -> str:
        """Of a script that is not a full one, and empty until it has ended."""
        path = self.folder / "exit_code.txt"
        return path.read_text() if path.exists() else ""

    def finished(self) -> bool:
        return self.exit_code == "0" or (not self.exit_code and (self.folder / "result.json").exists())

    def has_work(self) -> bool:
        """Whether the folder holds something that the study would use, and not start again."""
        return self.finished() or (self.trial.script.is_full and (self.folder / "checkpoint.pt").exists())

    def failure(self) -> str:
        """The line of the log that is likeliest to name the cause."""
        if not self.log.exists():
            return "never started"
        if self.exit_code.startswith("-"):
            return f"killed by signal {self.exit_code[1:]} (see {self.log})"
        lines = [line.strip("│ ") for line in self.log.read_text("utf-8", "replace").splitlines()[-20:]]
        errors = [line for line in lines if re.search(r"(?i)(error|unrecognized \w+):|error parsing", line)]
        return f"{(errors or lines or ['no output'])[-1]} (see {self.log})"

    def gather(self) -> None:
        """Moves in what a script with no --run-dir wrote."""
        if "run_dir" not in self.trial.script.takes:
            for written in Path("runs").glob(f"*{self.exp_name}*"):
                for path in written.iterdir():
                    shutil.move(path, self.folder / path.name)
                written.rmdir()

    def locked_log(self) -> BinaryIO:
        """The script inherits the file, so the lock lasts as long as it does, even if we are killed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        log = self.log.open("ab")
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.close()
                raise InputError(f"another process is still training in {self.folder}") from None
            except OSError:  # some cluster file systems have no locks
                log.write(b"this file system cannot lock the run: start only one runner on it\n")
        return log

    def set_aside(self) -> None:
        if self.folder.exists():
            with self.locked_log():
                self.gather()
            self.folder.rename(self.folder.with_name(f"{self.folder.name}.{SET_ASIDE}{time.time_ns()}"))

    def write_wandb_config(self) -> dict[str, str]:
        """Returns the variable that makes wandb add these keys to the script's own."""
        trial = self.trial
        config = {"study": wandb_name(trial.study), "task": wandb_name(trial.task), "strategy": trial.strategy}
        config["fingerprint"] = trial.fingerprint
        path = self.folder / "wandb-config.yaml"
        path.write_text(json.dumps({key: {"value": value} for key, value in config.items()}))  # JSON is YAML too
        return {"WANDB_SWEEP_PARAM_PATH": str(path.resolve())}  # WANDB_CONFIG_PATHS makes wandb.init fail

    def check_script(self) -> None:
        try:
            unchanged = outline(Path(self.trial.path).read_bytes()) == self.trial.script
        except SyntaxError:
            unchanged = False
        if not unchanged:
            raise InputError(f"{self.trial.path} was edited while the study was running")

    def start(self, **options: Any) -> subprocess.Popen:
        """Raises InputError if the script is not the study's any more, or if the folder is in use."""
        trial = self.trial
        self.check_script()
        if not trial.script.is_full or changes_in_folder(trial, self.folder):  # that attempt cannot go on
            self.set_aside()
        with self.locked_log() as log:
            (self.folder / "command.txt").write_text(trial.command, "utf-8")
            words = self.words
            if trial.script.is_full:  # which records the rest itself
                keep_script(self.folder, trial.source)
            else:
                record_origin(self.folder, trial.path, words)
                words = [str(ATTEND), str(self.folder / "exit_code.txt"), *words]
            variables = os.environ | self.variables | {"PYTHONUNBUFFERED": "1"}
            if self.track:
                variables |= self.write_wandb_config()
            return subprocess.Popen([sys.executable, *words], stdout=log, stderr=log, env=variables, **options)
