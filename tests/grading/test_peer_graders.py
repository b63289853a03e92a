"""Graders, generation prompts and statistics, compared with the book, lm-eval and simulations."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from lm_eval.api.samplers import FirstNSampler
from reasoning_from_scratch import ch03

from rfs_dist.data import Example, Subset
from rfs_dist.grading import GradingItem, worker_pool
from rfs_dist.grading.registry import COMPLETION_GRADERS
from rfs_dist.metrics.samples import (
    build_ungraded_sample,
    compute_generation_metrics,
    grade_samples,
)
from rfs_dist.metrics.statistics import compare_paired_proportions, compute_proportion_interval
from rfs_dist.records import CompletionOutput
from tests.support import references
from tests.support.inputs import build_test_prompts, load


def grade_texts(name, pairs):
    return COMPLETION_GRADERS[name].grade(
        [GradingItem(text, text, target) for text, target in pairs]
    )


def grade_completions(target, completions, grader):
    sample = build_ungraded_sample(Example(Subset("s"), 0, "?", (), target), None, False)
    return grade_samples([sample] * len(completions), completions, [grader])[0]


@pytest.mark.slow
def test_boxed_matches_the_book_on_recorded_answers(benchmarks):
    rows = json.loads((benchmarks / "math500/qwen3_answers.json").read_text())
    pairs = [(row["prediction"], row["answer"]) for row in rows]
    expected = [
        ch03.grade_answer(ch03.extract_final_candidate(text), target) for text, target in pairs
    ]
    assert [item.correct for item in grade_texts("boxed", pairs)] == expected
    assert 100 < sum(expected) < len(expected)


@pytest.mark.slow
def test_boxed_matches_the_book_on_full_completions(benchmarks):
    rows = list(map(json.loads, (benchmarks / "replies/math500.jsonl").open()))[::4]
    pairs = [
        (row["completion"][: 300 if n % 3 else None], row["answer"]) for n, row in enumerate(rows)
    ]
    expected = [
        ch03.grade_answer(ch03.extract_final_candidate(text), target) for text, target in pairs
    ]
    assert [item.correct for item in grade_texts("boxed", pairs)] == expected


def test_answer_is_matches_the_mmlu_pro_predictions(benchmarks):
    rows = list(map(json.loads, (benchmarks / "mmlu_pro_replies.jsonl").open()))
    actual = grade_texts("answer_is", [(row["generated_text"], "A") for row in rows])
    assert [item.answer for item in actual] == [row["pred"] for row in rows]


@pytest.mark.slow
def test_boxed_executes_no_code_and_times_out(monkeypatch):
    monkeypatch.setattr(worker_pool, "MAX_CPU_SECONDS", 2)
    codes = "+".join(f"chr({ord(letter)})" for letter in "made")
    attacks = ["open('made','w')", f"open({codes},chr(119))", "exit(3)", "(1).__class__", "input()"]
    pairs = [(rf"\boxed{{{text}}}", "1") for text in attacks] + [("1", text) for text in attacks]
    pairs += [
        (r"\boxed{9^9^9^9}", "1"),
        (r"\boxed{\frac{2}{4}}", "0.5"),
        ("Evelyn", r"\text{Evelyn}"),
    ]
    actual = grade_texts("boxed", pairs)
    assert [item.correct for item in actual] == [False] * 11 + [True] * 2
    assert [item.answer for item in actual if item.timed_out] == ["9^9^9^9"]
    assert list(Path().iterdir()) == []


def test_numbers_are_read_as_lm_eval_reads_them(benchmarks):
    task = references.load_lm_eval_task(benchmarks, "gsm8k", "gsm8k")
    texts = ["It is $1,234.", "3 and\n#### 1234\nor 5", "#### 1,234.", "1234.00", "none", "-1234"]
    options = task.config.metric_list[0]
    for name, ensemble in zip(("strict", "flexible"), task._filters, strict=True):
        actual = ensemble.filters[0]().apply([[text] for text in texts], [{}] * len(texts))
        for pattern in options["regexes_to_ignore"]:
            actual = [[re.sub(pattern, "", item)] for [item] in actual]
        actual_items = grade_texts(name, [(text, "1,234") for text in texts])
        assert [item.correct for item in actual_items] == [item == "1234" for [item] in actual]


def render_contexts(prompts):
    return [prompt.few_shot_prefix.format_text(" ") + prompt.variants[0].stem for prompt in prompts]


@pytest.mark.slow
def test_gsm8k_has_lm_evals_prompts_with_its_first_five_shots(benchmarks):
    task = references.load_lm_eval_task(benchmarks, "gsm8k", "gsm8k")
    task.sampler = FirstNSampler(list(task.fewshot_docs()))
    task.build_all_requests()
    options = {"data": benchmarks / "openai/gsm8k", "tasks": "gsm8k"}
    assert render_contexts(build_test_prompts(protocol=None, **options)) == [
        item.args[0] for item in task.instances
    ]
    assert (load(shots=5, **options).title, len(task.instances)) == ("GSM8K", 1319)


def test_mmlu_pro_has_lm_evals_prompts(benchmarks):
    directory = Path(shutil.copytree(benchmarks / "TIGER-Lab/MMLU-Pro", "TIGER-Lab/MMLU-Pro"))
    table = pq.read_table(directory / "data/test-00000-of-00001.parquet")
    rows = [row for row in table.to_pylist() if row["category"] == "computer science"]
    solution = "A: Let's think step by step. It is so. The answer is ({})."
    shots = [r | {"question": "Or?", "cot_content": solution.format(r["answer"])} for r in rows[:5]]
    (directory / "data").chmod(0o700)
    pq.write_table(
        pa.Table.from_pylist(shots, table.schema), directory / "data/validation-0.parquet"
    )
    card = (directory / "README.md").read_text().rstrip("-\n")
    (directory / "README.md").chmod(0o600)
    (directory / "README.md").write_text(
        f"{card}\n  - split: validation\n    path: data/val*\n---\n"
    )
    task = references.load_lm_eval_task(".", "mmlu_pro", "mmlu_pro_computer_science")
    task.build_all_requests()
    actual_items = build_test_prompts(
        directory, "generate", tasks="mmlu_pro", subsets="computer science"
    )
    assert (
        render_contexts(actual_items) == [item.args[0] for item in task.instances]
        and len(actual_items) == 410
    )


def test_math500_has_the_books_prompts(benchmarks):
    path = benchmarks / "math500/math500_test.json"
    expected = [ch03.render_prompt(row["problem"]) for row in json.loads(path.read_text())]
    assert render_contexts(build_test_prompts(path, None, tasks="math500")) == expected
    assert load(data=path, tasks="math500").title == "MATH-500"


def test_exported_target_formats_are_accepted():
    pairs = [(r"\boxed{18}", r"So \boxed{18}"), (r"\boxed{π/2}", "π*0.5"), (r"\boxed{θ.π}", "1")]
    assert [item.correct for item in grade_texts("boxed", pairs)] == [True, True, False]
    pairs = [("#### 18", "18.0"), ("#### 18.0", "18.0"), ("#### 18", "180")]
    assert [item.correct for item in grade_texts("strict", pairs)] == [True, True, False]


@pytest.mark.parametrize(
    ("grader", "texts"),
    [
        ("boxed", ["3", "3", "0.5", "1/2", r"\boxed{\frac{2}{4}}"]),
        ("flexible", ["Hm...", "So...", "0.5"]),
    ],
)
def test_equal_answers_vote_together_and_dots_do_not(grader, texts):
    [sample] = grade_completions(
        "0.5", [[CompletionOutput(text, 1, "stop") for text in texts]], grader
    )
    assert sample.credits["majority"] == 1


def test_majority_vote_and_outcome_counts():
    def build_completions(*texts):
        return [
            CompletionOutput(text, 9, "length" if text.endswith("...") else "stop")
            for text in texts
        ]

    completions = [
        build_completions("5", "12.", "$12", "no"),
        build_completions("no", "no...", "7", "12"),
        build_completions(*"????"),
    ]
    completions[1][3] = CompletionOutput("12", 9, "length")
    samples = grade_completions("12", completions, "flexible")
    assert [list(sample.credits.values()) for sample in samples] == [
        [0.5, 1, 1],
        [0.25, 0, 1],
        [0] * 3,
    ]
    metrics = compute_generation_metrics(samples, 0)
    kinds = ("correct", "wrong", "cut_off", "without_answer", "at_limit")
    assert [metrics[f"num_{kind}"] for kind in kinds] == [3, 2, 1, 6, 2]


@pytest.mark.slow
@pytest.mark.parametrize("concentration", [0.1, 5])
def test_intervals_and_tests_take_the_question_as_the_unit(concentration):
    generator, covered_count, false_positive_count = np.random.default_rng(0), 0, 0
    for _ in range(1000):
        probabilities = generator.beta(concentration, 2 * concentration, 60)
        first = generator.binomial(8, probabilities) / 8
        low, high = compute_proportion_interval(first.tolist(), None)
        covered_count += low <= 1 / 3 <= high
        # Another model, as good on the whole, but not on the same questions.
        other = generator.binomial(4, generator.beta(concentration, 2 * concentration, 60)) / 4
        false_positive_count += compare_paired_proportions((other - first).tolist(), None)[1] < 0.05
    assert 930 < covered_count < 980 and 15 < false_positive_count < 65


def test_identical_samples_do_not_narrow_the_interval():
    outcomes = [1.0] * 7 + [0.0] * 13
    assert compute_proportion_interval(outcomes * 50, list(range(20)) * 50) == pytest.approx(
        compute_proportion_interval(outcomes, None)
    )
