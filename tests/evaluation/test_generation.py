"""Compare end-to-end generation with the reference loops of the book and transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from reasoning_from_scratch import appendix_f, ch03
from reasoning_from_scratch.qwen3 import Qwen3Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from rfs_dist import EvaluationError, evaluate, load_result
from rfs_dist.analysis.comparison import compare_runs
from rfs_dist.evaluation import progress
from rfs_dist.grading import Grade, Grader
from rfs_dist.grading.registry import COMPLETION_GRADERS
from tests.support.architectures import build_tiny_model
from tests.support.inputs import build_test_prompts, get_sample_scores, load_test_examples
from tests.support.models import build_book_model
from tests.support.processes import (
    MODULE_COMMAND,
    count_journaled_examples,
    run_cli,
    snapshot_directory,
    start_ranks,
    wait_until,
)
from tests.support.reference_generation import (
    generate_with_book,
    generate_with_transformers,
    get_completion_texts,
)
from tests.support.references import compute_summed_logprob

INSTRUCT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE_FLAGS = {"data": "sample", "subsets": "astronomy", "limit": 3}


def save_problems(count, name="problems.jsonl"):
    rows = ({"problem": f"What is {n} + {'1 + ' * (n % 40)}2?", "answer": n} for n in range(count))
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def load_book_model_and_tokenizer(book_dir, which_model):
    chat_flags = [which_model == "reasoning"] * 3
    tokenizer = Qwen3Tokenizer(book_dir / f"tokenizer-{which_model}.json", *chat_flags)
    return build_book_model(seed=int(chat_flags[0])), tokenizer


@pytest.mark.slow
@pytest.mark.parametrize("which_model", ["base", "reasoning"])
def test_completions_and_letters_match_the_book(which_model, book_dir):
    model, tokenizer = load_book_model_and_tokenizer(book_dir, which_model)
    flags = {"local_dir": book_dir, "which_model": which_model}
    result = evaluate(data=save_problems(3), max_new_tokens=70, **flags)
    for sample in result.samples:
        prompt = ch03.render_prompt(sample.question)
        expected = ch03.generate_text_stream_concat(model, tokenizer, prompt, "cpu", 70)
        assert sample.completions[0]["text"] == expected

    result = evaluate(data="sample", protocol="book_letter", **flags)
    for sample, prompt in zip(result.samples, build_test_prompts("sample", "book"), strict=True):
        ids = torch.tensor([tokenizer.encode(prompt.variants[0].stem)])
        assert sample.prediction == (appendix_f.predict_choice(model, tokenizer, ids) or "")
    assert {item["finish"] for s in result.samples for item in s.completions} == {"stop", "length"}


@pytest.mark.parametrize("chat", [False, True])
def test_few_shot_completions_match_transformers_on_real_weights(chat, hub_model, benchmarks):
    directory, data = hub_model(INSTRUCT_MODEL), benchmarks / "openai/gsm8k"
    flags = {"tasks": "gsm8k", "data": data, "limit": 2, "shots": 1, "max_new_tokens": 64}
    result = evaluate(directory, chat=chat, dtype="float32", **flags)
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    [(shot, solution)] = build_test_prompts(protocol="generate", **flags)[0].few_shot_prefix.shots
    for sample in result.samples:
        turns = [
            ("user", shot),
            ("assistant", solution),
            ("user", f"Question: {sample.question}\nAnswer:"),
        ]
        text = f"{shot} {solution}\n\n{turns[-1][1]}"
        if chat:
            messages = [{"role": role, "content": content} for role, content in turns]
            text = tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        tokens = generate_with_transformers(model, tokenizer.encode(text), 64)
        expected_text, *after_stop = (
            tokenizer.decode(tokens).replace("<|im_end|>", "Question:").split("Question:")
        )
        [completion] = sample.completions
        assert (completion["text"], completion["finish"]) == (
            expected_text,
            "stop" if after_stop else "length",
        )
    assert any(sample.completions[0]["finish"] == "stop" for sample in result.samples)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sampling_arguments", [[], ["--temperature=0.8", "--top_p=0.9", "--repeats=2"]]
)
def test_completions_are_invariant_to_world_size_resume_and_kv_cache_size(
    sampling_arguments, book_dir
):
    arguments = [
        "--local_dir",
        book_dir,
        "--data",
        save_problems(60),
        "--max_new_tokens=40",
        *sampling_arguments,
    ]
    run_cli(*arguments, "--output=alone", "--speculative_tokens=0")
    arguments += ["--output=out", "--max_memory=10MB", "--speculative_tokens=3"]
    with start_ranks(2, *arguments, command=MODULE_COMMAND):
        wait_until(lambda: count_journaled_examples("out") > 1)
    journaled_count = count_journaled_examples("out")
    with start_ranks(3, *arguments, command=MODULE_COMMAND) as processes:
        [process.wait_for_exit() for process in processes]
    result, snapshot = load_result("out"), snapshot_directory("out")
    assert result.samples == load_result("alone").samples
    assert 0 < journaled_count == result.num_resumed < 60
    assert "finished already" in run_cli(*arguments).err and snapshot_directory("out") == snapshot
    assert (
        "differs in: generation"
        in run_cli(*arguments, "--max_new_tokens=41", status=1).get_error_line()
    )


def test_samples_are_determined_by_seed_and_example(book_dir):
    flags = {"local_dir": book_dir, "protocol": "generate", "data": "sample", "limit": 1}
    flags |= {"temperature": 1, "max_new_tokens": 8}
    actual = get_completion_texts(evaluate(repeats=3, **flags))
    assert len({text for texts in actual for text in texts}) == 15
    assert get_completion_texts(evaluate(repeats=2, subsets="nutrition", **flags)) == [
        actual[-1][:2]
    ]
    assert get_completion_texts(evaluate(repeats=3, seed=1, **flags)) != actual


@pytest.mark.slow
@pytest.mark.parametrize("which_model", ["base", "reasoning"])
def test_each_reasoning_budget_matches_a_separate_run_and_the_reference(which_model, book_dir):
    (model, tokenizer), flags = (
        load_book_model_and_tokenizer(book_dir, which_model),
        {"local_dir": book_dir, "which_model": which_model},
    )
    result = evaluate(think="20,0,5", output="out", **flags, **SAMPLE_FLAGS)
    assert result == load_result("out") and list(result.by_budget) == ["0", "5", "20"]
    for budget, metrics in result.by_budget.items():
        separate_result = evaluate(think=int(budget) or None, **flags, **SAMPLE_FLAGS)
        actual = [sample.scores_by_budget[budget] for sample in result.samples]
        np.testing.assert_allclose(actual, get_sample_scores(separate_result), atol=1e-4)
        assert metrics["accuracy"] == separate_result.accuracy
    assert result.accuracy == metrics["accuracy"]

    for sample, prompt in zip(result.samples, build_test_prompts(**SAMPLE_FLAGS), strict=True):
        stem, answers = prompt.variants[0]
        prefix, suffix = (
            stem.replace("Answer:", "Reasoning: Let's think step by step."),
            "\nAnswer:",
        )
        if which_model == "reasoning":
            prefix = f"<|im_start|>user\n{stem}<|im_end|>\n<|im_start|>assistant\n<think>\n"
            suffix = "\n</think>\n\n"
        reasoning_ids = generate_with_book(
            model, tokenizer.encode(prefix, chat_wrapped=False), 20, tokenizer.eos_token_id
        )
        assert sample.thought == tokenizer.decode(reasoning_ids)
        context = prefix + tokenizer.decode(reasoning_ids[:5]).rstrip() + suffix
        texts = (context, context + " " * (which_model == "base") + answers[2])
        context_ids, ids = (tokenizer.encode(text, chat_wrapped=False) for text in texts)
        expected = compute_summed_logprob(model, ids, len(ids) - len(context_ids)) / (
            len(ids) - len(context_ids)
        )
        assert sample.scores_by_budget["5"][2] == pytest.approx(expected, abs=1e-3)


def test_repeated_reasoning_predicts_by_majority_vote(book_dir):
    result = evaluate(local_dir=book_dir, think=[0, 9], temperature=1, repeats=5, **SAMPLE_FLAGS)
    assert list(result.readings) == list(result.by_budget["0"]["readings"])
    for sample in result.samples:
        answers = [item["answer"] for item in sample.completions]
        assert sample.prediction == max(answers, key=answers.count)
        assert sample.credits["pass_at_1"] == answers.count(sample.gold) / 5


@pytest.mark.slow
def test_live_models_adapters_and_hooks(pretrained_dir, book_dir):
    peft = pytest.importorskip("peft")
    flags = {"protocol": "generate", "max_new_tokens": 9, **SAMPLE_FLAGS}
    tokenizer = AutoTokenizer.from_pretrained(pretrained_dir)
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft_model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(pretrained_dir), config)
    peft_model.save_pretrained("adapter")
    stems = [prompt.variants[0].stem for prompt in build_test_prompts(**flags)]
    reference_ids = (
        generate_with_transformers(peft_model.get_base_model(), tokenizer.encode(s), 9)
        for s in stems
    )
    expected = [[tokenizer.decode(tokens)] for tokens in reference_ids]
    assert get_completion_texts(evaluate("adapter", **flags)) == expected

    reference_model, book_tokenizer = load_book_model_and_tokenizer(book_dir, "base")
    for model, model_tokenizer, expected_output in [
        (peft_model, tokenizer, expected),
        (
            reference_model,
            book_tokenizer,
            get_completion_texts(evaluate(local_dir=book_dir, **flags)),
        ),
    ]:
        assert (
            get_completion_texts(evaluate(model.train(), model_tokenizer, **flags))
            == expected_output
        )
        next(model.children()).register_forward_hook(lambda *_: None)
        hooked_result = evaluate(model, model_tokenizer, **flags)
        assert (get_completion_texts(hooked_result), hooked_result.execution["path"]) == (
            expected_output,
            "plain",
        )
        assert model.training


def force_tokens(model, tokens):
    """Force `model` to generate `tokens`. Return the hook handle, which is a context manager."""
    remaining_tokens = iter(tokens)

    def override_logits(_, __, logits):
        is_decode_step = logits.shape[1] == 1
        return (
            logits.index_fill(-1, logits.new_tensor([next(remaining_tokens)]).long(), 1e4)
            if is_decode_step
            else None
        )

    return model.lm_head.register_forward_hook(override_logits)


@pytest.mark.slow
def test_every_eos_token_stops_a_completion(pretrained_dir):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(pretrained_dir),
        build_tiny_model("qwen3", vocab_size=1024),
    )
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    flags = {"data": save_problems(1), "max_new_tokens": 5, "chat": True}
    eos_token_ids = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    model.generation_config.eos_token_id = [900, eos_token_ids[1]]
    for eos_token_id in (*eos_token_ids, 900):
        with force_tokens(model, [7, 7, 7, 7, eos_token_id, 7]):
            [completion] = evaluate(model, tokenizer, **flags).samples[0].completions
        assert completion["finish"] == "stop" and completion["num_tokens"] == 4


def test_short_context_limits_the_completion_before_truncating_the_prompt(pretrained_dir):
    model = build_tiny_model("gpt2", vocab_size=1024, n_positions=200)
    tokenizer = AutoTokenizer.from_pretrained(pretrained_dir)
    result = evaluate(model, tokenizer, data=save_problems(40), random_sample=8)
    lengths = [len(tokenizer.encode(ch03.render_prompt(s.question))) for s in result.samples]
    assert [s.truncated for s in result.samples] == [length > 100 for length in lengths]
    for sample, length in zip(result.samples, lengths, strict=True):
        [completion] = sample.completions
        assert completion["finish"] == "stop" or completion["num_tokens"] == max(100, 200 - length)
    assert "cut_off" in [warning["check"] for warning in result.warnings]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"repeats": 4, "protocol": "generate"}, "Add --temperature"),
        ({"temperature": 0.5}, "add --protocol generate"),
        ({"think": 9, "max_new_tokens": 9}, "--max_new_tokens is for"),
        ({"think": "9k"}, "numbers of tokens"),
        ({"think": 9, "protocol": "generate"}, "Limit that with --max_new_tokens"),
        ({"think": 9, "protocol": "book"}, "Drop --think"),
        ({"think": 9, "rotate": True}, "--rotate does not go"),
        ({"tasks": "math500", "protocol": "letter"}, "no choices"),
        ({"top_p": 0, "temperature": 1}, "above 0"),
        ({"max_memory": "1KB"}, "do not fit in the --max_memory"),
        ({"which_model": "instruct"}, "reasoning --think 0"),
        ({"dataset_size": 5}, "--limit N"),
    ],
)
def test_invalid_flags_are_rejected(flags, message, book_dir):
    with pytest.raises(EvaluationError, match=message):
        evaluate(local_dir=book_dir, data="sample", **flags)


def test_book_script_flag_error_names_the_equivalent_flag():
    assert "--model FILE" in run_cli("--checkpoint_path", "x.pth", status=2).get_error_line()


def test_free_answer_csv_is_parsed_and_validated():
    Path("q.csv").write_text('id,Question,Answer\n1,Six times 7?,"6*7\n#### 42"\n2,Half?,0.50\n')
    assert [(example.answer, example.solution) for example in load_test_examples("q.csv")] == [
        ("42", "6*7"),
        ("0.50", ""),
    ]
    Path("q.csv").write_text("problem,answer,\nSix times 7?,42,\nTotal,42,\n")
    with pytest.raises(EvaluationError, match="row 3: this is a spreadsheet's total"):
        load_test_examples("q.csv")
    Path("q.csv").write_text("question,first,second,answer\nWhich?,x,y,1\n")
    with pytest.raises(EvaluationError, match="free answers, add --protocol generate"):
        load_test_examples("q.csv")
    Path("q.csv").write_text("question,first,second,answer\nWhich?,x,y,B\n")
    with pytest.raises(EvaluationError, match="every answer is a letter"):
        load_test_examples("q.csv", protocol="generate")


@pytest.mark.parametrize("opened_by", ["the model", "the template"])
def test_unfinished_reasoning_has_no_answer_and_ignores_stop_strings(opened_by, pretrained_dir):
    tokenizer, is_opened_by_model = (
        AutoTokenizer.from_pretrained(pretrained_dir),
        opened_by == "the model",
    )
    tokenizer.chat_template = "{{ messages[-1].content }}" + "<think>" * (not is_opened_by_model)
    completion = "<think>" * is_opened_by_model + "Question: is it 0</think>It is 0 Question: 5"
    model, tokens = build_tiny_model("qwen3", vocab_size=1024), tokenizer.encode(completion)
    flags = {"data": save_problems(1), "tasks": "gsm8k", "shots": 0, "chat": True}
    reasoning_length = tokens.index(tokenizer.convert_tokens_to_ids("</think>"))
    for max_new_tokens, (correct_count, cut_off_count) in {
        reasoning_length: (0, 1),
        99: (1, 0),
    }.items():
        with force_tokens(model, tokens):
            actual = evaluate(model, tokenizer, max_new_tokens=max_new_tokens, **flags).generation
        assert (actual["num_correct"], actual["num_cut_off"]) == (correct_count, cut_off_count)


def test_comparison_verdict_names_a_prompt_difference(book_dir):
    flags = {"local_dir": book_dir, "data": save_problems(2), "max_new_tokens": 2, "shots": 0}
    verdict = compare_runs(evaluate(tasks="gsm8k", **flags), evaluate(**flags)).verdict
    assert verdict.endswith("differ in prompt (gsm8k in A, math500 in B).")


def test_reasoning_budgets_are_independent_in_a_short_context(pretrained_dir):
    model_and_tokenizer = (
        build_tiny_model("gpt2", vocab_size=1024, n_positions=128),
        AutoTokenizer.from_pretrained(pretrained_dir),
    )
    combined_result, separate_result = (
        evaluate(*model_and_tokenizer, think=think, **SAMPLE_FLAGS) for think in ([8, 500], 8)
    )
    actual = [sample.scores_by_budget["8"] for sample in combined_result.samples]
    np.testing.assert_allclose(actual, get_sample_scores(separate_result), atol=1e-4)


def test_progress_counts_tokens_and_a_new_grader_skips_generation(book_dir, capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_INTERVAL_SECONDS", 0)
    flags = {"local_dir": book_dir, "protocol": "generate", "max_new_tokens": 4, "output": "out"}
    assert evaluate(**flags, **SAMPLE_FLAGS).accuracy == 0
    assert "0/3 questions, " in (log := capsys.readouterr().err) and " tokens/s" in log
    always_correct_grader = Grader(
        "last_letter", 99, "", lambda items: [Grade("A", True, "a")] * len(items), True
    )
    monkeypatch.setitem(COMPLETION_GRADERS, "last_letter", always_correct_grader)
    assert evaluate(**flags, **SAMPLE_FLAGS).accuracy == load_result("out").accuracy == 1
    assert "Generating" not in capsys.readouterr().err
