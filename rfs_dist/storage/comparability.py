"""Find the differences in settings that make two runs' accuracies incomparable."""

import json
from typing import cast

from rfs_dist.config import GENERATION_SETTING_NAMES, PROMPT_SETTING_NAMES
from rfs_dist.errors import IncomparableRunError
from rfs_dist.records import Result, RunSpec
from rfs_dist.storage.run_files import RunEntry, load_result

# The keys of `find_differing_settings` that change a model's input or sampling.
INPUT_AFFECTING_KEYS = {*PROMPT_SETTING_NAMES, *GENERATION_SETTING_NAMES} - {"repeats"}
INPUT_AFFECTING_KEYS |= {"preamble", "prompt", "rendering"}
# The settings that are equal in all runs of a sweep. The exceptions are compared by their effect.
SWEEP_SETTINGS = [
    name
    for name in (*PROMPT_SETTING_NAMES, "rotate", *GENERATION_SETTING_NAMES)
    if name not in ("bos", "protocol", "split", "shuffle_choices")
]

SettingValue = str | float | bool | None
SettingDifferences = dict[str, tuple[SettingValue, SettingValue]]  # the values in runs A and B


def find_differing_settings(a: Result, b: Result) -> SettingDifferences:
    """Return everything besides the weights that could explain a difference in accuracy."""
    values_a, values_b = _get_compared_values(a), _get_compared_values(b)
    differences = {
        name: (value, values_b[name]) for name, value in values_a.items() if value != values_b[name]
    }
    # The tokenizer's fingerprint covers the BOS token, so if it is equal, --bos had no effect.
    if "tokenizer" in differences and a.settings["bos"] != b.settings["bos"]:
        differences["bos"] = (a.settings["bos"], b.settings["bos"])
    if (
        INPUT_AFFECTING_KEYS & differences.keys()
    ):  # these would also explain the two differences below
        return differences
    releases = a.versions["rfs_dist"], b.versions["rfs_dist"]
    if prefix_hashes := _find_differing_prefix_hashes(a, b):
        differences["preamble"] = prefix_hashes
    elif releases[0] != releases[1] and _is_rendered_differently(a, b):
        differences["rendering"] = releases
    return differences


def find_prompt_differences(a: Result, b: Result) -> SettingDifferences:
    differences = find_differing_settings(a, b)
    return {name: values for name, values in differences.items() if name in INPUT_AFFECTING_KEYS}


def validate_sweep_compatibility(entry: RunEntry, spec: RunSpec) -> None:
    """Raise `IncomparableRunError` unless the run `spec` can join the sweep that has `entry`."""
    if (header := entry.header) is None:
        return
    requested, saved = dict(spec.settings), entry.settings
    differences = [name for name in SWEEP_SETTINGS if saved and saved.get(name) != requested[name]]
    has_same_tokenizer = header.identity["tokenizer"] == spec.model["tokenizer_fingerprint"]
    if saved and saved["bos"] != requested["bos"] and not has_same_tokenizer:
        differences.append("bos")
    if header.identity["protocol"] != requested["protocol"]:
        differences.append("protocol")
    if header.identity["questions"] != spec.data["fingerprint"]:
        differences.append("questions")
    prefix_hashes = entry.get_summary_section("data").get("preambles")
    if not differences and prefix_hashes and prefix_hashes != spec.data["preambles"]:
        differences.append("the questions used as shots")
    if (
        not differences
        and saved
        and header.is_legacy
        and _is_rendered_differently(load_result(entry.directory), spec)
    ):
        differences.append("how its release applied the chat template or ended a reply")
    if differences:
        raise IncomparableRunError(
            f"{entry.directory} holds a run that differs in: {', '.join(differences)}. A sweep's "
            "runs must be comparable, so choose another --output."
        )


def _get_compared_values(result: Result) -> dict[str, SettingValue]:
    settings = result.settings
    kwargs = settings["chat_template_kwargs"]
    return {
        "protocol": settings["protocol"],
        "shots": settings["shots"],
        "chat": settings["chat"],
        "system": settings["system"],
        "split": settings["split"],
        **{name: cast(SettingValue, settings.get(name)) for name in GENERATION_SETTING_NAMES},
        "think": max(settings["think"], default=None),  # `accuracy` is that of the largest budget
        "prompt": result.data["prompt"],
        "chat_template_kwargs": json.dumps(kwargs, sort_keys=True) if kwargs else None,
        "shuffle_choices": bool(settings["shuffle_choices"]),
        "dtype": result.model["dtype"],
        "quantization": result.model["quantization"],
        "context_length": result.model["context_length"],
        "tokenizer": result.model["tokenizer_fingerprint"][:8],
    }


def _find_differing_prefix_hashes(a: Result, b: Result) -> tuple[str, str] | None:
    """Return the hashes of the first subset whose few-shot prefix differs between the runs."""
    hashes_a, hashes_b = a.data["preambles"], b.data["preambles"]
    if len(hashes_a) == len(hashes_b) == 1:  # single subsets are paired regardless of their names
        hash_pairs = list(zip(hashes_a.values(), hashes_b.values(), strict=True))
    else:
        hash_pairs = [(hashes_a[name], hashes_b[name]) for name in hashes_a if name in hashes_b]
    return next((pair for pair in hash_pairs if pair[0] != pair[1]), None)


def _is_rendered_differently(a: RunSpec, b: RunSpec) -> bool:
    """Return whether equal tokenizers and settings gave different prompts or stop conditions."""
    if not (a.identity and b.identity) or a.identity["tokenizer"] != b.identity["tokenizer"]:
        return False
    has_same_texts = a.data["prompts_fingerprint"] == b.data["prompts_fingerprint"]
    has_same_sampling = a.data["prompt"] == b.data["prompt"] and all(
        a.settings.get(name) == b.settings.get(name) for name in (*GENERATION_SETTING_NAMES, "seed")
    )
    return (has_same_texts and a.identity["prompts"] != b.identity["prompts"]) or (
        has_same_sampling and a.identity.get("generation") != b.identity.get("generation")
    )
