"""Detection of out-of-memory errors, and release of freed host memory."""

import ctypes
import sys

import torch

# Most allocators raise a plain RuntimeError. Windows says "not enough memory".
_OUT_OF_MEMORY_MESSAGES = (
    "out of memory",
    "allocate memory",
    "not enough memory",
    "alloc_failed",
    "invalid buffer size",
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return any(message in str(error).lower() for message in _OUT_OF_MEMORY_MESSAGES)


def trim_heap() -> None:
    """Return freed memory to the OS.

    glibc would keep it, and cannot reuse a freed chunk for an aligned allocation of equal size.
    """
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
