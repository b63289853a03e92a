"""Format the lines that describe a run: the start line, and the headline with its accuracy."""

import re
from collections import Counter
from collections.abc import Sequence

from rfs_dist.metrics.diagnostics import is_imported_run
from rfs_dist.prompts.templates import PROTOCOLS
from rfs_dist.records import DeviceRecord, Result, RunSpec
from rfs_dist.tasks.registry import TASKS
from rfs_dist.text import format_correct_count, format_count, truncate_for_display

MAX_NAME_LIST_WIDTH = 60  # a longer list of names is given as its length


def format_start_line(
    spec: RunSpec, example_count: int, resumed_count: int, devices: Sequence[DeviceRecord]
) -> str:
    rank_counts = Counter(device["name"] for device in devices)
    hardware = " and ".join(
        f"{format_count(count, 'rank')} ({name})" for name, count in rank_counts.items()
    )
    if (host_count := len({device["host"] for device in devices})) > 1:
        hardware += f" across {host_count} machines"
    name = truncate_for_display(spec.model["name"], MAX_NAME_LIST_WIDTH)
    lines = [
        f"{name}{_format_commits(spec.model['source'])} in {spec.model['dtype']} on {hardware}: "
        f"{format_count(example_count, 'question')} of {describe_dataset(spec, with_commit=True)} "
        f"({describe_method(spec)})"
    ]
    unused = {"Columns": spec.data["unused_columns"], "Files": spec.data["unused_files"]}
    lines += [
        f"{kind} not used: {truncate_for_display(', '.join(names), 200)}."
        for kind, names in unused.items()
        if names
    ]
    if resumed_count:
        lines.append(f"Continuing a run of which {resumed_count:,} are finished.")
    return "\n".join(lines)


def format_headline(result: Result) -> str:
    """Return one unwrapped line, so that it can be copied and searched for."""
    return (
        f"{describe_dataset(result)} ({describe_method(result)}): accuracy "
        f"{format_correct_count(result.num_correct, result.num_examples)} = "
        f"{result.accuracy:.2%} in "
        f"{result.timing['scoring_seconds']:.1f}s"
    )


def describe_dataset(spec: RunSpec, with_commit: bool = False) -> str:
    data, settings = spec.data, spec.settings
    parts = [
        truncate_for_display(data["title"], MAX_NAME_LIST_WIDTH)
        + _format_commits(data["source"]) * with_commit
    ]
    if data["configs"]:
        parts.append(_describe_configs(spec))
    if spec.split.lower() != "test":
        parts.append(f"{truncate_for_display(spec.split, MAX_NAME_LIST_WIDTH)} split")
    if data["subjects"] != [data["task"]]:  # a task's only subject says nothing more
        parts.append(_describe_subjects(spec))
    if settings["limit"]:
        parts.append(f"first {settings['limit']:,}{' of each' * (len(data['subjects']) > 1)}")
    if data["num_drawn_from"]:
        parts.append(
            f"random {settings['random_sample']:,} of {data['num_drawn_from']:,} with seed "
            f"{settings['seed']}"
        )
    if data["num_subjects_scored"] < len(data["subjects"]):
        parts.append(f"reaching {format_count(data['num_subjects_scored'], 'subject')}")
    return ", ".join(dict.fromkeys(parts))  # a file's one subject has the file's name


def describe_method(spec: RunSpec) -> str:
    settings, context_length = spec.settings, spec.model["context_length"]
    grader_parts = [f"graded by {spec.grader['name']}"] if spec.grader else []
    if is_imported_run(settings):
        return ", ".join(["imported completions", *grader_parts])

    def describe_limit(token_count: int) -> str:
        if token_count < context_length:
            return f"up to {token_count:,} tokens"
        return f"up to the end of a {context_length:,}-token context"

    protocol = PROTOCOLS.get(settings["protocol"])  # a later release may have more
    parts = [protocol.title if protocol else settings["protocol"], f"{settings['shots']}-shot"]
    parts.append("chat" if settings["chat"] else "no chat")
    parts += ["system message"] * bool(settings["system"])
    if budget := max(settings["think"], default=None):
        parts.append(f"thinking for {describe_limit(budget)}")
    parts += ["no thinking"] * (budget == 0)
    if settings["max_new_tokens"]:
        parts.append(describe_limit(settings["max_new_tokens"]))
    if settings["temperature"]:
        parts.append(f"temperature {settings['temperature']:g}")
        parts += [f"top-p {settings['top_p']:g}"] * (settings["top_p"] < 1)
        parts += [f"top-k {settings['top_k']}"] * bool(settings["top_k"])
        parts += [f"pass@1 of {settings['repeats']} samples"] * (settings["repeats"] > 1)
    parts += ["shuffled choices"] * bool(settings["shuffle_choices"])
    return ", ".join(parts + grader_parts * bool(settings["grader"]))


def get_config_noun(spec: RunSpec) -> str:
    task = TASKS.get(spec.data["task"])
    return "language" if task and task.is_multilingual else "config"


def _describe_configs(spec: RunSpec) -> str:
    selected, available_count, noun = (
        spec.data["configs"],
        spec.data["num_configs_offered"],
        get_config_noun(spec),
    )
    names = _join_if_short(selected)
    if noun == "language":
        return names or format_count(len(selected), noun)
    if available_count in (None, len(selected)):
        return f"all {format_count(len(selected), noun)}"
    return f"{len(selected)} of {available_count} configs" + (f" ({names})" if names else "")


def _describe_subjects(spec: RunSpec) -> str:
    selected, available_count = spec.data["subjects"], spec.data["num_subjects_offered"]
    if len(selected) == 1:
        return truncate_for_display(selected[0], MAX_NAME_LIST_WIDTH) + " only" * (
            available_count not in (None, 1)
        )
    if len(selected) == available_count:
        return f"all {available_count} subjects"
    count = (
        f"{len(selected)} of {available_count} subjects"
        if available_count
        else f"{len(selected)} subjects"
    )
    requested_names = _join_if_short([name for name in spec.settings["subsets"] if name != "all"])
    return f"{count} ({requested_names})" if requested_names else count


def _join_if_short(names: Sequence[str]) -> str:
    text = ", ".join(names)
    return (
        truncate_for_display(text, MAX_NAME_LIST_WIDTH) if len(text) <= MAX_NAME_LIST_WIDTH else ""
    )


def _format_commits(source: str) -> str:
    return "".join(f"@{commit[:7]}" for commit in re.findall(r"@([0-9a-f]{40})\b", source))
