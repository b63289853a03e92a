"""Atomic file writes: a reader sees the old content or the new, and never a part."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replace_atomically(path: Path, *, concurrent: bool = False) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` unless the block raises.

    The temporary name is fixed, so that the next attempt overwrites what a killed process left.
    Set `concurrent` if others may write `path` at the same time: the name is then unique.
    """
    temporary_path = path.with_name(f".{os.urandom(16).hex() if concurrent else path.name}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_atomically(
    path: Path, text: str | Iterable[str], encoding: str = "utf-8", *, concurrent: bool = False
) -> None:
    """Write `text` to `path` and sync it to disk. `replace_atomically` describes `concurrent`."""
    with (
        replace_atomically(path, concurrent=concurrent) as temporary_path,
        temporary_path.open("w", encoding=encoding, newline="") as file,
    ):
        file.writelines([text] if isinstance(text, str) else text)
        file.flush()
        os.fsync(file.fileno())
