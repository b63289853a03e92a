"""The `grade` command: grade a file of completions or a saved run, without a model."""

import os
import time
from dataclasses import replace
from pathlib import Path

import filelock

from rfs_dist.analysis.regrading import regrade_result
from rfs_dist.config import EvalConfig
from rfs_dist.data import Example
from rfs_dist.data.splits import read_completion_file
from rfs_dist.errors import EvaluationError, UsageError, build_missing_path_error
from rfs_dist.fingerprint import compute_bytes_fingerprint, compute_fingerprint
from rfs_dist.grading.extraction import is_option_letter
from rfs_dist.grading.registry import order_graders
from rfs_dist.metrics.aggregation import compute_run_metrics
from rfs_dist.metrics.samples import (
    build_grader_record,
    build_ungraded_sample,
    grade_samples,
    mark_repeated_rows,
    mark_truncated_reasoning,
)
from rfs_dist.prompts.templates import PROTOCOLS
from rfs_dist.records import (
    CompletionOutput,
    DataRecord,
    ExecutionRecord,
    ModelRecord,
    Result,
    RunIdentity,
    Timing,
    build_settings_record,
)
from rfs_dist.storage import run_files
from rfs_dist.storage.run_files import LOCK_FILE
from rfs_dist.versions import get_library_versions

UNKNOWN = "unknown"  # what a file of completions does not tell about its model


def grade_source(
    source: Path, grader: str | None, columns: str | None, output: Path | None
) -> Result:
    if not source.exists():
        raise build_missing_path_error("data", os.fspath(source))
    is_run = source.is_dir() or (
        source.name in (run_files.RESULTS_FILE, run_files.SAMPLES_FILE)
        and source.with_name(run_files.RESULTS_FILE).exists()
        and source.with_name(run_files.SAMPLES_FILE).exists()
    )
    if is_run and columns:
        raise UsageError(f"--columns is for a file, and {source} is a saved run. Drop it.")
    if is_run:
        saved_result = run_files.load_result(source)
        if output and saved_result.folder and output.resolve() == saved_result.folder.resolve():
            raise UsageError(f"--output {output} would replace the run's grades. Choose another.")
        result = regrade_result(saved_result, grader)
    else:
        result = _grade_file(source, grader, columns)
    settings = result.settings | {"grader": grader, "output": str(output) if output else None}
    result = replace(result, settings=settings, folder=output, regraded_from=None)
    if output:
        _save_run(output, result)
    return result


def _grade_file(path: Path, grader: str | None, columns: str | None) -> Result:
    start_time = time.perf_counter()
    examples = read_completion_file(path, columns)
    has_choices = bool(examples[0].choices) or all(
        is_option_letter(item.target) for item in examples
    )
    graders = order_graders(
        grader, ("last_letter", "answer_is") if has_choices else ("math", "boxed")
    )
    completions = [item for example in examples for item in example.completions]
    outputs = mark_truncated_reasoning(
        [
            [
                CompletionOutput(text, 0, "length" if is_truncated else "stop")
                for text, is_truncated in example.completions
            ]
            for example in examples
        ],
        is_finish_known=all(item.is_truncated is not None for item in completions),
    )
    ungraded = [build_ungraded_sample(example, None, False) for example in examples]
    if has_choices:
        ungraded = [replace(item, gold=item.gold.strip("()")) for item in ungraded]
    samples, timeout_count = grade_samples(mark_repeated_rows(ungraded), outputs, graders)

    data = _describe_data(path, examples, graders)
    identity = RunIdentity(
        # The completions stand for the model that wrote them.
        weights=compute_bytes_fingerprint(
            f"{text}\0{is_truncated}".encode() for text, is_truncated in completions
        ),
        tokenizer=UNKNOWN,
        dtype=UNKNOWN,
        context_length=0,
        questions=data["fingerprint"],
        prompts=UNKNOWN,
        protocol="generate",
        scoring_version=0,
    )
    settings = build_settings_record(
        EvalConfig(data=os.fspath(path), columns=columns, protocol="generate", shots=0, chat=False)
    ) | {"repeats": max(map(len, outputs))}
    metrics = compute_run_metrics(samples, PROTOCOLS["generate"], settings, (), timeout_count)
    seconds = time.perf_counter() - start_time
    return Result(
        **vars(metrics),
        run_id=compute_fingerprint(identity),
        identity=identity,
        split="test",
        settings=settings,
        model=ModelRecord(
            name=path.stem,
            source=os.fspath(path),
            fingerprint=identity["weights"],
            tokenizer_fingerprint=UNKNOWN,
            quantization=None,
            dtype=UNKNOWN,
            context_length=0,
        ),
        data=data,
        grader=build_grader_record(graders[0]),
        num_resumed=0,
        world_size=1,
        timing=Timing(scoring_seconds=seconds, total_seconds=seconds),
        execution=ExecutionRecord(
            path=None,
            why_plain=None,
            kernels=None,
            why_not_triton=None,
            fetched_bytes=0,
            devices=[],
        ),
        versions=get_library_versions(),
        samples=samples,
    )


def _describe_data(path: Path, examples: list[Example], graders: tuple[str, ...]) -> DataRecord:
    subjects = list(dict.fromkeys(example.subset.subject for example in examples))
    return DataRecord(
        task="completions",
        title=path.name,
        source=os.fspath(path),
        fingerprint=compute_fingerprint(
            [(item.question, item.choices, item.answer) for item in examples]
        ),
        prompts_fingerprint=UNKNOWN,
        prompt=None,
        graders=list(graders),
        preambles={},
        subjects=subjects,
        configs=[],
        num_configs_offered=None,
        num_subjects_scored=len(subjects),
        num_subjects_offered=len(subjects),
        unused_columns=[],
        unused_files=[],
        num_drawn_from=None,
        left_out={},
        num_corrected=0,
    )


def _save_run(directory: Path, result: Result) -> None:
    """Write `result`, unless `directory` holds anything but a previous grading of the same text."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(directory / LOCK_FILE, timeout=0):
            names = (
                run_files.RUN_HEADER_FILE,
                run_files.RESULTS_FILE,
                run_files.SAMPLES_FILE,
                run_files.SWEEP_FILE,
            )
            if any((directory / name).exists() for name in names) and not _has_same_text(
                directory, result
            ):
                raise EvaluationError(
                    f"{directory} holds another run. It is untouched. Choose another --output."
                )
            run_files.write_result(directory, result)
    except filelock.Timeout as error:
        raise EvaluationError(f"Another live run is writing {directory}.") from error
    except OSError as error:
        raise EvaluationError(f"Cannot write to {directory}: {error.strerror or error}.") from error


def _has_same_text(directory: Path, result: Result) -> bool:
    try:
        previous = run_files.load_result(directory)
    except EvaluationError:
        return False
    texts = (
        [item["text"] for sample in run.samples for item in sample.completions or ()]
        for run in (previous, result)
    )
    return previous.run_id == result.run_id and next(texts) == next(texts)
