"""GSM8K (Cobbe et al. 2021): 1,319 grade-school word problems, with lm-eval's prompt."""

from collections.abc import Sequence

from rfs_dist.data import Example
from rfs_dist.data.columns import Cells
from rfs_dist.data.sources import FREE_ANSWER_CHOICE_COUNTS, Benchmark, DataSource, ProcessedRow
from rfs_dist.hub import Repository
from rfs_dist.prompts.templates import GenerationDefaults, GenerationTemplate
from rfs_dist.tasks import Task


def _set_subject(cells: Cells) -> ProcessedRow:
    return ProcessedRow(cells | {"subject": "gsm8k"})


def _format_stem(question: str, choices: Sequence[str]) -> str:
    return f"Question: {question}\nAnswer:"


def _format_solution(example: Example) -> str:
    return f"{example.solution}\n#### {example.target}".lstrip()


BENCHMARK = Benchmark(
    title="GSM8K",
    repository=Repository("openai/gsm8k", "dataset", "e53f048856ff4f594e959d75785d2c2d37b678ee"),
    subject_counts={"gsm8k": 1319},
    digests={"test": {"gsm8k": "9723dcce"}, "train": {"gsm8k": "680a9add"}},
    split_files={split: f"main/{split}-00000-of-00001.parquet" for split in ("test", "train")},
)
TASK = Task(
    name="gsm8k",
    data_source=DataSource(
        BENCHMARK,
        shot_split="train",
        choice_counts=FREE_ANSWER_CHOICE_COUNTS,
        process_row=_set_subject,
    ),
    protocol="generate",
    generation_template=GenerationTemplate(
        "gsm8k", _format_stem, _format_solution, stop_strings=("Question:", "</s>", "<|im_end|>")
    ),
    generation_defaults=GenerationDefaults(shots=5, max_new_tokens=256),
    graders=("math", "flexible", "strict"),
)
