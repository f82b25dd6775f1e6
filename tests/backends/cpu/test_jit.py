"""The CPU back end's JIT layer: threads, integer helpers, bounds checks and instruction sets."""

import platform
import weakref

import pytest
import torch

from rfops._backends.cpu.jit.cpu_features import get_register_bytes
from rfops._backends.cpu.jit.launch import NO_SCRATCH, KernelLaunch
from rfops._backends.cpu.jit.primitives import ceil_div, get_chunk_bounds
from rfops._backends.cpu.jit.tracing import jit
from tests.helpers.assertions import check_accuracy
from tests.helpers.problems import make_random_problem
from tests.helpers.subprocesses import run_python


@pytest.mark.parametrize("thread_count", [1, 3, 7])
@pytest.mark.parametrize("antenna_count", [1, 12])
def test_operator_is_accurate_at_any_thread_count(
    native_device, set_thread_count, method, thread_count, antenna_count
):
    set_thread_count(thread_count)
    problem = make_random_problem(tx=antenna_count, rx=antenna_count, frequency_count=2, shape=(40, 30, 6))
    check_accuracy(native_device, problem, batch=2, method=method)


@jit
def write_chunk_bounds(params, buffers, job):
    rows, length, chunk_count = params
    rows[3 * job], rows[3 * job + 1] = get_chunk_bounds(length, chunk_count, job)
    rows[3 * job + 2] = ceil_div(length, job + 1)


def test_integer_helpers_split_evenly_and_round_up_in_a_kernel():
    rows = torch.zeros(4, 3, dtype=torch.int64)
    KernelLaunch(write_chunk_bounds, (rows, 10, 4), NO_SCRATCH, 4, 2)()
    assert rows.tolist() == [[0, 2, 10], [2, 5, 5], [5, 7, 4], [7, 10, 3]]


def test_launch_keeps_its_tensors_alive_until_it_is_deleted():
    rows = torch.zeros(1, 3, dtype=torch.int64)
    reference, launch = weakref.ref(rows), KernelLaunch(write_chunk_bounds, (rows, 1, 1), NO_SCRATCH, 1, 1)
    del rows
    assert reference() is not None
    del launch
    assert reference() is None


OUT_OF_BOUNDS_ACCESSES = """
import torch
from rfops._backends.cpu.jit.launch import NO_SCRATCH, KernelLaunch
from rfops._backends.cpu.jit.tracing import jit, traced

for access in (
    lambda values, i: values.load(i, 8),
    lambda values, i: values.__setitem__(i, values.zeros(8)),
    lambda values, i: values.store_masked(0, values.zeros(16), i + 8),
):
    access_vector = traced(access)

    @jit
    def run_access(params, buffers, job):
        access_vector(params[0], job)

    for job_count in (1, 2):  # the second job is one element out of bounds
        try:
            KernelLaunch(run_access, (torch.zeros(9)[:8],), NO_SCRATCH, job_count, 1)()
            print("completed")
        except RuntimeError as error:
            print(error)
"""


def test_bounds_checks_detect_vector_loads_stores_and_masked_stores_out_of_bounds():
    result = run_python(OUT_OF_BOUNDS_ACCESSES, NUMBA_BOUNDSCHECK="1")
    assert result.stdout.splitlines() == ["completed", "an rfops CPU kernel did not run to completion"] * 3
    assert result.stderr.count("IndexError") == 3


CHECK_ALL_METHODS = """
from rfops._ops.plan_cache import PLAN_CACHE
from tests.conftest import Device
from tests.helpers.assertions import check_accuracy
from tests.helpers.problems import DIRECTIONAL, {dtype} as dtype, make_random_problem

for method, batch_size in (("direct", 2), ("range", 1), ("range", 16)):
    check_accuracy(Device("cpu"), DIRECTIONAL, dtype, batch_size, method=method)
with PLAN_CACHE.override(bisection_count=0):
    problem = make_random_problem(0.05, shape=(60, 50, 1))
    assert check_accuracy(Device("cpu"), problem, dtype, 2, method="direct").is_coarsened
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 features")
@pytest.mark.parametrize(
    ("cpu_name", "features", "register_bytes", "dtype"),
    [("haswell", "+sse2,+avx,+avx2,+fma", 32, "SINGLE"), ("nehalem", "+sse2,+sse4.1", 16, "DOUBLE")],
)
def test_kernels_are_accurate_with_narrower_registers(cpu_name, features, register_bytes, dtype):
    if register_bytes >= get_register_bytes():
        pytest.skip("this processor's own registers are no wider")
    script = CHECK_ALL_METHODS.format(dtype=dtype)
    result = run_python(script, NUMBA_CPU_NAME=cpu_name, NUMBA_CPU_FEATURES=features)
    assert result.returncode == 0, result.stderr
