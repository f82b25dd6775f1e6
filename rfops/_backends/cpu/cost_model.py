"""Estimates of the CPU kernels' cost in cycles of one core, and the selection of kernels from them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from rfops._backends.cpu.cost_coefficients import CostCoefficients
from rfops._backends.cpu.jit.cpu_features import get_register_bytes, get_register_count
from rfops._backends.cpu.kernels import (
    direct_blocked,
    direct_sparse,
    spread_interpolate_batched,
    spread_interpolate_single,
)
from rfops._backends.cpu.kernels.propagation import MAX_DOUBLED_EXPONENT
from rfops._backends.cpu.kernels.tiles import TILE_CAPACITY
from rfops._backends.cpu.tables.channel_blocks import ChannelBlocks, split_channel_blocks
from rfops._backends.cpu.tables.voxel_clusters import ClusterCandidates
from rfops._core.cache import Cache
from rfops._core.indexing import ceil_div, round_up, split_into_chunks
from rfops._planning.antenna_blocks import AntennaBlocks, split_antenna_blocks
from rfops._planning.bands import Band
from rfops._planning.coarsening.partition import ProblemSizes
from rfops._planning.convolution.blocks import ConvolutionCosts
from rfops._planning.cost_model import RangeCandidate
from rfops._planning.interpolation_kernel import design_kernel, design_polynomial_kernels
from rfops._planning.plan import KernelSelection, PlanOverrides
from rfops._planning.problem import EXPONENT, MAX_CACHED_RECEIVERS, Accuracy, Problem
from rfops._planning.tiles import SINGLE_VOXEL_CLUSTER, ClusterShape

COEFFICIENTS = CostCoefficients()
MAX_WORKSPACE_BYTES = 32 << 20  # of one set of profiles; the Toeplitz filters may take twice as much
MAX_SPECTRUM_BYTES = 256 << 20  # that the convolution method stores
THREAD_SLAB_SIZE = 1 << 19  # elements of spectra, whose temporaries stay in the cache
MIN_TILE_CAPACITY = 128
L2_CACHE_VALUES = 1 << 18
REGISTERS_PER_TRANSMITTER = 5  # in the blocked direct kernel


class TileConfig(NamedTuple):
    capacity: int
    cluster_shape: ClusterShape
    is_compact: bool  # whether a point list is sorted


class RangeKernelConfig(NamedTuple):
    tile_configs: tuple[TileConfig, ...]  # for each band
    max_filter_count: int  # weights with more batch items times channels go through the data instead


@lru_cache(maxsize=1024)
def _count_slots(grid_shape: tuple[int, ...], cluster_shape: ClusterShape) -> int:
    """Count the voxels and the padding of the clusters that overhang the grid."""
    return int(math.prod(map(round_up, grid_shape, cluster_shape)))


class CpuProblemCosts:
    """The CPU's `ProblemCosts`."""

    supports_coarse_gradients = True

    def __init__(
        self, problem: Problem, accuracy: Accuracy, overrides: PlanOverrides, thread_count: int
    ) -> None:
        self.problem, self.accuracy, self.overrides, self.tables = problem, accuracy, overrides, Cache()
        self.lane_count, self.thread_count = (
            get_register_bytes() // accuracy.real_dtype.itemsize,
            thread_count,
        )
        changes = dict(overrides.cost_coefficients)
        self.coefficients = replace(COEFFICIENTS, **changes) if changes else COEFFICIENTS
        self.coarsening_search_cost = self.coefficients.coarsening_search_cycles * thread_count

    def _estimate_power_laws(self) -> float:
        """For spreading and cosine patterns, at one antenna and a vector of voxels."""
        c, problem = self.coefficients, self.problem
        spreading, exponents = 2 * problem.spreading, 2 * problem.antennas.table[:, EXPONENT]
        if spreading > MAX_DOUBLED_EXPONENT or spreading % 1:
            return c.general_gain_vector_cycles
        is_general = (exponents > MAX_DOUBLED_EXPONENT) | (exponents % 1 > 0)
        costs = np.where(is_general, c.cosine_power_vector_cycles, c.pattern_vector_cycles * (exponents > 0))
        return c.spreading_vector_cycles + float(costs.mean())

    @cached_property
    def _model_cost(self) -> float:
        """For one antenna at one voxel, in addition to the cost of straight rays."""
        c, problem = self.coefficients, self.problem
        if problem.delay_tables:
            return c.delay_table_vector_cycles * (1 + problem.delay_tables.has_gain) / self.lane_count
        layer_count = len(problem.layers.refractive_indices) if problem.layers else 0
        table_share = (bool(problem.tx_pattern_table) + bool(problem.rx_pattern_table)) / 2
        return (
            c.layer_vector_cycles * layer_count + c.pattern_table_vector_cycles * table_share
        ) / self.lane_count

    @cached_property
    def _phasor_cost(self) -> float:
        """For one antenna at one voxel, on average."""
        c, problem = self.coefficients, self.problem
        cycles = c.phasor_vector_cycles + (self._estimate_power_laws() if problem.has_gain else 0)
        if not problem.is_analytic:
            cycles += c.model_vector_cycles
        return cycles / self.lane_count + self._model_cost

    @cached_property
    def _antenna_count(self) -> int:
        return int(np.count_nonzero(np.bincount(self.problem.channels.antenna_indices.ravel())))

    # The direct method.

    @cached_property
    def antenna_blocks(self) -> AntennaBlocks:
        tx_count = len(np.unique(self.problem.pairs[:, 0]))
        block_size = len(split_into_chunks(tx_count, get_register_count() // REGISTERS_PER_TRANSMITTER)[-1])
        return split_antenna_blocks(
            self.problem, max(2, block_size), direct_blocked.RX_BLOCK_SIZE, direct_blocked.BLOCKS_PER_PANEL
        )

    @cached_property
    def channel_blocks(self) -> ChannelBlocks:
        return split_channel_blocks(self.problem, self.accuracy.max_accumulation_length)

    @cached_property
    def _frequency_voxel_count(self) -> float:
        return len(self.problem.freqs) * (
            self.problem.voxels.count + self.coefficients.direct_overhead_voxels
        )

    def _estimate_products(self, cell_count: float, batch_size: int) -> float:
        cycles = self.coefficients.blocked_product_vector_cycles
        return cycles * batch_size / self.lane_count * cell_count * self._frequency_voxel_count

    def count_shared_frequencies(self, batch_size: int) -> int:
        """Return how many frequencies the blocked forward's accumulators let share a model's paths."""
        if self.problem.is_analytic:
            return 1
        panel_width = int(np.diff(self.antenna_blocks.panel_row_bounds).max())
        capacity = direct_blocked.MAX_JOB_BATCH_SIZE * (direct_blocked.BLOCKS_PER_PANEL // panel_width)
        return min(len(self.problem.freqs), capacity // min(batch_size, direct_blocked.MAX_JOB_BATCH_SIZE))

    def estimate_direct_blocked(self, batch_size: int) -> float:
        c, blocks = self.coefficients, self.antenna_blocks
        row_count = (len(blocks.panel_row_bounds) - 1) * blocks.tx_block_size
        phasor_count = (row_count + len(blocks.receivers)) * ceil_div(
            batch_size, direct_blocked.MAX_JOB_BATCH_SIZE
        )
        cell_count = blocks.channels.size * (
            c.blocked_cell_factor + c.blocked_load_factor / blocks.tx_block_size
        )
        products = self._estimate_products(cell_count + c.blocked_row_cells * row_count, batch_size)
        per_phasor = self._phasor_cost - self._model_cost * (
            1 - 1 / self.count_shared_frequencies(batch_size)
        )
        per_voxel = per_phasor * phasor_count + c.blocked_item_cycles * batch_size + c.tile_load_cycles
        return products + self._frequency_voxel_count * per_voxel

    def estimate_direct_sparse(self, batch_size: int) -> float:
        c, blocks, lane_count = self.coefficients, self.channel_blocks, self.lane_count
        group_size = direct_sparse.select_batch_group_size(batch_size)
        chunk_size = direct_sparse.select_frequency_chunk_size(blocks)
        pass_count = (len(blocks.channel_bounds) - 1) / chunk_size
        per_group = c.sparse_entry_vector_cycles + c.sparse_product_vector_cycles * group_size
        products = per_group * ceil_div(batch_size, group_size) * (len(blocks.data_indices) + pass_count)
        products += c.sparse_pass_vector_cycles * batch_size * pass_count
        per_phasor = (
            self._phasor_cost / chunk_size
            + (1 - 1 / chunk_size) * c.next_frequency_vector_cycles / lane_count
        )
        per_job = per_phasor * len(blocks.antennas) + c.tile_load_cycles / 4 * pass_count
        phasors = per_job * ceil_div(batch_size, direct_sparse.MAX_JOB_BATCH_SIZE)
        transfers = self.problem.voxels.count * c.contiguous_item_cycles * batch_size
        return float(self._frequency_voxel_count * (products / lane_count + phasors) + transfers)

    def _select_direct_kernel(self, batch_size: int) -> tuple[float, str]:
        return self.tables.get(("direct_kernel", batch_size), self._compare_direct_kernels, batch_size)

    def _compare_direct_kernels(self, batch_size: int) -> tuple[float, str]:
        estimates = {
            "direct_sparse": self.estimate_direct_sparse,
            "direct_blocked": self.estimate_direct_blocked,
        }
        names = [self.overrides.direct_kernel_name] if self.overrides.direct_kernel_name else estimates
        return min(((estimates[name](batch_size), name) for name in names), key=lambda option: option[0])

    def estimate_direct(self, batch_size: int, max_cost: float) -> float:
        # This bound needs none of the direct method's tables.
        phasors = (
            self._frequency_voxel_count * self.coefficients.next_frequency_vector_cycles / self.lane_count
        )
        lower_bound = (
            self._estimate_products(len(self.problem.pairs), batch_size) + phasors * self._antenna_count
        )
        return lower_bound if lower_bound > max_cost else self._select_direct_kernel(batch_size)[0]

    def select_direct_kernels(self, batch_size: int, is_for_gradient: bool) -> KernelSelection:
        name = "direct_blocked" if is_for_gradient else self._select_direct_kernel(batch_size)[1]
        group_size = direct_sparse.select_batch_group_size(batch_size) if name == "direct_sparse" else 1
        return KernelSelection(name, (), group_size, len(self.problem.pairs), batch_size, 0, None)

    # The range method.

    def list_range_candidates(self, batch_size: int, tol: float) -> Iterator[RangeCandidate]:
        problem, lane_count = self.problem, self.lane_count
        if batch_size < lane_count:
            is_clusterable = problem.voxels.shape is not None and problem.voxels.count > lane_count
            can_cluster = is_clusterable and problem.propagation.supports_voxel_clusters
            for kernel in design_polynomial_kernels(tol, self.accuracy.real_dtype, can_cluster):
                yield RangeCandidate(1, [kernel], lane_count // 2)
        for group_size in (lane_count // 2, lane_count):
            if group_size > 1 and batch_size > max(1, group_size // 4):
                yield RangeCandidate(
                    group_size, (design_kernel(tap_count, tol) for tap_count in range(2, 17))
                )

    @cached_property
    def _phasors_per_channel(self) -> float:
        tx, rx = self.problem.channels.antenna_indices.T
        rx_count = min(int(np.count_nonzero(tx != rx)), len(self.problem.rx) + MAX_CACHED_RECEIVERS)
        return (1 + int(np.count_nonzero(np.diff(tx))) + rx_count) / len(tx)

    @cached_property
    def _clusters(self) -> ClusterCandidates:
        return ClusterCandidates(self.problem, self.coefficients.cluster_overhead_voxels)

    @cached_property
    def _dimension_count(self) -> int:
        return max(1, int(np.count_nonzero(np.ptp(self.problem.voxels.bounds, axis=0))))

    @cached_property
    def _max_tile_capacity(self) -> int:
        """The tiles of a small scene shrink until every thread has some."""
        balanced_capacity = 1 << (self.problem.voxels.count // (2 * self.thread_count)).bit_length()
        return min(TILE_CAPACITY, max(MIN_TILE_CAPACITY, balanced_capacity))

    def select_tile_config(self, band: Band, group_size: int) -> TileConfig:
        voxels, spare_bins = self.problem.voxels, 2 * band.kernel.max_offset - 1
        shape = (
            self._clusters.select_shape(spare_bins * band.bin_width) if spare_bins else SINGLE_VOXEL_CLUSTER
        )
        capacity = min(self._max_tile_capacity, self.accuracy.max_accumulation_length * math.prod(shape))
        compact = TileConfig(capacity, shape, True)
        if voxels.shape:
            return compact
        if self.overrides.sorts_points is not None:
            return compact._replace(is_compact=self.overrides.sorts_points)
        # Sorting a point list shortens a tile's range of bins, but scatters its accesses to the images.
        configs = compact._replace(is_compact=False), compact
        return min(configs, key=lambda config: self._estimate_tiled(band, group_size, group_size, config))

    def estimate_voxel_stage(self, band: Band, group_size: int, batch_size: int, config: TileConfig) -> float:
        """For one channel and one batch group."""
        c, tap_count, lane_count = self.coefficients, band.kernel.tap_count, self.lane_count
        cluster_size, phasors = math.prod(config.cluster_shape), self._phasor_cost * self._phasors_per_channel
        if group_size == 1:
            per_cluster = c.cluster_tap_vector_cycles * tap_count + c.cluster_vector_cycles
            per_cluster *= c.cluster_spill_factor if tap_count > 10 else 1
            per_member = c.single_tap_vector_cycles * tap_count + c.single_voxel_vector_cycles
            per_voxel = (per_member + per_cluster / cluster_size) / lane_count
            per_voxel += phasors / min(batch_size, spread_interpolate_single.MAX_JOB_GROUP_COUNT)
            per_bin = (tap_count * tap_count / 2 + c.single_bin_vector_cycles) / lane_count
        else:
            per_tap = c.batched_tap_cycles + c.batched_register_cycles * max(1, 2 * group_size // lane_count)
            factors = c.batched_factor_vector_cycles * spread_interpolate_batched.get_factor_pitch(tap_count)
            per_voxel, per_bin = (
                (tap_count + 2) * per_tap + factors / lane_count + phasors,
                c.batched_bin_cycles,
            )
        slot_count = _count_slots(self.problem.voxels.grid_shape, config.cluster_shape)
        capacity = max(config.capacity, cluster_size * lane_count)
        tile_bin_count = band.bin_count * min(1, capacity / slot_count) ** (
            config.is_compact / self._dimension_count
        )
        per_tile = (
            per_voxel * cluster_size * lane_count / 2 + per_bin * tile_bin_count + c.tile_channel_cycles
        )
        return float(per_voxel * slot_count + per_tile * ceil_div(slot_count, capacity))

    def estimate_range_transform(self, band: Band, group_size: int) -> float:
        """For one channel and one batch group."""
        c, length = self.coefficients, band.fft_length
        per_vector = c.fft_vector_cycles * length * math.log2(length) + c.frequency_vector_cycles * len(
            band.freqs
        )
        return (
            per_vector * group_size / self.lane_count + (c.profile_bin_cycles + group_size) * band.bin_count
        )

    def _estimate_tiled(self, band: Band, group_size: int, batch_size: int, config: TileConfig) -> float:
        c, voxels = self.coefficients, self.problem.voxels
        per_group = self.estimate_voxel_stage(band, group_size, batch_size, config)
        per_group += self.estimate_range_transform(band, group_size)
        load_count = ceil_div(
            batch_size, group_size if group_size > 1 else spread_interpolate_single.MAX_JOB_GROUP_COUNT
        )
        transfers = voxels.count * (c.tile_load_cycles * load_count + c.tile_item_cycles * batch_size)
        if config.is_compact and voxels.shape is None:
            is_cached = voxels.count * (3 + min(batch_size, max(group_size, 8))) <= L2_CACHE_VALUES
            transfers *= c.sorted_cached_factor if is_cached else c.sorted_uncached_factor
        return float(
            c.band_launch_cycles
            + transfers
            + per_group * len(self.problem.pairs) * ceil_div(batch_size, group_size)
        )

    def estimate_band(self, band: Band, batch_group_size: int, batch_size: int) -> float:
        return self._estimate_tiled(
            band, batch_group_size, batch_size, self.select_tile_config(band, batch_group_size)
        )

    def prefers_channel_split(self, band: Band, group_size: int, channel_count: int) -> bool:
        """Whether threads should split a spread's channels, and each load every tile, or else its tiles."""
        c, problem = self.coefficients, self.problem
        cached_rx_count = min(len(problem.rx), MAX_CACHED_RECEIVERS) if self._phasors_per_channel < 1 else 0
        per_voxel = (
            self._phasor_cost * cached_rx_count + c.tile_load_cycles + c.repeated_voxel_cycles + group_size
        )
        profile_sum = c.torch_call_cycles + c.profile_sum_cycles * channel_count * band.bin_count * group_size
        return problem.voxels.count * per_voxel < profile_sum

    def select_range_kernels(
        self, bands: tuple[Band, ...], batch_group_size: int, batch_size: int, subproblem_count: int
    ) -> KernelSelection:
        max_bytes = self.overrides.max_workspace_bytes or MAX_WORKSPACE_BYTES
        value_bytes = self.accuracy.complex_dtype.itemsize
        group_bytes = batch_group_size * value_bytes * max(band.bin_count for band in bands)
        max_group_count = max_bytes // group_bytes
        max_channel_count = min(max_group_count, self.accuracy.max_accumulation_length)
        channel_chunk_size = len(split_into_chunks(len(self.problem.pairs), max_channel_count)[-1])
        batch_chunk_size = min(batch_size, batch_group_size * max(1, max_group_count // channel_chunk_size))
        filter_bytes = value_bytes * sum(band.fft_length for band in bands)
        return KernelSelection(
            kernel_name="spread_interpolate_single"
            if batch_group_size == 1
            else "spread_interpolate_batched",
            bands=bands,
            batch_group_size=batch_group_size,
            channel_chunk_size=channel_chunk_size,
            batch_chunk_size=batch_chunk_size,
            workspace_bytes=ceil_div(batch_chunk_size, batch_group_size) * channel_chunk_size * group_bytes,
            kernel_config=RangeKernelConfig(
                tuple(self.select_tile_config(band, batch_group_size) for band in bands),
                2 * max_bytes // subproblem_count // filter_bytes,
            ),
        )

    # The convolution method.

    def get_convolution_costs(self) -> ConvolutionCosts:
        c, overrides = self.coefficients, self.overrides
        return ConvolutionCosts(
            call=c.convolution_call_cycles * self.thread_count,
            fft=c.convolution_fft_cycles,
            product=c.convolution_product_cycles,
            copy=c.convolution_copy_cycles,
            phasor=c.convolution_phasor_cycles,
            response=c.convolution_response_cycles + 4 * self._model_cost,
            store=c.convolution_store_cycles,
            diagonal=c.diagonal_vector_cycles / self.lane_count + self._model_cost,
            response_setup=c.convolution_setup_cycles * self.thread_count,
            slab_size=THREAD_SLAB_SIZE * self.thread_count,
            max_workspace_bytes=overrides.max_workspace_bytes or MAX_WORKSPACE_BYTES,
            max_spectrum_bytes=overrides.max_spectrum_bytes or MAX_SPECTRUM_BYTES,
        )

    # Coarsening.

    def estimate_resampling(self, voxel_count: float, node_count: float, batch_size: int) -> float:
        c = self.coefficients
        per_item = c.resample_node_vector_cycles * node_count + c.resample_item_vector_cycles
        return voxel_count * (c.resample_voxel_vector_cycles + batch_size * per_item) / self.lane_count

    def estimate_coarsening_overhead(self, sizes: ProblemSizes, batch_size: int) -> float:
        c = self.coefficients
        resamplings = sum(self.estimate_resampling(*counts, batch_size) for counts in sizes.resamplings)
        calls = self.thread_count * (
            c.subproblem_call_cycles + c.resample_call_cycles * len(sizes.resamplings)
        )
        copies = c.data_copy_cycles * batch_size * sizes.channel_count * sizes.frequency_count
        return sizes.subaperture_count * (calls + resamplings) + copies

    def estimate_coarse_subproblems(self, sizes: ProblemSizes, batch_size: int) -> float:
        c, channel_count, lane_count = self.coefficients, sizes.channel_count, self.lane_count
        antenna_count = min(
            self._antenna_count * math.sqrt(sizes.subaperture_count), max(channel_count, self._antenna_count)
        )
        phasors = self._phasor_cost * antenna_count
        direct = sizes.frequency_count * (
            c.coarse_direct_vector_cycles * batch_size / lane_count * channel_count + phasors
        )
        per_channel = min(
            c.coarse_single_vector_cycles * batch_size,
            c.coarse_batched_vector_cycles * ceil_div(batch_size, lane_count),
        )
        by_range = per_channel / lane_count * channel_count + phasors
        transfers = sizes.subaperture_count * (c.tile_load_cycles + c.tile_item_cycles * batch_size)
        return float(sizes.voxel_count * (min(direct, by_range) + transfers))
