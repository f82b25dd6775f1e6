"""The conversion of tensors and arrays to memory that kernels can read."""

import numpy as np
import torch
from torch import Tensor

from rfops._core.allocation import allocate_tensor


def is_kernel_readable(x: Tensor) -> bool:
    """Whether x's memory holds its values in order. Autograd's lazy zeros have no memory."""
    return x.is_contiguous() and not (x.is_conj() or x.is_neg() or x._is_zerotensor())


def to_contiguous(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return x as memory that a kernel can read."""
    if x.dtype == dtype and is_kernel_readable(x):
        return x
    return allocate_tensor(x.shape, dtype, x.device).copy_(x.resolve_conj().resolve_neg())


def to_host_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.ascontiguousarray(array))
