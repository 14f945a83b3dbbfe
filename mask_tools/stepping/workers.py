"""Runs an env in a process of its own, for --async-envs."""

import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from mask_tools.errors import InputError
from mask_tools.stepping.stepper import Stepper

STOP_SIGNALS = [signum for signum in signal.Signals if signum.name in ("SIGINT", "SIGTERM", "SIGHUP")]
GRACE_SECONDS = 10  # for the current update after a signal, and again for the workers to close


def exit_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    for child in multiprocessing.active_children():  # the env's own, which would keep other workers waiting here
        child.kill()
    os._exit(1)


def sendable(error: Exception) -> Exception:
    """Pickling drops an exception's traceback, and fails for some exceptions."""
    if isinstance(error, InputError):
        return error
    trace = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(repr(error))
    error.add_note(trace)
    return error


def work(pipe: Any, make: Callable[[], Stepper]) -> None:
    """A worker's life: it calls its stepper's methods as it is asked to, and sends back each result or exception."""
    # A signal to the whole process group must leave the main process time to save. SIG_IGN would do that too,
    # but any simulator that the env starts would inherit it.
    for signum in STOP_SIGNALS:
        signal.signal(signum, lambda *_: None)
    if hasattr(os, "register_at_fork"):  # a process that the env forks must obey `terminate`, and not hide our death
        os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))
        os.register_at_fork(after_in_child=pipe.close)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    stepper = None
    for method, values in iter(pipe.recv, "close"):
        try:
            stepper = stepper or make()
            pipe.send(getattr(stepper, method)(*values))
        except Exception as error:
            pipe.send(sendable(error))
    if stepper:
        stepper.close()


class Worker:
    """A stepper in a process of its own, for --async-envs."""

    def __init__(self, make: Callable[[], Stepper]) -> None:
        self.pipe, other_end = multiprocessing.Pipe()
        self.process = multiprocessing.Process(target=work, args=(other_end, make))
        self.process.start()
        other_end.close()

    def send(self, message: Any) -> None:
        with suppress(OSError):  # it has died, which `receive` reports
            self.pipe.send(message)

    def receive(self) -> Any:
        try:
            answer = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join(GRACE_SECONDS)
            raise InputError(f"its worker process died with exit code {self.process.exitcode}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def end_by(self, deadline: float) -> None:
        # The pipe shows when it has ended. `join` would not wait, once a signal has ended the fork server.
        with suppress(EOFError, OSError):
            while self.pipe.poll(max(deadline - time.monotonic(), 0)):
                self.pipe.recv_bytes()
        self.process.join(max(deadline - time.monotonic(), 0))
        self.process.kill()
