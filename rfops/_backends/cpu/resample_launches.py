"""A resampling's tables and jobs."""

import math

import numpy as np
import torch
from torch import Tensor

from rfops._backends.cpu.jit.kernel_params import PackedParams
from rfops._backends.cpu.jit.launch import KernelLaunch, ScratchLayout, select_worker_count
from rfops._backends.cpu.kernels import resample
from rfops._backends.cpu.problem_tables import CpuTables, pack_table
from rfops._backends.cpu.steps import Register, StepBuilder
from rfops._backends.memory import to_host_tensor
from rfops._core.cache import Cache
from rfops._core.indexing import ceil_div
from rfops._planning.coarsening.nodes import Nodes
from rfops._planning.coarsening.resample import Resampling


def _build_symmetric_weights(matrix: np.ndarray) -> np.ndarray:
    """Return the weights of the sums and differences of mirrored points, laid out as in `ResampleTables`."""
    target_count, source_count = matrix.shape
    row_count = ceil_div(target_count, resample.ROWS_PER_BLOCK) * resample.PAIRS_PER_BLOCK
    pair_count = ceil_div(source_count, 2)
    upper_rows = matrix.take(range(row_count), 0, mode="clip")
    direct, mirrored = upper_rows[:, :pair_count], upper_rows[:, ::-1][:, :pair_count]
    weights = np.stack([direct + mirrored, direct - mirrored], -1) / 2
    weights[:, source_count // 2 :] /= 2  # a middle point is its own mirror image
    return weights.reshape(-1, resample.PAIRS_PER_BLOCK, pair_count, 2).swapaxes(1, 2)


def _build_segment_tables(
    segment_nodes: tuple[Nodes, ...], prolongs: bool, real_dtype: np.dtype
) -> tuple[Tensor, Tensor]:
    """Return the segment table and the weights. Segments of one size share their weights."""
    matrices = [nodes.weights if prolongs else nodes.weights.T for nodes in segment_nodes]
    blocks, offsets, offset = [], {}, 0
    for shape, matrix in {matrix.shape: matrix for matrix in matrices}.items():
        blocks.append(_build_symmetric_weights(matrix).ravel())
        offsets[shape], offset = offset, offset + blocks[-1].size
    target_counts, source_counts = np.array([matrix.shape for matrix in matrices]).T
    segments = np.column_stack(
        [
            source_counts.cumsum() - source_counts,
            source_counts,
            target_counts.cumsum() - target_counts,
            target_counts,
            [offsets[matrix.shape] for matrix in matrices],
        ]
    )
    return to_host_tensor(segments), to_host_tensor(np.concatenate(blocks).astype(real_dtype))


class ResampleLaunches:
    """Moves one subproblem's images between a grid and the same grid with one axis resampled."""

    def __init__(self, tables: CpuTables, resampling: Resampling) -> None:
        fine, axis = resampling.fine, resampling.axis
        lane_count, real_dtype = tables.lane_count, tables.real_dtype
        self._tables, self._resampling, self._packed_tables = tables, resampling, Cache()
        self._job_count = ceil_div(fine.count, fine.grid_shape[axis] * lane_count) * len(resampling.segments)
        self._cost = tables.costs.estimate_resampling(fine.count, resampling.nodes_per_segment, 1)
        max_length = max(len(nodes.source_positions) for nodes in resampling.segments) + 1  # for whole pairs
        self._scratch = ScratchLayout(
            resample.ResampleBuffers(
                line_offsets=(torch.int64, 2 * lane_count),
                squared_distances=(torch.float64, 2 * lane_count),
                phasors=(real_dtype, 4 * max_length * lane_count),
                values=(real_dtype, 2 * max_length * lane_count),
                sums=(real_dtype, 2 * resample.ROWS_PER_BLOCK * lane_count),
            )
        )

    def _pack_tables(self, prolongs: bool) -> PackedParams:
        resampling, tables = self._resampling, self._tables
        fine_offsets, coarse_offsets, other_offsets = resampling.compute_squared_offsets()
        options = resampling.segments, prolongs, tables.accuracy.real_dtype
        fields = (
            *tables.costs.tables.get(options, _build_segment_tables, *options),
            *((coarse_offsets, fine_offsets) if prolongs else (fine_offsets, coarse_offsets)),
            *other_offsets,
            math.prod(resampling.fine.grid_shape[resampling.axis + 1 :]),
            resampling.carrier,
            int(resampling.is_monostatic),
        )
        return pack_table(resample.ResampleTables._make(fields))

    def _create_launch(self, batch_size: int, prolongs: bool, accumulates: bool) -> KernelLaunch:
        dtype, packed_tables = (
            self._tables.dtype,
            self._packed_tables.get(prolongs, self._pack_tables, prolongs),
        )
        params = resample.ResampleParams(dtype, dtype, packed_tables, int(accumulates))
        worker_count = select_worker_count(self._cost * batch_size)
        return KernelLaunch(resample.resample_images, params, self._scratch, self._job_count, worker_count)

    def add_restriction(self, builder: StepBuilder, images: Register, batch_size: int) -> Register:
        launch = self._create_launch(batch_size, prolongs=False, accumulates=False)
        return builder.add_launch(launch, images, (batch_size, self._resampling.coarse.count))

    def add_prolongation(
        self, builder: StepBuilder, images: Register, batch_size: int, total: Register | None
    ) -> Register:
        """Add the adjoint of the restriction, which accumulates into `total` if that is given."""
        target = builder.allocate(batch_size, self._resampling.fine.count) if total is None else total
        builder.add(
            self._create_launch(batch_size, prolongs=True, accumulates=total is not None), images, target
        )
        return target
