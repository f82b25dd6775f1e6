"""The CPU back end: its cost model, the tables that plans share, and the kernels that need no plan."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rfops._backends.convolution.backend import ConvolutionBackend
from rfops._backends.cpu.band_launches import BandLaunches
from rfops._backends.cpu.coherence_launches import CoherenceLaunches
from rfops._backends.cpu.cost_model import CpuProblemCosts
from rfops._backends.cpu.direct_launches import DirectSteps, DirectTables
from rfops._backends.cpu.executor import CpuExecutor
from rfops._backends.cpu.jit.launch import NO_SCRATCH, KernelLaunch, ScratchLayout, select_worker_count
from rfops._backends.cpu.kernels import cg, psf_diagonal
from rfops._backends.cpu.kernels.contiguous_tiles import count_contiguous_tiles
from rfops._backends.cpu.kernels.propagation import POSITION_BUFFER_SIZE
from rfops._backends.cpu.kernels.tiles import PLANE_PITCH
from rfops._backends.cpu.kernels.two_way_path import ANTENNA_CACHE_SIZE
from rfops._backends.cpu.problem_tables import CpuTables
from rfops._backends.cpu.range_launches import RangeSteps
from rfops._backends.cpu.resample_launches import ResampleLaunches
from rfops._backends.cpu.subproblem_steps import (
    CoarseBranch,
    CoarsenedSteps,
    CoarseSubproblem,
    DifferentiableSteps,
    OperatorSteps,
    ReciprocalSteps,
)
from rfops._backends.memory import to_host_tensor
from rfops._core.cache import Cache
from rfops._core.indexing import ceil_div
from rfops._core.kernel_types import Static
from rfops._linalg.cg_state import CgState
from rfops._planning.plan import NO_OVERRIDES, Branch, Plan, PlanOverrides, Subproblem, build_resampling_tree
from rfops._planning.problem import Accuracy, Problem

MAX_CACHED_FILTERS = 8


class CpuBackend(ConvolutionBackend):
    uses_torch_threads = True

    def __init__(self, device: torch.device, input_dtype: torch.dtype) -> None:
        super().__init__(device, input_dtype)
        self._thread_count, self._last_filters = torch.get_num_threads(), Cache(MAX_CACHED_FILTERS)

    def get_problem_costs(
        self, problem: Problem, accuracy: Accuracy, overrides: PlanOverrides
    ) -> CpuProblemCosts:
        key = problem, accuracy, overrides
        return self.tables.get(key, CpuProblemCosts, *key, self._thread_count)

    def _get_tables(self, problem: Problem, accuracy: Accuracy, overrides: PlanOverrides) -> CpuTables:
        costs = self.get_problem_costs(problem, accuracy, overrides)
        return self.tables.get(costs, CpuTables, costs)

    def _create_method_steps(self, plan: Plan, subproblem: Subproblem) -> DifferentiableSteps:
        tables = self._get_tables(subproblem.problem, subproblem.accuracy, plan.overrides)
        if not subproblem.bands:
            return DirectSteps(self.tables.get(tables, DirectTables, tables), subproblem, plan.batch_size)
        keys = (
            (tables, band, subproblem.batch_group_size, tile_config)
            for band, tile_config in zip(subproblem.bands, subproblem.kernel_config.tile_configs, strict=True)
        )
        return RangeSteps(
            [self.tables.get(key, BandLaunches, *key) for key in keys], subproblem, plan.batch_size
        )

    def _create_coarse_node(
        self, plan: Plan, tables: CpuTables, node: Branch | Subproblem
    ) -> CoarseBranch | CoarseSubproblem:
        if isinstance(node, Subproblem):
            return CoarseSubproblem(node, self._create_method_steps(plan, node))
        launches = self.tables.get(node.resampling, ResampleLaunches, tables, node.resampling)
        return CoarseBranch(launches, [self._create_coarse_node(plan, tables, x) for x in node.children])

    def _create_coarsened_steps(self, plan: Plan, problem: Problem) -> CoarsenedSteps:
        tables = self._get_tables(problem, problem.resolve_accuracy(self.has_double_input), plan.overrides)
        return CoarsenedSteps(
            [
                self._create_coarse_node(plan, tables, node)
                for node in build_resampling_tree(plan.subproblems)
            ],
            (plan.batch_size, len(problem.pairs), len(problem.freqs)),
            len(problem.tx),
        )

    def create_kernel_executor(self, plan: Plan) -> CpuExecutor:
        channels, first = plan.reciprocal_channels, plan.subproblems[0]
        steps: OperatorSteps
        if plan.is_coarsened:
            steps = self._create_coarsened_steps(plan, channels.problem if channels else plan.problem)
        else:
            steps = self._create_method_steps(plan, first)
        if channels:
            steps = ReciprocalSteps(steps, channels, first.accuracy.real_dtype)
        return CpuExecutor(plan, steps, self._last_filters)

    def upload(self, array: np.ndarray) -> Tensor:
        return to_host_tensor(array)

    def compute_channel_sums(self, plan: Plan, data: Tensor) -> tuple[Tensor, Tensor]:
        (subproblem,) = plan.subproblems
        (band,), (tile_config,) = subproblem.bands, subproblem.kernel_config.tile_configs
        tables = self._get_tables(subproblem.problem, subproblem.accuracy, plan.overrides)
        key = CoherenceLaunches, tables, band, subproblem.batch_group_size, tile_config
        return self.tables.get(key, *key).compute_channel_sums(subproblem, data)

    def sum_psf_diagonal(self, problem: Problem, accuracy: Accuracy, weights: Tensor) -> Tensor:
        tables, batch_size, voxel_count = (
            self._get_tables(problem, accuracy, NO_OVERRIDES),
            len(weights),
            problem.voxels.count,
        )
        images = torch.empty(batch_size, voxel_count, dtype=tables.real_dtype, device=self.device)
        worker_count = select_worker_count(weights.numel() * voxel_count / 2)
        tile_count = count_contiguous_tiles(voxel_count, worker_count)
        scratch = ScratchLayout(
            psf_diagonal.PsfDiagonalBuffers(
                positions=(torch.float64, POSITION_BUFFER_SIZE),
                squared_gains=(torch.float64, ANTENNA_CACHE_SIZE * PLANE_PITCH),
                cached_antennas=(torch.int64, ANTENNA_CACHE_SIZE),
                accumulators=(torch.float64, psf_diagonal.MAX_JOB_BATCH_SIZE * PLANE_PITCH),
            )
        )
        params = psf_diagonal.PsfDiagonalParams(
            tables.antennas, tables.voxel_grid, tables.channels, weights, images, batch_size, tile_count
        )
        job_count = ceil_div(batch_size, psf_diagonal.MAX_JOB_BATCH_SIZE) * tile_count
        KernelLaunch(psf_diagonal.compute_psf_diagonal, params, scratch, job_count, worker_count)()
        return images


def prepare_cg_update(state: CgState) -> Callable[[Tensor, bool], None]:
    """Return a function that starts from the product G x, or takes one step with the product G p."""
    params = cg.CgParams(state.b.dtype, state, Static(state.lam.shape[1] > 1))
    options = params, NO_SCRATCH, state.batch_size, select_worker_count(3 * state.b.numel())
    step, start = KernelLaunch(cg.step_cg, *options), KernelLaunch(cg.start_cg, *options)
    return lambda product, is_start: (start if is_start else step)(product)
