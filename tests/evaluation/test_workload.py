"""Test that examples and tokens are cached within a process and invalidated on change."""

from pathlib import Path

import pytest
from tokenizers.normalizers import Lowercase
from transformers import AutoModelForCausalLM, AutoTokenizer

from rfs_dist import evaluate
from rfs_dist.data import dataset
from rfs_dist.evaluation import workload
from rfs_dist.prompts.encoder import PromptEncoder


@pytest.fixture
def model_and_tokenizer(pretrained_dir):
    Path("q").mkdir()
    Path("q/law.csv").write_text("Why is that?,x,y,A\nHow so?,x,y,B\n")
    Path("q/law_dev.csv").write_text("Who?,x,y,A\n")
    return [
        auto_class.from_pretrained(pretrained_dir)
        for auto_class in (AutoModelForCausalLM, AutoTokenizer)
    ]


def test_second_call_skips_reading_and_tokenization(model_and_tokenizer, monkeypatch):
    first = evaluate(*model_and_tokenizer, data="q", shots=1, output="a")
    first.data["subjects"].clear()
    monkeypatch.setattr(dataset, "read_split", None)
    monkeypatch.setattr(PromptEncoder, "encode", None)
    second = evaluate(*model_and_tokenizer, data="q", shots=1, output="b")
    assert second.samples == first.samples
    assert (second.settings["output"], second.data["subjects"]) == ("b", ["law"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "apply_change",
    [
        lambda _: Path("q/law.csv").write_text("Why is that?,y,x,A\nHow so?,x,y,B\n"),
        lambda _: Path("q/law_dev.csv").write_text("Who?,x,y,B\n"),
        lambda _: Path("q/law_dev.csv").rename("q/law_train.csv").write_text("Eh?,x,y,B\n"),
        lambda tokenizer: setattr(tokenizer.backend_tokenizer, "normalizer", Lowercase()),
        lambda tokenizer: tokenizer.add_tokens(["Why is"]),
    ],
)
def test_changed_file_or_tokenizer_invalidates_the_cache(model_and_tokenizer, apply_change):
    before = evaluate(*model_and_tokenizer, data="q", shots=1)
    apply_change(model_and_tokenizer[1])
    after = evaluate(*model_and_tokenizer, data="q", shots=1)
    workload._workload_cache.clear()
    assert (
        before.samples != after.samples == evaluate(*model_and_tokenizer, data="q", shots=1).samples
    )


def test_metrics_are_flat_and_notebook_html_is_escaped(book_dir):
    Path("q.csv").write_text("subject,question,A,B,answer\n<b>x,Why?,y,z,A\nlaw,How?,y,z,B\n")
    result = evaluate(local_dir=book_dir, data="q.csv")
    assert {type(value) for value in result.metrics.values()} == {float}
    assert result.metrics["by_subset/law"] == result.by_subset["law"]["accuracy"]
    assert result.metrics["readings/letter"] == result.readings["letter"]["accuracy"]
    assert result.metrics["gold_bits_per_byte"] == result.gold_bits_per_byte
    html = result._repr_html_()
    assert f"{result.accuracy:.2%}" in html and "&lt;b&gt;x" in html and "<b>" not in html
