"""Replaces a file in one step, so that no kill or full disk leaves half of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mask_tools.errors import WriteError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which becomes `path` once the block has succeeded. It has the same suffix."""
    draft = path.with_name(f".{path.stem}.draft{path.suffix}")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        message = f"cannot write {path}, which is left as it was. Is the disk full, or the folder read-only? {error}"
        raise WriteError(message) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_file(path: Path, content: str | bytes) -> None:
    with replacing(path) as draft:
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
