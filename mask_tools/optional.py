"""Names a missing optional package, with the command that installs it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

EXTRAS = {
    "studies": "matplotlib pandas tabulate",
    "slurm": "submitit",
    "dashboard": "wandb-workspaces",
    "onnx": "onnx onnxscript onnxruntime",
}


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Goes around the imports of a program, which ends if a package of that extra is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0].replace("_", "-")
        if package not in EXTRAS[extra].split():
            raise
        sys.exit(f"error: {package} is missing: pip install {EXTRAS[extra]} (the extra `{extra}` of masked-rl)")
