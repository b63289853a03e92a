"""Test default graders end to end with scripted models whose expected score is known."""

import json
from pathlib import Path

import pytest

from rfs_dist import EvaluationError, evaluate, load_result
from tests.support.scripted_models import save_rows, save_scripted_model

PROBLEM = {"problem": "What is nine times eight?", "answer": "72"}
WORD_PROBLEM = {"question": "Nine cups cost $8 each. What do they cost?", "answer": "9*8\n#### 72"}
MULTIPLE_CHOICE_ROW = {"question": "What is nine times eight?", "options": ["17", "64", "72", "81"]}
MULTIPLE_CHOICE_ROW |= {"answer": "C", "category": "math"}
GSM8K_FLAGS = {"tasks": "gsm8k", "shots": 0}
REVISED_COMPLETION = ["<think>", "It may be \\boxed{64}.", " No.", "</think>", "That makes 72."]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("completion", "row", "flags", "expected_credits"),
    [
        ("Thus \\boxed{72}.", PROBLEM | {"answer": "072"}, {}, {"math": 1, "boxed": 0}),
        (
            "In all\n$$\n\\boxed{72}\n$$",
            WORD_PROBLEM,
            GSM8K_FLAGS,
            {"math": 1, "flexible": 0, "strict": 0},
        ),
        ("They cost $72.00", WORD_PROBLEM, GSM8K_FLAGS, {"math": 1, "flexible": 0, "strict": 0}),
        (
            "So the answer is **(C)**.",
            MULTIPLE_CHOICE_ROW,
            {"tasks": "mmlu_pro", "protocol": "generate", "shots": 0},
            {"last_letter": 1, "answer_is": 0},
        ),
    ],
)
def test_default_grader_is_correct_where_reference_graders_fail(
    completion, row, flags, expected_credits
):
    result = evaluate(save_scripted_model([completion]), data=save_rows(row), **flags)
    assert (result.accuracy, result.samples[0].credits) == (1, expected_credits)
    assert result.grader["name"] == next(iter(expected_credits))


def test_box_in_the_reasoning_is_not_the_answer():
    data = save_rows(PROBLEM, PROBLEM | {"problem": "Eight squared?", "answer": "64"})
    result = evaluate(save_scripted_model(REVISED_COMPLETION), data=data, chat=True)
    assert [sample.credit() for sample in result.samples] == [1, 0]


def test_completion_cut_off_in_its_reasoning_has_no_answer():
    data = save_rows(PROBLEM | {"answer": "64"})
    result = evaluate(
        save_scripted_model(REVISED_COMPLETION), data=data, chat=True, max_new_tokens=2
    )
    assert (result.accuracy, result.generation["num_cut_off"]) == (0, 1)


@pytest.mark.parametrize(
    "next_question", ["\n\nYou are a helpful math assistant.\nAnd", "\n\nQuestion:\nAnd then?"]
)
def test_few_shot_completion_stops_at_the_next_question(next_question):
    model = save_scripted_model([" \\boxed{72}", next_question, " \\boxed{5}"])
    Path("data").mkdir()
    save_rows(PROBLEM, name="data/sums.jsonl")
    save_rows({"problem": "One and one?", "answer": "2"}, name="data/sums_dev.jsonl")
    few_shot, zero_shot = (evaluate(model, data="data", shots=count) for count in (1, 0))
    assert few_shot.samples[0].completions[0]["num_tokens"] == 2
    assert (few_shot.accuracy, few_shot.readings["boxed"]["accuracy"]) == (1, 1)
    assert (zero_shot.accuracy, zero_shot.readings["boxed"]["accuracy"]) == (1, 0)


def test_higher_token_limit_does_not_lower_base_model_accuracy(hub_model):
    Path("data").mkdir()
    capitals = {"Spain": "Madrid", "Egypt": "Cairo", "France": "Paris", "Italy": "Rome"}
    rows = [{"problem": f"What is the capital of {k}?", "answer": v} for k, v in capitals.items()]
    save_rows(*rows[:2], name="data/facts_dev.jsonl")
    save_rows(*rows[2:], name="data/facts.jsonl")
    model = hub_model("HuggingFaceTB/SmolLM2-135M")
    short_result, long_result = (
        evaluate(model, data="data", shots=2, max_new_tokens=n) for n in (10, 70)
    )
    assert long_result.accuracy >= short_result.accuracy > 0
    assert long_result.generation["num_at_limit"] == 0


@pytest.mark.slow
def test_regrading_skips_generation_and_rejects_an_incompatible_grader(capsys):
    flags = {"data": save_rows(PROBLEM | {"answer": "072"}), "output": "out"}
    model = save_scripted_model(["\\boxed{72}"])
    assert evaluate(model, **flags).accuracy == 1
    capsys.readouterr()
    assert evaluate(model, grader="boxed", **flags).accuracy == load_result("out").accuracy == 0
    assert "Generating" not in capsys.readouterr().err
    assert json.loads(Path("out/results.json").read_text())["grader"] == {
        "name": "boxed",
        "version": 1,
    }
    with pytest.raises(EvaluationError, match="cannot grade free answers"):
        evaluate(model, grader="last_letter", **flags)
    with pytest.raises(EvaluationError, match="--grader is for a model that writes"):
        evaluate(model, grader="math", data="sample")


@pytest.mark.slow
def test_repeated_command_keeps_the_saved_grades(monkeypatch):
    flags = {"data": save_rows(PROBLEM | {"answer": "\\sqrt{5184}"}), "output": "out"}
    model = save_scripted_model(["\\boxed{72}"])
    first = evaluate(model, **flags)
    monkeypatch.setattr("sys.executable", "/nonexistent")  # Grading subprocesses cannot start.
    assert evaluate(model, **flags).samples == first.samples and first.accuracy == 1


@pytest.mark.slow
def test_cut_off_warning_names_the_context_and_omits_flags_already_set(capsys):
    model = save_scripted_model(["x"], context_length=512)
    config = json.loads(Path(model, "generation_config.json").read_text())
    # Without an EOS token, generation continues until the context is full.
    tokenizer_config = Path(model, "tokenizer_config.json")
    tokenizer_config.write_text(
        tokenizer_config.read_text().replace('"eos_token": "<|im_end|>",', "")
    )
    Path(model, "generation_config.json").write_text(json.dumps(config | {"eos_token_id": 0}))
    result = evaluate(model, data=save_rows(PROBLEM), max_new_tokens=32768, temperature=0.1)
    [remedy] = [item["remedy"] for item in result.warnings if item["check"] == "cut_off"]
    assert "up to the end of a 512-token context" in capsys.readouterr().err
    assert "filled the model's context" in remedy
    assert "--max_new_tokens" not in remedy and "--temperature" not in remedy
