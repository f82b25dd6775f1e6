"""Runs the jobs of a compiled kernel on torch's threads."""

import threading
from itertools import takewhile
from typing import Any, cast

import numpy as np
import torch

from rfops import _threads
from rfops._backends.cpu.jit.compilation import compile_kernel
from rfops._backends.cpu.jit.kernel_params import PackedParams, pack_params, pack_tensor
from rfops._backends.cpu.jit.kernel_pointer import KernelPointer
from rfops._backends.memory import to_host_tensor
from rfops._core.allocation import CACHE_LINE_BYTES, allocate_aligned_bytes
from rfops._core.fork_safety import IS_OPENMP_POOL_STALE
from rfops._core.indexing import round_up

MIN_CYCLES_PER_WORKER = 20e3  # waking a thread costs about as much

if not IS_OPENMP_POOL_STALE:
    _threads.share_threads_with(torch._C.__file__)


class ScratchLayout:
    """The offsets of one worker's buffers, given as a named tuple of (dtype, length)."""

    def __init__(self, buffers: Any) -> None:
        self.buffers, self.byte_count, spans = buffers, 0, []
        for dtype, length in buffers:
            spans += [self.byte_count, length]
            # The extra line keeps buffers of equal size out of each other's cache sets.
            self.byte_count += round_up(length * dtype.itemsize, CACHE_LINE_BYTES) + CACHE_LINE_BYTES
        self.packed_bytes = pack_params(tuple(spans))[0]
        self.layout: Any = (type(buffers), *(dtype for dtype, _ in buffers))


NO_SCRATCH = ScratchLayout(())
_thread_local = threading.local()


def _get_scratch_address(byte_count: int) -> int:
    """Return the address of this thread's scratch memory, which is reused because page faults are slow."""
    if getattr(_thread_local, "byte_count", -1) < byte_count:
        _thread_local.memory, _thread_local.byte_count = allocate_aligned_bytes(byte_count), byte_count
        _thread_local.address = _thread_local.memory.ctypes.data
    return _thread_local.address


def select_worker_count(cycles: float) -> int:
    """Return how many of torch's threads to use for work that costs `cycles` on one core."""
    return max(1, min(torch.get_num_threads(), int(cycles / MIN_CYCLES_PER_WORKER)))


def select_split_count(job_count: int, worker_count: int) -> int:
    """Return how many ways to split each of `job_count` equal jobs, so that the workers finish together."""
    return next(n for n in range(1, worker_count + 1) if -(job_count * n) % worker_count <= job_count * n / 8)


class BoundKernel(PackedParams):
    """A `KernelPointer` to `kernel` and its arguments."""

    def __init__(self, kernel: object, params: PackedParams, scratch: ScratchLayout) -> None:
        self._kernel_params = params  # keeps the tensors alive
        arguments = np.frombuffer(bytearray(params.packed_bytes + scratch.packed_bytes), np.int64)
        address = compile_kernel(kernel, params.layout, scratch.layout).address
        super().__init__(KernelPointer(address, arguments), to_host_tensor)


NULL_KERNEL = PackedParams(KernelPointer(0, np.empty(0, np.int64)), to_host_tensor)


class KernelLaunch:
    """Calls `kernel(params, buffers, job)` for every job in `range(job_count)`.

    Leading fields of `params` that hold a dtype are operands, for which each call passes a tensor.
    """

    def __init__(
        self, kernel: object, params: tuple, scratch: ScratchLayout, job_count: int, worker_count: int
    ) -> None:
        operand_dtypes = [
            field.to_real() for field in takewhile(lambda field: type(field) is torch.dtype, params)
        ]
        # The tuple keeps its tensors alive: the packed bytes hold only their addresses.
        self._constants = params[len(operand_dtypes) :]
        packed_bytes, constant_layout = pack_params(self._constants)
        self._packed_bytes = packed_bytes + scratch.packed_bytes
        layout = (type(params), *operand_dtypes, *cast(tuple, constant_layout)[1:])
        self._address = compile_kernel(kernel, layout, scratch.layout).address
        self._scratch_bytes, self._job_count = scratch.byte_count, job_count
        self._worker_count = min(worker_count, job_count)

    def __call__(self, *operands: torch.Tensor) -> None:
        _threads.run(
            self._address,
            b"".join(map(pack_tensor, operands)) + self._packed_bytes,
            _get_scratch_address(self._worker_count * self._scratch_bytes),
            self._scratch_bytes,
            self._job_count,
            self._worker_count,
        )
