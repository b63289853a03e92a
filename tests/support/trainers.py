"""Build a small Trainer. As a script, train one rank, saving and evaluating every two steps."""

import json
import sys

import datasets
import peft
import torch
import transformers

from rfs_dist.integrations.trainer import EvaluationCallback

EVAL_FLAGS = {"data": "sample", "protocol": "cloze"}
EOS_TOKEN = "<|endoftext|>"


def build_trainer(directory, output, build_eval_dataset=None, classes=None, lora=True, **arguments):
    """Return a trainer, by default for LoRA with dropout, whose learning rate soon overshoots."""
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(directory)
    lora_config = peft.LoraConfig(
        target_modules="all-linear", lora_dropout=0.2, task_type="CAUSAL_LM"
    )
    rows = torch.randint(3, 300, (32, 16)).tolist()
    data = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows})
    defaults = {"max_steps": 6, "logging_steps": 1, "learning_rate": 0.03, "disable_tqdm": True}
    defaults |= {"output_dir": output, "use_cpu": True, "report_to": "none", "bf16": False}
    trainer_class, config_class = classes or (transformers.Trainer, transformers.TrainingArguments)
    return trainer_class(
        peft.get_peft_model(model, lora_config) if lora else model,
        config_class(**defaults | arguments),
        train_dataset=data,
        eval_dataset=build_eval_dataset and build_eval_dataset(data.select(range(2))),
        processing_class=transformers.AutoTokenizer.from_pretrained(
            directory, eos_token=EOS_TOKEN, pad_token=EOS_TOKEN
        ),
    )


def get_logged_values(trainer, key):
    return {row["step"]: row[key] for row in trainer.state.log_history if key in row}


if __name__ == "__main__":
    trainer = build_trainer(sys.argv[1], "out", lora=False, save_steps=2, max_steps=4)
    trainer.add_callback(EvaluationCallback(trainer, every=2, output="runs", **EVAL_FLAGS))
    trainer.train()
    print(json.dumps(get_logged_values(trainer, "eval_sample_gold_bits_per_byte")))
    trainer.accelerator.end_training()
