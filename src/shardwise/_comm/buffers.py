"""Helpers for the memory of the local tensors that a backend reads and writes."""

import mmap
import sys
from contextlib import suppress
from ctypes import CDLL, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

_HUGE_BYTES = 1 << 22
_LIBC: Any = CDLL(None) if sys.platform == "linux" else None


def in_huge_pages(buffer: Tensor) -> Tensor:
    """Ask Linux to back a new, large CPU buffer with huge pages, and return the buffer.

    Faulting in small pages takes longer than the work that fills them.
    """
    if buffer.is_cpu and sys.platform == "linux" and buffer.nbytes >= _HUGE_BYTES:
        with suppress(RuntimeError):  # a tensor of `shardwise.plan` has no address
            start = -buffer.data_ptr() % mmap.PAGESIZE
            _LIBC.madvise(c_void_p(buffer.data_ptr() + start), c_size_t(buffer.nbytes - start), mmap.MADV_HUGEPAGE)
    return buffer


def without_lazy_signs(x: Tensor) -> Tensor:
    """Apply a lazy conjugation or negation, which backends and most ops inside `__torch_dispatch__` would ignore."""
    return x.resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x


def as_bytes(x: Tensor) -> Tensor:
    """View a contiguous tensor of any dtype as a vector of bytes."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def memory_format_of(x: Tensor) -> torch.memory_format:
    """Return the channels-last format if only that makes `x` contiguous, and else the default one."""
    last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.ndim)
    return last if last and not x.is_contiguous() and x.is_contiguous(memory_format=last) else torch.contiguous_format
