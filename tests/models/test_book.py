"""`BookLoader`: config inference, checkpoint formats and invalid files."""

import pytest
import torch
from reasoning_from_scratch import appendix_c
from reasoning_from_scratch.qwen3 import QWEN_CONFIG_06_B, Qwen3Model
from tokenizers import Tokenizer

from rfs_dist import EvaluationError, evaluate
from rfs_dist.config import EvalConfig
from rfs_dist.models import book
from rfs_dist.models.loader import find_checkpoint
from rfs_dist.models.placement import MemoryBudget, try_load_resident
from tests.support.inputs import get_sample_scores
from tests.support.models import TINY_BOOK_CONFIG, build_book_model

CPU = torch.device("cpu")
MODEL_CONFIGS = [
    QWEN_CONFIG_06_B,
    *(config for name, config in vars(appendix_c).items() if name.startswith("QWEN3_CONFIG")),
]


@pytest.fixture
def flags(book_dir):
    return {"local_dir": book_dir, "which_model": "base", "data": "sample", "limit": 2}


@pytest.mark.parametrize(
    "config", MODEL_CONFIGS, ids=lambda config: f"{config['emb_dim']}x{config['n_layers']}"
)
def test_size_is_inferred_from_the_tensors(config):
    with torch.device("meta"):
        tensors = Qwen3Model(config).state_dict()
    assert book._infer_config(None, tensors) == config


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod."])
def test_prefixes_and_wrappers(prefix, flags):
    tensors = {prefix + name: tensor for name, tensor in build_book_model().state_dict().items()}
    torch.save(tensors, "bare.pth")
    torch.save({"model": tensors, "step": 50}, "wrapped.pth")
    expected = get_sample_scores(evaluate(**flags))
    assert (
        get_sample_scores(evaluate("bare.pth", **flags))
        == get_sample_scores(evaluate("wrapped.pth", **flags))
        == expected
    )


def test_the_trained_head_is_kept(flags):
    model = build_book_model()
    model.out_head.weight.data.zero_()
    torch.save(model.state_dict(), "flat.pth")
    uniform_logprob = -torch.tensor(1024.0).log().item()
    assert get_sample_scores(evaluate("flat.pth", **flags))[0] == pytest.approx(
        [uniform_logprob] * 4
    )


class CodeExecutingPickle:
    def __reduce__(self):
        return (open, ("ran", "w"))


def test_invalid_checkpoints_are_rejected(flags, book_dir, tmp_path):
    tensors = build_book_model().state_dict()
    valid_bytes = (book_dir / "qwen3-0.6B-base.pth").read_bytes()
    cases = [
        (valid_bytes[: len(valid_bytes) // 2], "cut short"),
        (b"", "cut short"),
        (b"<html>404</html>", "not a PyTorch checkpoint"),
        (torch.nn.Linear(2, 2).state_dict(), "not a checkpoint of the book's Qwen3"),
        (torch.zeros(3), "not a checkpoint of the book's Qwen3"),
        (
            {name: tensor for name, tensor in tensors.items() if "out_head" not in name},
            "Missing.*out_head",
        ),
        ({**tensors, "lora.A": torch.zeros(1)}, "Unexpected.*lora.A"),
        ({**tensors, "extra": CodeExecutingPickle()}, "not safe to load"),
    ]
    path = tmp_path / "faulty.pth"
    for content, message in cases:
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        with pytest.raises(EvaluationError, match=f"faulty.pth.*{message}"):
            evaluate(path, **flags)
    assert not (tmp_path / "cwd" / "ran").exists()


def test_tokenizer_larger_than_the_vocabulary_is_rejected(flags):
    torch.save(build_book_model({**TINY_BOOK_CONFIG, "vocab_size": 300}).state_dict(), "small.pth")
    with pytest.raises(EvaluationError, match="tokenizer does not belong"):
        evaluate("small.pth", **flags)


def test_overwriting_never_mixes_two_checkpoints(book_dir):
    original_model, settings = (
        build_book_model(),
        EvalConfig(local_dir=str(book_dir), which_model="base"),
    )
    torch.save(original_model.state_dict(), "latest.pth")
    checkpoint = find_checkpoint("latest.pth", settings)
    loaded = checkpoint.load(CPU, torch.float32)
    torch.save(build_book_model(seed=5).state_dict(), "latest.pth")
    assert torch.equal(loaded.lm_head.weight, original_model.out_head.weight)
    with pytest.raises(EvaluationError, match="changed while it was being read"):
        checkpoint.load(CPU, torch.float32)


def test_weights_that_do_not_fit_are_not_loaded(book_dir, monkeypatch):
    checkpoint = find_checkpoint(None, EvalConfig(local_dir=str(book_dir)))
    assert try_load_resident(checkpoint, torch.float32, MemoryBudget({CPU: 1000}, 1000)) is None
    large_budget = MemoryBudget({CPU: 1 << 40}, 1 << 40)
    assert try_load_resident(checkpoint, torch.float32, large_budget).weight_bytes > 1000
    monkeypatch.setattr(book, "_build_model", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    assert try_load_resident(checkpoint, torch.float32, large_budget) is None


def test_a_nan_names_its_question(flags, book_dir):
    model = build_book_model()
    [token_id] = Tokenizer.from_file(str(book_dir / "tokenizer-base.json")).encode("%").ids
    model.tok_emb.weight.data[token_id] = torch.nan
    torch.save(model.state_dict(), "nan.pth")
    with pytest.raises(EvaluationError, match=r"NaN .* elementary_mathematics question 3 .*15%"):
        evaluate("nan.pth", **{**flags, "limit": None})
