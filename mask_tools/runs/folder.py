"""Makes and locks a run's folder, and works out what the run starts from."""

import errno
import os
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from mask_tools.errors import InputError
from mask_tools.runs.args import RunArgs
from mask_tools.runs.checkpoints import Checkpoint, read_checkpoint
from mask_tools.runs.flags import as_flag, env_flags, print_changes, uses_checkpoint

NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)  # as some clusters' file systems answer


def new_folder(args: RunArgs) -> Path:
    stamp = int(time.time())
    while True:  # a run that started in the same second makes this one take the next
        folder = Path("runs", re.sub(r"[^\w.-]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}__{stamp}"))
        try:
            folder.mkdir(parents=True)
            return folder
        except FileExistsError:
            stamp += 1
        except OSError as error:
            raise InputError(f"{folder} cannot be written: choose a --run-dir ({error})") from error


@contextmanager
def only_writer(folder: Path, is_ours: bool) -> Iterator[None]:
    """The system holds the lock for this process, so a kill leaves none behind. A folder that `is_ours`, and
    is left empty, is removed.
    """
    lock = filelock.FileLock(folder / "lock", timeout=0, fallback_to_soft=False)  # a marker file outlives a kill
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"{folder} is taken: another process is writing to it") from None
    except OSError as error:
        if error.errno not in NO_LOCKS:
            raise InputError(f"{folder} cannot be written: choose another --run-dir ({error})") from error
        warnings.warn(f"the file system of {folder} has no locks: nothing keeps a second writer out", stacklevel=1)
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            if set(os.listdir(folder)) <= {"lock"}:
                (folder / "lock").unlink(missing_ok=True)
                if is_ours:
                    folder.rmdir()


def checkpoint_to_resume(args: RunArgs, folder: Path) -> Checkpoint | None:
    """None for a new run. Refuses a folder that holds another run."""
    if not uses_checkpoint(args, folder):
        if (folder / "checkpoint.pt").exists() or (folder / "result.json").exists():
            raise InputError(f"{folder} is taken: choose another --run-dir, or --resume if it holds a checkpoint")
        if args.resume:
            print(f"no checkpoint in {folder} yet: starting from the beginning, with only the given flags")
        return None
    checkpoint = read_checkpoint(folder, lazy=args.eval_only, script=args.algorithm)
    if not args.eval_only and ("student" in checkpoint["args"]) != hasattr(args, "student"):
        raise InputError(f"{folder} is another script's run: start a new one from its weights with --init-from")
    stored = env_flags({name: value for name, value in checkpoint["args"].items() if hasattr(args, name)})
    given = env_flags(vars(args))
    if stored != given:
        raise InputError(f"{folder} was trained with {stored}, not {given}: repeat {stored}")
    print_changes(checkpoint["args"], args)
    if args.init_from and args.init_from != checkpoint["args"].get("init_from"):
        print(f"--init-from {args.init_from} is not used: {folder} goes on from its own checkpoint")
    return checkpoint


def checkpoint_to_start_from(args: RunArgs) -> Checkpoint | None:
    """That of --init-from."""
    if not args.init_from:
        return None
    other = read_checkpoint(args.init_from, lazy=True)
    for name in other["network_flags"]:
        if other["args"].get(name) and not hasattr(args, name):  # the weights might fit, and mean nothing
            raise InputError(f"{args.init_from} was trained with {as_flag(name)}, which this script does not have")
    print_changes(other["args"], args)
    return other
