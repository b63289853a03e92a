"""Render the text before an answer: plain or in a chat template, with or without reasoning."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

import jinja2
import jinja2.nodes

from rfs_dist.config import EvalConfig
from rfs_dist.errors import EvaluationError, UsageError, format_suggestion
from rfs_dist.prompts.builder import FewShotPrefix
from rfs_dist.prompts.templates import PromptTemplate
from rfs_dist.reasoning import (
    REASONING_FORMATS,
    THINK_TAGS,
    ReasoningFormat,
    find_answer_span,
    find_open_format,
)
from rfs_dist.tokenizer import PROBE_MESSAGE, Message, Tokenizer

ANSWER_PREFIX = "Answer:"  # the end of a stem
# For a model without a reasoning format, --think replaces `ANSWER_PREFIX` with one of these.
PLAIN_REASONING_INSTRUCTION = "Reasoning: Let's think step by step."
CHAT_REASONING_INSTRUCTION = f'Think step by step, then write "{ANSWER_PREFIX}" and your answer.'

_PROBE_MESSAGES = [{"role": "user", "content": PROBE_MESSAGE}]


class ChatRenderer:
    """Applies a model's chat template, with its reasoning block open or closed.

    `reasoning_format` is None unless the template or the vocabulary reveals one.
    """

    def __init__(self, tokenizer: Tokenizer, config: EvalConfig) -> None:
        if tokenizer.chat_template is None:
            raise EvaluationError("This model's tokenizer has no chat template. Use --no_chat.")
        self._template, source = tokenizer.chat_template, tokenizer.chat_template_source
        self._variables: dict[str, object] = json.loads(config.chat_template_kwargs or "{}")
        _validate_variables(self._variables, source)
        self._validate_system_role(config)

        self.reasoning_format = _detect_reasoning_format(tokenizer)
        # Without a known format, a template may still have the most common switch.
        reasoning_format = self._format_or_default = self.reasoning_format or THINK_TAGS
        enable_kwargs, disable_kwargs = map(
            self._filter_toggle_kwargs,
            (reasoning_format.enable_kwargs, reasoning_format.disable_kwargs),
        )
        texts = [
            self._template(_PROBE_MESSAGES, self._variables | toggle_kwargs)
            for toggle_kwargs in (enable_kwargs, disable_kwargs)
        ]
        self._has_reasoning_toggle = texts[0] != texts[1]
        # Where the switch writes a closed block, a system message can still override it.
        self._needs_end_marker = (
            bool(reasoning_format.channel_end)
            or reasoning_format.end_marker in texts[1].partition(PROBE_MESSAGE)[2]
        )
        # Many models that never reason have think tags in their vocabulary and their template.
        self._is_reasoning_model = bool(
            self._has_reasoning_toggle
            or reasoning_format.channel_end
            or texts[1]
            .rstrip()
            .endswith((reasoning_format.start_marker, reasoning_format.end_marker))
            or (
                reasoning_format.auto_start_template_pattern
                and re.search(reasoning_format.auto_start_template_pattern, source)
            )
        )
        self._inserts_empty_block = self._is_reasoning_model or bool(config.think)

        self._reasoning_disabled_kwargs = self._variables | disable_kwargs
        user_toggle_kwargs = {
            name: self._variables[name]
            for name in enable_kwargs | disable_kwargs
            if name in self._variables
        }
        is_overridden = any(config.think) and not user_toggle_kwargs.items().isdisjoint(
            disable_kwargs.items()
        )
        self._reasoning_enabled_kwargs = self._variables | (
            {} if user_toggle_kwargs and not is_overridden else enable_kwargs
        )

    def render_default(self, messages: list[Message]) -> str:
        return self._template(messages, self._variables)

    def render_with_reasoning(self, messages: list[Message]) -> str:
        """Return a prompt after which the model may reason."""
        return self._template(messages, self._reasoning_enabled_kwargs)

    def render_without_reasoning(self, messages: list[Message]) -> str:
        """Return a prompt after which the answer starts."""
        text = self._template(messages, self._reasoning_disabled_kwargs)
        if open_reasoning_format := find_open_format(text):
            return (
                text.rstrip().removesuffix(open_reasoning_format.start_marker)
                + open_reasoning_format.empty_block
            )
        if self.reasoning_format is None or not self._inserts_empty_block:
            return text
        is_reasoning_disabled = self._has_reasoning_toggle and not self._needs_end_marker
        is_closed = is_reasoning_disabled or text.rstrip().endswith(
            self.reasoning_format.end_marker
        )
        return text if is_closed else text + self.reasoning_format.empty_block

    def render_open_reasoning_block(
        self, messages: list[Message], reasoning: str | None = None
    ) -> str:
        """Return a prompt that ends in an open reasoning block, or after `reasoning` if set."""
        text, start_marker = (
            self.render_with_reasoning(messages),
            self._format_or_default.start_marker,
        )
        if text.rstrip().endswith(self._format_or_default.end_marker):  # the template has no switch
            text = text.rstrip().removesuffix(self._format_or_default.end_marker)
            text = text.rstrip().removesuffix(start_marker) if find_open_format(text) else text
        if self._is_reasoning_model and not find_open_format(text):
            text += self._format_or_default.prefix
        if reasoning is None:
            return text
        if (
            not find_open_format(text) and start_marker not in reasoning
        ):  # the model did not open one
            text += self._format_or_default.prefix
        return text + reasoning.rstrip() + self._format_or_default.suffix

    def _filter_toggle_kwargs(self, toggle_kwargs: Mapping[str, object]) -> dict[str, object]:
        """Return `toggle_kwargs`, or an empty dict if the template rejects its values."""
        with suppress(EvaluationError):
            self._template(_PROBE_MESSAGES, self._variables | dict(toggle_kwargs))
            return dict(toggle_kwargs)
        return {}

    def _validate_system_role(self, config: EvalConfig) -> None:
        messages = [{"role": "system", "content": "<the system>"}, *_PROBE_MESSAGES]
        if config.system and "<the system>" not in self.render_default(messages):
            raise EvaluationError(
                "This model's chat template has no place for a system message. Drop --system, or "
                "use --no_chat, which puts the text before the prompt."
            )


class PromptRenderer:
    """Joins a few-shot prefix and a stem into the context that the model continues."""

    def __init__(self, tokenizer: Tokenizer, template: PromptTemplate, config: EvalConfig) -> None:
        self.chat = ChatRenderer(tokenizer, config) if config.uses_chat else None
        self.reasoning_format = self.chat.reasoning_format if self.chat else None
        self._template = template
        self.render_plain_prefix = cache(
            lambda prefix: FewShotPrefix.format_text(prefix, template.separator)
        )

    @property
    def reasoning_stop_strings(self) -> tuple[str, ...]:
        return (
            (self.reasoning_format.stop_string,)
            if self.reasoning_format
            else (ANSWER_PREFIX, "\nQuestion:")
        )

    def render_answer_context(
        self, prefix: FewShotPrefix, stem: str, reasoning_text: str | None = None
    ) -> str:
        """Return the context of the answer, which includes `reasoning_text` if it is set."""
        if reasoning_text is not None:
            return self._render_reasoning(prefix, stem, reasoning_text)
        if self.chat is None:
            return self.render_plain_prefix(prefix) + stem
        render = {
            "closed": self.chat.render_without_reasoning,
            "open": self.chat.render_with_reasoning,
            "default": self.chat.render_default,
        }[self._template.reasoning_mode]
        return render(_build_messages(prefix, stem))

    def render_reasoning_context(self, prefix: FewShotPrefix, stem: str) -> str:
        """Return the context from which --think generates the reasoning."""
        return self._render_reasoning(prefix, stem, None)

    def get_separator(self, has_reasoning: bool) -> str:
        """Return the text between the context and an answer. A new chat turn needs none."""
        follows_answer_prefix = not self.chat or (has_reasoning and not self.reasoning_format)
        return self._template.separator if follows_answer_prefix else ""

    def render_turn_suffix(self) -> str:
        """Return the text that the chat template writes after an assistant message."""
        if self.chat is None:
            return ""
        placeholder = "<the reply>"
        messages = _build_messages(FewShotPrefix("", (("Hello", placeholder),)), "Hello")
        return self.chat.render_without_reasoning(messages).partition(placeholder)[2]

    def _render_reasoning(
        self, prefix: FewShotPrefix, stem: str, reasoning_text: str | None
    ) -> str:
        """Return the context of the reasoning, or of the answer if `reasoning_text` is set."""
        if self.chat and self.reasoning_format:
            return self.chat.render_open_reasoning_block(
                _build_messages(prefix, stem), reasoning_text
            )
        stem = stem.removesuffix(ANSWER_PREFIX)
        if self.chat:
            messages = _build_messages(prefix, stem + CHAT_REASONING_INSTRUCTION)
            text = self.chat.render_without_reasoning(messages)
        else:
            text = self.render_plain_prefix(prefix) + stem + PLAIN_REASONING_INSTRUCTION
        if reasoning_text is None:
            return text
        # A model can open a reasoning block even if its tokenizer reveals no format.
        unclosed_format = find_answer_span(reasoning_text).unclosed_format
        closing = unclosed_format.suffix if unclosed_format else "\n"
        return text + reasoning_text.rstrip() + closing + ANSWER_PREFIX


def _build_messages(prefix: FewShotPrefix, stem: str) -> list[Message]:
    turns = [("system", prefix.header)] if prefix.header else []
    for shot_stem, shot_answer in prefix.shots:
        turns += [("user", shot_stem), ("assistant", shot_answer)]
    return [{"role": role, "content": content} for role, content in [*turns, ("user", stem)]]


def _detect_reasoning_format(tokenizer: Tokenizer) -> ReasoningFormat | None:
    source, backend = tokenizer.chat_template_source, tokenizer.backend_tokenizer
    for item in REASONING_FORMATS:
        if item.template_marker in source:
            return item
    for item in REASONING_FORMATS:
        in_vocabulary = backend and backend.token_to_id(item.start_marker) is not None
        if in_vocabulary or (
            item.auto_start_template_pattern and re.search(item.auto_start_template_pattern, source)
        ):
            return item
    return None


def _validate_variables(variables: Mapping[str, object], source: str) -> None:
    """Reject `variables` that the template `source` never reads, since they have no effect."""
    if not variables:
        return
    # Only transformers' Jinja environment defines the `generation` tag.
    source = re.sub(r"\{%-? *(?:end)?generation *-?%\}", "", source)
    tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
    names = {node.name for node in tree.find_all(jinja2.nodes.Name)}
    for name in variables.keys() & THINK_TAGS.enable_kwargs.keys():
        if isinstance(variables[name], str):  # "false" is true in a template
            raise UsageError(
                f"--chat_template_kwargs takes true or false for {name!r}, without quotes."
            )
    for name in variables.keys() - names:
        raise UsageError(
            f"--chat_template_kwargs sets {name!r}, which this model's chat template does not "
            f"use.{format_suggestion(name, sorted(names))}"
        )
