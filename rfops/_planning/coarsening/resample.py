"""Resampling one axis of a grid onto fewer points, for one frequency group and every subaperture.

Divided by the phasor of its subaperture's centre, a matrix entry varies slowly along the axis, so it can be
interpolated from a few nodes. A bound on all the entries gives their number.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rfops._planning.coarsening.error_bounds import MIN_SINGULAR_ELLIPSE, EntryBounds
from rfops._planning.coarsening.nodes import (
    LogMagnitudeBounds,
    Nodes,
    compute_nodes,
    design_nodes,
    estimate_interval_counts,
)
from rfops._planning.coarsening.segments import Segment
from rfops._planning.coarsening.subapertures import Subapertures
from rfops._planning.problem import EPS
from rfops._planning.voxels import Voxels

MAX_NODE_FRACTION = 0.93  # of an axis's points; with more nodes, resampling costs more than it saves
MAX_ERROR_AMPLIFICATION = 2  # from the nodes to a voxel
# Far from the origin, rounded coordinates differ from those that the weights assume.
COORDINATE_TOL_FRACTION, ROUNDINGS_PER_NODE = 0.2, 2


@dataclass(frozen=True, eq=False, repr=False)
class Resampling:
    """Subproblems that list the same object share its result."""

    fine: Voxels
    coarse: Voxels
    axis: int
    carrier: float  # cycles per metre of the centre's phasor, which may be zero
    segments: tuple[Nodes, ...]  # that cover the axis in order
    centre: np.ndarray  # (2, 3): the transmitter and receiver whose phasor is divided out

    @property
    def is_monostatic(self) -> bool:
        return bool((self.centre[0] == self.centre[1]).all())

    @property
    def nodes_per_segment(self) -> float:
        return self.coarse.grid_shape[self.axis] / len(self.segments)

    def compute_squared_offsets(self) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """Return the (points, 2) squared offsets from `centre` on the fine, the coarse and the other axes."""
        centre = self.centre
        others = [(values[:, None] - centre[:, axis]) ** 2 for axis, values in enumerate(self.fine.axes)]
        coarse = (self.coarse.axes[self.axis][:, None] - centre[:, self.axis]) ** 2
        return others.pop(self.axis), coarse, others

    def __repr__(self) -> str:
        return f"Resampling({self.fine.grid_shape} to {self.coarse.grid_shape})"


def _keeps_low_gain_voxels_accurate(segment: Segment, nodes: Nodes, max_rounding_count: float) -> bool:
    """Whether voxels of low gain inherit little of the errors at nodes of high gain."""
    distances = np.abs(nodes.source_positions[:, None] - nodes.positions) * 2 / (segment.sample_count - 1)
    margin = max(
        math.cosh(segment.singular_ellipse) - 1, segment.problem.min_antenna_distance / segment.half_length
    )
    log_gains = segment.compute_log_gain_bound(distances, margin, margin)
    # A kernel rounds each point together with its mirror image, whatever the weight between them.
    if log_gains.max() > math.log(max_rounding_count):
        return False
    return bool(((nodes.weights * np.exp(log_gains)) ** 2).sum(1).max() <= MAX_ERROR_AMPLIFICATION**2)


class AxisResampler:
    """Plans the resamplings of one axis, for one set of subapertures."""

    def __init__(self, subapertures: Subapertures, segments: list[Segment], real_dtype: np.dtype) -> None:
        self._subapertures, self._segments = subapertures, segments
        self._rounding_error = float(np.finfo(real_dtype).eps) / 5  # as measured, on one point

    @cached_property
    def _entry_bounds(self) -> list[EntryBounds]:
        return [EntryBounds(self._subapertures, segment) for segment in self._segments]

    def _select_carrier(self, band_edges: np.ndarray, tol: float) -> tuple[float, LogMagnitudeBounds]:
        """Return the carrier that needs fewer nodes, and the bounds with it."""
        middle = float(band_edges.mean())
        bounds_by_carrier = {
            0.0: [bounds.compute_modulated(band_edges) for bounds in self._entry_bounds],
            middle: [bounds.compute_demodulated(band_edges, middle) for bounds in self._entry_bounds],
        }
        options = [(key, LogMagnitudeBounds(*np.max(bounds, 0))) for key, bounds in bounds_by_carrier.items()]
        return min(options, key=lambda option: estimate_interval_counts(option[1], tol).min())

    def _list_source_positions(self, previous: Resampling | None) -> list[tuple[float, ...]]:
        """Return the `source_positions` of each segment."""
        if previous is None:
            return [tuple(range(segment.sample_count)) for segment in self._segments]
        if len(previous.segments) == len(self._segments):
            return [tuple(nodes.positions.tolist()) for nodes in previous.segments]
        starts = np.cumsum([0, *(len(nodes.source_positions) for nodes in previous.segments)])
        positions = [start + nodes.positions for start, nodes in zip(starts, previous.segments, strict=False)]
        return [tuple(np.concatenate(positions).tolist())]

    def build_resampling(
        self, voxels: Voxels, band_edges: np.ndarray, tol: float, previous: Resampling | None = None
    ) -> Resampling | None:
        """Return nodes that keep every entry within a relative `tol`, if they are few enough.

        `previous` has resampled this axis of `voxels` already, in the same segments unless there is one here.
        The result has the first subaperture's centre.
        """
        if min(segment.singular_ellipse for segment in self._segments) <= MIN_SINGULAR_ELLIPSE:
            return None
        first = self._segments[0]
        coordinate_error = EPS * max(
            np.abs(each.endpoints).max() / each.half_length for each in self._segments
        )
        max_accurate_count = COORDINATE_TOL_FRACTION * tol / (ROUNDINGS_PER_NODE * coordinate_error)
        sources = self._list_source_positions(previous)
        max_node_count = min(MAX_NODE_FRACTION * min(map(len, sources)), max_accurate_count)
        carrier, bounds = self._select_carrier(band_edges, tol)
        if not (design := design_nodes(bounds, (1 - COORDINATE_TOL_FRACTION) * tol, max_node_count)):
            return None
        nodes = tuple(
            compute_nodes(segment.sample_count, design, positions)
            for segment, positions in zip(self._segments, sources, strict=True)
        )
        pairs = list(zip(self._segments, nodes, strict=True))
        if first.problem.has_gain and not all(
            _keeps_low_gain_voxels_accurate(*pair, tol / self._rounding_error) for pair in pairs
        ):
            return None
        coordinates = [
            np.interp(segment_nodes.positions, (0, segment.sample_count - 1), segment.endpoints)
            for segment, segment_nodes in pairs
        ]
        coarse = voxels.replace_axis(first.axis, np.concatenate(coordinates))
        return Resampling(voxels, coarse, first.axis, carrier, nodes, self._subapertures.centres[0])
