"""The MIMO sensing operator."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rfops._core.arrays import Array, is_learnable
from rfops._core.validation import (
    check_choice,
    estimate_rounding_error,
    to_finite_float64,
    to_finite_scalar,
    to_positions,
)
from rfops._geometry.geometry import Geometry
from rfops._geometry.grid import Grid, list_positions
from rfops._operators.kernel_operator import (
    KernelOperator,
    concatenate_fields,
    validate_tol,
    warn_of_rounding,
)
from rfops._ops.problem_tensors import EMPTY_ARRAY, METHODS, ProblemSettings
from rfops._planning.problem import Problem
from rfops._planning.voxels import Voxels

# The inputs that a problem tensor joins or renames.
FIELD_INPUTS = {
    "spectrum": ("freqs", "wave_speed"),
    "medium": ("interfaces", "wave_speeds"),
    "coordinates": ("points",),
}
PROBLEM_FIELDS = {name: field for field, names in FIELD_INPUTS.items() for name in names}


def _build_voxels(grid: Grid | Array) -> tuple[Voxels, tuple[int, ...], float]:
    """Return the voxels, the image's shape and the rounding of their positions."""
    if isinstance(grid, Grid):
        x, y, z = (*grid.axes, np.zeros(1))[:3]
        return Voxels(np.concatenate([x, y, z]), (len(x), len(y), len(z))), grid.shape, grid._rounding_error
    points = to_finite_float64(grid, "grid", learnable=True)
    points = to_positions(points, "grid, unless it is a Grid,", "(*image_shape, 3)", points.ndim >= 2)
    return Voxels(points.reshape(-1, 3), None), points.shape[:-1], estimate_rounding_error(grid, points)


def _check_rounding(geometry: Geometry, grid_rounding_error: float, problem: Problem) -> None:
    max_delay_path = problem.max_path_length - problem.ref_path.min()
    path = max(max_delay_path, problem.ref_path.max() - problem.channels.min_path_lengths.min())
    wavenumber = 2 * np.pi * np.abs(problem.cycles_per_metre).max()
    errors = geometry._rounding_errors
    phases = {name: wavenumber * errors[name] for name in ("tx", "rx", "ref_path")}
    phases["grid"] = 2 * wavenumber * grid_rounding_error
    phases["freqs"] = 2 * np.pi * errors["freqs"] * path / problem.wave_speed
    phases["wave_speed"] = wavenumber * errors["wave_speed"] / problem.wave_speed * path
    warn_of_rounding(phases, stacklevel=4)


class MimoOperator(KernelOperator):
    """The near-field MIMO sensing operator, applied without storing its matrix::

        y[p, k] = sum_n c[n] g_t g_r (d_t d_r)^-spreading
                  exp(-2j pi f_k (d_t + d_r - ref_path[p]) / wave_speed)

    Parameters
    ----------
    geometry
        The antennas, channels and frequencies.
    grid
        A `Grid`, or any array (*image_shape, 3) of positions in metres. A tensor that requires a
        gradient is read again on every use, as the attribute `points`.
    spreading
        0 for phase only, 1 for spherical waves, 0.5 for cylindrical ones. In a `LayeredMedium`, d is
        the ray's geometric length, and the phase follows its delay.
    tol
        Bound on the relative l2 error against the exact sum. By default 1e-5 for single-precision input
        and 1e-9 for double; docs/accuracy.md has the limits.
    method
        "direct", "range", "convolution", or "auto" for the one estimated to be fastest. All meet `tol`.
        "convolution" needs antennas on a lattice that is commensurate with a `Grid`; without one, the first
        call raises `ValueError` with the cause.
    """

    def __init__(
        self,
        geometry: Geometry,
        grid: Grid | Array,
        *,
        spreading: float = 0.0,
        tol: float | None = None,
        method: str = "auto",
    ) -> None:
        if not isinstance(geometry, Geometry):
            raise TypeError(f"geometry must be a Geometry, got {type(geometry).__name__}")
        voxels, image_shape, grid_rounding_error = _build_voxels(grid)
        check_choice(method, "method", METHODS)
        values, medium = geometry._initial_values, geometry.medium
        learnable: dict[str, Any] = geometry._learnable | ({"points": grid} if is_learnable(grid) else {})
        settings = ProblemSettings(
            spreading=to_finite_scalar(spreading, "spreading"),
            tol=validate_tol(tol),
            method=method,
            grid_shape=voxels.shape,
            pairs=geometry._list_channels(),
            learnable_fields=frozenset(PROBLEM_FIELDS.get(name, name) for name in learnable),
            cosine_columns=np.vstack(geometry._cosine_columns),
            layer_constants=np.r_[medium._normal, medium._attenuations] if medium else EMPTY_ARRAY,
            pattern_tables=tuple(geometry._pattern_tables),
        )
        arrays = {name: values[name] for name in ("tx", "rx", "ref_path")} | {
            "spectrum": np.concatenate([values["freqs"], values["wave_speed"]]),
            "medium": np.concatenate([values["interfaces"], values["wave_speeds"]])
            if medium
            else EMPTY_ARRAY,
            "coordinates": voxels.coordinates,
        }
        super().__init__(image_shape, geometry.data_shape, settings, arrays)
        self._geometry, self._grid = geometry, grid if isinstance(grid, Grid) else None
        for name, tensor in learnable.items():
            self._register_learnable(name, tensor, geometry._learnable_dtypes.get(name, tensor.dtype))
        _check_rounding(geometry, grid_rounding_error, self._entry.problem)

    @property
    def geometry(self) -> Geometry:
        """The geometry, with the learnable tensors that this operator now holds."""
        return self._geometry._bind_learnable({name: getattr(self, name) for name in self._learnable_specs})

    @property
    def grid(self) -> Grid | None:
        """The grid, or None for a list of points."""
        return self._grid

    @property
    def spreading(self) -> float:
        """The exponent of `1 / (d_t d_r)`."""
        return self._settings.spreading

    @property
    def method(self) -> str:
        """The method asked for: "auto", "direct", "range" or "convolution"."""
        return self._settings.method

    def positions(self) -> Tensor:
        """Return every voxel's position in metres, as float64 (*image_shape, 3)."""
        if self.grid is None:
            return self._get_elements()[0].tensors.coordinates.reshape(*self.image_shape, 3).clone()
        return torch.from_numpy(list_positions(self.grid))

    def _build_learnable_tensor(self, field: str) -> Tensor:
        if field == "coordinates":
            points = self._get_learnable("points")
            assert points is not None
            return torch.nn.functional.pad(points.to(torch.float64), (0, 3 - points.shape[-1])).reshape(-1, 3)
        tensors = [(name, self._get_learnable(name)) for name in FIELD_INPUTS.get(field, (field,))]
        return concatenate_fields([self._geometry._expand_field(*each) for each in tensors])
