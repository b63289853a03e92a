"""How models delimit their reasoning. Prompts, stop strings, `--think` and graders all use this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class ReasoningFormat:
    name: str
    start_marker: str  # the reasoning starts after this
    end_marker: str  # the answer starts after this
    template_marker: str  # identifies the format in a chat template's source
    # Matches the source of a template whose model opens a block without being prompted to.
    auto_start_template_pattern: str = ""
    # For a format of channels: it ends one channel and not the turn, and `turn_header` follows it.
    channel_end: str = ""
    turn_header: str = ""
    # After `start_marker`, and around `end_marker`.
    marker_whitespace: tuple[str, str, str] = ("", "", "")
    enable_kwargs: Mapping[str, object] = field(default_factory=dict)  # chat template variables
    disable_kwargs: Mapping[str, object] = field(default_factory=dict)
    other_start_markers: tuple[str, ...] = ()  # of further channels that do not hold the answer
    end_tokens: tuple[str, ...] = ()  # of a turn, in addition to those that the model declares

    @property
    def prefix(self) -> str:
        """The text that makes a model reason."""
        return self.start_marker + self.marker_whitespace[0]

    @property
    def suffix(self) -> str:
        """The text between the reasoning and the answer."""
        end_marker = self.channel_end + self.turn_header + self.end_marker
        return self.marker_whitespace[1] + end_marker + self.marker_whitespace[2]

    @property
    def empty_block(self) -> str:
        """The text that makes a model answer without reasoning."""
        return self.end_marker if self.channel_end else self.prefix + self.suffix

    @property
    def stop_string(self) -> str:
        """The first text that a model writes after its reasoning."""
        return self.channel_end or self.end_marker


THINK_TAGS = ReasoningFormat(
    "think",
    "<think>",
    "</think>",
    template_marker="think>",
    # Phi-4-mini-reasoning, and the DeepSeek-R1 templates that only strip earlier reasoning.
    auto_start_template_pattern=r"Phi, an AI math expert|(?s:<\uff5cAssistant\uff5c>.*</think>)",
    marker_whitespace=("\n", "\n", "\n\n"),
    enable_kwargs={"enable_thinking": True, "thinking": True},
    disable_kwargs={"enable_thinking": False, "thinking": False},
)
REASONING_FORMATS = (
    ReasoningFormat(
        "harmony",
        "<|channel|>analysis<|message|>",
        "<|channel|>final<|message|>",
        template_marker="<|channel|>",
        channel_end="<|end|>",
        turn_header="<|start|>assistant",
        other_start_markers=("<|channel|>commentary",),
        end_tokens=("<|return|>", "<|call|>"),
    ),
    ReasoningFormat(
        "muse",
        " to=self<|message|>",
        " to=user<|message|>",
        template_marker="to=self",
        channel_end="<|eom|>",
        turn_header="<|start|>assistant",
        end_tokens=("<|eot|>",),
    ),
    ReasoningFormat(
        "inkling",
        "<|content_thinking|>",
        "<|content_text|>",
        template_marker="<|content_thinking|>",
        channel_end="<|end_message|>",
        turn_header="<|message_model|>",
        disable_kwargs={"reasoning_effort": "none"},
        end_tokens=("<|content_model_end_sampling|>",),
    ),
    ReasoningFormat(
        "gemma",
        "<|channel>thought",
        "<channel|>",
        template_marker="<channel|>",
        marker_whitespace=("\n", "\n", ""),
        enable_kwargs={"enable_thinking": True},
        disable_kwargs={"enable_thinking": False},
    ),
    ReasoningFormat(
        "mistral",
        "[THINK]",
        "[/THINK]",
        template_marker="[THINK]",
        auto_start_template_pattern=r"\[THINK\]",
        enable_kwargs={"reasoning_effort": "high"},
        disable_kwargs={"reasoning_effort": "none"},
    ),
    ReasoningFormat("seed", "<seed:think>", "</seed:think>", template_marker="<seed:think>"),
    THINK_TAGS,
)
_END_MARKERS = (
    "</thinking>",  # which prompts ask for
    "assistantfinal",  # harmony's, decoded without special tokens
    "<|channel|>final",  # with a constraint in its header
    *(item.end_marker for item in REASONING_FORMATS),
)
# Every marker contains one of these, and they are far faster to search for.
_MARKER_HINTS = {
    "<" if "<" in marker else marker
    for item in REASONING_FORMATS
    for marker in (item.start_marker, *item.other_start_markers, *_END_MARKERS)
}


class AnswerSpan(NamedTuple):
    start: int
    end: int
    unclosed_format: ReasoningFormat | None  # of a block that starts at `end` and never closes


def find_answer_span(text: str, open_reasoning_format: ReasoningFormat | None = None) -> AnswerSpan:
    """Locate the answer in `text`, whose prompt may have opened `open_reasoning_format`."""
    start = 0
    if not (open_reasoning_format or any(map(text.__contains__, _MARKER_HINTS))):
        return AnswerSpan(0, len(text), None)
    for end_marker in reversed(
        _END_MARKERS
    ):  # the most common first, to shorten the other searches
        index = text.rfind(end_marker, start)
        if (
            index >= 0 and not text[index + len(end_marker) :].strip()
        ):  # it may be a stray repetition
            index = earlier if (earlier := text.rfind(end_marker, start, index)) >= 0 else index
        if index >= 0:
            start = index + len(end_marker)
    if open_reasoning_format and not start:
        return AnswerSpan(0, 0, open_reasoning_format)
    answer = text[start:]
    for item in REASONING_FORMATS:
        markers = (item.start_marker, *item.other_start_markers)
        if indices := [text.find(marker, start) for marker in markers if marker in answer]:
            return AnswerSpan(start, min(indices), item)
    return AnswerSpan(start, len(text), None)


def is_truncated_in_reasoning(
    text: str, open_reasoning_format: ReasoningFormat | None = None
) -> bool:
    start, end, unclosed_format = find_answer_span(text, open_reasoning_format)
    return unclosed_format is not None and not text[start:end].strip()


def find_open_format(prompt: str) -> ReasoningFormat | None:
    """Return the format of the block that `prompt` opens at its end."""
    ending = prompt.rstrip()
    return next((item for item in REASONING_FORMATS if ending.endswith(item.start_marker)), None)


def closes_unopened_block(text: str) -> bool:
    """Return whether `text` closes a block that it did not open, so its prompt must have."""
    return any(
        item.end_marker in text and item.start_marker not in text
        for item in reversed(REASONING_FORMATS)
        if not item.channel_end
    )
