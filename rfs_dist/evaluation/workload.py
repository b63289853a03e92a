"""A task's prompts and batches, and the identity of a run of them on a model."""

import time
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial

from rfs_dist.backends import BackendInfo
from rfs_dist.config import GENERATION_SETTING_NAMES
from rfs_dist.data.dataset import get_file_states
from rfs_dist.distributed.context import DistributedContext
from rfs_dist.errors import EvaluationError
from rfs_dist.evaluation.batching import Batch, get_batch_budget, plan_batches
from rfs_dist.evaluation.job import Job
from rfs_dist.evaluation.solvers import Solver, TokenCache
from rfs_dist.fingerprint import compute_fingerprint
from rfs_dist.metrics.aggregation import build_choice_questions
from rfs_dist.metrics.samples import build_grader_record
from rfs_dist.metrics.table import ChoiceQuestions
from rfs_dist.prompts.builder import Prompt, build_prompts
from rfs_dist.prompts.encoder import PromptEncoder
from rfs_dist.records import DataRecord, ModelRecord, RunIdentity, RunSpec, build_settings_record
from rfs_dist.tasks import Task
from rfs_dist.tasks.resolution import ResolvedTask, resolve_task

MAX_CACHED_WORKLOADS = 8

# Increment this when a code change alters scores, so that old journals are not resumed.
SCORING_VERSION = 1


@dataclass(frozen=True)
class Workload:
    task: ResolvedTask
    prompts: list[Prompt]
    batches: list[Batch]
    data_record: DataRecord
    questions: ChoiceQuestions
    planning_seconds: float
    _token_caches: dict[str, TokenCache] = field(default_factory=dict)

    def get_token_cache(self, info: BackendInfo, encoder: PromptEncoder) -> TokenCache:
        """Return the encoded batches for this tokenizer. Only a sweep keeps several."""
        key = compute_fingerprint(
            [info.tokenizer.fingerprint, info.context_length, encoder.render_identity_probe()]
        )
        if key not in self._token_caches and not self.task.config.is_sweep:
            self._token_caches.clear()
        return self._token_caches.setdefault(key, {})


_workload_cache: dict[object, Workload] = {}  # least recently used first


def build_workload(job: Job, task: Task) -> Workload:
    """In a repeated call, read `task` again only if its settings or files have changed."""
    if not job.is_library_call:
        return _read_workload(job, task)
    config = job.config
    device_type = job.distributed.device.type
    key = task.name, task.version, device_type, replace(config, model=(), output=None)
    workload = _workload_cache.pop(key, None)
    if workload and workload.task.dataset.file_states == get_file_states(
        task, workload.task.config
    ):
        config = replace(workload.task.config, model=config.model, output=config.output)
        resolved_task = replace(workload.task, config=config)
        workload = replace(workload, task=resolved_task, planning_seconds=0)
    else:
        workload = _read_workload(job, task)
    _workload_cache[key] = workload
    if len(_workload_cache) > MAX_CACHED_WORKLOADS:
        del _workload_cache[next(iter(_workload_cache))]
    return workload


def _read_workload(job: Job, task: Task) -> Workload:
    resolved = resolve_task(task, job.config)
    start_time = time.perf_counter()
    prompts = build_prompts(resolved.dataset, resolved.protocol, resolved.config)
    batches = plan_batches(prompts, get_batch_budget(job.distributed.device.type))
    seconds = time.perf_counter() - start_time
    data_record = _build_data_record(resolved, prompts)
    return Workload(
        resolved, prompts, batches, data_record, build_choice_questions(resolved), seconds
    )


def _build_data_record(task: ResolvedTask, prompts: list[Prompt]) -> DataRecord:
    dataset, template = task.dataset, task.protocol.generation_template
    contents = [
        (example.subset.name, example.index, example.question, example.choices, example.answer)
        for example in dataset.examples
    ]
    prefixes = {
        prompt.example.subset.name: prompt.few_shot_prefix
        for prompt in prompts
        if not prompt.example.conversation
    }
    conversations = [prompt.few_shot_prefix for prompt in prompts if prompt.example.conversation]
    return DataRecord(
        task=dataset.task.name,
        title=dataset.title,
        source=dataset.source,
        fingerprint=compute_fingerprint(contents),
        prompts_fingerprint=compute_fingerprint(
            [prefixes, [prompt.variants for prompt in prompts], *conversations]
        ),
        prompt=template.name if template else None,
        graders=list(task.graders),
        preambles={name: compute_fingerprint(prefix)[:8] for name, prefix in prefixes.items()},
        subjects=list(dict.fromkeys(subset.subject for subset in dataset.subsets)),
        configs=dataset.configs,
        num_configs_offered=dataset.available_config_count,
        num_subjects_scored=len({example.subset.subject for example in dataset.examples}),
        num_subjects_offered=dataset.available_subject_count,
        unused_files=dataset.unused_files,
        num_drawn_from=dataset.population_size,
        unused_columns=dataset.unused_columns,
        left_out=dataset.exclusion_counts,
        num_corrected=dataset.num_corrected,
    )


def identify_run(
    distributed: DistributedContext, workload: Workload, model: ModelRecord, solver: Solver
) -> tuple[RunIdentity, RunSpec]:
    """Return the run's identity and description, after checking that all ranks agree on them."""
    data, config = deepcopy(workload.data_record), workload.task.config
    identity = distributed.run_on_all_ranks(partial(_build_identity, workload, model, solver))
    # Device types must match too, since they get different batches.
    local_values = {**identity, "kind of device": distributed.device.type}
    _validate_ranks_agree(distributed.run_and_all_gather(lambda: local_values))
    return identity, RunSpec(
        run_id=model["fingerprint"] and compute_fingerprint(identity),
        identity=identity,
        split=config.split,
        settings=build_settings_record(config),
        model=model,
        data=data,
        grader=build_grader_record(data["graders"][0]) if data["graders"] else None,
    )


def _build_identity(workload: Workload, model: ModelRecord, solver: Solver) -> RunIdentity:
    data, config = workload.data_record, workload.task.config
    template_kwargs = [config.chat_template_kwargs] if config.chat_template_kwargs else []
    task_version = workload.task.version
    task_version_fields = [f"task version {task_version}"] if task_version > 1 else []
    prompt_fields = [
        *solver.encoder.render_identity_probe(),
        *template_kwargs,
        *task_version_fields,
    ]
    identity = RunIdentity(
        weights=model["fingerprint"],
        tokenizer=model["tokenizer_fingerprint"],
        dtype=model["dtype"],
        context_length=model["context_length"],
        questions=data["fingerprint"],
        prompts=compute_fingerprint([data["prompts_fingerprint"], *prompt_fields]),
        protocol=workload.task.protocol.name,
        scoring_version=SCORING_VERSION,
    )
    if generation_encoder := solver.generation_encoder:
        values = [getattr(config, name) for name in GENERATION_SETTING_NAMES]
        seed = config.seed if config.temperature else None
        identity["generation"] = compute_fingerprint(
            [values, seed, generation_encoder.get_identity_fields()]
        )
    return identity


def _validate_ranks_agree(values_by_rank: list[dict[str, object]]) -> None:
    for rank, values in enumerate(values_by_rank):
        if differing := [
            key for key, value in values_by_rank[0].items() if values.get(key) != value
        ]:
            raise EvaluationError(
                f"Ranks 0 and {rank} differ in: {', '.join(differing)}. Give every machine the "
                "same files and flags."
            )
