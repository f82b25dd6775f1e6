"""Collects the run's measurements and formats them as Markdown."""

import os
from collections import defaultdict
from statistics import geometric_mean, median
from typing import NamedTuple

import torch
from threadpoolctl import threadpool_info

from bench.markdown import format_table
from bench.peak_flops import measure_peak_flops
from tests.helpers.standard_cases import CASES

DOMINATED_TIME_RATIO = 1.5
MIN_COMPARED_SECONDS = 5e-4  # call overhead dominates shorter times
MAX_COMPETITIVE_SPEEDUP = 2
COMPUTE_BOUND_PEAK_FRACTION = 0.65
NEAR_BEST_TIME_RATIO = 1.15
RELATIVE_COST_COLUMNS = (
    "`normal` in applies",
    "10 CG steps in `normal`s",
    "`psf_diagonal` in adjoints",
    "`psf_column` in adjoints",
    "The same at a new voxel",
    "Geometry gradient in applies",
)


class Timing(NamedTuple):
    seconds: float
    error: float
    name: str


class RandomProblemTiming(NamedTuple):
    problem: str
    operation: str
    method: str
    seconds: float
    baseline_name: str
    baseline_seconds: float
    flops_per_second: float
    auto_time_ratio: float  # the time of method="auto" over that of the faster explicit method

    @property
    def speedup(self):
        return self.baseline_seconds / self.seconds


standard_timings = defaultdict(dict)  # (operation, case, batch size) -> implementation -> Timing
relative_costs = {}  # (case, spreading) -> a value for each of RELATIVE_COST_COLUMNS
random_problem_timings = []
interface_timings = defaultdict(dict)  # operation -> problem size -> formatted times
measurements = {}  # description -> formatted value


def select_best_baseline(key):
    return min((timing for name, timing in standard_timings[key].items() if name != "rfops"), default=None)


def is_dominated(operation, case, batch_size, name):
    """Return whether a baseline's cheaper operations show that it cannot be the fastest at `operation`."""
    components = {"normal": ("forward", "adjoint"), "cg": ("normal",)}.get(operation)
    best = select_best_baseline(("normal", case, batch_size))
    if not components or not best:
        return False
    timings = [standard_timings[component, case, batch_size].get(name) for component in components]
    if None in timings:
        return operation == "cg"
    return sum(timing.seconds for timing in timings) > DOMINATED_TIME_RATIO * best.seconds


def _format_standard_cases(*operations):
    rows, speedups = [], []
    for key in sorted(standard_timings, key=lambda key: (list(CASES).index(key[1]), key[2])):
        operation, case, batch_size = key
        timing, baseline = standard_timings[key].get("rfops"), select_best_baseline(key)
        if operation in operations and timing and baseline:
            speedups.append(baseline.seconds / timing.seconds)
            row = (
                *(case, batch_size, operation, f"{1e3 * timing.seconds:.4g}", f"{timing.error:.0e}"),
                *(baseline.name, f"{1e3 * baseline.seconds:.5g}", f"{baseline.error:.0e}"),
                f"{speedups[-1]:.1f}",
            )
            rows.append(row)
    if not rows:
        return ""
    header = "Case", "Batch", "Operation", "rfops, ms", "Error", "Best baseline", "ms", "Error", "Speed-up"
    summary = f"Geometric mean {geometric_mean(speedups):.1f}, lowest {min(speedups):.1f}.\n\n"
    return format_table(header, rows) + summary


def _is_baseline_competitive(timing, peak_flops):
    has_equal_flops = timing.method == "direct" and timing.baseline_name != "finufft"
    is_compute_bound = timing.flops_per_second >= COMPUTE_BOUND_PEAK_FRACTION * peak_flops
    return timing.speedup < MAX_COMPETITIVE_SPEEDUP and not (has_equal_flops and is_compute_bound)


def _format_random_problems(timings):
    """Summarise `timings`, and list those with a competitive baseline, or all if RFOPS_SWEEP is set."""
    peak_flops = measure_peak_flops()
    compared = [timing for timing in timings if timing.baseline_seconds > MIN_COMPARED_SECONDS]
    competitive = [timing for timing in compared if _is_baseline_competitive(timing, peak_flops)]
    listed = timings if "RFOPS_SWEEP" in os.environ else competitive
    header = (
        *("Problem", "Operation", "Method", "rfops, ms", "Best baseline", "Speed-up"),
        *("Fraction of peak", "Auto"),
    )
    rows = [
        (
            *(timing.problem, timing.operation, timing.method, f"{1e3 * timing.seconds:.3g}"),
            *(timing.baseline_name, f"{timing.speedup:.1f}"),
            "" if timing.method == "coarsened" else f"{timing.flops_per_second / peak_flops:.0%}",
            f"{timing.auto_time_ratio:.2f}",
        )
        for timing in sorted(listed, key=lambda timing: timing.speedup)
    ]
    summary = (
        f"The best baseline takes over {1e3 * MIN_COMPARED_SECONDS:g} ms in {len(compared)} of "
        f"{len(timings)} timings. "
    )
    if speedups := [timing.speedup for timing in compared]:
        summary += (
            f"There the speed-up has a geometric mean of {geometric_mean(speedups):.1f} and a median of "
            f"{median(speedups):.1f}, and a baseline is competitive in {len(competitive)}. "
        )
    ratios = [timing.auto_time_ratio for timing in timings if timing.operation == "forward"]
    summary += (
        f'"auto" is within {NEAR_BEST_TIME_RATIO - 1:.0%} of the faster method on '
        f"{sum(ratio <= NEAR_BEST_TIME_RATIO for ratio in ratios)} of {len(ratios)} problems, and at worst "
        f"takes {max(ratios):.2f} of its time.\n\n"
    )
    return summary + (format_table(header, rows) if rows else "")


def format_report():
    blas = {pool.get("architecture") for pool in threadpool_info()} - {None}
    text = f"\ntorch {torch.__version__}, {torch.get_num_threads()} threads, OpenBLAS {', '.join(blas)}\n\n"
    for operations in (("forward", "adjoint"), ("normal",), ("cg",)):
        text += _format_standard_cases(*operations)
    if relative_costs:
        rows = [(*key, *(f"{value:.2f}" for value in values)) for key, values in relative_costs.items()]
        text += format_table(("Case", "Spreading", *RELATIVE_COST_COLUMNS), rows)
    if random_problem_timings:
        text += _format_random_problems(random_problem_timings)
    if interface_timings:
        rows = [(name, times.get("small"), times.get("large")) for name, times in interface_timings.items()]
        text += format_table(("Operation", "Small, ms", "Large, ms"), rows)
    if measurements:
        text += format_table(("Measurement", "Value"), measurements.items())
    return text
