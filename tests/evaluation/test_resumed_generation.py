"""An interrupted run keeps its generated tokens, and continues to the same text."""

import signal
from pathlib import Path

import numpy as np
import pytest

from rfs_dist import evaluate, load_result
from rfs_dist.evaluation import dispatcher
from rfs_dist.evaluation.progress import ProgressTracker
from rfs_dist.storage.journal import (
    build_token_chunk,
    join_token_chunks,
    list_journal_files,
    read_journal_lines,
)
from rfs_dist.storage.run_directory import RunDirectory
from tests.support.architectures import build_tiny_model
from tests.support.processes import run_cli, start_ranks, wait_until
from tests.support.reference_generation import get_completion_texts

FLAGS = {"data": "sample", "subsets": "astronomy", "limit": 2, "temperature": 0.8, "repeats": 2}
GENERATION = {"protocol": "generate", "max_new_tokens": 30}


def count_journaled_tokens(directory):
    paths = list_journal_files(Path(directory, "journal"))
    lines = (line for path in paths for line in read_journal_lines(path))
    chunks = (chunk for line in lines for chunk in line.chunks or ())
    return sum(map(len, join_token_chunks(chunks).values()))


@pytest.fixture
def step_token_counts(monkeypatch):
    """Return a list that receives each step's token count. The 10th and 15th are interrupted."""
    counts = []

    def record_tokens(_, count):
        counts.append(count)
        if len(counts) in (10, 15):
            raise KeyboardInterrupt

    monkeypatch.setattr(ProgressTracker, "add_generated_tokens", record_tokens)
    return counts


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [("qwen3", GENERATION), ("qwen3", {"think": 30}), ("mamba", GENERATION)],
)
def test_no_token_is_lost_or_generated_twice(architecture, flags, pretrained_dir, request):
    build_tiny_model(architecture, vocab_size=1024).save_pretrained("model")
    flags = {"model": "model", "tokenizer": pretrained_dir, **FLAGS, **flags}
    expected = evaluate(**flags)
    counts = request.getfixturevalue("step_token_counts")
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            evaluate(output="out", **flags)
        assert count_journaled_tokens("out") == sum(counts)
    assert get_completion_texts(evaluate(output="out", **flags)) == get_completion_texts(expected)
    completions = [item for sample in expected.samples for item in sample.completions]
    assert sum(counts) == sum(
        item["num_tokens"] + (item["finish"] == "stop") for item in completions
    )


def test_tokens_are_journaled_at_intervals(book_dir, monkeypatch):
    token_counts, append = [], RunDirectory.append_partial_outputs

    def record_journal(self, outputs):
        append(self, outputs)
        token_counts.append(count_journaled_tokens("out"))

    monkeypatch.setattr(RunDirectory, "append_partial_outputs", record_journal)
    monkeypatch.setattr(dispatcher, "PARTIAL_SAVE_INTERVAL_SECONDS", 0)
    evaluate(local_dir=book_dir, output="out", speculative_tokens=0, **FLAGS, **GENERATION)
    assert token_counts[:3] == [4, 8, 12]


def test_a_chunk_joins_only_the_tokens_that_it_continued():
    first, other = np.array([[1, 2, 3, 4, 5], [1, 9, 9, 7, 7]], np.int32)
    spans = [(other, 3), (first[:3], 1), (first[:1], 0)]
    chunks = [build_token_chunk((0, 0), token_ids, start) for token_ids, start in spans]
    assert join_token_chunks(chunks)[0, 0].tolist() == [1, 2, 3]


@pytest.mark.slow
def test_sigterm_saves_the_unfinished_completions_of_every_rank(book_dir):
    arguments = ["--local_dir", book_dir, "--data=sample", "--subsets=astronomy", "--limit=2"]
    arguments += ["--protocol=generate", "--max_new_tokens=60", "--speculative_tokens=0"]
    environment = {"STEP_PAUSE": 0.2}
    with start_ranks(2, *arguments, "--output=out", env=environment) as processes:
        wait_until(lambda: len(list(Path().glob("decoding*"))) == 2)
        processes[0].send_signal(signal.SIGTERM)
        assert "Stopped by SIGTERM" in processes[0].wait_for_exit(128 + signal.SIGTERM).err
        wait_until(lambda: len(list_journal_files(Path("out/journal"))) == 2)
    assert count_journaled_tokens("out") >= 2
    for output in ("out", "alone"):
        run_cli(*arguments, f"--output={output}")
    assert load_result("out").samples == load_result("alone").samples
