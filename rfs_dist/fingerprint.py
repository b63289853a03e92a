"""Content hashes, from which run ids are built."""

import json
import os
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from rfs_dist.errors import EvaluationError, build_file_changed_error, wrap_read_errors

CHUNK_BYTES = 1 << 25  # large, because the hashing thread waits for the GIL after each chunk


class FileState(NamedTuple):
    """The metadata that changes when a file is rewritten or replaced."""

    size: int
    device_id: int
    inode: int
    mtime_ns: int
    ctime_ns: int  # a copy can preserve mtime, but not ctime


_prefetched_hashes: dict[FileState, Future[str | None]] = {}


def compute_fingerprint(value: object) -> str:
    """Return the hash of a JSON-serializable `value`."""
    return compute_bytes_fingerprint([json.dumps(value, sort_keys=True).encode()])


def compute_bytes_fingerprint(chunks: Iterable[bytes | memoryview]) -> str:
    # xxHash runs at disk speed, whereas SHA-256 would add seconds to every start.
    hasher = xxhash.xxh3_128()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest()


def compute_files_fingerprint(paths: Iterable[Path]) -> str:
    """Hash the contents of `paths`, but not their names or times, since checkpoints get moved."""
    digests = []
    for path in paths:
        state = get_file_state(path)
        future = _prefetched_hashes.pop(state, None)
        digests.append((future and future.result()) or _hash_file(path, state))
    return compute_fingerprint(digests)


def prefetch_file_hashes(paths: Iterable[Path]) -> None:
    """Hash `paths` in a thread while the caller imports torch. This also warms the page cache."""
    _prefetched_hashes.clear()
    paths_by_state: dict[FileState, Path] = {}
    for path in paths:
        with suppress(EvaluationError):
            paths_by_state[get_file_state(path)] = path
    futures = {state: Future[str | None]() for state in paths_by_state}
    _prefetched_hashes.update(futures)

    def hash_files() -> None:
        for state, path in paths_by_state.items():
            digest = None
            with suppress(Exception):  # `compute_files_fingerprint` retries, and reports the error
                digest = _hash_file(path, state)
            futures[state].set_result(digest)

    threading.Thread(target=hash_files, daemon=True).start()


def get_file_state(path: Path) -> FileState:
    with wrap_read_errors(path):
        return _build_file_state(path.stat())


def _build_file_state(stat: os.stat_result) -> FileState:
    return FileState(stat.st_size, stat.st_dev, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)


def _hash_file(path: Path, expected_state: FileState) -> str:
    """Hash `path`, or raise if it is not in `expected_state`, as when a symlink was retargeted."""
    buffer = memoryview(bytearray(min(CHUNK_BYTES, expected_state.size)))
    with wrap_read_errors(path), path.open("rb", buffering=0) as file:
        opened_state = _build_file_state(os.fstat(file.fileno()))
        chunk_sizes = iter(lambda: file.readinto(buffer), 0)
        digest = compute_bytes_fingerprint(buffer[:size] for size in chunk_sizes)
        # The open file's times are skipped: on Windows, fstat and stat report different ones.
        if opened_state[:3] != expected_state[:3] or get_file_state(path) != expected_state:
            raise build_file_changed_error(path)
    return digest
