"""A plan: every decision about how to apply a problem's operator to one batch size on one device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from rfops._planning.bands import Band
from rfops._planning.coarsening.resample import Resampling
from rfops._planning.convolution.blocks import Blocks
from rfops._planning.problem import Accuracy, Problem
from rfops._planning.reciprocity import ReciprocalChannels

MAX_LISTED_SUBPROBLEMS = 8


class PlanOverrides(NamedTuple):
    """Choices that tests and benchmarks force. None leaves a choice to the planner. `tol` still holds."""

    method: str | None = None  # in place of the problem's
    merges_reciprocal_channels: bool | None = None
    bisection_count: int | None = None  # coarsen, after halving the subapertures this many times
    frequency_group_count: int = 1  # with `bisection_count`
    parent_bisection_count: int | None = None  # with `bisection_count`: resample for these subapertures first
    plans_columns: bool | None = None  # whether `psf_column` plans its voxel as a problem of its own
    max_workspace_bytes: int | None = None
    max_spectrum_bytes: int | None = None  # that the convolution method stores
    tap_count: int | None = None
    cost_coefficients: tuple[tuple[str, float], ...] = ()  # fields of the back end's `CostCoefficients`
    direct_kernel_name: str | None = None  # CPU
    sorts_points: bool | None = None  # CPU
    window_thread_count: int | None = None  # CUDA
    min_split_count: int = 1  # CUDA, where a kernel has enough work to split


NO_OVERRIDES = PlanOverrides()


class KernelSelection(NamedTuple):
    """A back end's share of a `Subproblem`."""

    kernel_name: str
    bands: tuple[Band, ...]
    batch_group_size: int
    channel_chunk_size: int
    batch_chunk_size: int
    workspace_bytes: int
    kernel_config: Any


@dataclass(frozen=True, eq=False, repr=False)
class Subproblem:
    """Some channels and frequencies, on the problem's own grid or on a coarser one.

    Attributes
    ----------
    channel_indices, frequency_indices
        Indices into the flattened channels, after reciprocal ones are merged, and into the frequencies.
    resamplings
        The steps from the problem's grid to this one, each along one axis. Neighbours can share the first.
    kernel_name
        The back end's kernels for this subproblem.
    bands
        The range method's groups of frequencies, each with a `bin_count`, an `fft_length` and an
        interpolation `kernel`. The direct method has none.
    batch_group_size
        Batch items that share one vector register.
    channel_chunk_size, batch_chunk_size
        The most channels and batch items in one pass through the workspace.
    workspace_bytes
        The size of one pass's range profiles, partial products or spectra.
    convolution
        The convolution method's `lattice` and `stored_fraction` of its spectra, or None for another method.
    """

    problem: Problem
    accuracy: Accuracy
    channel_indices: np.ndarray
    frequency_indices: np.ndarray
    transmitter_indices: np.ndarray
    resamplings: tuple[Resampling, ...]
    kernel_name: str
    bands: tuple[Band, ...]
    batch_group_size: int
    channel_chunk_size: int
    batch_chunk_size: int
    workspace_bytes: int
    kernel_config: Any  # read only by the back end that made it
    convolution: Blocks | None = None

    @property
    def method(self) -> str:
        """One of "direct", "range" and "convolution"."""
        return "convolution" if self.convolution else "range" if self.bands else "direct"

    @property
    def grid_shape(self) -> tuple[int, int, int]:
        """The voxels on each axis; a point list is one column."""
        return self.problem.voxels.grid_shape

    def __repr__(self) -> str:
        fields: dict[str, object] = {
            "method": self.method,
            "kernel_name": self.kernel_name,
            "channel_count": len(self.channel_indices),
            "frequency_count": len(self.frequency_indices),
            "grid_shape": self.grid_shape,
        }
        if self.resamplings:
            fields["resampled_axes"] = "".join("xyz"[resampling.axis] for resampling in self.resamplings)
        if self.bands:
            fields |= {
                "band_count": len(self.bands),
                "max_bin_count": max(band.bin_count for band in self.bands),
                "tap_count": self.bands[0].kernel.tap_count,
                "batch_group_size": self.batch_group_size,
            }
        if self.convolution:
            fields |= {
                "group_count": self.convolution.lattice.group_count,
                "plane_shape": self.convolution.lattice.plane_shape,
                "fft_shape": self.convolution.lattice.fft_shape,
                "stored_fraction": round(self.convolution.stored_fraction, 3),
            }
        for name in ("channel_chunk_size", "batch_chunk_size", "workspace_bytes"):
            fields[name] = getattr(self, name)
        return f"Subproblem({', '.join(f'{name}={value!r}' for name, value in fields.items())})"


class Branch(NamedTuple):
    """A resampling, and everything that runs on its coarse grid."""

    resampling: Resampling
    children: "list[Branch | Subproblem]"


def build_resampling_tree(subproblems: Sequence[Subproblem], depth: int = 0) -> list[Branch | Subproblem]:
    """Group the subproblems by the resamplings that they share, from the one at index `depth` on."""
    nodes: list[Branch | Subproblem] = []
    for shared, group in groupby(subproblems, lambda subproblem: subproblem.resamplings[depth : depth + 1]):
        members = list(group)
        nodes += [Branch(shared[0], build_resampling_tree(members, depth + 1))] if shared else members
    return nodes


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """How an operator runs one batch size on one device. The subproblems' results add up to the operator's.

    Attributes
    ----------
    tol
        The relative error that the plan keeps, after the share that float64 phases take.
    dtype
        The kernels' precision, which can be higher than the input's.
    batch_size
        The product of the input's batch axes.
    estimated_cost
        Of one forward or adjoint: cycles of one core on the CPU, and microseconds on CUDA.
    reciprocal_channels
        The pairs of channels with equal paths that are computed once, or None.
    subproblems
        One, unless the plan uses coarser grids.
    """

    problem: Problem
    overrides: PlanOverrides
    tol: float
    dtype: np.dtype
    batch_size: int
    estimated_cost: float
    reciprocal_channels: ReciprocalChannels | None
    subproblems: tuple[Subproblem, ...]

    @property
    def is_coarsened(self) -> bool:
        """Whether the subproblems are a partition, and not the problem itself."""
        return self.subproblems[0].problem is not (self.reciprocal_channels or self).problem

    def __repr__(self) -> str:
        lines = [repr(subproblem) for subproblem in self.subproblems[:MAX_LISTED_SUBPROBLEMS]]
        if (omitted_count := len(self.subproblems) - len(lines)) > 0:
            lines.append(f"... and {omitted_count} more")
        return (
            f"Plan(tol={self.tol:.3g}, dtype={self.dtype}, batch_size={self.batch_size}, "
            f"estimated_cost={self.estimated_cost:.3g}, reciprocal_channels={self.reciprocal_channels}, "
            "subproblems=(\n" + "".join(f"    {line},\n" for line in lines) + "))"
        )
