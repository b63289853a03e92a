"""The progress of all ranks together: a bar on a terminal, and log lines elsewhere."""

import logging
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from tqdm import tqdm

from rfs_dist.distributed.context import DistributedContext

SYNC_INTERVAL_SECONDS = 0.1  # each synchronization is a few round trips to the first machine
LOG_INTERVAL_SECONDS = 30
BAR_FORMAT = "{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]"

logger = logging.getLogger(__name__)


class ProgressTotals(NamedTuple):
    example_count: int
    remaining_count: int  # the examples of this attempt
    # In tokens, estimated or at most. The longest examples come first, so a count of examples
    # would predict twice the real time.
    estimated_tokens: int
    example_noun: str


class ProgressCounts(NamedTuple):
    """The sums over all ranks, in this attempt."""

    example_count: int = 0
    estimated_tokens: int = 0
    generated_token_count: int = 0


class ProgressTracker:
    def __init__(self, totals: ProgressTotals, distributed: DistributedContext) -> None:
        self._totals, self._distributed = totals, distributed
        self._pending = Counter[str]()  # increments that the other ranks have not seen
        self._start_time = self._last_log_time = time.monotonic()
        self._last_sync_time = 0.0
        self.bar: tqdm[Any] | None = None

    def add_examples(self, count: int) -> None:
        self._pending["example_count"] += count

    def add_generated_tokens(self, count: int) -> None:
        self._pending["generated_token_count"] += count
        self.advance(estimated_tokens=count)

    def advance(self, estimated_tokens: int) -> None:
        """Record finished work. Raises if another rank has failed."""
        self._pending["estimated_tokens"] += estimated_tokens
        if time.monotonic() - self._last_sync_time > SYNC_INTERVAL_SECONDS:
            self.synchronize()
            self._distributed.raise_if_peer_failed()
            self._last_sync_time = time.monotonic()

    def synchronize(self) -> None:
        """Publish this rank's increments, and display the job's counts."""
        increment = self._distributed.increment_counter
        counts = ProgressCounts(
            *(increment(name, self._pending.pop(name, 0)) for name in ProgressCounts._fields)
        )
        if self.bar is not None:
            self.bar.set_description_str(self.format_counts(counts), refresh=False)
            self.bar.update(counts.estimated_tokens - self.bar.n)
        elif self._distributed.is_main:
            self._log_counts(counts)

    def format_counts(self, counts: ProgressCounts) -> str:
        total, remaining, _, noun = self._totals
        text = f"{total - remaining + counts.example_count:,}/{total:,} {noun}"
        if token_count := counts.generated_token_count:
            text += f", {token_count / (time.monotonic() - self._start_time):,.0f} tokens/s"
        return text

    def _log_counts(self, counts: ProgressCounts) -> None:
        if (now := time.monotonic()) - self._last_log_time >= LOG_INTERVAL_SECONDS:
            self._last_log_time = now
            logger.info(
                "%s, %.0f%% of the work, after %s",
                self.format_counts(counts),
                100 * counts.estimated_tokens / max(self._totals.estimated_tokens, 1),
                tqdm.format_interval(now - self._start_time),
            )


@contextmanager
def track_progress(
    totals: ProgressTotals, distributed: DistributedContext
) -> Iterator[ProgressTracker]:
    tracker = ProgressTracker(totals, distributed)
    with ExitStack() as stack:
        if distributed.is_main and logger.isEnabledFor(logging.INFO) and sys.stderr.isatty():
            label = tracker.format_counts(ProgressCounts())
            tracker.bar = stack.enter_context(
                tqdm(
                    total=totals.estimated_tokens,
                    desc=label,
                    bar_format=BAR_FORMAT,
                    leave=False,
                    smoothing=0,
                )
            )
        yield tracker
