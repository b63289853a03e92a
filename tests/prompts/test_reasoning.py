"""Each reasoning format, in prompts, stop conditions, `--think` and grading."""

import re
from importlib.resources import files

import pytest

from rfs_dist import EvaluationError, evaluate
from rfs_dist.config import EvalConfig
from rfs_dist.models.pretrained.tokenizer import adapt_tokenizer
from rfs_dist.prompts.builder import FewShotPrefix
from rfs_dist.prompts.encoder import PromptEncoder
from rfs_dist.tasks import mmlu
from rfs_dist.tasks.resolution import select_protocol
from tests.support.scripted_models import (
    CHATML,
    build_byte_tokenizer,
    save_rows,
    save_scripted_model,
)

PROBLEM = {"problem": "What is nine times eight?", "answer": "72"}
CHOICE = {"question": "What is nine times eight?", "choices": ["64", "72"], "answer": "B"}
TRL_TEMPLATES = {
    path.name.removesuffix(".jinja"): path.read_text()
    for path in (files("trl") / "chat_templates").iterdir()
    if path.name.endswith(".jinja")
}
OFF_BY_DEFAULT = CHATML + "<think>\n{% if not enable_thinking %}\n\n</think>\n\n{% endif %}"
FINAL_HEADER = "<|start|>assistant<|channel|>final<|message|>"


def capture_prompt(model, row, capsys, **flags):
    evaluate(model, data=save_rows(row), chat=True, show_prompt=True, **flags)
    return capsys.readouterr().out


def save_harmony_model():
    script = ["<|channel|>analysis<|message|>", "Maybe 64.", "<|end|>", FINAL_HEADER, "It is 72."]
    return save_scripted_model(script, template=TRL_TEMPLATES["gptoss"], eos_token="<|return|>")


def test_harmony_generates_past_the_analysis_channel():
    result = evaluate(save_harmony_model(), data=save_rows(PROBLEM), chat=True, max_new_tokens=9)
    assert (result.accuracy, result.samples[0].completions[0]["num_tokens"]) == (1, 5)


def test_harmony_generates_past_a_commentary_channel():
    script = ["<|channel|>commentary<|message|>", "The answer is 72.", "<|end|>", FINAL_HEADER, "9"]
    model = save_scripted_model(script, template=TRL_TEMPLATES["gptoss"], eos_token="<|return|>")
    options = {"data": save_rows(PROBLEM), "chat": True}
    runs = (evaluate(model, **options, max_new_tokens=limit) for limit in (2, 9))
    assert [run.samples[0].completions[0]["answer"] for run in runs] == [None, "9"]


def test_harmony_scores_choices_in_the_final_channel(capsys):
    model = save_harmony_model()
    assert f"Answer:<|end|>{FINAL_HEADER}\n---" in capture_prompt(model, CHOICE, capsys)
    assert f"(its reasoning)<|end|>{FINAL_HEADER}\n---" in capture_prompt(
        model, CHOICE, capsys, think=9
    )
    assert (
        evaluate(model, data=save_rows(CHOICE), chat=True, think=9).samples[0].thought
        == "Maybe 64."
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("opening", "closing"),
    [("[THINK]", "[/THINK]"), ("<|channel>thought\n", "<channel|>"), ("<think>", "</think>")],
)
def test_a_stop_string_does_not_count_in_the_reasoning(opening, closing):
    model = save_scripted_model([opening, "Again.\nQuestion: is it 64?", closing, "It is 72"])
    options = {"data": save_rows(PROBLEM), "chat": True, "tasks": "gsm8k", "shots": 0}
    assert evaluate(model, **options).accuracy == 1
    assert evaluate(model, max_new_tokens=2, **options).samples[0].prediction == ""


def test_generation_switches_reasoning_on(capsys):
    model = save_scripted_model(["x"], template=OFF_BY_DEFAULT)
    assert "assistant\n<think>\n\n--- The model" in capture_prompt(model, PROBLEM, capsys)
    for flags in ({"think": 0}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert "<think>\n\n</think>" in capture_prompt(model, PROBLEM, capsys, **flags)


def test_a_budget_opens_one_block(capsys):
    model = save_scripted_model(["x"], template=OFF_BY_DEFAULT)
    scored = capture_prompt(model, CHOICE, capsys, think=16).rpartition("assistant\n")[2]
    assert scored.startswith("<think>\n (its reasoning)\n</think>\n\n\n---")


@pytest.mark.parametrize("has_tokens", [True, False])
def test_a_block_that_the_model_opens_is_closed_before_the_choices(has_tokens, monkeypatch):
    script = ["<think>", "Nine eights.", "</think>"] if has_tokens else ["<think>Nine", " eights."]
    contexts, render = [], PromptEncoder.render

    def record_context(self, prefix, variant, reasoning=None):
        rendered = render(self, prefix, variant, reasoning)
        contexts.extend([rendered.common_text] * bool(reasoning))
        return rendered

    monkeypatch.setattr(PromptEncoder, "render", record_context)
    evaluate(save_scripted_model(script), data=save_rows(CHOICE), chat=True, think=2)
    assert "assistant\n<think>Nine eights.\n</think>\n\n" in contexts[0]


def test_a_template_for_content_parts_gets_the_question(capsys):
    template = CHATML.replace("{{ m.content }}", "{% for p in m.content %}{{ p.text }}{% endfor %}")
    assert CHOICE["question"] in capture_prompt(
        save_scripted_model(["x"], template=template), CHOICE, capsys
    )


def test_a_prompt_without_the_question_is_never_scored():
    model = save_scripted_model(["x"], template="{{ messages[0].content }}")
    with pytest.raises(EvaluationError, match="without the question"):
        evaluate(model, data=save_rows(CHOICE), chat=True, protocol="letter")


def test_template_kwargs_reach_the_prompt_and_the_run_id(capsys):
    model, options = (
        save_harmony_model(),
        {"data": save_rows(CHOICE), "chat": True, "output": "out"},
    )
    high = '{"reasoning_effort": "high"}'
    assert "Reasoning: high" in capture_prompt(model, CHOICE, capsys, chat_template_kwargs=high)
    result = evaluate(model, chat_template_kwargs=high, **options)
    assert result.settings["chat_template_kwargs"] == {"reasoning_effort": "high"}
    for kwargs, message in [
        (None, "different run"),
        ({"reasoning_efort": "low"}, "Did you mean 'reasoning_effort'"),
        ({"channel": "final"}, "does not use"),
        ("effort=high", "takes a JSON object"),
    ]:
        with pytest.raises(EvaluationError, match=message):
            evaluate(model, chat_template_kwargs=kwargs, **options)
    with pytest.raises(EvaluationError, match="Add --chat"):
        evaluate(model, data="sample", chat_template_kwargs=high)


# By template name: patterns for a prompt in which the model may reason, and one where it cannot.
CLOSED_TAGS = r"</think>\s*$"
EXPECTED_PROMPTS = {
    "gptoss": (r"<\|start\|>assistant$", r"final<\|message\|>$"),
    "muse": (r"<\|start\|>assistant$", r" to=user<\|message\|>$"),
    "inkling": (r"level: 0.9.*<\|message_model\|>$", r"level: 0<.*<\|content_text\|>$"),
    "gemma4|diffusion_gemma": (
        r"<\|think\|>.*model\n$",
        r"^(?!.*<\|think\|>).*(model\n|<channel\|>)$",
    ),
    "mistral_large_4": (r'"high".*\[/INST\]$', r"\[THINK\]\[/THINK\]$"),
    "mistral_medium": (r'"high".*\[/INST\]$', r'"none".*\[/INST\]$'),
    r"qwen3(_v2)?$|smollm3|glm4moe|phi4_mini_reas"
    r"|deepseek(_r1_distill|v3)_v2|lfm2_2_5(_v[24l].*)?$": (
        r"(assistant\n|assistant\|>|Assistant\uff5c>)$",
        CLOSED_TAGS,
    ),
    r"deepseek(_r1_distill$|v3$|v3_v[56]|v4)|glm|laguna|lfm2_2_5|lfm3|minicpm|nemotron|olmo3_think"
    r"|qwen3_([568]|thinking)": (r"<think>\s*$", CLOSED_TAGS),
}


def build_renderer(template, **flags):
    tokenizer = adapt_tokenizer(build_byte_tokenizer(template=template, bos_token="<s>"))
    settings = EvalConfig.from_keywords(chat=True, **flags)
    return PromptEncoder(tokenizer, 9999, select_protocol(mmlu.TASK, settings), settings).renderer


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(TRL_TEMPLATES))
def test_trl_templates_hold_the_question_with_reasoning_open_or_closed(name):
    template, base_name = TRL_TEMPLATES[name], name.replace("_training", "")
    prefix = FewShotPrefix("", (("First question", "First answer"),))
    opened, closed = (
        build_renderer(template, protocol="generate", think=think).render_answer_context(
            prefix, "Why so?"
        )
        for think in (None, 0)
    )
    assert opened.count("Why so?") == closed.count("Why so?") == 1
    assert "First answer" in opened and "True" not in opened.partition("First question")[2]
    patterns = next((v for k, v in EXPECTED_PROMPTS.items() if re.match(k, base_name)), None)
    if patterns:
        assert re.search(patterns[0], opened, re.S) and re.search(patterns[1], closed, re.S)
        scored = build_renderer(template, think=9).render_answer_context(
            FewShotPrefix("", ()), "Why?", "Hm."
        )
        ending = r"(think>|thought|THINK\]|message\|>|thinking\|>)\s*Hm\.\s*[<\[]\S+( to=\S+)?\s*$"
        assert re.search(ending, scored) and scored.partition("Why?")[2].count("think>") in (0, 2)
    elif "think>" not in template:
        assert opened == closed


def test_a_system_message_does_not_reopen_the_reasoning():
    renderer = build_renderer(TRL_TEMPLATES["smollm3"])
    assert (
        renderer.render_answer_context(FewShotPrefix("/think", ()), "Why?")
        .rstrip()
        .endswith("</think>")
    )


def test_a_model_that_only_has_think_tags_in_its_template_is_scored_as_it_renders():
    renderer = build_renderer(TRL_TEMPLATES["qwen3_instruct_2507_v2"])
    assert renderer.render_answer_context(FewShotPrefix("", ()), "Why?").endswith("assistant\n")
