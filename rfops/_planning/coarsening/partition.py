"""Partitions: subapertures and frequency groups, each on a grid no finer than it resolves."""

import math
from collections.abc import Callable, Hashable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np

from rfops._planning.coarsening.error_bounds import MIN_SINGULAR_ELLIPSE
from rfops._planning.coarsening.nodes import estimate_node_count
from rfops._planning.coarsening.resample import MAX_NODE_FRACTION
from rfops._planning.coarsening.segments import MAX_SEGMENT_LENGTH, split_axis
from rfops._planning.coarsening.subapertures import SpatialBandwidths, Subapertures
from rfops._planning.problem import Accuracy, Problem

MAX_SUBPROBLEM_COUNT, MAX_FREQUENCY_GROUP_COUNT, MIN_SUBAPERTURE_CHANNELS = 512, 16, 8
MAX_COARSENING_COST_RATIO = 0.8  # to the cost on the problem's own grid
MIN_AXIS_LENGTH, MAX_AXIS_LENGTH = 8, 4096  # each segment takes a few milliseconds to plan
MAX_WHOLE_AXIS_NODES = 512  # bounds the size of the weights
MAX_PARENT_NODE_FRACTION = 0.7  # of an axis's points
MIN_RELATIVE_AXIS_EXTENT = 1e-9  # to the longest path
RESAMPLING_TOL_FRACTION = 0.2  # which the resamplings of a subproblem divide among them
MIN_TOL_OVER_PHASE_FLOOR = 64  # the phases of the subapertures' centres are rounded too


class ProblemSizes(NamedTuple):
    """The sizes of one level of a frequency group. Only the last level has channels."""

    subaperture_count: int
    channel_count: int  # over all subapertures
    frequency_count: int
    voxel_count: float
    resamplings: list[tuple[float, float]]  # the voxel count before each, and its nodes per segment


class AxisChoice(NamedTuple):
    axis: int
    is_whole: bool  # one long segment needs fewer nodes than several, and more weights for each


class Level(NamedTuple):
    """Subapertures that lie within those of the level before, and start from their grid."""

    subapertures: Subapertures
    axes: list[tuple[AxisChoice, ...]]  # that each frequency group resamples, in order


class Partition(NamedTuple):
    cost: float
    frequency_indices: list[np.ndarray]  # of each group
    levels: list[Level]  # one or two

    @property
    def key(self) -> Hashable:
        """Distinguishes the partitions of one problem."""
        return tuple((len(level.subapertures), *level.axes) for level in self.levels)


CostFunction = Callable[[ProblemSizes], float]


class _CandidateAxis(NamedTuple):
    choice: AxisChoice
    segment_count: int
    singular_ellipse: float


class _Reduction(NamedTuple):
    """The estimated effect of resampling an axis."""

    fraction: float
    node_count: float  # of each segment
    choice: AxisChoice


class _Parent(NamedTuple):
    """Earlier levels, with the estimates of their cost and of the grid that they leave."""

    levels: list[Level]
    cost: float
    grid_shape: tuple[float, ...]


def get_band_edges(problem: Problem, frequency_indices: np.ndarray) -> np.ndarray:
    cycles_per_metre = problem.cycles_per_metre[frequency_indices]
    return np.array([cycles_per_metre.min(), cycles_per_metre.max()])


def _split_frequencies(problem: Problem, group_count: int) -> list[np.ndarray]:
    return [np.sort(group) for group in np.array_split(np.argsort(problem.freqs, kind="stable"), group_count)]


def _list_candidate_axes(problem: Problem) -> Iterator[_CandidateAxis]:
    for axis, extent in enumerate(np.ptp(problem.voxels.bounds, axis=0)):
        length = problem.voxels.grid_shape[axis]
        if (
            extent > MIN_RELATIVE_AXIS_EXTENT * problem.max_path_length
            and MIN_AXIS_LENGTH <= length <= MAX_AXIS_LENGTH
        ):
            for is_whole in (False, True)[: 1 + (length > MAX_SEGMENT_LENGTH)]:
                segments = split_axis(problem, axis, is_whole)
                if (ellipse := min(segment.singular_ellipse for segment in segments)) > MIN_SINGULAR_ELLIPSE:
                    yield _CandidateAxis(AxisChoice(axis, is_whole), len(segments), ellipse)


class _PartitionSearch:
    """Estimates the partitions of one problem from their sizes."""

    def __init__(self, problem: Problem, tol: float, estimate_cost: CostFunction) -> None:
        self._problem, self._tol, self._estimate_cost = problem, tol, estimate_cost
        self._candidates = list(_list_candidate_axes(problem))
        self._parents = [_Parent([], 0, problem.voxels.grid_shape)]

    def _list_reductions(self, cycle_counts: list[float], parent: _Parent) -> Iterator[_Reduction]:
        for choice, segment_count, ellipse in self._candidates:
            node_count = estimate_node_count(cycle_counts[choice.axis] / segment_count, self._tol, ellipse)
            fraction = node_count * segment_count / parent.grid_shape[choice.axis]
            if fraction <= MAX_NODE_FRACTION and node_count <= MAX_WHOLE_AXIS_NODES:
                yield _Reduction(fraction, node_count, choice)

    def _select_axes(
        self, sizes: ProblemSizes, cycle_counts: list[float], parent: _Parent
    ) -> tuple[float, tuple[AxisChoice, ...]]:
        options: dict[int, list[_Reduction]] = {}
        for reduction in self._list_reductions(cycle_counts, parent):
            options.setdefault(reduction.choice.axis, []).append(reduction)
        sequences = dict.fromkeys(
            tuple(sorted(reductions)[:count])
            for reductions in product(*options.values())
            for count in range(len(reductions) + 1)
        )
        sizes = sizes._replace(voxel_count=math.prod(parent.grid_shape))
        return min(
            (self._estimate_cost(_reduce_sizes(sizes, each)), tuple(x.choice for x in each))
            for each in sequences
        )

    def _add_parent(self, subapertures: Subapertures, cycle_counts: list[float]) -> None:
        root = self._parents[0]
        reductions = tuple(
            reduction
            for reduction in sorted(self._list_reductions(cycle_counts, root))
            if reduction.fraction <= MAX_PARENT_NODE_FRACTION and not reduction.choice.is_whole
        )
        if reductions:
            sizes = ProblemSizes(len(subapertures), 0, 0, self._problem.voxels.count, [])
            cost = self._estimate_cost(_reduce_sizes(sizes, reductions)._replace(voxel_count=0))
            fractions = {reduction.choice.axis: reduction.fraction for reduction in reductions}
            shape = tuple(length * fractions.get(axis, 1) for axis, length in enumerate(root.grid_shape))
            level = Level(subapertures, [tuple(reduction.choice for reduction in reductions)])
            self._parents.append(_Parent([level], cost, shape))

    def _estimate_partitions(self, bandwidths: SpatialBandwidths, group_count: int) -> list[Partition]:
        """Return the best partition below each parent."""
        problem, subapertures = self._problem, bandwidths.subapertures
        groups, partitions = _split_frequencies(problem, group_count), []
        arguments = [
            (
                ProblemSizes(len(subapertures), len(problem.pairs), len(group), 0, []),
                bandwidths.count_cycles(get_band_edges(problem, group)).tolist(),
            )
            for group in groups
        ]
        for parent in self._parents:
            costs, axes = zip(*(self._select_axes(*each, parent) for each in arguments), strict=True)
            levels = [*parent.levels, Level(subapertures, list(axes))]
            partitions.append(Partition(parent.cost + sum(costs), groups, levels))
        return partitions

    def estimate_min_overhead(self, subaperture_count: int) -> float:
        """Each subaperture reads its parent's whole image, whatever it saves."""
        return min(
            parent.cost
            + self._estimate_cost(
                ProblemSizes(subaperture_count, 0, 0, 0, [(math.prod(parent.grid_shape), 8)])
            )
            for parent in self._parents
        )

    def list_partitions(self, splits_frequencies: bool) -> Iterator[Partition]:
        """Yield ever smaller subapertures, with the best grouping of the frequencies or the best parent."""
        problem = self._problem
        subapertures = Subapertures(problem, np.zeros(len(problem.pairs), int))
        max_subaperture_count = min(MAX_SUBPROBLEM_COUNT, len(problem.pairs) / MIN_SUBAPERTURE_CHANNELS)
        while self._candidates:
            bandwidths = SpatialBandwidths(subapertures)
            limits = len(problem.freqs), MAX_FREQUENCY_GROUP_COUNT, MAX_SUBPROBLEM_COUNT // len(subapertures)
            max_group_count = min(limits) if splits_frequencies else 1
            partitions = [
                partition
                for count in sorted({1, min(4, max_group_count), max_group_count})
                for partition in self._estimate_partitions(bandwidths, count)
            ]
            yield min(partitions, key=lambda partition: partition.cost)
            if not splits_frequencies:
                band_edges = get_band_edges(problem, np.arange(len(problem.freqs)))
                self._add_parent(subapertures, bandwidths.count_cycles(band_edges).tolist())
            bisected = subapertures.bisect()
            if not len(subapertures) < len(bisected) <= max_subaperture_count:
                return
            subapertures = bisected


def _reduce_sizes(sizes: ProblemSizes, reductions: tuple[_Reduction, ...]) -> ProblemSizes:
    voxel_count, resamplings = sizes.voxel_count, []
    for fraction, node_count, _ in reductions:
        resamplings.append((voxel_count, node_count))
        voxel_count *= fraction
    return ProblemSizes(*sizes[:3], voxel_count, resamplings)


def select_partition(
    problem: Problem,
    accuracy: Accuracy,
    estimate_cost: CostFunction,
    max_cost: float,
    splits_frequencies: bool,
) -> Partition | None:
    """Return the partition with the lowest estimated cost, if that is below `max_cost`."""
    voxels = problem.voxels
    if (
        voxels.shape is None
        or len(problem.pairs) < MIN_SUBAPERTURE_CHANNELS
        or accuracy.tol < MIN_TOL_OVER_PHASE_FLOOR * max(problem.phase_floor, 1e-13)
    ):
        return None
    whole = ProblemSizes(1, len(problem.pairs), len(problem.freqs), voxels.count, [])
    best, max_cost = None, min(max_cost, MAX_COARSENING_COST_RATIO * estimate_cost(whole))
    search = _PartitionSearch(problem, RESAMPLING_TOL_FRACTION * accuracy.tol / 2, estimate_cost)
    for partition in search.list_partitions(splits_frequencies):
        if partition.cost < max_cost and any(any(level.axes) for level in partition.levels):
            best, max_cost = partition, partition.cost
        elif best:
            break
        if search.estimate_min_overhead(2 * len(partition.levels[-1].subapertures)) > max_cost:
            break
    return best


def build_uniform_partition(
    problem: Problem, bisection_count: int, frequency_group_count: int, parent_bisection_count: int | None
) -> Partition:
    """Return the partition that resamples every axis, whatever that costs.

    Below a parent, x keeps its segments, and y and z are whole.
    """
    subapertures = [Subapertures(problem, np.zeros(len(problem.pairs), int))]
    for _ in range(bisection_count):
        subapertures.append(subapertures[-1].bisect())
    groups = _split_frequencies(problem, min(frequency_group_count, len(problem.freqs)))
    axes = [axis for axis in (1, 2, 0) if problem.voxels.grid_shape[axis] > 1]
    counts = [count for count in (parent_bisection_count, bisection_count) if count is not None]
    levels = [
        Level(
            subapertures[count],
            [tuple(AxisChoice(axis, index > 0 and axis > 0) for axis in axes)] * len(groups),
        )
        for index, count in enumerate(counts)
    ]
    return Partition(0, groups, levels)
