"""The example envs and training commands in the docs run, briefly."""

import importlib
import re
import shlex
import sys
from dataclasses import replace

import pytest
import tyro
from scripts import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(r"(?m)^python ((?:extras/)?\w+)\.py(.*)$")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if COMMAND.search(page.read_text())], ids=lambda page: page.name
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    text = page.read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_env", raising=False)
    blocks = re.findall(r"(?s)```python\n(.*?)```", text) if "`my_env.py`" in text else []
    if blocks:
        (tmp_path / "my_env.py").write_text(blocks.pop(0))
    for i, (name, words) in enumerate(COMMAND.findall(text)):
        script = importlib.import_module(name.replace("/", "."))
        args = tyro.cli(script.Args, args=shlex.split(words, comments=True))
        short = replace(args, total_timesteps=100, eval_episodes=1, num_envs=2, run_dir=args.run_dir or str(i))
        assert script.train(short)["global_step"] >= 100
    for block in blocks:
        exec(block, names := {})
        assert names["env"].action_space.contains(names["action"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
