"""Makes every decision of a plan, from a back end's cost estimates."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from rfops._planning.bands import Band, compute_interpolation_tol, split_bands
from rfops._planning.coarsening.coarse_problems import (
    CoarseProblem,
    FrequencyGroup,
    build_frequency_groups,
    get_subproblem_accuracy,
)
from rfops._planning.coarsening.partition import (
    MAX_COARSENING_COST_RATIO,
    Partition,
    ProblemSizes,
    build_uniform_partition,
    select_partition,
)
from rfops._planning.convolution.blocks import Blocks
from rfops._planning.convolution.selection import ConvolutionPlanner
from rfops._planning.cost_model import CostModel, ProblemCosts
from rfops._planning.plan import NO_OVERRIDES, Plan, PlanOverrides, Subproblem
from rfops._planning.problem import Problem
from rfops._planning.reciprocity import find_reciprocal_channels

MAX_PLANNED_BATCH_SIZE = 256  # larger batches use the methods selected for this one
EXPECTED_CALL_COUNT = 20  # of an operator whose geometry is fixed
MAX_COARSENING_SPEEDUP = 32  # together with that of reciprocal channels


class _MethodChoice(NamedTuple):
    cost: float
    batch_group_size: int = 1
    bands: tuple[Band, ...] = ()  # none for the direct method


class _Selection(NamedTuple):
    """A method for each frequency group. Without coarsening, one group holds the whole problem."""

    cost: float
    groups: list[FrequencyGroup]
    choices: list[_MethodChoice]


def build_plan(
    problem: Problem,
    cost_model: CostModel,
    batch_size: int,
    overrides: PlanOverrides | None = None,
    *,
    is_for_gradient: bool = False,
) -> Plan:
    """Return the plan with the lowest estimated cost. The result depends on the arguments alone.

    A plan `is_for_gradient` if it is to compute the transmitters' gradient, for which reciprocal channels
    differ and the convolution method has no kernel.
    """
    overrides = overrides or NO_OVERRIDES
    accuracy = problem.resolve_accuracy(cost_model.has_double_input)
    costs, reciprocal_channels = cost_model.get_problem_costs(problem, accuracy, overrides), None
    method, planned_batch_size = overrides.method or problem.method, min(batch_size, MAX_PLANNED_BATCH_SIZE)
    convolutions = None
    if method in ("auto", "convolution") and not is_for_gradient:
        convolutions = get_convolution_planner(costs)
        max_cost = math.inf if method == "convolution" else _bound_other_methods(costs, planned_batch_size)
        if blocks := convolutions.select_blocks(cost_model.measure_gains, planned_batch_size, max_cost):
            return _build_convolution_plan(blocks, overrides, batch_size)
    if not is_for_gradient and overrides.merges_reciprocal_channels is not False:
        reciprocal_channels = costs.tables.get(
            "reciprocal_channels",
            find_reciprocal_channels,
            problem,
            bool(overrides.merges_reciprocal_channels),
        )
    if reciprocal_channels:
        costs = cost_model.get_problem_costs(reciprocal_channels.problem, accuracy, overrides)

    options = planned_batch_size, costs.supports_coarse_gradients or not is_for_gradient, convolutions
    selection = costs.tables.get(("selection", options), _select_methods, cost_model, costs, *options)
    if isinstance(selection, Blocks):
        return _build_convolution_plan(selection, overrides, batch_size)
    coarse_problems = [
        (group, coarse, choice)
        for group, choice in zip(selection.groups, selection.choices, strict=True)
        for coarse in group.problems
    ]
    subproblems = []
    for group, coarse, choice in coarse_problems:
        own_costs = _get_own_costs(cost_model, costs, coarse)
        if choice.bands:
            bands = _get_bands(own_costs, choice.bands)
            kernels = own_costs.select_range_kernels(
                bands, choice.batch_group_size, batch_size, len(coarse_problems)
            )
        else:
            kernels = own_costs.select_direct_kernels(batch_size, is_for_gradient)
        subproblems.append(
            Subproblem(
                problem=coarse.problem,
                accuracy=own_costs.accuracy,
                channel_indices=coarse.channel_indices,
                frequency_indices=group.frequency_indices,
                transmitter_indices=coarse.transmitter_indices,
                resamplings=coarse.resamplings,
                **kernels._asdict(),
            )
        )
    return Plan(
        problem=problem,
        overrides=overrides,
        tol=accuracy.tol,
        dtype=accuracy.complex_dtype,
        batch_size=batch_size,
        estimated_cost=selection.cost * max(1, batch_size / MAX_PLANNED_BATCH_SIZE),
        reciprocal_channels=reciprocal_channels,
        subproblems=tuple(subproblems),
    )


def _get_call_count(problem: Problem) -> int:
    return 1 if problem.is_learned else EXPECTED_CALL_COUNT


def get_convolution_planner(costs: ProblemCosts) -> ConvolutionPlanner:
    problem, accuracy = costs.problem, costs.accuracy
    return costs.tables.get(
        ConvolutionPlanner,
        lambda: ConvolutionPlanner(
            problem, accuracy, costs.get_convolution_costs(), _get_call_count(problem)
        ),
    )


def _bound_other_methods(costs: ProblemCosts, batch_size: int) -> float:
    """Return a cost below that of the other methods, without planning them, which can take seconds."""
    if costs.overrides.bisection_count is not None:
        return 0
    problem = costs.problem
    sizes = ProblemSizes(1, len(problem.pairs), len(problem.freqs), problem.voxels.count, [])
    return costs.estimate_coarse_subproblems(sizes, batch_size) / MAX_COARSENING_SPEEDUP


def _build_convolution_plan(blocks: Blocks, overrides: PlanOverrides, batch_size: int) -> Plan:
    problem, batch_chunk_size = blocks.lattice.problem, len(blocks.split_batch(batch_size)[-1])
    subproblem = Subproblem(
        problem=problem,
        accuracy=blocks.accuracy,
        channel_indices=np.arange(len(problem.pairs)),
        frequency_indices=np.arange(len(problem.freqs)),
        transmitter_indices=np.arange(len(problem.tx)),
        resamplings=(),
        kernel_name="fft",
        bands=(),
        batch_group_size=1,
        channel_chunk_size=int(np.bincount(blocks.lattice.group_indices).max()),
        batch_chunk_size=batch_chunk_size,
        workspace_bytes=batch_chunk_size * blocks.item_workspace_bytes,
        kernel_config=None,
        convolution=blocks,
    )
    return Plan(
        problem=problem,
        overrides=overrides,
        tol=blocks.accuracy.tol,
        dtype=blocks.accuracy.complex_dtype,
        batch_size=batch_size,
        estimated_cost=blocks.estimate_cost(batch_size).call,
        reciprocal_channels=None,
        subproblems=(subproblem,),
    )


def _get_own_costs(cost_model: CostModel, costs: ProblemCosts, coarse: CoarseProblem) -> ProblemCosts:
    if coarse.problem is costs.problem:
        return costs
    return cost_model.get_problem_costs(
        coarse.problem, get_subproblem_accuracy(costs.accuracy), costs.overrides
    )


def _get_bands(costs: ProblemCosts, selected: tuple[Band, ...]) -> tuple[Band, ...]:
    """Return this problem's bands for the kernel of `selected`. Plans with equal bands share them."""
    first = selected[0]
    options = first.kernel, first.bin_alignment
    return costs.tables.get(
        ("bands", options),
        lambda: (
            selected
            if first.problem is costs.problem
            else split_bands(costs.problem, costs.accuracy, *options)
        ),
    )


def _select_method(costs: ProblemCosts, batch_size: int) -> _MethodChoice:
    """Return the cheapest method on the problem's own grid."""
    problem, accuracy, best = costs.problem, costs.accuracy, _MethodChoice(math.inf)
    method = costs.overrides.method or problem.method
    if method != "direct":
        for candidate in costs.list_range_candidates(
            batch_size, compute_interpolation_tol(problem, accuracy)
        ):
            previous_cost = math.inf
            for kernel in candidate.kernels:
                if kernel is None or costs.overrides.tap_count not in (None, kernel.tap_count):
                    continue
                bands = split_bands(problem, accuracy, kernel, candidate.bin_alignment)
                cost = sum(
                    costs.estimate_band(band, candidate.batch_group_size, batch_size) for band in bands
                )
                if cost < best.cost:
                    best = _MethodChoice(cost, candidate.batch_group_size, bands)
                if cost > previous_cost:
                    break
                previous_cost = cost
    if method != "range" and (cost := costs.estimate_direct(batch_size, best.cost)) < best.cost:
        return _MethodChoice(cost)
    return best


def _select_methods(
    cost_model: CostModel,
    costs: ProblemCosts,
    batch_size: int,
    allows_coarsening: bool,
    convolutions: ConvolutionPlanner | None,
) -> _Selection | Blocks:
    problem, overrides = costs.problem, costs.overrides
    allows_coarsening = allows_coarsening and problem.is_analytic
    if allows_coarsening and overrides.bisection_count is not None:
        forced = build_uniform_partition(
            problem,
            overrides.bisection_count,
            overrides.frequency_group_count,
            overrides.parent_bisection_count,
        )
        return _select_coarse_methods(cost_model, costs, forced, batch_size, math.inf, is_direct=False)

    choice = _select_method(costs, batch_size)
    best_cost, blocks = choice.cost, None
    if convolutions and (
        blocks := convolutions.select_blocks(cost_model.measure_gains, batch_size, best_cost)
    ):
        best_cost = convolutions.estimate_cost(blocks, batch_size)
    if (
        allows_coarsening
        and (overrides.method or problem.method) in ("auto", "convolution")
        and _get_call_count(problem) * best_cost > costs.coarsening_search_cost
    ):
        max_cost, is_direct = MAX_COARSENING_COST_RATIO * best_cost, not choice.bands
        estimate = partial(_estimate_from_sizes, costs, batch_size)
        if partition := select_partition(problem, costs.accuracy, estimate, max_cost, is_direct):
            coarsened = _select_coarse_methods(cost_model, costs, partition, batch_size, max_cost, is_direct)
            if coarsened.cost < max_cost:
                return coarsened
    return blocks or _Selection(
        choice.cost, [costs.tables.get("whole_group", _build_whole_group, problem)], [choice]
    )


def _build_whole_group(problem: Problem) -> FrequencyGroup:
    whole = CoarseProblem(problem, np.arange(len(problem.pairs)), np.arange(len(problem.tx)), ())
    return FrequencyGroup(np.arange(len(problem.freqs)), [], [whole])


def _estimate_from_sizes(costs: ProblemCosts, batch_size: int, sizes: ProblemSizes) -> float:
    overhead = costs.estimate_coarsening_overhead(sizes, batch_size)
    return overhead + costs.estimate_coarse_subproblems(sizes, batch_size)


def _select_coarse_methods(
    cost_model: CostModel,
    costs: ProblemCosts,
    partition: Partition,
    batch_size: int,
    max_cost: float,
    is_direct: bool,
) -> _Selection:
    """If the whole problem `is_direct`, so are its subproblems, which have fewer frequencies."""
    groups = costs.tables.get(("partition", partition.key), build_frequency_groups, partition, costs.accuracy)
    choices, total_cost = [], 0.0
    for group in groups:
        # Selecting a method takes as long as running a subproblem, so the largest selects for its group.
        largest = max(group.problems, key=lambda coarse: len(coarse.channel_indices))
        own_costs = _get_own_costs(cost_model, costs, largest)
        if is_direct:
            choices.append(_MethodChoice(own_costs.estimate_direct(batch_size, max_cost)))
        else:
            choices.append(_select_method(own_costs, batch_size))
        total_cost += choices[-1].cost * len(costs.problem.pairs) / len(largest.channel_indices)
        total_cost += sum(
            costs.estimate_coarsening_overhead(sizes, batch_size) for sizes in group.level_sizes
        )
    return _Selection(total_cost, groups, choices)
