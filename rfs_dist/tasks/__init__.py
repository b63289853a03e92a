"""The `Task` record.

To add a task, write a file like gsm8k.py, and list it in registry.py and in `api.TaskName`.
"""

from dataclasses import dataclass, field

from rfs_dist.data.sources import DataSource, SubjectGroups
from rfs_dist.prompts.templates import GenerationDefaults, GenerationTemplate


@dataclass(frozen=True)
class Task:
    """What to evaluate, and how. `Task("quiz", DataSource(path="quiz.csv"))` is complete.

    `generation_template`, `generation_defaults` and `graders` apply under `--protocol generate`.
    A task without a template or graders gets the general ones for choices or for free answers.
    """

    name: str  # the value of --tasks; it is saved as `data.task`
    data_source: DataSource
    protocol: str = "teacher_forced"  # the default of --protocol
    generation_template: GenerationTemplate | None = None
    generation_defaults: GenerationDefaults = field(default_factory=GenerationDefaults)
    graders: tuple[str, ...] = ()  # names in grading/registry.py; the first decides `accuracy`
    version: int = 1  # increment it to give runs a new id; changed prompts already do

    @property
    def title(self) -> str:
        benchmark = self.data_source.benchmark
        return benchmark.title if benchmark else self.name

    @property
    def subjects(self) -> list[str]:
        """The benchmark's subjects, which are known without reading any data."""
        benchmark = self.data_source.benchmark
        return list(benchmark.subject_counts) if benchmark else []

    @property
    def groups(self) -> SubjectGroups:
        benchmark = self.data_source.benchmark
        return benchmark.groups if benchmark else {}

    @property
    def shot_split(self) -> str | None:
        return self.data_source.shot_split

    @property
    def is_multilingual(self) -> bool:
        return self.data_source.parse_language is not None
