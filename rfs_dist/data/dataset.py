"""Select a run's examples and shots by --subsets, --split, --limit, --random_sample and --shots."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Protocol

from rfs_dist.config import EvalConfig
from rfs_dist.data import Example, Subset, link_repeated_rows
from rfs_dist.data.columns import ColumnMapping, parse_column_mapping
from rfs_dist.data.discovery import normalize_split_name
from rfs_dist.data.sources import (
    Benchmark,
    DataSource,
    ProcessedRow,
    ResolvedSource,
    SplitFiles,
    SubjectGroups,
    resolve_source,
)
from rfs_dist.data.splits import SubsetData, have_matching_origins, read_split
from rfs_dist.errors import EvaluationError, UsageError, format_suggestion
from rfs_dist.fingerprint import compute_bytes_fingerprint, compute_fingerprint, get_file_state

BOOK_SUBJECT = "high_school_mathematics"  # what the book's script scores by default
MIN_CONSTANT_TARGET_ROWS = 20  # fewer rows can have the same target by chance

type DataBySubset = dict[Subset, SubsetData]


class HasDataSource(Protocol):
    """The part of a `Task` that this package needs."""

    @property
    def name(self) -> str: ...

    @property
    def data_source(self) -> DataSource: ...


@dataclass(frozen=True)
class Dataset:
    """The examples and shots of one run, with what its data record says about them."""

    task: HasDataSource
    title: str  # the benchmark's title only if the examples are verified as the benchmark's
    source: str
    subsets: list[Subset]  # as selected; a random sample may have no example from some
    groups: SubjectGroups
    examples: list[Example]
    has_constant_target: bool  # the correct choice always has the same index
    shots: dict[Subset, tuple[Example, ...]]  # empty for a 0-shot run
    configs: list[str]  # empty if the title and the subjects already identify the data
    available_config_count: int | None
    available_subject_count: int
    unused_columns: list[str]
    unused_files: list[str]
    population_size: int | None  # the population size of a random sample
    exclusion_counts: dict[str, int]  # excluded rows of the selected subsets, by reason
    num_corrected: int
    file_states: list[object]  # `get_file_states` at the time of reading

    @property
    def has_choices(self) -> bool:
        return bool(self.examples[0].choices)


def load_dataset(task: HasDataSource, eval_config: EvalConfig) -> Dataset:
    source, split_name = task.data_source, normalize_split_name(eval_config.split)
    if eval_config.shots:
        _validate_shot_split(task, split_name)
    is_data_named = eval_config.tasks or eval_config.data or eval_config.data_config or source.path
    requested = eval_config.subsets or (
        ("all",) if is_data_named or eval_config.random_sample else (BOOK_SUBJECT,)
    )
    resolved = resolve_source(source, eval_config)
    if official := resolved.official_benchmark:  # report a misspelt subject before any download
        subjects = [name.rpartition("/")[2] for name in requested]
        known_subsets = list(map(Subset, official.subject_counts))
        select_subsets(subjects, known_subsets, official.groups, official.title)

    files = resolved.fetch_split_files(split_name)
    mapping = _build_column_mapping(resolved, eval_config)
    file_states = _get_files_state(resolved, files)
    split, unused_columns, index_formats = read_split(split_name, files.files, source, mapping)
    groups = _get_groups(source, split)
    subsets = select_subsets(requested, split, groups, resolved.name)

    candidates_by_subset = {
        subset: split[subset].examples[: eval_config.limit] for subset in subsets
    }
    examples = [example for candidates in candidates_by_subset.values() for example in candidates]
    exclusion_counts = sum((split[subset].exclusion_counts for subset in subsets), Counter[str]())
    _validate_examples(examples, exclusion_counts, resolved.name)
    population_size = None
    if eval_config.random_sample and eval_config.random_sample < len(examples):
        population_size = len(examples)
        examples = draw_sample(candidates_by_subset, eval_config.random_sample, eval_config.seed)

    shots: dict[Subset, tuple[Example, ...]] = {}
    benchmark = official or _match_benchmark(source, split_name, split, subsets)
    if eval_config.shots:
        shot_split_name, shot_files = resolved.fetch_shot_files(split_name)
        file_states += _get_files_state(resolved, shot_files)
        shot_split, *_ = read_split(
            shot_split_name, shot_files.files, source, mapping, index_formats
        )
        # A benchmark's shots are part of its definition, even if they are among the examples.
        shots = {
            subset: _select_shots(
                subset,
                split[subset],
                shot_split,
                shot_split_name,
                eval_config.shots,
                bool(official),
            )
            for subset in subsets
        }
        if benchmark and benchmark.digests and not official:
            benchmark = _match_benchmark(source, shot_split_name, shot_split, subsets)

    available_subjects = {subset.subject for subset in split}
    available_subjects.update(benchmark.subject_counts if benchmark else ())
    subset_configs = list(dict.fromkeys(subset.config for subset in subsets if subset.config))
    return Dataset(
        task=task,
        title=benchmark.title if benchmark else _build_custom_title(task, resolved, eval_config),
        source=str(resolved),
        subsets=subsets,
        groups=groups,
        # A benchmark's repeated rows count separately in its published figures.
        examples=examples if benchmark else link_repeated_rows(examples),
        has_constant_target=_has_constant_target(split),
        shots=shots,
        configs=subset_configs or ([] if benchmark else list(files.configs)),
        available_config_count=files.config_count,
        available_subject_count=len(available_subjects),
        unused_columns=[] if benchmark else unused_columns,
        unused_files=[] if benchmark else list(files.unused_files),
        population_size=population_size,
        exclusion_counts=dict(exclusion_counts.most_common()),
        num_corrected=sum(item.index in split[item.subset].corrected_indices for item in examples),
        file_states=file_states,
    )


def get_file_states(task: HasDataSource, eval_config: EvalConfig) -> list[object]:
    """Return a value that changes if the files of `task` change, without reading any row."""
    resolved = resolve_source(task.data_source, eval_config)
    split_name = normalize_split_name(eval_config.split)
    state = _get_files_state(resolved, resolved.fetch_split_files(split_name))
    if eval_config.shots:
        state += _get_files_state(resolved, resolved.fetch_shot_files(split_name)[1])
    return state


def list_subsets(task: HasDataSource, eval_config: EvalConfig) -> list[tuple[str, str, int]]:
    """Return each subset's name, group and number of examples, for `--subsets list`."""
    source, split_name = task.data_source, normalize_split_name(eval_config.split)
    resolved = resolve_source(source, eval_config)
    official = resolved.official_benchmark
    # `subject_counts` includes the rows that `process_row` excludes. With digests, there are none.
    if (
        official
        and (source.process_row is ProcessedRow or official.digests)
        and not eval_config.data_config
        and split_name == "test"
    ):
        counts = {Subset(subject): count for subject, count in official.subject_counts.items()}
    else:
        mapping = _build_column_mapping(resolved, eval_config)
        files = resolved.fetch_split_files(split_name).files
        split = read_split(split_name, files, source, mapping).subsets
        counts = {subset: len(data.examples) for subset, data in split.items()}
    groups = _get_groups(source, counts)
    return [
        (subset.name, find_subject_group(subset.subject, groups) or "", count)
        for subset, count in counts.items()
    ]


def select_subsets(
    requested: Sequence[str], available: Collection[Subset], groups: SubjectGroups, source_name: str
) -> list[Subset]:
    """Return the subsets that `requested` names, in its order and without duplicates.

    The name of a subject or a group selects it in every config.
    """
    ordered = sorted(available, key=lambda subset: (subset.config, subset.subject))
    by_exact_name: dict[str, list[Subset]] = {}
    for subset in ordered:
        for name in {subset.name, subset.subject}:
            by_exact_name.setdefault(name, []).append(subset)
    by_group = {
        group: [subset for subject in subjects for subset in by_exact_name.get(subject, [])]
        for group, subjects in groups.items()
    }
    by_slug = {slugify(name): items for name, items in (by_group | by_exact_name).items() if items}
    by_exact_name["all"] = by_slug["all"] = ordered

    selected = []
    for name in requested:
        if not (matches := by_exact_name.get(name) or by_slug.get(slugify(name))):
            suggestion = format_suggestion(slugify(name), by_slug)
            raise UsageError(
                f"Unknown subset {name!r} of {source_name}.{suggestion} "
                "`--subsets list` shows them all."
            )
        selected += matches
    return list(dict.fromkeys(selected))


def slugify(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.lower())


def find_subject_group(subject: str, groups: SubjectGroups) -> str | None:
    return next((group for group, subjects in groups.items() if subject in subjects), None)


def draw_sample(
    candidates_by_subset: Mapping[Subset, list[Example]], count: int, seed: int
) -> list[Example]:
    """Return a stratified random sample of `count` examples, in data order.

    Each subset's quota is rounded up or down at random. Rounding to the nearest integer would
    never draw from a small subset, which would bias the accuracy.
    """

    def get_random_key(name: str, index: int) -> int:
        # `random` does not guarantee the same sample across Python versions.
        return int(compute_bytes_fingerprint([f"{seed}/{index}/{name}".encode()]), 16)

    total = sum(map(len, candidates_by_subset.values()))
    # The remainder carries over, so that each config, such as a language, also gets its quota.
    quotas, remainder = {}, get_random_key("", -2) % total
    for subset in sorted(
        candidates_by_subset, key=lambda item: (item.config, get_random_key(item.name, -1))
    ):
        quotas[subset], remainder = divmod(
            min(count, total) * len(candidates_by_subset[subset]) + remainder, total
        )
    sample = []
    for subset, candidates in candidates_by_subset.items():
        shuffled = sorted(
            candidates, key=lambda example: get_random_key(subset.name, example.index)
        )
        sample += sorted(shuffled[: quotas[subset]], key=lambda example: example.index)
    return sample


def compute_digest(examples: list[Example]) -> str:
    """Hash `examples`, ignoring their order, case and spacing, which exports change."""
    texts = (
        f"{example.question}{''.join(example.choices)}{example.answer}" for example in examples
    )
    return compute_fingerprint(sorted("".join(text.lower().split()) for text in texts))[:8]


def _get_files_state(resolved: ResolvedSource, files: SplitFiles) -> list[object]:
    paths = (path for file in files.files for path in (file.path, *sorted(file.path.glob("*"))))
    return [str(resolved), files, list(map(get_file_state, paths))]


def _get_groups(source: DataSource, subsets: Collection[Subset]) -> SubjectGroups:
    """Return the benchmark's groups only if it has the subject of each of `subsets`.

    Other data that happens to have a "philosophy" must not get MMLU's "humanities".
    """
    benchmark = source.benchmark
    if benchmark and all(subset.subject in benchmark.subject_counts for subset in subsets):
        return benchmark.groups
    return {}


def _build_column_mapping(resolved: ResolvedSource, eval_config: EvalConfig) -> ColumnMapping:
    mapping = parse_column_mapping(eval_config.columns)
    if not resolved.source.has_choices or eval_config.protocol == "generate":
        mapping = replace(mapping, free_answers="yes")
    elif not eval_config.tasks:
        mapping = replace(mapping, free_answers="auto")
    if mapping.answers_from is None and resolved.official_benchmark:
        return replace(mapping, answers_from="0")  # every benchmark's files count from 0
    return mapping


def _validate_examples(
    examples: list[Example], exclusion_reasons: Collection[str], source_name: str
) -> None:
    if not examples:
        raise EvaluationError(
            f"Every chosen question is left out, for {', '.join(exclusion_reasons)}."
        )
    if len({bool(example.choices) for example in examples}) > 1:
        raise EvaluationError(
            f"Only some subjects of {source_name} have choices. Score each kind on its own."
        )


def _validate_shot_split(task: HasDataSource, scored_split: str) -> None:
    source = task.data_source
    if source.shot_split is None:
        title = source.benchmark.title if source.benchmark else task.name
        raise UsageError(f"{title} has no questions to take --shots from.")
    if scored_split == source.shot_split:
        raise UsageError(
            f"Shots come from the {scored_split} split, so with --split {scored_split} they would "
            "give the answers away. Drop --shots, or use another split."
        )


def _select_shots(
    subset: Subset,
    evaluated_subset: SubsetData,
    shot_split: DataBySubset,
    shot_split_name: str,
    count: int,
    allow_overlap: bool,
) -> tuple[Example, ...]:
    """Return the first `count` shots, without `evaluated_subset`'s unless `allow_overlap`."""
    candidates = _find_shot_candidates(subset, evaluated_subset, shot_split)
    excluded = (
        set() if allow_overlap else {example.dedup_key for example in evaluated_subset.examples}
    )
    shots = tuple(islice((item for item in candidates if item.dedup_key not in excluded), count))
    if len(shots) < count:
        raise EvaluationError(
            f"--shots is {count}, and {subset.name} has {len(shots)} {shot_split_name} questions"
            f"{' that are not among those scored' * (len(shots) < len(candidates))}."
        )
    return shots


def _find_shot_candidates(
    subset: Subset, evaluated_subset: SubsetData, shot_split: DataBySubset
) -> list[Example]:
    """Return the examples of `shot_split` in the subject and language of `subset`.

    One split may have a config for each language, while the other has one file and no config.
    """
    if subset.config and subset in shot_split:
        return shot_split[subset].examples
    for other, data in shot_split.items():
        is_same_language = (
            other.config in evaluated_subset.source_names or subset.config in data.source_names
        )
        if other.subject == subset.subject and is_same_language:
            return data.examples
    if subset not in shot_split:
        return []
    data = shot_split[subset]
    if not have_matching_origins(data, evaluated_subset):
        raise EvaluationError(
            f"The shots for {subset.name} are in files named {min(data.source_names)!r}, and its "
            f"questions in files named {min(evaluated_subset.source_names)!r}, which may be "
            "another language. If they belong together, name them alike, as in NAME_dev.csv "
            "and NAME_test.csv."
        )
    return data.examples


def _has_constant_target(split: DataBySubset) -> bool:
    if any(data.has_answer_among_choices for data in split.values()):
        return True
    targets = [example.answer for data in split.values() for example in data.examples]
    return len(targets) >= MIN_CONSTANT_TARGET_ROWS and len(set(targets)) == 1


def _match_benchmark(
    source: DataSource, split_name: str, split: DataBySubset, subsets: list[Subset]
) -> Benchmark | None:
    """Return the benchmark of `source` if `subsets` of `split` are a copy of it."""
    if (benchmark := source.benchmark) is None:
        return None
    if benchmark.digests:
        digests = benchmark.digests.get(split_name, {})
        is_copy = all(
            subset in split
            and compute_digest(split[subset].examples) == digests.get(subset.subject)
            for subset in subsets
        )
        return benchmark if is_copy else None
    counts = benchmark.subject_counts
    if split_name == "test":
        is_copy = all(split[subset].row_count == counts.get(subset.subject) for subset in subsets)
    else:
        is_copy = {subset.subject for subset in split} == set(counts)
    examples = (example for subset in subsets for example in split[subset].examples)
    is_copy = is_copy and all(len(example.choices) in source.choice_counts for example in examples)
    return benchmark if is_copy else None


def _build_custom_title(
    task: HasDataSource, resolved: ResolvedSource, eval_config: EvalConfig
) -> str:
    """Return a title that cannot be mistaken for a benchmark's."""
    if resolved.name == "sample":
        return "Sample (not MMLU)"
    name, benchmark = resolved.short_name, task.data_source.benchmark
    if benchmark and slugify(name) in (task.name, slugify(benchmark.title)):
        return f"{name} (not verified as {benchmark.title})"
    return f"{name} (read as {task.name})" if eval_config.tasks else name
