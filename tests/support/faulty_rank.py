"""Run the command line with faults that these environment variables inject.

PAUSE: the delay before each batch, in seconds.
STEP_PAUSE: the delay before each decode step of a run, which also creates the file decodingRANK.
FAULT: crash, memory or disk_full, at the third batch of FAULTY_RANK.
"""

import itertools
import os
import resource
import time
from pathlib import Path

import torch

from rfs_dist.cli import main
from rfs_dist.engine.generation import ContinuousBatchGenerator
from rfs_dist.engine.runners.native_decoder import NativeDecoderRunner

original_prepare, call_counter = NativeDecoderRunner.prepare, itertools.count()


def prepare_with_fault(self, sequences):
    call_index = next(call_counter)  # call 0 is the start-up validation
    time.sleep(float(os.environ.get("PAUSE", 0)) if call_index else 0)
    if call_index == 3 and os.environ.get("FAULTY_RANK") == os.environ.get("RANK", "0"):
        if os.environ["FAULT"] == "crash":
            raise ZeroDivisionError("injected")
        if os.environ["FAULT"] == "memory":
            return lambda: torch.empty(1 << 60, dtype=torch.uint8)
        # The file size limit makes a journal write fail in the middle of a line.
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    return original_prepare(self, sequences)


def execute_slowly(self, batch, execute=ContinuousBatchGenerator._try_execute):
    if not batch.chunks:
        Path(f"decoding{os.environ['RANK']}").touch()
        time.sleep(float(os.environ["STEP_PAUSE"]))
    return execute(self, batch)


if __name__ == "__main__":
    if "STEP_PAUSE" in os.environ:
        ContinuousBatchGenerator._try_execute = execute_slowly
    NativeDecoderRunner.prepare = prepare_with_fault
    main()
