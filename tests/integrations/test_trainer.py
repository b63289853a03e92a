import json
import sys
from pathlib import Path

import pytest
import transformers
import trl
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from rfs_dist import EvaluationError, compare, evaluate, load_result
from rfs_dist.integrations.trainer import EvaluationCallback
from tests.support.processes import start_ranks
from tests.support.trainers import EVAL_FLAGS, build_trainer, get_logged_values

SFT_CLASSES = (trl.SFTTrainer, trl.SFTConfig)
BITS_METRIC = "sample_gold_bits_per_byte"
BEST_MODEL_ARGUMENTS = {
    "metric_for_best_model": BITS_METRIC,
    "greater_is_better": False,
    "load_best_model_at_end": True,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "build_eval_dataset", [lambda data: data, lambda data: {"a": data, "b": data}]
)
def test_callback_supports_trainer_schedule_tensorboard_and_best_checkpoint(
    pretrained_dir, build_eval_dataset
):
    schedule = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    baseline = build_trainer(pretrained_dir, "alone", build_eval_dataset, **schedule)
    baseline.train()
    trainer = build_trainer(
        pretrained_dir,
        "out",
        build_eval_dataset,
        report_to="tensorboard",
        **schedule,
        **BEST_MODEL_ARGUMENTS,
    )
    trainer.add_callback(EvaluationCallback(trainer, output="runs", **EVAL_FLAGS))
    trainer.train()
    assert (
        get_logged_values(trainer, "loss") == get_logged_values(baseline, "loss")
        and len(get_logged_values(baseline, "loss")) == 6
    )

    flags = {"tokenizer": pretrained_dir, **EVAL_FLAGS}
    results = {step: evaluate(f"out/checkpoint-{step}", **flags) for step in (2, 4, 6)}
    bits = {step: result.gold_bits_per_byte for step, result in results.items()}
    assert len({round(value, 3) for value in bits.values()}) == 3
    events = EventAccumulator(str(next(Path("out").rglob("events.*")))).Reload()
    assert [(event.step, event.value) for event in events.Scalars(f"eval/{BITS_METRIC}")] == [
        (step, pytest.approx(value, abs=1e-4)) for step, value in bits.items()
    ]
    assert get_logged_values(trainer, "eval_sample_accuracy") == {
        k: v.accuracy for k, v in results.items()
    }
    assert trainer.state.best_model_checkpoint == f"out/checkpoint-{min(bits, key=bits.get)}"
    assert trainer.evaluate()[f"eval_{BITS_METRIC}"] == pytest.approx(min(bits.values()), abs=1e-4)
    assert list(compare("runs").checkpoints) == ["step-2", "step-4", "step-6", "step-6.2"]


@pytest.mark.slow
def test_callback_schedule_works_in_trl_without_an_evaluation_set(pretrained_dir):
    baseline = build_trainer(pretrained_dir, "alone", classes=SFT_CLASSES)
    baseline.train()
    trainer = build_trainer(
        pretrained_dir, "out", classes=SFT_CLASSES, save_strategy="best", **BEST_MODEL_ARGUMENTS
    )
    trainer.add_callback(callback := EvaluationCallback(trainer, every=4, **EVAL_FLAGS))
    trainer.train()
    for key in ("loss", "mean_token_accuracy"):
        assert get_logged_values(trainer, key) == get_logged_values(baseline, key) != {}
    bits = get_logged_values(trainer, f"eval_{BITS_METRIC}")
    assert list(bits) == [0, 4, 6] and callback.latest["sample"].execution["path"] == "tuned"
    assert trainer.state.best_model_checkpoint == f"out/checkpoint-{min(4, 6, key=bits.get)}"


@pytest.mark.slow
def test_two_ranks_log_equal_metrics_and_save_one_run(pretrained_dir):
    command = (sys.executable, "-m", "tests.support.trainers")
    with start_ranks(2, pretrained_dir, command=command) as processes:
        first, second = (json.loads(p.wait_for_exit().out.splitlines()[-1]) for p in processes)
    expected = evaluate("out/checkpoint-4", **EVAL_FLAGS).gold_bits_per_byte
    assert first == second and first["4"] == pytest.approx(expected, abs=1e-4)
    assert load_result("runs/step-4").world_size == 2


@pytest.mark.slow
def test_best_metric_resolves_to_the_callback_with_the_longest_name(pretrained_dir):
    arguments = BEST_MODEL_ARGUMENTS | {
        "metric_for_best_model": "quiz_hard_accuracy",
        "save_strategy": "best",
    }
    trainer = build_trainer(pretrained_dir, "out", max_steps=1, **arguments)
    trainer.add_callback(EvaluationCallback(trainer, every=1, name="other", limit=1, **EVAL_FLAGS))
    with pytest.raises(EvaluationError, match="one like 'other_accuracy'"):
        trainer.train()
    for name in ("quiz", "quiz_hard"):
        trainer.add_callback(EvaluationCallback(trainer, every=1, name=name, limit=1, **EVAL_FLAGS))
    trainer.train()
    assert trainer.state.best_model_checkpoint == "out/checkpoint-1"


@pytest.mark.parametrize(
    ("name", "message"), [(None, "log as 'sample'"), ("other", "save in runs")]
)
def test_callbacks_with_the_same_name_or_output_are_rejected(name, message, pretrained_dir):
    trainer = build_trainer(pretrained_dir, "out")
    for callback_name in (None, name):
        trainer.add_callback(
            EvaluationCallback(trainer, every=1, name=callback_name, output="runs", **EVAL_FLAGS)
        )
    with pytest.raises(EvaluationError, match=message):
        trainer.train()


def test_early_stopping_receives_the_metric(pretrained_dir):
    schedule = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    trainer = build_trainer(
        pretrained_dir, "out", lambda data: data, **schedule, **BEST_MODEL_ARGUMENTS
    )
    trainer.add_callback(transformers.EarlyStoppingCallback(1, early_stopping_threshold=99))
    trainer.add_callback(EvaluationCallback(trainer, limit=1, **EVAL_FLAGS))
    assert trainer.train().global_step == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (EVAL_FLAGS, "never evaluates"),
        (EVAL_FLAGS | {"every": 0.1}, "number of steps"),
        (EVAL_FLAGS | {"every": 1, "subsets": "astronmy"}, "Did you mean 'astronomy'"),
    ],
)
def test_invalid_options_are_rejected_before_training(pretrained_dir, options, message):
    with pytest.raises(EvaluationError, match=message):
        EvaluationCallback(build_trainer(pretrained_dir, "out"), **options)
