"""Build and save runs with chosen outcomes, without a model."""

from pathlib import Path

from rfs_dist import __version__
from rfs_dist.config import EvalConfig
from rfs_dist.data import Example, Subset
from rfs_dist.data.dataset import find_subject_group
from rfs_dist.metrics.aggregation import compute_run_metrics
from rfs_dist.metrics.table import ChoiceQuestions, ScoredExamples
from rfs_dist.prompts.templates import PROTOCOLS
from rfs_dist.records import LogprobOutput, Result, build_settings_record
from rfs_dist.storage.run_files import write_result
from rfs_dist.tasks.mmlu import CATEGORIES


def build_rows(count, correct_indices, subset="anatomy"):
    """Return `count` rows of (subset, question, is_correct)."""
    return [(subset, f"Question {index}?", index in correct_indices) for index in range(count)]


def build_letter_samples(rows):
    """Return a sample of the letter protocol for each row of (subset, question, is_correct)."""
    example_rows = []
    for index, (subset, text, is_correct) in enumerate(rows):
        target_index = len(text) % 4
        example = Example(Subset(subset), index, text, ("one", "two", "six", "ten"), target_index)
        logprobs = [-3.0] * 4
        logprobs[(target_index + (not is_correct)) % 4] = -0.5
        output = LogprobOutput(index, logprobs, [1] * 4, False)
        category = find_subject_group(subset, CATEGORIES)
        example_rows.append((example, output, category))
    return build_scored_samples(example_rows, "letter")


def build_scored_samples(rows, protocol):
    """Return a sample for each row of (example, output, category)."""
    examples, outputs, categories = zip(*rows, strict=True)
    questions = ChoiceQuestions(examples, categories, PROTOCOLS[protocol], chat=False)
    return ScoredExamples(questions, outputs).build_samples()


def save_letter_run(directory, rows, **settings):
    return save_samples(directory, build_letter_samples(rows), **settings)


def save_samples(directory, samples, protocol="letter", task_name="mmlu", **settings):
    """Save `samples` as the finished run of a model that is named after `directory`."""
    directory = Path(directory)
    settings = build_settings_record(EvalConfig(protocol=protocol, shots=0, chat=False)) | settings
    metrics = compute_run_metrics(samples, PROTOCOLS[protocol], settings, CATEGORIES)
    subjects = list(dict.fromkeys(sample.subset for sample in samples))
    result = Result(
        **vars(metrics),
        samples=samples,
        folder=directory,
        run_id=None,
        split="test",
        settings=settings,
        grader=None,
        model={
            "name": directory.name,
            "source": "model.pth",
            "fingerprint": None,
            "tokenizer_fingerprint": "tokenizer",
            "quantization": None,
            "dtype": "float32",
            "context_length": 1024,
        },
        data={
            "task": task_name,
            "title": "Test data",
            "source": "test_data",
            "fingerprint": "questions",
            "prompts_fingerprint": "prompts",
            "prompt": None,
            "graders": [],
            "preambles": {},
            "subjects": subjects,
            "configs": [],
            "num_configs_offered": None,
            "num_subjects_scored": len(subjects),
            "num_subjects_offered": len(subjects),
            "unused_columns": [],
            "unused_files": [],
            "num_drawn_from": None,
            "left_out": {},
            "num_corrected": 0,
        },
        num_resumed=0,
        world_size=1,
        timing={"scoring_seconds": 1.0, "total_seconds": 1.0},
        execution={
            "path": None,
            "why_plain": None,
            "kernels": None,
            "why_not_triton": None,
            "fetched_bytes": 0,
            "devices": [],
        },
        versions={"rfs_dist": __version__},
    )
    directory.mkdir(parents=True)
    write_result(directory, result)
    return result
