"""The launches that sum the channels' terms of the adjoint, and their squared magnitudes, in one pass."""

from typing import Any

import torch
from torch import Tensor

from rfops._backends.cpu.band_launches import BandLaunches
from rfops._backends.cpu.jit.launch import KernelLaunch, ScratchLayout
from rfops._backends.cpu.kernels import coherence
from rfops._backends.cpu.steps import INPUT, StepBuilder
from rfops._core.allocation import allocate_tensor
from rfops._core.indexing import split_into_chunks
from rfops._planning.plan import Subproblem


class CoherenceLaunches(BandLaunches):
    """The one band of a subproblem."""

    def compute_channel_sums(self, subproblem: Subproblem, data: Tensor) -> tuple[Tensor, Tensor]:
        """As `Backend.compute_channel_sums`."""
        shape = len(data), subproblem.problem.voxels.count
        sums, energies = data.new_empty(shape), data.new_empty(shape, dtype=torch.float64)
        first_channels, *other_channels = split_into_chunks(data.shape[1], subproblem.channel_chunk_size)
        if other_channels:
            sums = sums.to(torch.complex128)
        for rows in zip(*(x.split(subproblem.batch_chunk_size) for x in (data, sums, energies)), strict=True):
            batch_data, batch_sums, batch_energies = rows
            batch_sums.copy_(self._sum_channels(batch_data, first_channels, batch_energies))
            for channels in other_channels:
                chunk_energies = torch.empty_like(batch_energies)
                batch_sums.add_(self._sum_channels(batch_data, channels, chunk_energies))
                batch_energies.add_(chunk_energies)
        return sums.to(data.dtype), energies

    def _sum_channels(self, data: Tensor, channels: range, energies: Tensor) -> Tensor:
        """Return the sum of the terms of `channels`, and write that of their energies."""
        builder = StepBuilder(data.dtype)
        steps = builder.build(data.shape, self.add_transform_adjoint(builder, INPUT, len(data), channels))
        profiles, sums = steps.run(data, (-1,)), allocate_tensor(energies.shape, data.dtype, data.device)
        params, worker_count = self._build_voxel_params(len(data), channels)
        buffers: Any = self._voxel_scratch.buffers
        KernelLaunch(
            coherence.SINGLE_KERNEL if self.group_size == 1 else coherence.BATCHED_KERNEL,
            coherence.ChannelSumParams(params._replace(images=sums, profiles=profiles), energies),
            ScratchLayout(
                coherence.ChannelSumBuffers._make([*buffers, (torch.float64, buffers.values[1] // 2)])
            ),
            params.group_split_count * params.tile_count,
            worker_count,
        )()
        return sums
