"""The job's process group, and the steps that its ranks run collectively.

If one rank fails, all raise. Accelerate initializes the group, and assigns each rank its GPU.
"""

import atexit
import logging
import os
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist
lazy from accelerate import PartialState
lazy from accelerate.utils import patch_environment

from rfs_dist.distributed.coordinator import StoreCoordinator, start_coordinator
from rfs_dist.distributed.environment import configure_triton_cache, get_local_rank, get_world_size
from rfs_dist.errors import EvaluationError, LostRankError, summarize_error

RENDEZVOUS_TIMEOUT = timedelta(hours=1)  # for all nodes to start
RENDEZVOUS_NOTICE_SECONDS = 15
logger = logging.getLogger(__name__)


class _StepResult(NamedTuple):
    value: Any = None
    error_message: str | None = None
    is_crash: bool = False  # the error is not an EvaluationError


class _PeerFailedError(Exception):
    """Aborts the local part of a step that has failed on another rank."""


class DistributedContext:
    """One rank's handle on the job. Every rank must run the same steps in the same order."""

    def __init__(
        self,
        device: torch.device,
        accelerate_state: Any = None,
        coordinator: StoreCoordinator | None = None,
    ) -> None:
        """A single process has neither an `accelerate_state` nor a `coordinator`."""
        self.device = device
        self.rank: int = accelerate_state.process_index if accelerate_state else 0
        self.world_size: int = accelerate_state.num_processes if accelerate_state else 1
        self.is_main = self.rank == 0
        self.is_local_main: bool = not accelerate_state or accelerate_state.is_local_main_process
        # Called when this rank's part of a step has returned or raised, before results are sent.
        self.on_local_step_end: Callable[[], None] | None = None
        self._accelerate_state = accelerate_state
        self._coordinator = coordinator
        self._step_count = 0
        self._reduction_count = 0
        self._local_counters: Counter[str] = Counter()

    def get_local_shard[T](self, shards: list[T]) -> T:
        """Return this rank's element of `shards`, which has one for each rank."""
        if self._accelerate_state is None:
            return shards[0]
        shard: T
        with self._accelerate_state.split_between_processes(shards) as [shard]:
            return shard

    def run_and_all_gather[T](
        self, step: Callable[[], T], on_wait: Callable[[], None] | None = None
    ) -> list[T]:
        """Run `step` on every rank, and return all ranks' results in rank order.

        `on_wait` is called repeatedly while this rank waits for the others.
        """
        self._step_count += 1
        if self._coordinator is None:
            return [step()]
        local_error = None
        try:
            result = _StepResult(step())
        except _PeerFailedError:
            result = _StepResult()
        except LostRankError:
            raise
        except Exception as error:
            local_error, result = error, _serialize_error(error)
            self.increment_counter("failures", 1)

        if self.on_local_step_end:
            self.on_local_step_end()
        results = self._coordinator.all_gather(str(self._step_count), result, on_wait)
        if remote_error := _build_remote_error(results):
            raise local_error or remote_error
        return [result.value for result in results]

    def run_on_all_ranks[T](self, step: Callable[[], T]) -> T:
        """Run `step` on every rank, and return the local result, which need not be picklable."""
        results: list[T] = []
        self.run_and_all_gather(lambda: results.append(step()))
        return results[0]

    def run_on_main_and_broadcast[T](self, step: Callable[[], T]) -> T:
        return self.run_and_all_gather(lambda: [step()] if self.is_main else [])[0][0]

    def all_reduce_any(self, flag: bool) -> bool:
        """Return whether `flag` is true on any rank. All ranks must call this equally often."""
        if self._coordinator is None:
            return flag
        self._reduction_count += 1
        return any(self._coordinator.all_gather(f"any/{self._reduction_count}", flag))

    def increment_counter(self, name: str, amount: int) -> int:
        """Add `amount` to a counter that all ranks share in this step, and return its total."""
        key = f"{name}/{self._step_count}"
        if self._coordinator is not None:
            return self._coordinator.increment_counter(key, amount)
        self._local_counters[key] += amount
        return self._local_counters[key]

    def raise_if_peer_failed(self) -> None:
        """Abort the current step if it has failed on another rank. `gather` reports the cause."""
        if self.increment_counter("failures", 0):
            raise _PeerFailedError


def _serialize_error(error: Exception) -> _StepResult:
    if isinstance(error, EvaluationError):
        return _StepResult(error_message=str(error))
    message = f"{type(error).__name__}: {summarize_error(error)}"
    return _StepResult(error_message=message, is_crash=True)


def _build_remote_error(results: list[_StepResult]) -> EvaluationError | None:
    """Return an error for the first rank that crashed, or else for the first that failed."""
    for rank, result in enumerate(results):
        if result.is_crash:
            return LostRankError(f"Rank {rank} crashed: {result.error_message}.")
    for rank, result in enumerate(results):
        if result.error_message is not None:
            return EvaluationError(f"Rank {rank}: {result.error_message}")
    return None


@contextmanager
def init_distributed(device: torch.device, owns_process: bool) -> Iterator[DistributedContext]:
    """Join the existing process group, or else the one that the launcher describes, if any.

    `owns_process` is false if the caller's script continues after the evaluation.
    """
    if owns_process:
        configure_triton_cache()
    has_group = dist.is_available() and dist.is_initialized()
    world_size = dist.get_world_size() if has_group else get_world_size()
    with ExitStack() as stack:
        if device.type == "cuda":
            # Pinned memory and NCCL use the current GPU, which is restored on exit. Selecting any
            # other GPU first would create a context on it.
            device = _select_gpu(device, world_size)
            stack.enter_context(torch.cuda.device(device))
        state = coordinator = None
        if world_size > 1:
            state = stack.enter_context(_isolate_accelerate_state(device, world_size, owns_process))
        if device.type == "cuda":
            torch.cuda.set_device(device)  # Accelerate ignores an explicit index
        if state:
            coordinator = stack.enter_context(start_coordinator(state.process_index, world_size))
        yield DistributedContext(device, state, coordinator)
        # Skipped after an error, since gloo would wait for a collective that a frozen rank blocks.
        if state and not has_group and dist.get_backend() == "gloo":
            atexit.register(_destroy_process_group)


def _select_gpu(device: torch.device, world_size: int) -> torch.device:
    """Return `device` with an index: by default, the one that Accelerate gives this rank."""
    if device.index is not None:
        return device
    if world_size > 1 and "LOCAL_RANK" in os.environ:
        return torch.device("cuda", get_local_rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def _destroy_process_group() -> None:
    """Join gloo's worker threads, which abort the process if they free tensors during shutdown."""
    if dist.is_initialized():
        dist.destroy_process_group()  # joins them only if nothing else references the group


@contextmanager
def _isolate_accelerate_state(
    device: torch.device, world_size: int, owns_process: bool
) -> Iterator[Any]:
    """Yield a new `PartialState`. It is a singleton, so restore the caller's on exit."""
    shared_state = PartialState._shared_state  # there is no public way to create a second one
    caller_state = dict(shared_state)
    shared_state.clear()
    try:
        state = _create_accelerate_state(device, owns_process)
        if state.num_processes != world_size:
            raise LostRankError(
                f"The launcher started {world_size} processes, and Accelerate sees "
                f"{state.num_processes}. Launch with `accelerate launch` or torchrun."
            )
        yield state
    finally:
        shared_state.clear()
        shared_state.update(caller_state)


def _create_accelerate_state(device: torch.device, owns_process: bool) -> Any:
    uses_gpus = device.type == "cuda" and "LOCAL_RANK" in os.environ
    # Ranks exchange only small Python objects, so the command uses gloo even between GPUs: it
    # starts faster than NCCL, and lets ranks share a GPU. A caller's script may train afterwards,
    # so it gets Accelerate's default backend.
    uses_gloo = owns_process or not uses_gpus
    overrides = _build_environment_overrides(uses_gloo)
    # If transformers imported this module later, its default arguments would reference the
    # process group, and `_destroy_process_group` could not join the workers.
    from torch.distributed.nn import functional  # noqa: F401

    notice_timer = threading.Timer(
        RENDEZVOUS_NOTICE_SECONDS, logger.info, ["Waiting for %d ranks to join.", get_world_size()]
    )
    notice_timer.start()
    try:
        with patch_environment(**overrides):
            backend = "gloo" if uses_gloo else None
            return PartialState(cpu=not uses_gpus, backend=backend, timeout=RENDEZVOUS_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        raise LostRankError(
            f"The rendezvous of {get_world_size()} ranks failed: {summarize_error(error)}. Across "
            "machines, set GLOO_SOCKET_IFNAME to the network interface that connects them."
        ) from error
    finally:
        notice_timer.cancel()


def _build_environment_overrides(uses_gloo: bool) -> dict[str, str]:
    """Return the variables that Accelerate would otherwise reject, act on or overwrite."""
    overrides = {
        "ACCELERATE_USE_DEEPSPEED": "false",
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }
    if uses_gloo or dist.is_initialized():
        overrides |= {"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}
    if dist.is_initialized():  # a group that was created without a launcher lacks these
        overrides |= {"RANK": str(dist.get_rank()), "WORLD_SIZE": str(dist.get_world_size())}
        defaults = {
            "LOCAL_RANK": "0",
            "LOCAL_WORLD_SIZE": "1",
            "MASTER_ADDR": "-",
            "MASTER_PORT": "0",
        }
        overrides |= {name: os.environ.get(name, value) for name, value in defaults.items()}
    elif uses_gloo and "GLOO_SOCKET_IFNAME" not in os.environ:
        host, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "0")
        if interface := find_network_interface(host, int(port)):
            overrides["GLOO_SOCKET_IFNAME"] = interface
    return overrides


def find_network_interface(master_host: str, master_port: int) -> str | None:
    """Return the name of the interface on which this machine reaches the job's other machines.

    By default gloo listens on the address of the host name, which is often 127.0.1.1.
    """
    with suppress(OSError, psutil.Error):
        local_address = _get_source_address(master_host, master_port)
        if ip_address(local_address).is_loopback:  # this machine is `master_host`
            local_address = _find_inbound_address(master_port) or local_address
        for name, addresses in psutil.net_if_addrs().items():
            if any(entry.address == local_address for entry in addresses):
                return name
    return None


def _get_source_address(host: str, port: int) -> str:
    """Return the local address of the route to `host`. Connecting a UDP socket sends nothing."""
    family, socket_type, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket_type) as udp_socket:
        udp_socket.connect(address)
        return str(udp_socket.getsockname()[0])


def _find_inbound_address(port: int) -> str | None:
    """Return the local address at which other launchers have connected to this rank's launcher."""
    for connection in psutil.Process(os.getppid()).net_connections("tcp"):
        if connection.laddr and connection.raddr and connection.laddr.port == port:
            local_address = connection.laddr.ip.removeprefix("::ffff:")
            if not ip_address(local_address).is_loopback:
                return local_address
    return None
