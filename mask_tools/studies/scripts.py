"""Finds a strategy's script and reads it, without running it: which flags it takes, and what its code is."""

import ast
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from mask_tools.studies.commands import Flags, flag_name, given_flags, spelled, that_matter
from mask_tools.studies.names import digest

INSTALLED = Path(__file__).parents[2]
FULL_SCRIPT_FLAGS = frozenset({"seed", "exp_name", "run_dir", "resume", "track", "eval_only"})
UNKNOWN = "unknown"  # the fingerprint of a run from before runs kept a copy of their script


class Outline(NamedTuple):
    code: str  # a digest that leaves out comments, docstrings, layout and the defaults of flags
    defaults: Flags
    takes: frozenset[str]  # the names of its flags

    @property
    def is_full(self) -> bool:
        """Whether it resumes, and writes result.json at its end."""
        return self.takes >= FULL_SCRIPT_FLAGS

    def flags(self, words: list[str]) -> Flags:
        """The values that it runs with when it is given `words`."""
        return that_matter(self.defaults | given_flags(words))

    def fingerprint(self, words: list[str]) -> str:
        """Equal for two runs that may share a row of a table."""
        return digest([self.code, sorted(self.flags(words).items())])


def find_script(name: str, study_folder: Path) -> Path | None:
    """In the current folder, else beside the study's file, else among ours."""
    places = [Path(name), study_folder / name, INSTALLED / name]
    return next((path for path in places if path.is_file()), None)


def is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def as_lists(node: Any) -> Any:
    """Like ast.dump, whose text differs between versions of Python by the fields that are empty."""
    if isinstance(node, list):
        return [as_lists(item) for item in node if not is_docstring(item)]
    if isinstance(node, ast.AST):
        fields = [(name, as_lists(value)) for name, value in ast.iter_fields(node) if value not in (None, [])]
        return [type(node).__name__, fields]
    return node


def fields_of_args(tree: ast.Module) -> dict[str, ast.AnnAssign]:
    fields = {}
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name == "Args" and not node.bases:
            fields = {ast.unparse(line.target): line for line in node.body if isinstance(line, ast.AnnAssign)}
    return fields


@cache
def outline(source: bytes) -> Outline:
    tree = ast.parse(source)
    fields = fields_of_args(tree)
    defaults = {}
    for name, field in fields.items():
        with suppress(ValueError):  # a default that is worked out stays a part of the code
            defaults[name] = spelled(ast.literal_eval(field.value or ast.Pass()))
            field.value = None
    texts = [str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    takes = set(fields) or {flag_name(text) for text in texts if text.startswith("--")}  # the second is for argparse
    if not fields and "seed" not in takes:  # it has its flags from a full script that it imports
        takes = set(FULL_SCRIPT_FLAGS)
    elif not fields and {"resume", "run_dir"} <= takes:
        takes |= FULL_SCRIPT_FLAGS
    return Outline(digest(as_lists(tree)), defaults, frozenset(takes))
