"""Interpolation on [-1, 1] from few nodes, with a bound on its error.

The nodes are the zeros of sqrt(1 - z^2) sin(T(z)), where T grows by pi from each to the next at a rate
proportional to sqrt((b^2 - z^2) / (1 - z^2)). A branch point b near 1 spaces them almost evenly, and a large
one gives Chebyshev's. With z = cosh(s + i t), Hermite's formula bounds the error for a function f by the
integral of |f| exp(-|Im T|) / (pi sinh(s)) over s and t, along any contour within which f is analytic.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

# Contours follow a grid of Bernstein ellipses and hyperbolas with foci at -1 and 1, in the upper half plane.
ELLIPSES, ANGLES = np.geomspace(0.15, 3.3, 18), np.linspace(0, np.pi, 25)
ELLIPSE_STEPS = np.diff(ELLIPSES)
CONTOUR_POINTS = np.cosh(ELLIPSES[:, None] + 1j * ANGLES)
BRANCH_POINTS = 1 + np.geomspace(0.02, 8, 48)
SEARCHED_BRANCH_POINTS = 9  # around the one with the lowest estimate
# In the upper half plane, each of a channel's antennas has two sides of its distance's cut, and one of its
# pattern's.
CUT_SIDE_COUNT = 6
MAX_LOG_INTEGRAND = 15  # over `tol`: one such point rules a contour out, and sums stay accurate
SAMPLING_MARGIN = 1.5  # for the integrand between the contour points, and the formula's terms of second order


class LogMagnitudeBounds(NamedTuple):
    """Bounds on log|f| at the `CONTOUR_POINTS`."""

    on_ellipses: np.ndarray
    on_cuts: np.ndarray  # where an ellipse would detour inwards, around a branch cut


class NodeDesign(NamedTuple):
    node_count: int
    branch_point: float


@dataclass(frozen=True, eq=False)
class Nodes:
    """Positions ascend, and are in the segment's own samples from its first."""

    positions: np.ndarray  # (nodes,)
    source_positions: np.ndarray  # (sources,) the samples, or the nodes of an earlier resampling
    weights: np.ndarray  # (sources, nodes)


def estimate_node_count(cycle_count: float, tol: float, ellipse: float) -> float:
    """Estimate the nodes for waves of up to `cycle_count / 2` cycles that are analytic within `ellipse`."""
    return cycle_count + math.log(1 / tol) * max(math.log(8 * cycle_count + 12) / 6, 0.8 / ellipse)


def _compute_node_phase(z: np.ndarray, branch_point: float | np.ndarray) -> np.ndarray:
    """Return T up to a factor: an incomplete elliptic integral of the second kind."""
    from scipy.special import elliprd, elliprf  # slow to import, and small problems never need it

    scaled = (z / branch_point) ** 2
    arguments = (1 - z) * (1 + z), 1 - scaled, 1
    return np.asarray(z * (elliprf(*arguments) - scaled / 3 * elliprd(*arguments)))


@cache
def _compute_decay_rates() -> np.ndarray:
    """Return |Im T| for each interval between nodes, as (branch points, ellipses, angles)."""
    right_points, branch_points = (
        CONTOUR_POINTS[:, : len(ANGLES) // 2 + 1] + 1e-9j,
        BRANCH_POINTS[:, None, None],
    )
    phases = _compute_node_phase(right_points, branch_points)
    right_half = np.pi / 2 * phases.imag / _compute_node_phase(np.ones(1), branch_points)
    return np.concatenate([right_half, right_half[..., -2::-1]], -1)


def _integrate_outwards(integrand: np.ndarray) -> np.ndarray:
    """Integrate along the last axis, up to each ellipse. Trapezoids overestimate an exponential."""
    areas = (integrand[..., 1:] + integrand[..., :-1]) * ELLIPSE_STEPS / 2
    return np.concatenate([np.zeros_like(areas[..., :1]), areas], -1).cumsum(-1)


def _bound_errors(bounds: LogMagnitudeBounds, interval_count: int, indices: slice, tol: float) -> np.ndarray:
    """Return Hermite's integral along the best contour over `tol`, for each of `BRANCH_POINTS[indices]`.

    Each half of a contour starts on the real axis, and only moves outwards until it meets the other.
    """
    decays = interval_count * _compute_decay_rates()[indices] + math.log(tol)
    on_ellipses, on_cuts = (
        np.exp(np.minimum(bound - decays, MAX_LOG_INTEGRAND)).T / np.sinh(ELLIPSES)[:, None]
        for bound in bounds
    )
    middle = len(ANGLES) // 2
    # The axes are angle, left or right half, branch point and ellipse.
    integrand = np.stack([on_ellipses[: middle + 1], on_ellipses[: middle - 1 : -1]], 1).swapaxes(-1, -2)
    radial = _integrate_outwards(integrand)
    starts = np.arccosh(BRANCH_POINTS[indices, None])
    # The real axis is a branch cut beyond the branch point, so a contour follows it from there.
    widths = np.diff(np.maximum(ELLIPSES, starts), prepend=starts)
    totals = (np.maximum(integrand[0], integrand[0][..., np.r_[0, : len(ELLIPSES) - 1]]) * widths).cumsum(-1)
    arcs = (integrand[1:] + integrand[:-1]) * ANGLES[1] / 2
    for arc, along_hyperbola in zip(arcs, radial[1:], strict=True):
        totals = along_hyperbola + np.minimum.accumulate(totals + arc - along_hyperbola, -1)
    detours = CUT_SIDE_COUNT * _integrate_outwards(on_cuts.max(0).T)
    return np.asarray(2 / np.pi * (totals.sum(0) + detours).min(-1))


def estimate_interval_counts(bounds: LogMagnitudeBounds, tol: float) -> np.ndarray:
    """Return, for each branch point, the intervals that bring the integrand below `tol` on some ellipse."""
    on_ellipses, on_cuts = (((bound - math.log(tol)) / _compute_decay_rates()).max(-1) for bound in bounds)
    return np.asarray(np.maximum(on_ellipses, np.maximum.accumulate(on_cuts, -1)).min(-1))


def design_nodes(bounds: LogMagnitudeBounds, tol: float, max_node_count: float) -> NodeDesign | None:
    """Return the design with the fewest nodes that some contour proves to be within `tol`, if any."""
    estimates = estimate_interval_counts(bounds, tol)
    if not (estimate := estimates.min()) < 2 * max_node_count:
        return None
    first = max(0, int(estimates.argmin()) - SEARCHED_BRANCH_POINTS // 2)
    indices = slice(first, first + SEARCHED_BRANCH_POINTS)
    # Normalising the weights subtracts a constant from the function.
    bounds = bounds._replace(on_ellipses=np.logaddexp(bounds.on_ellipses, 0))
    bound_errors = cache(partial(_bound_errors, bounds, indices=indices, tol=tol))
    counts = range(max(1, int(0.8 * estimate)), int(min(1.5 * estimate + 8, max_node_count)))
    index = bisect_left(counts, True, key=lambda count: SAMPLING_MARGIN * bound_errors(count).min() <= 1)
    if index == len(counts):
        return None
    return NodeDesign(counts[index] + 1, float(BRANCH_POINTS[indices][bound_errors(counts[index]).argmin()]))


@lru_cache(maxsize=64)
def compute_nodes(sample_count: int, design: NodeDesign, source_positions: tuple[float, ...]) -> Nodes:
    branch_point, steps = design.branch_point, np.linspace(-1, 1, design.node_count)
    angles, target_phases = steps * np.pi / 2, steps * _compute_node_phase(np.ones(1), branch_point)
    for _ in range(8):  # Newton's method
        positions = np.sin(angles)
        errors = _compute_node_phase(positions, branch_point) - target_phases
        angles -= errors / np.sqrt(1 - (positions / branch_point) ** 2)
    positions = np.sin(angles)
    residues = (-1.0) ** np.arange(len(positions)) / np.sqrt(branch_point**2 - positions**2)
    residues[[0, -1]] /= 2
    positions = (positions + 1) * (sample_count - 1) / 2
    offsets = np.subtract.outer(source_positions, positions)
    terms = residues / np.where(offsets, offsets, 1e-30)
    return Nodes(positions, np.array(source_positions), terms / terms.sum(1, keepdims=True))
