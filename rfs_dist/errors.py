"""The exceptions that users see, and the hints in their messages."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

BOOK_FLAGS = {
    "checkpoint_path": "`--model FILE, with --which_model base or reasoning`",
    "dataset_size": "`--tasks math500 --limit N`",
}
LM_EVAL_FLAGS = {
    "num_fewshot": "`--shots N`",
    "batch_size": "not needed, as batches are sized by their tokens. `--max_memory` limits memory",
    "max_batch_size": "not needed. `--max_memory` limits memory",
    "model_args": "`--model NAME`, with `--dtype`, `--revision` or `--trust_remote_code`",
    "apply_chat_template": "`--chat`",
    "fewshot_as_multiturn": "always on with `--chat`",
    "system_instruction": "`--system TEXT`",
    "gen_kwargs": "`--temperature`, `--top_p`, `--top_k` and `--max_new_tokens`",
    "output_path": "`--output DIR`",
    "log_samples": "always on: see samples.jsonl",
    "use_cache": "always on: the same command continues a run",
    "write_out": "`--show_prompt`",
    "include_path": "`--data FILE`, for your own questions",
}
LM_EVAL_COMMAND_HINT = (
    "`rfs-dist lm-eval --model rfs_dist ...` takes all of lm-eval's flags and tasks."
)


class EvaluationError(Exception):
    """A problem that the user can fix. The message is one line and names the cause."""


class UsageError(EvaluationError):
    """The flags are invalid, regardless of the input files."""


class IncomparableRunError(EvaluationError):
    """A sweep's directory holds runs with other questions or prompts."""


class LostRankError(EvaluationError):
    """Another rank has exited, so even a sweep must stop."""


@contextmanager
def wrap_read_errors(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise EvaluationError(
            f"Cannot read {error.filename or path}: {error.strerror or summarize_error(error)}."
        ) from error


def build_missing_path_error(
    flag: str, value: str, other_names: Iterable[str] = ()
) -> EvaluationError:
    path = Path(value)
    candidates = [*(item.name for item in path.parent.glob("*")), *other_names]
    return EvaluationError(
        f"Unknown --{flag} {value!r}: no such file or directory."
        f"{format_suggestion(path.name, candidates)}"
    )


def build_file_changed_error(path: Path) -> EvaluationError:
    return EvaluationError(f"{path} changed while it was being read. Run again.")


def validate_choice(flag: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise UsageError(
            f"Unknown --{flag} {value!r}.{format_suggestion(str(value), choices)} "
            f"The choices are {', '.join(choices)}."
        )


def format_suggestion(word: str, candidates: Iterable[str]) -> str:
    """Return a sentence that names the `candidates` closest to `word`, or an empty string."""
    names = list(candidates)
    matches = difflib.get_close_matches(word, names, n=1, cutoff=0.8)
    matches = matches or [name for name in names if word in name][:4]
    matches = matches or difflib.get_close_matches(word, names, n=2)
    return f" Did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`, since a library's message can fill a page."""
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return re.sub(r"(?<=://)\S*@", "", lines[0]).rstrip(" .")[:300]  # a URL may hold a password


def validate_flag_name(name: str) -> None:
    if name in BOOK_FLAGS:
        raise UsageError(f"The book's `--{name}` is {BOOK_FLAGS[name]} here.")
    if name in LM_EVAL_FLAGS:
        raise UsageError(
            f"Here, lm-eval's `--{name}` is {LM_EVAL_FLAGS[name]}. {LM_EVAL_COMMAND_HINT}"
        )


def validate_limit(limit: object) -> None:
    if isinstance(limit, float) and 0 < limit < 1:
        raise UsageError(
            f"--limit counts the questions of each subject. For lm-eval's `--limit {limit:g}`, use "
            f"`--random_sample N`: that share of all of MMLU is {max(1, round(limit * 14042))}."
        )


def translate_lm_eval_task(task: str, subjects: dict[str, list[str]]) -> str | None:
    """Return the flags for lm-eval's `task`. `subjects` lists our tasks' subjects and groups."""
    if match := re.fullmatch(r"mmlu_pro_(\w+)", task):
        is_known = match[1] in subjects["mmlu_pro"]
        return f"--tasks mmlu_pro --subsets {match[1]} --protocol generate" if is_known else None
    if match := re.fullmatch(r"mmlu(?:_(\w+?))??(_continuation)?", task):
        subset, protocol = match[1] or "all", "cloze" if match[2] else "letter"
        if subset in ("all", *subjects["mmlu"]):
            return f"--tasks mmlu --subsets {subset} --protocol {protocol}"
    return None
