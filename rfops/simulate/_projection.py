"""The projection of scatterers onto a grid: remove the carrier, spread with a cubic kernel, restore it."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rfops._core.batch_reductions import find_non_singleton_axes
from rfops._core.process_group import SINGLE_PROCESS
from rfops._geometry.geometry import Geometry
from rfops._geometry.grid import Grid, list_positions
from rfops._geometry.sampling_checks import compute_spatial_bandwidths, trace_rays
from rfops._operators.base import Operator
from rfops._operators.mimo import MimoOperator

MAX_CARRIER_ANTENNA_COUNT = 32  # of each side; an even subset of more gives nearly the same mean path
SAMPLED_POINTS_PER_AXIS = 3


def has_grid(A: Operator) -> bool:
    """Return whether `A` is unsharded, and has positions between voxels: those of a `Grid` of several."""
    is_on_grid = all(isinstance(base, MimoOperator) and base.grid for base in A.bases)
    return is_on_grid and max(A.image_shape) > 1 and A._group == SINGLE_PROCESS


def detach_geometry(geometry: Geometry) -> Geometry:
    return geometry._bind_learnable({name: x.detach().cpu() for name, x in geometry._learnable.items()})


def compute_sampling(geometry: Geometry, grid: Grid) -> np.ndarray:
    """Return the voxels per resolution cell on each axis longer than 1, where the resolution is finest."""
    axes = find_non_singleton_axes(grid.shape)
    points = list_positions(Grid(grid.lo, grid.hi, np.minimum(grid.shape, SAMPLED_POINTS_PER_AXIS).tolist()))
    bandwidths = compute_spatial_bandwidths(detach_geometry(geometry), points.reshape(-1, 3)).max(0)
    cell_counts = np.abs(np.subtract(grid.hi, grid.lo))[axes] * bandwidths[axes]
    # An axis without resolution counts as one cell.
    return (np.array(grid.shape)[axes] - 1) / cell_counts.clip(1)


def compute_carrier(geometry: Geometry, positions: np.ndarray) -> Tensor:
    """Return the complex128 phasor of the mean two-way path to `positions` (..., 3) at the mean frequency."""
    geometry, mean_path = detach_geometry(geometry), np.zeros(positions.shape[:-1])
    pairs = np.unique(geometry._list_channels(), axis=0)  # collate_examples pads with repeated channels
    for antennas, indices in zip((geometry.tx, geometry.rx), pairs.T, strict=True):
        indices, counts = np.unique(indices, return_counts=True)
        subset = np.linspace(0, len(indices) - 1, min(len(indices), MAX_CARRIER_ANTENNA_COUNT)).round()
        indices, counts = indices[subset.astype(int)], counts[subset.astype(int)]
        for antenna, weight in zip(antennas.numpy()[indices], counts / counts.sum(), strict=True):
            mean_path += weight * trace_rays(geometry, antenna, positions)[0]
    wavenumber = 2 * np.pi * float(geometry.freqs.mean() / geometry.wave_speed)
    return torch.from_numpy(np.exp(1j * wavenumber * mean_path))


def compute_taps(coordinates: Tensor, size: int, width: float = 1.0) -> tuple[Tensor, Tensor]:
    """Return the (count, tap_count) voxel indices and weights that spread `coordinates` along one axis.

    The kernel is the cubic of Keys (1981), stretched to `width` voxels. Taps outside the axis have weight 0.
    """
    radius = math.ceil(2 * width)
    indices = coordinates.floor().long()[:, None] + torch.arange(1 - radius, 1 + radius, device="cpu")
    x = ((indices - coordinates[:, None]).abs() / width).clamp_max(2)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x**2 + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2) / width
    return indices.clamp(0, size - 1), weights * ((indices >= 0) & (indices < size))


def resample_images(images: Tensor, shape: Sequence[int]) -> Tensor:
    """Project carrier-free `images` (batch, ...) onto a grid of the same extent that has `shape`."""
    for axis, size in enumerate(shape, 1):
        if (old_size := images.shape[axis]) != size:
            coordinates = torch.linspace(0, size - 1, old_size, dtype=torch.float64, device="cpu")
            indices, weights = compute_taps(coordinates, size, max(1, (size - 1) / (old_size - 1)))
            terms = images.movedim(axis, -1)[..., None] * weights.to(images.device, images.real.dtype)
            result = terms.new_zeros(*terms.shape[:-2], size)
            result = result.index_add(-1, indices.flatten().to(images.device), terms.flatten(-2))
            images = result.movedim(-1, axis)
    return images
