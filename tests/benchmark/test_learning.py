"""The learning study's commands are valid, and its judge scores a study's run folders."""

import importlib
import json
import shlex
from unittest import mock

import pytest
import tyro
from scripts import ROOT

from benchmark import report, store
from benchmark.judges import learning
from mask_tools import study
from mask_tools.studies.grid import read_study

TRIALS = [trial for trial in read_study(ROOT / "benchmark/studies/learning.toml") if trial.seed == 11]


def test_every_command_has_flags_that_its_script_takes_and_every_published_row_has_a_command():
    for trial in TRIALS:
        path, *words = shlex.split(trial.command)
        tyro.cli(importlib.import_module(path.removesuffix(".py").replace("/", ".")).Args, args=words)
    published = {(row["task"], row["learner"]) for row in store.read(store.PUBLISHED / "learning.csv")}
    assert published <= {(trial.task, trial.strategy) for trial in TRIALS}
    assert set(learning.MEASURES) <= {trial.task.partition("+")[0] for trial in TRIALS}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_an_untrained_taxi_is_judged_once_to_pay_for_all_200_steps(tmp_path, capsys):
    command = "ppo_mask.py --env-id Taxi-v4 --total-timesteps 1 --learning-rate 0 --eval-episodes 0"
    (tmp_path / "s.toml").write_text(f'seeds = [5]\n[[grid]]\ntasks = ["taxi+x"]\nstrategies.ppo = "{command}"')
    with pytest.raises(SystemExit, match="no run has finished"):
        learning.main(tmp_path, tmp_path / "scores.csv")
    study.main(study.Args(str(tmp_path / "s.toml"), runs_dir=tmp_path))
    for _ in range(2):
        learning.main(tmp_path, tmp_path / "scores.csv")
    [row] = store.read(tmp_path / "scores.csv")
    assert store.name_of(row) == ["taxi+x", "ppo", "5"]
    assert -200 <= json.loads(row["scores"])["exact return"] < -190
    assert capsys.readouterr().out.count("exact return") == 1


def test_a_battle_is_judged_against_all_four_bots_from_both_corners(monkeypatch):
    def against(policy, args, bot, games, corner):
        return {("Coac", "bottom-right"): 0.2, ("WorkerRush", "top-left"): 0.6}.get((bot, corner), 1.0), games

    monkeypatch.setattr(learning.battle, "against", against)
    scores, _ = learning.wins_against_bots(mock.Mock())
    assert list(scores.values()) == pytest.approx([6.8 / 8, 0.2])


def test_each_measure_and_baseline_has_cells_of_its_own(tmp_path, monkeypatch):
    run = {"task": "t", "learner": "l", "command": "a.py", "weights": "w", "baselines": '{"rule": 1500}'}
    rows = [run | {"seed": seed, "scores": json.dumps({"mean": seed, "worst": seed / 4})} for seed in (1, 2)]
    store.write_all(tmp_path / "learning.csv", rows)
    monkeypatch.setattr(report, "RESULTS", tmp_path)
    assert report.learning_table(["t/l"]).splitlines()[2:] == [
        "| t/l | `a.py` | mean | 1 / 2 | rule | 1,500 |",
        "|  |  | worst | 0.25 / 0.5 |  |  |",
    ]
