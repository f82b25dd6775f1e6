"""The propagation model of straight rays and cosine patterns: distance, gain, and their gradients.

A one-way phasor is gain * exp(+2 pi i cycles_per_metre distance), from one antenna to each voxel of a tile.
Only the distances need float64: the phase is reduced modulo one cycle before it is rounded to the working
precision. With any other model, the distances are its path lengths, and it supplies the gains.
"""

from typing import Any

from rfops._backends.cpu.jit.cpu_features import get_register_count
from rfops._backends.cpu.jit.primitives import disable_unrolling, fill_zeros, get_lane_count, get_subspan
from rfops._backends.cpu.jit.simd import F64, Index, Span, Vector, sum_vectors
from rfops._backends.cpu.jit.tracing import jit, jit_inline, traced
from rfops._backends.cpu.jit.vector_math import (
    compute_phasor,
    compute_ratio_power,
    exp2,
    log2,
    multiply_complex,
    multiply_mod_one,
)
from rfops._backends.cpu.kernels.model_call import (
    GAIN_PLANE_COUNT,
    GAINS,
    MODEL_SCRATCH_SIZE,
    CpuAntennas,
    call_model,
    ensure_real_gains,
    has_model,
)
from rfops._backends.cpu.kernels.path_cache import call_cached_model
from rfops._backends.cpu.kernels.tiles import PLANE_PITCH
from rfops._planning.problem import ANTENNA_COLUMNS, BORESIGHT, EXPONENT, POSITION

# A phasor buffer has three planes: the real and imaginary parts, and one for the calling kernel's own use.
REAL, IMAGINARY, AUXILIARY, PHASOR_BUFFER_SIZE = 0, PLANE_PITCH, 2 * PLANE_PITCH, 3 * PLANE_PITCH
# A position buffer has x, y, z, the distance from the most recent antenna, and then a model's planes.
DISTANCE, POSITION_BUFFER_SIZE = 3 * PLANE_PITCH, MODEL_SCRATCH_SIZE
MAX_DOUBLED_EXPONENT = 8  # for powers by repeated multiplication, where each product adds a rounding error
# Voxels by which phasors trail distances, which hides the latency of the square roots. With 16 registers,
# one loop for both would spill, so all distances come first.
PIPELINE_LAG = 64 if get_register_count() > 16 else 0
Antenna = list[Vector]


@traced
def load_antenna(antennas: Any, index: Index) -> Antenna:
    """Load an antenna's row before a loop, whose stores could alias it."""
    return [antennas.table[index * ANTENNA_COLUMNS + column] for column in range(ANTENNA_COLUMNS)]


def load_phasors(phasors: Span, i: Index) -> list[Vector]:
    return [phasors.load(plane + i, phasors.lane_count) for plane in (REAL, IMAGINARY)]


def compute_displacement(antenna: Antenna, positions: Span, i: Index, lane_count: int) -> list[Vector]:
    """Return the vector from the antenna to each voxel."""
    return [
        positions.load(axis * PLANE_PITCH + i, lane_count) - antenna[POSITION + axis] for axis in range(3)
    ]


def _compute_squared_norm(displacement: list[Vector]) -> Vector:
    return sum_vectors(component * component for component in displacement)


def _project_on_boresight(antenna: Antenna, displacement: list[Vector]) -> Vector:
    return sum_vectors(component * antenna[BORESIGHT + axis] for axis, component in enumerate(displacement))


def _compute_gain(antenna: Antenna, spreading: Vector, displacement: list[Vector], is_double: bool) -> Vector:
    """Return distance ** -spreading * max(cosine, 0) ** exponent in float64, for any exponents."""
    squared_distance, exponent = _compute_squared_norm(displacement), antenna[EXPONENT]
    projection = _project_on_boresight(antenna, displacement)
    log_squared_pattern = exponent * log2(projection * projection / squared_distance, is_double)
    log_squared_gain = log_squared_pattern - spreading * log2(squared_distance, is_double)
    gain = exp2(log_squared_gain * 0.5, is_double)
    return gain.where(projection.where(exponent > 0, 1) > 0, 0)


@traced
def _store_distances_and_phases(
    antenna: Antenna, cycles_per_metre: Vector, positions: Span, i: Index, phasors: Span
) -> None:
    """Store the distances, and in the real plane of `phasors` the phases in cycles."""
    displacement = compute_displacement(antenna, positions, i, phasors.lane_count)
    distance = _compute_squared_norm(displacement).call_intrinsic("sqrt")
    cycles = multiply_mod_one(distance, cycles_per_metre).to(phasors.element)
    positions[DISTANCE + i], phasors[REAL + i] = distance, cycles


@traced
def _convert_distances_to_phases(cycles_per_metre: Vector, positions: Span, i: Index, phasors: Span) -> None:
    cycles = multiply_mod_one(positions.load(DISTANCE + i, phasors.lane_count), cycles_per_metre)
    phasors[REAL + i] = cycles.to(phasors.element)


@traced
def _convert_phases_to_phasors(phasors: Span, i: Index) -> None:
    phasors[REAL + i], phasors[IMAGINARY + i] = compute_phasor(phasors.load(REAL + i, phasors.lane_count))


@traced
def _convert_distances_to_phasors(cycles_per_metre: Vector, positions: Span, i: Index, phasors: Span) -> None:
    cycles = multiply_mod_one(positions.load(DISTANCE + i, phasors.lane_count), cycles_per_metre)
    phasors[REAL + i], phasors[IMAGINARY + i] = compute_phasor(cycles.to(phasors.element))


@traced
def _scale_phasors(phasors: Span, i: Index, gain: Vector) -> None:
    for plane in (REAL, IMAGINARY):
        phasors[plane + i] = phasors.load(plane + i, gain.lanes) * gain


@jit_inline
def _scale_all_frequencies(phasors: Any, i: int, gain: Any) -> None:
    _scale_phasors(phasors, i, gain)
    for offset in range(PHASOR_BUFFER_SIZE + i, len(phasors), PHASOR_BUFFER_SIZE):
        disable_unrolling()
        _scale_phasors(phasors, offset, gain)


@traced
def _compute_inverse_distance(positions: Span, i: Index, phasors: Span) -> Vector:
    return 1 / positions.load(DISTANCE + i, phasors.lane_count).to(phasors.element)


@traced
def _compute_cosine(antenna: Antenna, positions: Span, i: Index, inverse_distance: Vector) -> Vector:
    displacement = compute_displacement(antenna, positions, i, inverse_distance.lanes)
    projection = _project_on_boresight(antenna, displacement).to(inverse_distance.element)
    return (projection * inverse_distance).where(projection > 0, 0)


@traced
def _compute_cosine_power(antenna: Antenna, positions: Span, i: Index, phasors: Span) -> Vector:
    projection = _project_on_boresight(
        antenna, compute_displacement(antenna, positions, i, phasors.lane_count)
    )
    distance = positions.load(DISTANCE + i, phasors.lane_count)
    numerator, denominator, difference = (
        value.to(phasors.element) for value in (projection, distance, projection - distance)
    )
    return compute_ratio_power(numerator, denominator, difference, antenna[EXPONENT])


_make_ones = traced(lambda x: x.make_constant(1).splat(x.lanes))
_multiply = traced(lambda x, y: x * y)
_sqrt = traced(lambda x: x.call_intrinsic("sqrt"))


@jit_inline
def multiply_by_power(gain: Any, base: Any, doubled_exponent: int) -> Any:
    if doubled_exponent & 1:
        gain = _multiply(gain, _sqrt(base))
    for _ in range(doubled_exponent >> 1):
        disable_unrolling()
        gain = _multiply(gain, base)
    return gain


@traced
def _compute_general_gain(
    antenna: Antenna, spreading: Vector, positions: Span, i: Index, phasors: Span
) -> Vector:
    displacement = compute_displacement(antenna, positions, i, phasors.lane_count)
    return _compute_gain(antenna, spreading, displacement, phasors.element == F64).to(phasors.element)


@jit_inline
def double_exponent(exponent: float) -> int:
    """Return 2 * exponent if `multiply_by_power` can compute the power, or else -1."""
    doubled = 2 * exponent
    return int(doubled) if doubled <= MAX_DOUBLED_EXPONENT and doubled == int(doubled) else -1


@jit_inline
def start_phasor_pipeline(
    antennas: CpuAntennas, index: int, cycles_per_metre: float, positions: Any, voxel_count: int, phasors: Any
) -> Any:
    """Compute the first distances. Return the antenna's row, and the end of those that are left."""
    antenna = load_antenna(antennas, index)
    if has_model(antennas):
        call_cached_model(antennas.model, index, positions, voxel_count)
        for i in range(0, voxel_count, get_lane_count(phasors)):
            _convert_distances_to_phases(cycles_per_metre, positions, i, phasors)
        return antenna, 0
    for i in range(0, min(voxel_count, PIPELINE_LAG or voxel_count), get_lane_count(phasors)):
        disable_unrolling()
        _store_distances_and_phases(antenna, cycles_per_metre, positions, i, phasors)
    return antenna, voxel_count if PIPELINE_LAG else 0


@jit_inline
def advance_phasor_pipeline(
    pipeline: Any, cycles_per_metre: float, positions: Any, i: int, phasors: Any
) -> None:
    """Store the unit phasors of the vector of voxels at i. Their distances are then in `positions`."""
    antenna, stop = pipeline
    if PIPELINE_LAG and i + PIPELINE_LAG < stop:
        _store_distances_and_phases(antenna, cycles_per_metre, positions, i + PIPELINE_LAG, phasors)
    _convert_phases_to_phasors(phasors, i)


@traced
def _load_model_gains(positions: Span, i: Index, phasors: Span) -> Vector:
    return positions.load(GAINS + i, phasors.lane_count).to(phasors.element)


@traced
def _multiply_by_conjugate(phasors: Span, i: Index, gain: list[Vector]) -> None:
    phasors[REAL + i], phasors[IMAGINARY + i] = multiply_complex(load_phasors(phasors, i), gain, -1)


@jit
def _apply_model_gains(positions: Any, voxel_count: int, phasors: Any) -> None:
    """A phasor is the conjugate of a factor of the operator's entry, so it takes the gain's conjugate."""
    plane_count = positions[GAIN_PLANE_COUNT]
    for start in range(0, len(phasors) if plane_count else 0, PHASOR_BUFFER_SIZE):
        for i in range(0, voxel_count, get_lane_count(phasors)):
            disable_unrolling()
            real = _load_model_gains(positions, i, phasors)
            if plane_count == 1:
                _scale_phasors(phasors, start + i, real)
            else:
                imag = _load_model_gains(positions, PLANE_PITCH + i, phasors)
                _multiply_by_conjugate(phasors, start + i, (real, imag))


@jit
def apply_gains(antennas: CpuAntennas, index: int, positions: Any, voxel_count: int, phasors: Any) -> None:
    """Multiply one or more consecutive buffers of unit phasors by the antenna's gains."""
    if has_model(antennas):
        _apply_model_gains(positions, voxel_count, phasors)
        return
    antenna, lane_count = load_antenna(antennas, index), get_lane_count(phasors)
    doubled_spreading = double_exponent(antennas.spreading)
    doubled_exponent = double_exponent(antenna[EXPONENT])
    if doubled_spreading < 0:
        for i in range(0, voxel_count, lane_count):
            gain = _compute_general_gain(antenna, antennas.spreading, positions, i, phasors)
            _scale_all_frequencies(phasors, i, gain)
    elif doubled_exponent < 0:
        for i in range(0, voxel_count, lane_count):
            gain = _compute_cosine_power(antenna, positions, i, phasors)
            if doubled_spreading:
                gain = multiply_by_power(
                    gain, _compute_inverse_distance(positions, i, phasors), doubled_spreading
                )
            _scale_all_frequencies(phasors, i, gain)
    elif doubled_spreading or doubled_exponent:
        for i in range(0, voxel_count, lane_count):
            inverse_distance = _compute_inverse_distance(positions, i, phasors)
            gain = multiply_by_power(_make_ones(inverse_distance), inverse_distance, doubled_spreading)
            if doubled_exponent:
                cosine = _compute_cosine(antenna, positions, i, inverse_distance)
                gain = multiply_by_power(gain, cosine, doubled_exponent)
            _scale_all_frequencies(phasors, i, gain)


@jit
def compute_one_way_phasors(
    antennas: CpuAntennas,
    index: int,
    spatial_frequencies: Any,
    positions: Any,
    voxel_count: int,
    phasors: Any,
) -> None:
    """Fill one phasor buffer for each of the `spatial_frequencies`, which are in cycles per metre."""
    cycles_per_metre = spatial_frequencies[0]
    pipeline = start_phasor_pipeline(antennas, index, cycles_per_metre, positions, voxel_count, phasors)
    for i in range(0, voxel_count, get_lane_count(phasors)):
        advance_phasor_pipeline(pipeline, cycles_per_metre, positions, i, phasors)
    for k in range(1, len(spatial_frequencies)):
        cycles_per_metre = spatial_frequencies[k]
        buffer = get_subspan(phasors, k * PHASOR_BUFFER_SIZE, PHASOR_BUFFER_SIZE)
        for i in range(0, voxel_count, get_lane_count(phasors)):
            _convert_distances_to_phasors(cycles_per_metre, positions, i, buffer)
    apply_gains(antennas, index, positions, voxel_count, phasors)


@traced
def _compute_inverse_squared_distance(antenna: Antenna, positions: Span, i: Index) -> Vector:
    return 1 / _compute_squared_norm(compute_displacement(antenna, positions, i, positions.lane_count))


@traced
def _compute_squared_cosine(antenna: Antenna, positions: Span, i: Index, inverse_square: Vector) -> Vector:
    displacement = compute_displacement(antenna, positions, i, positions.lane_count)
    projection = _project_on_boresight(antenna, displacement)
    return (projection * projection * inverse_square).where(projection > 0, 0)


_store_vector = traced(Span.__setitem__)


@traced
def _store_general_squared_gains(
    antenna: Antenna, spreading: Vector, positions: Span, i: Index, squared_gains: Span, output: Span
) -> None:
    displacement = compute_displacement(antenna, positions, i, squared_gains.lane_count)
    gain = _compute_gain(antenna, spreading, displacement, output.element == F64)
    squared_gains[i] = gain * gain


@traced
def _add_squared_model_gains(positions: Span, plane: Index, i: Index, squared_gains: Span) -> None:
    gain = positions.load(plane + i, squared_gains.lane_count)
    squared_gains.accumulate(i, gain * gain)


@jit_inline
def compute_squared_gains(
    antennas: CpuAntennas, index: int, positions: Any, voxel_count: int, squared_gains: Any, output: Any
) -> None:
    """Fill the float64 `squared_gains`, to the accuracy that the dtype of `output` needs."""
    if has_model(antennas):
        call_model(antennas.model, index, positions, voxel_count)
        ensure_real_gains(positions, voxel_count)
        fill_zeros(squared_gains, 0, voxel_count)
        for component in range(int(positions[GAIN_PLANE_COUNT])):
            for i in range(0, voxel_count, get_lane_count(squared_gains)):
                _add_squared_model_gains(positions, GAINS + component * PLANE_PITCH, i, squared_gains)
        return
    antenna, spreading = load_antenna(antennas, index), antennas.spreading
    doubled_spreading, doubled_exponent = double_exponent(spreading), double_exponent(antenna[EXPONENT])
    for i in range(0, voxel_count, get_lane_count(squared_gains)):
        if min(doubled_spreading, doubled_exponent) < 0:
            _store_general_squared_gains(antenna, spreading, positions, i, squared_gains, output)
            continue
        inverse_square = _compute_inverse_squared_distance(antenna, positions, i)
        gain = multiply_by_power(_make_ones(inverse_square), inverse_square, doubled_spreading)
        if doubled_exponent:
            squared_cosine = _compute_squared_cosine(antenna, positions, i, inverse_square)
            gain = multiply_by_power(gain, squared_cosine, doubled_exponent)
        _store_vector(squared_gains, i, gain)


@traced
def add_distance_gradient(
    sums: list[Vector], antenna: Antenna, positions: Span, weights: Span, i: Index
) -> list[Vector]:
    """Add `weights` times the gradient of the distance with respect to the antenna's position."""
    displacement = compute_displacement(antenna, positions, i, weights.lane_count)
    distance = _compute_squared_norm(displacement).to(weights.element).call_intrinsic("sqrt")
    factor = (weights.load(i, distance.lanes) / distance).where(distance > 0, 0).to(F64)
    return [sums[axis] - displacement[axis] * factor for axis in range(3)]


@traced
def add_log_gain_gradient(
    sums: list[Vector], antenna: Antenna, spreading: Vector, positions: Span, weights: Span, i: Index
) -> list[Vector]:
    """Add `weights` times the gradient of the gain's logarithm with respect to the antenna's position."""
    displacement = compute_displacement(antenna, positions, i, weights.lane_count)
    weight, dtype, exponent = weights.load(i, weights.lane_count), weights.element, antenna[EXPONENT]
    squared_distance = _compute_squared_norm(displacement).to(dtype)
    projection = _project_on_boresight(antenna, displacement).to(dtype)
    radial = (
        (weight * (spreading + exponent).to(dtype) / squared_distance).where(squared_distance > 0, 0).to(F64)
    )
    axial = (weight * exponent.to(dtype) / projection).where(projection > 0, 0).to(F64)
    return [sums[axis] + displacement[axis] * radial - axial * antenna[BORESIGHT + axis] for axis in range(3)]
