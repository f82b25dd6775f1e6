"""Launches that move images to a subproblem's coarser grid and back."""

import math
from functools import lru_cache

import numpy as np

from rfops._backends.cuda.program import Buffer, ProgramBuilder
from rfops._planning.coarsening.nodes import Nodes
from rfops._planning.coarsening.resample import Resampling

WEIGHT_VECTOR = 4


@lru_cache(maxsize=16)
def _build_chunks(
    segments: tuple[Nodes, ...], prolongs: bool, chunk_size: int, is_double: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `Chunk` table and the weights. Segments of one size share their weights."""
    chunks, blocks, offsets = [], [], {}
    first_source = first_target = offset = 0
    for nodes in segments:
        matrix = nodes.weights.T if prolongs else nodes.weights  # (sources, targets)
        for first in range(0, matrix.shape[1], chunk_size):
            block = matrix[:, first : first + chunk_size]
            if (key := (matrix.shape, first)) not in offsets:
                blocks.append(np.pad(block, ((0, 0), (0, chunk_size - block.shape[1]))))
                offsets[key], offset = offset, offset + blocks[-1].size // WEIGHT_VECTOR
            chunks.append((first_source, len(block), first_target + first, block.shape[1], offsets[key]))
        first_source, first_target = first_source + matrix.shape[0], first_target + matrix.shape[1]
    return np.array(chunks, np.int32), np.concatenate(blocks).astype(np.float64 if is_double else np.float32)


def add_resample(
    builder: ProgramBuilder,
    resampling: Resampling,
    source: Buffer,
    target: Buffer,
    *,
    prolongs: bool,
    accumulates: bool = False,
) -> None:
    """Add the restriction to the coarse grid, or its adjoint if `prolongs`."""
    fine, axis, warp_count = resampling.fine, resampling.axis, builder.gpu.module.RESAMPLE_WARPS
    fine_squares, coarse_squares, squares = resampling.compute_squared_offsets()
    target_count = max(nodes.weights.shape[0 if prolongs else 1] for nodes in resampling.segments)
    targets_per_thread = WEIGHT_VECTOR * (1 if target_count <= WEIGHT_VECTOR * warp_count else 2)
    chunks, weights = _build_chunks(
        resampling.segments, prolongs, targets_per_thread * warp_count, builder.is_double
    )
    builder.add_kernel(
        "resample",
        source=source,
        target=target,
        chunks=chunks,
        weights=weights,
        source_squares=coarse_squares if prolongs else fine_squares,
        target_squares=fine_squares if prolongs else coarse_squares,
        slow_squares=squares[0],
        fast_squares=squares[1],
        stride=math.prod(fine.grid_shape[axis + 1 :]),
        cycles_per_metre=resampling.carrier,
        batch_size=(target if prolongs else source).byte_count // (fine.count * builder.complex_bytes),
        targets_per_thread=targets_per_thread,
        is_monostatic=resampling.is_monostatic,
        accumulates=accumulates,
    )
