"""Dry runs, which score nothing: --download_only and --show_prompt."""

from typing import Any

from rfs_dist.backends import BackendInfo
from rfs_dist.config import EvalConfig
from rfs_dist.evaluation.solvers import build_solver
from rfs_dist.models.loader import apply_chat_default, build_live_checkpoint, get_model_loader
from rfs_dist.prompts.builder import Prompt, build_prompts
from rfs_dist.prompts.encoder import EncodedChoices
from rfs_dist.prompts.generation import EncodedPrompt
from rfs_dist.requests import LogprobRequest
from rfs_dist.tasks.registry import select_tasks
from rfs_dist.tasks.resolution import resolve_task
from rfs_dist.text import escape_control_characters, find_common_prefix
from rfs_dist.tokenizer import Tokenizer


def download_inputs(config: EvalConfig) -> list[str]:
    """Fetch every data set and model that `config` needs, and return their sources."""
    loaders = {name: get_model_loader(name, config) for name in config.model or [None]}
    datasets = [resolve_task(task, config).dataset for task in select_tasks(config)]
    checkpoints = [loader.find_checkpoint(name, config) for name, loader in loaders.items()]
    return [*(dataset.source for dataset in datasets), *(model.source for model in checkpoints)]


def format_first_prompts(config: EvalConfig, live_model: tuple[Any, Any] | None = None) -> str:
    """Return each task's first prompt, decoded from the tokens that the first model would get."""
    config = apply_chat_default(config, live_model)
    tasks = [resolve_task(task, config) for task in select_tasks(config)]
    if live_model:
        checkpoint = build_live_checkpoint(*live_model, config)
        tokenizer, context_length = checkpoint.tokenizer, checkpoint.context_length
    else:
        name = next(iter(config.model), None)
        tokenizer, context_length = get_model_loader(name, config).find_tokenizer(name, config)
    sections = []
    for task in tasks:
        prompt = build_prompts(task.dataset, task.protocol, task.config)[0]
        solver = build_solver(task, [prompt], BackendInfo(tokenizer, context_length))
        if generation_encoder := solver.generation_encoder:
            [encoded] = generation_encoder.encode_prompts([prompt])
            sections.append(_format_generation_prompt(encoded, tokenizer))
            prompt = prompt._replace(reasoning=" (its reasoning)")
        if not task.protocol.generation_template:
            sections.append(_format_choices(prompt, solver.encoder.encode([prompt]), tokenizer))
    return escape_control_characters("\n\n".join(sections))


def _format_choices(prompt: Prompt, encoded: EncodedChoices, tokenizer: Tokenizer) -> str:
    """Show the shared prefix, and then each choice's suffix with its scored tokens marked."""
    requests = encoded.requests[: len(prompt.example.choices)]
    texts = [_mark_scored_tokens(request, tokenizer) for request in requests]
    prefix = find_common_prefix([context for context, _ in texts])
    context_length = len(requests[0].token_ids) - requests[0].num_scored_tokens
    lines = [
        _format_heading(prompt, context_length, encoded.truncated[0]),
        prefix,
        "--- It goes on with each of these. Every [[token]] in brackets is scored. ---",
        *(context[len(prefix) :] + continuation for context, continuation in texts),
    ]
    return "\n".join(lines)


def _format_generation_prompt(encoded: EncodedPrompt, tokenizer: Tokenizer) -> str:
    stops = " or ".join(["an end token", *map(repr, encoded.stop.strings)])
    lines = [
        _format_heading(encoded.prompt, len(encoded.token_ids), encoded.truncated),
        tokenizer.decode(encoded.token_ids.tolist()),
        f"--- The model goes on for up to {encoded.max_tokens:,} tokens, or until {stops}. ---",
    ]
    return "\n".join(lines)


def _format_heading(prompt: Prompt, token_count: int, truncated: bool) -> str:
    example, note = prompt.example, " It is cut to the model's context." * truncated
    return f"--- {example.subset.name} question {example.index}, {token_count:,} tokens.{note} ---"


def _mark_scored_tokens(request: LogprobRequest, tokenizer: Tokenizer) -> tuple[str, str]:
    """Return the context of `request`, and its continuation with each token in brackets."""
    token_ids = request.token_ids.tolist()
    start = len(token_ids) - request.num_scored_tokens
    context = previous_text = tokenizer.decode(token_ids[:start])
    full_text, continuation = tokenizer.decode(token_ids), ""
    # A token alone can lose its space or be part of a character, so each is decoded in context.
    for end in range(start + 1, len(token_ids) + 1):
        if full_text.startswith(text := tokenizer.decode(token_ids[:end])):
            continuation += f"[[{text[len(previous_text) :].replace('\n', '\\n')}]]"
            previous_text = text
    return context, continuation
