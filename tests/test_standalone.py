"""mask_tools.standalone makes one file of any script, which trains as the script does and needs nothing of ours."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
from functools import cache

import pytest
from scripts import (
    ALPHAZERO,
    DDPG,
    EVERY_SCRIPT,
    LSTM,
    PPO_MASK,
    ROOT,
    as_script,
    command_line,
    each,
    fingerprint,
    finish,
    start,
)

from mask_tools.errors import InputError
from mask_tools.standalone import FLOORS, standalone


@cache
def ours(path):
    return standalone(path)


def one_file(text, tmp_path):
    (tmp_path / "edited.py").write_text(text, "utf-8")
    return standalone(tmp_path / "edited.py")


def dependencies(text):
    return tomllib.loads(re.sub("(?m)^# ", "", text.split("# ///")[1].removeprefix(" script")))["dependencies"]


@each([*EVERY_SCRIPT, ALPHAZERO])
def test_the_one_file_trains_as_the_script_does_and_each_resumes_the_others_run(script, tmp_path):
    alone = as_script(script, ours(script.path))
    for first, second, folder in [(script, alone, tmp_path / "a"), (alone, script, tmp_path / "b")]:
        first.train(folder)
        second.train(folder, resume=True, total_timesteps=128)
    assert fingerprint(tmp_path / "a") == fingerprint(tmp_path / "b")
    assert alone.module.Run is not script.module.Run


def test_no_one_file_has_an_undefined_name_or_an_unused_import(tmp_path):
    for script in [*EVERY_SCRIPT, ALPHAZERO]:
        (tmp_path / script.path.name).write_text(ours(script.path), "utf-8")
    words = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F", tmp_path]
    checked = subprocess.run(words, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_it_holds_only_the_plumbing_that_the_script_uses():
    def defined(script):
        return {getattr(node, "name", None) for node in ast.parse(ours(script.path)).body}

    assert {"Run", "find_mask", "SparseLinear"} <= defined(PPO_MASK)
    assert not {"ReplayBuffer", "bound_metrics", "Versus", "MaskInInfo"} & defined(PPO_MASK)
    assert {"ReplayBuffer", "bound_metrics"} <= defined(DDPG) and "mask_metrics" not in defined(DDPG)


def test_the_header_lists_the_projects_dependencies_and_what_an_edit_imports(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = dict(re.match(r"(\w+)(>=[\d.]+)", requirement).groups() for requirement in project)
    assert FLOORS.items() <= floors.items()
    edited = one_file(PPO_MASK.path.read_text() + "import yaml\nimport my_own_module\n", tmp_path)
    listed = {re.split("[<>=]", requirement)[0] for requirement in dependencies(edited)}
    assert {"torch", "tensorboard", "wandb", "pyyaml"} <= listed <= {*floors, "pyyaml"}


def test_an_edit_may_use_any_name_that_the_plumbing_has(tmp_path):
    source = PPO_MASK.path.read_text()
    theirs = {name for name in vars(as_script(PPO_MASK, ours(PPO_MASK.path)).module) if "__" not in name}
    clashing = sorted(name for name in theirs if not re.search(rf"\b{name}\b", source))
    assert {"Player", "ConditionalArgs", "shlex", "importlib", "FORMS"} <= set(clashing)
    edit = "".join(f"{name} = 'é'\n" for name in clashing)
    edit += "from mask_tools.reading.observations import Joined as Together\nfrom mask_tools import JointActions\n"
    alone = as_script(PPO_MASK, one_file(source + edit, tmp_path))
    alone.train(tmp_path / "alone")
    PPO_MASK.train(tmp_path / "script")
    assert fingerprint(tmp_path / "alone") == fingerprint(tmp_path / "script")
    assert alone.module.Player == "é" and alone.module.Together.split and alone.module.JointActions.step


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("import mask_tools", "Write `from mask_tools import NAME`"),
        ("from mask_tools import Adam", "`from mask_tools import Adam` names no function"),
        ("def f():\n    from mask_tools import Versus", "move it to the top"),
        ("from mask_tools import ImitationArgs", "another script's network"),
        ("def f(:", "cannot read"),
    ],
)
def test_what_it_cannot_inline_is_refused(edit, message, tmp_path):
    with pytest.raises(InputError, match=re.escape(message)):
        one_file(f"{PPO_MASK.path.read_text()}{edit}\n", tmp_path)


@pytest.mark.parametrize("line", ["layers import image_encoder", "runs.flags import Default", "released import x"])
def test_a_copy_from_an_earlier_release_is_sent_to_the_changelog(line, tmp_path):
    with pytest.raises(InputError, match=r"earlier release, CHANGELOG\.md"):
        one_file(f"from mask_tools.errors import InputError\nfrom mask_tools.{line}\n", tmp_path)


def test_a_file_saved_on_windows_reads_like_any_other_and_a_minimal_script_stays_as_it_is(tmp_path):
    (tmp_path / "mine.py").write_text(PPO_MASK.path.read_text(), "utf-8-sig", newline="\r\n")
    assert standalone(tmp_path / "mine.py") == ours(PPO_MASK.path)
    assert standalone(ROOT / "minimal/ppo_mask.py").endswith((ROOT / "minimal/ppo_mask.py").read_text())


def test_the_printed_file_runs_where_the_package_cannot_be_imported(tmp_path):
    words = [sys.executable, "-m", "mask_tools.standalone", LSTM.path]
    (tmp_path / "mine.py").write_bytes(subprocess.run(words, cwd=ROOT, capture_output=True, check=True).stdout)
    (tmp_path / "mask_tools.py").write_text("raise ImportError('not here')")
    shutil.copy(ROOT / "tests/toy_envs.py", tmp_path)
    code, output = finish(start(["mine.py", *command_line(LSTM.flags("run"))], tmp_path, path=""))
    assert code == 0 and (tmp_path / "run/result.json").exists(), output
