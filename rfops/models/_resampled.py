"""A wrapper that runs a model on the grid that it was trained for, and reports on the caller's."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rfops._core.arrays import Array, apply_as_tensor
from rfops._core.batch_reductions import find_non_singleton_axes
from rfops._core.validation import check_range
from rfops._geometry.geometry import Geometry
from rfops._geometry.grid import Grid, list_positions
from rfops._operators.base import Operator
from rfops._operators.validation import check_operator, mask_data
from rfops.models._normalized_problem import _to_noise_tensor
from rfops.simulate._geometries import replace_bases
from rfops.simulate._projection import (
    compute_carrier,
    compute_sampling,
    has_grid,
    resample_images,
)

SAMPLING_TOLERANCE = 1.2


def _compute_carriers(A: Operator) -> Tensor:
    return torch.stack([compute_carrier(base.geometry, list_positions(base.grid)) for base in A.bases])


class Resampled(nn.Module):
    """Solves on a grid of a fixed sampling, and projects the result onto the operator's grid.

    A grid finer than the operator's can place a scatterer between two voxels, and so fits its data. The
    projection is that of `rfops.simulate.project_scatterers`. If the operator's grid is the finer one, the
    result is interpolated, with its sum preserved.

    Parameters
    ----------
    model
        Any model, or a function of `(y, A, noise_std)`.
    sampling
        The solver's voxels per resolution cell, where the resolution is finest: a number, or one for each
        grid axis that is longer than 1. An axis that is within a factor of 1.2 keeps its voxels.
    """

    def __init__(self, model: Callable[..., Tensor], sampling: float | Sequence[float] = 2.0) -> None:
        super().__init__()
        if not callable(model):
            raise TypeError(f"model must be a model or a function, got {type(model).__name__}")
        for value in np.ravel(sampling).tolist():
            check_range(value, "sampling", 1e-3)
        self.model: Any = model
        self.sampling = np.asarray(sampling, float).tolist()
        self.config = {"model": model, "sampling": self.sampling}

    def compute_solver_shape(self, A: Operator) -> tuple[int, ...]:
        """Return the shape of the grid on which `model` runs. It has the extent of the operator's grid.

        Parameters
        ----------
        A
            A `MimoOperator` on a `Grid`, which may be weighted or stacked.
        """
        check_operator(A)
        if not has_grid(A):
            raise TypeError(
                "a Resampled model needs an unsharded MimoOperator on a Grid: "
                "call its attribute `model` with any other operator"
            )
        shape, axes = np.array(A.image_shape), find_non_singleton_axes(A.image_shape)
        if np.ndim(self.sampling) and len(self.sampling) != len(axes):
            raise ValueError(
                f"this model has a sampling for {len(self.sampling)} axes, but the image shape "
                f"{A.image_shape} has {len(axes)} axes longer than 1"
            )
        sampling = np.min([compute_sampling(base.geometry, base.grid) for base in A.bases], 0)
        factors = np.divide(self.sampling, sampling)
        # Projecting between nearly equal grids would only blur.
        factors[np.maximum(factors, 1 / factors) < SAMPLING_TOLERANCE] = 1
        shape[axes] = np.rint((shape[axes] - 1) * factors).clip(1) + 1
        return tuple(shape.tolist())

    @torch.compiler.disable  # operators are planned on the host
    def _build_solver_operator(self, A: Operator) -> tuple[Operator, Tensor, Tensor]:
        """Return the operator on the solver's grid, and the carriers on that grid and on the grid of `A`."""
        shape = self.compute_solver_shape(A)

        def resample_grid(base: Any) -> tuple[Geometry, Grid]:
            return base.geometry, Grid(base.grid.lo, base.grid.hi, shape)

        B = replace_bases(A, "Resampled", resample_grid)
        return B, _compute_carriers(B), _compute_carriers(A)

    @torch.compiler.disable
    def _has_several_solver_shapes(self, A: Operator) -> bool:
        check_operator(A)
        return len(A.bases) > 1 and len(set(map(self.compute_solver_shape, A.bases))) > 1

    def _reconstruct_each_item(self, y: Tensor, A: Operator, noise_std: Array) -> Tensor:
        """Solve each item of a stack on its own grid, so that no result depends on the other items."""
        y, weights = mask_data(y, A), A.weights(dtype=torch.float64)
        weights = weights.expand(len(y), *weights.shape[-len(A.data_shape) :])
        stds = None if noise_std is None else _to_noise_tensor(noise_std, len(y)).flatten().expand(len(y))
        estimates = [
            self(y[i : i + 1], base.weighted(weights[i]), None if stds is None else stds[i])
            for i, base in enumerate(A.bases)
        ]
        return torch.cat(estimates)

    def forward(self, y: Array, A: Operator, noise_std: Array = None) -> Array:
        """Reconstruct a batch of scenes.

        Parameters
        ----------
        y
            Data (batch, *data_shape).
        A
            A `MimoOperator` on a `Grid`, which may be weighted or stacked.
        noise_std
            Passed to `model`.

        Returns
        -------
        Array
            Complex scenes (batch, *image_shape), in the library and precision of `y`.
        """
        if self._has_several_solver_shapes(A):
            return apply_as_tensor(lambda data: self._reconstruct_each_item(data, A, noise_std), y, "y")
        B, solver_carrier, carrier = self._build_solver_operator(A)

        def reconstruct(data: Tensor) -> Tensor:
            c = self.model(data, B, noise_std)
            return resample_images(c * solver_carrier.to(c).conj(), A.image_shape) * carrier.to(c)

        return apply_as_tensor(reconstruct, y, "y")

    def denoise(self, noisy: Array) -> Array:
        """Return `model.denoise(noisy)`, which resamples nothing."""
        return self.model.denoise(noisy)
