"""Turns a partition into its resamplings, and the problems on the grids that they leave."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from rfops._planning.coarsening.partition import (
    RESAMPLING_TOL_FRACTION,
    AxisChoice,
    Partition,
    ProblemSizes,
    get_band_edges,
)
from rfops._planning.coarsening.resample import AxisResampler, Resampling
from rfops._planning.coarsening.segments import split_axis
from rfops._planning.coarsening.subapertures import Subaperture, Subapertures
from rfops._planning.problem import Accuracy, Problem


class CoarseProblem(NamedTuple):
    """One subaperture of a `FrequencyGroup`."""

    problem: Problem
    channel_indices: np.ndarray
    transmitter_indices: np.ndarray
    resamplings: tuple[Resampling, ...]


class FrequencyGroup(NamedTuple):
    """The subproblems that share their frequencies, and so their grid."""

    frequency_indices: np.ndarray
    level_sizes: list[ProblemSizes]
    problems: list[CoarseProblem]


def get_subproblem_accuracy(accuracy: Accuracy) -> Accuracy:
    return accuracy._replace(tol=(1 - RESAMPLING_TOL_FRACTION) * accuracy.tol)


def build_frequency_groups(partition: Partition, accuracy: Accuracy) -> list[FrequencyGroup]:
    @cache
    def get_resampler(subapertures: Subapertures, choice: AxisChoice) -> AxisResampler:
        return AxisResampler(subapertures, split_axis(subapertures.problem, *choice), accuracy.real_dtype)

    return [
        _build_frequency_group(partition, index, RESAMPLING_TOL_FRACTION * accuracy.tol, get_resampler)
        for index in range(len(partition.frequency_indices))
    ]


def _build_frequency_group(
    partition: Partition,
    index: int,
    tol: float,
    get_resampler: Callable[[Subapertures, AxisChoice], AxisResampler],
) -> FrequencyGroup:
    problem, frequency_indices = partition.levels[0].subapertures.problem, partition.frequency_indices[index]
    voxels, band_edges = problem.voxels, get_band_edges(problem, frequency_indices)
    resampling_count = sum(len(level.axes[index]) for level in partition.levels)
    previous: dict[int, Resampling] = {}
    chains: list[tuple[Resampling, ...]] = [()]  # for each subaperture of the level before
    labels, level_sizes = np.zeros(len(problem.pairs), int), []
    for subapertures, axes in partition.levels:
        resamplings = []
        for choice in axes[index]:
            if resampling := get_resampler(subapertures, choice).build_resampling(
                voxels, band_edges, tol / resampling_count, previous.get(choice.axis)
            ):
                voxels, previous[choice.axis] = resampling.coarse, resampling
                resamplings.append(resampling)
        chains = [
            (*chains[labels[first_channel]], *(replace(each, centre=centre) for each in resamplings))
            for first_channel, centre in zip(subapertures.first_channels, subapertures.centres, strict=True)
        ]
        labels = subapertures.labels
        counts = [(float(each.fine.count), each.nodes_per_segment) for each in resamplings]
        level_sizes.append(ProblemSizes(len(subapertures), 0, len(frequency_indices), voxels.count, counts))
    level_sizes[-1] = level_sizes[-1]._replace(channel_count=len(problem.pairs))
    coarse = replace(problem, freqs=problem.freqs[frequency_indices], voxels=voxels)
    problems = [_select_subaperture(coarse, *each) for each in zip(subapertures.members, chains, strict=True)]
    return FrequencyGroup(frequency_indices, level_sizes, problems)


def _select_subaperture(
    problem: Problem, subaperture: Subaperture, resamplings: tuple[Resampling, ...]
) -> CoarseProblem:
    selected = replace(
        problem,
        tx=problem.tx[subaperture.transmitter_indices],
        rx=problem.rx[subaperture.receiver_indices],
        pairs=subaperture.pairs,
        ref_path=problem.ref_path[subaperture.channel_indices],
    )
    return CoarseProblem(selected, subaperture.channel_indices, subaperture.transmitter_indices, resamplings)
