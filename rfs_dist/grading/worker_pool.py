"""Compare answers with targets in worker processes, under limits on CPU time and memory.

SymPy can spend minutes in a single multiplication, which only killing its process interrupts. The
limit counts CPU time, so that a paused job or a busy machine gets the same grades.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from math import ceil
from typing import NamedTuple

import psutil

from rfs_dist.distributed.environment import read_cgroup_cpu_limits
from rfs_dist.errors import EvaluationError
from rfs_dist.grading import CORRECT_NORMALIZED_ANSWER, NO_ANSWER, Grade

MAX_CPU_SECONDS = 5.0  # for one comparison
MAX_MEMORY_BYTES = 2 << 30  # of one worker
POLL_SECONDS = 0.05
MIN_PAIRS_PER_WORKER = 16  # starting a worker costs as much as many comparisons
# At the default threshold, garbage collection takes a good part of importing SymPy and its parser.
_WORKER_SCRIPT = (
    "import gc, runpy, sys; gc.set_threshold(200_000); "
    "runpy.run_module(sys.argv[1], run_name='__main__')"
)


class AnswerPair(NamedTuple):
    answer: str
    target: str


# Whether the answer is correct, and its normalized form.
type MatchResult = tuple[bool, str]


def grade_pairs(
    pairs: Sequence[AnswerPair | None],
    match_literals: Callable[[str, str], MatchResult | None],
    worker_module: str,
) -> list[Grade]:
    """Grade each distinct pair once. None stands for a completion without an answer.

    `match_literals` runs in this process, and returns None for a pair that needs `worker_module`.
    """
    matches = {pair: match_literals(*pair) for pair in dict.fromkeys(pairs) if pair}
    matches |= _match_in_workers([pair for pair in matches if not matches[pair]], worker_module)
    grades: dict[AnswerPair | None, Grade] = {None: NO_ANSWER}
    for pair, match in matches.items():
        correct, normalized = match or (False, pair.answer)
        normalized_answer = CORRECT_NORMALIZED_ANSWER if correct else normalized
        grades[pair] = Grade(pair.answer, correct, normalized_answer, timed_out=match is None)
    return [grades[pair] for pair in pairs]


def serve_requests(match_answer: Callable[[str, str], MatchResult]) -> None:
    """Run the worker's loop: read one pair from each line of stdin, and print its match."""
    print("ready", flush=True)
    for line in sys.stdin:
        print(json.dumps(match_answer(*json.loads(line))), flush=True)


def _match_in_workers(pairs: list[AnswerPair], module: str) -> dict[AnswerPair, MatchResult | None]:
    """Return None for each pair that exceeded a limit."""
    if not pairs:
        return {}
    core_count = min([os.process_cpu_count() or 1, *map(ceil, read_cgroup_cpu_limits())])
    worker_count = min(core_count, ceil(len(pairs) / MIN_PAIRS_PER_WORKER))
    queue = deque(pairs)
    workers = [_Worker(module, queue) for _ in range(worker_count)]
    with ThreadPoolExecutor(worker_count) as executor:
        pending = futures = {executor.submit(worker.drain_queue) for worker in workers}
        try:
            while pending:
                finished, pending = wait(pending, POLL_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                for worker in workers:
                    worker.enforce_limits()
        finally:
            queue.clear()
            for worker in workers:
                worker.kill()
    return {pair: match for future in futures for pair, match in future.result().items()}


class _Worker:
    """One thread calls `drain_queue`, while another calls `enforce_limits`."""

    def __init__(self, module: str, queue: deque[AnswerPair]) -> None:
        self._module, self._queue = module, queue
        self._process: psutil.Popen | None = None
        self._active_pair: AnswerPair | None = None
        # The pair that the last poll saw, and the process's CPU seconds when it was first seen.
        self._pair_and_start_cpu_seconds: tuple[AnswerPair | None, float] = (None, 0.0)
        self._killed_pair: AnswerPair | None = None

    def drain_queue(self) -> dict[AnswerPair, MatchResult | None]:
        matches: dict[AnswerPair, MatchResult | None] = {}
        while self._queue:
            self._run_process(matches)
        return matches

    def enforce_limits(self) -> None:
        process, pair = self._process, self._active_pair
        if process is None or pair is None:
            return
        with suppress(psutil.NoSuchProcess):
            cpu_seconds = sum(process.cpu_times()[:2])
            if self._pair_and_start_cpu_seconds[0] is not pair:
                self._pair_and_start_cpu_seconds = pair, cpu_seconds
            is_too_slow = cpu_seconds - self._pair_and_start_cpu_seconds[1] > MAX_CPU_SECONDS
            if is_too_slow or process.memory_info().rss > MAX_MEMORY_BYTES:
                self._killed_pair = pair
                process.kill()

    def kill(self) -> None:
        if self._process is not None:
            with suppress(psutil.NoSuchProcess):
                self._process.kill()

    def _run_process(self, matches: dict[AnswerPair, MatchResult | None]) -> None:
        """Add to `matches` until the queue is empty or a limit ends the process."""
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "PYTHONHASHSEED": "0",  # SymPy's results can depend on the order of a set
        }
        self._killed_pair = None
        with (
            tempfile.TemporaryFile() as stderr,
            psutil.Popen(
                [sys.executable, "-P", "-c", _WORKER_SCRIPT, self._module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=environment,
            ) as process,
        ):
            self._process = process
            is_alive = b"ready\n" in process.stdout  # its imports count towards no limit
            while is_alive and (pair := self._pop_pair()):
                is_alive = self._request_match(process, pair, matches)
            self.kill()
            if not is_alive and self._killed_pair is None:
                status = process.wait()
                stderr.seek(0)
                cause = stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise EvaluationError(
                    f"A grading process exited with status {status}{cause and f' ({cause})'}. No "
                    "grade was saved. Run the same command again, which keeps saved completions."
                )

    def _pop_pair(self) -> AnswerPair | None:
        with suppress(IndexError):
            return self._queue.pop()
        return None

    def _request_match(
        self, process: psutil.Popen, pair: AnswerPair, matches: dict[AnswerPair, MatchResult | None]
    ) -> bool:
        """Return whether the process answered."""
        self._active_pair = pair
        try:
            process.stdin.write(json.dumps(pair).encode() + b"\n")
            process.stdin.flush()
        except OSError:  # the process is dead, which its empty response reports below
            with suppress(OSError):
                process.stdin.close()
        response = process.stdout.readline()
        self._active_pair = None
        if response.endswith(b"\n"):
            matches[pair] = tuple(json.loads(response))
            return True
        if self._killed_pair is pair:
            matches[pair] = None
        elif self._killed_pair is not None:  # the kill was meant for the previous pair
            self._queue.append(pair)
        return False
