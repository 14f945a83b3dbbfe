"""Works through a study's runs, as local processes or as submitit jobs, and records each as it ends."""

import json
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mask_tools.errors import InputError
from mask_tools.optional import needs_extra
from mask_tools.studies.launch import Launch
from mask_tools.studies.records import Records


class LocalJob:
    """The part of a submitit job's interface that `run_all` uses."""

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

    def checkpoint(self) -> object:
        from submitit.helpers import DelayedSubmission

        if hasattr(self, "process"):
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):  # then its last checkpoint will have to do
                self.process.wait(60)
            self.process.kill()
        return DelayedSubmission(Requeueable(self.launch))


def starter(executor: str, folder: Path, settings: str) -> Callable:
    """A function that takes a launch, and returns its running job."""
    if executor == "processes":
        return LocalJob
    with needs_extra("slurm"):
        import submitit
    try:
        cluster = submitit.AutoExecutor(folder, executor.removeprefix("submitit-"), slurm_max_num_timeout=100)
        cluster.update_parameters(**{"timeout_min": 60} | json.loads(settings))
    except (RuntimeError, NameError, ValueError, TypeError, AssertionError) as error:
        raise InputError(f"--executor {executor} fails with --submitit {settings} (a JSON object): {error}") from error
    return lambda launch: cluster.submit(Requeueable(launch))


def run_all(launches: list[Launch], start: Callable, jobs: int, records: Records) -> list[str]:
    """Returns the names of the runs that failed."""
    waiting = deque(launches)
    running: list[tuple[Launch, LocalJob]] = []
    failed = []
    try:
        while waiting or running:
            ended = next((pair for pair in running if pair[1].done()), None)
            if not ended and (not waiting or len(running) >= jobs):
                records.save()
                time.sleep(0.05)
                continue
            launch = running.pop(running.index(ended))[0] if ended else waiting.popleft()
            try:
                if not ended and not launch.finished():
                    running.append((launch, start(launch)))
                    continue
                launch.gather()
                if not launch.finished():
                    raise InputError(launch.failure())
                outcome = f"return {records.add(launch.trial, launch.folder)['return']:.4g}"
            except OSError:  # a full or read-only folder, in which the other runs would fail too
                raise
            except (InputError, RuntimeError, ValueError, SyntaxError) as error:  # submitit raises RuntimeErrors
                failed.append(launch.trial.name)
                records.add_failure(launch.trial, str(error))
                outcome = f"FAILED: {error}"
            done = len(launches) - len(waiting) - len(running)
            print(f"[{done}/{len(launches)}] {launch.trial.name}: {outcome}", flush=True)
    finally:
        for _, job in running:
            job.cancel(check=False)
        records.save()
    return failed
