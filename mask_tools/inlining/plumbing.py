"""Collects the definitions of the package that a script needs, under names that clash with none of its own."""

import ast
from functools import cache

from mask_tools.errors import InputError
from mask_tools.importing import INSTALLED
from mask_tools.inlining.source import Import, Source, bound_by, uses_in

UPGRADE = "If the script is a copy from an earlier release, CHANGELOG.md has the steps that keep it working"


@cache
def read_module(module: str) -> Source:
    path = INSTALLED.joinpath(*module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    if not path.is_file():
        raise InputError(f"there is no module {module}. {UPGRADE}")
    return Source(path)


def origin(wanted: Import) -> Import:
    """Where an imported name is defined: in a module of ours, or outside the package."""
    if not wanted.is_ours:
        return wanted
    source = read_module(wanted.module)
    if wanted.name in source.definitions:
        return Import(wanted.module, wanted.name)
    if wanted.name in source.imports:
        return origin(source.imports[wanted.name])
    raise InputError(f"`{wanted}` names no function, class or constant. Write `from mask_tools import NAME`. {UPGRADE}")


class Plumbing:
    """`names` has each needed thing, by its origin, with the name that it gets in the one file."""

    def __init__(self, script: Source, wanted: list[Import]) -> None:
        self.names = {origin(one): one.binds for one in script.imports.values() if not one.is_ours or one in wanted}
        self.taken = set(script.imports) | set(script.definitions)
        self.needed: set[Import] = set()
        for one in wanted:
            self.add(origin(one))

    def add(self, thing: Import) -> None:
        if thing in self.needed:
            return
        self.needed.add(thing)
        if thing not in self.names:
            name = thing.binds
            while name in self.taken:
                name += "_"
            self.names[thing] = name
            self.taken.add(name)
        if thing.is_ours:
            for node in read_module(thing.module).definitions[thing.binds]:
                for other in self.mentioned(thing.module, node).values():
                    self.add(other)

    def mentioned(self, module: str, node: ast.stmt) -> dict[str, Import]:
        """The origins of the top-level names that a statement reads or binds."""
        source = read_module(module)
        names = ({use.id for use in uses_in(node)} | set(bound_by(node))) & {*source.imports, *source.definitions}
        return {name: origin(Import(module, name)) for name in sorted(names)}

    def imports(self) -> set[str]:
        """The statements that import from other packages."""
        return {one.under_name(self.names[one]) for one in self.needed if not one.is_ours}

    def modules(self) -> list[str]:
        """Those that hold something needed, each after the ones that it imports."""
        ordered: list[str] = []

        def visit(module: str) -> None:
            if module not in ordered:
                for one in read_module(module).run_imports:
                    if one.is_ours:
                        visit(one.module)
                ordered.append(module)

        used = sorted({thing.module for thing in self.needed if thing.is_ours})
        for module in used:
            visit(module)
        return [module for module in ordered if module in used]

    def text(self) -> str:
        parts = []
        for module in self.modules():
            source = read_module(module)
            parts.append(f"# --- {module} ".ljust(120, "-"))
            for node in source.tree.body:
                if any(Import(module, name) in self.needed for name in bound_by(node)):
                    renamed = {name: self.names[thing] for name, thing in self.mentioned(module, node).items()}
                    parts.append(source.text(node, renamed))
        return "\n\n\n".join(parts)
