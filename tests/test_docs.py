"""The examples in the docs run, briefly, and what the docs quote exists. CONTRIBUTING.md says which are only parsed."""

import importlib
import re
import shlex
import subprocess
import sys
from dataclasses import fields, replace
from functools import wraps
from pathlib import Path
from unittest import mock

import pytest
import tyro
import yaml
from scripts import HAS_ENGINE, PPO_MASK, ROOT, scalars

import mask_tools
import ppo_mask
from mask_tools import doctor, report, study

TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FULL_SCRIPTS = sorted([*ROOT.glob("*.py"), *ROOT.glob("extras/*.py")])
BLOCK = re.compile(r"(?s)(?:Save this as `([\w.]+)`:\n\n)?```(\w+)\n(.*?)```")
COMMAND = re.compile(r"(?m)(?:^|&& )python (?:-m )?([\w./]+)(.*)$")
EXAMPLES = [page for page in PAGES if page != TUTORIAL and BLOCK.search(page.read_text("utf-8"))]
BRIEF = {"total_timesteps": 32, "num_envs": 2, "num_steps": 16, "num_updates": 2, "update_epochs": 1}
BRIEF |= {"eval_episodes": 1, "eval_max_steps": 50, "simulations": 2, "eval_simulations": 2}


def train_briefly(module, args):
    brief = {field.name: BRIEF[field.name] for field in fields(args) if field.name in BRIEF}
    folder = args.run_dir or f"run-{len(list(Path().iterdir()))}"
    assert module.train(replace(args, run_dir=folder, **brief))["global_step"] >= BRIEF["total_timesteps"]


def run_command(program, words):
    module = importlib.import_module(program.removesuffix(".py").replace("/", "."))
    if program.startswith("benchmark."):  # long runs: only their flags are checked
        tyro.cli(wraps(module.main)(lambda *_, **__: None), args=words)
    elif program == "envs.schedules":
        tyro.cli(module.main, args=words)
    elif program == "mask_tools.export":
        module.main(tyro.cli(module.Args, args=words))
    elif program == "mask_tools.record":
        module.main(replace(tyro.cli(module.Args, args=words), episodes=20))
    elif program.startswith("mask_tools."):  # their own tests run them
        tyro.cli(module.Args, args=words)
    elif program.startswith("minimal/"):
        train_briefly(module, tyro.cli(module.Args, args=words))
    else:
        with mock.patch.multiple(sys, argv=[program, *words], excepthook=sys.excepthook):
            args = module.Args.from_command_line()
        train_briefly(module, args)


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


@pytest.fixture
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # or a file that is saved twice in a second may stay stale
    monkeypatch.setattr("mask_tools.exporting.examples.MOST_STATES", 100)


def run_examples(page, run_command=run_command):
    """Runs the code blocks of a page's text in order."""
    for name, language, text in BLOCK.findall(page):
        importlib.invalidate_caches()
        if name:
            Path(name).write_text(text)
            sys.modules.pop(Path(name).stem, None)
        elif language == "diff":
            apply_diff(text)
        elif language == "python":
            exec(text, names := {"__name__": "example"})
            assert "action" not in names or names["env"].action_space.contains(names["action"])
        elif language == "bash":
            for program, words in COMMAND.findall(text):
                run_command(program, shlex.split(words, comments=True))


@pytest.mark.parametrize("page", EXAMPLES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, own_folder):
    text = page.read_text("utf-8")
    if "envs:Microrts" in "".join(block for *_, block in BLOCK.findall(text)) and not HAS_ENGINE:
        pytest.skip("needs the microRTS engine")
    run_examples(text)


def test_the_tutorial_leads_to_a_comparison_and_a_policy_that_runs_without_our_code(own_folder, capsys):
    page = TUTORIAL.read_text("utf-8")
    short_runs = "--total-timesteps 64 --num-envs 1 --eval-episodes 2"
    for long, short in {
        "[11, 12, 13, 14, 15]": "[11]",
        "--total-timesteps 30000 --eval-episodes 300": short_runs,
        "episodes=1000": "episodes=5",
    }.items():
        assert long in page
        page = page.replace(long, short)
    printed = {}

    def run(program, words):
        if program == "mask_tools.doctor":  # without its trial, since the page's next step runs the command
            script, *flags = doctor.diagnose(tyro.cli(doctor.Args, args=words), doctor.Report()).words()
            assert page.count(shlex.join(["python", Path(script).name, *flags])) == 2  # as printed, and as run
        elif module := {"mask_tools.study": study, "mask_tools.report": report}.get(program):
            module.main(tyro.cli(module.Args, args=words))
        elif program == "dispatch.py":
            process = subprocess.run([sys.executable, "-X", "importtime", program], capture_output=True, text=True)
            imported = set(re.findall(r"(?m)\| +(\w+)$", process.stderr))
            assert "onnxruntime" in imported, process.stderr
            assert not imported & {"mask_tools", "ppo_mask", "envs", "torch"}
            print(process.stdout)
        else:
            run_command(program, words)
        printed[program] = capsys.readouterr().out

    run_examples(page, run)
    assert re.search(r"(?s)\| ppo +\| +\d.*\| dqn +\| +\d", printed["mask_tools.report"])
    assert re.findall(r"(\w+): \d", printed["dispatch.py"]) == ["exported", "first_fit", "price_threshold"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_code_is_fenced_so_that_nothing_runs_it(page):
    """Later commands run a saved file, test_docs_excerpts.py runs the blocks of `py`, and `text` is output."""
    text = page.read_text("utf-8")
    languages = {language for name, language, _ in BLOCK.findall(text) if not name}
    assert languages <= {"bash", "diff", "python", "py", "text"}
    assert not re.search("```|~~~", BLOCK.sub("", text))


def test_the_class_in_the_readme_is_the_minimal_scripts_own_code():
    [code] = [text for _, language, text in BLOCK.findall(PAGES[0].read_text("utf-8")) if language == "python"]
    source = (ROOT / "minimal/ppo_mask.py").read_text()
    statements = [line for line in code.splitlines() if line.startswith(" " * 8)]
    assert statements
    assert [line for line in statements if line not in source] == []


def test_the_readmes_table_names_every_script_in_the_column_that_says_what_it_imports():
    table = re.findall(r"(?m)^\|.*\|(.*)\|(.*)\|$", PAGES[0].read_text("utf-8"))
    full, minimal = (sorted(re.findall(r"`([\w/]+\.py)`", "".join(column))) for column in zip(*table))
    assert [ROOT / name for name in full] == sorted(FULL_SCRIPTS, key=str)
    assert [ROOT / name for name in minimal] == sorted(ROOT.glob("minimal/*.py"))
    for name in full + minimal:
        assert bool(re.search(r"(?m)^from mask_tools import", (ROOT / name).read_text())) == (name in full)


@pytest.mark.parametrize("name", [*(script.stem for script in FULL_SCRIPTS), "minimal"])
def test_each_script_has_a_page_with_the_same_parts(name):
    headings = re.findall(r"(?m)^## (.*)", (ROOT / f"docs/{name}.md").read_text("utf-8"))
    assert headings == ["When to use it", "Supported spaces", "Method", "Commands", "Results"]


def test_the_reference_lists_the_public_names_and_their_members_exist():
    listed = re.findall(r"(?m)^\| `(\w+)` \|(.*?)\|", (ROOT / "docs/reference.md").read_text("utf-8"))
    assert sorted(name for name, _ in listed) == sorted(mask_tools.__all__)
    for name, members in listed:
        assert all(hasattr(getattr(mask_tools, name), member) for member in re.findall(r"\w+", members)), name


def test_the_changelog_begins_with_the_packages_version():
    [version] = re.findall(r'(?m)^version = "(.*)"', (ROOT / "pyproject.toml").read_text())
    releases = re.findall(r"(?m)^## (\d.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"))
    assert releases[0] == version


def test_the_sweep_passes_flags_that_the_script_takes_and_aims_at_a_tag_that_it_logs(tmp_path):
    sweep = yaml.safe_load((ROOT / "benchmark/sweep.yaml").read_text())
    values = {name: x.get("value") or x.get("min") or x["values"][0] for name, x in sweep["parameters"].items()}
    args = tyro.cli(ppo_mask.Args, args=[f"--{name}={value}" for name, value in values.items()])
    assert {name: getattr(args, name) for name in values} == values
    ppo_mask.train(replace(args, total_timesteps=1, num_envs=2, eval_episodes=1, run_dir=str(tmp_path)))
    assert sweep["metric"]["name"] in scalars(tmp_path)


def test_the_messages_in_the_troubleshooting_table_exist():
    paths = [*FULL_SCRIPTS, *ROOT.glob("mask_tools/**/*.py"), *ROOT.glob("envs/*.py")]
    source = "".join(path.read_text() for path in paths)
    page = (ROOT / "docs/your-own-env.md").read_text("utf-8")
    table = page.partition("## Troubleshooting")[2].partition("### ")[0]
    quoted = [message for keys in re.findall(r"(?m)^\| (`.*?`) \|", table) for message in keys.split("`")[1::2]]
    pythons_own = ["No module named 'envs'", "not enough values to unpack"]
    assert len(quoted) > 30
    assert [message for message in quoted if message not in source] == pythons_own


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8"))):
        path = page.parent / target if target else page
        assert path.is_file()  # the site cannot link to a folder
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8")) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
