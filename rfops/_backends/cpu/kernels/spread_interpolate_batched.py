"""The voxel stage for a group of batch items, which fill the lanes and share each voxel's weights."""

from typing import Any

import numpy as np

from rfops._backends.cpu.jit.primitives import ceil_div, get_lane_count, get_static_value
from rfops._backends.cpu.jit.simd import Index, Span, Vector, deinterleave, sum_vectors, transpose
from rfops._backends.cpu.jit.tracing import jit_inline, traced
from rfops._backends.cpu.jit.vector_math import evaluate_polynomial, multiply_complex, rotate_phase
from rfops._backends.cpu.kernels.propagation import load_phasors
from rfops._backends.cpu.kernels.two_way_path import TwoWayPath, compute_first_taps, prefetch_next_profile
from rfops._core.allocation import CACHE_LINE_BYTES
from rfops._core.indexing import round_up
from rfops._planning.bands import SpreadParams

MAX_JOB_GROUP_COUNT = 4  # whose tiles of values stay in the L2 cache
VOXEL_CHUNK_SIZE = 256  # between prefetches
SINES, COSINE, WEIGHTS = 0, 2, 3  # offsets in a voxel's factors: its signed sines, cosine and tap weights


def get_factor_pitch(tap_count: int) -> int:
    return round_up(WEIGHTS + tap_count, 8)


@traced
def _load_tap_polynomials(params: SpreadParams, reference: Span) -> list[list[Vector]]:
    """Load the polynomials of the first half of the taps, which stay in registers through a loop."""
    size = params.coefficient_count * params.tap_count
    return [
        [
            params.coefficients[index].splat(reference.lane_count)
            for index in range(tap, size, params.tap_count)
        ]
        for tap in range((params.tap_count + 1) // 2)
    ]


def _evaluate_tap_weights(polynomials: list[list[Vector]], tap_count: int, offset: Vector) -> list[Vector]:
    """Mirrored taps share the even and odd parts of their polynomials."""
    square, weights = offset * offset, {}
    for tap, coefficients in enumerate(polynomials):
        even, odd = (evaluate_polynomial(square, coefficients[parity::2]) for parity in (0, 1))
        mirror = tap_count - 1 - tap
        weights[tap], weights[mirror] = (
            (even, even)
            if tap == mirror
            else (x.call_intrinsic("fmuladd", odd, even) for x in (offset, -offset))
        )
    return [weights[tap] for tap in range(tap_count)]


@traced
def _store_factors(params: SpreadParams, polynomials: Any, path: TwoWayPath, i: Index, buffers: Any) -> None:
    """Store the factors of the vector of voxels at i as rows, since they are read in bin order."""
    buffers.bin_indices[i], offset = compute_first_taps(path, i)
    cos, sin = multiply_complex(load_phasors(path.tx_phasors, i), load_phasors(path.rx_phasors, i))
    pitch, block_size = get_factor_pitch(params.tap_count), min(8, offset.lanes)
    factors = [-sin, sin, cos, *_evaluate_tap_weights(polynomials, params.tap_count, offset)]
    factors += [cos] * (-len(factors) % block_size)
    for start in range(0, len(factors), block_size):
        for row, vector in enumerate(transpose(factors[start : start + block_size])):
            for block, chunk in enumerate(vector.fence().split(offset.lanes // block_size)):
                buffers.factors[pitch * (i + row + block_size * block) + start] = chunk


def _broadcast_factors(
    factors: Span, voxel: Index, tap_count: int, lane_count: int
) -> tuple[Vector, Vector, list[Vector]]:
    """Return a voxel's cosine, signed sines and weights in every lane, by shuffles within 128-bit chunks."""
    chunk_size, register_lanes = 16 // factors.element_bytes, min(lane_count, factors.lane_count)
    offset = get_factor_pitch(tap_count) * voxel
    chunks = [factors.load(offset + start, chunk_size) for start in range(0, WEIGHTS + tap_count, chunk_size)]
    registers = [chunk.shuffle(i % chunk_size for i in range(register_lanes)).fence() for chunk in chunks]

    def repeat_factors(start: int, count: int) -> Vector:
        return registers[start // chunk_size].shuffle(
            i % register_lanes // chunk_size * chunk_size + start % chunk_size + i % count
            for i in range(lane_count)
        )

    cos, sines = repeat_factors(COSINE, 1), repeat_factors(SINES, 2)
    return cos, sines, [repeat_factors(WEIGHTS + tap, 1) for tap in range(tap_count)]


@traced
def _make_window(params: SpreadParams, group_size: int, reference: Span) -> list[Vector]:
    return [reference.zeros(2 * group_size)] * params.tap_count


@traced
def _add_to_window(window: list[Vector], voxel: Index, buffers: Any, values: Span) -> list[Vector]:
    bin_size = window[0].lanes
    cos, sines, weights = _broadcast_factors(buffers.factors, voxel, len(window), bin_size)
    rotated = rotate_phase(values.load(voxel * bin_size, bin_size), cos, sines, -1)
    return [accumulator + rotated * weight for accumulator, weight in zip(window, weights, strict=True)]


@traced
def _shift_window(window: list[Vector], profile: Span, first_bin: Index) -> list[Vector]:
    profile.accumulate(first_bin * window[0].lanes, window[0])
    return [*window[1:], profile.zeros(window[0].lanes)]


@jit_inline
def _prefetch_for_chunk(
    params: SpreadParams, group_size: int, profile: Any, next_bin_bounds: Any, start: int, slot_count: int
) -> None:
    pitch, tap_count = 2 * get_static_value(group_size), get_static_value(params.tap_count)
    chunk, chunk_count = start // VOXEL_CHUNK_SIZE, ceil_div(slot_count, VOXEL_CHUNK_SIZE)
    prefetch_next_profile(profile, pitch, tap_count, next_bin_bounds, chunk, chunk_count)


@jit_inline
def prepare_interpolation(params: SpreadParams, path: TwoWayPath, slot_count: int, buffers: Any) -> None:
    """Store the bins and factors of a channel, which all batch groups use."""
    polynomials = _load_tap_polynomials(params, buffers.factors)
    for i in range(0, slot_count, get_lane_count(buffers.factors)):
        _store_factors(params, polynomials, path, i, buffers)


@jit_inline
def prepare_spreading(params: SpreadParams, path: TwoWayPath, slot_count: int, buffers: Any) -> None:
    """Also build a linked list of each bin's voxels. The next pointers overwrite the bin indices."""
    prepare_interpolation(params, path, slot_count, buffers)
    list_heads, next_voxels = buffers.list_heads, buffers.bin_indices
    for bin_index in range(path.min_bin, path.max_bin + get_static_value(params.tap_count)):
        list_heads[bin_index] = -1
    for i in range(slot_count):
        bin_index = buffers.bin_indices[i]
        next_voxels[i] = list_heads[bin_index]
        list_heads[bin_index] = i


@traced
def _prefetch_next_bin(profile: Span, group_size: int, bin_index: Index) -> None:
    """Prefetch a bin of the profile that follows `profile`."""
    for offset in range(0, 2 * group_size, CACHE_LINE_BYTES // profile.element_bytes):
        profile.prefetch(Vector(profile.emitter, profile.size) + 2 * group_size * bin_index + offset)


@jit_inline
def spread_channel(
    params: SpreadParams,
    group_size: int,
    path: TwoWayPath,
    _slot_count: int,
    buffers: Any,
    values: Any,
    profile: Any,
    next_bin_bounds: Any,
) -> None:
    """Add the tile to the profile. Visiting voxels in bin order keeps their window of taps in registers."""
    window = _make_window(params, group_size, profile)
    for bin_index in range(path.min_bin, path.max_bin + get_static_value(params.tap_count)):
        _prefetch_next_bin(profile, group_size, bin_index - path.min_bin + next_bin_bounds[0])
        voxel = np.int64(buffers.list_heads[bin_index])
        while voxel >= 0:
            window = _add_to_window(window, voxel, buffers, values)
            voxel = np.int64(buffers.bin_indices[voxel])
        window = _shift_window(window, profile, bin_index)


def _select_unroll_factor(reference: Span) -> int:
    return min(4, reference.lane_count)


_get_unroll_factor = traced(_select_unroll_factor)


@traced
def _interpolate_voxels(
    params: SpreadParams, group_size: int, i: Index, buffers: Any, profile: Span, values: Span
) -> None:
    bin_size = 2 * group_size
    for n, first_bin in enumerate(buffers.bin_indices.load_indices(i, _select_unroll_factor(profile))):
        source, target = first_bin * bin_size, (i + n) * bin_size
        cos, sines, weights = _broadcast_factors(buffers.factors, i + n, params.tap_count, bin_size)
        value = sum_vectors(
            profile.load(source + tap * bin_size, bin_size) * weight for tap, weight in enumerate(weights)
        )
        values[target] = rotate_phase(value, cos, sines, addend=values.load(target, bin_size))
        if hasattr(buffers, "add_energies"):
            buffers.add_energies(values, (i + n) * group_size, deinterleave(rotate_phase(value, cos, sines)))


@jit_inline
def interpolate_channel(
    params: SpreadParams,
    group_size: int,
    path: TwoWayPath,
    slot_count: int,
    buffers: Any,
    values: Any,
    profile: Any,
    next_bin_bounds: Any,
) -> None:
    """Add the profile, interpolated at each voxel, to `values`."""
    for start in range(0, slot_count, VOXEL_CHUNK_SIZE):
        _prefetch_for_chunk(params, group_size, profile, next_bin_bounds, start, slot_count)
        for i in range(start, min(start + VOXEL_CHUNK_SIZE, slot_count), _get_unroll_factor(profile)):
            _interpolate_voxels(params, group_size, i, buffers, profile, values)
