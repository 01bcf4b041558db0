"""Path validation and atomic writes."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from latentgym.core.limits import MAX_FILE_BYTES

type PathLike = str | os.PathLike[str]


def validate_output_path(path: PathLike) -> Path:
    """Return `path` resolved, if it can name a regular file."""
    target = Path(path).resolve()
    if (target.exists() and not target.is_file()) or not target.parent.is_dir():
        raise ValueError(f"Cannot write {path}: it must be a regular file in an existing directory.")
    return target


def validate_input_path(path: PathLike) -> Path:
    """Return `path`, if it is a non-empty file within the size limit."""
    path = Path(path)
    if not path.is_file():
        raise ValueError(f"There is no file {path}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"{path} exceeds the limit of {MAX_FILE_BYTES // 2**30} GiB; split it into runs.")
    if not path.stat().st_size:
        raise ValueError(f"{path} is empty.")
    return path


@contextmanager
def report_unreadable(path: PathLike, kind: str) -> Iterator[None]:
    """Convert any failure to parse `path` as a file of that `kind` into a ValueError."""
    try:
        yield
    except Exception as error:  # each library has its own errors for a damaged file
        raise ValueError(f"Cannot read {path} as a {kind} file: {error}") from None


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success, and is deleted on any failure."""
    target = validate_output_path(path)
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        if target.exists():
            temporary.chmod(target.stat().st_mode)
        os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)
