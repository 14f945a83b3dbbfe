"""Finds the microRTS engine, and starts the JVM that it runs in."""

import gc
import importlib.metadata
import os
from pathlib import Path
from typing import Any

import gymnasium as gym

JVM_OPTIONS = (
    "-Djava.awt.headless=true",
    "-Xrs",  # leaves SIGINT and SIGTERM to Python, whose handlers save a checkpoint
    "-XX:+UseSerialGC",  # a game is a few kilobytes, so it needs no collector threads
    "-Xmn96m",  # keeps Java's collections rare: JPype follows each with Python's, which is slow once torch is loaded
    "-Xms112m",
    "-Xmx256m",
    "-XX:-UsePerfData",  # no file per process in the temporary folder
)

_jvm_pid: int | None = None  # the process that started the JVM


def find_engine() -> Path:
    """The folder with the engine's jar and maps. Raises, with what to install, if a part is missing. Starts no JVM."""
    missing = []
    try:
        import jpype

        jpype.getDefaultJVMPath()
    except ImportError:
        missing.append("JPype")
    except (ValueError, OSError):  # JPype's JVMNotFoundException is a ValueError
        missing.append("Java")
    try:
        # Only the wheel's files are used. Importing it would need the old gym.
        wheel = importlib.metadata.distribution("gym-microrts")
        if wheel.version != "0.1.3":
            missing.append(f"gym-microrts 0.1.3 (found {wheel.version})")
    except importlib.metadata.PackageNotFoundError:
        missing.append("gym-microrts")
    if missing:
        raise gym.error.DependencyNotInstalled(
            f"The microRTS envs cannot find {' or '.join(missing)}. They need all three of:\n"
            "    pip install JPype1\n"
            "    pip install --no-deps gym-microrts==0.1.3\n"
            "    a Java runtime, such as `apt install default-jre-headless` (set JAVA_HOME if it is not found)"
        )
    return Path(str(wheel.locate_file("microrts")))


def refuse_forked_jvm() -> None:
    # A fork copies the JVM's memory but not its threads, so the child would wait for ever at its first collection.
    if _jvm_pid is not None and _jvm_pid != os.getpid():
        raise RuntimeError(
            "This process was forked after its parent started the JVM, and a JVM does not survive a fork. "
            "Start the workers before the parent's first microRTS reset, or spawn them: "
            "AsyncVectorEnv(..., context='spawn')."
        )


def start_jvm(folder: Path) -> None:
    """Starts this process's one JVM, unless that is done. All envs in the process share it."""
    global _jvm_pid
    if _jvm_pid is not None:
        return
    import jpype.config

    jpype.addClassPath(folder / "microrts.jar")  # this also works on a JVM that other code has started
    jpype.addClassPath(folder / "Coac.jar")  # second, since it holds an older engine beside the bot
    if not jpype.isJVMStarted():
        jpype.config.destroy_jvm = False  # at exit that would wait for ever if another thread had started it
        jpype.startJVM(*JVM_OPTIONS, ignoreUnrecognized=True, interrupt=False)
        # JPype makes Python's garbage collector start Java's. That hangs any process forked later, even one that
        # never touches microRTS, and a heap this small does not need it.
        gc.callbacks[:] = [hook for hook in gc.callbacks if getattr(hook, "__module__", None) != "_jpype"]
    _jvm_pid = os.getpid()
    # The engine prints a line for each game and a stack trace for each pair of orders that collide.
    system, stream = jpype.JClass("java.lang.System"), jpype.JClass("java.io.OutputStream")
    silence = jpype.JClass("java.io.PrintStream")(stream.nullOutputStream())
    system.setOut(silence)
    system.setErr(silence)


def hidden_field(java_object: Any, name: str) -> Any:
    """A field that is not public."""
    field = java_object.getClass().getDeclaredField(name)
    field.setAccessible(True)
    return field
