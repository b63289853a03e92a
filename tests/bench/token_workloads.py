"""Run generation requests, as token ids, on a backend in this process."""

import gc
import time
from contextlib import closing, contextmanager

import numpy as np
import torch

from rfs_dist.backends import GenerationOptions, WorkloadHints
from rfs_dist.config import EvalConfig
from rfs_dist.evaluation.job import open_library_job
from rfs_dist.models.live import use_exact_inference
from rfs_dist.requests import GenerationRequest, StopConditions


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def open_backend(live_model=None, **flags):
    release_memory()
    with open_library_job(EvalConfig.from_keywords(**flags), 0, live_model) as job:
        [find_checkpoint] = job.get_checkpoint_finders().values()
        backend = job.create_backend(find_checkpoint, WorkloadHints(True, None))
        with use_exact_inference(job.distributed.device), closing(backend):
            backend.load(needs_generation=True)
            yield backend


def build_requests(prompts, output_lengths, seed_stride=1):
    return [
        GenerationRequest(
            np.array(prompt, np.int32),
            int(length),
            index * seed_stride % 2**64,
            StopConditions(frozenset()),
        )
        for index, (prompt, length) in enumerate(zip(prompts, output_lengths, strict=True))
    ]


def generate_tokens(backend, requests, sampling_params, max_num_seqs=None):
    """Return each request's token ids, and the time at the start and after each step."""
    options = GenerationOptions(sampling_params, requests, max_num_seqs or len(requests))
    timestamps = [time.perf_counter()]
    outputs = dict(
        backend.generate(
            enumerate(requests), options, lambda _: timestamps.append(time.perf_counter())
        )
    )
    return [outputs[index].token_ids for index in range(len(requests))], timestamps
