"""The range method's kernels for one band: tables, buffer sizes and jobs.

`channels` is a range in the order of `Problem.channels`. Profiles are (batch groups, channels, bins, group).
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rfops._backends.cpu.cost_model import TileConfig
from rfops._backends.cpu.jit.kernel_params import PackedParams
from rfops._backends.cpu.jit.launch import (
    KernelLaunch,
    ScratchLayout,
    select_split_count,
    select_worker_count,
)
from rfops._backends.cpu.kernels import (
    range_transform,
    spread_interpolate,
    spread_interpolate_batched,
    spread_interpolate_single,
)
from rfops._backends.cpu.kernels.fft import build_fft_plan
from rfops._backends.cpu.kernels.model_call import MAX_TERM_COUNT
from rfops._backends.cpu.kernels.propagation import PHASOR_BUFFER_SIZE, POSITION_BUFFER_SIZE
from rfops._backends.cpu.kernels.tiles import PLANE_PITCH, TILE_CAPACITY
from rfops._backends.cpu.kernels.two_way_path import ANTENNA_CACHE_SIZE
from rfops._backends.cpu.problem_tables import CpuTables, launch_tx_gradient, pack_table
from rfops._backends.cpu.steps import INPUT, Register, StepBuilder
from rfops._backends.cpu.weights import Weights
from rfops._backends.interface import GradientTarget
from rfops._backends.memory import to_host_tensor
from rfops._core.indexing import ceil_div, split_into_chunks
from rfops._core.kernel_types import Static
from rfops._planning.bands import Band


class BandLaunches:
    def __init__(self, tables: CpuTables, band: Band, group_size: int, tile_config: TileConfig) -> None:
        self.tables, self.band, self.group_size = tables, band, Static(group_size)
        self.frequency_indices = (
            None if band.frequency_indices is None else to_host_tensor(band.frequency_indices)
        )
        self._spread_params = pack_table(band.build_spread_params())
        self._transform_params = pack_table(band.build_transform_params())
        self._fft_plan = pack_table(build_fft_plan(band.fft_length, tables.accuracy.real_dtype))
        self._tile_layout = tables.get_tile_layout(tile_config)
        self._tile_count = len(self._tile_layout.params.extents)
        self._voxel_cost = tables.costs.estimate_voxel_stage(band, group_size, 1, tile_config)
        self._transform_cost = tables.costs.estimate_range_transform(band, group_size)

        is_single, tap_count = group_size == 1, band.kernel.tap_count
        real_dtype, lane_count = tables.real_dtype, tables.lane_count
        self._kernels = spread_interpolate.SINGLE_KERNELS if is_single else spread_interpolate.BATCHED_KERNELS
        self._max_job_group_count = self._kernels.max_job_group_count
        polynomial_pitch = spread_interpolate_single.get_row_pitch(tap_count, lane_count) if is_single else 0
        self._voxel_scratch = ScratchLayout(
            spread_interpolate.SpreadInterpolateBuffers(
                positions=(torch.float64, POSITION_BUFFER_SIZE),
                voxel_slots=(torch.int64, 2 * TILE_CAPACITY),
                values=(
                    real_dtype,
                    max(self._max_job_group_count, MAX_TERM_COUNT)
                    * spread_interpolate.get_values_size(group_size),
                ),
                phasors=(real_dtype, ANTENNA_CACHE_SIZE * PHASOR_BUFFER_SIZE),
                bins=(torch.int32, ANTENNA_CACHE_SIZE * PLANE_PITCH),
                cache_entries=(torch.int64, ANTENNA_CACHE_SIZE * spread_interpolate.CACHE_ENTRY_COLUMNS),
                bin_indices=(torch.int32, TILE_CAPACITY),
                factors=(real_dtype, spread_interpolate_batched.get_factor_pitch(tap_count) * TILE_CAPACITY),
                polynomials=(real_dtype, polynomial_pitch * band.bin_count),
                list_heads=(torch.int32, band.bin_count),
                scene=(real_dtype, 2 * group_size * TILE_CAPACITY),
            )
        )
        self._transform_scratch = ScratchLayout(
            range_transform.RangeTransformBuffers(
                (real_dtype, 2 * lane_count * band.fft_length), (real_dtype, 2 * lane_count * lane_count)
            )
        )

    def _get_profile_shape(self, batch_size: int, channels: range) -> tuple[int, ...]:
        return ceil_div(batch_size, self.group_size), len(channels), self.band.bin_count, self.group_size

    def _build_voxel_params(
        self, batch_size: int, channels: range
    ) -> tuple[spread_interpolate.SpreadInterpolateParams, int]:
        """Return the parameters for all tiles without splits, and the worker count."""
        tables, group_count = self.tables, ceil_div(batch_size, self.group_size)
        params = spread_interpolate.SpreadInterpolateParams(
            images=tables.dtype,
            profiles=tables.dtype,
            antennas=tables.antennas,
            tile_layout=self._tile_layout,
            channels=tables.channels,
            spread_params=self._spread_params,
            batch_group_size=self.group_size,
            voxel_count=tables.problem.voxels.count,
            group_count=group_count,
            group_split_count=ceil_div(group_count, self._max_job_group_count),
            first_channel=channels.start,
            channel_count=len(channels),
            channel_split_count=1,
            first_tile=0,
            tile_count=self._tile_count,
            tile_split_count=1,
        )
        return params, select_worker_count(self._voxel_cost * group_count * len(channels))

    def add_spread(
        self, builder: StepBuilder, images: Register, batch_size: int, channels: range
    ) -> Register:
        """Images to profiles, with few enough tiles in a launch that a bin's sum stays short."""
        chunks = split_into_chunks(self._tile_count, self.band.accuracy.max_accumulation_length // 4)
        terms = (self._add_tile_spread(builder, images, batch_size, channels, tiles) for tiles in chunks)
        return builder.add_sum(terms, len(chunks))

    def _add_tile_spread(
        self, builder: StepBuilder, images: Register, batch_size: int, channels: range, tiles: range
    ) -> Register:
        params, worker_count = self._build_voxel_params(batch_size, channels)
        if self.group_size > 1:  # splitting channels or tiles among threads costs what shared factors save
            group_split_count = max(params.group_split_count, min(params.group_count, worker_count))
            params = params._replace(group_split_count=group_split_count)
        split_count = select_split_count(params.group_split_count, worker_count)
        params = params._replace(first_tile=tiles.start, tile_count=len(tiles))
        if len(tiles) < split_count or self.tables.costs.prefers_channel_split(
            self.band, self.group_size, len(channels)
        ):
            params = params._replace(channel_split_count=min(split_count, len(channels)))
        else:
            params = params._replace(tile_split_count=split_count)
        job_count = params.group_split_count * params.channel_split_count * params.tile_split_count
        launch = KernelLaunch(
            self._kernels.spread_images, params, self._voxel_scratch, job_count, worker_count
        )
        return builder.add_launch(
            launch, images, self._get_profile_shape(batch_size, channels), params.tile_split_count
        )

    def add_interpolate(
        self, builder: StepBuilder, profiles: Register, batch_size: int, channels: range
    ) -> Register:
        """Profiles to images."""
        params, worker_count = self._build_voxel_params(batch_size, channels)
        job_count = params.group_split_count * self._tile_count
        launch = KernelLaunch(
            self._kernels.interpolate_profiles, params, self._voxel_scratch, job_count, worker_count
        )
        return builder.add_adjoint_launch(launch, profiles, (batch_size, params.voxel_count))

    def add_tx_gradient(
        self,
        builder: StepBuilder,
        scenes: Register,
        profiles: Sequence[Register],
        batch_size: int,
        channels: range,
        target: GradientTarget,
    ) -> Register:
        params, worker_count = self._build_voxel_params(batch_size, channels)
        options = params, self._voxel_scratch, worker_count, self.tables, target
        return builder.add(launch_tx_gradient, self._kernels.compute_tx_gradient, *options, scenes, *profiles)

    def _create_row_launch(
        self, kernel: object, params: tuple, batch_size: int, channel_count: int
    ) -> KernelLaunch:
        """A job transforms one vector of profiles."""
        unit_count = ceil_div(batch_size, self.group_size) * channel_count
        job_count = ceil_div(unit_count * self.group_size, self.tables.lane_count)
        worker_count = select_worker_count(self._transform_cost * unit_count)
        return KernelLaunch(kernel, params, self._transform_scratch, job_count, worker_count)

    def _create_transform(
        self, kernel: object, batch_size: int, channels: range, channel_table: PackedParams
    ) -> KernelLaunch:
        params = range_transform.ProfileTransformParams(
            profiles=self.tables.dtype,
            data=self.tables.dtype,
            channels=channel_table,
            transform=self._transform_params,
            fft_plan=self._fft_plan,
            batch_group_size=self.group_size,
            first_channel=channels.start,
            channel_count=len(channels),
        )
        return self._create_row_launch(kernel, params, batch_size, len(channels))

    def add_transform(
        self, builder: StepBuilder, profiles: Register, data: Register, batch_size: int, channels: range
    ) -> None:
        """Profiles to their channels' rows of `data`."""
        kernel = range_transform.transform_profiles
        builder.add(
            self._create_transform(kernel, batch_size, channels, self.tables.channels), profiles, data
        )

    def add_transform_adjoint(
        self,
        builder: StepBuilder,
        data: Register,
        batch_size: int,
        channels: range,
        channel_table: PackedParams | None = None,
    ) -> Register:
        """Data to profiles, for the problem's own channels unless there is a `channel_table`."""
        kernel = range_transform.transform_profiles_adjoint
        launch = self._create_transform(kernel, batch_size, channels, channel_table or self.tables.channels)
        return builder.add_adjoint_launch(launch, data, self._get_profile_shape(batch_size, channels))

    def add_filter(
        self, builder: StepBuilder, profiles: Register, spectra: Weights, batch_size: int, channels: range
    ) -> None:
        """Filter profiles in place by real spectra (batch_size or 1, channels or 1, fft_length)."""
        params = range_transform.ProfileFilterParams(
            profiles=self.tables.dtype,
            spectra=self.tables.real_dtype,
            transform=self._transform_params,
            fft_plan=self._fft_plan,
            batch_group_size=self.group_size,
            unit_factors=self._unit_factors,
            spectrum_batch_size=spectra.shape[0],
            spectrum_channel_count=spectra.shape[1],
            channel_count=len(channels),
        )
        launch = self._create_row_launch(range_transform.filter_profiles, params, batch_size, len(channels))
        builder.add(launch, profiles, spectra.value)

    @property
    def _unit_factors(self) -> Tensor:
        length, tables = self.band.fft_length, self.tables
        return tables.costs.tables.get(
            ("ones", length), lambda: to_host_tensor(np.ones(length, tables.accuracy.real_dtype))
        )

    def add_toeplitz_spectra(self, builder: StepBuilder, weights: Weights | None) -> Weights:
        """Return the spectra of the Toeplitz matrices that the two range transforms form around `weights`."""
        if weights is None:
            return Weights(self._unweighted_spectrum, (1, 1, self.band.fft_length))
        if weights.shape[2] == 1:
            factors = builder.add(Tensor.to, weights.value, self.tables.real_dtype)
            spectra = builder.add(torch.mul, self._unweighted_spectrum, factors)
        else:
            selected = self.add_frequency_selection(builder, weights.value)
            spectra = self._add_lag_transform(builder, selected, weights.shape[:2])
        return Weights(spectra, (*weights.shape[:2], self.band.fft_length))

    def add_frequency_selection(self, builder: StepBuilder, data: Any) -> Register:
        if self.frequency_indices is None:
            return data
        return builder.add(torch.index_select, data, -1, self.frequency_indices)

    @cached_property
    def _lag_tables(self) -> tuple[Tensor, PackedParams]:
        band = self.band
        return to_host_tensor(band.kernel.compute_deconvolution(band.angles)), pack_table(
            band.build_origin_channel()
        )

    def _add_lag_transform(
        self, builder: StepBuilder, weights: Register, leading_shape: tuple[int, ...]
    ) -> Register:
        (factors, origin_channel), row_count = self._lag_tables, leading_shape[0] * leading_shape[1]
        rows = builder.add(_deconvolve_weights, weights, factors, self.tables.dtype)
        lags = self.add_transform_adjoint(builder, rows, row_count, range(1), origin_channel)
        return builder.add(_compute_lag_spectra, lags, leading_shape, self.band.fft_length)

    @cached_property
    def _unweighted_spectrum(self) -> Tensor:
        builder = StepBuilder(self.tables.dtype)
        steps = builder.build((1, 1, 1), self._add_lag_transform(builder, INPUT, (1, 1)))
        spectrum = steps.run(to_host_tensor(np.ones(1)), (1, 1, -1))
        return to_host_tensor(spectrum.numpy(force=True))  # a plain tensor, like the other tables


def _deconvolve_weights(weights: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    return (weights * factors).to(dtype).reshape(-1, 1, len(factors))


def _compute_lag_spectra(lags: Tensor, leading_shape: tuple[int, ...], fft_length: int) -> Tensor:
    rows = lags[:, 0].mT.flatten(0, 1)[: leading_shape[0] * leading_shape[1]]
    return torch.fft.irfft(rows.conj_physical(), fft_length).unflatten(0, leading_shape)
