"""Provide the independent reference implementations for score and speed comparisons."""

import importlib.util
import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import torch

LM_EVAL_TASKS = {
    "letter": ("default", "mmlu_{}"),
    "cloze": ("continuation", "mmlu_{}_continuation"),
}


@contextmanager
def change_directory(directory):
    previous_directory = os.getcwd()
    os.chdir(directory)
    try:
        yield
    finally:
        os.chdir(previous_directory)


def import_book_script(path):
    spec = importlib.util.spec_from_file_location("book_script", path)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    return script


def compute_book_script_scores(script, model, tokenizer, questions, device="cpu"):
    """Return the choice scores of each of `questions`, computed by the functions of `script`."""
    scores = []
    for question in questions:
        example = {"question": question.question, "choices": question.choices}
        prompt = script.format_prompt(example)
        ids = tokenizer.encode(prompt)
        tensor = torch.tensor([ids], device=device)
        _, scores_by_letter = script.predict_choice_teacher_forced(
            model, tokenizer, tensor, prompt, ids, example
        )
        scores.append(list(scores_by_letter.values()))
    return scores


def build_lm_eval_requests(workdir, protocol, subjects, shots=0, limit=None, chat_template=None):
    """Return lm-eval's requests in data order. `workdir` must have the Hub layout at cais/mmlu."""
    directory, name = LM_EVAL_TASKS[protocol]
    manager = _build_task_manager(f"mmlu/{directory}")
    requests = []
    with change_directory(workdir):
        for subject in subjects:
            [task] = manager.load([name.format(subject)])["tasks"].values()
            task.set_config("num_fewshot", shots)
            task.build_all_requests(
                limit=limit,
                apply_chat_template=chat_template is not None,
                fewshot_as_multiturn=chat_template is not None,
                chat_template=chat_template,
            )
            requests += task.instances
    return requests


def _build_task_manager(directory):
    import lm_eval
    from lm_eval.tasks import TaskManager

    tasks = Path(lm_eval.__file__).parent / "tasks" / directory
    return TaskManager(include_path=str(tasks), include_defaults=False)


def load_lm_eval_task(workdir, directory, name):
    with change_directory(workdir):
        [task] = _build_task_manager(directory).load([name])["tasks"].values()
    return task


def write_lm_eval_tasks(directory, benchmarks=None):
    """Create `directory` with a perplexity task and, if `benchmarks` is set, three lm-eval tasks.

    All tasks read local files.
    """
    import lm_eval

    directory.mkdir()
    texts = ["The cat sat on the mat. " * 30 + "It's 12 \u00e9\n\n  b", "One", " spaced  out "]
    (directory / "texts.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in texts))
    task = {"task": "perplexity", "dataset_path": "json", "test_split": "test"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(directory / "texts.jsonl")}}}
    task |= {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}
    (directory / "perplexity.yaml").write_text(json.dumps(task))
    for name in ("piqa", "winogrande", "gsm8k") if benchmarks else ():
        shutil.copytree(Path(lm_eval.__file__).parent / "tasks" / name, directory / name)
        for path in (directory / name).glob("*.yaml"):
            text = path.read_text().replace("dataset_path: ", f"dataset_path: {benchmarks}/")
            path.write_text(text)
    return directory


def run_lm_eval(lm, directory, tasks, **options):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=str(directory), include_defaults=False)
    return simple_evaluate(lm, tasks=tasks, task_manager=manager, bootstrap_iters=0, **options)


def compute_lm_eval_scores(lm, requests):
    sums = [total for total, _ in lm.loglikelihood(requests, disable_tqdm=True)]
    return [sums[start : start + 4] for start in range(0, len(sums), 4)]


@torch.no_grad()
def compute_token_logprobs(model, tokens, num_scored):
    """Return the logprobs of the last `num_scored` tokens from one unmodified forward pass."""
    ids = torch.tensor([list(tokens)], device=next(model.parameters()).device)
    output = model(ids[:, :-1])
    logprobs = getattr(output, "logits", output)[0].float().log_softmax(-1)
    return logprobs[-num_scored:].gather(1, ids[0, -num_scored:, None])[:, 0].tolist()


def compute_summed_logprob(model, tokens, num_scored):
    return sum(compute_token_logprobs(model, tokens, num_scored))
