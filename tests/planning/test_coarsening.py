"""Subapertures and frequency groups run on coarser grids of their own."""

import numpy as np
import pytest
import torch

import rfops
from tests.helpers.assertions import check_accuracy
from tests.helpers.problems import (
    DOUBLE,
    SINGLE,
    build_dense_matrix,
    build_gram_matrix,
    multiply_rows,
    translate_problem,
)
from tests.helpers.reference import ReferenceProblem, compute_error, make_noise
from tests.helpers.standard_cases import (
    CASES,
    LARGE_CASES,
    make_circular_array,
    make_linear_array,
    make_square_grid,
)

_track = make_circular_array(24, 7e3, (-0.1, 0.1), z=7e3)
TRACK = ReferenceProblem(
    _track, _track, np.linspace(9e9, 9.1e9, 4), make_square_grid(9, 37), np.outer(range(24), [1, 1])
)
RING = ReferenceProblem(
    make_circular_array(3, 1, (0, 240)),
    make_circular_array(4, 1.2, (9, 279)),
    np.array([4e8, 1e8, 7e8, 2e8]),
    make_square_grid(0.6, 57),
)
NEAR = ReferenceProblem(
    make_linear_array(3, (0.1, 0), z=-0.3),
    make_linear_array(4, (0, 0.1), z=-0.3),
    np.linspace(1e9, 1.2e9, 4),
    ((-0.1, -0.1, 0), (0.1, 0.1, 0.2), (19, 23, 21)),
    spreading=1.0,
)
PROBLEMS = {
    "distant track": TRACK,
    "channels out of order": TRACK.replace(
        pairs=np.outer(np.arange(24) * 7 % 24, [1, 1]), ref_path=np.arange(24.0)
    ),
    "all around": RING,
    "far from the origin": translate_problem(RING, np.array([6e2, -8e2, 1e3])),
    "near-field volume": NEAR,
    "patterns": NEAR.replace(tx_pattern=((0, 0.3, 1), 2.5), rx_pattern=(-NEAR.rx, 1.0)),
    "descending axes": RING.replace(grid=((0.6, 0, 0.5), (-0.6, 0, -0.5), (45, 1, 39))),
    "segments of two sizes": RING.replace(grid=((-0.6, -0.1, 0), (0.6, 0.1, 0), (601, 3, 1))),
    "one line": RING.replace(grid=((0, -0.6, 0), (0, 0.6, 0), (1, 300, 1))),
}


@pytest.fixture
def force_coarsening(request, override_plans):
    """Make every operator split its channels and frequencies, whatever that costs."""
    override_plans(bisection_count=getattr(request, "param", 2), frequency_group_count=2)


def list_resampled_flags(plan):
    return [bool(subproblem.resamplings) for subproblem in plan.subproblems]


def is_resampled(plan):
    return all(list_resampled_flags(plan))


@pytest.mark.parametrize(
    ("name", "dtype", "tol"),
    [
        *((name, SINGLE, 1e-5) for name in PROBLEMS),
        *((name, SINGLE, 1e-2) for name in ("distant track", "all around", "patterns")),
        *((name, DOUBLE, 1e-6) for name in ("far from the origin", "patterns", "segments of two sizes")),
    ],
)
def test_coarsened_apply_meets_tol(device, force_coarsening, name, dtype, tol):
    assert is_resampled(check_accuracy(device, PROBLEMS[name], dtype, batch=2, tol=tol, method="direct"))


@pytest.mark.parametrize("name", ["distant track", "all around", "patterns"])
def test_coarsened_apply_on_a_point_target_is_within_three_tol(device, force_coarsening, name):
    A, matrix = PROBLEMS[name].build_operator(method="direct"), build_dense_matrix(PROBLEMS[name])
    for voxel in (0, matrix.shape[1] // 3):
        y, c = matrix[:, voxel].astype(SINGLE), np.eye(1, matrix.shape[1], voxel, SINGLE)[0]
        image = y @ matrix.conj()
        assert compute_error(device.run(A, c.reshape(A.image_shape)), y) <= 3e-5
        assert compute_error(device.run(A.H, y.reshape(A.data_shape)), image) <= 3e-5
        assert (
            compute_error(device.run(A, image.astype(SINGLE).reshape(A.image_shape)), matrix @ image) <= 3e-5
        )
    assert is_resampled(device.get_plan(A))


def test_coarsened_apply_keeps_nan_within_its_item(device, force_coarsening):
    A = RING.build_operator(method="direct")
    for call, shape in ((A, A.image_shape), (A.adjoint, A.data_shape)):
        x = make_noise(3, *shape)
        expected = device.run(call, x)
        x[1] = np.nan
        np.testing.assert_array_equal(device.run(call, x)[::2], expected[::2])


LONG_TRACK = TRACK.replace(
    tx=(_long_track := make_circular_array(24, 7e3, (87, 93), z=7e3)),
    rx=_long_track,
    grid=((-3, -3, 0), (3, 3, 0), (2, 515, 1)),
)
TWO_LEVEL_PROBLEMS = {
    "odd length": LONG_TRACK,
    "even length": LONG_TRACK.replace(grid=((-3, 3, 0), (3, -3, 0), (2, 774, 1)), spreading=1.0),
    "the same segments": LONG_TRACK.replace(
        tx=_long_track[:, [1, 0, 2]], rx=_long_track[:, [1, 0, 2]], grid=((-6, 0, 0), (6, 0, 0), (515, 1, 1))
    ),
    "one segment": LONG_TRACK.replace(grid=((-1, -2, 0), (1, 2, 0), (23, 129, 1))),
}


@pytest.fixture
def force_two_levels(override_plans):
    override_plans(bisection_count=3, parent_bisection_count=1)


def count_shared_resamplings(plan):
    """Return the number of distinct resamplings of the longest axis at each level."""
    axis = np.argmax(plan.problem.voxels.grid_shape)
    chains = (
        [each for each in subproblem.resamplings if each.axis == axis] for subproblem in plan.subproblems
    )
    return [len(set(level)) for level in zip(*chains, strict=True)]


@pytest.mark.parametrize("name", TWO_LEVEL_PROBLEMS)
def test_two_levels_meet_tol_and_share_the_first(device, force_two_levels, name):
    problem = TWO_LEVEL_PROBLEMS[name]
    assert count_shared_resamplings(check_accuracy(device, problem, batch=2, method="direct")) == [2, 8]
    A, w = problem.build_operator(method="direct"), make_noise(24, 4)
    c, matrix = make_noise(2, *A.image_shape), build_dense_matrix(problem, w)
    expected = multiply_rows(matrix.conj().mT, multiply_rows(matrix, c))
    assert compute_error(device.run(A.weighted(device.to_tensor(w)).normal, c), expected) <= 2e-5


@pytest.mark.parametrize("tol", [1e-2, 1e-6])
@pytest.mark.parametrize("name", TWO_LEVEL_PROBLEMS)
def test_every_entry_meets_tol_on_two_levels(force_two_levels, name, tol):
    problem = TWO_LEVEL_PROBLEMS[name]
    A = problem.build_operator(tol=tol, method="direct")
    rows = A.adjoint(np.eye(96, dtype=DOUBLE).reshape(96, 24, 4))
    assert np.abs(rows.reshape(24, 4, -1).conj() / problem.build_matrix() - 1).max() <= tol
    assert count_shared_resamplings(A.get_plan(len(rows), dtype=DOUBLE)) == [2, 8]


def test_auto_selects_two_levels_for_a_long_aperture(set_thread_count):
    set_thread_count(2)
    subproblems = LARGE_CASES["sar_wide"].build_operator().get_plan().subproblems
    assert len({each.resamplings[0] for each in subproblems}) <= len(subproblems) / 4


def test_subproblems_with_the_range_method_meet_tol(device, force_coarsening):
    plan = check_accuracy(device, TRACK.replace(freqs=np.linspace(9e9, 9.1e9, 9)), batch=2, method="range")
    assert is_resampled(plan)
    assert {subproblem.method for subproblem in plan.subproblems} == {"range"}


@pytest.mark.sanitized
@pytest.mark.parametrize("force_coarsening", [1], indirect=True)
def test_coarsened_reciprocal_channels_meet_tol(device, force_coarsening, override_plans):
    override_plans(merges_reciprocal_channels=True)
    problem, w = (
        RING.replace(rx=RING.tx, freqs=RING.freqs[[1, 3]], grid=make_square_grid(0.5, 37)),
        make_noise(3, 3, 2),
    )
    plan = check_accuracy(device, problem, batch=1)
    A, c = problem.build_operator(), make_noise(37, 37, 1)
    assert (
        compute_error(device.run(A.weighted(w).normal, c), build_gram_matrix(problem, w) @ c.ravel()) <= 2e-5
    )
    assert plan.reciprocal_channels
    assert is_resampled(plan)


@pytest.mark.parametrize("seed", range(12))
def test_every_entry_meets_tol_with_nearby_antennas(force_coarsening, seed):
    rng = np.random.default_rng(seed)
    edge = np.column_stack([rng.uniform(-0.7, 0.7, 7), -0.5 - 0.07 * rng.uniform(1, 4, 7), np.zeros(7)])
    freqs, tol = rng.uniform(1e8, 2e9, 2), 10 ** rng.uniform(-6, -3)
    problem = ReferenceProblem(edge[:3], edge[3:], freqs, make_square_grid(0.5, 110), spreading=seed % 2 / 2)
    A = problem.build_operator(tol=tol, method="direct")
    rows = A.adjoint(np.eye(24, dtype=DOUBLE).reshape(24, 3, 4, 2))
    assert np.abs(rows.reshape(12, 2, -1).conj() / problem.build_matrix() - 1).max() <= tol
    assert any(list_resampled_flags(A.get_plan(len(rows), dtype=DOUBLE)))


@pytest.mark.parametrize("force_coarsening", [0], indirect=True)
@pytest.mark.parametrize("shift", [0.0, 0.13])
def test_every_entry_meets_tol_when_an_arcs_centre_is_nearer_than_its_antennas(force_coarsening, shift):
    arc = -make_circular_array(5, 1.7, (-62, 62))[:, [0, 2, 1]] + [shift, 0, -0.1]
    problem = ReferenceProblem(
        arc, np.array([[-0.8, 2.5, -0.3]]), np.array([1.34e9]), ((-0.8, -1, 0), (0.8, 1, 0.8), (13, 90, 2))
    )
    A = problem.build_operator(tol=1e-4, method="direct")
    rows = A.adjoint(np.eye(5, dtype=DOUBLE).reshape(5, 5, 1, 1))
    assert np.abs(rows.reshape(5, 1, -1).conj() / problem.build_matrix() - 1).max() <= 1e-4
    assert is_resampled(A.get_plan(len(rows), dtype=DOUBLE))


def test_every_entry_meets_tol_when_a_nearby_antenna_is_in_several_subapertures(force_coarsening):
    tx = make_circular_array(6, 2, (-90, 90))[:, [2, 0, 1]] * [1, 1, -1] - [0.05, 0, 1.35]
    rx = np.linspace([0.33, 0.24, 0.54], [-0.62, 0.66, -0.7], 8)
    problem = ReferenceProblem(
        tx, rx, np.array([1.55e9]), ((-0.48, 0, -0.7), (0.48, 0, 0.7), (9, 1, 129)), spreading=0.5
    )
    A = problem.build_operator(tol=3e-9, method="direct")
    rows = A.adjoint(np.eye(48, dtype=DOUBLE).reshape(48, 6, 8, 1))
    assert np.abs(rows.reshape(48, 1, -1).conj() / problem.build_matrix() - 1).max() <= 3e-9
    assert is_resampled(A.get_plan(len(rows), dtype=DOUBLE))


@pytest.mark.parametrize("centre", [(0, 0, 0.13), (0, 0, 0.5), (1.3, 0, 0), (2, 0, 0), (2.6, 0, 0)], ids=str)
@pytest.mark.parametrize("spreading", [1.0, 2.0])
def test_low_gain_voxels_beside_high_gain_ones_meet_tol(native_device, force_coarsening, centre, spreading):
    antennas = make_linear_array(4, (0, 0.02)) + centre
    problem = ReferenceProblem(
        antennas, antennas, 16 * RING.freqs, ((-1, 0, 0), (1, 0, 0), (256, 1, 1)), spreading=spreading
    )
    columns = native_device.run(
        problem.build_operator(tol=5e-6, method="direct"), np.eye(256, dtype=SINGLE)[..., None, None]
    ).reshape(256, -1)
    assert compute_error(columns, problem.build_matrix().reshape(-1, 256).T, 1).max() <= 5e-6


def test_undersampled_grid_is_not_resampled(device, force_coarsening):
    plan = check_accuracy(device, RING.replace(freqs=100 * RING.freqs), batch=1, method="direct")
    assert plan.is_coarsened
    assert not any(list_resampled_flags(plan))


@pytest.mark.parametrize("shape", [(), (4,), (3, 4, 1), (2, 3, 4, 4), (2, 1, 1, 1)], ids=str)
def test_coarsened_weighted_normal_meets_twice_tol(device, force_coarsening, shape):
    A, w = RING.build_operator(method="direct"), make_noise(1, *shape)[0] if shape else 1
    c = make_noise(2, *A.image_shape)
    actual = device.run((A.weighted(device.to_tensor(w)) if shape else A).normal, c)
    matrix = build_dense_matrix(RING, w)
    assert compute_error(actual, multiply_rows(matrix.conj().mT, multiply_rows(matrix, c))) <= 2e-5
    assert is_resampled(device.get_plan(A, 2))


@pytest.mark.parametrize(("field", "parent_count"), [("tx", None), ("rx", 0)])
def test_coarsened_geometry_gradient_matches_finite_differences(device, override_plans, field, parent_count):
    override_plans(bisection_count=2, frequency_group_count=2, parent_bisection_count=parent_count)
    A, positions = NEAR.build_operator(), {"tx": NEAR.tx, "rx": NEAR.rx}
    c, y = (device.to_tensor(make_noise(*shape, dtype=DOUBLE)) for shape in (A.image_shape, A.data_shape))
    leaf, step = (
        torch.tensor(positions[field], requires_grad=True),
        1e-6 * make_noise(*positions[field].shape).real,
    )
    geometry = rfops.Geometry(**positions | {field: leaf}, freqs=NEAR.freqs)
    learnable = rfops.MimoOperator(geometry, A.grid, spreading=1.0, tol=1e-7, method="direct")
    (y.conj() * learnable(c)).real.sum().backward()
    upper, lower = (
        NEAR.replace(**{field: positions[field] + offset}).build_matrix() @ c.cpu().numpy().ravel()
        for offset in (step, -step)
    )
    assert (leaf.grad.numpy() * step).sum() == pytest.approx(
        np.vdot(y.cpu().numpy(), upper - lower).real / 2, 1e-5
    )
    assert is_resampled(device.get_plan(learnable, dtype=DOUBLE))


@pytest.mark.parametrize(
    ("problem", "options", "is_coarsened"),
    [
        (CASES["tones"], {}, True),
        (CASES["sar"], {}, True),
        (CASES["cascade"], {}, False),
        (CASES["sar"].replace(freqs=CASES["sar"].freqs[:1], grid=make_square_grid(30, 16)), {}, False),
        (CASES["tones"], {"method": "direct"}, False),
        (CASES["tones"].replace(tx_pattern=((1, 0, 0), 2.0)), {}, False),
        (CASES["sar"].replace(tx_pattern=(-CASES["sar"].tx, 2.0)), {}, True),
        (CASES["tones"].replace(grid=CASES["tones"].points), {}, False),
        (CASES["tones"].replace(grid=((-0.6, 0, 0), (0.6, 0, 0), (100_000, 1, 1))), {}, False),
        (CASES["tones"].replace(grid=make_square_grid(0.8, 128)), {}, False),
    ],
)
def test_auto_coarsens_only_where_it_is_accurate_and_faster(set_thread_count, problem, options, is_coarsened):
    set_thread_count(2)
    assert problem.build_operator(**options).get_plan(16).is_coarsened == is_coarsened


@pytest.mark.parametrize(
    ("thread_count", "batch_size", "is_coarsened"), [(2, 1, False), (2, 64, True), (64, 64, False)]
)
def test_learnable_geometry_is_coarsened_only_if_one_call_repays_the_planning(
    set_thread_count, thread_count, batch_size, is_coarsened
):
    set_thread_count(thread_count)
    problem = CASES["sar"].replace(ref_path=torch.zeros(256, dtype=torch.float64, requires_grad=True))
    assert problem.build_operator().get_plan(batch_size).is_coarsened == is_coarsened
