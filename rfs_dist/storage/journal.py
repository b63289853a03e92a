"""The journal: one JSON line for each finished batch, in one file for each rank and attempt.

No attempt writes to another's file, so a line that a crash truncated stays the last of its file
and is ignored. Its batch is evaluated again. Generation also journals the tokens of unfinished
examples, in chunks.
"""

import base64
import os
import re
import time
import uuid
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rfs_dist.filesystem import write_atomically
from rfs_dist.records import ExampleOutput, TokenChunk, get_type_adapter
from rfs_dist.requests import SampleId, TokenIds

SYNC_INTERVAL_SECONDS = 5  # a killed process loses nothing, and a power failure at most this much
COMPACTED_FILE = "complete.jsonl"
_FILE_NAME_PATTERN = rf"rank\d+-[0-9a-f]{{12}}\.jsonl|{re.escape(COMPACTED_FILE)}"
_LINE_PREFIXES = (b'{"run_id"', b'{"batch"')


@dataclass(frozen=True, kw_only=True)
class JournalLine:
    run_id: str | None = None
    batch: list[ExampleOutput]
    chunks: list[TokenChunk] | None = None


class Journal:
    """One rank's writer for the journal in `directory`."""

    def __init__(self, directory: Path, run_id: str, rank: int) -> None:
        self.directory, self.run_id = directory, run_id
        self._path = directory / f"rank{rank}-{uuid.uuid4().hex[:12]}.jsonl"
        self._last_sync_time = time.monotonic()

    def append(self, batch: list[ExampleOutput], chunks: list[TokenChunk] | None = None) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(self._format_line(batch, chunks))
            if time.monotonic() - self._last_sync_time > SYNC_INTERVAL_SECONDS:
                file.flush()
                os.fsync(file.fileno())
                self._last_sync_time = time.monotonic()

    def compact(self, outputs: list[ExampleOutput]) -> None:
        """Replace the journal with one file of all `outputs`, including other machines'."""
        merged_path = self.directory / COMPACTED_FILE
        is_user_file = merged_path.exists() and not merged_path.read_bytes().startswith(
            _LINE_PREFIXES
        )
        target_path = self._path if is_user_file else merged_path
        write_atomically(target_path, self._format_line(outputs))
        for path in list_journal_files(self.directory):
            if path not in (merged_path, target_path):
                path.unlink()

    def _format_line(
        self, batch: list[ExampleOutput], chunks: list[TokenChunk] | None = None
    ) -> str:
        line = JournalLine(run_id=self.run_id, batch=batch, chunks=chunks)
        return get_type_adapter(JournalLine).dump_json(line, exclude_none=True).decode() + "\n"


def read_journal(directory: Path, run_ids: Collection[str | None]) -> list[ExampleOutput]:
    """Return the outputs of all journal lines in `directory` that have one of `run_ids`."""
    return [output for line in read_run_lines(directory, run_ids) for output in line.batch]


def read_run_lines(directory: Path, run_ids: Collection[str | None]) -> Iterator[JournalLine]:
    lines = (line for path in list_journal_files(directory) for line in read_journal_lines(path))
    return (line for line in lines if line.run_id in run_ids)


def build_token_chunk(sample_id: SampleId, token_ids: TokenIds, start: int) -> TokenChunk:
    """Return the chunk of `token_ids` from `start` on."""
    compressed = zlib.compress(token_ids[start:].tobytes(), zlib.Z_BEST_SPEED)
    checksum = zlib.crc32(token_ids[:start].tobytes())
    return TokenChunk(*sample_id, checksum, base64.b64encode(compressed).decode())


def join_token_chunks(chunks: Iterable[TokenChunk]) -> dict[SampleId, TokenIds]:
    """Return each sample's tokens, up to the first chunk that is missing or damaged."""
    data_by_sample: dict[SampleId, dict[int, bytes]] = defaultdict(dict)
    for chunk in chunks:
        data_by_checksum = data_by_sample[chunk.position, chunk.sample]
        with suppress(ValueError, zlib.error):
            data = zlib.decompress(base64.b64decode(chunk.token_ids))
            # After an interrupted write, a longer chunk with the same start follows.
            previous_data = data_by_checksum.get(chunk.prefix_checksum, b"")
            data_by_checksum[chunk.prefix_checksum] = max(previous_data, data, key=len)
    token_ids = {}
    for sample_id, data_by_checksum in data_by_sample.items():
        joined, checksum = bytearray(), 0
        while data := data_by_checksum.pop(checksum, b""):
            joined += data
            checksum = zlib.crc32(data, checksum)
        token_ids[sample_id] = np.frombuffer(joined, np.int32)
    return token_ids


def list_journal_files(directory: Path) -> list[Path]:
    """Return the files that have a journal's name. Any others belong to the user."""
    paths = sorted(directory.glob("*.jsonl"))
    return [path for path in paths if re.fullmatch(_FILE_NAME_PATTERN, path.name)]


def read_journal_lines(path: Path) -> Iterator[JournalLine]:
    """Yield the valid lines of the file at `path`."""
    for text in path.read_bytes().splitlines():
        with suppress(ValueError):
            yield get_type_adapter(JournalLine).validate_json(text)
