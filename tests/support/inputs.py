"""Helpers that load examples and build their prompts from the keywords of `evaluate`."""

import os

import pytest

from rfs_dist.config import EvalConfig
from rfs_dist.data import Example
from rfs_dist.data.dataset import Dataset, load_dataset
from rfs_dist.prompts.builder import Prompt, build_prompts
from rfs_dist.prompts.encoder import PromptEncoder
from rfs_dist.prompts.templates import PROTOCOLS
from rfs_dist.tasks import mmlu
from rfs_dist.tasks.registry import select_tasks
from rfs_dist.tasks.resolution import resolve_task

EXHAUSTIVE = bool(os.environ.get("RFS_DIST_EXHAUSTIVE"))
ONLY_EXHAUSTIVE = pytest.mark.skipif(not EXHAUSTIVE, reason="RFS_DIST_EXHAUSTIVE is not set")
MMLU = mmlu.BENCHMARK.repository


def load(**flags) -> Dataset:
    settings = EvalConfig.from_keywords(**flags)
    [task] = select_tasks(settings)
    return load_dataset(task, settings)


def load_test_examples(data, **flags) -> list[Example]:
    return load(data=data, **flags).examples


def build_test_prompts(data, protocol="teacher_forced", **flags) -> list[Prompt]:
    settings = EvalConfig.from_keywords(data=data, protocol=protocol, **flags)
    [task] = select_tasks(settings)
    resolved = resolve_task(task, settings)
    return build_prompts(resolved.dataset, resolved.protocol, resolved.config)


def build_test_encoder(tokenizer, protocol, context_length=100_000, **flags) -> PromptEncoder:
    return PromptEncoder(tokenizer, context_length, PROTOCOLS[protocol], EvalConfig(**flags))


def get_sample_scores(result):
    return [sample.scores for sample in result.samples]
