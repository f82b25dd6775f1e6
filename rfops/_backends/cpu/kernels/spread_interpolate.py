"""The range method's voxel stage: images to range profiles and back.

Profiles are (batch group, channel, bin, item) complex numbers. Spreading is split by channel and
interpolation by voxel, so no two jobs write to one address and results repeat bit for bit.
"""

from types import ModuleType
from typing import Any, NamedTuple

from rfops._backends.cpu.jit.primitives import (
    fill_all_zeros,
    fill_zeros,
    get_chunk_bounds,
    get_lane_count,
    get_static_value,
    get_subspan,
)
from rfops._backends.cpu.jit.simd import Index, Span, concatenate, deinterleave, sum_vectors
from rfops._backends.cpu.jit.tracing import jit, jit_inline, traced
from rfops._backends.cpu.kernels import spread_interpolate_batched, spread_interpolate_single
from rfops._backends.cpu.kernels.geometry_gradient import (
    TxGradientParams,
    accumulate_gradient_term,
    is_own_work,
    start_gradient_job,
    store_tile_indices,
)
from rfops._backends.cpu.kernels.propagation import PHASOR_BUFFER_SIZE
from rfops._backends.cpu.kernels.range_bins import BIN_FRACTION_BITS, compute_phasors_and_bins
from rfops._backends.cpu.kernels.tiles import (
    PLANE_PITCH,
    TILE_CAPACITY,
    Tile,
    load_tile,
    prefetch_tile_values,
    read_tile_values,
    write_tile_values,
)
from rfops._backends.cpu.kernels.two_way_path import (
    ANTENNA_CACHE_SIZE,
    TX_CACHE_ENTRY,
    TwoWayPath,
    get_channel_antennas,
)
from rfops._core.kernel_types import Buffer

CACHE_ENTRY_COLUMNS = 3  # the cached antenna or -1, and its lowest and highest bin


class SpreadInterpolateParams(NamedTuple):
    images: Buffer
    profiles: Buffer
    antennas: Any
    tile_layout: Any
    channels: Any
    spread_params: Any
    batch_group_size: int
    voxel_count: int
    group_count: int
    group_split_count: int
    first_channel: int
    channel_count: int
    channel_split_count: int
    first_tile: int
    tile_count: int
    tile_split_count: int  # `spread_images` writes a set of partial profiles for each


class SpreadInterpolateBuffers(NamedTuple):
    positions: Buffer
    voxel_slots: Buffer
    values: Buffer  # a tile of each batch group's images
    phasors: Buffer  # of each cached antenna
    bins: Buffer  # of each cached antenna
    cache_entries: Buffer  # (ANTENNA_CACHE_SIZE, CACHE_ENTRY_COLUMNS)
    bin_indices: Buffer  # of the current channel
    factors: Buffer  # of the current channel
    polynomials: Buffer  # for the single-item kernels
    list_heads: Buffer  # for the batched kernels
    scene: Buffer  # for `compute_tx_gradient`


@jit_inline
def _get_bin_bounds(cache_entries: Any, rx_entry: int) -> tuple[int, int]:
    tx_row, rx_row = TX_CACHE_ENTRY * CACHE_ENTRY_COLUMNS, rx_entry * CACHE_ENTRY_COLUMNS
    min_bin = (cache_entries[tx_row + 1] + cache_entries[rx_row + 1]) >> BIN_FRACTION_BITS
    return min_bin, (cache_entries[tx_row + 2] + cache_entries[rx_row + 2]) >> BIN_FRACTION_BITS


@traced
def _get_cached_buffers(buffers: SpreadInterpolateBuffers, entry: Index) -> tuple[Span, Span]:
    phasors = buffers.phasors.get_subspan(entry * PHASOR_BUFFER_SIZE, PHASOR_BUFFER_SIZE)
    return phasors, buffers.bins.get_subspan(entry * PLANE_PITCH, PLANE_PITCH)


@traced
def _get_path_params(params: SpreadInterpolateParams) -> tuple:
    """Return what `_combine_one_way_paths` reads, without the `Static` fields that would recompile it."""
    spread = params.spread_params
    return (
        params.antennas,
        params.channels,
        spread.carrier,
        spread.bins_per_metre,
        params.tile_layout.cluster_size,
    )


@jit
def _combine_one_way_paths(
    path_params: Any,
    buffers: SpreadInterpolateBuffers,
    channel: int,
    channel_bounds: tuple[int, int],
    slot_count: int,
) -> tuple[TwoWayPath, tuple[int, int]]:
    """Return a channel's path, computing uncached antennas, and an estimate of the next one's bin bounds."""
    antennas, channels, carrier, bins_per_metre, cluster_size = path_params
    tx, rx, rx_entry = get_channel_antennas(channels, channel)
    for antenna, entry in ((tx, TX_CACHE_ENTRY), (rx, rx_entry)):
        cached = get_subspan(buffers.cache_entries, entry * CACHE_ENTRY_COLUMNS, CACHE_ENTRY_COLUMNS)
        if cached[0] != antenna:
            phasors, bins = _get_cached_buffers(buffers, entry)
            bin_bounds = compute_phasors_and_bins(
                antennas,
                antenna,
                carrier,
                bins_per_metre,
                buffers.positions,
                slot_count,
                cluster_size,
                phasors,
                bins,
            )
            cached[0], (cached[1], cached[2]) = antenna, bin_bounds
    is_first = channel == channel_bounds[0] or channels.antenna_indices[2 * channel - 2] != tx
    next_tx, next_rx, next_entry = get_channel_antennas(channels, min(channel + 1, channel_bounds[1] - 1))
    is_last = channel + 1 == channel_bounds[1] or next_tx != tx
    tx_phasors, tx_bins = _get_cached_buffers(buffers, TX_CACHE_ENTRY)
    rx_phasors, rx_bins = _get_cached_buffers(buffers, rx_entry)
    min_bin, max_bin = _get_bin_bounds(buffers.cache_entries, rx_entry)
    path = TwoWayPath(
        tx_phasors, rx_phasors, tx_bins, rx_bins, min_bin, max_bin, cluster_size, is_first, is_last
    )
    is_next_cached = buffers.cache_entries[next_entry * CACHE_ENTRY_COLUMNS] == next_rx
    return path, _get_bin_bounds(buffers.cache_entries, next_entry if is_next_cached else rx_entry)


@traced
def _get_profile(params: SpreadInterpolateParams, profiles: Span, profile_set: Index, channel: Index) -> Span:
    size = 2 * params.batch_group_size * params.spread_params.bin_count
    return profiles.get_subspan(
        (profile_set * params.channel_count + channel - params.first_channel) * size, size
    )


@jit
def _start_tile(layout: Any, buffers: SpreadInterpolateBuffers, tile_index: int) -> Tile:
    """Invalidate the antenna cache, and load the tile's positions."""
    for entry in range(ANTENNA_CACHE_SIZE):
        buffers.cache_entries[entry * CACHE_ENTRY_COLUMNS] = -1
    return load_tile(layout, tile_index, buffers.positions, buffers.voxel_slots)


@jit_inline
def _prefetch_groups(
    params: SpreadInterpolateParams, first_group: int, group_count: int, tile_index: int
) -> None:
    group_size = get_static_value(params.batch_group_size)
    first_item, item_count = first_group * group_size, group_count * group_size
    prefetch_tile_values(
        params.images, params.voxel_count, first_item, item_count, params.tile_layout, tile_index
    )


@traced
def _store_gradient_weights(group_size: int, values: Span, scene: Span, i: Index, weights: Span) -> None:
    """Store Re(conj(scene) values) of each voxel, summed over the batch group, and zero `values`."""
    lane_count = values.lane_count
    offsets = [2 * group_size * i + n * lane_count for n in range(2 * group_size)]
    sums = [values.load(offset, lane_count) * scene.load(offset, lane_count) for offset in offsets]
    while len(sums) > 1:
        sums = [sum_vectors(deinterleave(concatenate(sums[n : n + 2]))) for n in range(0, len(sums), 2)]
    weights[i] = sums[0]
    for offset in offsets:
        values[offset] = values.zeros(lane_count)


def get_values_size(group_size: int) -> int:
    """Return the buffer length of a tile's values for one batch group."""
    return 2 * max(group_size, 2) * TILE_CAPACITY


@traced
def _get_group_values(group_size: int, buffers: SpreadInterpolateBuffers, n: Index) -> Span:
    return buffers.values.get_subspan(n * get_values_size(group_size), get_values_size(group_size))


@jit_inline
def _get_job_groups(params: SpreadInterpolateParams, chunk: int) -> tuple[int, int]:
    """Return a job's first batch group and its group count."""
    start, stop = get_chunk_bounds(params.group_count, params.group_split_count, chunk)
    return start, stop - start


class SpreadInterpolateKernels:
    """The kernels around one module's channel functions. A job's batch groups share each channel's paths."""

    def __init__(self, variant: ModuleType) -> None:
        spread_channel, interpolate_channel = variant.spread_channel, variant.interpolate_channel
        prepare_spreading, prepare_interpolation = variant.prepare_spreading, variant.prepare_interpolation

        def jit_variant(kernel: Any) -> Any:
            kernel.__qualname__ += "_" + variant.__name__.rpartition("_")[2]  # its own symbol and cache key
            return jit(kernel)

        @jit_variant
        def spread_images(
            params: SpreadInterpolateParams, buffers: SpreadInterpolateBuffers, job: int
        ) -> None:
            job, channel_chunk = divmod(job, params.channel_split_count)
            tile_chunk, group_chunk = divmod(job, params.group_split_count)
            start, stop = get_chunk_bounds(params.channel_count, params.channel_split_count, channel_chunk)
            channel_bounds = params.first_channel + start, params.first_channel + stop
            tile_start, tile_stop = get_chunk_bounds(params.tile_count, params.tile_split_count, tile_chunk)
            first_group, group_count = _get_job_groups(params, group_chunk)
            first_set, group_size = tile_chunk * params.group_count + first_group, params.batch_group_size
            for n in range(group_count):
                for channel in range(channel_bounds[0], channel_bounds[1]):
                    fill_all_zeros(_get_profile(params, params.profiles, first_set + n, channel))
            fill_all_zeros(buffers.polynomials)
            for tile_index in range(params.first_tile + tile_start, params.first_tile + tile_stop):
                tile = _start_tile(params.tile_layout, buffers, tile_index)
                for n in range(group_count):
                    item = (first_group + n) * get_static_value(group_size)
                    values = _get_group_values(group_size, buffers, n)
                    read_tile_values(params.images, params.voxel_count, item, group_size, tile, values)
                _prefetch_groups(params, first_group, group_count, tile_index + 1)
                for channel in range(channel_bounds[0], channel_bounds[1]):
                    path, next_bins = _combine_one_way_paths(
                        _get_path_params(params), buffers, channel, channel_bounds, tile.slot_count
                    )
                    prepare_spreading(params.spread_params, path, tile.slot_count, buffers)
                    for n in range(group_count):
                        values = _get_group_values(group_size, buffers, n)
                        profile = _get_profile(params, params.profiles, first_set + n, channel)
                        spread_channel(
                            params.spread_params,
                            group_size,
                            path,
                            tile.slot_count,
                            buffers,
                            values,
                            profile,
                            next_bins,
                        )

        @jit_variant
        def interpolate_profiles(
            params: SpreadInterpolateParams, buffers: SpreadInterpolateBuffers, job: int
        ) -> Tile:
            group_chunk, tile_index = divmod(job, params.tile_count)
            first_group, group_count = _get_job_groups(params, group_chunk)
            channel_bounds = params.first_channel, params.first_channel + params.channel_count
            group_size, items_per_group = params.batch_group_size, get_static_value(params.batch_group_size)
            _prefetch_groups(params, first_group, group_count, tile_index)
            tile = _start_tile(params.tile_layout, buffers, tile_index)
            for n in range(group_count):
                values = _get_group_values(group_size, buffers, n)
                fill_zeros(
                    values, 0, len(values) if items_per_group == 1 else 2 * items_per_group * tile.slot_count
                )
            for channel in range(channel_bounds[0], channel_bounds[1]):
                path, next_bins = _combine_one_way_paths(
                    _get_path_params(params), buffers, channel, channel_bounds, tile.slot_count
                )
                prepare_interpolation(params.spread_params, path, tile.slot_count, buffers)
                for n in range(group_count):
                    values = _get_group_values(group_size, buffers, n)
                    profile = _get_profile(params, params.profiles, first_group + n, channel)
                    interpolate_channel(
                        params.spread_params,
                        group_size,
                        path,
                        tile.slot_count,
                        buffers,
                        values,
                        profile,
                        next_bins,
                    )
            for n in range(group_count):
                item, values = (first_group + n) * items_per_group, _get_group_values(group_size, buffers, n)
                write_tile_values(values, tile, params.images, params.voxel_count, item, group_size)
            return tile

        @jit_variant
        def compute_tx_gradient(
            gradient_params: TxGradientParams, buffers: SpreadInterpolateBuffers, job: int
        ) -> None:
            params = gradient_params.adjoint
            start_gradient_job(gradient_params, buffers.positions, job)
            channel_bounds = params.first_channel, params.first_channel + params.channel_count
            spread_params, group_size = params.spread_params, params.batch_group_size
            for term in range(gradient_params.input_count):
                fill_all_zeros(_get_group_values(group_size, buffers, term))
            for adjoint_job in range(params.group_count * params.tile_count):
                if not is_own_work(gradient_params, job, params.group_count, params.tile_count, adjoint_job):
                    continue
                group, tile_index = divmod(adjoint_job, params.tile_count)
                tile = _start_tile(params.tile_layout, buffers, tile_index)
                store_tile_indices(gradient_params, buffers.positions, tile)
                item, slot_count = group * get_static_value(group_size), tile.slot_count
                read_tile_values(params.images, params.voxel_count, item, group_size, tile, buffers.scene)
                for channel in range(channel_bounds[0], channel_bounds[1]):
                    path, next_bins = _combine_one_way_paths(
                        _get_path_params(params), buffers, channel, channel_bounds, slot_count
                    )
                    for term in range(gradient_params.input_count):
                        # The weights below overwrite the factors.
                        prepare_interpolation(spread_params, path, slot_count, buffers)
                        values = _get_group_values(group_size, buffers, term)
                        profile = _get_profile(params, gradient_params.inputs[term], group, channel)
                        interpolate_channel(
                            spread_params, group_size, path, slot_count, buffers, values, profile, next_bins
                        )
                        if path.is_last_of_tx:
                            weights = get_subspan(buffers.factors, 0, slot_count)
                            for i in range(0, slot_count, get_lane_count(weights)):
                                _store_gradient_weights(group_size, values, buffers.scene, i, weights)
                            tx = params.channels.antenna_indices[2 * channel]
                            accumulate_gradient_term(
                                gradient_params, job, tx, 0, term, buffers.positions, weights
                            )

        self.spread_images, self.interpolate_profiles = spread_images, interpolate_profiles
        self.compute_tx_gradient, self.max_job_group_count = compute_tx_gradient, variant.MAX_JOB_GROUP_COUNT


SINGLE_KERNELS = SpreadInterpolateKernels(spread_interpolate_single)
BATCHED_KERNELS = SpreadInterpolateKernels(spread_interpolate_batched)
