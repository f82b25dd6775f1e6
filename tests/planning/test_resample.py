"""The bound that sizes a resampling, against every entry of a dense float64 matrix."""

import numpy as np
import pytest
from scipy.linalg import block_diag

from rfops._planning.coarsening.resample import AxisResampler
from rfops._planning.coarsening.segments import split_axis
from rfops._planning.coarsening.subapertures import Subapertures
from tests.helpers.problems import translate_problem
from tests.helpers.reference import SPEED_OF_LIGHT, ReferenceProblem
from tests.helpers.standard_cases import make_circular_array, make_linear_array


def list_positions(voxels):
    return np.stack(np.meshgrid(*voxels.axes, indexing="ij"), -1)


def compute_max_error_ratio(problem, error, bisection_count=0):
    """Return the largest relative error of resampling x over `error`, or None if x is not resampled."""
    planned_problem = problem.build_operator()._entry.problem
    subapertures = Subapertures(planned_problem, np.zeros(len(planned_problem.pairs), int))
    for _ in range(bisection_count):
        subapertures = subapertures.bisect()
    band_edges = np.array([planned_problem.cycles_per_metre.min(), planned_problem.cycles_per_metre.max()])
    resampler = AxisResampler(subapertures, split_axis(planned_problem, 0), np.dtype(float))
    if (resampling := resampler.build_resampling(planned_problem.voxels, band_edges, error)) is None:
        return None
    centres = subapertures.centres[subapertures.labels, :, None, None, None]

    def compute_demodulated_entries(voxels):
        points = list_positions(voxels)
        paths = np.linalg.norm(points - centres, axis=-1).sum(1).reshape(len(centres), 1, -1)
        phasors = np.exp(2j * np.pi * resampling.carrier * paths)
        entries = problem.replace(grid=points).build_matrix() * phasors
        return entries.reshape(-1, voxels.shape[0], voxels.count // voxels.shape[0])

    coarse, fine = map(compute_demodulated_entries, (resampling.coarse, resampling.fine))
    weights = block_diag(*(nodes.weights for nodes in resampling.segments))
    return np.abs(weights @ coarse / fine - 1).max() / error


def draw_case(seed):
    """Return a problem with antennas near or far, clustered or all around, an error and a bisection count."""
    rng = np.random.default_rng(seed)

    def draw_log_uniform(low, high):
        return np.exp(rng.uniform(np.log(low), np.log(high)))

    def draw_antennas(count):
        directions = rng.normal(size=3) + draw_log_uniform(0.003, 3) * rng.normal(size=(count, 3))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        return (3 * directions).clip(-half_extent, half_extent) + gap * rng.uniform(
            1, 1.5, (count, 1)
        ) * directions

    def draw_pattern(antennas):
        boresights = -antennas + 0.2 * rng.normal(size=antennas.shape)
        return (boresights, draw_log_uniform(0.3, 8)) if rng.random() < 0.15 else None

    shape = (int(rng.choice([120, 256, 301])), *rng.choice([1, 4, 7], 2).tolist())
    half_extent, gap = np.r_[1, rng.uniform(0.1, 1, 2)] * (np.array(shape) > 1), draw_log_uniform(0.1, 100)
    tx, rx, pairs = draw_antennas(rng.integers(1, 6)), draw_antennas(rng.integers(1, 6)), None
    if rng.random() < 0.3:
        tx, rx, pairs = (track := draw_antennas(12)), track, np.outer(range(12), [1, 1])
    freqs = (
        SPEED_OF_LIGHT
        * draw_log_uniform(0.2, 30)
        * (1 + draw_log_uniform(1e-3, 1) * np.array([-0.5, 0.1, 0.5]))
    )
    problem = ReferenceProblem(
        tx, rx, freqs, (-half_extent, half_extent, shape), pairs, spreading=rng.choice([0, 0, 0, 0.5, 1, 2])
    )
    return (
        problem.replace(tx_pattern=draw_pattern(tx), rx_pattern=draw_pattern(rx)),
        draw_log_uniform(1e-9, 1e-2),
        rng.integers(3),
    )


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_resample_error_bound_is_valid_and_tight(first_seed):
    ratios = [
        ratio
        for seed in range(first_seed, first_seed + 50)
        if (ratio := compute_max_error_ratio(*draw_case(seed))) is not None
    ]
    assert len(ratios) >= 25
    assert 0.03 < max(ratios) <= 1


def draw_nearby_cluster(seed):
    """Return a narrowband cluster near many lines, which needs its centre's phasor, and an error."""
    rng = np.random.default_rng(seed)
    half_extent = np.array([1, rng.uniform(0.3, 4), 0])
    gaps = [(1 + rng.uniform(0.3, 2), 0, 0), (0, 0, rng.uniform(0.4, 2))][seed % 2]
    centre, radius = gaps + rng.uniform(-1, 1, 3) * half_extent * (seed % 2, 1, 0), rng.uniform(0.002, 0.04)
    tx, rx = centre + radius * rng.uniform(-1, 1, (2, 2, 3))
    freqs = SPEED_OF_LIGHT * rng.uniform(30, 100) * np.array([1, rng.uniform(1, 1.03)])
    return ReferenceProblem(tx, rx, freqs, (-half_extent, half_extent, (256, 61, 1))), 10 ** rng.uniform(
        -8, -2
    )


def test_resample_error_bound_holds_between_the_sampled_lines():
    ratios = [compute_max_error_ratio(*draw_nearby_cluster(seed)) for seed in range(20)]
    assert None not in ratios
    assert 0.03 < max(ratios) <= 1


LINES = ((-1, -0.3, 0), (1, 0.3, 0), (256, 5, 1))
END_FIRE = np.array([[1.7, 0, 0], [4.8, 0.36, 0.16], [-2.9, 0.3, 0]])
EDGE_CASES = {
    "antennas beyond the band_edges": ReferenceProblem(
        END_FIRE, END_FIRE, np.array([1e8]), LINES, spreading=1.0
    ),
    "a close ring": ReferenceProblem(
        make_circular_array(16, 1.3, (0, 337)), make_circular_array(5, 1.4, (0, 288)), np.array([3e9]), LINES
    ),
    "a pattern's edge near the grid": ReferenceProblem(
        make_linear_array(3, (0.1, 0), z=-2), END_FIRE, np.array([1e9]), LINES, tx_pattern=((1, 0, 0.9), 0.5)
    ),
    "negative frequencies": ReferenceProblem(
        make_linear_array(3, (0.1, 0), z=-9), make_linear_array(2, (0, 1), z=-9), -np.array([3e9, 4e9]), LINES
    ),
    "zero frequency": ReferenceProblem(END_FIRE, END_FIRE, np.zeros(1), LINES, spreading=1.0),
}


@pytest.mark.parametrize("name", EDGE_CASES)
@pytest.mark.parametrize("error", [1e-2, 1e-6, 1e-11])
def test_resample_error_bound_holds_in_edge_cases(name, error):
    assert compute_max_error_ratio(EDGE_CASES[name], error) <= 1


def test_axis_is_not_resampled_when_coordinate_rounding_exceeds_the_error():
    problem = translate_problem(EDGE_CASES["a close ring"], np.array([5e6, 0, 0]))
    assert compute_max_error_ratio(problem, 1e-5) <= 1
    assert compute_max_error_ratio(problem, 1e-9) is None


def test_axis_is_not_resampled_when_an_antenna_lies_in_the_grid():
    assert (
        compute_max_error_ratio(
            ReferenceProblem(np.array([[0.4, 0.1, 0]]), END_FIRE, np.array([1e8]), LINES), 1e-3
        )
        is None
    )
