"""Scenes off the grid: point scatterers at continuous positions, their data, and their image on a grid."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from rfops._core.batch_reductions import find_non_singleton_axes, squeeze_shape
from rfops._core.validation import check_count
from rfops._geometry.grid import Grid, list_positions
from rfops._operators.base import Operator
from rfops._operators.mimo import MimoOperator
from rfops._operators.validation import get_mimo_bases
from rfops.simulate._projection import compute_carrier, compute_taps, has_grid
from rfops.simulate._random import RandomSampler
from rfops.simulate._scenes import generate_clutter, list_kinds

MAX_GROUP_SIZE = 8  # scenes that share one operator, whose cost grows with the square of their number
MAX_CHUNK_SIZE = 1 << 15  # scatterers that are spread at once, each with up to 64 taps
CONTOUR_SCATTERER_COUNTS = {1: 20, 2: 60, 3: 240}  # by ndim
SPECKLE_SCATTERER_COUNTS = {1: 8, 2: 30, 3: 120}


class Scatterers(NamedTuple):
    """A batch of scenes of point scatterers.

    Attributes
    ----------
    positions
        Float64 (batch, count, 3), in metres.
    amplitudes
        Complex (batch, count). Zeros pad the scenes that have fewer scatterers.
    """

    positions: Tensor
    amplitudes: Tensor


# Each generator returns (count, ndim) coordinates in voxels, and (count,) amplitudes.
def _generate_points(sampler: RandomSampler, sizes: Tensor) -> tuple[Tensor, Tensor]:
    count = int(sampler.sample_integers(3, 15))
    amplitudes = 10 ** sampler.sample_uniform(-1, 0, count) * sampler.sample_phasors(count)
    return (sizes - 1) * sampler.sample_uniform(0.1, 0.9, count, len(sizes)), amplitudes


def _sample_contour(sampler: RandomSampler, ndim: int) -> Tensor:
    """Return offsets on a parabolic curve, or in 3-D on a paraboloidal surface."""
    tangent_count = max(1, ndim - 1)
    parameters = sampler.sample_uniform(-1, 1, CONTOUR_SCATTERER_COUNTS[ndim], tangent_count)
    heights = (parameters**2 * sampler.sample_uniform(-4, 4, tangent_count)).mean(1, True)
    half_lengths = sampler.sample_uniform(3, 10, tangent_count)
    offsets = torch.cat([parameters * half_lengths, heights], 1)[:, :ndim]
    return (offsets[:, :, None] * sampler.sample_rotation(ndim).T).sum(1)  # autocast would round a product


def _sample_box(sampler: RandomSampler, ndim: int) -> Tensor:
    half_widths = sampler.sample_uniform(1, 4, ndim)
    return sampler.sample_uniform(-1, 1, SPECKLE_SCATTERER_COUNTS[ndim], ndim) * half_widths


def _generate_objects(
    sampler: RandomSampler, sizes: Tensor, sample_offsets: Callable[[RandomSampler, int], Tensor]
) -> tuple[Tensor, Tensor]:
    coordinates, amplitudes = [], []
    for _ in range(int(sampler.sample_integers(1, 3))):
        offsets = sample_offsets(sampler, len(sizes))
        offsets[0] = 0  # at least one scatterer is inside any grid
        coordinates.append(offsets + (sizes - 1) * sampler.sample_uniform(0.1, 0.9, len(sizes)))
        amplitudes.append(10 ** sampler.sample_uniform(-0.5, 0) * sampler.sample_phasors(len(offsets)))
    return torch.cat(coordinates), torch.cat(amplitudes)


def _generate_clutter(sampler: RandomSampler, sizes: Tensor) -> tuple[Tensor, Tensor]:
    cell_counts = (sizes - 1).tolist()
    corners = torch.ones(cell_counts, device=sampler.device).nonzero()
    return corners + sampler.sample_uniform(0, 1, *corners.shape), generate_clutter(sampler, cell_counts)


_GENERATORS: dict[str, Callable[[RandomSampler, Tensor], tuple[Tensor, Tensor]]] = {
    "points": _generate_points,
    "extended": lambda sampler, sizes: _generate_objects(sampler, sizes, _sample_contour),
    "speckle": lambda sampler, sizes: _generate_objects(sampler, sizes, _sample_box),
    "clutter": _generate_clutter,
}


def _get_grid(A: Operator, purpose: str) -> Grid:
    grids: list[Any] = [base.grid for base in get_mimo_bases(A, purpose)]
    if not has_grid(A) or len(set(map(repr, grids))) > 1:
        raise ValueError(f"{purpose} needs A to have one Grid of several voxels, got {grids}")
    return grids[0]


def _get_axes(grid: Grid) -> tuple[list[int], Tensor, Tensor]:
    """Return the axes longer than 1, their spacings, and the first voxel's position (3,)."""
    axes = find_non_singleton_axes(grid.shape)
    spacings = np.subtract(grid.hi, grid.lo)[axes] / (np.array(grid.shape)[axes] - 1)
    return axes, torch.from_numpy(spacings), torch.from_numpy(np.append(grid.lo, 0)[:3])


def draw_scatterers(
    kind: str | Sequence[str], batch: int, A: Operator, generator: torch.Generator | None = None
) -> Scatterers:
    """Return random scenes of scatterers at continuous positions inside a grid, each with any phase.

    Parameters
    ----------
    kind
        "points": 3 to 15 scatterers, with magnitudes log-uniform over 20 dB.
        "extended": 1 to 3 rough curves, or surfaces in 3-D, with half-lengths of 3 to 10 voxels.
        "speckle": 1 to 3 boxes with half-widths of 1 to 4 voxels. Objects differ by up to 10 dB.
        "clutter": one complex Gaussian scatterer for each voxel, under a smooth log-normal envelope.
        "mixed" draws one of the four for each item, and a list one of its members.
    batch
        The number of scenes.
    A
        A `MimoOperator` on a `Grid`, which may be weighted or stacked.
    generator
        The source of random numbers; torch's global generator by default.

    Returns
    -------
    Scatterers
        On the CPU.
    """
    check_count(batch, "batch")
    kinds, sampler, grid = list_kinds(kind), RandomSampler(generator), _get_grid(A, "draw_scatterers")
    sizes = torch.tensor(squeeze_shape(grid.shape), device=sampler.device)
    scenes = []
    for kind_index in sampler.sample_integers(0, len(kinds) - 1, batch).tolist():
        coordinates, amplitudes = _GENERATORS[kinds[kind_index]](sampler, sizes)
        is_inside = ((coordinates >= 0) & (coordinates <= sizes - 1)).all(1)
        scenes.append((coordinates[is_inside].cpu(), amplitudes[is_inside].cpu()))
    coordinates, amplitudes = (pad_sequence(list(x), batch_first=True) for x in zip(*scenes, strict=True))
    axes, spacings, origin = _get_axes(grid)
    positions = origin.repeat(*amplitudes.shape, 1)
    positions[..., axes] += coordinates * spacings
    return Scatterers(positions, amplitudes)


def _apply_to_groups(
    scatterers: Scatterers, A: Operator, purpose: str, compute: Callable[[Any, Tensor, Tensor], Tensor]
) -> Tensor:
    """Concatenate `compute(base, positions, amplitudes)` over groups of scenes that share a base of `A`.

    `positions` (count, 3) lists a group's scatterers, and each scene has a row of `amplitudes` (..., count).
    """
    bases, (positions, amplitudes) = get_mimo_bases(A, purpose), scatterers
    if amplitudes.ndim != 2 or positions.shape != (*amplitudes.shape, 3):
        raise ValueError(
            "scatterers must have positions (batch, count, 3) and amplitudes (batch, count), "
            f"got {tuple(positions.shape)} and {tuple(amplitudes.shape)}"
        )
    if A.batch_shape not in ((), (1,), (len(amplitudes),)):
        raise ValueError(f"A must carry no batch or one of {len(amplitudes)} scenes, got {A.batch_shape}")
    results, group_size = [], MAX_GROUP_SIZE if len(bases) == 1 else 1
    for start in range(0, len(amplitudes), group_size):
        group = amplitudes[start : start + group_size]
        is_used = group != 0
        is_used[:, 0] = True  # an operator needs at least one point
        rows = torch.block_diag(*(row[mask] for row, mask in zip(group, is_used, strict=True)))
        group_positions = positions[start : start + group_size].cpu()[is_used.cpu()].double()
        results.append(compute(bases[start % len(bases)], group_positions, rows + 0j))
    return torch.cat(results)


def measure_scatterers(scatterers: Scatterers, A: Operator) -> Tensor:
    """Return the noise-free data of scatterers at their exact positions.

    Parameters
    ----------
    scatterers
        The scenes, which may also lie outside the grid.
    A
        A `MimoOperator`, which may be weighted or stacked. Only its voxels are not used.

    Returns
    -------
    Tensor
        (batch, *data_shape), on the device and in the precision of the amplitudes.
    """

    def measure(base: MimoOperator, positions: Tensor, amplitudes: Tensor) -> Tensor:
        return MimoOperator(base.geometry, positions, spreading=base.spreading, tol=base.tol)(amplitudes)

    y = _apply_to_groups(scatterers, A, "measure_scatterers", measure)
    return y * A.weights(like=y)


def project_scatterers(scatterers: Scatterers, A: Operator) -> Tensor:
    """Return the complex image of scatterers on a grid, which is the target of a reconstruction.

    A cubic kernel spreads each scatterer over 4 voxels on each axis, with the phase of the mean path through
    each voxel. A scatterer at a voxel's position gives that voxel alone.

    Parameters
    ----------
    scatterers
        The scenes.
    A
        A `MimoOperator` on a `Grid`, which may be weighted or stacked.

    Returns
    -------
    Tensor
        (batch, *image_shape), on the device and in the precision of the amplitudes.
    """
    grid = _get_grid(A, "project_scatterers")
    axes, spacings, origin = _get_axes(grid)

    def spread(image: Tensor, positions: Tensor, amplitudes: Tensor) -> None:
        terms, indices = amplitudes[:, None], torch.zeros_like(amplitudes[:, None], dtype=torch.int64)
        for axis, coordinates in zip(axes, ((positions - origin)[:, axes] / spacings).T, strict=True):
            axis_indices, axis_weights = compute_taps(coordinates, grid.shape[axis])
            indices = (indices[:, :, None] * grid.shape[axis] + axis_indices[:, None]).flatten(1)
            terms = (terms[:, :, None] * axis_weights[:, None]).flatten(1)
        image.index_add_(0, indices.flatten(), terms.flatten().to(image.dtype))

    def project(base: MimoOperator, positions: Tensor, amplitudes: Tensor) -> Tensor:
        rows = amplitudes.cpu() * compute_carrier(base.geometry, positions.numpy()).conj()
        images = amplitudes.new_zeros(len(rows), math.prod(grid.shape), device="cpu")
        for image, row in zip(images, rows, strict=True):
            for chunk in row.nonzero()[:, 0].split(MAX_CHUNK_SIZE):
                spread(image, positions[chunk], row[chunk])
        carrier = compute_carrier(base.geometry, list_positions(grid))
        return images.reshape(-1, *grid.shape).to(amplitudes.device) * carrier.to(amplitudes)

    return _apply_to_groups(scatterers, A, "project_scatterers", project)
