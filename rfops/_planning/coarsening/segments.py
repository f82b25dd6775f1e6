"""A segment of a grid's axis as the interval [-1, 1] of a complex plane, and the singularities there.

On a line that passes an antenna at coordinate a and offset r, the distance is sqrt((z - a)^2 + r^2), with
branch points at a + i r and a - i r. A pattern adds one where the line crosses its antenna's plane.
A Bernstein ellipse is identified by its parameter s: it is the curve cosh(s + i t).
"""

import math
from functools import cached_property

import numpy as np

from rfops._core.indexing import ceil_div
from rfops._planning.problem import BORESIGHT, EXPONENT, Problem
from rfops.propagation._straight_rays import compute_axis_distance_bounds, compute_squared_transverse_distance

MAX_SEGMENT_LENGTH = 256


class Segment:
    """All the lines of a grid along one axis, between two coordinates."""

    def __init__(self, problem: Problem, axis: int, coordinates: np.ndarray) -> None:
        self.problem, self.axis, self.sample_count = problem, axis, len(coordinates)
        self.endpoints = coordinates[[0, -1]]
        self.half_length = float(np.ptp(self.endpoints)) / 2  # metres in one unit of the plane

    def normalize_coordinates(self, positions: np.ndarray) -> np.ndarray:
        return np.asarray((positions[..., self.axis] - self.endpoints.mean()) / self.half_length)

    def compute_squared_offset_bounds(self, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Bound r^2 from below and above, between any line and any point of the boxes `low` to `high`."""
        bounds = compute_axis_distance_bounds(self.problem.voxels.bounds, low, high) / self.half_length
        return compute_squared_transverse_distance(bounds)[..., self.axis]

    def find_branch_point_ellipse(self, positions: np.ndarray) -> float:
        """Return the smallest ellipse that meets a branch point of the distance from one of `positions`."""
        min_offsets = np.sqrt(self.compute_squared_offset_bounds(positions, positions)[0])
        return float(np.arccosh(self.normalize_coordinates(positions) + 1j * min_offsets).real.min())

    @cached_property
    def _pattern_margin(self) -> float:
        """The least distance along a line from a voxel to the plane of an antenna with a pattern."""
        antennas = self.problem.antennas_in_use
        directional = antennas[antennas[:, EXPONENT] > 0]
        boresights = directional[:, BORESIGHT : BORESIGHT + 3]
        projections = ((self.problem.voxels.bounds[:, None] - directional[:, :3]) * boresights).min(0).sum(1)
        slopes = np.abs(boresights[:, self.axis]).clip(1e-30) * self.half_length
        return float((projections.clip(0) / slopes).min(initial=np.inf))

    @cached_property
    def singular_ellipse(self) -> float:
        """Every matrix entry is analytic within this ellipse."""
        ellipse = self.find_branch_point_ellipse(self.problem.antennas_in_use[:, :3])
        return min(ellipse, math.acosh(1 + self._pattern_margin))

    def compute_log_gain_bound(
        self, distance: np.ndarray, near: np.ndarray | float, far: np.ndarray | float
    ) -> np.ndarray:
        """Bound the logarithm of the gain's ratio between the segment and points at `distance` from it.

        The points are at least `near` and `far` from the two branch points of any antenna.
        """
        problem = self.problem
        exponent_sum = problem.tx[:, EXPONENT].max() + problem.rx[:, EXPONENT].max()
        distance_term = (np.log1p(distance / near) + np.log1p(distance / far)) / 2
        projection_term = np.log1p(distance / self._pattern_margin)
        return np.asarray(
            (2 * problem.spreading + exponent_sum) * distance_term + exponent_sum * projection_term
        )


def split_axis(problem: Problem, axis: int, is_whole: bool = False) -> list[Segment]:
    """The lengths are symmetric, as the kernels need of nodes that become the sources of a whole axis."""
    coordinates = problem.voxels.axes[axis]
    count = 1 if is_whole else ceil_div(len(coordinates), MAX_SEGMENT_LENGTH) | len(coordinates) % 2
    length, remainder = divmod(len(coordinates), count)
    lengths = np.full(count, length)
    lengths[: remainder // 2] += 1
    lengths[count - remainder // 2 :] += 1
    lengths[count // 2] += remainder % 2
    return [Segment(problem, axis, chunk) for chunk in np.split(coordinates, lengths.cumsum()[:-1])]
