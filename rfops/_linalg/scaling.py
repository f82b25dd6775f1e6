"""Exact rescaling of a linear system, which keeps its products within the floating-point range."""

from typing import NamedTuple

import torch
from torch import Tensor

from rfops._core.process_group import GroupHandle
from rfops._linalg.rows import view_as_real


class Solution(NamedTuple):
    x: Tensor
    iterations: Tensor
    residual: Tensor
    converged: Tensor


def _scale_rows(rows: Tensor, factor: Tensor) -> Tensor:
    """Multiply complex rows by real factors that broadcast against them."""
    return torch.view_as_complex(view_as_real(rows) * factor.to(rows.real.dtype)[..., None])


def round_up_to_power_of_two(magnitudes: Tensor) -> Tensor:
    """Round to float64 powers of two whose reciprocals fit the input's dtype; scaling by them is exact."""
    max_exponent = 1000 if magnitudes.dtype == torch.float64 else 120
    return torch.exp2(
        torch.log2(magnitudes.double()).ceil().nan_to_num(0, 0, 0).clamp(-max_exponent, max_exponent)
    )


class ScaledSystem:
    """A system rescaled so that each item's right-hand side and weights are near one.

    Physical operators and their data are small enough for their products to underflow otherwise.
    """

    def __init__(
        self, rhs: Tensor, lam: Tensor, x0: Tensor | None, squared_weights: Tensor | None, group: GroupHandle
    ) -> None:
        self.group = group
        values = view_as_real(rhs.detach()).reshape(len(rhs), -1)
        max_magnitude = values.amax(1, True).maximum(-values.amin(1, True))
        self.solution_scale = round_up_to_power_of_two(max_magnitude)
        self.b, self.squared_weights = _scale_rows(rhs, 1 / self.solution_scale), squared_weights
        if squared_weights is not None:
            weight_scale = round_up_to_power_of_two(
                group.all_reduce_max(squared_weights.detach().amax((1, 2), True))
            )
            self.squared_weights, lam = squared_weights / weight_scale, lam / weight_scale[:, 0]
            self.solution_scale = self.solution_scale / weight_scale[:, 0]
        self.lam = lam.to(max_magnitude.dtype)
        self.x0 = (
            None if x0 is None else _scale_rows_in_two_steps(x0, (max_magnitude != 0) / self.solution_scale)
        )

    def unscale_solution(self, x: Tensor, iterations: Tensor, rr: Tensor, bb: Tensor, tol: float) -> Solution:
        """Take columns (batch_size, 1) of each item's step count and squared norms."""
        residual = (rr / bb.clamp_min(torch.finfo(bb.dtype).tiny)).sqrt().detach()
        # An item that met NaN must not look solved.
        x = _scale_rows_in_two_steps(x, self.solution_scale + 0 * residual)
        return Solution(x, iterations[:, 0].long(), residual[:, 0].to(self.lam.dtype), residual[:, 0] <= tol)


def _scale_rows_in_two_steps(rows: Tensor, factor: Tensor) -> Tensor:
    """As `_scale_rows` for a factor beyond the rows' own range, which is applied in two steps."""
    first_factor = round_up_to_power_of_two(factor.detach().sqrt())
    scaled = _scale_rows(rows, first_factor)
    view_as_real(scaled).mul_((factor / first_factor).to(rows.real.dtype)[..., None])
    return scaled
