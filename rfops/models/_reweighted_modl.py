"""A MoDL whose network predicts only each voxel's `lam`, from maps that have no phase."""

import torch
from torch import Tensor, nn

from rfops._core.batch_reductions import (
    compute_peak_magnitude,
    compute_squared_norm,
    replace_zeros_with_ones,
    reshape_per_item,
    square_magnitude,
    squeeze_image_axes,
)
from rfops._core.validation import check_count
from rfops._operators.function import FunctionOperator
from rfops.models._base import Model
from rfops.models._normalized_problem import NormalizedProblem
from rfops.models._unet import UNet
from rfops.solvers._cg import cg

POWER_FLOOR = 1e-8  # relative to the matched filter's peak
DIAGONAL_FLOOR = 1e-6  # relative to its peak; bounds the gain in voxels that no antenna sees
FEATURE_COUNT, STATE_SIZE = 6, 6
MAX_LOG_LAM = 16.0
MAX_SMALLEST_LOG_LAM = 2.0
INITIAL_EXPONENT = 0.6


def _compute_log_power(power: Tensor) -> Tensor:
    return (power + POWER_FLOOR).log()


def _limit_log_lam(log_lam: Tensor) -> Tensor:
    """Bound `log_lam` without saturating, and keep it low in some voxel, so that no estimate is empty."""
    excess = (log_lam.flatten(1).amin(1) - MAX_SMALLEST_LOG_LAM).relu()
    log_lam = log_lam - reshape_per_item(excess, log_lam)
    return log_lam * (1 + (log_lam / MAX_LOG_LAM).square()).rsqrt()


class ReweightedMoDL(Model):
    """Steps of `lam = network(|c|, |A^H (y - A c)|)` and `c = (A^H A + diag(lam))^-1 A^H y`.

    Untrained, this is iteratively reweighted least squares. The network sees no phase and no antenna gain,
    so it transfers between geometries.

    Parameters
    ----------
    ndim
        The number of grid axes that are longer than 1.
    steps
        The number of solves. They share the network, which passes a state from each to the next.
    cg_steps, training_cg_steps
        The number of iterations in each solve, which starts from the previous solution: in evaluation mode,
        and in training mode, where every iteration is also differentiated.
    width, levels
        The size of the `UNet`.
    """

    def __init__(
        self,
        ndim: int = 2,
        steps: int = 8,
        *,
        cg_steps: int = 24,
        training_cg_steps: int = 9,
        width: int = 12,
        levels: int = 2,
    ) -> None:
        counts = {"steps": steps, "cg_steps": cg_steps, "training_cg_steps": training_cg_steps}
        for name, count in counts.items():
            check_count(count, name)
        super().__init__(ndim, None, **counts, width=width, levels=levels)
        self.cg_steps, self.training_cg_steps = cg_steps, training_cg_steps
        self.network = UNet(
            ndim, FEATURE_COUNT + STATE_SIZE, 1 + STATE_SIZE, width=width, levels=levels, limits=True
        )
        # For each step: an offset of log(lam), two exponents, and an offset of the state.
        self.step_parameters = nn.Parameter(torch.zeros(steps, 3 + STATE_SIZE))

    def _reconstruct(self, problem: NormalizedProblem) -> Tensor:
        A, y, c = problem.A, problem.compute_data(), problem.initial_estimate
        self._check_ndim(c.shape[1:])
        diagonal = problem.psf_diagonal
        diagonal = diagonal + DIAGONAL_FLOOR * replace_zeros_with_ones(compute_peak_magnitude(diagonal))
        # In these units, noise has the same power in every voxel, and the strongest target a power near 1.
        matched_power = square_magnitude(problem.matched_filter) / diagonal
        unit = replace_zeros_with_ones(compute_peak_magnitude(matched_power))
        sample_counts = (A.weights(like=y) != 0).expand(y.shape).flatten(1).sum(1).clamp_min(1)
        log_matched_power = _compute_log_power(matched_power / unit)
        log_mean_diagonal = reshape_per_item(diagonal.flatten(1).mean(1).log(), c).expand(c.shape)
        state = unit.new_zeros(len(c), STATE_SIZE, *squeeze_image_axes(c).shape[1:])
        iteration_count = self.training_cg_steps if self.training else self.cg_steps
        network_dtype = self.step_parameters.dtype
        for parameters in self.step_parameters.to(unit.dtype):
            residual = y - A(c)
            noise_power = reshape_per_item(compute_squared_norm(residual) / sample_counts, c)
            log_noise = _compute_log_power(noise_power / unit).expand(c.shape)
            log_power = _compute_log_power(square_magnitude(c) * (diagonal / unit))
            descent = A.adjoint(residual)
            log_residual = _compute_log_power(square_magnitude(descent) / (diagonal * unit))
            features = [  # each scaled to a range of about 1
                log_power / 4 + 2,
                (log_residual - log_noise) / 2,
                log_noise / 4 + 2,
                log_matched_power / 2 + 2,
                log_mean_diagonal / 2 + 2,
                4 * (log_power / 2).exp(),
            ]
            state = state + 4 * parameters[3:].reshape(-1, *[1] * self.ndim)
            inputs = torch.cat([torch.stack(list(map(squeeze_image_axes, features)), 1), state], 1)
            outputs = self.network(inputs.to(network_dtype)).to(unit.dtype)
            state = (4 * outputs[:, 1:]).tanh()
            log_lam = (
                8 * (outputs[:, 0].reshape(c.shape) + parameters[0])
                + (INITIAL_EXPONENT + parameters[1]) * log_noise
                - (INITIAL_EXPONENT + parameters[2]) * log_power
            )
            lam = diagonal * _limit_log_lam(log_lam).exp()
            # Solving for the change starts from c.
            # cg refuses a NaN in lam, which one item's NaN data causes. That item's rhs is NaN too.
            c = c + cg(A, descent - lam * c, lam.nan_to_num(1.0), tol=0, max_iter=iteration_count).x
        return c

    def _denoise(self, noisy: Tensor) -> Tensor:
        shape = tuple(noisy.shape[1:])
        identity = FunctionOperator(torch.clone, torch.clone, shape, shape, psf_diagonal=1)
        return self(noisy, identity)
