"""The learning study's commands are valid, and its judge scores a study's run folders."""

import importlib
import shlex

import pytest
import tyro
from scripts import ROOT

from benchmark import store
from benchmark.judges import learning
from mask_tools import study
from mask_tools.studies.grid import read_study

TRIALS = [trial for trial in read_study(ROOT / "benchmark/studies/learning.toml") if trial.seed == 1]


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
    assert (store.name_of(row), row["measure"]) == (["taxi+x", "ppo", "5"], "exact Taxi return")
    assert -200 <= float(row["score"]) < -190
    assert capsys.readouterr().out.count("exact Taxi return") == 1
