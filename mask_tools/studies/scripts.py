"""Reads a script without running it: which flags it takes, what its code is, and which modules it imports."""

import ast
import os
import re
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

from mask_tools.importing import INSTALLED
from mask_tools.studies.commands import SET_BY_RUNNER, Flags, flag_name, given_flags, spelled, that_matter
from mask_tools.studies.names import digest

OUR_MODULES = ("mask_tools", "envs", "extras", "minimal", "ppo_mask", "ppo_full_mask", "dqn_mask", "ddpg_bounded")
FULL_SCRIPT_FLAGS = SET_BY_RUNNER | {"eval_only"}


class Outline(NamedTuple):
    code: str  # a digest that leaves out comments, docstrings, layout and the defaults of flags
    defaults: Flags
    takes: set[str]  # the names of its flags
    imports: list[str]  # `from .a import b` gives `.a.b`

    @property
    def is_full(self) -> bool:
        """Whether it resumes, and writes result.json at its end."""
        return self.takes >= FULL_SCRIPT_FLAGS

    def flags(self, words: list[str]) -> Flags:
        """The values that it runs with when it is given `words`."""
        return that_matter(self.defaults | given_flags(words))


def as_lists(node: object) -> object:
    """Like ast.dump, whose text differs between versions of Python by the fields that are empty. Drops docstrings."""
    if isinstance(node, list):
        return [as_lists(x) for x in node if not (isinstance(x, ast.Expr) and isinstance(x.value, ast.Constant))]
    if isinstance(node, ast.AST):
        fields = [(name, as_lists(value)) for name, value in ast.iter_fields(node) if value not in (None, [])]
        return [type(node).__name__, fields]
    return node


@cache
def outline(source: bytes) -> Outline:
    tree = ast.parse(source)
    args = next((node for node in tree.body if isinstance(node, ast.ClassDef) and node.name == "Args"), None)
    fields = {ast.unparse(line.target): line for line in args.body if isinstance(line, ast.AnnAssign)} if args else {}
    defaults = {}
    for name, field in fields.items():
        with suppress(ValueError):  # a default that is worked out stays a part of the code
            defaults[name] = spelled(ast.literal_eval(field.value or ast.Pass()))
            field.value = None
    texts, imports = [], []
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            texts.append(str(node.value))
        elif isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (f"{node.module}." if node.module else "")
            imports += [module + alias.name for alias in node.names]
    imports += [text.partition(":")[0] for text in texts if re.fullmatch(r"\w[\w.]*:\w+", text)]  # entry points
    takes = set(fields) or {flag_name(text) for text in texts if text.startswith("--")}  # the second is for argparse
    if args.bases if args else "seed" not in takes:  # it has its flags from RunArgs, or from a full script
        takes |= FULL_SCRIPT_FLAGS
    return Outline(digest(as_lists(tree)), defaults, takes, imports)


def module_file(name: str, folders: list[Path]) -> Path | None:
    """None for a library's module, or for a name that is no module."""
    for folder in folders:
        if folder.name in ("site-packages", "dist-packages") and name.partition(".")[0] not in OUR_MODULES:
            continue
        stem = folder / name.replace(".", "/")
        for path in (stem / "__init__.py", Path(f"{stem}.py")):
            if path.is_file():
                return path
    return None


def imported_code(script: Path, words: list[str]) -> dict[str, str]:
    """A digest of each module, the user's or ours, that the script or a flag like `--env-id module:Id` leads to."""
    folders = [script.parent, Path(), *map(Path, os.environ.get("PYTHONPATH", "").split(os.pathsep)), INSTALLED]
    folders = list(dict.fromkeys(folder.resolve() for folder in folders))  # they are often all the same
    first = outline(script.read_bytes())
    waiting = first.imports + re.findall(r"(\w[\w.]*):\w", " ".join(first.flags(words).values()))
    seen, digests = {""}, {}
    while waiting:
        name = waiting.pop()
        if name in seen or name.startswith("."):
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        waiting.append(parent)
        if path := module_file(name, folders):
            module = outline(path.read_bytes())
            digests[name] = digest([module.code, module.defaults])
            for imported in module.imports:
                with suppress(ImportError):  # a relative import that leads out of the package
                    waiting.append(resolve_name(imported, name if path.stem == "__init__" else parent))
    return digests
