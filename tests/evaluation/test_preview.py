import re
import shutil
from pathlib import Path

import pytest

from rfs_dist import evaluate
from rfs_dist.prompts.templates import PROTOCOLS
from tests.support.processes import run_cli

STEM = "Größer?\nA. 字\nB. No\nAnswer:"


@pytest.fixture
def tokenizers_and_quiz(book_dir):
    Path("qwen3").mkdir()
    for path in book_dir.glob("tokenizer-*"):
        shutil.copy(path, "qwen3")
    Path("quiz.csv").write_text("question,A,B,answer\nGrößer?,字,No,A\n", encoding="utf-8")


def parse_preview(text):
    _, context, continuations = re.split(r"(?m)^--- .* ---\n", text)
    assert all(re.fullmatch(r"(\[\[.+?\]\])+", line) for line in continuations.splitlines())
    return context[:-1], re.sub(r"\[\[|\]\]", "", continuations).splitlines()


def test_show_prompt_needs_no_weights(tokenizers_and_quiz, hub):
    process = run_cli("--data=quiz.csv", "--show_prompt", "--system=Be brief.", env=hub.environment)
    assert parse_preview(process.out) == (f"Be brief.\n\n{STEM}", [" A. 字", " B. No"])
    assert hub.requests == [] and not Path("runs").exists()


@pytest.mark.parametrize(
    ("protocol", "expected_system", "expected_continuations"),
    [
        ("teacher_forced", "Be brief.", ["A. 字", "B. No"]),
        (
            "letter",
            f"Be brief.\n\n{PROTOCOLS['letter'].prompt_template.header.format(subject='quiz')}",
            [r"\n\nA", r"\n\nB"],
        ),
    ],
)
def test_chat_preview_has_a_system_turn(
    protocol, expected_system, expected_continuations, tokenizers_and_quiz, capsys
):
    flags = {"which_model": "reasoning", "protocol": protocol, "system": "Be brief."}
    assert evaluate(data="quiz.csv", show_prompt=True, **flags) is None
    context, actual = parse_preview(capsys.readouterr().out)
    assert context.startswith(
        f"<|im_start|>system\n{expected_system}<|im_end|>\n<|im_start|>user\n{STEM}<"
    )
    assert actual == expected_continuations
