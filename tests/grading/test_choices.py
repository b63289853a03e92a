"""The graders of scored choices."""

from dataclasses import replace

import numpy as np
import pytest

from rfs_dist import EvaluationError
from rfs_dist.grading.registry import ALL_GRADERS, LOGPROB_GRADERS, LogprobBatch, order_graders
from rfs_dist.prompts.templates import PROTOCOLS
from rfs_dist.records import LogprobOutput

CHOICES = ("yes", "maybe")
OUTPUT = LogprobOutput(0, [-3.0, -1.0], [2, 3], False, [[-1, -2], [-0.5, -0.25, -0.25]], [1, 2])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mean", [-1.5, float(np.float32(-1 / 3))]),
        ("sum", [-3, -1]),
        ("letter", [-1, -0.75]),
        ("per_character", [-1, -0.2]),
    ],
)
def test_scores(name, expected):
    assert LOGPROB_GRADERS[name].score(LogprobBatch([OUTPUT], [CHOICES])).tolist() == expected


def test_letter_needs_token_logprobs():
    batch = LogprobBatch([replace(OUTPUT, token_logprobs=None)], [CHOICES])
    assert np.isnan(LOGPROB_GRADERS["letter"].score(batch)).all()


def test_every_protocol_names_registered_graders():
    assert {name for item in PROTOCOLS.values() for name in item.graders} <= ALL_GRADERS.keys()


@pytest.mark.parametrize("name", LOGPROB_GRADERS)
def test_grader_flag_rejects_logprob_graders(name):
    with pytest.raises(EvaluationError, match="--grader"):
        order_graders(name, ["last_letter"])
