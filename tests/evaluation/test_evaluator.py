"""Test the evaluator, solvers and dispatcher with a fake backend."""

import math
import pickle
from dataclasses import replace

import pytest

from rfs_dist import EvaluationError, evaluate
from rfs_dist.metrics.aggregation import compute_run_metrics
from rfs_dist.prompts.templates import PROTOCOLS
from rfs_dist.tasks.registry import TASKS
from tests.support.fake_backend import BYTE_TOKENIZER
from tests.support.scripted_models import save_rows

PROBLEMS = [{"problem": f"Problem {index}?", "answer": str(6 + index)} for index in range(3)]


def test_each_choice_gets_the_score_of_its_request(fake_backend, monkeypatch):
    monkeypatch.setattr(
        fake_backend, "compute_token_logprob", lambda request: -float(request.token_ids[-1])
    )
    result = evaluate(data="sample")
    assert result.num_examples == 40 and fake_backend.request_count == 160
    for sample in result.samples:
        assert sample.scores == [-choice.encode()[-1] for choice in sample.choices]


def test_finished_run_does_not_load_the_backend(fake_backend):
    first, second = (evaluate(data="sample", output="out") for _ in range(2))
    assert first.samples == second.samples
    assert (fake_backend.load_count, fake_backend.request_count) == (1, 160)


def test_a_new_task_version_changes_the_run_id(fake_backend, monkeypatch):
    first = evaluate(tasks="mmlu", data="sample")
    monkeypatch.setitem(TASKS, "mmlu", replace(TASKS["mmlu"], version=2))
    assert evaluate(tasks="mmlu", data="sample").run_id != first.run_id


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_non_finite_score_error_names_the_example(fake_backend, monkeypatch, dtype):
    def compute_token_logprob(request):
        return math.nan if "Third" in BYTE_TOKENIZER.decode(request.token_ids.tolist()) else -1

    monkeypatch.setattr(fake_backend, "compute_token_logprob", compute_token_logprob)
    fake_backend.dtype = dtype
    texts = ["First?", "Second?", "Third?", "Fourth?"]
    rows = [{"question": text, "choices": ["x", "y"], "answer": "A"} for text in texts]
    with pytest.raises(EvaluationError, match=r"NaN or infinite score for .*question 2") as error:
        evaluate(data=save_rows(*rows))
    assert ("--dtype float32" in str(error.value)) == (dtype == "float16")


def test_every_sample_is_generated_and_graded(fake_backend):
    result = evaluate(data=save_rows(*PROBLEMS), temperature=1, repeats=2)
    assert fake_backend.request_count == 6
    assert [sample.credit() for sample in result.samples] == [0, 1, 0]


def test_generation_requests_are_picklable(fake_backend, monkeypatch):
    generate = fake_backend.generate

    def generate_from_copies(requests, options, on_tokens):
        copies = (pickle.loads(pickle.dumps(request)) for request in requests)
        return generate(copies, options, on_tokens)

    monkeypatch.setattr(fake_backend, "generate", generate_from_copies)
    fake_backend.completion = "<think>\nQuestion: no</think>The answer is (B).\nQuestion: next"
    [sample, *_] = evaluate(data="sample", protocol="generate", limit=1).samples
    assert sample.completions[0]["text"] == "<think>\nQuestion: no</think>The answer is (B)."


def test_deferred_samples_are_a_list_that_agrees_with_the_metrics(book_dir):
    result = evaluate(local_dir=book_dir, data="sample")
    samples = pickle.loads(pickle.dumps(result)).samples
    assert type(samples) is list and samples == result.samples
    expected = compute_run_metrics(
        samples, PROTOCOLS["teacher_forced"], result.settings, result.by_category
    )
    assert vars(expected).items() <= vars(result).items()
