"""Time `rfs-dist grade` against math-verify, on 500 x 64 recorded completions.

python -m tests.bench.grading BENCHMARKS_DIRECTORY
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from math_verify import parse, verify
from tabulate import tabulate

from tests.support.processes import MODULE_COMMAND

PROBLEM_COUNT, SAMPLE_COUNT, BASELINE_PROBLEM_COUNT = 500, 64, 20


def read_rows(path):
    return list(map(json.loads, path.read_text().splitlines()))


def build_rows(directory, mixed_fraction, has_reasoning):
    """Sample each problem's completions, with `mixed_fraction` from all problems."""
    generator, records = random.Random(0), read_rows(directory / "math500.jsonl")
    traces = [row["completion"] for row in read_rows(directory / "qwen3_thinking.jsonl")]
    prefixes = [text.partition("</think>")[0] + "</think>" for text in traces]
    by_problem = defaultdict(list)
    for record in records:
        by_problem[record["id"]].append(record)

    def draw_completion(problem_records):
        record = generator.choice(
            records if generator.random() < mixed_fraction else problem_records
        )
        return generator.choice(prefixes) * has_reasoning + record["completion"]

    problems = list(by_problem.values())
    return [
        {
            "id": index,
            "answer": (problem_records := problems[index % len(problems)])[0]["answer"],
            "completion": [draw_completion(problem_records) for _ in range(SAMPLE_COUNT)],
        }
        for index in range(PROBLEM_COUNT)
    ]


def time_command(rows):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "completions.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        start_time = time.perf_counter()
        command = [*MODULE_COMMAND, "grade", path, "--output", Path(directory, "run")]
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start_time, path.stat().st_size / 1e6


def estimate_baseline_seconds(rows):
    start_time = time.perf_counter()
    for row in rows[:: PROBLEM_COUNT // BASELINE_PROBLEM_COUNT]:
        target = parse(f"${row['answer']}$")
        for text in row["completion"]:
            verify(target, parse(text.rpartition("</think>")[2]))
    return (time.perf_counter() - start_time) * PROBLEM_COUNT / BASELINE_PROBLEM_COUNT


def main():
    table = []
    for mixed_fraction, has_reasoning in [(0, False), (0.25, False), (0, True)]:
        rows = build_rows(Path(sys.argv[1], "replies"), mixed_fraction, has_reasoning)
        (seconds, megabytes), baseline_seconds = time_command(rows), estimate_baseline_seconds(rows)
        table.append(
            [mixed_fraction, has_reasoning, megabytes, seconds, baseline_seconds / seconds]
        )
    header = [
        "fraction from all problems",
        "reasoning",
        "MB",
        "seconds",
        "speed-up over math-verify",
    ]
    print(tabulate(table, header, "github", floatfmt=".3g"))


if __name__ == "__main__":
    main()
