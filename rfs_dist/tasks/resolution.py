"""Resolve a task and a command's settings to a dataset, a protocol and complete settings."""

from dataclasses import dataclass, replace

from rfs_dist.config import GENERATION_DEFAULTS, EvalConfig
from rfs_dist.data.dataset import Dataset, load_dataset
from rfs_dist.errors import UsageError, validate_choice
from rfs_dist.grading.registry import COMPLETION_GRADERS, order_graders
from rfs_dist.prompts.builder import shuffle_choices
from rfs_dist.prompts.templates import (
    CHOICE_GENERATION_TEMPLATE,
    MATH_GENERATION_TEMPLATE,
    PROTOCOLS,
    EvalProtocol,
    GenerationDefaults,
    build_generation_protocol,
    format_verbatim_stem,
)
from rfs_dist.tasks import Task
from rfs_dist.tasks.registry import select_tasks


@dataclass(frozen=True)
class ResolvedTask:
    dataset: Dataset
    protocol: EvalProtocol
    config: EvalConfig  # with the task's defaults filled in
    graders: tuple[str, ...] = ()  # of generated answers; the first decides `accuracy`
    version: int = 1

    @property
    def needs_generation(self) -> bool:
        """Whether the model generates text: its answer, or reasoning before the choices."""
        return bool(self.protocol.generation_template) or any(self.config.think)


def resolve_task(task: Task, config: EvalConfig) -> ResolvedTask:
    # Validate the flags before any download. The data can still change the protocol below.
    protocol = select_protocol(task, config, task.data_source.has_choices)
    if config.grader:
        validate_choice("grader", config.grader, COMPLETION_GRADERS)
    if config.shots is None:
        config = replace(config, shots=protocol.defaults.shots)
    dataset = load_dataset(task, config)
    has_messages = any(example.conversation is not None for example in dataset.examples)
    protocol = select_protocol(task, config, dataset.has_choices, has_messages)
    graders: tuple[str, ...] = ()
    if protocol.generation_template:
        max_new_tokens = config.max_new_tokens or protocol.defaults.max_new_tokens
        config = replace(config, max_new_tokens=max_new_tokens)
        graders = order_graders(config.grader, protocol.graders)
    else:
        config = _reset_generation_settings(config)
    if has_messages and config.chat is None and config.which_model is None:
        config = replace(config, chat=True)
    if config.chat_template_kwargs and not config.uses_chat:
        raise UsageError("--chat_template_kwargs needs a chat template. Add --chat, or drop it.")
    should_shuffle = dataset.has_choices and (
        dataset.has_constant_target if config.shuffle_choices is None else config.shuffle_choices
    )
    if should_shuffle:
        dataset = _shuffle_all_choices(dataset, config.seed)
    config = replace(
        config, protocol=protocol.name, chat=config.uses_chat, shuffle_choices=should_shuffle
    )
    return ResolvedTask(dataset, protocol, config, graders, task.version)


def select_protocol(
    task: Task, config: EvalConfig, has_choices: bool = True, has_messages: bool = False
) -> EvalProtocol:
    """Return the protocol for `task`. `has_choices` and `has_messages` describe its examples."""
    name = config.protocol or (task.protocol if has_choices else "generate")
    validate_choice("protocol", name, PROTOCOLS)
    if name == "generate":
        protocol = _build_task_generation_protocol(task, config, has_choices, has_messages)
    elif has_choices:
        protocol = PROTOCOLS[name]
    else:
        raise UsageError(f"These questions have no choices for --protocol {name}. Drop it.")
    _validate_protocol_flags(protocol, config)
    return protocol


def _build_task_generation_protocol(
    task: Task, config: EvalConfig, has_choices: bool, has_messages: bool
) -> EvalProtocol:
    template = CHOICE_GENERATION_TEMPLATE if has_choices else MATH_GENERATION_TEMPLATE
    graders: tuple[str, ...] = ("last_letter",) if has_choices else ("math", "boxed")
    defaults = GenerationDefaults()
    if task.data_source.has_choices == has_choices:  # --data can hold the other kind of example
        template, graders = task.generation_template or template, task.graders or graders
        defaults = task.generation_defaults
    if has_messages:
        template = replace(
            template, name="messages", format_stem=format_verbatim_stem, few_shot_stop_strings=()
        )
    return build_generation_protocol(template, graders, defaults, not config.think)


def _validate_protocol_flags(protocol: EvalProtocol, config: EvalConfig) -> None:
    name, template = protocol.name, protocol.prompt_template
    if config.shots and template.answer_turn == "user":
        raise UsageError(f"--protocol {name} takes no --shots.")
    if config.think and template.answer_turn == "user":
        raise UsageError(f"--protocol {name} is the book's, token for token. Drop --think.")
    if any(config.think) and protocol.generation_template:
        raise UsageError(
            "--think scores choices after reasoning, and here the model writes its answer. Limit "
            "that with --max_new_tokens, or close its think block with --think 0."
        )
    if config.rotate and (protocol.generation_template or any(config.think)):
        raise UsageError("--rotate does not go with generated text. Drop it.")
    if config.rotate and not template.shows_choices:
        raise UsageError(
            f"--protocol {name} does not show the choices, so their order cannot matter. "
            "Drop --rotate."
        )


def _reset_generation_settings(config: EvalConfig) -> EvalConfig:
    """Reset the settings that scoring ignores. Setting one is an error if no task generates."""
    names = ["max_new_tokens"] if any(config.think) else list(GENERATION_DEFAULTS)
    defaults = {name: GENERATION_DEFAULTS[name] for name in names}
    defaults["grader"] = None
    ignored = [name for name in defaults if getattr(config, name) != defaults[name]]
    if ignored and not any(task.protocol == "generate" for task in select_tasks(config)):
        raise UsageError(
            f"--{ignored[0]} is for a model that writes its answer, and here choices are scored. "
            "Drop it, or add --protocol generate."
        )
    return replace(config, **defaults)


def _shuffle_all_choices(dataset: Dataset, seed: int) -> Dataset:
    # A shot with a worked solution keeps its order, since the solution may cite letters.
    shots = {
        subset: tuple(shot if shot.solution else shuffle_choices(shot, seed) for shot in items)
        for subset, items in dataset.shots.items()
    }
    examples = [shuffle_choices(example, seed) for example in dataset.examples]
    return replace(dataset, examples=examples, shots=shots)
