import tempfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from rfs_dist.records import LogprobOutput
from rfs_dist.storage.journal import Journal, read_journal


@given(st.integers(0, 400), st.sampled_from([b"", b"\0" * 50]))
def test_truncated_journal_yields_only_complete_batches(length, padding):
    batches = [
        [LogprobOutput(index, [-1.5, -0.25], [1, 2], False) for index in indices]
        for indices in ((0, 1), (2, 3))
    ]
    with tempfile.TemporaryDirectory() as directory:
        journal = Journal(Path(directory), "run", rank=0)
        for batch in batches:
            journal.append(batch)
        [path] = Path(directory).iterdir()
        lines = path.read_bytes().splitlines(keepends=True)
        path.write_bytes(b"".join(lines)[:length] + padding)
        outputs = read_journal(Path(directory), ["run"])
    assert outputs in ([], batches[0], batches[0] + batches[1])
    assert len(outputs) >= 2 * (length // len(lines[0]))
