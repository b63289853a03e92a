"""A callback for transformers' Trainer, and so for TRL's trainers."""

from itertools import count
from pathlib import Path
from typing import Any, Unpack

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from rfs_dist.api import Flags, evaluate
from rfs_dist.config import EvalConfig
from rfs_dist.errors import UsageError
from rfs_dist.models.live import preserve_random_state, use_evaluation_mode
from rfs_dist.records import Result
from rfs_dist.tasks.registry import select_tasks
from rfs_dist.tasks.resolution import resolve_task


class EvaluationCallback(TrainerCallback):
    """Scores the model whenever the Trainer evaluates, or at an interval of `every` steps.

    `trainer.add_callback(EvaluationCallback(trainer, subsets="stem"))` logs `eval_mmlu_accuracy`
    and the other `Result.metrics`. `name` replaces `mmlu`; the other keywords are `evaluate`'s.
    """

    def __init__(
        self,
        trainer: Trainer,
        *,
        every: int | None = None,
        name: str | None = None,
        tokenizer: Any = None,
        tasks: str | list[str] | None = None,
        **flags: Unpack[Flags],
    ) -> None:
        self._trainer: Any = trainer
        self._interval_steps, self._flags = every, flags
        processor = tokenizer or trainer.processing_class
        self._tokenizer = getattr(processor, "tokenizer", processor)  # a processor has one
        config = EvalConfig.from_keywords(tasks=tasks, **flags)
        self._tasks, self._output = list(config.tasks), config.output
        self._metric_prefixes = _build_metric_prefixes(config, name)
        self.latest: dict[str, Result] = {}  # by name

        # Invalid arguments should fail now, and not after an hour of training.
        self._validate_schedule(trainer.args)
        if self._tokenizer is None:
            raise UsageError("Give the Trainer its processing_class, or the callback tokenizer=.")
        with preserve_random_state(trainer.args.device):
            for task in select_tasks(config):
                resolve_task(task, config)

    def on_train_begin(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        self._validate_unique_names()  # only now are all the callbacks there
        self._validate_best_metric(args)
        # Early stopping reads the metrics in callback order, so this callback goes first.
        handler = self._trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda other: other is not self)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._interval_steps and not state.global_step:
            self._score_and_log(state, control)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        step = state.global_step
        if not self._interval_steps or (step % self._interval_steps and step < state.max_steps):
            return
        metrics = self._score_and_log(state, control)
        # The Trainer only looks for a best checkpoint after an evaluation of its own.
        if self._find_best_metric_source(args) is self and self._trainer._determine_best_metric(
            metrics, None
        ):
            control.should_save |= args.save_strategy != "no"

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        eval_datasets = self._trainer.eval_dataset  # with several, this is called after each
        later_metric_names = (
            [f"eval_{name}_runtime" for name in list(eval_datasets)[1:]]
            if isinstance(eval_datasets, dict)
            else []
        )
        if not self._interval_steps and kwargs["metrics"].keys().isdisjoint(later_metric_names):
            kwargs["metrics"].update(self._score_and_log(state, control))

    def _score_and_log(self, state: TrainerState, control: TrainerControl) -> dict[str, float]:
        model, flags = self._trainer.model, self._flags.copy()
        flags["output"] = self._output and _find_unused_path(
            Path(self._output, f"step-{state.global_step}")
        )
        output: Any = evaluate(model, self._tokenizer, tasks=self._tasks or None, **flags)
        results = output.values() if self._tasks else [output]
        self.latest = dict(zip(self._metric_prefixes, results, strict=True))
        metrics = {
            f"eval_{name}_{key}": value
            for name, result in self.latest.items()
            for key, value in result.metrics.items()
            if not key.startswith("by_subset/")
        }
        should_log = control.should_log  # any log clears it, and the step's loss would be lost
        with use_evaluation_mode(model):  # or TRL would log its training metrics early
            self._trainer.log(dict(metrics))
        control.should_log = should_log
        return metrics

    def _get_evaluation_callbacks(self) -> list[EvaluationCallback]:
        return [
            callback
            for callback in self._trainer.callback_handler.callbacks
            if isinstance(callback, EvaluationCallback)
        ]

    def _find_best_metric_source(self, args: TrainingArguments) -> EvaluationCallback | None:
        """The longest name decides, since `mmlu_pro_accuracy` also starts with `mmlu_`."""
        metric_name = (args.metric_for_best_model or "").removeprefix("eval_")
        sources = {
            name: callback
            for callback in self._get_evaluation_callbacks()
            for name in callback._metric_prefixes
            if metric_name.startswith(f"{name}_")
        }
        return sources[max(sources, key=len)] if sources else None

    def _validate_schedule(self, args: TrainingArguments) -> None:
        trainer_evaluates = args.eval_strategy != "no"
        if self._interval_steps is None and not trainer_evaluates:
            raise UsageError("This Trainer never evaluates. Give every=STEPS, or an eval_strategy.")
        if self._interval_steps is not None and (
            type(self._interval_steps) is not int or self._interval_steps < 1
        ):
            raise UsageError(f"every must be a number of steps, not {self._interval_steps!r}.")

    def _validate_unique_names(self) -> None:
        for other in self._get_evaluation_callbacks():
            if other is not self and (
                shared := set(self._metric_prefixes) & set(other._metric_prefixes)
            ):
                raise UsageError(f"Two callbacks would log as {min(shared)!r}. Give each a name=.")
            if other is not self and self._output and self._output == other._output:
                raise UsageError(f"Two callbacks would save in {self._output}. Give each its own.")

    def _validate_best_metric(self, args: TrainingArguments) -> None:
        trainer_evaluates, source = args.eval_strategy != "no", self._find_best_metric_source(args)
        if self._interval_steps and trainer_evaluates and source is self:
            raise UsageError(
                "The Trainer needs metric_for_best_model at each of its evaluations. Drop every=."
            )
        needs_best_metric = args.metric_for_best_model or args.save_strategy == "best"
        if needs_best_metric and not trainer_evaluates and source is None:
            raise UsageError(
                f"Nothing gives metric_for_best_model={args.metric_for_best_model!r}, so no "
                f"checkpoint would be best. "
                f"Set it to one like '{self._metric_prefixes[0]}_accuracy'."
            )


def _build_metric_prefixes(config: EvalConfig, name: str | None) -> list[str]:
    """Return one prefix for each task. A user's data set is named after its file, not MMLU."""
    if len(config.tasks) > 1:
        return [f"{name}_{task}" if name else task for task in config.tasks]
    return [name or next(iter(config.tasks), Path(config.data or "mmlu").resolve().stem)]


def _find_unused_path(directory: Path) -> Path:
    """Training reaches a step twice if it is resumed, or after it loads its best model."""
    names = (directory.with_name(f"{directory.name}.{n}") if n > 1 else directory for n in count(1))
    return next(path for path in names if not path.exists())
