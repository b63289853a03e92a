import json
import os
import sys

import pytest

from tests.support.inputs import EXHAUSTIVE
from tests.support.processes import Process

# For one thread block, by compute capability, from the CUDA programming guide.
MAX_SHARED_MEMORY_KIB = {80: 163, 86: 99, 90: 227, 100: 227}


@pytest.mark.slow
@pytest.mark.parametrize("capability", MAX_SHARED_MEMORY_KIB)
def test_every_kernel_fits_the_gpu_and_is_compiled_once(
    capability, book_dir, large_question_file, tmp_path, request
):
    pytest.importorskip("triton")
    has_mmlu = capability == 90 and EXHAUSTIVE and os.environ.get("RFS_DIST_MMLU")
    data = request.getfixturevalue("mmlu") if has_mmlu else large_question_file
    command = [sys.executable, "-m", "tests.support.compile_kernels", capability, book_dir, data]
    environment = {"TRITON_INTERPRET": None, "TRITON_CACHE_DIR": tmp_path}
    variants = json.loads(Process(*command, env=environment).wait_for_exit().out)
    names = {
        stage: [variant["name"] for variant in variants if variant["stage"] == stage]
        for stage in ("warm-up", "job", "decoding")
    }
    assert len(names["warm-up"]) == len(set(names["warm-up"])) == 5
    assert names["job"] == []
    assert names["decoding"] == [
        "norm_and_rotate",
        "paged_attention",
        "merge_attention_splits",
        "top_p_cutoff",
    ]
    for variant in variants:
        assert variant["spilled"] == 0, variant
        assert variant["shared"] <= 1024 * MAX_SHARED_MEMORY_KIB[capability], variant
        assert variant["tensor_cores"] == variant["name"].endswith("attention"), variant
