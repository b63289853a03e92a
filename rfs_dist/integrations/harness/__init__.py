"""lm-eval's model interface. Importing this package registers it as `rfs_dist`.

Every rank receives all requests and returns all results, so lm-eval sees one process. lm-eval's
sharding would draw different few-shot examples for each number of ranks.
"""

import os
import sys
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import lm_eval.models  # noqa: F401 - lm-eval registers its models only while the registry is empty
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, CacheHook
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs
lazy from lm_eval.__main__ import cli_evaluate

from rfs_dist.backends import WorkloadHints
from rfs_dist.backends.native import NativeBackend
from rfs_dist.config import EvalConfig
from rfs_dist.distributed.context import DistributedContext
from rfs_dist.distributed.environment import configure_thread_count, get_world_size
from rfs_dist.errors import EvaluationError, UsageError, format_suggestion
from rfs_dist.evaluation.batching import Batch, get_batch_budget, plan_tokenized_batches
from rfs_dist.evaluation.dispatcher import Dispatcher, Outputs, SaveOutputs
from rfs_dist.evaluation.job import Job, open_library_job
from rfs_dist.fingerprint import compute_bytes_fingerprint, compute_fingerprint
from rfs_dist.integrations.harness.codecs import (
    GenerateUntilCodec,
    HarnessTokenizer,
    LoglikelihoodCodec,
)
from rfs_dist.models.live import use_exact_inference
from rfs_dist.reasoning import find_answer_span
from rfs_dist.requests import (
    GenerationRequest,
    LogprobRequest,
    SamplingParams,
    StopConditions,
    TokenIds,
)
from rfs_dist.tokenizer import Message
from rfs_dist.versions import __version__

MODEL_FLAGS = (
    "which_model",
    "local_dir",
    "revision",
    "trust_remote_code",
    "base_model",
    "dtype",
    "kernels",
    "max_memory",
    "speculative_tokens",
)
DEFAULT_MAX_TOKENS = 256  # as in lm-eval
# Options that the engine lacks are accepted at the values that disable them.
NEUTRAL_VALUES = {"num_beams": 1, "repetition_penalty": 1, "num_return_sequences": 1, "min_p": 0}


@register_model("rfs_dist")
class RfsDistLM(LM):  # type: ignore[misc]
    """`pretrained` is what `--model` takes, or a live model with its `tokenizer`.

    The named arguments are those of lm-eval's `hf` model. `flags` are the `MODEL_FLAGS`.
    """

    owns_process: ClassVar[bool] = False

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | torch.nn.Module | None = None,
        tokenizer: Any = None,
        *,
        peft: str | None = None,
        device: str | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | int | None = None,
        chat_template_args: dict[str, Any] | None = None,
        batch_size: object = None,  # lm-eval always passes these two, which the engine ignores
        max_batch_size: object = None,
        **flags: Any,
    ) -> None:
        super().__init__()
        self._live_model = (
            (pretrained, tokenizer) if isinstance(pretrained, torch.nn.Module) else None
        )
        if self._live_model and peft:
            raise UsageError("A live model is scored as it is. Drop peft=.")
        keywords = {} if self._live_model else {"model": peft or pretrained, "tokenizer": tokenizer}
        keywords |= {"base_model": pretrained} if peft and pretrained else {}
        self._config = build_config(flags, keywords | {"bos": add_bos_token}, device)
        self._backend: NativeBackend | None = None
        self._dtype_info: dict[str, str] = {}

        with self._open_job() as job:
            checkpoint = job.distributed.run_on_all_ranks(*job.get_checkpoint_finders().values())
        self._checkpoint, context_length = checkpoint, checkpoint.context_length
        if max_length is not None and not 0 < max_length <= context_length:
            raise UsageError(f"max_length must be from 1 to {context_length:,}, its context.")
        self.max_length = max_length or context_length
        self._harness_tokenizer = HarnessTokenizer(
            checkpoint.tokenizer, self.max_length, add_bos_token, prefix_token_id
        )
        self.tokenizer, self.eot_token_id = (
            self._harness_tokenizer.hf_tokenizer,
            self._harness_tokenizer.eos_token_id,
        )
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_variables = (chat_template_args or {}) | thinking
        if think_end_token and str(think_end_token).isdigit():
            think_end_token = checkpoint.tokenizer.decode([int(think_end_token)])
        self._reasoning_end = str(think_end_token) if think_end_token else None

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        if not requests:
            return []
        with self._open_dispatcher(len(requests), needs_generation=False) as dispatcher:
            encoded = self._harness_tokenizer.encode_pairs([request.args for request in requests])
            save = partial(self._cache_outputs, "loglikelihood", requests)
            return _score_requests(dispatcher, encoded, save, return_is_greedy=True)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        windows_by_text = [
            self._harness_tokenizer.encode_rolling_windows(item.args[0]) for item in requests
        ]
        if not (all_windows := [window for windows in windows_by_text for window in windows]):
            return [0.0] * len(requests)
        with self._open_dispatcher(len(all_windows), needs_generation=False) as dispatcher:
            results = _score_requests(dispatcher, all_windows, lambda _: None, False)
        logprobs = (logprob for logprob, _ in results)
        return [sum(islice(logprobs, len(windows))) for windows in windows_by_text]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        kwargs = [parse_generation_kwargs(request.args[1]) for request in requests]
        indices_by_sampling: dict[SamplingParams, list[int]] = defaultdict(list)
        for index, request_kwargs in enumerate(kwargs):
            indices_by_sampling[request_kwargs.sampling].append(index)
        texts: dict[int, str] = {}
        for indices in indices_by_sampling.values():
            group = self._generate([requests[i] for i in indices], [kwargs[i] for i in indices])
            texts.update(zip(indices, group, strict=True))
        return [texts[index] for index in range(len(requests))]

    def apply_chat_template(
        self, chat_history: list[Message], add_generation_prompt: bool = True
    ) -> str:
        return self._harness_tokenizer.render_chat(
            chat_history, add_generation_prompt, self._template_variables
        )

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise UsageError("Name a template with chat_template_args={'chat_template': NAME}.")
        return str(self.tokenizer.chat_template) if chat_template and self.tokenizer else None

    @property
    def tokenizer_name(self) -> str:
        """The key under which lm-eval caches rendered prompts."""
        fingerprint = self._checkpoint.tokenizer.fingerprint
        return compute_fingerprint([fingerprint, repr(self._template_variables)])

    def get_model_info(self) -> dict[str, str]:
        source = self._checkpoint.source
        return {"model_source": source, "rfs_dist": __version__, **self._dtype_info}

    def set_cache_hook(self, cache_hook: CacheHook) -> None:
        """Merge the ranks' caches, so that lm-eval leaves every rank the same requests."""
        super().set_cache_hook(cache_hook)
        with self._open_job() as job:
            if (local_cache := cache_hook.dbdict) is not None and job.distributed.world_size > 1:
                for entries in job.distributed.run_and_all_gather(
                    lambda: dict(local_cache.items())
                ):
                    local_cache.update(entries)

    def _generate(self, instances: list[Instance], kwargs: list[GenerationKwargs]) -> list[str]:
        """Generate for `instances`, whose `kwargs` all have the same sampling parameters."""
        sampling = kwargs[0].sampling
        local_seed = int(torch.randint(1 << 62, ())) if sampling.temperature else 0  # lm-eval seeds
        with self._open_dispatcher(len(instances), needs_generation=True) as dispatcher:
            base_seed = dispatcher.distributed.run_on_main_and_broadcast(lambda: local_seed)
            requests, occurrences = [], Counter[str]()
            for instance, request_kwargs in zip(instances, kwargs, strict=True):
                prompt = instance.args[0]
                occurrences[prompt] += 1
                seed = int(compute_fingerprint([base_seed, prompt, occurrences[prompt]])[:16], 16)
                requests.append(self._build_generation_request(prompt, request_kwargs, seed))
            batches = _plan_batches(
                dispatcher.distributed, [item.prompt_token_ids for item in requests]
            )
            dispatcher.backend.load(needs_generation=True)
            texts = dispatcher.run_generation(
                {index: [requests[index]] for batch in batches for index in batch.example_indices},
                sampling,
                GenerateUntilCodec(requests, self._harness_tokenizer),
                partial(self._cache_outputs, "generate_until", instances),
            )
        return [texts[index] for index in range(len(instances))]

    def _build_generation_request(
        self, prompt: str, kwargs: GenerationKwargs, seed: int
    ) -> GenerationRequest:
        tokens, max_tokens = self._harness_tokenizer.encode_prompt(prompt), kwargs.max_tokens
        if (max_prompt_length := self.max_length - max_tokens) < 1 or not len(tokens):
            raise EvaluationError(
                f"A prompt of {len(tokens):,} tokens cannot be continued by {max_tokens:,} "
                f"within {self.max_length:,}. Lower max_gen_toks with --gen_kwargs."
            )
        stop = StopConditions(
            self._checkpoint.eos_token_ids | self._checkpoint.tokenizer.eos_token_ids,
            kwargs.stop_strings,
            open_reasoning_format=find_answer_span(prompt).unclosed_format
            if self._reasoning_end
            else None,
            reasoning_end=self._reasoning_end,
        )
        return GenerationRequest(tokens[-max_prompt_length:], max_tokens, seed, stop)

    def _cache_outputs(self, method: str, instances: list[Instance], outputs: Outputs[Any]) -> None:
        for index, output in outputs.items():
            self.cache_hook.add_partial(method, instances[index].args, output)

    def _open_job(self) -> AbstractContextManager[Job]:
        return open_library_job(
            self._config, time.perf_counter(), self._live_model, self.owns_process
        )

    @contextmanager
    def _open_dispatcher(self, request_count: int, needs_generation: bool) -> Iterator[Dispatcher]:
        """A saved model is loaded once. A live one may have changed, so it is inspected again."""
        with self._open_job() as job, use_exact_inference(job.distributed.device):
            if job.find_live_checkpoint:
                hints = WorkloadHints(needs_generation, token_count=0)
                with closing(job.create_backend(job.find_live_checkpoint, hints)) as backend:
                    yield Dispatcher(backend, job.distributed, request_count, "requests")
                return
            if self._backend is None:
                checkpoint, hints = (
                    self._checkpoint,
                    WorkloadHints(needs_generation, token_count=None),
                )
                self._backend = NativeBackend(
                    lambda: checkpoint, job.config, job.distributed, hints
                )
                weakref.finalize(self, self._backend.close)
            self._backend.distributed = job.distributed
            yield Dispatcher(self._backend, job.distributed, request_count, "requests")
            self._dtype_info = {"model_dtype": self._backend.describe_model()["dtype"]}


def run_lm_eval_command(arguments: Sequence[str]) -> None:
    """Run lm-eval's command line with `arguments`, for `rfs-dist lm-eval`."""
    RfsDistLM.owns_process = True
    configure_thread_count()
    sys.argv = ["rfs-dist lm-eval", *arguments]
    cli_evaluate()


def _score_requests(
    dispatcher: Dispatcher,
    requests: Sequence[LogprobRequest],
    save: SaveOutputs[tuple[float, bool]],
    return_is_greedy: bool,
) -> list[tuple[float, bool]]:
    batches = _plan_batches(dispatcher.distributed, [request.inputs for request in requests])
    dispatcher.backend.load(needs_generation=False)
    outputs = dispatcher.run_scoring(batches, LoglikelihoodCodec(requests), save, return_is_greedy)
    return [outputs[index] for index in range(len(requests))]


def _plan_batches(distributed: DistributedContext, sequences: list[TokenIds]) -> list[Batch]:
    def describe_inputs() -> object:
        return distributed.device.type, compute_bytes_fingerprint(
            tokens.data for tokens in sequences
        )

    if distributed.world_size > 1 and len(set(distributed.run_and_all_gather(describe_inputs))) > 1:
        raise EvaluationError(
            "The ranks were given different requests, tokenizers or kinds of device. Give every "
            "rank the same tasks and files, and set all of lm-eval's seeds."
        )
    return plan_tokenized_batches(sequences, get_batch_budget(distributed.device.type))


class GenerationKwargs(NamedTuple):
    sampling: SamplingParams
    max_tokens: int
    stop_strings: tuple[str, ...]


def build_config(flags: dict[str, Any], keywords: dict[str, Any], device: str | None) -> EvalConfig:
    """`flags` are the user's `MODEL_FLAGS`, and `keywords` derive from lm-eval's arguments."""
    for name in flags.keys() - MODEL_FLAGS:
        raise UsageError(
            f"rfs_dist takes no model argument {name!r}.{format_suggestion(name, MODEL_FLAGS)} "
            "docs/lm-eval.md lists those that it takes."
        )
    if flags.get("revision") is not None:  # lm-eval parses digits as a number
        flags = flags | {"revision": str(flags["revision"])}
    # cuda:0 is lm-eval's default, even without a GPU. As in its `hf` model, each rank takes one.
    is_automatic = device == "cuda:0" or (get_world_size() > 1 and str(device).startswith("cuda"))
    config = EvalConfig.from_keywords(**flags | keywords, device=None if is_automatic else device)
    if config.is_sweep:
        raise UsageError("pretrained= matches several models, and lm-eval scores one.")
    return config


def parse_generation_kwargs(generation_kwargs: dict[str, Any]) -> GenerationKwargs:
    kwargs: dict[str, Any] = dict(normalize_gen_kwargs(generation_kwargs, DEFAULT_MAX_TOKENS))
    sampling = {name: kwargs.pop(name, None) for name in SamplingParams._fields}
    sampling["top_k"] = max(sampling["top_k"] or 0, 0) or None
    if not kwargs.pop("do_sample"):
        sampling = {}
    elif not sampling["temperature"]:
        raise EvaluationError("do_sample=True needs a temperature above 0. Add it to --gen_kwargs.")
    max_tokens, stop_strings = kwargs.pop("max_gen_toks"), tuple(filter(None, kwargs.pop("until")))
    config = EvalConfig.from_keywords(**sampling, max_new_tokens=max_tokens)
    for name, value in kwargs.items():
        if value is not None and value != NEUTRAL_VALUES.get(name):
            raise EvaluationError(
                f"rfs_dist cannot generate with {name}={value}. Change it with --gen_kwargs, or "
                "run this task with --model hf."
            )
    sampling_params = SamplingParams(config.temperature, config.top_p, config.top_k)
    return GenerationKwargs(sampling_params, max_tokens, stop_strings)
