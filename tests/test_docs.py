"""The examples in the docs run, briefly, and what the docs quote exists."""

import importlib
import re
import shlex
import sys
from dataclasses import replace
from functools import wraps
from pathlib import Path
from unittest import mock

import pytest
import tyro
import yaml
from scripts import ALL, HAS_ENGINE, PPO_MASK, ROOT, scalars

import ppo_mask

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(?s)(?:Save this as `([\w.]+)`:\n\n)?```(\w+)\n(.*?)```")
COMMAND = re.compile(r"(?m)(?:^|&& )python (?:-m )?([\w./]+)(.*)$")


def run_command(program, words):
    module = importlib.import_module(program.removesuffix(".py").replace("/", "."))
    if program.startswith("benchmark."):  # long runs: only their flags are checked
        tyro.cli(wraps(module.main)(lambda *_, **__: None), args=words)
    elif program == "envs.schedules":
        tyro.cli(module.main, args=words)
    elif program in ("mask_tools.export", "mask_tools.record"):
        module.main(tyro.cli(module.Args, args=words))
    elif program.startswith("mask_tools."):  # their own tests run them
        tyro.cli(module.Args, args=words)
    elif program.startswith("minimal/"):
        args = tyro.cli(module.Args, args=words)
        result = module.train(replace(args, total_timesteps=100, eval_episodes=1, num_envs=2))
        assert result["global_step"] >= 100
    else:
        with mock.patch.multiple(sys, argv=[program, *words], excepthook=sys.excepthook):
            args = module.Args.from_command_line()
        folder = args.run_dir or f"run-{len(list(Path().iterdir()))}"
        result = module.train(replace(args, total_timesteps=100, eval_episodes=1, num_envs=2, run_dir=folder))
        assert result["global_step"] >= 100
        assert not args.capture_video or list(Path(folder).glob("videos/*.mp4"))


def apply_diff(diff):
    """Writes ppo_mask.py with this edit as my_ppo.py. A line that starts with @@ separates the places."""
    text = PPO_MASK.path.read_text()
    for place in re.split(r"(?m)^@@.*\n", diff):
        lines = [line if line.strip() else " \n" for line in place.splitlines(keepends=True)]
        old, new = ("".join(line[1:] for line in lines if line[0] in signs) for signs in (" -", " +"))
        assert text.count(old) == 1
        text = text.replace(old, new)
    Path("my_ppo.py").write_text(text)
    sys.modules.pop("my_ppo", None)


def run_examples(page, tmp_path, monkeypatch):
    """Runs a page's code blocks in order, in a folder of their own."""
    if page.stem == "benchmarks" and not HAS_ENGINE:
        pytest.skip("needs the microRTS engine")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # or a file that is saved twice in a second may stay stale
    monkeypatch.setattr("mask_tools.exporting.examples.MOST_STATES", 100)
    for script in ROOT.glob("*.py"):
        (tmp_path / script.name).symlink_to(script)
    for name, language, text in BLOCK.findall(page.read_text()):
        importlib.invalidate_caches()
        if name:
            Path(name).write_text(text)
            sys.modules.pop(Path(name).stem, None)
        elif language == "diff":
            apply_diff(text)
        elif language == "python":
            exec(text, names := {"__name__": "example"})
            assert "action" not in names or names["env"].action_space.contains(names["action"])
        else:
            for program, words in COMMAND.findall(text):
                run_command(program, shlex.split(words, comments=True))


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    run_examples(page, tmp_path, monkeypatch)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_is_fenced_so_that_nothing_runs_it(page):
    """A file that is saved is run by the commands after it, and test_docs_excerpts.py runs the blocks of `py`."""
    text = page.read_text()
    assert {language for name, language, _ in BLOCK.findall(text) if not name} <= {"bash", "diff", "python", "py"}
    assert not re.search("```|~~~", BLOCK.sub("", text))


def test_the_idea_in_the_readme_is_the_minimal_scripts_own_code():
    _, _, idea = BLOCK.findall((ROOT / "README.md").read_text())[0]
    source = (ROOT / "minimal/ppo_mask.py").read_text()
    statements = [line for line in idea.splitlines() if line.startswith(" " * 8)]
    assert statements
    assert [line for line in statements if line not in source] == []


def test_the_sweep_passes_flags_that_the_script_takes_and_aims_at_a_tag_that_it_logs(tmp_path):
    sweep = yaml.safe_load((ROOT / "benchmark/sweep.yaml").read_text())
    values = {name: x.get("value") or x.get("min") or x["values"][0] for name, x in sweep["parameters"].items()}
    args = tyro.cli(ppo_mask.Args, args=[f"--{name}={value}" for name, value in values.items()])
    assert {name: getattr(args, name) for name in values} == values
    ppo_mask.train(replace(args, total_timesteps=1, eval_episodes=1, run_dir=str(tmp_path)))
    assert sweep["metric"]["name"] in scalars(tmp_path)


def test_the_messages_on_the_troubleshooting_page_exist():
    paths = [*(script.path for script in ALL), *ROOT.glob("mask_tools/**/*.py"), *ROOT.glob("envs/*.py")]
    source = "".join(path.read_text() for path in paths)
    page = (ROOT / "docs/your-own-env.md").read_text().partition("## Troubleshooting")[2].partition("## No message")[0]
    quoted = [message for keys in re.findall(r"(?m)^\| (`.*?`) \|", page) for message in keys.split("`")[1::2]]
    pythons_own = ["No module named 'envs'", "not enough values to unpack"]
    assert len(quoted) > 30
    assert [message for message in quoted if message not in source] == pythons_own


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists()
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
