"""Published row layouts, repeated rows, and targets that are always the same choice."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from statsmodels.stats.proportion import proportion_confint

from rfs_dist import EvaluationError, compare, evaluate
from tests.support.inputs import load, load_test_examples
from tests.support.scripted_models import save_rows, save_scripted_model

QUESTION = "What is nine times eight?"
GPQA_COLUMNS = "choices=Correct Answer+Incorrect Answer 1+Incorrect Answer 2+Incorrect Answer 3"


def save_correct_first(row_count=80):
    header = "Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3\n"
    rows = (f"Twice {n}?,{2 * n},{2 * n + 1},{2 * n + 2},{2 * n + 3}\n" for n in range(row_count))
    Path("doubles.csv").write_text(header + "".join(rows))
    return "doubles.csv"


@pytest.mark.parametrize("columns", [f"{GPQA_COLUMNS},answer=Correct Answer", None])
def test_answer_column_is_shuffled_among_the_choices(columns):
    model = save_scripted_model(["The answer is (A)."])
    result = evaluate(model, data=save_correct_first(), protocol="generate", columns=columns)
    assert 0.1 < result.accuracy < 0.4 and result.chance == 0.25
    assert all(s.choices["ABCD".index(s.gold)] == str(2 * s.index) for s in result.samples)


def test_each_sample_is_graded_in_its_choice_order():
    model, options = save_scripted_model(["The answer is (A)."]), {"protocol": "generate"}
    options["data"] = save_correct_first(20)
    result = evaluate(model, temperature=0.1, repeats=6, **options)
    assert any(0 < sample.credit() < 1 for sample in result.samples)
    for sample in result.samples:
        for completion in sample.completions:
            assert completion["answer"] == "ABCD"[completion["choice_order"][0]]
            assert completion["correct"] == (completion["answer"] == sample.gold)
    reseeded, limited = evaluate(model, seed=1, **options), evaluate(model, limit=3, **options)
    assert [s.choices for s in limited.samples] == [s.choices for s in result.samples[:3]]
    assert [s.gold for s in reseeded.samples] != [s.gold for s in result.samples]
    assert compare(result, reseeded).num_examples == 20
    assert evaluate(model, shuffle_choices=False, **options).accuracy == 1


def test_none_of_the_above_stays_last_while_the_others_are_shuffled():
    distractors = ["None of the above", "x", "y"]
    rows = (
        {"question": f"{n}?", "correct_answer": "z", "incorrect_answers": distractors}
        for n in range(30)
    )
    result = evaluate(save_scripted_model(["x"]), data=save_rows(*rows), protocol="letter")
    assert {sample.gold for sample in result.samples} == set("ABC")
    assert {sample.choices[-1] for sample in result.samples} == {distractors[0]}


def test_an_instruction_after_embedded_choices_stays_in_the_question():
    data = save_rows({"question": "Which?\nA) x\nB) y\n\nGive a letter.", "answer": "B"})
    [question] = load_test_examples(data, protocol="letter")
    assert (question.question, question.choices) == ("Which?\nGive a letter.", ("x", "y"))


def test_constant_target_enables_shuffling():
    rows = ({"question": f"{n}?", "choices": ["yes", "no"], "answer": "A"} for n in range(30))
    result = evaluate(save_scripted_model(["x"]), data=save_rows(*rows), protocol="letter")
    assert result.settings["shuffle_choices"] and {s.gold for s in result.samples} == {"A", "B"}


@pytest.mark.slow
def test_repeated_rows_are_independent_samples_of_one_question(pretrained_dir):
    rows = [{"problem": f"What is {n % 5} less 1000?", "answer": n % 5 - 1000} for n in range(40)]
    result = evaluate(pretrained_dir, data=save_rows(*rows), temperature=1, max_new_tokens=6)
    assert len({sample.completions[0]["text"] for sample in result.samples}) == 40
    assert result.ci_high == pytest.approx(proportion_confint(0, 5, method="wilson")[1])
    assert "majority" in result.readings


def save_languages(*names):
    Path("data").mkdir()
    for name in names:
        text = f"subject,question,A,B,answer\nlaw,From {name}?,x,y,A\nlaw,Also {name}?,x,y,B\n"
        Path("data", f"{name}.csv").write_text(text)
    return "data"


def test_shots_from_another_language_are_rejected():
    with pytest.raises(EvaluationError, match=r"named 'fr'.*named 'en'"):
        load(data=save_languages("fr_dev", "en_test"), shots=1)


@pytest.mark.parametrize("names", [("fr_dev", "en_dev", "en_test"), ("en_dev", "test")])
def test_shots_come_from_the_same_language(names):
    [[shot]] = load(data=save_languages(*names), shots=1).shots.values()
    assert shot.question == "From en_dev?"


@pytest.mark.parametrize(
    "row",
    [
        {"question": QUESTION, "final_answer": ["$72$"], "is_multiple_answer": False, "unit": None},
        {"question": QUESTION, "final_answer": "['$72$']"},
        {"problem": QUESTION, "solution": "Double 36 to get $\\boxed{72}$.", "level": "Level 1"},
        {"prompt": [{"role": "user", "content": QUESTION}], "solution": "72"},
    ],
)
def test_target_is_extracted_from_a_list_or_a_solution(row):
    result = evaluate(save_scripted_model(["\\boxed{72}"]), data=save_rows(row))
    assert (result.accuracy, result.samples[0].gold) == (1, "72")


def test_messages_are_the_prompt_verbatim(capsys):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    row = {"data_source": "sums", "prompt": messages, "ability": "math"}
    row |= {
        "reward_model": {"style": "rule", "ground_truth": "72"},
        "extra_info": {"q": "a b" * 40},
    }
    pq.write_table(pa.Table.from_pylist([row]), "rl.parquet")
    model = save_scripted_model(["\\boxed{72}"])
    assert evaluate(model, data="rl.parquet").accuracy == 1
    evaluate(model, data="rl.parquet", show_prompt=True)
    expected = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
    assert f"---\n{expected}<|im_start|>assistant\n\n---" in capsys.readouterr().out


@pytest.mark.parametrize("choices", ["\nA. 17\nB. 64\nC. 72\nAnswer:", " (A) 17 (B) 64 (C) 72"])
def test_embedded_choices_are_extracted(choices):
    data = save_rows({"question": QUESTION + choices, "answer": "C"})
    result = evaluate(save_scripted_model(["The answer is C."]), data=data, protocol="generate")
    [sample] = result.samples
    assert (result.accuracy, sample.question, sample.choices) == (1, QUESTION, ["17", "64", "72"])


def test_openbookqa_is_read():
    row = {"id": "7-1", "question_stem": "Ice is", "answerKey": "B"}
    [question] = load_test_examples(
        save_rows(row | {"choices": {"text": ["hot", "cold"], "label": ["A", "B"]}})
    )
    assert (question.question, question.target) == ("Ice is", "B")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": QUESTION, "answer": ["72", "seventy-two"]}, "alternatives or parts"),
        ({"problem": QUESTION, "solution": "Double 36 to get 72."}, "has no .boxed"),
        ({"prompt": [{"role": "assistant", "content": "Hi"}], "answer": "1"}, "ending with user"),
    ],
)
def test_ambiguous_row_is_rejected(row, message):
    with pytest.raises(EvaluationError, match=message):
        load_test_examples(save_rows(row))
