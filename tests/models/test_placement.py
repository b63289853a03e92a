"""Offloaded and multi-device models give the same scores as resident ones."""

import shlex
import shutil
import weakref
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from transformers import AutoModelForCausalLM, AutoTokenizer

from rfs_dist import EvaluationError, evaluate, load_result
from rfs_dist.backends import native
from rfs_dist.engine.offloading import LayerOffloader
from rfs_dist.engine.ops import Operators
from rfs_dist.engine.ops.cpu import CpuOperators
from rfs_dist.engine.runners.tree import TreeRunner
from rfs_dist.models import placement
from rfs_dist.models.weight_files import merge_checkpoint
from tests.support.architectures import build_tiny_model
from tests.support.inputs import get_sample_scores
from tests.support.models import (
    TINY_BOOK_CONFIG,
    build_book_model,
    convert_to_transformers,
    randomize_weights,
)
from tests.support.processes import (
    MODULE_COMMAND,
    count_journaled_examples,
    run_cli,
    start_ranks,
    wait_until,
)
from tests.support.reference_generation import get_completion_texts

LAYER_COUNT = 12
DEEP_BOOK_CONFIG = {**TINY_BOOK_CONFIG, "n_layers": LAYER_COUNT, "dtype": torch.bfloat16}
LAYER_BYTES = 4 * (2 * 64 * 128 + 2 * 64 * 64 + 3 * 64 * 96 + 2 * 64 + 2 * 32)
SAMPLE_FLAGS = {"data": "sample", "limit": 3}


@pytest.fixture
def book_flags(book_dir):
    torch.save(build_book_model(DEEP_BOOK_CONFIG, gain=1).state_dict(), "deep.pth")
    return {"model": "deep.pth", "which_model": "base", "local_dir": book_dir, "dtype": "float32"}


@pytest.fixture
def save_model(pretrained_dir):
    def save_architecture(architecture, dtype=torch.bfloat16, **changes):
        build_tiny_model(architecture, dtype, vocab_size=1024, **changes).save_pretrained(
            architecture, max_shard_size="200KB"
        )
        AutoTokenizer.from_pretrained(pretrained_dir).save_pretrained(architecture)
        return architecture

    return save_architecture


@pytest.fixture
def force_offloading(monkeypatch):
    """Return a function that forces offloading, with enough memory for large batch groups."""
    return lambda: monkeypatch.setattr(native, "try_load_resident", lambda *_: None)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("architecture", ["qwen3", "gemma3", "gpt2", "mixtral", "qwen3_5", "mamba"])
def test_offloaded_scores_equal_resident_scores(
    architecture, dtype, save_model, force_offloading, large_question_file
):
    flags = {
        "model": save_model(architecture),
        "dtype": dtype,
        "data": large_question_file,
        "limit": 12,
    }
    resident = evaluate(**flags)
    force_offloading()
    offloaded = evaluate(**flags)
    assert offloaded.samples == resident.samples
    assert offloaded.execution["path"] == resident.execution["path"]
    assert offloaded.execution["fetched_bytes"] > 0 == resident.execution["fetched_bytes"]


@pytest.mark.slow
def test_each_layer_is_fetched_once_per_batch_group(
    book_flags, force_offloading, large_question_file, monkeypatch
):
    flags = {**book_flags, "data": large_question_file, "limit": 60}
    group_sizes, run_group = [], LayerOffloader.run_batch_group

    def record_group_size(self, launches):
        group_sizes.append(len(launches))
        return run_group(self, launches)

    resident = evaluate(**flags)
    force_offloading()
    monkeypatch.setattr(LayerOffloader, "run_batch_group", record_group_size)
    for operators_class in (Operators, CpuOperators):
        monkeypatch.setattr(
            operators_class,
            "config",
            replace(operators_class.config, max_batch_group_tokens=1 << 14),
        )
    offloaded = evaluate(**flags)
    assert offloaded.samples == resident.samples
    assert sum(group_sizes) > 2 * len(group_sizes)
    assert offloaded.execution["fetched_bytes"] == len(group_sizes) * LAYER_COUNT * LAYER_BYTES


@pytest.mark.slow
def test_max_memory_triggers_offloading_with_two_resident_layers(book_flags, monkeypatch, capsys):
    copy_tensors, live_tensors, resident_layer_counts = (
        placement._copy_tensors,
        weakref.WeakSet(),
        [],
    )

    def copy_and_count(*args):
        copies = copy_tensors(*args)
        live_tensors.update(
            tensor for _, tensor in copies if tensor.shape == (128, 64)
        )  # one in each layer
        resident_layer_counts.append(len(live_tensors))
        return copies

    monkeypatch.setattr(placement, "_copy_tensors", copy_and_count)
    resident = evaluate(**book_flags, **SAMPLE_FLAGS, max_memory="5MB")
    assert not resident_layer_counts and "offloaded" not in capsys.readouterr().err
    with pytest.raises(EvaluationError, match=r"even when offloaded.* need \S+ MB") as raised:
        evaluate(**book_flags, **SAMPLE_FLAGS, max_memory="100KB")
    min_memory = str(raised.value).partition(" need ")[2].partition(" with")[0]
    assert evaluate(**book_flags, **SAMPLE_FLAGS, max_memory=min_memory).samples == resident.samples
    assert max(resident_layer_counts) == 2 and "offloaded" in capsys.readouterr().err


@pytest.mark.slow
def test_low_free_memory_triggers_offloading(save_model, monkeypatch):
    flags = {"model": save_model("neox", num_hidden_layers=12), "dtype": "float32", **SAMPLE_FLAGS}
    resident = evaluate(**flags)
    monkeypatch.setattr(native, "get_free_device_bytes", lambda _: 1_500_000)
    offloaded = evaluate(**flags)
    assert offloaded.samples == resident.samples and offloaded.execution["fetched_bytes"]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["adapter", "pickle", "main memory"])
def test_offloading_from_adapters_pickles_and_host_memory(
    source, save_model, force_offloading, monkeypatch
):
    directory = save_model("qwen2")
    model = AutoModelForCausalLM.from_pretrained(directory)
    if source == "adapter":
        lora_options = {
            "target_modules": ["q_proj", "up_proj"],
            "modules_to_save": ["input_layernorm"],
        }
        peft_model = peft.get_peft_model(model.float(), peft.LoraConfig(**lora_options))
        randomize_weights(peft_model, 3).save_pretrained(directory := "adapter")
    elif source == "pickle":
        shutil.copytree(directory, directory := "old", ignore=shutil.ignore_patterns("model*"))
        torch.save(model.state_dict(), "old/pytorch_model.bin")
    resident = evaluate(directory, dtype="float32", **SAMPLE_FLAGS)
    force_offloading()
    monkeypatch.setattr(placement, "_fits_in_host_memory", lambda *_: source == "main memory")
    assert evaluate(directory, dtype="float32", **SAMPLE_FLAGS).samples == resident.samples


def test_config_with_mismatched_shapes_is_rejected(save_model, force_offloading):
    build_tiny_model("qwen2", vocab_size=1024, intermediate_size=80).config.save_pretrained(
        save_model("qwen2")
    )
    force_offloading()
    with pytest.raises(EvaluationError, match=r"shape|mismatch"):
        evaluate("qwen2", **SAMPLE_FLAGS)


@pytest.mark.slow
def test_split_batch_repeats_the_layer_pass(
    book_flags, force_offloading, large_question_file, monkeypatch
):
    flags, original_prepare = (
        {**book_flags, "data": large_question_file, "limit": 20},
        TreeRunner.prepare,
    )
    resident = evaluate(**flags)

    def prepare_with_fault(self, requests):
        launch = original_prepare(self, requests)

        def launch_with_fault():
            self.offloader.load_layer(0)
            raise torch.OutOfMemoryError

        return launch_with_fault if len(requests) > 30 else launch

    force_offloading()
    monkeypatch.setattr(TreeRunner, "prepare", prepare_with_fault)
    actual, expected = (
        torch.tensor(get_sample_scores(result)) for result in (evaluate(**flags), resident)
    )
    assert torch.allclose(actual, expected, rtol=0, atol=1e-4)


def test_weights_that_are_overwritten_meanwhile_stop_the_run(
    book_flags, force_offloading, monkeypatch
):
    run_group = LayerOffloader.run_batch_group

    def overwrite_and_run(*args):
        with open("deep.pth", "r+b") as file:
            file.seek(500_000)
            file.write(bytes(1000))
        return run_group(*args)

    force_offloading()
    monkeypatch.setattr(LayerOffloader, "run_batch_group", overwrite_and_run)
    with pytest.raises(EvaluationError, match="changed while"):
        evaluate(**book_flags, **SAMPLE_FLAGS)


@pytest.mark.slow
def test_offloaded_run_resumes_after_its_ranks_are_killed(book_flags, large_question_file):
    flags = {**book_flags, "data": large_question_file, "limit": 80}
    arguments = [f"--{name}={value}" for name, value in flags.items()] + ["--output=out"]
    with start_ranks(2, *arguments, "--max_memory=2MB", command=MODULE_COMMAND):
        wait_until(lambda: count_journaled_examples("out"))
    journaled_count = count_journaled_examples("out")
    resumed = evaluate(**flags, max_memory="3MB", output="out")
    assert 0 < journaled_count == resumed.num_resumed < 240
    assert load_result("out").samples == evaluate(**flags).samples


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["book", "gemma3", "qwen3_5"])
@pytest.mark.parametrize("device_count", [1, 3])
def test_generation_with_offloading_or_multiple_devices(
    architecture, device_count, book_flags, save_model, force_offloading, monkeypatch
):
    flags = (
        book_flags
        if architecture == "book"
        else {"model": save_model(architecture), "dtype": "float32"}
    )
    flags |= {"data": "sample", "limit": 1, "protocol": "generate", "max_new_tokens": 5}
    expected = get_completion_texts(evaluate(**flags, device="cpu"))
    force_offloading()
    extra_devices = [torch.device("cpu", index) for index in range(1, device_count)]
    monkeypatch.setattr(native, "get_unassigned_gpus", lambda _: extra_devices)
    # A tensor moved to "cpu:1" reports "cpu", so Accelerate would try to move it again.
    monkeypatch.setattr("accelerate.hooks.set_module_tensor_to_device", lambda *_, **__: None)
    actual = evaluate(**flags, device="cpu")
    assert get_completion_texts(actual) == expected
    assert ("split across 3" in (actual.execution["why_plain"] or "")) == (device_count == 3)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["book", "trainer", "with an optimizer"])
def test_sharded_checkpoint_error_names_a_working_merge_command(layout, book_dir, pretrained_dir):
    model, flags = build_book_model(), {"which_model": "base", "local_dir": book_dir}
    if layout != "book":
        shutil.copytree(pretrained_dir, "step 5", ignore=shutil.ignore_patterns("model*"))
        model, flags = convert_to_transformers(model), {}
    state = {"model": model.state_dict()}
    if layout == "with an optimizer":
        moments = {name: {"exp_avg": 2 * tensor} for name, tensor in state["model"].items()}
        state = {"app": state | {"optim": {"state": moments}, "step": 5}}
    dcp.save(state, checkpoint_id="step 5" + "/pytorch_model_fsdp_0" * (layout == "trainer"))
    with pytest.raises(EvaluationError, match="Merge it first") as raised:
        evaluate("step 5", **flags, **SAMPLE_FLAGS)
    program, *arguments = shlex.split(str(raised.value).split("`")[1])
    assert program == "rfs-dist" and "Wrote" in run_cli(*arguments).out
    actual = evaluate("step 5.pth" if flags else "step 5", **flags, **SAMPLE_FLAGS)
    expected = (
        evaluate(local_dir=book_dir, **SAMPLE_FLAGS)
        if flags
        else evaluate(pretrained_dir, **SAMPLE_FLAGS)
    )
    assert actual.samples == expected.samples
    with pytest.raises(EvaluationError, match="exists already"):
        merge_checkpoint(Path("step 5"))
