"""Resamples images along one axis, demodulated by the phasor of a subaperture's centre.

Lines along the axis fill the lanes. A job multiplies one segment of them by a real matrix. The matrix is
centrosymmetric, so working on sums and differences of mirrored points halves the multiplications.
"""

from typing import Any, NamedTuple

from rfops._backends.cpu.jit.cpu_features import get_register_count
from rfops._backends.cpu.jit.primitives import (
    ceil_div,
    disable_unrolling,
    get_chunk_bounds,
    get_lane_count,
    get_subspan,
)
from rfops._backends.cpu.jit.simd import Index, Span, Vector, concatenate, deinterleave, interleave
from rfops._backends.cpu.jit.tracing import jit, jit_inline, traced
from rfops._backends.cpu.jit.vector_math import compute_phasor, multiply_complex, multiply_mod_one
from rfops._core.kernel_types import Buffer

ROWS_PER_BLOCK = get_register_count() // 4  # matrix rows whose sums stay in registers
PAIRS_PER_BLOCK = ROWS_PER_BLOCK // 2  # of mirrored target points
SEGMENT_COLUMNS = 5  # first point and point count in the source, the same in the target, first weight


class ResampleTables(NamedTuple):
    """Squared offsets are along one axis, from the centre's transmitter and receiver, as (points, 2)."""

    segments: Buffer
    weights: Buffer  # each segment's (blocks, source pairs, PAIRS_PER_BLOCK, even and odd)
    source_squared_offsets: Buffer
    target_squared_offsets: Buffer
    slow_squared_offsets: Buffer  # on the other two axes
    fast_squared_offsets: Buffer
    stride: int  # between the points of a line
    carrier: float
    is_monostatic: int


class ResampleParams(NamedTuple):
    source: Buffer
    target: Buffer
    tables: Any
    accumulate: int  # whether to add to `target` instead of overwriting it


class ResampleBuffers(NamedTuple):
    line_offsets: Buffer  # in the source, then in the target
    squared_distances: Buffer  # float64: of the lines from the transmitter, then from the receiver
    phasors: Buffer  # (source points and then target points, 2, lanes)
    values: Buffer  # (source pairs, sum and difference, 2, lanes)
    sums: Buffer  # (ROWS_PER_BLOCK, 2, lanes)


def _load_complex(span: Span, point: Index) -> list[Vector]:
    return span.load(2 * span.lane_count * point, 2 * span.lane_count).split(2)


@traced
def _compute_distances(buffers: ResampleBuffers, squared_offsets: Span, point: Index, side: Index) -> Vector:
    lane_count = buffers.values.lane_count
    transverse = buffers.squared_distances.load(side * lane_count, lane_count)
    return (transverse + squared_offsets[2 * point + side]).call_intrinsic("sqrt")


@traced
def _store_phasors(
    tx_distance: Vector, rx_distance: Vector, carrier: Vector, phasors: Span, point: Index
) -> None:
    cycles = multiply_mod_one(tx_distance + rx_distance, carrier).to(phasors.element)
    phasors[2 * tx_distance.lanes * point] = concatenate(compute_phasor(cycles))


@traced
def _store_ones(phasors: Span, point: Index) -> None:
    zeros = phasors.zeros(phasors.lane_count)
    phasors[2 * zeros.lanes * point] = concatenate([zeros + 1, zeros])


@traced
def _prefetch_points(images: Span, line_offsets: Span, offset: Index) -> None:
    for lane in (0, images.lane_count, 2 * images.lane_count - 1):
        images.prefetch(2 * (line_offsets[0] + offset) + lane)


@jit_inline
def _compute_carrier_phasors(
    tables: ResampleTables,
    buffers: ResampleBuffers,
    squared_offsets: Any,
    first_point: int,
    lines: tuple[Any, Any, int],
) -> None:
    """Also prefetch the first item's points. `lines` has its images, line offsets and first point."""
    for point in range(len(squared_offsets) // 2):
        disable_unrolling()
        _prefetch_points(lines[0], lines[1], (lines[2] + point) * tables.stride)
        if tables.carrier == 0:
            _store_ones(buffers.phasors, first_point + point)
            continue
        tx_distance = rx_distance = _compute_distances(buffers, squared_offsets, point, 0)
        if not tables.is_monostatic:
            rx_distance = _compute_distances(buffers, squared_offsets, point, 1)
        _store_phasors(tx_distance, rx_distance, tables.carrier, buffers.phasors, first_point + point)


@traced
def _load_contiguous(images: Span, line_offsets: Span, offset: Index) -> Vector:
    return images.load(2 * (line_offsets[0] + offset), 2 * images.lane_count)


@traced
def _gather_points(images: Span, line_offsets: Span, offset: Index) -> Vector:
    return concatenate(
        [images.load(2 * (line_offsets[line] + offset), 2) for line in range(images.lane_count)]
    )


@traced
def _store_contiguous(images: Span, line_offsets: Span, offset: Index, values: Vector) -> None:
    images[2 * (line_offsets[0] + offset)] = values


@traced
def _scatter_points(images: Span, line_offsets: Span, offset: Index, values: Vector) -> None:
    for line, value in enumerate(values.split(images.lane_count)):
        images[2 * (line_offsets[line] + offset)] = value


@jit_inline
def _load_points(images: Any, line_offsets: Any, offset: int, is_contiguous: bool) -> Any:
    if is_contiguous:
        return _load_contiguous(images, line_offsets, offset)
    return _gather_points(images, line_offsets, offset)


@traced
def _demodulate_pair(pair: list[Vector], buffers: ResampleBuffers, points: list[Index]) -> None:
    """Demodulate a point and its mirror point, and store their sum and difference."""
    value, mirrored = (
        concatenate(multiply_complex(deinterleave(values), _load_complex(buffers.phasors, point), -1))
        for values, point in zip(pair, points, strict=True)
    )
    buffers.values[2 * value.lanes * points[0]] = concatenate([value + mirrored, value - mirrored])


@traced
def _modulate_row(buffers: ResampleBuffers, row: Index, point: Index) -> Vector:
    return interleave(
        *multiply_complex(_load_complex(buffers.sums, row), _load_complex(buffers.phasors, point))
    )


_add = traced(lambda a, b: a + b)


@traced
def _make_accumulators(reference: Span) -> list[Vector]:
    return [reference.zeros(2 * reference.lane_count)] * ROWS_PER_BLOCK


@traced
def _add_source_pair(sums: list[Vector], values: Span, weights: Span, pair: Index) -> list[Vector]:
    even_and_odd = values.load(2 * sums[0].lanes * pair, 2 * sums[0].lanes).split(2)
    return [
        accumulator + even_and_odd[row % 2] * weights[ROWS_PER_BLOCK * pair + row]
        for row, accumulator in enumerate(sums)
    ]


@traced
def _store_target_pairs(sums: list[Vector], output: Span) -> None:
    """Combine the even and odd sums into a point and its mirror point."""
    for row in range(0, ROWS_PER_BLOCK, 2):
        output[row * sums[0].lanes] = concatenate([sums[row] + sums[row + 1], sums[row] - sums[row + 1]])


@jit_inline
def _locate_lines(tables: ResampleTables, buffers: ResampleBuffers, line_group: int) -> bool:
    """Locate a vector of lines, repeating the last as padding; return whether they are adjacent in memory."""
    lane_count, fast_length = get_lane_count(buffers.values), len(tables.fast_squared_offsets) // 2
    source_length, target_length = (
        len(tables.source_squared_offsets) // 2,
        len(tables.target_squared_offsets) // 2,
    )
    last_line = len(tables.slow_squared_offsets) // 2 * fast_length - 1
    for lane in range(lane_count):
        line = min(line_group * lane_count + lane, last_line)
        outer, inner = divmod(line, tables.stride)
        buffers.line_offsets[lane] = outer * source_length * tables.stride + inner
        buffers.line_offsets[lane_count + lane] = outer * target_length * tables.stride + inner
        row, column = divmod(line, fast_length)
        for side in range(2):
            buffers.squared_distances[side * lane_count + lane] = (
                tables.slow_squared_offsets[2 * row + side] + tables.fast_squared_offsets[2 * column + side]
            )
    return line_group * lane_count % tables.stride + lane_count <= tables.stride


@jit_inline
def _get_target_point(block: int, row: int, point_count: int) -> int:
    pair = block * PAIRS_PER_BLOCK + (row >> 1)
    return point_count - 1 - pair if row & 1 else pair


@jit
def resample_images(params: ResampleParams, buffers: ResampleBuffers, job: int) -> None:
    tables, lane_count = params.tables, get_lane_count(buffers.values)
    line_count = len(tables.slow_squared_offsets) * len(tables.fast_squared_offsets) // 4
    segment_index, line_group = divmod(job, ceil_div(line_count, lane_count))
    segment = get_subspan(tables.segments, segment_index * SEGMENT_COLUMNS, SEGMENT_COLUMNS)
    first_source, source_count, first_target, target_count = segment[0], segment[1], segment[2], segment[3]
    is_contiguous, stride = _locate_lines(tables, buffers, line_group), tables.stride
    source_squares = get_subspan(tables.source_squared_offsets, 2 * first_source, 2 * source_count)
    target_squares = get_subspan(tables.target_squared_offsets, 2 * first_target, 2 * target_count)
    source_lines = get_subspan(buffers.line_offsets, 0, lane_count)
    target_lines = get_subspan(buffers.line_offsets, lane_count, lane_count)
    _compute_carrier_phasors(tables, buffers, source_squares, 0, (params.source, source_lines, first_source))
    _compute_carrier_phasors(
        tables, buffers, target_squares, source_count, (params.target, target_lines, first_target)
    )
    source_size = line_count * len(tables.source_squared_offsets)
    target_size = line_count * len(tables.target_squared_offsets)
    pair_count, block_count = ceil_div(source_count, 2), ceil_div(target_count, ROWS_PER_BLOCK)
    for item in range(len(params.source) // source_size):
        source = get_subspan(params.source, item * source_size, source_size)
        target = get_subspan(params.target, item * target_size, target_size)
        for point in range(pair_count):
            disable_unrolling()
            mirror = source_count - 1 - point
            values = _load_points(source, source_lines, (first_source + point) * stride, is_contiguous)
            mirrored = _load_points(source, source_lines, (first_source + mirror) * stride, is_contiguous)
            _demodulate_pair((values, mirrored), buffers, (point, mirror))
        for block in range(block_count):
            weight_count = ROWS_PER_BLOCK * pair_count
            weights = get_subspan(tables.weights, segment[4] + block * weight_count, weight_count)
            sums = _make_accumulators(weights)
            # The stride is too large for the hardware prefetcher, so prefetch the next batch item's points.
            start, stop = get_chunk_bounds(source_count, block_count, block)
            for point in range(start, stop):
                _prefetch_points(source, source_lines, (first_source + point) * stride + source_size // 2)
            for row in range(ROWS_PER_BLOCK):
                offset = (first_target + _get_target_point(block, row, target_count)) * stride
                _prefetch_points(target, target_lines, offset + target_size // 2)
            for pair in range(pair_count):
                disable_unrolling()
                sums = _add_source_pair(sums, buffers.values, weights, pair)
            _store_target_pairs(sums, buffers.sums)
            for row in range(min(ROWS_PER_BLOCK, target_count - block * ROWS_PER_BLOCK)):
                disable_unrolling()
                point = _get_target_point(block, row, target_count)
                offset, values = (
                    (first_target + point) * stride,
                    _modulate_row(buffers, row, source_count + point),
                )
                if params.accumulate:
                    values = _add(values, _load_points(target, target_lines, offset, is_contiguous))
                if is_contiguous:
                    _store_contiguous(target, target_lines, offset, values)
                else:
                    _scatter_points(target, target_lines, offset, values)
