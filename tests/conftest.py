import os

# Two test workers share two cores, and scores are only identical at equal thread counts.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
# Without bytecode caching, hundreds of subprocesses would each recompile the package.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # This must be set before transformers imports Triton.

import gc
import json
import random
from pathlib import Path

import pytest
from hypothesis import settings

from rfs_dist import EvaluationError, evaluate
from rfs_dist.config import EvalConfig
from rfs_dist.evaluation import workload
from rfs_dist.evaluation.job import Job
from rfs_dist.models.pretrained.files import fetch_model_directory
from tests.support import fork_server
from tests.support.fake_backend import FakeBackend
from tests.support.hub import serve_mock_hub
from tests.support.inputs import load_test_examples
from tests.support.models import (
    build_book_model,
    convert_to_transformers,
    train_qwen_style_tokenizer,
    write_hub_layout,
)

gc.set_threshold(200_000)  # The CLI sets the same threshold.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Markers must be added before `-m` filters the items.
def pytest_collection_modifyitems(items):
    for item in items:
        if "hub_model" in item.fixturenames:
            item.add_marker(pytest.mark.network)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def get_path_or_skip(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable]).resolve()


@pytest.fixture(scope="session")
def mmlu():
    return get_path_or_skip("RFS_DIST_MMLU")


@pytest.fixture(scope="session")
def benchmarks():
    return get_path_or_skip("RFS_DIST_BENCHMARKS")


@pytest.fixture(scope="session")
def cases():
    return get_path_or_skip("RFS_DIST_CASES")


@pytest.fixture(scope="session")
def book_script():
    from tests.support.references import import_book_script

    return import_book_script(get_path_or_skip("RFS_DIST_BOOK_SCRIPT"))


@pytest.fixture(scope="session")
def qwen_tokenizer_file():
    return get_path_or_skip("RFS_DIST_QWEN_TOKENIZER")


@pytest.fixture(scope="session")
def mmlu_workdir(mmlu, tmp_path_factory):
    """Return a working directory for lm-eval, with MMLU in the Hub layout at cais/mmlu."""
    directory = tmp_path_factory.mktemp("mmlu")
    splits = {split: load_test_examples(mmlu, split=split) for split in ("test", "dev")}
    write_hub_layout(directory / "cais" / "mmlu", splits)
    return directory


@pytest.fixture(scope="session")
def sample_workdir(tmp_path_factory):
    """Return a working directory for lm-eval, with the bundled sample at cais/mmlu."""
    directory = tmp_path_factory.mktemp("sample")
    splits = {split: load_test_examples("sample", split=split) for split in ("test", "dev")}
    write_hub_layout(directory / "cais" / "mmlu", splits)
    return directory


@pytest.fixture(scope="session")
def hub_model():
    def fetch_model(name):
        try:
            return fetch_model_directory(name, None, EvalConfig())
        except EvaluationError as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(str(error))

    return fetch_model


@pytest.fixture(scope="session")
def book_dir(tmp_path_factory):
    """Return a directory in the book's layout, with tiny randomly initialized models."""
    directory = tmp_path_factory.mktemp("qwen3")
    tokenizer = train_qwen_style_tokenizer(load_test_examples("sample"), 1000)
    for seed, which_model in enumerate(("base", "reasoning")):
        tokenizer.save(str(directory / f"tokenizer-{which_model}.json"))
        torch.save(
            build_book_model(seed=seed).state_dict(), directory / f"qwen3-0.6B-{which_model}.pth"
        )
    return directory


@pytest.fixture(scope="session")
def pretrained_dir(book_dir, tmp_path_factory):
    """Return a directory with the tiny base model in transformers format."""
    from transformers import TokenizersBackend

    directory = tmp_path_factory.mktemp("tiny-qwen3")
    convert_to_transformers(build_book_model()).save_pretrained(directory)
    TokenizersBackend(tokenizer_file=str(book_dir / "tokenizer-base.json")).save_pretrained(
        directory
    )
    return directory


@pytest.fixture(scope="session")
def large_question_file(tmp_path_factory):
    """Return a file of 600 random examples in three subjects, which fill about 13 batches."""
    rng = random.Random(0)
    words = " ".join(example.question for example in load_test_examples("sample")).split()
    path = tmp_path_factory.mktemp("data") / "many.jsonl"
    with path.open("w") as file:
        for index in range(600):
            texts = [" ".join(rng.choices(words, k=rng.randint(1, n))) for n in (80, 9, 9, 9, 9)]
            row = {"subject": f"s{index % 3}", "question": texts[0], "choices": texts[1:]}
            print(json.dumps({**row, "answer": rng.choice("ABCD")}), file=file)
    return path


@pytest.fixture(scope="session")
def reference_samples(book_dir, large_question_file):
    """Return the reference samples of a single-process run without injected faults."""
    return evaluate(local_dir=book_dir, data=large_question_file).samples


@pytest.fixture
def job_arguments(book_dir, large_question_file):
    return ["--local_dir", book_dir, "--data", large_question_file, "--output", "out"]


@pytest.fixture
def fake_backend(monkeypatch):
    """Replace the backend of every job in this process."""
    backend = FakeBackend()
    monkeypatch.setattr(Job, "create_backend", lambda *_: backend)
    return backend


@pytest.fixture
def hub(tmp_path):
    with serve_mock_hub(tmp_path / "hf-home") as server:
        yield server


@pytest.fixture(autouse=True)
def isolate_working_directory(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    workload._workload_cache.clear()  # Discard the workloads that earlier tests cached.
    fork_server.record_default_environment()
