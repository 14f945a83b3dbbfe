"""A study never mixes runs of different scripts or flags, and never takes a new spelling for a change."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from scripts import ROOT
from stand_ins import FULL, full_run, starts

from mask_tools import study
from mask_tools.errors import InputError
from mask_tools.studies.grid import read_study
from mask_tools.studies.launch import Launch
from mask_tools.studies.results import read_results
from mask_tools.studies.scripts import imported_code

RUN = Path("runs/s/a/ppo/1")


def write_study(flags="", own="", seeds="[1]", more=""):
    grid = f"tasks = ['a']\nflags = '''{flags} '''\nstrategies.ppo = '''script.py {own} '''\n{more}"
    Path("s.toml").write_text(f"seeds = {seeds}\n[[grid]]\n{grid}")


def run(**args):
    study.main(study.Args("s.toml", **args))


def edit(old, new):
    assert old in FULL
    Path("script.py").write_text(FULL.replace(old, new))


def test_a_strategys_flags_win_over_the_grids_in_any_spelling(here):
    write_study("--gamma 0.5 --norm-reward --sizes 1 2 --lr 3", "--sizes=4 --no_norm_reward --gamma 0")
    assert read_study("s.toml")[0].command == "script.py --sizes=4 --no_norm_reward --gamma 0 --lr 3"


def test_keywords_of_the_env_that_a_strategy_drops_are_pointed_out(here, capsys):
    write_study("""--env-kwargs '{"size": 4, "cost": 0}'""", """--env-kwargs '{"cost": 1}'""")
    assert read_study("s.toml")[0].words == ["--env-kwargs", '{"cost": 1}']
    assert "lacks ['size']" in capsys.readouterr().err


def test_another_spelling_or_a_comment_is_no_change(here):
    write_study("""--steps 1e5 --env-kwargs '{"a": 1, "b": 2}' --lr 0.10""")
    run()
    write_study("--lr=.1 --gamma 0.99 --norm-reward", """--env_kwargs '{"b":2,"a":1}' --steps 100_000""")
    edit("import json", '"""Mine."""\n# a comment\n\nimport json')
    run()
    shutil.rmtree(RUN)
    run()
    assert len(starts(here)) == 1


def test_a_changed_default_is_named_and_can_be_pinned(here):
    write_study()
    run()
    edit("0.99", "0.9")
    with pytest.raises(InputError, match=r"a/ppo, seeds 1: --gamma was 0\.99, and is 0\.9\n"):
        run()
    write_study(seeds="[1, 2]", more="old_defaults = '--gamma 0.99'")
    run()
    runs = pd.read_csv("runs/s/runs.csv")
    assert runs["command"].tolist() == ["script.py", "script.py --gamma 0.99"] and runs["fingerprint"].nunique() == 1


@pytest.mark.parametrize("args", [{}, {"results": Path("new")}, {"runs_dir": Path("new"), "results": Path("runs/s")}])
def test_changes_are_found_from_the_folder_alone_and_from_the_row_alone(args, here):
    write_study("--lr 1")
    run()
    write_study("--lr 2")
    with pytest.raises(InputError, match="--lr was 1, and is 2"):
        run(**args)
    write_study("--lr 1")
    edit("10,3,10", "10,4,10")
    with pytest.raises(InputError, match=r"code of script\.py is not that of|is not the one that they ran"):
        run(**args)
    assert len(starts(here)) == 1


def test_a_new_seed_does_not_join_those_of_the_old_script(here):
    write_study()
    run()
    edit("10,3,10", "10,4,10")
    write_study(seeds="[2]")
    with pytest.raises(InputError, match="a/ppo, seeds 1: the code"):
        run()


def test_a_rerun_replaces_the_results_and_keeps_the_old_ones(here, capsys):
    write_study()
    run()
    before = {path.name: path.read_bytes() for path in RUN.iterdir()}
    edit("10,3,10", "10,4,10")
    run(rerun=True, dry_run=True)
    assert "--seed 1" in capsys.readouterr().out and not list(here.rglob("*set-aside*"))
    run(rerun=True)
    [folder] = RUN.parent.glob("1.set-aside-*")
    [rows] = here.glob("runs/s/set-aside-*")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before
    assert [read_results([one]).runs["return"].tolist() for one in (rows, Path("runs/s"))] == [[3], [4]]
    with pytest.raises(InputError, match="a/ppo/1 is there twice"):
        read_results([rows, Path("runs/s")])


def test_an_unfinished_run_is_not_resumed_by_another_script(here):
    write_study()
    run(results=Path("elsewhere"))
    (RUN / "result.json").rename(RUN / "checkpoint.pt")
    edit("10,3,10", "10,4,10")
    with pytest.raises(InputError, match="the code of"):
        run()


def test_a_failed_script_can_be_mended_and_tried_again(here):
    write_study()
    edit("import json", "import jsn")
    with pytest.raises(InputError, match="1 runs failed"):
        run()
    edit("", "")
    run()
    assert (RUN / "script.py").read_text() == FULL and not (RUN / "script-2.py").exists()


def test_a_script_that_is_edited_while_the_study_runs_is_not_started(here):
    write_study()
    [trial] = read_study("s.toml")
    edit("10,3,10", "10,4,10")
    with pytest.raises(InputError, match="edited while the study was running"):
        Launch(trial, RUN).start()


@pytest.mark.parametrize("module", ["network", "parts/__init__", "parts/deep", "my_env/__init__", "my_env/rules"])
def test_an_edit_to_an_imported_module_or_to_the_env_is_named_and_a_comment_is_not(module, here):
    sources = {
        "network": "from parts import size",
        "parts/__init__": "from .deep import size",
        "parts/deep": "size = 1",
        "my_env/__init__": "entry_point = 'my_env.rules:Rules'",
        "my_env/rules": "reward = 1",
        "parts/unused": "",
    }
    for name, source in sources.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(f"{name}.py").write_text(source)
    edit("import json", "import network, json")
    write_study("--env-id my_env:Mine-v0")
    run()
    Path(f"{module}.py").write_text(f"{sources[module]}  # a comment")
    Path("parts/unused.py").write_text("x = 2")
    run()
    [trial] = read_study("s.toml")
    Path(f"{module}.py").write_text(f"{sources[module]}\nx = 2")
    with pytest.raises(InputError, match="edited while the study was running"):
        Launch(trial, RUN).start()
    write_study("--env-id my_env:Mine-v0", seeds="[1, 2]")
    with pytest.raises(
        InputError, match=f"seeds 1: imported code differs: {module.removesuffix('/__init__').replace('/', '.')}\n"
    ):
        run()
    shutil.rmtree(RUN)
    with pytest.raises(InputError, match=r"seeds 1: script\.py, or a module that it imports"):
        run()
    assert len(starts(here)) == 1


def test_a_full_script_counts_our_package_as_its_code_and_no_library():
    modules = imported_code(ROOT / "ppo_mask.py", [])
    assert "mask_tools.runs.origin" in modules and {name.split(".")[0] for name in modules} == {"mask_tools", "envs"}


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_study_whose_runs_kept_no_script_is_reported_but_not_continued(has_folder, here):
    Path("runs/s").mkdir(parents=True)
    Path("runs/s/runs.csv").write_text("task,strategy,seed,steps,window,return,command\na,ppo,1,20,10,7,script.py\n")
    if has_folder:
        (full_run(RUN, [7]) / "command.txt").write_text("script.py")
    write_study(seeds="[1, 2]")
    with pytest.raises(InputError, match=r"a/ppo, seeds 1: .*script\.py"):
        run()
    assert not (here / "starts.txt").exists() and read_results([Path("runs/s")]).runs["return"].tolist() == [7]
    run(rerun=True)
    assert read_results([Path("runs/s")]).runs["return"].tolist() == [3, 3]
