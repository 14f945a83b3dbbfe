"""Scripts and a study that start in no time, and run folders whose figures are known."""

import json
import multiprocessing
import os
import runpy
import signal
import sys

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import text

from mask_tools import study

FULL = """
import json, os, pathlib, sys
class Args:
    seed: int = 1
    exp_name: str = "stand-in"
    run_dir: str | None = None
    resume: bool = False
    track: bool = False
    eval_only: bool = False
    gamma: float = 0.99
    norm_reward: bool = True
folder = pathlib.Path(sys.argv[sys.argv.index("--run-dir") + 1])
with open("starts.txt", "a") as file:
    print(folder.as_posix(), *(os.environ.get(f"WANDB_{x}") for x in ("RUN_GROUP", "JOB_TYPE", "TAGS")), file=file)
if "--fragile" in sys.argv and os.path.exists("broken"):
    sys.exit("error: it broke")
(folder / "episodes.csv").write_text("step,return,length\\n10,3,10\\n")
(folder / "result.json").write_text(json.dumps({"global_step": 20, "sps": 1}))
"""
# As a full script does, it saves on SIGTERM and exits with 143. It ends only once it has resumed.
STOPPABLE = FULL.replace(
    "with open(",
    """
import signal, time
def save(*_):
    (folder / "checkpoint.pt").touch()
    sys.exit(143)
if not ("--resume" in sys.argv and (folder / "checkpoint.pt").exists()):
    signal.signal(signal.SIGTERM, save)
    print("training as", os.getpid())
    time.sleep(100)
with open(""",
)
# Like a script of CleanRL, it has no --run-dir. It "logs" by copying events that the test has written.
MINIMAL = """
import argparse, os, pathlib, shutil, sys, time
parser = argparse.ArgumentParser()
parser.add_argument("--seed")
parser.add_argument("--exp-name")
parser.add_argument("--env-id")
args = parser.parse_args()
folder = getattr(args, "run_dir", None) or f"runs/{args.env_id}__{args.exp_name}__{args.seed}__{int(time.time())}"
shutil.copytree("template", folder, dirs_exist_ok=True)
with open("starts.txt", "a") as file:
    print(args.env_id, args.seed, os.getpid(), file=file)
while os.path.exists(f"hold-{args.seed}"):
    time.sleep(0.02)
sys.exit("ValueError: it broke" if os.path.exists("broken") else 0)
"""
TOML = """
seeds = [1, 2]
[[grid]]
tasks = ["a", "b"]
flags = "--env-id $task"
strategies = { fragile = "script.py --fragile", sound = "script.py" }
"""


class ForkedStudy:
    """`python -m mask_tools.study WORDS` in a process group of its own, with what the tests use of a Popen."""

    def __init__(self, *words):
        def run():
            os.setsid()
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell job ignores it
            sys.argv = ["study", *words]
            sys.stdout = sys.stderr = open("study.log", "w", buffering=1)  # noqa: SIM115
            runpy.run_path(study.__file__, run_name="__main__")

        self.process = multiprocessing.get_context("fork").Process(target=run)
        self.process.start()
        self.pid, self.kill = self.process.pid, self.process.kill

    def poll(self):
        return self.process.exitcode

    def communicate(self, timeout):
        self.process.join(timeout)
        self.returncode = self.poll()
        with open("study.log") as log:
            return log.read(), None


def starts(here):
    return [line.split() for line in (here / "starts.txt").read_text().splitlines()]


def write_events(folder, scalars, flags=None, time=1000, goes_on_from=None):
    """`scalars` has (tag, step, value) or, with the seconds since the start, (tag, step, value, seconds)."""
    events = [Event(wall_time=time, file_version="brain.Event:2")]
    if goes_on_from is not None:
        events.append(Event(wall_time=time, step=goes_on_from, session_log=SessionLog(status=SessionLog.START)))
    if flags:
        table = "|param|value|\n|-|-|\n" + "\n".join(f"|{name}|{value}|" for name, value in flags.items())
        events.append(Event(wall_time=time, summary=text("hyperparameters", table)))
    for tag, step, value, *seconds in scalars:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value)])
        events.append(Event(wall_time=time + sum(seconds), step=step, summary=summary))
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"events.out.tfevents.{time}.host"
    with path.open("wb") as file:
        for event in events:
            RecordWriter(file).write(event.SerializeToString())
    return path


def minimal_run(folder, returns, time=1000, **flags):
    """An episode every 100 steps and 2 seconds."""
    scalars = [("charts/episodic_return", 100 * i, x, 2 * i) for i, x in enumerate(returns, 1)]
    scalars += [("losses/entropy", 100 * i, 1 / i, 2 * i) for i in range(1, len(returns) + 1)]
    flags = {"env_id": "Maze", "exp_name": "ppo", "seed": 1, "total_timesteps": 100 * len(returns)} | flags
    write_events(folder, scalars, flags, time)
    return folder


def full_run(folder, returns, **evaluation):
    kl = [("losses/approx_kl", 250, 0.25), ("losses/approx_kl", 500, 0.75), ("losses/old_approx_kl", 250, -0.5)]
    write_events(folder, kl)
    rows = [f"{100 * (i + 1)},{x - 5},100,{x},{i}\n" for i, x in enumerate(returns)]
    (folder / "episodes.csv").write_text("step,return,length,unpenalised_return,a_null\n" + "".join(rows))
    (folder / "result.json").write_text(json.dumps({"global_step": 100 * len(returns), "sps": 7.2, **evaluation}))
    return folder
