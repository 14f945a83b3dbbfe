"""What a full script holds. Between scripts the algorithm is repeated, and these tests keep the copies equal."""

import ast
import re

import pytest
from scripts import ALPHAZERO, EVERY_SCRIPT, IMITATE, ROOT, each

import mask_tools

REPEATED = ["CategoricalMasked", "layer_init", "gae", "rescale", "encode_bounds", "load_agent"]
OWN = {("extras.ppo_selfplay_mask", "gae")}  # which follows each player


def definitions(script):
    source = script.path.read_text()
    nodes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return {node.name: ast.get_source_segment(source, node) for node in nodes}


DEFINITIONS = {script.name: definitions(script) for script in [*EVERY_SCRIPT, ALPHAZERO, IMITATE]}


def test_every_script_is_listed():
    assert {script.path for script in [*EVERY_SCRIPT, ALPHAZERO, IMITATE]} == {
        *ROOT.glob("*.py"),
        *ROOT.glob("extras/*.py"),
    }


@pytest.mark.parametrize("name", REPEATED)
def test_a_repeated_definition_is_the_same_text_everywhere(name):
    first, *others = [own[name] for script, own in DEFINITIONS.items() if name in own and (script, name) not in OWN]
    assert others
    for text in others:
        assert text == first


@each([*EVERY_SCRIPT, ALPHAZERO])
def test_a_script_holds_its_algorithm_and_can_be_read_in_a_sitting(script):
    assert {"Args", "Agent", "train", "load", "load_agent"} <= set(DEFINITIONS[script.name])
    source = script.path.read_text()
    assert source.count("\n") <= (350 if "extras" in script.name else 285)
    [ours] = [node for node in ast.walk(ast.parse(source)) if "mask_tools" in (getattr(node, "module", None) or "")]
    assert ours.module == "mask_tools" and {alias.name for alias in ours.names} <= set(mask_tools.__all__)


def test_the_package_imports_no_script():
    for path in (ROOT / "mask_tools").rglob("*.py"):
        scripts = r"ppo_\w+|dqn_mask|ddpg_bounded|extras|minimal|benchmark"
        assert not re.search(rf"(?m)^\s*(from|import) ({scripts})\b", path.read_text()), path
