"""Prefetching hashes saves one read of the weights, and never returns a stale hash."""

import pytest

from rfs_dist import evaluate, fingerprint
from rfs_dist.fingerprint import compute_files_fingerprint, prefetch_file_hashes


def test_file_changed_after_prefetch_is_hashed_again(tmp_path):
    path, reference_path = tmp_path / "weights", tmp_path / "reference"
    path.write_bytes(b"before")
    reference_path.write_bytes(b"and after")
    prefetch_file_hashes([tmp_path / "missing", tmp_path, path])
    for future in fingerprint._prefetched_hashes.values():
        future.result()
    path.write_bytes(b"and after")
    assert compute_files_fingerprint([path]) == compute_files_fingerprint([reference_path])


def test_retargeted_symlink_does_not_change_the_hash_of_its_old_target(tmp_path, monkeypatch):
    first, second, latest = (tmp_path / name for name in ("first", "second", "latest"))
    first.write_bytes(b"one")
    second.write_bytes(b"two")
    latest.symlink_to(first)
    expected, hash_file = compute_files_fingerprint([first]), fingerprint._hash_file

    def retarget_and_hash(path, state):
        latest.unlink()
        latest.symlink_to(second)
        return hash_file(path, state)

    monkeypatch.setattr(fingerprint, "_hash_file", retarget_and_hash)
    prefetch_file_hashes([latest])
    assert compute_files_fingerprint([first]) == expected


@pytest.mark.parametrize("library", ["book", "transformers"])
def test_the_weights_are_hashed_once_and_in_a_thread(library, request, monkeypatch):
    key, fixture = ("local_dir", "book_dir") if library == "book" else ("model", "pretrained_dir")
    thread_names, hash_file = [], fingerprint._hash_file

    def record_thread_and_hash(path, state):
        if path.suffix != ".json":
            thread_names.append(fingerprint.threading.current_thread().name)
        return hash_file(path, state)

    monkeypatch.setattr(fingerprint, "_hash_file", record_thread_and_hash)
    evaluate(**{key: request.getfixturevalue(fixture)}, data="sample", limit=1, output="run")
    assert len(thread_names) == 1 and thread_names != ["MainThread"]
