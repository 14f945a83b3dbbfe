"""Imports a script from the path that a user gives."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

INSTALLED = Path(__file__).parent.parent  # the folder that holds our own scripts


def import_file(path: Path) -> ModuleType:
    """Executes the file anew at each call."""
    spec = importlib.util.spec_from_file_location(f"script_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise ImportError("it is no Python file")
    sys.path.append(str(path.parent))  # for what it imports from beside itself
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
