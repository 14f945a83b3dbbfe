"""Scripts that cannot resume, and may have no --run-dir, as strategies."""

import os
import signal
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
from scripts import ALL, ROOT, finish, wait_for
from stand_ins import MINIMAL, ForkedStudy, minimal_run, starts

from mask_tools import study
from mask_tools.errors import InputError
from mask_tools.optional import needs_extra
from mask_tools.standalone import standalone
from mask_tools.studies.grid import read_study
from mask_tools.studies.scripts import outline

WITH_RUN_DIR = MINIMAL.replace("args = ", 'parser.add_argument("--run-dir")\nargs = ')
ARGS = study.Args("s.toml", jobs=1)


@pytest.fixture(params=[MINIMAL, WITH_RUN_DIR], ids=["without --run-dir", "with --run-dir"])
def mine(request, here):
    minimal_run(here / "template", [1, 2, 6])
    (here / "mine.py").write_text(request.param)
    grid = "tasks = ['a']\nflags = '--env-id $task'\nstrategies = { '-my/ppo' = 'mine.py' }"
    (here / "s.toml").write_text(f"seeds = [1, 2, 3]\n[[grid]]\n{grid}")
    return here / "runs/s/a/-my_ppo"


def test_its_exit_code_and_events_are_its_result(mine, here):
    (here / "broken").touch()
    with pytest.raises(InputError, match="3 runs failed"):  # though all the events are there
        study.main(ARGS)
    assert pd.read_csv("runs/s/failures.csv")["reason"][0].startswith("ValueError: it broke")
    (here / "broken").unlink()
    for _ in range(2):
        study.main(ARGS)
    runs = pd.read_csv("runs/s/runs.csv")
    assert runs[["steps", "return"]].values.tolist() == [[300, 3]] * 3 and len(starts(here)) == 6
    assert os.listdir("runs") == ["s"] and len(list(mine.glob("*.set-aside-*/*tfevents*"))) == 3
    assert (mine / "2/script.py").read_text() == (here / "mine.py").read_text()
    assert "mine.py --env-id a --seed 2" in (mine / "2/origin.jsonl").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize("mine", [MINIMAL], ids=["without --run-dir"], indirect=True)
@pytest.mark.parametrize(("signum", "seeds"), [(signal.SIGKILL, "123"), (signal.SIGTERM, "1223")])
def test_a_killed_study_loses_no_finished_run_and_restarts_an_unfinished_one(signum, seeds, mine, here):
    (here / "hold-2").touch()
    process = ForkedStudy("s.toml", "--jobs", "1")
    try:
        wait_for(lambda: (here / "starts.txt").exists() and len(starts(here)) == 2, process)
        os.kill(process.pid, signum)
        finish(process)
    finally:
        (here / "hold-2").unlink()
    deadline = time.monotonic() + 60
    while signum == signal.SIGKILL and not (mine / "2/exit_code.txt").exists():  # seed 2 outlives the study
        assert time.monotonic() < deadline
        time.sleep(0.02)
    study.main(ARGS)
    assert "".join(seed for _, seed, _ in starts(here)) == seeds
    assert pd.read_csv("runs/s/runs.csv")["seed"].tolist() == [1, 2, 3]


def test_our_scripts_are_told_apart():
    assert all(outline(script.path.read_bytes()).is_full for script in ALL)
    assert outline(standalone(ALL[0].path).encode()).is_full and outline(b"from ppo_mask import *").is_full
    for path in ROOT.glob("minimal/*.py"):
        assert not outline(path.read_bytes()).is_full and "seed" in outline(path.read_bytes()).takes


def test_a_script_is_found_here_then_beside_the_study_then_among_ours(here):
    (here / "paper").mkdir()
    (here / "paper/s.toml").write_text("seeds = [1]\n[[grid]]\ntasks = ['a']\nstrategies.ppo = 'ppo_mask.py'")
    for place in (ROOT, Path("paper"), Path()):
        if place != ROOT:
            (place / "ppo_mask.py").write_text(MINIMAL)
        assert Path(read_study("paper/s.toml")[0].path) == place / "ppo_mask.py"


def test_a_missing_package_is_named_with_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tabulate", None)
    with (
        pytest.raises(SystemExit, match="tabulate is missing: pip install matplotlib pandas tabulate"),
        needs_extra("studies"),
    ):
        import tabulate  # noqa: F401
