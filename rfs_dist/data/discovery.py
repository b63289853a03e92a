"""Find the files of each split, from a dataset card or else from their names.

Without a card, these layouts are recognized:

all/test-00000-of-00001.parquet      the hub's, with all subjects in one file
anatomy/test-00000-of-00001.parquet  the hub's, with one directory for each subject
test/anatomy_test.csv                that of MMLU's authors
de/test.jsonl                        one directory for each subject or language
anatomy.csv, anatomy_dev.csv         a user's files, which are the test split unless named otherwise
"""

import re
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel
lazy import datasets
lazy from datasets.data_files import DataFilesPatternsList

from rfs_dist.checkpoint_order import get_natural_sort_key
from rfs_dist.data.formats import SPLIT_NAMES, SUFFIXES
from rfs_dist.errors import EvaluationError, summarize_error
from rfs_dist.hub import Repository

CARD_FILE = "README.md"
DEFAULT_SUBJECT = "questions"  # for a file that is named only for its split

_ANY_SPLIT = "|".join(SPLIT_NAMES)
_SHARD_NAME = re.compile(r"(\w+)-\d+-of-(\d+).*")
_SPLIT_SUFFIX = re.compile(rf"(?:(.*)[_.\- ])?({_ANY_SPLIT})", re.IGNORECASE)
_SPLIT_WORD = re.compile(rf"(?:^|[_.\- ])(training|testing|{_ANY_SPLIT})(?![a-z])", re.IGNORECASE)
_SPLIT_ALIASES = {"val": "validation", "valid": "validation"}
_TABLE_SUFFIXES = {*SUFFIXES, ".xls", ".ods", ".numbers", ".gz", ".zst"} - {".json"}
_IGNORED_PREFIXES = (".", "~$")  # hidden files, and the lock files of open spreadsheets


class CardLayout(BaseModel):
    """A dataset's configs and splits, as `datasets` resolves them. It is cached as JSON."""

    # Relative paths, by config and then by split. In a partial copy, a split can have none.
    files: dict[str, dict[str, list[str]]]
    default: str | None  # the card's default config


class DataFile(NamedTuple):
    """One file of a split, or a directory that `datasets` saved."""

    path: Path
    subject: str  # for rows that name no subject
    config: str = ""  # set if its subjects must not be pooled with those of other configs
    is_listed_in_card: bool = False  # then the card, and not its name, says what belongs together


def normalize_split_name(name: str) -> str:
    return _SPLIT_ALIASES.get(name.lower(), name.lower())


def parse_split_name(name: str) -> str | None:
    """Return the split that `name`, a sheet's title or a cell, refers to, if any."""
    match = _SPLIT_WORD.fullmatch(name)
    return normalize_split_name(match[1].lower().removesuffix("ing")) if match else None


def card_declares_configs(directory: Path) -> bool:
    card = directory / CARD_FILE
    return card.is_file() and b"\nconfigs:" in card.read_bytes()


def fetch_hub_layout(repository: Repository) -> CardLayout:
    """Return the layout of `repository`. Its revision is a commit, so the result is cached."""
    with suppress(ValueError):
        return CardLayout.model_validate_json(repository.read_cache_entry("layout") or "")
    # `datasets` gets the card and empty files. Given the repository, it makes several requests
    # for each config, downloads every split, and ignores the revision when it is offline.
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        for name in repository.list_files():
            if name == CARD_FILE:
                (root / CARD_FILE).write_bytes(repository.fetch_file(CARD_FILE).read_bytes())
            elif not name.endswith((".py", ".yaml", "dataset_infos.json")) and ".." not in name:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).touch()
        layout = read_directory_layout(root, repository.name)
    repository.write_cache_entry("layout", layout.model_dump_json())
    return layout


def read_directory_layout(directory: Path, display_name: str) -> CardLayout:
    root = directory.resolve()
    try:
        first_config = datasets.get_dataset_config_names(str(root))[0]
        with tempfile.TemporaryDirectory() as cache_directory:
            builder = datasets.load_dataset_builder(
                str(root), first_config, cache_dir=cache_directory
            )
    except Exception as error:  # YAML, the card's schema and the patterns raise unrelated types
        reason = summarize_error(error).replace(str(root), display_name)
        raise EvaluationError(f"`datasets` cannot read {display_name}: {reason}.") from error

    def resolve_patterns(patterns: Any, base: Path) -> list[str]:
        if isinstance(patterns, DataFilesPatternsList):
            try:
                patterns = patterns.resolve(str(base))
            except FileNotFoundError:
                patterns = []
        return [Path(path).relative_to(root).as_posix() for path in patterns]

    files = {
        config.name: {
            str(split): resolve_patterns(patterns, root / (config.data_dir or ""))
            for split, patterns in config.data_files.items()
        }
        for config in builder.builder_configs.values()
    }
    return CardLayout(files=files, default=builder.DEFAULT_CONFIG_NAME)


def find_splits(root: Path, default_split: str) -> dict[str, list[DataFile]]:
    """Return the files under `root` by split. If `root` is one table, it is `default_split`."""
    if root.is_file():
        return {default_split: [_parse_file_name(root)[1]]}
    dataset_name = root.resolve().name
    if (root / "state.json").is_file():
        return {default_split: [DataFile(root, dataset_name)]}
    if (root / "dataset_dict.json").is_file():
        saved = [path.parent for path in sorted(root.glob("*/state.json"))]
        return {normalize_split_name(path.name): [DataFile(path, dataset_name)] for path in saved}

    splits = defaultdict(list)
    subdirectories = [path for path in sorted(root.iterdir()) if path.is_dir()]
    config_directories = [root / "all"] if (root / "all").is_dir() else subdirectories
    for path in _list_data_files(root, *config_directories):
        if match := _SHARD_NAME.fullmatch(path.name):
            subject = infer_subject(path.relative_to(root), dataset_name)
            split = "test" if match[1] == "data" else match[1]  # `save_to_disk` names no split
            splits[normalize_split_name(split)].append(DataFile(path, subject))
    for files in splits.values():
        _validate_shard_counts(files)
    if not splits:
        named_for_split = [
            path for path in subdirectories if re.fullmatch(_ANY_SPLIT, path.name, re.IGNORECASE)
        ]
        for path in _list_data_files(*named_for_split):
            splits[normalize_split_name(path.parent.name)].append(_parse_file_name(path)[1])
    if "test" not in splits:
        paths = [path for path in _list_data_files(root) if not _SHARD_NAME.fullmatch(path.name)]
        for split, file in _parse_file_names(paths):
            splits[split].append(file)
    if not splits:
        for path in _list_data_files(*subdirectories):
            if split_name := parse_split_name(path.stem):
                splits[split_name].append(DataFile(path, path.parent.name))
    if not splits:
        raise EvaluationError(f"{root} holds no question files ({', '.join(SUFFIXES)}).")
    return dict(splits)


def find_unused_files(root: Path, splits: dict[str, list[DataFile]]) -> list[str]:
    """Return the tables up to two levels below `root` that belong to none of `splits`."""
    used_paths = {file.path for files in splits.values() for file in files}
    paths = (path.relative_to(root) for pattern in ("*", "*/*") for path in root.glob(pattern))
    return sorted(
        str(path)
        for path in paths
        if path.suffix.lower() in _TABLE_SUFFIXES
        and root / path not in used_paths
        and not _SHARD_NAME.fullmatch(path.name)  # it belongs to another config
        and not any(part.startswith(_IGNORED_PREFIXES) for part in path.parts)
        and path.name != "samples.jsonl"  # a run's output
    )


def infer_subject(relative_path: Path, dataset_name: str) -> str:
    """Return a file's subject. A shard's is its directory, or `dataset_name` if that is generic."""
    if not _SHARD_NAME.fullmatch(relative_path.name):
        return _parse_file_name(relative_path)[1].subject
    directory = relative_path.parent.name
    return dataset_name if re.fullmatch(f"|data|{_ANY_SPLIT}", directory) else directory


def validate_distinct_stems(files: list[DataFile]) -> None:
    """Reject two `files` that differ only in their suffix, such as law.csv and law.tsv."""
    first_paths: dict[Path, Path] = {}
    for path in (file.path for file in files):
        if (first_path := first_paths.setdefault(path.with_suffix(""), path)) != path:
            raise EvaluationError(
                f"{first_path} and {path.name} look like the same questions, which would count "
                "twice. Remove or rename one, or pass one of them as --data."
            )


def _list_data_files(*directories: Path) -> list[Path]:
    paths = []
    for directory in directories:
        tables = [
            path
            for path in directory.iterdir()
            if path.suffix.lower() in SUFFIXES and not path.name.startswith(_IGNORED_PREFIXES)
        ]
        paths += sorted(tables, key=lambda path: get_natural_sort_key(path.name))
    return paths


def _validate_shard_counts(files: list[DataFile]) -> None:
    totals_by_prefix = defaultdict(list)
    for path in (file.path for file in files):
        if match := _SHARD_NAME.fullmatch(path.name):
            totals_by_prefix[path.with_name(match[1])].append(int(match[2]))
    for prefix, totals in totals_by_prefix.items():
        if set(totals) != {len(totals)}:
            raise EvaluationError(
                f"{prefix}-* should be {' or '.join(map(str, sorted(set(totals))))} files by their "
                f"names, and is {len(totals)}. Fetch the missing files, and remove older ones."
            )


def _parse_file_names(paths: list[Path]) -> list[tuple[str, DataFile]]:
    """Return the split and the file for each of `paths`.

    dev_law.csv is a dev split if test_law.csv or test.csv is among `paths`, and else a subject.
    """
    candidates = {
        path: (str(parse_split_name(match[1])), _SPLIT_WORD.sub("", path.stem, 1).strip("_.- "))
        for path in paths
        if (match := _SPLIT_WORD.search(path.stem))
    }

    def parse_name(path: Path) -> tuple[str, DataFile]:
        if path in candidates and not _SPLIT_SUFFIX.fullmatch(path.stem):
            split, subject = candidates[path]
            if any(
                other_split != split and other_subject in (subject, "")
                for other_split, other_subject in candidates.values()
            ):
                return split, DataFile(path, subject or DEFAULT_SUBJECT)
        return _parse_file_name(path)

    return list(map(parse_name, paths))


def _parse_file_name(path: Path) -> tuple[str, DataFile]:
    """Return the split and the file for a name such as anatomy_dev.csv."""
    match = _SPLIT_SUFFIX.fullmatch(path.stem)
    if not match:
        return "test", DataFile(path, path.stem)
    return normalize_split_name(match[2]), DataFile(path, match[1] or DEFAULT_SUBJECT)
