"""One run of a study in its folder: starts it, and tells how it ended and whether its code has changed since."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from mask_tools.errors import InputError
from mask_tools.files import write_file
from mask_tools.runs.origin import keep_script, record_origin, script_copies
from mask_tools.studies.grid import Trial
from mask_tools.studies.names import SET_ASIDE, digest, file_name, wandb_name
from mask_tools.studies.scripts import imported_code, outline

ATTEND = Path(__file__).with_name("attend.py")


@dataclass
class Launch:
    trial: Trial
    folder: Path
    track: bool = False

    @property
    def exp_name(self) -> str:
        """A script with no --run-dir, such as CleanRL's, writes to runs/ENV__EXP-NAME__..., and is found by this."""
        if "run_dir" in self.trial.script.takes:
            return self.trial.strategy
        return f"{file_name(self.trial.strategy)}-{digest(self.folder.resolve().as_posix())}"

    @property
    def words(self) -> list[str]:
        script = self.trial.script
        seed = str(self.trial.seed)
        words = [self.trial.path, *(word.replace("$seed", seed) for word in self.trial.words), "--seed", seed]
        if "exp_name" in script.takes:
            words += [f"--exp-name={self.exp_name}"] if self.exp_name[0] == "-" else ["--exp-name", self.exp_name]
        if "run_dir" in script.takes:
            words += ["--run-dir", str(self.folder)]
        if script.is_full:
            words.append("--resume")  # which starts afresh when there is no checkpoint yet
        return [*words, "--track"] if self.track else words

    @property
    def variables(self) -> dict[str, str]:
        names = {"RUN_GROUP": self.trial.strategy, "JOB_TYPE": self.trial.task, "TAGS": self.trial.study}
        return {f"WANDB_{key}": wandb_name(name) for key, name in names.items() if self.track}

    def read(self, name: str) -> str:
        path = self.folder / name
        return path.read_text("utf-8", "replace") if path.exists() else ""

    def finished(self) -> bool:
        exit_code = self.read("exit_code.txt")  # a full script leaves result.json instead
        return exit_code == "0" if exit_code else (self.folder / "result.json").exists()

    def has_work(self) -> bool:
        """Whether the folder holds something that the study would use, and not start again."""
        return self.finished() or (self.trial.script.is_full and (self.folder / "checkpoint.pt").exists())

    def changes(self) -> list[str]:
        """How the run in the folder differs from the one that the study would start today."""
        trial = self.trial
        copies = script_copies(self.folder)  # there are several if someone resumed the run by hand
        reasons = [] if copies else [f"they kept no copy of their script, so it may not be today's {trial.path}"]
        for copy in copies:
            script = outline(copy.read_bytes())
            if script.code != trial.script.code:
                reasons.append(f"the code of {trial.path} is not that of the {copy.name} in their folders")
            reasons += trial.changed_flags(script.flags(shlex.split(self.read("command.txt"))[1:]))
        modules = json.loads(self.read("modules.json") or "{}")
        edited = sorted({name for name, _ in modules.items() ^ trial.modules.items()})
        if edited and not reasons:
            reasons.append(f"imported code differs: {textwrap.shorten(', '.join(edited), 100)}")
        return reasons

    def failure(self) -> str:
        """The line of the log that is likeliest to name the cause."""
        lines = [line.strip("│ ") for line in self.read("log.txt").splitlines()[-20:]]
        errors = [line for line in lines if re.search(r"(?i)(error|unrecognized \w+):|error parsing", line)]
        if (exit_code := self.read("exit_code.txt")).startswith("-"):
            errors = [f"killed by signal {exit_code[1:]}"]
        return f"{(errors or lines or ['no output'])[-1]} (see {self.folder / 'log.txt'})"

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
        log = (self.folder / "log.txt").open("ab")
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

    def start(self, **options: Any) -> subprocess.Popen:
        """Raises InputError if the code is not the study's any more, or if the folder is in use."""
        trial, path = self.trial, Path(self.trial.path)
        if outline(path.read_bytes()) != trial.script or imported_code(path, trial.words) != trial.modules:
            raise InputError(f"{path}, or a module that it imports, was edited while the study was running")
        if not trial.script.is_full or self.changes():  # an earlier attempt cannot go on
            self.set_aside()
        with self.locked_log() as log:
            write_file(self.folder / "command.txt", trial.command)
            write_file(self.folder / "modules.json", json.dumps(trial.modules))
            words = self.words
            if trial.script.is_full:  # which records the rest itself
                keep_script(self.folder, trial.source)
            else:
                record_origin(self.folder, trial.path, words)
                words = [str(ATTEND), str(self.folder / "exit_code.txt"), *words]
            variables = os.environ | self.variables | {"PYTHONUNBUFFERED": "1"}
            if self.track:  # wandb adds this file's keys to the run's config. WANDB_CONFIG_PATHS makes its init fail
                config = {"study": wandb_name(trial.study), "task": wandb_name(trial.task)}
                config |= {"strategy": trial.strategy, "fingerprint": trial.fingerprint}
                file = self.folder.resolve() / "wandb-config.yaml"
                write_file(file, json.dumps({key: {"value": value} for key, value in config.items()}))
                variables["WANDB_SWEEP_PARAM_PATH"] = str(file)
            return subprocess.Popen([sys.executable, *words], stdout=log, stderr=log, env=variables, **options)
