"""One rank of an FSDP job that trains once with `evaluate` between its steps, and once without."""

import json
import sys
import weakref
from pathlib import Path

import torch
import torch.distributed as dist
from accelerate import Accelerator
from reasoning_from_scratch.qwen3 import Qwen3Tokenizer
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from rfs_dist import EvaluationError, evaluate
from rfs_dist.engine.runners.tree import TreeRunner
from rfs_dist.models.modules import find_layers
from rfs_dist.models.sharded import UnshardedView
from tests.support.architectures import build_tiny_model
from tests.support.inputs import get_sample_scores
from tests.support.models import TINY_BOOK_CONFIG, build_book_model
from tests.support.reference_generation import get_completion_texts


def build_model(architecture):
    if architecture == "book":
        return build_book_model({**TINY_BOOK_CONFIG, "n_layers": 4}).train()
    return (
        build_tiny_model(architecture, vocab_size=1024, num_hidden_layers=4, use_cache=False)
        .cpu()
        .requires_grad_()
        .train()
    )


def shard_model(model, strategy):
    layers = find_layers(model)[1]
    if strategy == "prepare":
        return Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    if strategy.startswith("fsdp1"):
        policy = ModuleWrapPolicy({type(layers[0])})
        options = {
            "device_id": torch.device("cpu"),
            "use_orig_params": strategy == "fsdp1 original",
        }
        if strategy == "fsdp1 mixed":
            options["mixed_precision"] = MixedPrecision(torch.bfloat16)
        return FullyShardedDataParallel(model, auto_wrap_policy=policy, **options)
    options = {"mesh": init_device_mesh("cpu", (2,))}
    if strategy == "fsdp2 mixed":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16)
        layers[1] = checkpoint_wrapper(layers[1])
    for module in (*layers, model):
        fully_shard(module, **options)
    return model


def build_unsharded_copy(model, architecture, strategy):
    if strategy.startswith("fsdp2"):
        tensors = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    else:
        tensors = getattr(model, "module" if strategy == "prepare" else "", model).state_dict()
    with torch.random.fork_rng():
        unsharded_model = build_model(architecture)
    unsharded_model.load_state_dict(tensors)
    return unsharded_model


def run_training(architecture, strategy, before_step):
    model = shard_model(build_model(architecture), strategy)
    torch.manual_seed(dist.get_rank())
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    for step in range(3):
        token_ids = torch.randint(1024, (2, 17))
        if step:
            with torch.no_grad():  # a validation loss, after which FSDP keeps gathered weights
                model(token_ids)
        before_step(step, model)
        output = model(token_ids[:, :-1])
        logits = getattr(output, "logits", output).float()
        loss = torch.nn.functional.cross_entropy(logits.mT, token_ids[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def run_with_fault(fault, run_evaluation):
    """Call `run_evaluation` with `fault` injected on rank 1, after its first layers."""
    original_prepare = TreeRunner.prepare

    def prepare_with_fault(self, requests):
        launch = original_prepare(self, requests)

        def launch_with_fault():
            if fault == "nan":
                return launch() * torch.nan
            self.offloader.load_layer(1)
            raise torch.OutOfMemoryError if fault == "memory" else EvaluationError("a fault")

        return launch_with_fault if len(requests) > (30 if fault == "memory" else 3) else launch

    TreeRunner.prepare = prepare_with_fault if dist.get_rank() else original_prepare
    try:
        return run_evaluation()
    except EvaluationError as error:
        return str(error)
    finally:
        TreeRunner.prepare = original_prepare


def count_max_gathered_layers(run_evaluation):
    gather_parameter, live_tensors, counts = UnshardedView._gather_parameter, weakref.WeakSet(), []

    def gather_and_count(self, shard):
        if (tensor := gather_parameter(self, shard)).shape == (64, 96):  # one in each layer
            live_tensors.add(tensor)
        counts.append(len(live_tensors))
        return tensor

    UnshardedView._gather_parameter = gather_and_count
    run_evaluation()
    UnshardedView._gather_parameter = gather_parameter
    return max(counts)


def main(book_dir, data, *cases):
    tokenizer = Qwen3Tokenizer(Path(book_dir) / "tokenizer-base.json")
    many_example_flags = {"data": data, "limit": 25}
    one_example_flags = {"data": "sample", "subsets": "astronomy", "limit": 1}
    generation_flags = {**one_example_flags, "protocol": "generate", "max_new_tokens": 4}
    dist.init_process_group("gloo")
    for architecture, strategy in (case.split(":") for case in cases):
        report = {"pairs": []}

        def compare_with_unsharded(
            step, model, architecture=architecture, strategy=strategy, report=report
        ):
            flags = (one_example_flags, many_example_flags, generation_flags)[step]

            def run_evaluation(model=model, **kwargs):
                result = evaluate(model, tokenizer, **flags, **kwargs)
                return (
                    get_completion_texts(result)
                    if flags is generation_flags
                    else get_sample_scores(result)
                )

            sharded_output = run_evaluation(output=f"{architecture} {strategy} {step}")
            report["pairs"].append(
                [
                    sharded_output,
                    run_evaluation(build_unsharded_copy(model, architecture, strategy)),
                ]
            )
            if step == 1 and strategy == "fsdp2":
                report["max_gathered_layers"] = count_max_gathered_layers(run_evaluation)
                report |= {
                    fault: run_with_fault(fault, run_evaluation)
                    for fault in ("memory", "nan", "error")
                }

        report["losses_with"] = run_training(architecture, strategy, compare_with_unsharded)
        report["losses_without"] = run_training(architecture, strategy, lambda *_: None)
        print(json.dumps(report))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
