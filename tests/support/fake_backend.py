"""A `Backend` without a model, for tests of everything above that interface."""

import zlib

import numpy as np

from rfs_dist.backends import BackendInfo
from rfs_dist.backends.stopping import StopChecker
from rfs_dist.requests import GenerationOutput
from rfs_dist.tokenizer import Tokenizer

EOS_TOKEN_ID = 0
BYTE_TOKENIZER = Tokenizer(
    encode=lambda texts: [list(text.encode()) for text in texts],
    decode=lambda tokens: bytes(tokens).decode(errors="replace"),
    prefix_token_ids=(),
    chat_template=None,
    backend_tokenizer=None,
    fingerprint="bytes",
    eos_token_ids=frozenset([EOS_TOKEN_ID]),
)


class FakeBackend:
    """Its log-probabilities are a hash of `name` and the request. It generates `completion`."""

    def __init__(self, name="fake", completion="The answer is 7.", dtype="float32"):
        self.name, self.completion, self.dtype = name, completion, dtype
        self.load_count = self.request_count = 0

    def get_info(self):
        return BackendInfo(BYTE_TOKENIZER, context_length=100_000)

    def describe_model(self):
        return {
            "name": self.name,
            "source": self.name,
            "fingerprint": self.name,
            "tokenizer_fingerprint": BYTE_TOKENIZER.fingerprint,
            "quantization": None,
            "dtype": self.dtype,
            "context_length": self.get_info().context_length,
        }

    def describe_devices(self):
        return [{"host": "host", "device": "cpu", "name": "no device"}]

    def load(self, needs_generation):
        self.load_count += 1

    def compute_token_logprob(self, request):
        return -1 - zlib.crc32(self.name.encode() + request.token_ids.tobytes()) / 2**32

    def compute_logprobs(self, batches, return_is_greedy=False):
        for batch_id, requests in batches:
            self.request_count += len(requests)
            values = np.array(list(map(self.compute_token_logprob, requests)), np.float32)
            yield batch_id, values.repeat([request.num_scored_tokens for request in requests])

    def generate(self, requests, options, on_tokens):
        checker, script = StopChecker(BYTE_TOKENIZER.decode), [*self.completion.encode()]
        for request_id, request in requests:
            self.request_count += 1
            tokens, finish = [], "length"
            for token in [*script, EOS_TOKEN_ID][: request.max_tokens]:
                tokens.append(token)
                on_tokens(1)
                if checker.check_stop(request, np.array(tokens)):
                    finish = "stop"
                    break
            yield request_id, GenerationOutput(tokens, finish)

    def get_partial_outputs(self):
        return []

    def collect_execution_stats(self):
        return {
            "path": None,
            "why_plain": None,
            "kernels": None,
            "why_not_triton": None,
            "fetched_bytes": 0,
            "devices": self.describe_devices(),
        }

    def close(self):
        pass
