"""The scripts repeat their plumbing so that each can be copied alone. These tests keep the copies equal."""

import ast
import difflib
import re
import sys
import tomllib
from collections import defaultdict

import pytest
from scripts import ALL, ROOT, each

# The algorithms themselves. Any other name means the same text wherever it appears.
MAY_DIFFER = {"Args", "Agent", "Row", "Batch", "make_batch", "update", "train", "load"}
MAY_DIFFER |= {"SCRIPT", "NETWORK_FLAGS", "SOURCE_KEYS"}


def definitions(script):
    lines = script.path.read_text().splitlines()
    for node in ast.parse("\n".join(lines)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first = min(part.lineno for part in [node, *node.decorator_list])
            yield node.name, "\n".join(lines[first - 1 : node.end_lineno])
        elif isinstance(node, ast.Assign):
            yield ast.unparse(node.targets[0]), "\n".join(lines[node.lineno - 1 : node.end_lineno])


COPIES = defaultdict(dict)
for script in ALL:
    for name, text in definitions(script):
        COPIES[name][script.name] = text


def test_every_script_is_listed():
    assert {script.path for script in ALL} == {*ROOT.glob("*.py"), *ROOT.glob("extras/*.py")}


@pytest.mark.parametrize("name", sorted(name for name in COPIES if len(COPIES[name]) > 1 and name not in MAY_DIFFER))
def test_a_shared_name_is_the_same_text_everywhere(name):
    (first_script, first), *others = COPIES[name].items()
    for script, text in others:
        diff = difflib.unified_diff(first.splitlines(), text.splitlines(), first_script, script, lineterm="")
        assert text == first, "\n".join(diff)


@each(ALL)
def test_a_script_carries_only_what_it_uses(script):
    used = {
        node.id
        for node in ast.walk(ast.parse(script.path.read_text()))
        if isinstance(getattr(node, "ctx", 0), ast.Load) and isinstance(node, ast.Name)
    }
    assert {name for name, _ in definitions(script)} - used == {"load"}


@each(ALL)
def test_the_header_lists_exactly_what_a_script_imports(script):
    text = script.path.read_text()
    nodes = list(ast.walk(ast.parse(text)))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    header = tomllib.loads(re.sub("(?m)^# ", "", text.split("# ///")[1].removeprefix(" script")))
    listed = {re.split("[<>=]", requirement)[0] for requirement in header["dependencies"]}
    # torch.utils.tensorboard needs the tensorboard package.
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names | {"tensorboard"} == listed
