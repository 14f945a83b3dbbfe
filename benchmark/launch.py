"""Starts one run of a study, as a local process or as a submitit job."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark.grid import Run, StudyError


@dataclass
class Launch:
    run: Run
    folder: Path
    track: bool = False

    @property
    def words(self) -> list[str]:
        """Always with --resume, which starts afresh when there is no checkpoint yet."""
        added = ["--seed", str(self.run.seed), "--exp-name", self.run.strategy, "--run-dir", str(self.folder)]
        return [*shlex.split(self.run.command), *added, "--resume", *["--track"] * self.track]

    @property
    def variables(self) -> dict[str, str]:
        run = self.run
        return (
            {"WANDB_RUN_GROUP": run.strategy, "WANDB_JOB_TYPE": run.task, "WANDB_TAGS": run.study} if self.track else {}
        )

    @property
    def log(self) -> Path:
        return self.folder / "log.txt"

    def finished(self) -> bool:
        return (self.folder / "result.json").exists()

    def start(self, **options: Any) -> subprocess.Popen:
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            if sys.platform != "win32":
                import fcntl

                try:  # the script inherits the file, so the lock lasts as long as it does, even if we are killed
                    fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise StudyError(f"another process is still training in {self.folder}") from None
                except OSError:  # some cluster file systems have no locks
                    log.write(b"this file system cannot lock the run: start only one runner on it\n")
            (self.folder / "command.txt").write_text(self.run.command, "utf-8")
            variables = os.environ | self.variables | {"PYTHONUNBUFFERED": "1"}
            return subprocess.Popen([sys.executable, *self.words], stdout=log, stderr=log, env=variables, **options)


class LocalJob:
    """The part of a submitit job's interface that the runner uses."""

    def __init__(self, launch: Launch) -> None:
        # In a session of its own it hears only from us, and so is not killed unsaved when the terminal closes.
        self.process = launch.start(stdin=subprocess.DEVNULL, start_new_session=True)

    def done(self) -> bool:
        return self.process.poll() is not None

    def cancel(self, check: bool = False) -> None:
        self.process.terminate()  # on which the script saves
        self.process.wait()


class Requeueable:
    """What submitit runs. When the job is preempted or out of time, the script saves and the job starts again."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch

    def __call__(self) -> None:
        # Slurm sends submitit's warning, SIGUSR2, to the script too, which it would kill unsaved.
        self.process = self.launch.start(preexec_fn=lambda: signal.signal(signal.SIGUSR2, signal.SIG_IGN))
        try:
            while self.process.poll() is None:  # not wait(), whose lock would block `checkpoint`, a signal handler
                time.sleep(0.2)
        finally:
            self.process.terminate()
        if self.process.returncode in (128 + signal.SIGTERM, -signal.SIGTERM):
            sys.exit(1)  # Slurm is stopping the job and may requeue it. A returned result would mark it as over.

    def checkpoint(self) -> Any:
        from submitit.helpers import DelayedSubmission

        if hasattr(self, "process"):
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):  # then its last checkpoint will have to do
                self.process.wait(60)
            self.process.kill()
        return DelayedSubmission(Requeueable(self.launch))


def make_executor(cluster: str, folder: Path, settings: dict[str, Any]) -> Any:
    try:
        import submitit
    except ImportError:
        raise StudyError("--executor needs submitit: pip install submitit") from None
    try:
        executor = submitit.AutoExecutor(folder, cluster, slurm_max_num_timeout=100)
        executor.update_parameters(**{"timeout_min": 60} | settings)
    except (RuntimeError, NameError, ValueError, AssertionError) as error:
        raise StudyError(f"submitit cannot run on {cluster} with --submitit {settings}: {error}") from error
    return executor
