"""Questions as text, before any chat template or tokenizer."""

from typing import NamedTuple

from rfs_dist.config import EvalConfig
from rfs_dist.data.dataset import Dataset
from rfs_dist.data.example import LETTERS, Example, Subset
from rfs_dist.prompts.choice_order import cyclic_orders, draw_choice_order
from rfs_dist.prompts.templates import Protocol


class FewShotPrefix(NamedTuple):
    """What all questions of a subject start with."""

    header: str
    shots: tuple[tuple[str, str], ...]  # (stem, gold answer)

    def as_text(self, separator: str) -> str:
        return self.header + "".join(f"{stem}{separator}{gold}\n\n" for stem, gold in self.shots)


class Order(NamedTuple):
    """A question with its choices in one order."""

    stem: str
    answers: tuple[str, ...]


class Prompt(NamedTuple):
    question: Example
    preamble: FewShotPrefix
    orders: tuple[Order, ...]  # one, unless the choices are rotated or shuffled for each sample
    thought: str | None = None  # the model's own, to be read before the answers
    # Where each sample is generated from its own order: the indices of that order's choices.
    choice_orders: tuple[tuple[int, ...], ...] = ()


def build_prompts(data: Dataset, protocol: Protocol, settings: EvalConfig) -> list[Prompt]:
    prompt_template, generation_template = protocol.prompt_template, protocol.generation_template

    def order(text: str, choices: tuple[str, ...]) -> Order:
        answers = map(prompt_template.answer, LETTERS[: len(choices)], choices, strict=True)
        return Order(prompt_template.stem(text, choices), tuple(answers))

    def shot(question: Example) -> tuple[str, str]:
        stem, answers = order(question.text, question.choices)
        return stem, generation_template.worked(question) if generation_template else answers[
            int(question.gold)
        ]

    def header(subset: Subset) -> str:
        own = prompt_template.header.format(subject=subset.subject.replace("_", " "))
        if settings.system is None:
            return own
        stands_alone = settings.uses_chat and not own  # the system turn, and nothing after it
        return settings.system if stands_alone else f"{settings.system}\n\n{own}"

    def build_prompt(question: Example) -> Prompt:
        preamble, choice_orders = preambles[question.subset], []
        if (conversation := question.conversation) is not None:
            system = "\n\n".join(filter(None, [preamble.header.strip(), conversation.system]))
            system += "\n\n" if system and not settings.uses_chat else ""
            preamble = FewShotPrefix(system, preamble.shots + conversation.turns)
        arranged = cyclic_orders(question.choices) if settings.rotate else [question.choices]
        if generation_template and settings.shuffle_choices and settings.repeats > 1:
            later = (
                draw_choice_order(question, settings.seed, n) for n in range(1, settings.repeats)
            )
            choice_orders = [tuple(range(len(question.choices))), *later]
            arranged = [tuple(question.choices[i] for i in indices) for indices in choice_orders]
        orders = tuple([order(question.text, choices) for choices in arranged])
        return Prompt(question, preamble, orders, None, tuple(choice_orders))

    preambles = {
        subset: FewShotPrefix(header(subset), tuple(map(shot, data.shots.get(subset, ()))))
        for subset in data.subsets
    }
    return list(map(build_prompt, data.questions))
