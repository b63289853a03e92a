"""Barriers, shared counters and heartbeats on the process group's key-value store.

Ranks poll the store, and enter a collective only when all have reached it. A slow rank or a long
download therefore triggers no timeout, and a dead rank is detected by its missing heartbeat.
"""

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed as dist
lazy from accelerate.utils import gather_object

from rfs_dist.errors import LostRankError, summarize_error

DEFAULT_HEARTBEAT_TIMEOUT_SECONDS = 120
ABORT_KEY = "abort"  # its value is the error message for every rank
STORE_HOST_DESCRIPTION = "The first machine"  # as error messages name it

_job_ids = itertools.count()  # every rank starts its jobs in the same order


class StoreCoordinator:
    def __init__(self, store: Any, world_size: int) -> None:
        self._store = store
        self._world_size = world_size

    def increment_counter(self, key: str, amount: int) -> int:
        """Add `amount` to the shared counter `key`, and return its total."""

        def increment() -> int:
            if self._store.check([ABORT_KEY]):
                raise LostRankError(self._store.get(ABORT_KEY).decode())
            return int(self._store.add(key, amount))

        return _call_with_timeout(increment, STORE_HOST_DESCRIPTION, get_heartbeat_timeout())

    def all_gather[T](
        self, key: str, value: T, on_wait: Callable[[], None] | None = None
    ) -> list[T]:
        """Return every rank's `value`. `key` must be unique to this call within the job."""
        # The second barrier detects a rank that froze while it waited at the first.
        self._wait_at_barrier(f"arrived/{key}", on_wait)
        self._wait_at_barrier(f"alive/{key}", on_wait)

        def gather_values() -> list[T]:
            return list(gather_object([value]))  # gather_object flattens one level

        if dist.get_backend() == "gloo":
            return _call_with_timeout(gather_values, "A rank", get_heartbeat_timeout())
        with _wrap_connection_errors():  # NCCL has a watchdog, and uses this thread's GPU
            return gather_values()

    def _wait_at_barrier(self, key: str, on_wait: Callable[[], None] | None) -> None:
        arrived_count, poll_interval = self.increment_counter(key, 1), 0.001
        while arrived_count < self._world_size:
            if on_wait:
                on_wait()
            time.sleep(poll_interval)
            arrived_count = self.increment_counter(key, 0)
            poll_interval = min(poll_interval * 1.2, 0.05)


@contextmanager
def start_coordinator(rank: int, world_size: int) -> Iterator[StoreCoordinator]:
    """Yield a coordinator with its own key prefix, and send heartbeats until the block ends."""
    untyped_dist: Any = dist  # torch's type stubs lack the stores
    group_store = untyped_dist.group.WORLD.get_group_store()
    store = untyped_dist.PrefixStore(f"rfs_dist/{next(_job_ids)}", group_store)
    stop_event = threading.Event()
    heartbeat_thread = threading.Thread(
        target=_run_heartbeat_loop, args=(store, rank, world_size, stop_event), daemon=True
    )
    heartbeat_thread.start()
    try:
        yield StoreCoordinator(store, world_size)
    except KeyboardInterrupt:  # the launchers on other machines do not receive the signal
        message = f"Rank {rank} was stopped; its machine's log says why."
        with suppress(LostRankError):
            _call_with_timeout(lambda: store.set(ABORT_KEY, message), STORE_HOST_DESCRIPTION, 2)
        raise
    finally:
        stop_event.set()
        heartbeat_thread.join(timeout=5)


def get_heartbeat_timeout() -> float:
    return float(os.environ.get("RFS_DIST_SILENCE_SECONDS", DEFAULT_HEARTBEAT_TIMEOUT_SECONDS))


def _run_heartbeat_loop(
    store: Any, rank: int, world_size: int, stop_event: threading.Event
) -> None:
    """Send a heartbeat each second, and abort the job if those of the next rank stop."""
    timeout, peer_rank = get_heartbeat_timeout(), (rank + 1) % world_size
    previous_count, missed_heartbeats = 0, 0.0
    with suppress(RuntimeError):  # the store is unreachable, which the main thread reports
        # Counting iterations instead of reading a clock lets the whole job be suspended.
        while missed_heartbeats < timeout:
            store.add(f"heartbeat/{rank}", 1)
            if stop_event.wait(1):
                return
            heartbeat_count = store.add(f"heartbeat/{peer_rank}", 0)
            if heartbeat_count > previous_count:
                missed_heartbeats = 0
            else:
                # A rank that has not called `evaluate` yet may be saving a checkpoint, so its
                # timeout is ten times as long.
                missed_heartbeats += 1 if heartbeat_count else 0.1
            previous_count = heartbeat_count
        cause = (
            "was killed or is frozen"
            if previous_count
            else "never joined. Every rank must call evaluate()"
        )
        store.set(ABORT_KEY, f"Rank {peer_rank} {cause}.")


def _call_with_timeout[T](function: Callable[[], T], peer_name: str, timeout: float) -> T:
    """Run `function` in a thread, and raise LostRankError after `timeout` seconds.

    The store's client blocks indefinitely on a frozen host, and handles no signal meanwhile.
    """
    future: Future[T] = Future()

    def resolve_future() -> None:
        try:
            with _wrap_connection_errors():
                future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    thread = threading.Thread(target=resolve_future, daemon=True)
    thread.start()
    for _ in range(max(1, round(timeout))):  # counts iterations, as the heartbeat loop does
        thread.join(1)
        if future.done():
            return future.result()
    raise LostRankError(f"{peer_name} is frozen or cut off: no response for {timeout:g} s.")


@contextmanager
def _wrap_connection_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostRankError(
            f"Lost the connection to the other ranks: {summarize_error(error)}."
        ) from error
