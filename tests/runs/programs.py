"""Runs a script's command line without the seconds that a new Python takes: in this process, or in a fork of it."""

import contextlib
import gc
import json
import multiprocessing
import os
import select
import shlex
import signal
import sys
from unittest import mock

import pytest
import torch
from scripts import SELFPLAY, command_line

from mask_tools.errors import errors_as_messages
from mask_tools.runs import signals
from mask_tools.stepping import envs, workers

PATIENCE = 60  # seconds, and less than a hung env sleeps


def wrapped(script, wrapper, **keywords):
    """The flags for the script's toy env inside a wrapper from run_envs.py."""
    kwargs = {"toy": script.toy, "game": script is SELFPLAY, "wrapper": wrapper, **keywords}
    return {"env_id": "run_envs:make", "env_kwargs": json.dumps(kwargs)}


def main(script, words):
    """The script's own `__main__` block. Its hook for uncaught errors is taken back, so this stands in for that."""
    source = script.path.read_text()
    with mock.patch.multiple(sys, argv=[str(script.path), *words], excepthook=sys.excepthook), errors_as_messages():
        exec(source[source.index('if __name__ == "__main__":') :], vars(script.module) | {"__name__": "__main__"})


def parse(script, *words):
    with mock.patch.multiple(sys, argv=["script", *map(str, words)], excepthook=sys.excepthook):
        return script.module.Args.from_command_line()


def again(script, run_dir, env_id, **flags):
    main(script, command_line({"run_dir": run_dir, "env_id": env_id} | flags))


def advised_words(script, output):
    """What follows `python SCRIPT` in the command that the output gives for going on."""
    python, path, *words = shlex.split(output.partition("go on with: ")[2].splitlines()[0])
    assert (python, path) == ("python", str(script.path))
    return words


class Program:
    """A forked script in a process group of its own. `prepare` runs in it first."""

    def __init__(self, script, flags, grace=PATIENCE, prepare=lambda: None):
        torch.optim.Adam([torch.zeros(1)])  # its first use imports for seconds, which no fork should repeat
        self.pipe, other_end = os.pipe()

        def run():
            gc.disable()  # a collection would make the system copy most of the parent's memory
            os.setsid()
            os.dup2(other_end, 1)
            os.dup2(other_end, 2)
            sys.stdout = sys.stderr = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
            signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup
            signals.GRACE_SECONDS = envs.GRACE_SECONDS = workers.GRACE_SECONDS = grace
            prepare()
            main(script, command_line(flags))

        self.process = multiprocessing.get_context("fork").Process(target=run)
        self.process.start()
        os.close(other_end)
        self.output = ""

    def read(self, until=None):
        """Every process of the run holds the pipe, so its end shows that none is left."""
        while not (until and until in self.output):
            if not select.select([self.pipe], [], [], PATIENCE)[0]:
                self.kill()
                pytest.fail(f"a process of the run is still there:\n{self.output}")
            if not (more := os.read(self.pipe, 2**16)):
                break
            self.output += more.decode()

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def finish(self):
        self.read()
        self.process.join()
        os.close(self.pipe)
        return self.process.exitcode, self.output
