"""Output files: refused before the work if they can't be written, and never left half written."""

from __future__ import annotations

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def require_writable(path: Path) -> None:
    target = path.resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"Can't write {path}: it is a folder or a device, not a file.")
    if target.exists() and not os.access(target, os.W_OK):
        raise ValueError(f"Can't write {path}: it is read-only.")
    try:
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise ValueError(f"Can't write {path}: {target.parent}: {error.strerror}.") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives an empty file to fill. It takes the place of `path` only if the block ends well."""
    target = path.resolve()  # a symbolic link keeps pointing at the file
    draft = target.with_name(f".gemmsmith-{secrets.token_hex(8)}{path.suffix}")
    try:
        draft.touch(exist_ok=False)
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(mode)
        draft.replace(target)
    except OSError as error:
        raise OSError(f"Can't write {path}: {error.strerror or error}.") from None
    finally:
        draft.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content)
