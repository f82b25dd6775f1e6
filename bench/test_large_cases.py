"""The large cases, which run on coarser grids."""

import pytest

from bench import report
from bench.conftest import time_once
from bench.timing import time_interleaved
from bench.workloads import make_apply_workloads
from rfops._ops.plan_cache import PLAN_CACHE
from tests.helpers.standard_cases import LARGE_CASES


@pytest.mark.parametrize("name", LARGE_CASES)
def test_large_case_time(name):
    problem = LARGE_CASES[name]
    workloads = make_apply_workloads(problem)
    forward_seconds, adjoint_seconds = time_interleaved(*workloads, min_round_count=3)
    PLAN_CACHE.clear()
    planning_seconds, plan = time_once(problem.build_operator().get_plan)
    shape = " x ".join(map(str, plan.subproblems[0].grid_shape))
    report.measurements[f"`{name}`: forward, adjoint, planning; subproblems"] = (
        f"{forward_seconds:.3g}, {adjoint_seconds:.3g}, {planning_seconds:.2g} s; "
        f"{len(plan.subproblems)} of {shape}"
    )
