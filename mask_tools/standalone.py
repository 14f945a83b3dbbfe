"""Prints a script as one file that needs nothing of ours: the script, with the plumbing that it uses inside.

    python -m mask_tools.standalone ppo_mask.py > mine.py

The script may be an edited copy, and is not run. It and the one file open each other's checkpoints.
"""

import ast
import importlib.metadata
import json
import re
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import tyro

from mask_tools.errors import InputError, errors_as_messages
from mask_tools.importing import INSTALLED
from mask_tools.inlining.plumbing import Plumbing
from mask_tools.inlining.source import Import, Source, imports_in

FLOORS = {"gymnasium": ">=1.3", "numpy": ">=2", "pettingzoo": ">=1.27", "torch": ">=2.6", "tyro": ">=1"}
RULE = "# " + "=" * 118


def is_for_the_package(script: Source, node: ast.stmt) -> bool:
    """Whether a top-level statement only imports or finds mask_tools."""
    line = script.lines[node.lineno - 1]
    finds_it = line.startswith("sys.path.append(") and "mask_tools" in line
    return finds_it or any(one.is_ours for one in imports_in(node))


@cache
def providers() -> Mapping[str, list[str]]:
    """The installed packages that hold each module. Listing them takes seconds."""
    return importlib.metadata.packages_distributions()


def required_imports(node: ast.AST) -> list[Import]:
    """All but those in a `try` that expects the package to be missing."""
    handled = [ast.unparse(handler.type) for handler in getattr(node, "handlers", []) if handler.type]
    if {"ImportError", "ModuleNotFoundError"} & set(handled):
        return []
    return imports_in(node) + [one for child in ast.iter_child_nodes(node) for one in required_imports(child)]


def header(imports: list[Import]) -> str:
    """What `uv run` and `pipx run` read. A module that no installed package provides is taken for the user's own."""
    modules = {one.module.partition(".")[0] for one in imports} - sys.stdlib_module_names
    if any(one.module == "torch.utils.tensorboard" for one in imports):
        modules.add("tensorboard")
    packages = sorted({providers()[module][0].lower() for module in modules if module in providers()})
    listed = [f"#     {json.dumps(package + FLOORS.get(package, ''))}," for package in packages]
    return "\n".join(["# /// script", '# requires-python = ">=3.11"', "# dependencies = [", *listed, "# ]", "# ///"])


def with_plumbing(script: Source) -> str:
    dropped = [node for node in script.tree.body if is_for_the_package(script, node)]
    if not dropped:
        return "\n".join(script.lines)
    plumbing = Plumbing(script, [one for node in dropped for one in imports_in(node)])

    start = dropped[0].lineno - 1  # where the plumbing goes
    gone = {index for node in dropped for index in script.span(node)}
    above = "\n".join(script.lines[:start]).strip()
    below = "\n".join(line for index, line in enumerate(script.lines) if index >= start and index not in gone).lstrip()
    imported_above = {str(one) for node in script.tree.body if node.lineno <= start for one in imports_in(node)}
    imports = "\n".join(sorted(plumbing.imports() - imported_above))
    opening = f"{RULE}\n# Plumbing, from mask_tools. Skip to the line that says: The algorithm.\n{RULE}"
    closing = f"{RULE}\n# The algorithm.\n{RULE}"
    return f"{above}\n\n{opening}\n\n{imports}\n\n{plumbing.text()}\n\n\n{closing}\n\n{below}"


def standalone(path: Path) -> str:
    try:
        script = Source(path)
    except FileNotFoundError:
        raise InputError(f"there is no {path}. Our own scripts are in {INSTALLED}") from None
    except (OSError, SyntaxError, UnicodeError) as error:
        raise InputError(f"cannot read {path} as Python: {error}") from error
    if not script.tree.body:
        raise InputError(f"{path} is empty. A shell empties the file after `>` first, so that must be another one")
    if "ImitationArgs" in script.imports:
        raise InputError(f"{path} trains another script's network, which it imports, so it cannot be one file")
    text = with_plumbing(script)
    tree = ast.parse(text)
    for one in (one for node in ast.walk(tree) for one in imports_in(node)):
        if one.is_ours:
            raise InputError(f"`{one}` stands inside a function or a block: move it to the top of the script")
    return text if re.search(r"(?m)^# /// script$", text) else f"{header(required_imports(tree))}\n{text}"


def main(script: Path, /) -> None:
    with errors_as_messages():
        sys.stdout.buffer.write(standalone(script).encode())  # Python reads source as UTF-8, whatever the terminal's


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
