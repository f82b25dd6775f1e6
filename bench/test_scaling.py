"""How time and memory scale with the batch size, `tol`, the problem size, threads and vector width."""

import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from unittest import mock

import numpy as np
import pytest
import torch

from bench import report
from bench.markdown import format_values
from bench.peak_flops import measure_peak_flops
from bench.reference import Expected
from bench.timing import Workload, measure_time_ratio, time_interleaved
from bench.workloads import (
    make_apply_workloads,
    make_check,
    make_forward_adjoint_workload,
    make_generic_problem,
    make_inputs,
    make_sampled_reference,
)
from tests.helpers.process_memory import measure_peak_memory_growth
from tests.helpers.standard_cases import (
    CASES,
    LARGE_CASES,
    make_circular_array,
    make_frequency_grid,
    make_square_grid,
)

BATCH_SIZES = 1, 2, 3, 5, 8, 16, 64
TOLS = 1e-2, 1e-3, 1e-5, 1e-6
MAX_TENFOLD_MEMORY_RATIO = 11
MAX_VOLUME_MEMORY_IN_IMAGES = 3
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "znver3",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+sse2,+sse3,+ssse3,+sse4.1,+sse4.2",
}


def run_in_new_process(function, environment):
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function).result()


def test_tiny_problem_latency():
    problem = make_generic_problem(2, 8).replace(
        tx=make_circular_array(2, 9, (0, 9)), freqs=make_frequency_grid(8, 24e9, 9e6)
    )
    A, matrix = problem.build_operator(), torch.from_numpy(problem.build_matrix()).flatten(0, 1)
    c, y = make_inputs(A)
    data = c.cdouble().view(1, -1) @ matrix.T
    times = time_interleaved(
        Workload(partial(A, c), make_check(Expected(data))),
        Workload(partial(A.H, y), make_check(Expected(y.cdouble().view(1, -1) @ matrix.conj()))),
        Workload(partial(A.normal, c), make_check(Expected(data @ matrix.conj()))),
        Workload(partial(A, c.numpy()), make_check(Expected(data))),
    )
    description = "2 x 2 x 8 on 8 x 8: forward, adjoint, normal, and forward from NumPy"
    report.measurements[description] = f"{format_values(1e6 * times, '.0f')} us"


@pytest.mark.parametrize("name", ["generic", "tones"])
def test_time_per_item_by_batch_size(name):
    problem = (
        make_generic_problem() if name == "generic" else CASES[name].replace(grid=make_square_grid(0.6, 60))
    )
    workloads = [make_forward_adjoint_workload(problem, batch_size) for batch_size in BATCH_SIZES]
    times = time_interleaved(*workloads, min_seconds=2) / BATCH_SIZES
    description = f"Time per item at batch sizes {format_values(BATCH_SIZES, 'd')}: {name}"
    report.measurements[description] = format_values(times / times[0])


@pytest.mark.parametrize("batch_size", [1, 16])
def test_speedup_by_tol(batch_size):
    def measure_speedups(problem):
        workloads = [make_forward_adjoint_workload(problem, batch_size, tol=tol) for tol in TOLS]
        times = time_interleaved(*workloads, min_seconds=1.5)
        return times[TOLS.index(1e-5)] / times

    speedups = np.array([measure_speedups(problem) for problem in CASES.values()])
    description = f"Mean speed-up at `tol` of {format_values(TOLS, '.0e')}: batch {batch_size}"
    report.measurements[description] = format_values(np.exp(np.log(speedups).mean(0)))
    description = f"Speed-up of each case at `tol` of {TOLS[0]:.0e}: batch {batch_size}"
    report.measurements[description] = format_values(speedups[:, 0])


@pytest.mark.parametrize("batch_size", [1, 16])
def test_direct_method_fraction_of_peak_flops(batch_size):
    problem = CASES["tones"]
    flops = 8 * batch_size * len(problem.channels) * len(problem.freqs) * len(problem.points)
    workloads, peak_flops = (
        make_apply_workloads(problem, (batch_size,), method="direct"),
        measure_peak_flops(),
    )
    fractions = flops / peak_flops / time_interleaved(*workloads, min_seconds=2)
    description = (
        f"Direct method on `tones`, batch {batch_size}: "
        f"forward and adjoint as fractions of {peak_flops / 1e9:.0f} GFLOP/s"
    )
    report.measurements[description] = format_values(fractions, ".0%")


@pytest.mark.parametrize("batch_size", [1, 16])
def test_reciprocal_channel_speedup(batch_size):
    antennas = make_circular_array(16, 9, (-30, 50))
    problems = [make_generic_problem().replace(tx=antennas, rx=antennas + shift) for shift in (1e-3, 0)]
    speedup = measure_time_ratio(*(make_forward_adjoint_workload(each, batch_size) for each in problems))
    report.measurements[f"Speed-up from 16 x 16 reciprocal channels: batch {batch_size}"] = f"{speedup:.2f}"


def test_large_sar_time_with_and_without_coarsening():
    problem, methods = LARGE_CASES["sar_large"].replace(grid=make_square_grid(120, 1024)), ("auto", "range")
    workloads = [make_forward_adjoint_workload(problem, method=method) for method in methods]
    times = time_interleaved(*workloads, min_round_count=3)
    description = "`sar` with 1024 pulses on 1024 x 1024: with and without coarsening"
    report.measurements[description] = f"{format_values(1e3 * times, '.0f')} ms"


def measure_apply_memory(problem, batch_size):
    """Return the peak growth of resident memory while an operator is built and applied both ways."""

    def make_image():
        generator = torch.Generator().manual_seed(0)
        return torch.randn(batch_size, *problem.grid[2], dtype=torch.complex64, generator=generator)

    def apply_forward_adjoint():
        A = problem.build_operator()
        y = A(make_image())  # frees the input before the adjoint
        return y, A.H(y)

    apply_forward_adjoint()  # loads the kernels
    byte_count, (y, image) = measure_peak_memory_growth(apply_forward_adjoint)
    reference = make_sampled_reference(problem)
    make_check(reference.sample_forward(make_image()))(y)
    make_check(reference.sample_adjoint(y))(image)
    return byte_count


def measure_memory_in_new_process(problem, batch_size):
    # A fixed threshold makes malloc return freed arrays to the system, instead of reusing them.
    environment = {"MALLOC_MMAP_THRESHOLD_": "65536"}
    return run_in_new_process(partial(measure_apply_memory, problem, batch_size), environment)


TENFOLD_SIZES = {  # dimension -> the large and the small (problem, batch size)
    "voxels": ((make_generic_problem(grid_size=1000), 1), (make_generic_problem(grid_size=316), 1)),
    "channels": ((make_generic_problem(rx_count=300), 1), (make_generic_problem(rx_count=30), 1)),
    "batch": ((make_generic_problem(), 160), (make_generic_problem(), 16)),
}


@pytest.mark.parametrize("dimension", TENFOLD_SIZES)
def test_memory_grows_at_most_linearly(dimension):
    sizes = TENFOLD_SIZES[dimension]
    time_ratio = measure_time_ratio(*(make_forward_adjoint_workload(*size) for size in sizes), min_seconds=2)
    memory_ratio = np.divide(*(measure_memory_in_new_process(*size) for size in sizes))
    description = f"Ten times the {dimension}: time, memory"
    report.measurements[description] = format_values([time_ratio, memory_ratio], ".1f")
    assert memory_ratio <= MAX_TENFOLD_MEMORY_RATIO


def test_large_volume_memory_is_bounded_by_image_size():
    problem = make_generic_problem(4).replace(grid=((-1, -1, -1), (1, 1, 1), (256, 256, 256)))
    image_count = measure_memory_in_new_process(problem, 1) / (torch.complex64.itemsize * 256**3)
    report.measurements["Memory for a 256^3 grid, in images"] = f"{image_count:.2f}"
    assert image_count <= MAX_VOLUME_MEMORY_IN_IMAGES


def iterate_standard_workloads():
    return (make_forward_adjoint_workload(problem, size) for problem in CASES.values() for size in (1, 16))


def time_standard_cases():
    return [time_interleaved(workload, min_seconds=0.3)[0] for workload in iterate_standard_workloads()]


def format_range(ratios):
    return f"{min(ratios):.2f} to {max(ratios):.2f}, median {np.median(ratios):.2f}"


def test_two_thread_speedup(request):
    def bind_thread_count(workload, thread_count):
        def run_with_threads():
            torch.set_num_threads(thread_count)
            return workload.call()

        return workload._replace(call=run_with_threads)

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    speedups = [
        measure_time_ratio(bind_thread_count(workload, 1), bind_thread_count(workload, 2))
        for workload in iterate_standard_workloads()
    ]
    report.measurements["Speed-up of two threads over one, on the standard cases"] = format_range(speedups)


def test_avx2_relative_speed():
    # Two processes cannot interleave their calls, so each keeps its minimum over three runs.
    runs = [
        [run_in_new_process(time_standard_cases, environment) for environment in ({}, AVX2_ENVIRONMENT)]
        for _ in range(3)
    ]
    relative_speeds = np.divide(*np.min(runs, 0))
    report.measurements["Relative speed with AVX2 only, on the standard cases"] = format_range(
        relative_speeds
    )
