"""Turns a plan into programs: one native call for each operation."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from rfops._backends.cuda.device import Gpu
from rfops._backends.cuda.operands import NO_GRADIENT, ImageOutput, Operands
from rfops._backends.cuda.program import EMPTY, Buffer, Params, Program, ProgramBuilder, Slot, SlotBinding
from rfops._backends.cuda.resample_launches import add_resample
from rfops._backends.cuda.voxel_stage import count_general_splits
from rfops._backends.interface import Executor, GradientTarget, Mode, Operation
from rfops._backends.memory import to_contiguous
from rfops._core.cache import Cache
from rfops._core.indexing import ceil_div
from rfops._planning.plan import Branch, Plan, Subproblem, build_resampling_tree

WeightShape = tuple[int, ...] | None  # of squared weights (batch_size or 1, P or 1, K or 1)


def run_program(
    program: Program, auxiliary: Tensor | None, source: Tensor, output_shape: Sequence[int]
) -> Tensor:
    source = to_contiguous(source, source.dtype)
    return run_program_into(program, auxiliary, source, program.gpu.allocate(output_shape, source.dtype))


def run_program_into(program: Program, auxiliary: Tensor | None, source: Tensor, target: Tensor) -> Tensor:
    workspace = program.gpu.allocate((program.workspace_bytes,), torch.uint8)
    auxiliary_address = 0 if auxiliary is None else auxiliary.data_ptr()
    program.run((0, source.data_ptr(), target.data_ptr(), workspace.data_ptr(), auxiliary_address))
    return target


def _list_channel_pairs(plan: Plan) -> np.ndarray:
    """Return each computed channel's index in the data, and that of its reciprocal or -1."""
    if plan.reciprocal_channels is None:
        return np.column_stack([np.arange(len(plan.problem.pairs)), np.full(len(plan.problem.pairs), -1)])
    first, second = plan.reciprocal_channels.channel_pairs
    return np.column_stack([first, np.where(second == first, -1, second)])


def _sum_partial_rows(partials: Tensor) -> Tensor:
    """Sum over the second axis. A single row, which may be as large as a table of delays, is not copied."""
    return partials[:, 0] if partials.shape[1] == 1 else partials.sum(1)


class CudaExecutor(Executor):
    def __init__(self, plan: Plan, gpu: Gpu) -> None:
        super().__init__(plan)
        self.gpu, self._programs, self._channel_pairs = gpu, Cache(), _list_channel_pairs(plan)
        self.data_shape = len(plan.problem.pairs), len(plan.problem.freqs)
        self.voxel_count = plan.problem.voxels.count

    def get_program(self, mode: Mode, weight_shape: WeightShape = None) -> Program:
        return self._programs.get((mode, weight_shape), self._build, mode, self.plan.batch_size, weight_shape)

    def get_operation(self, mode: Mode, squared_weights: Tensor | None = None) -> Operation:
        if squared_weights is None:
            return partial(run_program, self.get_program(mode), None)
        return partial(
            run_program, self.get_program(mode, squared_weights.shape), squared_weights.contiguous()
        )

    def compute_tx_gradient(self, scenes: Tensor, data: Sequence[Tensor], target: GradientTarget) -> Tensor:
        launches = self.plan.subproblems[0].kernel_config
        problem, rows, tile_count = self.plan.problem, launches.gradient_rows, launches.gradient_tile_count
        row_shape = {
            GradientTarget.ANTENNAS: (len(rows), 3),
            GradientTarget.VOXELS: (self.voxel_count, 3),
            GradientTarget.LAYERS: (2 * len(problem.layers.interfaces) + 1 if problem.layers else 0,),
            GradientTarget.TABLES: (len(problem.tx), self.voxel_count),
        }[target]
        row_length = math.prod(row_shape)
        # The partial sums have the rows of kernels/common/geometry_gradient.cuh.
        if target in (GradientTarget.VOXELS, GradientTarget.TABLES):
            row_count = self._count_partial_rows(tile_count, 8 * row_length * len(data))
            block_count = row_count * tile_count
        else:
            warp_count = self.gpu.module.THREAD_TILE // self.gpu.module.WARP_SIZE
            block_count = self._count_partial_rows(1, 8 * row_length * warp_count)
            row_count = block_count * warp_count
        result_count = len(data) if target == GradientTarget.TABLES else 1
        partials = scenes.new_zeros(result_count, row_count, *row_shape, dtype=torch.float64)
        for quantity, source in enumerate(data):
            gradient = {
                "partials": Buffer(Slot.OUTPUT, 0, partials[0].nbytes),
                "block_count": block_count,
                "tile_count": tile_count,
                "row_length": row_length,
                "target": target,
                "quantity": quantity,
            }
            key = "gradient", target, quantity, block_count
            program = self._programs.get(key, self._build, Mode.ADJOINT, len(scenes), None, gradient)
            run_program_into(program, scenes, source, partials[quantity % result_count])
        sums = _sum_partial_rows(partials)
        if target != GradientTarget.ANTENNAS:
            return sums if target == GradientTarget.TABLES else sums[0]
        # Only zeros from padding share a row, so the order of these additions does not matter.
        indices = self.gpu.upload(rows)
        self.gpu.record_stream(indices)
        return sums.new_zeros(len(problem.tx), 3).index_add_(0, indices, sums[0])

    def compute_channel_sums(self, data: Tensor) -> tuple[Tensor, Tensor]:
        """As `Backend.compute_channel_sums`."""
        batch_size, module = len(data), self.gpu.module
        job_count = ceil_div(batch_size, module.INTERPOLATE_GROUP) * ceil_div(
            self.voxel_count, module.THREAD_TILE
        )
        split_count = self._count_partial_rows(job_count, 8 * batch_size * self.voxel_count)
        energies = data.new_zeros(batch_size, split_count, self.voxel_count, dtype=torch.float64)
        program = self._programs.get(
            ("channel_sums", batch_size),
            self._build,
            Mode.ADJOINT,
            batch_size,
            None,
            None,
            energies[0].nbytes,
        )
        sums = run_program(program, energies, data, (batch_size, self.voxel_count))
        return sums, _sum_partial_rows(energies)

    def _count_partial_rows(self, blocks_per_row: int, row_bytes: int) -> int:
        tables = self.plan.subproblems[0].kernel_config.tables
        return count_general_splits(tables, blocks_per_row, tables.max_workspace_bytes, row_bytes)

    def _build(
        self,
        mode: Mode,
        batch_size: int,
        weight_shape: WeightShape,
        gradient: Params | None = None,
        item_energy_bytes: int = 0,
    ) -> Program:
        subproblems = self.plan.subproblems
        chunk_size = min(subproblem.batch_chunk_size for subproblem in subproblems)
        builder = ProgramBuilder(self.gpu, subproblems[0].accuracy.is_double)
        image_bytes = self.voxel_count * builder.complex_bytes
        data_bytes = self.data_shape[0] * self.data_shape[1] * builder.complex_bytes
        weight_batch_size, weight_channel_count, weight_frequency_count = weight_shape or (1, 1, 1)
        weight_bytes = 8 * weight_channel_count * weight_frequency_count if weight_shape else 0
        if chunk_size < batch_size:
            auxiliary_stride = item_energy_bytes or weight_bytes * (weight_batch_size > 1)
            item_strides = {
                Slot.INPUT: data_bytes if mode == Mode.ADJOINT else image_bytes,
                Slot.OUTPUT: 0 if gradient else data_bytes if mode == Mode.FORWARD else image_bytes,
                Slot.AUXILIARY: image_bytes if gradient else auxiliary_stride,
            }
            chunk_count, remainder = divmod(batch_size, chunk_size)
            loops = (0, chunk_size, chunk_count), (batch_size - remainder, remainder, 1)
            for first_item, item_count, iteration_count in loops[: 1 + (remainder > 0)]:
                chunk_weight_shape = weight_shape and (min(weight_batch_size, item_count), *weight_shape[1:])
                bindings = (
                    SlotBinding(slot, slot, first_item * stride, item_count * stride)
                    for slot, stride in item_strides.items()
                )
                body = self._build(mode, item_count, chunk_weight_shape, gradient, item_energy_bytes)
                builder.add_loop(body, iteration_count, *bindings)
            return builder.build()

        data_slot = Slot.OUTPUT if mode == Mode.FORWARD else Slot.INPUT
        data = {
            "values": EMPTY if mode == Mode.NORMAL else Buffer(data_slot, 0, batch_size * data_bytes),
            "squared_weights": Buffer(Slot.AUXILIARY, 0, weight_batch_size * weight_bytes),
            "channel_count": self.data_shape[0],
            "frequency_count": self.data_shape[1],
            "weight_item_stride": weight_channel_count * weight_frequency_count * (weight_batch_size > 1),
            "weight_channel_stride": weight_frequency_count * (weight_channel_count > 1),
            "weight_frequency_stride": int(weight_frequency_count > 1),
        }
        source, target, scenes = (
            Buffer(slot, 0, batch_size * image_bytes) for slot in (Slot.INPUT, Slot.OUTPUT, Slot.AUXILIARY)
        )
        operands = Operands(
            mode,
            batch_size,
            source,
            ImageOutput(EMPTY if gradient else target),
            data,
            self._channel_pairs,
            np.arange(self.data_shape[1]),
            gradient | {"scenes": scenes} if gradient else NO_GRADIENT,
            Buffer(Slot.AUXILIARY, 0, batch_size * item_energy_bytes) if item_energy_bytes else EMPTY,
        )
        _add_nodes(builder, build_resampling_tree(subproblems), operands)
        return builder.build()


def _add_nodes(builder: ProgramBuilder, nodes: Sequence[Branch | Subproblem], operands: Operands) -> None:
    """Add the launches for nodes on one grid. `operands` has the whole problem's channels and frequencies."""
    for index, node in enumerate(nodes):
        own_operands = operands._replace(output=ImageOutput(operands.output.images, accumulates=index > 0))
        with builder.workspace.open_scope():
            if isinstance(node, Branch):
                _add_branch(builder, node, own_operands)
            else:
                own_operands = own_operands._replace(
                    channels=operands.channels[node.channel_indices],
                    frequency_indices=node.frequency_indices,
                )
                node.kernel_config.add_to(builder, own_operands)
                own_operands.output.finish(builder)


def _add_branch(builder: ProgramBuilder, branch: Branch, operands: Operands) -> None:
    """Add the launches for the children, between the resamplings to their grid and back."""
    resampling, output = branch.resampling, operands.output
    coarse_bytes = operands.batch_size * resampling.coarse.count * builder.complex_bytes
    source, target = (
        builder.workspace.allocate(is_used * coarse_bytes)
        for is_used in (operands.has_forward, operands.has_adjoint)
    )
    if operands.has_forward:
        add_resample(builder, resampling, operands.images, source, prolongs=False)
    _add_nodes(builder, branch.children, operands._replace(images=source, output=ImageOutput(target)))
    if operands.has_adjoint:
        add_resample(
            builder, resampling, target, output.images, prolongs=True, accumulates=output.accumulates
        )
