"""Subapertures: groups of channels that see the scene from nearly one direction."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from rfops._planning.coarsening.complex_distance import compute_distance_imag, compute_distance_imag_bounds
from rfops._planning.problem import Problem
from rfops.propagation._straight_rays import compute_axis_distance_bounds, compute_squared_transverse_distance

COMPLEX_STEP = 1e-20  # metres, for complex-step differentiation


def _compute_distance_slopes(points: np.ndarray, antennas: np.ndarray) -> np.ndarray:
    """Return the derivative of the distance along each axis."""
    squared_offsets = compute_squared_transverse_distance(points - antennas)
    return compute_distance_imag(points + 1j * COMPLEX_STEP, antennas, squared_offsets) / COMPLEX_STEP


class Subaperture(NamedTuple):
    channel_indices: np.ndarray
    transmitter_indices: np.ndarray
    receiver_indices: np.ndarray
    pairs: np.ndarray  # among its own antennas


class Subapertures:
    """A partition of the channels. A subaperture's centre is the midpoint of its tx and that of its rx."""

    def __init__(self, problem: Problem, labels: np.ndarray) -> None:
        self.problem, self.labels = problem, labels
        self._order = np.argsort(labels, kind="stable")
        self._starts = np.flatnonzero(np.diff(labels[self._order], prepend=-1))
        self.first_channels = self._order[self._starts]
        self._positions = problem.antennas.table[:, :3]

    def __len__(self) -> int:
        return len(self._starts)

    def _build_subaperture(self, channel_indices: np.ndarray) -> Subaperture:
        (tx, rows), (rx, columns) = (
            np.unique(indices, return_inverse=True) for indices in self.problem.pairs[channel_indices].T
        )
        return Subaperture(channel_indices, tx, rx, np.column_stack([rows, columns]))

    @cached_property
    def members(self) -> list[Subaperture]:
        return [self._build_subaperture(indices) for indices in np.split(self._order, self._starts[1:])]

    def _compute_bounds(self, vectors: np.ndarray) -> np.ndarray:
        """Bound a vector for each antenna over each subaperture's tx and rx, as (2, subapertures, 2, 3)."""
        ordered = vectors.T.take(self.problem.antenna_indices.take(self._order, 0).T, 1)
        return np.array([bound.reduceat(ordered, self._starts, 2).T for bound in (np.minimum, np.maximum)])

    @cached_property
    def boxes(self) -> np.ndarray:
        """The low and high corners around each subaperture's transmitters, and its receivers."""
        return self._compute_bounds(self._positions)

    @cached_property
    def centres(self) -> np.ndarray:
        """The (subapertures, 2, 3) positions of each centre's transmitter and receiver."""
        return (self.boxes[0] + self.boxes[1]) / 2

    def bisect(self) -> "Subapertures":
        """Split each subaperture across the direction in which its antennas' look directions vary most."""
        bounds = self.problem.voxels.bounds
        directions = _compute_distance_slopes(bounds.mean(0), self._positions) * np.ptp(bounds, axis=0)
        low, high = (bound.reshape(-1, 6) for bound in self._compute_bounds(directions))
        widest = (high - low).argmax(1)[self.labels]
        components = directions[self.problem.antenna_indices[np.arange(len(widest)), widest // 3], widest % 3]
        is_upper = components > (low + high)[self.labels, widest] / 2
        return Subapertures(self.problem, np.unique(2 * self.labels + is_upper, return_inverse=True)[1])


class SpatialBandwidths:
    """Estimates, from a few points of the grid, of the entries' spatial bandwidth along each axis."""

    def __init__(self, subapertures: Subapertures) -> None:
        self.subapertures, problem = subapertures, subapertures.problem
        axes = [np.unique(np.linspace(low, high, 3)) for low, high in problem.voxels.bounds.T]
        points = np.stack(np.meshgrid(*axes), -1).reshape(-1, 3)
        boxes = subapertures.boxes[:, :, :, None]
        offsets = compute_axis_distance_bounds(np.array([points, points]), *boxes)
        squared_offsets = compute_squared_transverse_distance(offsets)
        imag_bounds = compute_distance_imag_bounds(points + 1j * COMPLEX_STEP, boxes, squared_offsets)
        self._slope_bounds = imag_bounds.sum(2) / COMPLEX_STEP
        self._centre_slopes = _compute_distance_slopes(points, subapertures.centres[:, :, None]).sum(1)
        centre_distances = problem.compute_path_bounds(subapertures.centres.reshape(-1, 3))[0]
        self._can_demodulate = centre_distances.min() >= 0.8 * problem.min_antenna_distance

    def count_cycles(self, band_edges: np.ndarray) -> np.ndarray:
        """Return each axis's extent times its bandwidth, with or without the centres' phasors."""
        carriers = [0, band_edges.mean()][: 1 + self._can_demodulate]
        spatial_frequencies = np.multiply.outer(band_edges, self._slope_bounds)
        max_frequencies = np.min(
            [
                np.abs(spatial_frequencies - carrier * self._centre_slopes).max((0, 1, 2, 3))
                for carrier in carriers
            ],
            0,
        )
        return np.asarray(2 * max_frequencies * np.ptp(self.subapertures.problem.voxels.bounds, axis=0))
