import json
import sys
import weakref
from unittest.mock import Mock

import numpy as np
import pytest
from transformers.distributed import fsdp
from transformers.integrations import deepspeed

from rfs_dist import evaluate
from tests.support.processes import start_ranks

CASES = [
    "book:fsdp2",
    "gemma2:fsdp2 mixed",
    "qwen3:fsdp1 mixed",
    "alibi:fsdp1 original",
    "neox:prepare",
]


@pytest.mark.slow
def test_training_is_unaffected_and_scores_equal_the_unsharded_model(book_dir, large_question_file):
    command = (sys.executable, "-m", "tests.support.sharded_training")
    with start_ranks(2, book_dir, large_question_file, *CASES, command=command) as processes:
        outputs = [process.wait_for_exit().out.splitlines() for process in processes]
    rank0_reports, rank1_reports = (
        [json.loads(line) for line in lines if line.startswith("{")] for lines in outputs
    )
    for case, rank0, rank1 in zip(CASES, rank0_reports, rank1_reports, strict=True):
        assert (
            rank0["losses_with"]
            == rank0["losses_without"]
            != rank1["losses_without"]
            == rank1["losses_with"]
        ), case
        assert rank0["pairs"] == rank1["pairs"] and len(rank0["pairs"]) == 3, case
        assert all(actual == expected for actual, expected in rank0["pairs"]), case
    for report in (rank0_reports[0], rank1_reports[0]):
        assert report["max_gathered_layers"] == 1
        assert np.array(report["memory"]) == pytest.approx(
            np.array(report["pairs"][1][0]), abs=1e-4
        )
        assert "a fault" in report["error"] and "NaN" in report["nan"]


def test_a_saved_model_loads_whole_inside_a_zero_3_job(pretrained_dir, monkeypatch):
    flags = {"model": pretrained_dir, "data": "sample", "limit": 1}
    expected, config = evaluate(**flags), Mock(is_zero3=lambda: True)
    monkeypatch.setattr(deepspeed, "_hf_deepspeed_config_weak_ref", weakref.ref(config))
    assert evaluate(**flags).samples == expected.samples
    assert deepspeed.is_deepspeed_zero3_enabled()


def test_a_saved_model_loads_whole_under_an_fsdp_config(pretrained_dir, monkeypatch):
    flags = {"model": pretrained_dir, "data": "sample", "limit": 1}
    expected = evaluate(**flags)
    for name in ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING"):
        monkeypatch.setenv(name, "true")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(fsdp, "_is_torch_distributed_initialized", lambda: True)
    actual = evaluate(**flags)
    assert (actual.samples, actual.execution["path"]) == (expected.samples, "tuned")
