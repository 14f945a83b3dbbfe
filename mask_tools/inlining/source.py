"""Reads a Python file as a table of its top-level names, without running it."""

import ast
import tokenize
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Import(NamedTuple):
    module: str
    name: str | None = None  # None for `import module`
    alias: str | None = None

    @property
    def binds(self) -> str:
        return self.alias or self.name or self.module.partition(".")[0]

    @property
    def is_ours(self) -> bool:
        return self.module.partition(".")[0] == "mask_tools"

    def __str__(self) -> str:
        statement = f"from {self.module} import {self.name}" if self.name else f"import {self.module}"
        return f"{statement} as {self.alias}" if self.alias else statement

    def under_name(self, name: str) -> str:
        """A statement that binds the same thing to `name`."""
        if name == self.binds:
            return str(self)
        if "." in self.module and not (self.name or self.alias):  # `import a.b` binds a, but with `as` it binds a.b
            return f'{name} = __import__("{self.module}")'
        return str(self._replace(alias=name))


def imports_in(node: ast.AST) -> list[Import]:
    if isinstance(node, ast.Import):
        return [Import(alias.name, None, alias.asname) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [Import("." * node.level + (node.module or ""), alias.name, alias.asname) for alias in node.names]
    return []


def bound_by(node: ast.AST) -> Iterator[str]:
    """The names that a piece of code binds in the scope that it stands in."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif isinstance(node, ast.arg):
        yield node.arg
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler) and node.name:
        yield node.name
    yield from (one.binds for one in imports_in(node))
    if not isinstance(node, (*SCOPES, ast.ClassDef)):
        for child in ast.iter_child_nodes(node):
            yield from bound_by(child)


def global_uses(node: ast.AST, local: frozenset[str] = frozenset()) -> Iterator[ast.Name]:
    """Each place that reads a top-level name or a builtin, or quotes one as an annotation."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in local:
        yield node
    hint = getattr(node, "annotation", None) or getattr(node, "returns", None)
    if isinstance(hint, ast.Constant) and isinstance(hint.value, str):
        start = hint.col_offset + 1
        yield ast.Name(hint.value, lineno=hint.lineno, col_offset=start, end_col_offset=start + len(hint.value))
    if isinstance(node, SCOPES):
        local |= {name for child in ast.iter_child_nodes(node) for name in bound_by(child)}
    for child in ast.iter_child_nodes(node):
        yield from global_uses(child, local)


@cache
def uses_in(statement: ast.stmt) -> tuple[ast.Name, ...]:
    return tuple(global_uses(statement))


class Source:
    def __init__(self, path: Path) -> None:
        with tokenize.open(path) as file:
            text = file.read()
        self.tree = ast.parse(text, path)
        self.lines = text.split("\n")
        self.run_imports = [one for node in self.tree.body for one in imports_in(node)]
        for_types = [node for node in self.tree.body if self.lines[node.lineno - 1] == "if TYPE_CHECKING:"]
        type_imports = [one for node in for_types for part in ast.walk(node) for one in imports_in(part)]
        self.imports = {one.binds: one for one in self.run_imports + type_imports}
        self.definitions: dict[str, list[ast.stmt]] = {}
        for node in self.tree.body:
            for name in set(bound_by(node)) - self.imports.keys():
                self.definitions.setdefault(name, []).append(node)

    def span(self, node: ast.stmt) -> range:
        """The indices of a statement's lines, with its decorators."""
        first = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
        return range(first - 1, node.end_lineno or first)

    def text(self, node: ast.stmt, renamed: dict[str, str]) -> str:
        """A top-level statement and the comment above it, with the top-level names in `renamed` replaced."""
        lines = self.lines.copy()
        places = list(uses_in(node))
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            places += [part for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)]
        for place in sorted(set(places), key=lambda place: -place.col_offset):  # from the right, so columns hold
            line = lines[place.lineno - 1].encode()  # columns count bytes
            name = renamed.get(place.id, place.id).encode()
            lines[place.lineno - 1] = (line[: place.col_offset] + name + line[place.end_col_offset :]).decode()
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name in renamed:
            lines[node.lineno - 1] = lines[node.lineno - 1].replace(f" {node.name}", f" {renamed[node.name]}", 1)
        span = self.span(node)
        first = span.start
        while lines[first - 1].startswith("#"):
            first -= 1
        return "\n".join(lines[first : span.stop])
