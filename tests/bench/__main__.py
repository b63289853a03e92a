"""Compare rfs_dist with baselines, on the same device, dtype, weights and questions.

python -m tests.bench --data MMLU_DIRECTORY [--book_script PATH] [--only NAME...]
"""

import argparse
import json
import logging
import tempfile
import time
import traceback
from pathlib import Path

from tabulate import tabulate

from tests.bench import (
    generation_suites,
    gpu_suites,
    integration_suites,
    kernel_sweeps,
    scoring_suites,
    system_suites,
)
from tests.bench.workspace import Workspace

# A suite is a function `measure_NAME(workspace)` that yields the rows of one table.
SUITES = {
    name.removeprefix("measure_"): function
    for module in (
        scoring_suites,
        system_suites,
        generation_suites,
        integration_suites,
        gpu_suites,
        kernel_sweeps,
    )
    for name, function in vars(module).items()
    if name.startswith("measure_") and function.__module__ == module.__name__
}
GPU_SUITES = [name for name in SUITES if name.startswith("gpu")]
DEFAULT_SUITES = [name for name in SUITES if name not in GPU_SUITES]


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="a directory with all of MMLU")
    add("--book_script", type=Path, help="the book's 3_teacher_forcing.py")
    add("--llama_bench", type=Path, help="llama.cpp's llama-bench, built for this CPU")
    add("--qwen_tokenizer", type=Path, help="Qwen's tokenizer.json (default: train one on MMLU)")
    add(
        "--only",
        nargs="+",
        choices=[*SUITES, "gpu"],
        default=DEFAULT_SUITES,
        help="suites to run; gpu stands for all that start with it",
    )
    add("--tiny", action="store_true", help="shrink the random models and the gpu workloads")
    add("--models", nargs="+", default=["qwen", "smollm", "gpt2"], help="aliases or hub names")
    add(
        "--workloads",
        nargs="+",
        choices=scoring_suites.WORKLOADS,
        default=["letter", "cloze", "letter5"],
    )
    add("--device", default="cpu")
    add("--dtypes", nargs="+", default=["bfloat16", "float32"])
    add("--seed", type=int, default=0, help="seeds the sample of MMLU subjects")
    add("--subjects", type=int, default=2, help="the number of MMLU subjects to sample")
    add("--questions", type=int, default=100, help="the number of questions per subject")
    add("--math500", type=Path, help="the book's math500_test.json, for generation")
    add(
        "--benchmarks",
        type=Path,
        help="a directory with baber/piqa, allenai/winogrande, openai/gsm8k, math500 and replies",
    )
    add("--harness_tasks", nargs="+", default=["piqa", "winogrande", "gsm8k"])
    add("--problems", type=int, default=96, help="the number of problems from MATH-500 or GSM8K")
    add("--new_tokens", type=int, default=128, help="the token limit of a completion")
    add(
        "--batch_sizes",
        type=int,
        nargs="+",
        default=[16, 32, 48],
        help="the batch sizes of the generation baselines",
    )
    add("--repeats", type=int, default=3, help="runs per measurement; the median is reported")
    add("--work", type=Path, help="a directory that caches the random-weight models")
    add("--json", type=Path, help="also append the rows to this JSON Lines file")
    return parser.parse_args()


def main():
    logging.getLogger("rfs_dist").setLevel(logging.WARNING)
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as temporary_directory:
        workspace = Workspace(options, options.work or Path(temporary_directory))
        print(f"{workspace.describe_environment()}\nSubjects: {', '.join(workspace.subjects)}")
        failures = []
        for name in GPU_SUITES if options.only == ["gpu"] else options.only:
            rows, start_time = [], time.perf_counter()
            try:
                for row in SUITES[name](workspace):
                    rows.append(row)
                    if row.get("scores agree") is False:
                        failures.append(f"{name}: scores differ from a reference")
                    if options.json:
                        with options.json.open("a") as file:
                            print(json.dumps({"suite": name, **row}), file=file)
            except (Exception, SystemExit) as error:  # the other suites are still worth running
                traceback.print_exc()
                failures.append(f"{name}: {type(error).__name__}")
            print(f"\n{name} ({time.perf_counter() - start_time:.0f} s)")
            print(tabulate(rows, "keys", "github", floatfmt=".4g"), flush=True)
    raise SystemExit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
