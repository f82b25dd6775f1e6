"""Steps that run smaller problems in place of the whole: on coarser grids, or without reciprocal channels."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rfops._backends.cpu.resample_launches import ResampleLaunches
from rfops._backends.cpu.steps import Register, StepBuilder
from rfops._backends.cpu.weights import Weights
from rfops._backends.interface import GradientTarget
from rfops._backends.memory import to_host_tensor
from rfops._planning.plan import Subproblem
from rfops._planning.reciprocity import ReciprocalChannels


class OperatorSteps(Protocol):
    """Adds the steps of an operation to a builder, and returns the register of its result."""

    def add_forward(self, builder: StepBuilder, images: Register) -> Register: ...

    def add_adjoint(self, builder: StepBuilder, data: Register) -> Register: ...

    def add_normal(self, builder: StepBuilder, images: Register, weights: Weights | None) -> Register: ...


class DifferentiableSteps(OperatorSteps, Protocol):
    def add_tx_gradient(
        self, builder: StepBuilder, scenes: Register, data: Sequence[Register], target: GradientTarget
    ) -> Register: ...


def _to_index(indices: np.ndarray) -> slice | Tensor:
    is_contiguous = indices[-1] - indices[0] + 1 == len(indices)
    return slice(int(indices[0]), int(indices[-1]) + 1) if is_contiguous else to_host_tensor(indices)


def _select(data: Tensor, index: tuple) -> Tensor:
    return data[index].contiguous()


class CoarseSubproblem(NamedTuple):
    subproblem: Subproblem
    steps: DifferentiableSteps

    def get_data_index(self, has_channels: bool = True, has_frequencies: bool = True) -> tuple:
        """Index the subproblem in the whole problem's data, or in weights whose axes may broadcast."""
        channels = _to_index(self.subproblem.channel_indices) if has_channels else slice(None)
        frequencies = _to_index(self.subproblem.frequency_indices) if has_frequencies else slice(None)
        if isinstance(channels, Tensor) and isinstance(frequencies, Tensor):
            channels = channels[:, None]
        return slice(None), channels, frequencies

    def add_weight_selection(self, builder: StepBuilder, weights: Weights | None) -> Weights | None:
        if weights is None:
            return None
        batch_size, has_channels, has_frequencies = (
            weights.shape[0],
            weights.shape[1] > 1,
            weights.shape[2] > 1,
        )
        with builder.open_setup():
            value = builder.add(_select, weights.value, self.get_data_index(has_channels, has_frequencies))
        channel_count = len(self.subproblem.channel_indices) if has_channels else 1
        return Weights(
            value,
            (batch_size, channel_count, len(self.subproblem.frequency_indices) if has_frequencies else 1),
        )


class CoarseBranch(NamedTuple):
    launches: ResampleLaunches
    children: "CoarseNodes"


CoarseNodes = list[CoarseBranch | CoarseSubproblem]


class CoarsenedSteps:
    """Runs each subproblem on its own grid."""

    def __init__(self, nodes: CoarseNodes, data_shape: tuple[int, int, int], tx_count: int) -> None:
        self._nodes, self._data_shape, self._tx_count = nodes, data_shape, tx_count
        self._batch_size = data_shape[0]

    def _add_restrictions(
        self, builder: StepBuilder, nodes: CoarseNodes, images: Register
    ) -> Iterator[tuple[CoarseSubproblem, Register]]:
        """Yield each subproblem with the images on its grid, whose steps are added only when it is due."""
        for node in nodes:
            if isinstance(node, CoarseSubproblem):
                yield node, images
            else:
                restricted = node.launches.add_restriction(builder, images, self._batch_size)
                yield from self._add_restrictions(builder, node.children, restricted)

    def _add_prolonged_sum(
        self,
        builder: StepBuilder,
        nodes: CoarseNodes,
        add_term: Callable[[CoarseSubproblem, Register], Register],
        source: Register,
        is_image: bool,
    ) -> Register:
        """Sum the subproblems' terms. Each gets `source`, restricted to its grid if that `is_image`."""
        total = None
        for node in nodes:
            if isinstance(node, CoarseSubproblem):
                term = add_term(node, source)
                total = term if total is None else builder.add(Tensor.add_, total, term)
            else:
                own_source = (
                    node.launches.add_restriction(builder, source, self._batch_size) if is_image else source
                )
                term = self._add_prolonged_sum(builder, node.children, add_term, own_source, is_image)
                total = node.launches.add_prolongation(builder, term, self._batch_size, total)
        assert total is not None
        return total

    def add_forward(self, builder: StepBuilder, images: Register) -> Register:
        data = builder.allocate(*self._data_shape)
        for coarse, coarse_images in self._add_restrictions(builder, self._nodes, images):
            coarse_data = coarse.steps.add_forward(builder, coarse_images)
            builder.add(Tensor.__setitem__, data, coarse.get_data_index(), coarse_data)
        return data

    def add_adjoint(self, builder: StepBuilder, data: Register) -> Register:
        def add_term(coarse: CoarseSubproblem, all_data: Register) -> Register:
            return coarse.steps.add_adjoint(builder, builder.add(_select, all_data, coarse.get_data_index()))

        return self._add_prolonged_sum(builder, self._nodes, add_term, data, is_image=False)

    def add_normal(self, builder: StepBuilder, images: Register, weights: Weights | None) -> Register:
        def add_term(coarse: CoarseSubproblem, coarse_images: Register) -> Register:
            return coarse.steps.add_normal(
                builder, coarse_images, coarse.add_weight_selection(builder, weights)
            )

        return self._add_prolonged_sum(builder, self._nodes, add_term, images, is_image=True)

    def add_tx_gradient(
        self, builder: StepBuilder, scenes: Register, data: Sequence[Register], target: GradientTarget
    ) -> Register:
        # The other targets belong to problems that are never coarsened.
        assert target == GradientTarget.ANTENNAS
        total = builder.add(_create_zero_gradient, scenes, self._tx_count)
        for coarse, coarse_scenes in self._add_restrictions(builder, self._nodes, scenes):
            coarse_data = [builder.add(_select, rows, coarse.get_data_index()) for rows in data]
            gradient = coarse.steps.add_tx_gradient(builder, coarse_scenes, coarse_data, target)
            builder.add(
                Tensor.index_add_, total, 0, to_host_tensor(coarse.subproblem.transmitter_indices), gradient
            )
        return total


def _create_zero_gradient(reference: Tensor, tx_count: int) -> Tensor:
    return reference.new_zeros(tx_count, 3, dtype=torch.float64)


def _sum_pairs(data: Tensor, first: Tensor, second: Tensor, factors: Tensor) -> Tensor:
    return data.index_select(1, first).add_(data.index_select(1, second)).mul_(factors)


class ReciprocalSteps:
    """Runs one channel of each reciprocal pair, and shares its result with the other."""

    def __init__(self, steps: OperatorSteps, channels: ReciprocalChannels, real_dtype: np.dtype) -> None:
        self._steps, self._merged_indices = steps, to_host_tensor(channels.merged_indices)
        counts = 1 + (channels.channel_pairs[0] != channels.channel_pairs[1])[None, :, None]
        self._counts = to_host_tensor(counts.astype(np.float64))
        # A channel without a reciprocal is listed twice, so its sum is halved.
        self._pair_tables = (
            *map(to_host_tensor, channels.channel_pairs),
            to_host_tensor((counts / 2).astype(real_dtype)),
        )

    def add_forward(self, builder: StepBuilder, images: Register) -> Register:
        return builder.add(
            torch.index_select, self._steps.add_forward(builder, images), 1, self._merged_indices
        )

    def add_adjoint(self, builder: StepBuilder, data: Register) -> Register:
        return self._steps.add_adjoint(builder, builder.add(_sum_pairs, data, *self._pair_tables))

    def add_normal(self, builder: StepBuilder, images: Register, weights: Weights | None) -> Register:
        if weights is None:
            return self._steps.add_normal(builder, images, Weights(self._counts, self._counts.shape))
        with builder.open_setup():
            if weights.shape[1] == 1:
                merged = builder.add(torch.mul, weights.value, self._counts)
            else:
                merged = builder.add(_sum_pairs, weights.value, *self._pair_tables)
        shape = weights.shape[0], self._counts.shape[1], weights.shape[2]
        return self._steps.add_normal(builder, images, Weights(merged, shape))
