"""The study runner, on the real ppo_mask.py and on a stand-in script that starts in no time."""

import contextlib
import importlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import tyro
from scripts import PPO_MASK, ROOT, checkpoint, command_line, episodes, finish, wait_for
from stand_ins import STOPPABLE, TOML, ForkedStudy, starts

from mask_tools import study
from mask_tools.errors import InputError
from mask_tools.studies.grid import read_study
from mask_tools.studies.jobs import starter
from mask_tools.studies.launch import Launch
from mask_tools.studies.results import read_results


def is_training(folder):
    return (folder / "episodes.csv").exists() and len(episodes(folder)) > 3


def child_of(pid):
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):  # that process has just ended
            if f"PPid:\t{pid}\n" in status.read_text():
                return int(status.parent.name)


def test_an_interrupted_study_goes_on_and_does_each_run_exactly_once(here):
    flags = PPO_MASK.flags("", total_timesteps=1500)
    del flags["run_dir"]
    command = shlex.join([str(PPO_MASK.path), *command_line(flags)])
    grid = f'tasks = ["toy"]\nstrategies.first = "script.py"\nstrategies.ppo = """{command} """'
    (here / "real.toml").write_text(f"seeds = [1]\n[[grid]]\n{grid}")
    process, run = ForkedStudy("real.toml", "--jobs", "1"), here / "runs/real/toy/ppo/1"
    wait_for(lambda: is_training(run), process)
    os.killpg(process.pid, signal.SIGINT)
    code, output = finish(process)
    assert code == 130 and "Traceback" not in output
    assert 0 < checkpoint(run)["global_step"] < 1500

    for _ in range(2):
        study.main(study.Args("real.toml"))
    log = (run / "log.txt").read_text()
    assert len(starts(here)) == 1 and log.count("legal actions from") == 2  # the starts of each script
    assert log.count("starting from the beginning") == log.count("eval_return_mean") == 1
    assert pd.read_csv("runs/real/runs.csv")["strategy"].tolist() == ["first", "ppo"]
    played = [int(row["step"]) for row in episodes(run)]  # nothing was played twice or lost
    assert played == sorted(played) and played[0] < 20 and played[-1] > 1500 - 20
    steps = [json.loads(line)["step"] for line in (run / "origin.jsonl").read_text().splitlines()]
    assert steps[0] == 0 < steps[1] and (run / "script.py").read_bytes() == PPO_MASK.path.read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_preempted_submitit_job_saves_and_resumes(here):
    (here / "script.py").write_text(STOPPABLE)
    launch = Launch(read_study("mine.toml")[0], here / "run")
    job = starter("submitit-local", here / "submitit", "{}")(launch)
    deadline = time.monotonic() + 120
    while not launch.read("log.txt").endswith("\n"):
        assert time.monotonic() < deadline and not job.done(), job.stderr()
        time.sleep(0.05)
    with pytest.raises(InputError, match="still training"):
        launch.start()
    for pid in (int(launch.read("log.txt").split()[-1]), child_of(job.job_id)):  # the script, and submitit's process
        os.kill(pid, signal.SIGUSR2)  # what Slurm sends before it takes the node away
    job.result()
    assert launch.finished() and launch.read("log.txt").count("training") == 1
    assert (launch.folder / "checkpoint.pt").exists()


@pytest.mark.parametrize("executor", ["processes", "submitit-local"])
def test_a_failed_run_is_reported_and_retried_alone(executor, here, capsys):
    args = study.Args("mine.toml", executor=executor, only=("a/*/2",))
    (here / "broken").touch()
    with pytest.raises(InputError, match=r"1 runs failed.* a/fragile/2"):
        study.main(args)
    assert "a/fragile/2: FAILED: error: it broke (see runs/mine/a/fragile/2/log.txt)" in capsys.readouterr().out
    assert pd.read_csv("runs/mine/runs.csv")["strategy"].tolist() == ["sound"]
    failures = pd.read_csv("runs/mine/failures.csv")
    assert failures["seed"].tolist() == [2] and failures["reason"][0].startswith("error: it broke")
    (here / "broken").unlink()
    study.main(replace(args, only=("a/*",), executor="processes"))  # a submitit job takes seconds to start
    assert sorted(folder for folder, *_ in starts(here)[2:]) == [
        f"runs/mine/a/{run}" for run in ("fragile/1", "fragile/2", "sound/1")
    ]
    assert pd.read_csv("runs/mine/runs.csv")["strategy"].tolist() == ["fragile", "sound"] * 2
    assert not (here / "runs/mine/failures.csv").exists()


def test_a_dry_run_prints_what_is_left_and_writes_nothing(here, capsys):
    study.main(study.Args("mine.toml", dry_run=True))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 8 and not (here / "runs").exists()
    assert lines[3] == "python script.py --env-id b --seed 1 --exp-name sound --run-dir runs/mine/b/sound/1 --resume"
    study.main(study.Args("mine.toml", only=("*/1",)))
    capsys.readouterr()
    study.main(study.Args("mine.toml", dry_run=True))
    assert capsys.readouterr().out.splitlines() == lines[4:]


def test_tracked_runs_are_grouped_by_strategy_and_task(here):
    study.main(study.Args("mine.toml", only=("b/sound/2",), track=True))
    assert starts(here) == [["runs/mine/b/sound/2", "sound", "b", "mine"]]
    assert Launch(read_study("mine.toml")[0], here, track=True).words[-1] == "--track"


def test_lost_records_are_rebuilt_and_lost_folders_are_not(here):
    study.main(study.Args("mine.toml", results=here / "first"))
    study.main(study.Args("mine.toml", results=here / "second"))
    study.main(study.Args("mine.toml", results=here / "first", runs_dir=here / "elsewhere"))
    assert len(starts(here)) == 8 and (here / "first/runs.csv").read_text() == (here / "second/runs.csv").read_text()


def test_a_new_threshold_is_applied_to_the_old_runs_without_training(here):
    for solved, share in ((5, 1), (2, 0.5)):
        (here / "mine.toml").write_text(f"{TOML}solved = {solved}\nwindow = 1")
        study.main(study.Args("mine.toml"))
        assert set(pd.read_csv("runs/mine/runs.csv")["t_solve"]) == {share} and len(starts(here)) == 8


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds = [1, 2]", "", "expected the keys"),
        ("flags", "flag", "no others than"),
        ("[1, 2]", "[1, 1]", "would share the folder a/fragile/1"),
        ("[1, 2]", '["1"]', "whole numbers"),
        ("[[grid]]", "[grid]", "`grid` is empty or of the wrong type"),
        ("$task", "x", r"put \$task in it"),
        ("$task", "$task --seed 3", "has --seed, which the runner sets"),
        ("$task", "'$task", "No closing quotation"),
        ('"script.py"', '"python script.py"', "must begin with a script's path"),
        ("--fragile", "--env-id c", r"put \$task in it"),
        ("sound =", "lr-0.1 =", "A name with a dot in it needs quotes"),
        ('"script.py"', f'"{ROOT / "LICENSE"}"', "LICENSE, or a module that it imports, is not valid Python"),
        ("tasks =", "tasks", r"mine.toml: .*line 4"),
    ],
)
def test_a_wrong_study_is_named(old, new, message, here):
    (here / "mine.toml").write_text(TOML.replace(old, new))
    with pytest.raises(InputError, match=message):
        study.main(study.Args("mine.toml"))
    assert not (here / "runs").exists()


def test_a_name_with_spaces_around_it_is_recorded_once(here):
    (here / "mine.toml").write_text(TOML.replace("sound =", '" sound " =').replace('"a"', '" a"'))
    for _ in range(2):
        study.main(study.Args("mine.toml", only=("a/sound/1",)))
    assert read_results([here / "runs/mine"]).runs["strategy"].tolist() == ["sound"] and len(starts(here)) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="limits the size of files")
@pytest.mark.parametrize("limit", ["ulimit -f 0", "touch runs"], ids=["full", "cannot be made"])
def test_a_folder_that_cannot_be_written_stops_the_study_with_one_line(limit, here):
    command = f"{limit}; {shlex.quote(sys.executable)} -B -m mask_tools.study mine.toml"
    ended = subprocess.run(["sh", "-c", command], capture_output=True, text=True)
    [line] = ended.stderr.splitlines()
    assert ended.returncode == 1 and "runs/mine" in line and "read-only" in line
    assert not list(here.rglob("*draft*")) and not (here / "starts.txt").exists()


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmark/studies/*.toml")), ids=lambda path: path.stem)
def test_the_bundled_studies_use_flags_that_the_scripts_have(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    trials = read_study(path)
    for trial in (trial for trial in trials if trial.seed == trials[0].seed):
        script, *words = Launch(trial, ROOT).words
        module = importlib.import_module(script.removesuffix(".py").replace("/", "."))
        monkeypatch.setattr(sys, "argv", [script, *words])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)
        args = module.Args.from_command_line() if hasattr(module.Args, "student") else tyro.cli(module.Args, args=words)
        assert args.exp_name == trial.strategy and isinstance(json.loads(args.env_kwargs), dict)


@pytest.mark.parametrize("release", ["0.1", "0.2", "0.3"])
def test_the_results_of_a_study_of_each_release_open_whole(release):
    path = ROOT / "tests/studies/stored" / release / "runs.csv"
    results = read_results([path.parent])
    stored = pd.read_csv(path)
    assert results.runs["return"][: len(stored)].tolist() == pytest.approx(stored["return"].tolist(), nan_ok=True)
    assert len(results.curves) == len(pd.read_csv(path.with_name("curves.csv")))


def test_each_run_of_the_battles_starts_from_the_clone_of_its_own_task_and_seed():
    clones, wins = (read_study(ROOT / f"benchmark/studies/battle_{name}.toml") for name in ("clones", "wins"))
    commands = [Launch(trial, Path()).words for trial in wins if trial.strategy == "from the clone"]
    starts_from = [words[words.index("--init-from") + 1] for words in commands]
    assert starts_from == [f"runs/battle_clones/{trial.name}" for trial in clones]
