"""Random problems against every baseline, and "auto" against each method.

RFOPS_SWEEP=FIRST,LAST sets the seeds.
"""

import math
import os
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch

import rfops
from bench import random_problems, report
from bench.baselines import cpu
from bench.reference import DEFAULT_TOL, SAMPLING_MARGIN, Expected
from bench.timing import Workload, combine_workloads, time_interleaved, time_isolated
from bench.workloads import MAX_SAMPLED_PHASORS, make_check
from tests.helpers.reference import make_noise

FIRST_SEED, LAST_SEED = map(int, os.environ.get("RFOPS_SWEEP", "9000,9039").split(","))
PASS_COUNTS = {"forward": 1, "adjoint": 1, "normal": 2, "cg": 2 * cpu.CG_STEPS}
OPERATIONS = list(PASS_COUNTS)
MAX_CG_RESIDUAL = 0.11  # Chebyshev's bound for the step count, at the condition number that `lam` gives
MAX_GRAM_SETUP_SIZE = 4e9  # channels times squared voxels, which takes seconds
MAX_ITERATED_SECONDS = 0.02
MAX_ESTIMATED_COST_RATIO = 5
MAX_BASELINE_ERROR = 0.05  # FINUFFT runs at the problem's `tol`, which can be 1e-2


def build_candidate_operators(case):
    """Return an operator for each method whose estimated cost is close enough to the lowest to be timed."""
    operators = [case.problem.build_operator(tol=case.tol, method=method) for method in ("direct", "range")]
    costs = [A.get_plan(case.batch_size, dtype=case.dtype).estimated_cost for A in operators]
    return [
        A for A, cost in zip(operators, costs, strict=True) if cost < MAX_ESTIMATED_COST_RATIO * min(costs)
    ]


def get_method_name(plan):
    return "coarsened" if plan.is_coarsened else plan.subproblems[0].method


def sample_expected(case, c, y, mask):
    """Return the first item's exact forward and adjoint at sampled outputs, for baseline-shaped inputs."""
    problem, rng = case.problem, np.random.default_rng(0)
    real_dtype = np.longdouble if case.dtype == torch.complex128 else np.float64
    (channel_count, freq_count), voxel_count = y[0].shape, c.shape[1]
    weights = np.ones((channel_count, 1)) if mask is None else mask[0].numpy()

    voxels = rng.choice(voxel_count, min(64, 2**22 // y[0].numel() + 4))
    columns = problem.build_matrix(real_dtype, voxels=voxels)
    image = np.einsum("pkn,pk", columns.conj(), weights * y[0].numpy())

    sample_count = min(64, MAX_SAMPLED_PHASORS // voxel_count)
    channels = rng.choice(np.flatnonzero(weights), sample_count)
    freqs = rng.choice(freq_count, sample_count)
    data = [
        problem.build_matrix(real_dtype, channels=[channel], freqs=[freq]).ravel().dot(c[0].numpy())
        for channel, freq in zip(channels, freqs, strict=True)
    ]
    return [
        Expected(torch.from_numpy(np.array([values], complex)), torch.from_numpy(indices))
        for values, indices in ((data, channels * freq_count + freqs), (image, voxels))
    ]


def make_checks(reference, c, expected, lam, max_error):
    """Return a check of the first batch item for each operation.

    `reference` is the first item's operator. Its forward and adjoint are checked, and then check the others.
    """
    image = c[:1].reshape(1, *reference.image_shape)

    def check_solution(x):
        x = torch.as_tensor(x).reshape(image.shape)
        assert (reference.H(reference(x)) + lam * x - image).norm() <= MAX_CG_RESIDUAL * image.norm()

    checks = [make_check(values, max_error) for values in expected]
    checks += [make_check(Expected(reference.H(reference(image))), 2 * max_error), check_solution]
    return [lambda result, check=check: check(result[0]) for check in checks]


class Masked(cpu.Baseline):
    def __init__(self, baseline, mask):
        self.forward = lambda x: baseline.forward(x) * mask
        self.adjoint = lambda y: baseline.adjoint(y * mask)
        self.normal = lambda x: baseline.adjoint(self.forward(x))


def list_baselines(case):
    """Yield the name and an instance of each baseline that applies."""
    problem = case.problem
    for name, baseline_type in cpu.BASELINES.items():
        setup_size = len(problem.channels) * len(problem.points) ** 2
        if name != "gram" or not (case.is_masked or setup_size > MAX_GRAM_SETUP_SIZE):
            with suppress(cpu.NotApplicableError):
                yield name, baseline_type(problem, case.dtype, case.tol)


def time_baseline(baseline, c, y, lam, checks):
    """Return the seconds of each operation, or a lower bound where `normal` or CG would take long."""

    def time_call(index, *arguments):
        call = getattr(baseline, OPERATIONS[index])
        return time_isolated(Workload(partial(call, *arguments), checks[index])) if call else math.inf

    forward, adjoint = time_call(0, c), time_call(1, y)
    normal = forward + adjoint if baseline.forward else time_call(2, c)
    is_slow = normal > MAX_ITERATED_SECONDS
    return forward, adjoint, normal, cpu.CG_STEPS * normal if is_slow else time_call(3, c, lam, cpu.CG_STEPS)


def time_baselines(case, inputs, lam, checks):
    """Yield each baseline's name, and its seconds for each operation."""
    for name, baseline in list_baselines(case):
        for library in baseline.libraries:
            c, y, mask = (x if library == "torch" or x is None else x.numpy() for x in inputs)
            yield name, time_baseline(baseline if mask is None else Masked(baseline, mask), c, y, lam, checks)


@pytest.mark.parametrize("source", [*range(FIRST_SEED, LAST_SEED + 1), *random_problems.SCAN_NAMES])
def test_problem_time(source):
    if isinstance(source, int):
        case = random_problems.draw_problem(source)
    elif random_problems.DATA_DIRECTORY.exists():
        case = random_problems.load_measured_problem(source)
    else:
        pytest.skip("needs the measured scans")
    batch_size, tol = case.batch_size, case.tol or DEFAULT_TOL[case.dtype]
    channel_count, freq_count = len(case.problem.channels), len(case.problem.freqs)
    A, mask = case.problem.build_operator(tol=case.tol), None
    c, y = (
        torch.from_numpy(make_noise(batch_size, *shape, dtype=complex)).to(case.dtype)
        for shape in (A.image_shape, A.data_shape)
    )
    if case.is_masked:
        mask = torch.from_numpy(make_noise(batch_size, *A.data_shape[:-1], 1).real > -1)
        mask.flatten(1)[:, 0] = True
    baseline_inputs = c.flatten(1), y.flatten(1, -2), None if mask is None else mask.flatten(1, -2)
    reference = A if mask is None else A.weighted(mask[0])
    lam = cpu.RELATIVE_LAM * float(reference.norm()) ** 2
    bind_checks = partial(make_checks, reference, c, sample_expected(case, *baseline_inputs), lam)
    checks = bind_checks(SAMPLING_MARGIN * tol)

    def make_workloads(operator):
        operator = operator if mask is None else operator.weighted(mask)
        calls = (
            *(partial(operator, c), partial(operator.H, y), partial(operator.normal, c)),
            lambda: rfops.cg(operator, c, lam, tol=0, max_iter=cpu.CG_STEPS).x,
        )
        return [Workload(*pair) for pair in zip(calls, checks, strict=True)]

    workloads = [make_workloads(operator) for operator in (A, *build_candidate_operators(case))]
    times = [time_isolated(workload) for workload in workloads[0]]
    auto_seconds, *method_times = time_interleaved(
        *(combine_workloads(*each[:2]) for each in workloads), min_seconds=0.3, min_round_count=3
    )
    baseline_times = list(time_baselines(case, baseline_inputs, lam, bind_checks(MAX_BASELINE_ERROR)))
    method = get_method_name(A.get_plan(batch_size, dtype=case.dtype))
    # The range method needs four taps and a phasor for each channel and voxel.
    flops = c.numel() * channel_count * (8 * freq_count if method == "direct" else 24) * c.itemsize / 8
    for index, (operation, pass_count) in enumerate(PASS_COUNTS.items()):
        baseline_seconds, baseline_name = min(
            ((seconds[index], name) for name, seconds in baseline_times), default=(np.nan, "none")
        )
        timing = report.RandomProblemTiming(
            problem=f"{source}: {case}",
            operation=operation,
            method=method,
            seconds=times[index],
            baseline_name=baseline_name,
            baseline_seconds=baseline_seconds,
            flops_per_second=pass_count * flops / times[index],
            auto_time_ratio=auto_seconds / min(method_times),
        )
        report.random_problem_timings.append(timing)
