"""Describe a task's data, and resolve it with --data and --data_config to the files of a split."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rfs_dist.config import EvalConfig
from rfs_dist.data.columns import Cells
from rfs_dist.data.discovery import (
    CardLayout,
    DataFile,
    card_declares_configs,
    fetch_hub_layout,
    find_splits,
    find_unused_files,
    infer_subject,
    normalize_split_name,
    read_directory_layout,
)
from rfs_dist.data.formats import SUFFIXES
from rfs_dist.errors import (
    EvaluationError,
    build_missing_path_error,
    format_suggestion,
    wrap_read_errors,
)
from rfs_dist.hub import Repository, is_hub_name

SAMPLE_DIRECTORY = Path(__file__).parent / "sample"
FREE_ANSWER_CHOICE_COUNTS = range(1)  # the `choice_counts` of examples with free answers
MAX_LISTED_CONFIGS = 20
_SHOTS_HINT = " --shots needs one, as a directory with NAME.csv and NAME_dev.csv has."

type SubjectGroups = Mapping[str, Collection[str]]  # the subjects of each group


@dataclass(frozen=True)
class Benchmark:
    """A published dataset: where to download it, and how to recognize a local copy.

    A copy is recognized by `digests`, or by `subject_counts` if there are no digests.
    """

    title: str
    repository: Repository  # at a pinned revision
    subject_counts: Mapping[str, int]  # the number of test rows of each subject
    # `compute_digest` of the examples, by split and then by subject.
    digests: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    groups: SubjectGroups = field(default_factory=dict)
    # The file of each split in `repository`, if known. It saves reading the dataset card.
    split_files: Mapping[str, str] = field(default_factory=dict)


class ProcessedRow(NamedTuple):
    """The result of `DataSource.process_row`."""

    cells: Cells
    exclusion_reason: str | None = None  # set it to exclude the row from the run
    is_corrected: bool = False  # the row's answer was changed


@dataclass(frozen=True)
class DataSource:
    """Where a task's examples are, and how its rows are read. Set `benchmark`, `path` or both."""

    benchmark: Benchmark | None = None  # what the data is, or what `path` may be a copy of
    path: str | None = None  # a file, a directory or a hub dataset; --data overrides it
    shot_split: str | None = "dev"  # None if the data has no shots
    choice_counts: range = range(4, 5)
    process_row: Callable[[Cells], ProcessedRow] = ProcessedRow  # it may raise `RowError`
    # For multilingual data: return the language in the name of a config or a file, if any.
    parse_language: Callable[[str], str | None] | None = None

    @property
    def has_choices(self) -> bool:
        return self.choice_counts != FREE_ANSWER_CHOICE_COUNTS


class MissingSplitError(EvaluationError):
    pass


class SplitFiles(NamedTuple):
    files: list[DataFile]
    # If the card lists several configs and none holds all data: those read, and how many it lists.
    configs: Sequence[str] = ()
    config_count: int | None = None
    unused_files: Sequence[str] = ()


@dataclass(frozen=True)
class ResolvedSource:
    """A `DataSource` whose location is known."""

    source: DataSource
    name: str  # as the user typed it
    location: Repository | Path  # a repository has its commit as its revision
    requested_configs: tuple[str, ...]

    def __str__(self) -> str:
        if isinstance(self.location, Repository):
            return f"{self.name}@{self.location.revision}"
        return self.name

    @property
    def official_benchmark(self) -> Benchmark | None:
        """The benchmark, if `location` is its repository at the pinned revision."""
        benchmark = self.source.benchmark
        return benchmark if benchmark and self.location == benchmark.repository else None

    @property
    def short_name(self) -> str:
        return Path(self.name).resolve().name

    def fetch_split_files(self, split: str, for_shots: bool = False) -> SplitFiles:
        """Return the files of `split`, and download no others."""
        location, benchmark = self.location, self.source.benchmark
        known_files = benchmark.split_files if benchmark and not self.requested_configs else {}
        hint = _SHOTS_HINT if for_shots else ""
        if isinstance(location, Repository):
            if self.official_benchmark and known_files:
                self._validate_split(split, known_files, hint)
                return SplitFiles([DataFile(location.fetch_file(known_files[split]), "all")])
            return self._select_by_layout(
                fetch_hub_layout(location), location.fetch_file, split, hint
            )

        with wrap_read_errors(location):
            if split in known_files and (location / known_files[split]).is_file():
                return SplitFiles([DataFile(location / known_files[split], "all")])
            if card_declares_configs(location):
                layout = read_directory_layout(location, self.name)
                return self._select_by_layout(layout, location.joinpath, split, hint)
            # A single file is the scored split, so it cannot supply shots too.
            splits = find_splits(location, "test" if for_shots else split)
        self._validate_split(split, splits, hint)
        unused_files = find_unused_files(location, splits) if location.is_dir() else []
        return SplitFiles(self._select_by_file_name(splits[split]), unused_files=unused_files)

    def fetch_shot_files(self, scored_split: str) -> tuple[str, SplitFiles]:
        """Return the name and the files of `shot_split`, or else of validation or train."""
        assert self.source.shot_split
        errors = []
        for split in dict.fromkeys([self.source.shot_split, "validation", "train"]):
            if split == scored_split:
                continue
            try:
                return split, self.fetch_split_files(split, for_shots=True)
            except MissingSplitError as error:
                errors.append(error)
        raise errors[0]

    def _select_by_layout(
        self, layout: CardLayout, fetch_file: Callable[[str], Path], split: str, hint: str
    ) -> SplitFiles:
        """Read the requested configs, or else "all" or the default config, or else every one."""
        parse_language = self.source.parse_language
        paths_by_config = {
            config: {normalize_split_name(name): paths for name, paths in splits.items()}
            for config, splits in layout.files.items()
            if not parse_language or parse_language(config)
        }
        nonempty_configs = [
            config for config, splits in paths_by_config.items() if any(splits.values())
        ]
        preferred = [
            config for config in ("all", layout.default) if config and config in nonempty_configs
        ]
        requested = self._resolve_requested_configs(paths_by_config)
        selected = requested or preferred[:1] or nonempty_configs
        # Each requested config must have the split. Of other configs, one is enough.
        for configs in [[config] for config in requested] or [selected]:
            available_splits = dict.fromkeys(
                name
                for config in configs
                for name, paths in paths_by_config[config].items()
                if paths
            )
            self._validate_split(split, available_splits, hint)

        configs = [config for config in selected if paths_by_config[config].get(split)]
        files = [
            DataFile(
                fetch_file(path),
                infer_subject(Path(path), self.short_name) if config == "default" else config,
                config if len(selected) > 1 or parse_language else "",
                is_listed_in_card=True,
            )
            for config in configs
            for path in paths_by_config[config][split]
        ]
        config_count = sum(
            split in splits for config, splits in paths_by_config.items() if config != "all"
        )
        if configs == ["all"] or config_count < 2:
            return SplitFiles(files)
        return SplitFiles(files, configs, config_count)

    def _select_by_file_name(self, files: list[DataFile]) -> list[DataFile]:
        parse_language = self.source.parse_language
        if parse_language is None:
            requested = self._resolve_requested_configs({file.subject for file in files})
            return [file for file in files if not requested or file.subject in requested]
        files = [
            file._replace(config=parse_language(file.subject) or file.subject) for file in files
        ]
        requested = self._resolve_requested_configs({file.config for file in files})
        return [file for file in files if not requested or file.config in requested]

    def _resolve_requested_configs(self, available: Collection[str]) -> list[str]:
        parse_language = self.source.parse_language
        configs = [
            (parse_language and parse_language(name)) or name for name in self.requested_configs
        ]
        for config in configs:
            if config not in available:
                listing = ", ".join(sorted(available)[:MAX_LISTED_CONFIGS])
                raise EvaluationError(
                    f"{self.name} has no config {config!r}.{format_suggestion(config, available)} "
                    f"It has {listing}{', ...' * (len(available) > MAX_LISTED_CONFIGS)}."
                )
        return list(dict.fromkeys(configs))

    def _validate_split(self, split: str, available: Collection[str], hint: str) -> None:
        if split not in available:
            raise MissingSplitError(
                f"{self.name} has no {split!r} split, only {', '.join(available) or 'other files'}."
                + (hint or format_suggestion(split, available))
            )


def resolve_source(source: DataSource, eval_config: EvalConfig) -> ResolvedSource:
    repository = source.benchmark.repository if source.benchmark else None
    name = eval_config.data or source.path or (repository.name if repository else None)
    if name is None:
        raise ValueError("A DataSource needs a benchmark or a path, and both are None.")
    location = _resolve_location(name, repository, pin_revision=eval_config.download_only)
    return ResolvedSource(source, name, location, eval_config.data_config)


def _resolve_location(
    name: str, benchmark_repository: Repository | None, pin_revision: bool
) -> Repository | Path:
    path = SAMPLE_DIRECTORY if name == "sample" else Path(name)
    with wrap_read_errors(path):
        if path.exists():
            return path
    if benchmark_repository and name == benchmark_repository.name:
        return benchmark_repository.resolve_commit(pin_revision)
    if "/" not in name or not is_hub_name(name) or path.suffix in SUFFIXES or path.parent.exists():
        raise build_missing_path_error("data", name, ["sample"])
    return Repository(name, "dataset").resolve_commit(pin_revision)
