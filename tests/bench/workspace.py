"""The models and data that the suites share, and the subprocesses that they time."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from reasoning_from_scratch.qwen3 import QWEN_CONFIG_06_B

from rfs_dist import EvaluationError, Result, load_result
from rfs_dist.config import EvalConfig
from rfs_dist.models.devices import choose_device, describe_device
from rfs_dist.models.pretrained.files import fetch_model_directory
from tests.bench.worker import RESULT_PREFIX
from tests.support.inputs import load_test_examples
from tests.support.models import (
    build_book_model,
    convert_to_transformers,
    train_qwen_style_tokenizer,
    write_hub_layout,
)
from tests.support.processes import ACCELERATE_COMMAND, MODULE_COMMAND, ROOT, build_python_path

TWO_RANK_COMMAND = (*ACCELERATE_COMMAND, "--multi_gpu", "--num_processes=2", "-m", "rfs_dist")
BOOK_WEIGHTS_NAME = "qwen3-0.6B-base.pth"
HUB_MODELS = {
    "smollm": "HuggingFaceTB/SmolLM2-135M",
    "gpt2": "openai-community/gpt2",
    "pythia": "EleutherAI/pythia-160m",
    "smollm_1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}
# The dimensions of Gemma-3-270M, Qwen3.5-0.8B, OLMoE-1B-7B and Qwen3-8B, for random weights.
RANDOM_MODEL_CONFIGS = {
    "gemma": {"model_type": "gemma3_text", "vocab_size": 262144, "hidden_size": 640}
    | {"intermediate_size": 2048, "num_hidden_layers": 18, "sliding_window": 512}
    | {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 256},
    "hybrid": {"model_type": "qwen3_5_text", "vocab_size": 248320, "hidden_size": 1024}
    | {"intermediate_size": 3584, "num_hidden_layers": 24, "linear_num_value_heads": 16}
    | {"num_attention_heads": 8, "num_key_value_heads": 2, "tie_word_embeddings": True},
    "moe": {"model_type": "olmoe", "vocab_size": 151936, "hidden_size": 2048}
    | {"intermediate_size": 1024, "num_hidden_layers": 16, "num_experts": 64},
    "qwen_8b": {"model_type": "qwen3", "vocab_size": 151936, "hidden_size": 4096}
    | {"intermediate_size": 12288, "num_hidden_layers": 36}
    | {"num_attention_heads": 32, "num_key_value_heads": 8},
}
TINY_CONFIG = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4}


class ProcessResult(NamedTuple):
    seconds: float  # wall time from start to exit
    peak_bytes: int  # peak resident set size
    private_bytes: int  # the same without memory-mapped files
    output: str  # stdout and stderr


class EvaluationRun(NamedTuple):
    process: ProcessResult
    result: Result | None  # None for a sweep, which saves one result per model

    @property
    def scoring_seconds(self):
        return self.result.timing["scoring_seconds"]


class WorkerRun(NamedTuple):
    process: ProcessResult
    result: Any


def build_worker_command(module_name, function_name, **kwargs):
    kwargs_json = json.dumps(kwargs, default=str)
    return [sys.executable, "-m", "tests.bench.worker", module_name, function_name, kwargs_json]


class Workspace:
    """The command-line options, and a working directory with the generated models and data."""

    def __init__(self, options, directory):
        self.options = options
        self.directory = directory.resolve()
        self.is_tiny = options.tiny
        self.device = choose_device(options.device)
        # Unmodified baselines resolve the dataset name cais/mmlu to this relative path.
        self.mmlu_directory = self.directory / "cais" / "mmlu"
        self.triton_cache_directory = self.directory / "triton"
        splits = {
            split: self.load_examples(split=split, data=options.data) for split in ("test", "dev")
        }
        if not self.mmlu_directory.exists():
            write_hub_layout(self.mmlu_directory, splits)
        subjects = sorted({example.subset.name for example in splits["test"]})
        self.subjects = random.Random(options.seed).sample(subjects, options.subjects)
        self.subset_flags = {"subsets": ",".join(self.subjects), "limit": options.questions}

    def describe_environment(self):
        return f"{describe_device(self.device)}, torch {torch.__version__}"

    def load_examples(self, data=None, **flags):
        return load_test_examples(data or self.mmlu_directory, **flags)

    @cached_property
    def book_directory(self):
        """The book's --local_dir, with a random-weight Qwen3-0.6B in both checkpoint formats."""
        directory = self.directory / "qwen3"
        if not directory.exists():
            directory.mkdir()
            tokenizer = directory / "tokenizer-base.json"
            if self.options.qwen_tokenizer:
                shutil.copy(self.options.qwen_tokenizer, tokenizer)
            else:
                train_qwen_style_tokenizer(self.load_examples(), 32_000).save(str(tokenizer))
            from transformers import Qwen2Tokenizer

            sizes = {"emb_dim": 64, "hidden_dim": 64, "n_layers": 2} if self.is_tiny else {}
            model = build_book_model(QWEN_CONFIG_06_B | sizes, gain=1)
            torch.save(model.state_dict(), directory / BOOK_WEIGHTS_NAME)
            convert_to_transformers(model).save_pretrained(directory / "transformers")
            shutil.copy(tokenizer, directory / "transformers" / "tokenizer.json")
            Qwen2Tokenizer.from_pretrained(directory / "transformers").save_pretrained(
                directory / "transformers"
            )
        return directory

    def get_model_directory(self, name):
        """Return the transformers directory of `name`, or None if the hub cannot provide it."""
        if name == "qwen":
            return self.book_directory / "transformers"
        if name in RANDOM_MODEL_CONFIGS:
            return self._save_random_model(name)
        try:
            return fetch_model_directory(HUB_MODELS.get(name, name), None, EvalConfig())
        except EvaluationError as error:
            print(f"Skipping {name}: {error}")
            return None

    def build_random_model(self, name):
        """Return one of `RANDOM_MODEL_CONFIGS`, "qwen" or its "lora" on the device, in bfloat16."""
        from transformers import AutoConfig, AutoModelForCausalLM

        if name in RANDOM_MODEL_CONFIGS:
            sizes = TINY_CONFIG if self.is_tiny else {}
            config = AutoConfig.for_model(**RANDOM_MODEL_CONFIGS[name] | sizes)
        else:
            config = AutoConfig.from_pretrained(self.get_model_directory("qwen"))
        with self.device:
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        if name != "lora":
            return model
        from peft import LoraConfig, get_peft_model

        lora_config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        return get_peft_model(model, lora_config)

    def _save_random_model(self, name):
        from transformers import AutoTokenizer

        if not (directory := self.directory / name).exists():
            self.build_random_model(name).save_pretrained(directory)
            AutoTokenizer.from_pretrained(self.get_model_directory("qwen")).save_pretrained(
                directory
            )
        return directory

    def start_process(self, command, num_threads=None):
        """Start `command`, and return a function that waits for its `ProcessResult`."""
        environment = {**os.environ, "PYTHONPATH": build_python_path(), "HF_HUB_OFFLINE": "1"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has bytecode
        environment |= {
            "TRITON_CACHE_DIR": str(self.triton_cache_directory),
            "USE_HUB_KERNELS": "0",
        }
        environment |= {"OMP_NUM_THREADS": str(num_threads)} if num_threads else {}
        start_time = time.perf_counter()
        log = tempfile.TemporaryFile("w+")  # noqa: SIM115 - `wait_for_exit` closes it
        # A child inherits its parent's peak RSS, so a small wrapper process starts `command`.
        measured_command = [
            sys.executable,
            str(ROOT / "tests/bench/peak_memory.py"),
            *map(str, command),
        ]
        process = subprocess.Popen(
            measured_command, cwd=self.directory, env=environment, stdout=log, stderr=log
        )

        def wait_for_exit():
            exit_code = process.wait()
            seconds = time.perf_counter() - start_time
            with log:
                log.seek(0)
                output, _, memory_line = log.read().rstrip().rpartition("\n")
            if exit_code:
                raise SystemExit(f"{command} exited with code {exit_code}:\n{output[-3000:]}")
            peak_bytes, private_bytes = map(int, memory_line.split())
            return ProcessResult(seconds, peak_bytes, private_bytes, output)

        return wait_for_exit

    def run_process(self, command):
        return self.start_process(command)()

    def start_evaluation(self, launcher=MODULE_COMMAND, num_threads=None, **flags):
        """Start rfs-dist with `flags`, and return a function that waits for its `EvaluationRun`.

        Each call has a new output directory, so that no run is resumed.
        """
        output_directory = Path(tempfile.mkdtemp(dir=self.directory))
        defaults = {
            "data": self.mmlu_directory,
            "device": self.device.type,
            "output": output_directory,
        }
        arguments = [
            f"--{name}" if value is True else f"--{name}={value}"
            for name, value in (defaults | flags).items()
            if value is not None
        ]
        wait_for_exit = self.start_process([*launcher, *arguments], num_threads)

        def wait_for_run():
            process = wait_for_exit()
            has_result = (output_directory / "results.json").exists()
            result = load_result(output_directory) if has_result else None
            shutil.rmtree(output_directory)
            return EvaluationRun(process, result)

        return wait_for_run

    def run_evaluation(self, **flags):
        return self.start_evaluation(**flags)()

    def run_worker(self, module_name, function_name, **kwargs):
        """Call a function of tests.bench with `kwargs` in a new process."""
        process = self.run_process(build_worker_command(module_name, function_name, **kwargs))
        result_json = process.output.rpartition(RESULT_PREFIX)[2].splitlines()[0]
        return WorkerRun(process, json.loads(result_json))
