"""Allocation of large tensors and of aligned memory."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

MIN_HUGE_PAGE_BYTES = 4 << 20
CACHE_LINE_BYTES = 64


def allocate_tensor(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count < MIN_HUGE_PAGE_BYTES or device.type != "cpu" or not dtype.is_complex:
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy asks for huge pages and torch does not. Faulting in small ones can cost more than a kernel.
    return torch.from_numpy(allocate_aligned_bytes(byte_count).view(f"c{dtype.itemsize}").reshape(shape))


def allocate_aligned_bytes(byte_count: int) -> np.ndarray:
    memory = np.empty(byte_count + CACHE_LINE_BYTES, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE_BYTES :][:byte_count]
