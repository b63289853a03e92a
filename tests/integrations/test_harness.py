"""Compare `RfsDistLM` with lm-eval's `HFLM`."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from rfs_dist import EvaluationError
from rfs_dist.backends import native
from rfs_dist.backends.stopping import StopChecker
from rfs_dist.engine.scoring import score_batches
from rfs_dist.evaluation import batching
from rfs_dist.integrations.harness import RfsDistLM
from rfs_dist.requests import GenerationRequest, LogprobRequest, StopConditions
from tests.support.architectures import build_runners, build_tiny_model
from tests.support.inputs import ONLY_EXHAUSTIVE
from tests.support.processes import start_ranks
from tests.support.reference_generation import generate_with_forward
from tests.support.references import run_lm_eval, write_lm_eval_tasks
from tests.support.scripted_models import save_scripted_model

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}"
    "{% endif %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant {{ mood }}\n{% endif %}"
)
LOGLIKELIHOOD_PAIRS = [
    ("Which planet is", " the largest"),
    ("Which planet is ", "red?"),
    ("Which planet is", " the largest"),
    ("Which pla", "net is \u00e9\u5b57"),
    ("", "From nothing at all"),
    ("", "<|im_start|>Opened"),
    ("<|im_start|>Opened by hand\n\n", "A"),
    ("a <|not a token|> b", " c"),
    ("far too long " * 60, " for the context"),
]


def build_requests(*arguments):
    return [
        Instance("any", {}, request_arguments, index)
        for index, request_arguments in enumerate(arguments)
    ]


def assert_loglikelihoods_close(actual, expected):
    assert [is_greedy for _, is_greedy in actual] == [is_greedy for _, is_greedy in expected]
    assert [total for total, _ in actual] == pytest.approx([t for t, _ in expected], abs=2e-3)


@pytest.fixture(scope="module")
def chat_dir(pretrained_dir, tmp_path_factory):
    directory = tmp_path_factory.mktemp("chat")
    AutoModelForCausalLM.from_pretrained(pretrained_dir).save_pretrained(directory)
    special_tokens = {"bos_token": "<|im_start|>", "eos_token": "<|endoftext|>"}
    tokenizer = AutoTokenizer.from_pretrained(
        pretrained_dir, **special_tokens, chat_template=CHAT_TEMPLATE
    )
    tokenizer.save_pretrained(directory)
    return directory


def build_lm_and_reference(directory, **options):
    options = {"device": "cpu", "dtype": "float32", **options}
    # With AVX2, torch's float32 log-softmax is 1e-5 too high per token. The error accumulates
    # over a long sequence, so the reference uses float64.
    return RfsDistLM(str(directory), **options), HFLM(
        str(directory), softmax_dtype="float64", **options
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_bos_token": True},
        {"prefix_token_id": 7},
        {"add_bos_token": True, "prefix_token_id": 7},
    ],
)
def test_every_request_type_matches_hflm(chat_dir, options):
    lm, reference_lm = build_lm_and_reference(chat_dir, max_length=64, **options)
    base_kwargs = {"until": [], "max_gen_toks": 12}
    [text] = reference_lm.generate_until(build_requests(("Which planet is", base_kwargs)))
    requests = build_requests(*LOGLIKELIHOOD_PAIRS)
    assert_loglikelihoods_close(lm.loglikelihood(requests), reference_lm.loglikelihood(requests))

    rolling_requests = build_requests(
        ("One",), ("The cat sat on the mat. " * 30,), ("<|im_start|>Opened",)
    )
    expected = reference_lm.loglikelihood_rolling(rolling_requests)
    assert lm.loglikelihood_rolling(rolling_requests) == pytest.approx(expected, abs=2e-3)

    kwargs_variants = [
        base_kwargs,
        base_kwargs | {"until": [text[9:13]]},
        {"until": "e", "max_new_tokens": 5},
    ]
    generation_requests = build_requests(
        *(
            (context, gen_kwargs)
            for context in ("Which planet is", LOGLIKELIHOOD_PAIRS[-1][0])
            for gen_kwargs in kwargs_variants
        )
    )
    assert lm.generate_until(generation_requests) == reference_lm.generate_until(
        generation_requests
    )
    assert lm.generate_until(generation_requests[1:2]) == [text.partition(text[9:13])[0]]


@pytest.mark.parametrize("architecture", ["qwen3", "gemma2", "convolved"])
def test_continuation_is_greedy_only_if_all_its_tokens_are(architecture):
    model, context = build_tiny_model(architecture), np.arange(5, 25, dtype=np.int32)
    with torch.no_grad():
        greedy_ids = generate_with_forward(model, context, 5)
        # A top-2 token can be more probable than the top-1 token at another position, so the
        # least probable token of a continuation is not always the non-greedy one.
        continuations = [greedy_ids, greedy_ids[:1]]
        for index in range(5):
            ids = torch.tensor([[*context, *greedy_ids[:index]]], device=model.device)
            prefix = [*greedy_ids[:index], int(model(ids).logits[0, -1].topk(2).indices[1])]
            continuations.append(
                prefix + generate_with_forward(model, np.append(context, prefix), 3)
            )
        requests = [
            LogprobRequest(np.append(context, c).astype(np.int32), len(c)) for c in continuations
        ]
        for runner in build_runners(model):
            [(_, actual)] = score_batches(replace(runner, return_is_greedy=True), [(0, requests)])
            parts = np.split(actual[:, 1], np.cumsum(list(map(len, continuations)))[:-1])
            assert [bool(part.all()) for part in parts] == [True, True] + [False] * 5


def test_chat_template_matches_hflm(chat_dir):
    lm, reference_lm = build_lm_and_reference(chat_dir, chat_template_args={"mood": "calm"})
    roles = ("system", "user", "assistant")
    turns = [{"role": role, "content": f"Words of the {role}"} for role in roles]
    for messages, add_generation_prompt in ((turns[:2], True), (turns, False)):
        assert lm.apply_chat_template(
            messages, add_generation_prompt
        ) == reference_lm.apply_chat_template(messages, add_generation_prompt)
    assert "calm" in lm.apply_chat_template(turns[:2])
    assert lm.tokenizer_name != RfsDistLM(chat_dir).tokenizer_name


def test_book_checkpoint_and_live_model_match_the_model_directory(book_dir, chat_dir):
    requests = build_requests(*(pair for pair in LOGLIKELIHOOD_PAIRS if pair[0]))
    expected = HFLM(str(chat_dir), device="cpu").loglikelihood(requests)
    model_args = f"pretrained={book_dir}/qwen3-0.6B-base.pth,which_model=base,local_dir={book_dir}"
    book_lm = get_model("rfs_dist").create_from_arg_string(
        model_args, {"device": "cuda:0", "batch_size": 1}
    )
    assert_loglikelihoods_close(book_lm.loglikelihood(requests), expected)
    turns = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "As"}]
    assert book_lm.apply_chat_template(turns[:1]).endswith(
        "Why?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert book_lm.apply_chat_template(turns, False).endswith("</think>\n\nAs")
    assert get_model("hf") is HFLM

    model = AutoModelForCausalLM.from_pretrained(chat_dir).train()
    live_lm = RfsDistLM(model, AutoTokenizer.from_pretrained(chat_dir))
    assert_loglikelihoods_close(live_lm.loglikelihood(requests), expected)
    assert model.training and torch.is_grad_enabled()
    model.lm_head.weight.data = model.lm_head.weight.data * 2
    assert live_lm.loglikelihood(requests)[0][0] != pytest.approx(expected[0][0], abs=0.1)


def test_saved_model_is_loaded_once_and_responses_are_cached(chat_dir, monkeypatch):
    load, load_calls = native.try_load_resident, []
    monkeypatch.setattr(
        native, "try_load_resident", lambda *args: load_calls.append(1) or load(*args)
    )
    lm = RfsDistLM(chat_dir)
    caching_lm = CachingLM(lm, "cache.db")
    actual = lm.loglikelihood(build_requests(*LOGLIKELIHOOD_PAIRS))
    lm.generate_until(build_requests(("Why", {"max_gen_toks": 2})))
    assert len(load_calls) == 1 and torch.is_grad_enabled()
    monkeypatch.setattr(lm, "loglikelihood", None)
    assert caching_lm.loglikelihood(build_requests(*LOGLIKELIHOOD_PAIRS)) == actual


def test_repeated_requests_get_distinct_samples_from_the_lm_eval_seed(chat_dir):
    lm, gen_kwargs = RfsDistLM(chat_dir), {"do_sample": True, "temperature": 1.0, "max_gen_toks": 8}

    def generate_samples(seed):
        torch.manual_seed(seed)
        return lm.generate_until(build_requests(*[("Why", gen_kwargs)] * 3))

    assert len(set(generate_samples(1))) == 3 and (
        generate_samples(1) == generate_samples(1) != generate_samples(2)
    )


def test_stop_string_applies_only_after_the_reasoning(chat_dir):
    gen_kwargs = {"until": [], "max_gen_toks": 30}
    [text] = RfsDistLM(chat_dir).generate_until(build_requests(("Why", gen_kwargs)))
    think_end_token, stop = text[len(text) // 2 :][:6], text[2:7]
    lm = RfsDistLM(chat_dir, think_end_token=think_end_token)
    expected = text.split(think_end_token)[-1].lstrip().split(stop)[0]
    assert expected and lm.generate_until(
        build_requests(("Why", gen_kwargs | {"until": [stop]}))
    ) == [expected]


@pytest.mark.parametrize("prompt", ["Why?", "Why?<think>"])
def test_completion_cut_off_in_its_reasoning_is_empty(prompt):
    model = save_scripted_model(["<think>", "Maybe 4.", "</think>", "It is 5."])
    lm = RfsDistLM(model, think_end_token="</think>")
    requests = build_requests(*((prompt, {"until": [], "max_gen_toks": count}) for count in (1, 9)))
    assert lm.generate_until(requests) == ["", "It is 5."]


def test_prompt_may_end_inside_the_reasoning():
    lm = RfsDistLM(save_scripted_model(["Q: 4?", "</think>", "5"]), think_end_token="</think>")
    requests = build_requests(
        *(("<think>Well,", {"until": ["Q:"], "max_gen_toks": n}) for n in (1, 9))
    )
    assert lm.generate_until(requests) == ["", "5"]


def test_completion_without_reasoning_is_kept_and_stops():
    lm = RfsDistLM(save_scripted_model(["It is 5.", "\nQ:", "6"]), think_end_token="</think>")
    assert lm.generate_until(build_requests(("Why?", {"until": ["\nQ:"], "max_gen_toks": 3}))) == [
        "It is 5."
    ]


def test_stop_string_matches_across_a_split_character():
    checker = StopChecker(lambda ids: bytes(ids).decode(errors="replace"))
    token_ids = np.array(list("a\u95ee\u9898".encode()))
    request = GenerationRequest(token_ids[:1], 9, 0, StopConditions(frozenset(), ("\u95ee\u9898",)))
    assert checker.build_filter([request.stop], 256)(token_ids).tolist() == [False] + [True] * 6
    assert [checker.check_stop(request, token_ids[:end]) for end in range(1, 8)].index(True) == 6


@pytest.mark.parametrize(
    ("arguments", "gen_kwargs", "message"),
    [
        ({"load_in_8bit": True}, {}, "no model argument 'load_in_8bit'"),
        ({"max_length": 10**6}, {}, "max_length must be"),
        ({}, {"num_beams": 4}, "num_beams=4"),
        ({}, {"repetition_penalty": 1.1}, "repetition_penalty=1.1"),
        ({}, {"do_sample": True}, "needs a temperature"),
        ({"max_length": 8}, {"max_gen_toks": 8}, "Lower max_gen_toks"),
    ],
)
def test_unsupported_arguments_are_rejected(chat_dir, arguments, gen_kwargs, message):
    with pytest.raises(EvaluationError, match=message):
        RfsDistLM(chat_dir, **arguments).generate_until(build_requests(("Why", gen_kwargs)))


def test_batch_plan_has_each_sequence_once_and_shares_the_few_shot_prefix():
    rng = np.random.default_rng(0)
    few_shot_prefix = rng.integers(0, 99, 900, np.int32)
    sequences = [np.append(few_shot_prefix, rng.integers(0, 99, 100, np.int32)) for _ in range(500)]
    batches = batching.plan_tokenized_batches(sequences, batching.HOST_BATCH_BUDGET)
    assert sorted(index for batch in batches for index in batch.example_indices) == list(range(500))
    assert len(batches) > 2 and sum(batch.estimated_tokens for batch in batches) < 1.1 * 500 * 100


def test_lm_eval_tasks_match_hflm_on_one_and_two_ranks(hub_model, benchmarks, tmp_path):
    directory = write_lm_eval_tasks(tmp_path / "tasks", benchmarks)
    model, task_names = (
        hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"),
        "piqa,winogrande,gsm8k,perplexity",
    )
    options = {"limit": 2, "gen_kwargs": {"max_gen_toks": 12}, "apply_chat_template": True}
    arguments = [
        "lm-eval",
        "--model",
        "rfs_dist",
        "--tasks",
        task_names,
        "--include_path",
        directory,
    ]
    arguments += ["--model_args", f"pretrained={model},dtype=float32,max_length=160", "--limit", 2]
    arguments += ["--gen_kwargs", "max_gen_toks=12", "--apply_chat_template", "--log_samples"]
    command = (sys.executable, "-m", "tests.support.lm_eval_tasks")
    arguments += ["--output_path", "out", "--use_cache", "c"]
    with start_ranks(2, *arguments, command=command, env={"PYTHONUNBUFFERED": None}) as processes:
        actual_samples, reference_samples = (
            run_lm_eval(lm, directory, task_names.split(","), **options)["samples"]
            for lm in build_lm_and_reference(model, max_length=160)
        )
        first, second = (process.wait_for_exit() for process in processes)
    assert "|piqa" in first.out and "|piqa" not in second.out

    for task, expected in reference_samples.items():
        [path] = Path("out").rglob(f"samples_{task}_*")
        two_rank_samples = [json.loads(line) for line in path.read_text().splitlines()]
        for one_rank, two_rank, sample in zip(
            actual_samples[task], two_rank_samples, expected, strict=True
        ):
            for one_rank_output, two_rank_output, [expected_output] in zip(
                one_rank["resps"], two_rank["resps"], sample["resps"], strict=True
            ):
                if task == "gsm8k":
                    assert one_rank_output == two_rank_output == [expected_output]
                elif task == "perplexity":
                    assert [one_rank_output[0], float(two_rank_output[0])] == pytest.approx(
                        [expected_output] * 2, abs=2e-3
                    )
                else:
                    assert_loglikelihoods_close(
                        [
                            one_rank_output[0],
                            (float(two_rank_output[0][0]), two_rank_output[0][1] == "True"),
                        ],
                        [expected_output] * 2,
                    )


@ONLY_EXHAUSTIVE
def test_pythia_matches_lm_eval_accuracies(hub_model, benchmarks, tmp_path):
    lm = RfsDistLM(hub_model("EleutherAI/pythia-160m"), dtype="float32")
    actual = run_lm_eval(
        lm, write_lm_eval_tasks(tmp_path / "t", benchmarks), ["piqa", "winogrande"]
    )
    accuracies = {
        name: round(100 * metrics["acc,none"], 2) for name, metrics in actual["results"].items()
    }
    assert accuracies == {"piqa": 62.30, "winogrande": 51.30}
