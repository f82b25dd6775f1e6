"""The voxel stage for one batch item, with clusters of voxels in the lanes.

A table holds the profile around each bin as a row of polynomial coefficients, which all voxels of a cluster
evaluate. Transposing whole rows in registers replaces gather and scatter instructions.
"""

from collections.abc import Iterator
from typing import Any

from rfops._backends.cpu.jit.primitives import disable_unrolling, get_lane_count, get_static_value
from rfops._backends.cpu.jit.simd import (
    I32,
    Index,
    Span,
    Vector,
    concatenate,
    deinterleave,
    interleave,
    sum_vectors,
    transpose,
)
from rfops._backends.cpu.jit.tracing import jit_inline, traced
from rfops._backends.cpu.jit.vector_math import evaluate_polynomial, multiply_add_complex, multiply_complex
from rfops._backends.cpu.kernels.propagation import load_phasors
from rfops._backends.cpu.kernels.tiles import TILE_CAPACITY
from rfops._backends.cpu.kernels.two_way_path import (
    TwoWayPath,
    compute_first_taps,
    load_bin_offsets,
    prefetch_next_profile,
)
from rfops._core.indexing import round_up
from rfops._planning.bands import SpreadParams

MAX_JOB_GROUP_COUNT = 8
# The second half of `values` holds them deinterleaved, and demodulated by the current transmitter's phasor.
DEMODULATED_OFFSET = 2 * TILE_CAPACITY


def get_row_pitch(coefficient_count: int, lane_count: int) -> int:
    """Return the length of a table row, padded so that none of its chunks straddles a register boundary."""
    return min(1 << (2 * coefficient_count - 1).bit_length(), round_up(2 * coefficient_count, lane_count))


def _split_row(coefficient_count: int, lane_count: int) -> Iterator[tuple[int, int]]:
    """Yield the start and size of each chunk of a row that one transposition moves."""
    start = 0
    while start < 2 * coefficient_count:
        size = min(lane_count, 1 << ((2 * coefficient_count - start).bit_length() - 1))
        yield start, size
        start += size


def _load_as_columns(table: Span, row_offsets: list[Index], coefficient_count: int) -> list[Vector]:
    """Load the rows at `row_offsets`, transposed into columns that fill a register each."""
    unit_size, columns = table.lane_count // len(row_offsets), []
    for start, size in _split_row(coefficient_count, table.lane_count):
        column_count = size // unit_size
        vectors = [
            concatenate([table.load(offset + start, size) for offset in row_offsets[n::column_count]])
            for n in range(column_count)
        ]
        columns += transpose(vectors, unit_size)
    return columns


def _transpose_to_rows(
    columns: list[Vector], row_offsets: list[Index], coefficient_count: int
) -> Iterator[tuple[Index, Vector]]:
    """Invert `_load_as_columns`, yielding the offset and the values of each chunk of a row."""
    lane_count = columns[0].lanes
    unit_size = lane_count // len(row_offsets)
    for start, size in _split_row(coefficient_count, lane_count):
        column_count = size // unit_size
        for n, vector in enumerate(transpose(columns[start // unit_size :][:column_count], unit_size)):
            chunks = vector.fence().split(lane_count // size)
            for offset, chunk in zip(row_offsets[n::column_count], chunks, strict=True):
                yield offset + start, chunk


def _list_row_offsets(params: SpreadParams, table: Span, first_row: Index) -> list[Index]:
    pitch = get_row_pitch(params.coefficient_count, table.lane_count)
    return [(first_row + n) * pitch for n in range(table.lane_count // 2)]


def _load_coefficient(params: SpreadParams, power: int, tap: int) -> Vector:
    return params.coefficients[power * params.tap_count + tap]


@traced
def _compute_bin_polynomials(
    params: SpreadParams, profile: Span, first_bin: Index, table: Span, first_row: Index
) -> None:
    """Fill the rows of a block of bins. Mirrored taps have equal even coefficients and opposite odd ones."""
    taps = [profile.load(2 * (first_bin + tap), table.lane_count) for tap in range(params.tap_count)]
    pairs = [(taps[n] + taps[~n], taps[n] - taps[~n]) for n in range(params.tap_count // 2)]
    columns = [
        sum_vectors(pair[power % 2] * _load_coefficient(params, power, tap) for tap, pair in enumerate(pairs))
        for power in range(params.coefficient_count)
    ]
    row_offsets = _list_row_offsets(params, table, first_row)
    for offset, chunk in _transpose_to_rows(columns, row_offsets, params.coefficient_count):
        table[offset] = chunk


def _list_shifted_lanes(shift: int, lane_count: int) -> list[int]:
    return [(lane + shift) % (2 * lane_count) for lane in range(lane_count)]


@traced
def _flush_bin_moments(
    params: SpreadParams, table: Span, first_row: Index, profile: Span, first_bin: Index
) -> None:
    """Add the transpose of `_compute_bin_polynomials` to the profile, and zero the rows."""
    lane_count, row_offsets, taps = table.lane_count, _list_row_offsets(params, table, first_row), {}
    columns = list(enumerate(_load_as_columns(table, row_offsets, params.coefficient_count)))
    for offset in row_offsets:
        table[offset] = table.zeros(2 * params.coefficient_count)
    for tap in range(params.tap_count // 2):
        even, odd = (
            sum_vectors(
                column * _load_coefficient(params, power, tap) for power, column in columns[parity::2]
            )
            for parity in (0, 1)
        )
        taps[2 * tap], taps[2 * (params.tap_count - 1 - tap)] = even + odd, even - odd
    # Adding each tap at its own offset would stall on the overlapping store before it, so shift in registers.
    for start in range(0, max(taps) + lane_count, lane_count):
        shifted = (
            tap.shuffle(_list_shifted_lanes(start - offset, lane_count), table.zeros(lane_count))
            for offset, tap in taps.items()
            if abs(start - offset) < lane_count
        )
        profile.accumulate(2 * first_bin + start, sum_vectors(shifted))


@traced
def _locate_cluster_vector(
    params: SpreadParams, path: TwoWayPath, i: Index, first_bin: Index, buffers: Any, j: Index
) -> None:
    bins, buffers.factors[j] = compute_first_taps(path, i)
    buffers.bin_indices[j] = (bins - first_bin.to(I32)) * get_row_pitch(params.coefficient_count, bins.lanes)


@jit_inline
def _get_first_bin(path: TwoWayPath) -> int:
    """Return the bin of the table's first row."""
    return path.min_bin & -(get_lane_count(path.tx_phasors) // 2)


@jit_inline
def prepare_interpolation(params: SpreadParams, path: TwoWayPath, slot_count: int, buffers: Any) -> None:
    """Store each cluster's table row and its first voxel's offset in bins, which all batch items use."""
    lane_count, first_bin = get_lane_count(buffers.factors), _get_first_bin(path)
    for j in range(0, slot_count // path.cluster_size, lane_count):
        _locate_cluster_vector(params, path, j * path.cluster_size, first_bin, buffers, j)


prepare_spreading = prepare_interpolation


def _load_demodulated(values: Span, i: Index) -> list[Vector]:
    return values.load(DEMODULATED_OFFSET + 2 * i, 2 * values.lane_count).split(2)


@traced
def _apply_conjugate_tx_phasor(path: TwoWayPath, i: Index, values: Span) -> None:
    scene = deinterleave(values.load(2 * i, 2 * values.lane_count))
    values[DEMODULATED_OFFSET + 2 * i] = concatenate(
        multiply_complex(scene, load_phasors(path.tx_phasors, i), -1)
    )


@traced
def _load_first_offsets(factors: Span, j: Index) -> Vector:
    return factors.load(j, factors.lane_count)


@traced
def _compute_voxel_offsets(path: TwoWayPath, i: Index, first_offsets: Vector) -> Vector:
    return load_bin_offsets(path, i) + first_offsets


@traced
def _compute_moments(
    params: SpreadParams, path: TwoWayPath, i: Index, offsets: Vector, values: Span
) -> list[Vector]:
    """Return the values times each power of their `offsets`, as alternating real and imaginary parts."""
    even = multiply_complex(_load_demodulated(values, i), load_phasors(path.rx_phasors, i), -1)
    square, moments = offsets * offsets, []
    for _ in range(params.coefficient_count // 2):
        moments += [*even, *(component * offsets for component in even)]
        even = even[0] * square, even[1] * square
    return moments


@traced
def _add_moments(sums: list[Vector], moments: list[Vector]) -> list[Vector]:
    return [accumulator + moment for accumulator, moment in zip(sums, moments, strict=True)]


@traced
def _scatter_moments(sums: list[Vector], buffers: Any, j: Index) -> None:
    row_offsets = buffers.bin_indices.load_indices(j, sums[0].lanes)
    for offset, chunk in _transpose_to_rows(sums, row_offsets, len(sums) // 2):
        buffers.polynomials.accumulate(offset, chunk)


@jit_inline
def spread_channel(
    params: SpreadParams,
    _group_size: int,
    path: TwoWayPath,
    slot_count: int,
    buffers: Any,
    values: Any,
    profile: Any,
    next_bin_bounds: Any,
) -> None:
    """Add the tile to the profile. `buffers.polynomials` is zero before and after."""
    lane_count, first_bin = get_lane_count(profile), _get_first_bin(path)
    prefetch_next_profile(profile, 2, get_static_value(params.tap_count), next_bin_bounds, 0, 1)
    for i in range(0, slot_count if path.is_first_of_tx else 0, lane_count):
        _apply_conjugate_tx_phasor(path, i, values)
    for j in range(0, slot_count // path.cluster_size, lane_count):
        start, first_offsets = j * path.cluster_size, _load_first_offsets(buffers.factors, j)
        sums = _compute_moments(params, path, start, first_offsets, values)
        for i in range(start + lane_count, start + path.cluster_size * lane_count, lane_count):
            disable_unrolling()
            offsets = _compute_voxel_offsets(path, i, first_offsets)
            sums = _add_moments(sums, _compute_moments(params, path, i, offsets, values))
        _scatter_moments(sums, buffers, j)
    for bin_index in range(first_bin, path.max_bin + 1, lane_count // 2):
        _flush_bin_moments(params, buffers.polynomials, bin_index - first_bin, profile, bin_index)


@traced
def _gather_polynomials(params: SpreadParams, buffers: Any, j: Index) -> list[Vector]:
    row_offsets = buffers.bin_indices.load_indices(j, buffers.polynomials.lane_count)
    return _load_as_columns(buffers.polynomials, row_offsets, params.coefficient_count)


@traced
def _interpolate_voxels(
    coefficients: list[Vector], path: TwoWayPath, i: Index, offsets: Vector, buffers: Any, values: Span
) -> None:
    value = [evaluate_polynomial(offsets, coefficients[component::2]) for component in (0, 1)]
    total = multiply_add_complex(value, load_phasors(path.rx_phasors, i), _load_demodulated(values, i))
    values[DEMODULATED_OFFSET + 2 * i] = concatenate(total)
    if hasattr(buffers, "add_energies"):
        demodulated = multiply_complex(value, load_phasors(path.rx_phasors, i))
        buffers.add_energies(values, i, multiply_complex(demodulated, load_phasors(path.tx_phasors, i)))


@traced
def _apply_tx_phasor(path: TwoWayPath, i: Index, values: Span) -> None:
    """Add the demodulated values times the transmitter's phasor to the image, and zero them."""
    modulated = multiply_complex(_load_demodulated(values, i), load_phasors(path.tx_phasors, i))
    values.accumulate(2 * i, interleave(*modulated))
    values[DEMODULATED_OFFSET + 2 * i] = values.zeros(2 * values.lane_count)


@jit_inline
def interpolate_channel(
    params: SpreadParams,
    _group_size: int,
    path: TwoWayPath,
    slot_count: int,
    buffers: Any,
    values: Any,
    profile: Any,
    next_bin_bounds: Any,
) -> None:
    """Add the interpolated profile to `values`, which are complete after a transmitter's last channel."""
    lane_count, first_bin = get_lane_count(profile), _get_first_bin(path)
    for bin_index in range(first_bin, path.max_bin + 1, lane_count // 2):
        _compute_bin_polynomials(params, profile, bin_index, buffers.polynomials, bin_index - first_bin)
    prefetch_next_profile(profile, 2, get_static_value(params.tap_count), next_bin_bounds, 0, 1)
    for j in range(0, slot_count // path.cluster_size, lane_count):
        coefficients = _gather_polynomials(params, buffers, j)
        start, first_offsets = j * path.cluster_size, _load_first_offsets(buffers.factors, j)
        _interpolate_voxels(coefficients, path, start, first_offsets, buffers, values)
        for i in range(start + lane_count, start + path.cluster_size * lane_count, lane_count):
            disable_unrolling()
            offsets = _compute_voxel_offsets(path, i, first_offsets)
            _interpolate_voxels(coefficients, path, i, offsets, buffers, values)
    for i in range(0, slot_count if path.is_last_of_tx else 0, lane_count):
        _apply_tx_phasor(path, i, values)
