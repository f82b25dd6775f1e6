"""Conjugate gradients on rows (batch_size, N). Items never mix."""

import math
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from rfops._core.allocation import allocate_tensor
from rfops._linalg.cg_state import (
    ACTIVE,
    BB,
    CURVATURE_DROP,
    ITERATIONS,
    MIN_DAMPING,
    NOISE_FLOOR,
    STATE_COLUMNS,
    TRUE_RR,
    CgState,
    StoppingCriteria,
)
from rfops._linalg.rows import Gram, compute_inner_products, view_as_complex_rows, view_as_real_rows
from rfops._linalg.scaling import ScaledSystem, Solution, round_up_to_power_of_two


class ConvergenceWarning(RuntimeWarning):
    """A solver stopped before it reached its tolerance."""


def compute_jacobi_preconditioner(gram_diagonal: Tensor, lam: Tensor) -> Tensor:
    """Return the inverse of a system's diagonal, scaled to at most one, or ones where `lam` is tiny.

    Preconditioned steps leave the range of the adjoint, and a tiny `lam` would not bring them back.
    """
    diagonal, tiny = gram_diagonal + lam, torch.finfo(lam.dtype).tiny
    positive = torch.where(diagonal > 0, diagonal, diagonal.amax(1, True)).clamp_min(tiny)
    is_damped = lam.amax(1, True) >= MIN_DAMPING * gram_diagonal.amax(1, True)
    return torch.where(is_damped, positive.detach().amin(1, True) / positive, 1)


def get_stopping_criteria(dtype: torch.dtype, tol: float, accuracy: float, max_iter: int) -> StoppingCriteria:
    eps = torch.finfo(dtype).eps
    return StoppingCriteria(max(tol, eps / 2) ** 2, eps, max(accuracy, 16 * eps), max_iter)


def warn_if_not_converged(solution: Solution, tol: float, max_iter: int) -> None:
    # The text is the same for every solve, so that a training loop shows it once.
    if tol > 0 and (~solution.converged & ~solution.residual.isnan()).any():
        warnings.warn(
            f"cg stopped short of tol={tol:g} at max_iter={max_iter} or at the limit of the precision: "
            "raise max_iter, tol or lam, or use double precision",
            ConvergenceWarning,
            stacklevel=2,
        )


def solve_fused(
    gram: Gram,
    prepare_update: Callable[[CgState], Callable[[Tensor, bool], None]],
    system: ScaledSystem,
    preconditioner: Tensor,
    criteria: StoppingCriteria,
    tol: float,
) -> Solution:
    """Iterate in place with the CPU's kernels."""
    b, batch_size = system.b.contiguous(), system.b.shape[0]
    allocate_rows = partial(allocate_tensor, b.shape, b.dtype, b.device)
    x = allocate_rows().zero_() if system.x0 is None else system.x0.contiguous()
    scalars, p = b.new_zeros(batch_size, STATE_COLUMNS, dtype=torch.float64), allocate_rows()
    state = CgState(
        b,
        x,
        allocate_rows(),
        p,
        system.lam.expand_as(preconditioner).contiguous(),
        preconditioner.contiguous(),
        scalars,
        criteria,
        batch_size,
    )
    update = prepare_update(state)
    is_active, group = scalars.numpy()[:, ACTIVE], system.group

    def should_continue() -> bool:
        if group.key and tol == 0:
            return True  # every rank takes max_iter steps, as on CUDA
        if group.key:
            scalars[:, ACTIVE] = group.all_reduce_and(scalars[:, ACTIVE])
        return bool(is_active.any())

    update(x if system.x0 is None else gram(x), True)
    while should_continue():
        for _ in range(criteria.max_iter):
            update(gram(p), False)
            if not should_continue():
                break
        update(gram(x), True)  # the true residual, which restarts any item that it contradicts
        if tol == 0:
            break
    return system.unscale_solution(
        x, scalars[:, ITERATIONS, None], scalars[:, TRUE_RR, None], scalars[:, BB, None], tol
    )


def solve_unrolled(
    gram: Gram, system: ScaledSystem, diagonal: Tensor, criteria: StoppingCriteria, tol: float
) -> Solution:
    """Take the kernels' steps in differentiable operations, without restarts.

    Rows are real and the matrix is scaled near one, so that inner products need no wider copies.
    """
    matrix_scale = (
        1 / round_up_to_power_of_two((diagonal.amax(1, True) + system.lam.amin(1, True)).detach())
    ).to(diagonal.dtype)
    lam, preconditioner = (
        _repeat_for_real_rows(system.lam * matrix_scale),
        _repeat_for_real_rows(compute_jacobi_preconditioner(diagonal, system.lam)),
    )

    def apply_matrix(rows: Tensor, damped: Tensor) -> Tensor:
        return damped.addcmul(view_as_real_rows(gram(view_as_complex_rows(rows))), matrix_scale)

    b = view_as_real_rows(system.b)
    x = torch.zeros_like(b) if system.x0 is None else view_as_real_rows(system.x0) / matrix_scale
    r = b if system.x0 is None else b - apply_matrix(x, x * lam)
    p = r * preconditioner
    rz, rr, bb = (
        compute_inner_products(r, p),
        compute_inner_products(r.detach(), r.detach()),
        compute_inner_products(b.detach(), b.detach()),
    )
    squared_threshold, squared_accuracy = criteria.squared_threshold * bb, criteria.accuracy**2 * bb
    is_active, iterations = rr > squared_threshold, torch.zeros_like(bb)
    min_curvature, max_curvature = torch.full_like(bb, math.inf), torch.zeros_like(bb)
    reciprocal_sum, baseline = torch.zeros_like(bb), torch.zeros_like(bb)
    for _ in range(criteria.max_iter):
        if tol > 0 and not (is_active := system.group.all_reduce_and(is_active)).any():
            break
        q = apply_matrix(p, damped := p * lam)
        pq, direction = compute_inner_products(p, q), p.detach()
        pp = compute_inner_products(direction, direction)
        curvature, damping = pq.detach() / pp, compute_inner_products(direction, damped.detach()) / pp
        within_accuracy = (rr <= squared_accuracy) & (damping <= criteria.accuracy * max_curvature)
        is_active = (
            is_active
            & (curvature > criteria.eps * max_curvature)
            & ~(within_accuracy & (curvature < min_curvature))
        )
        reciprocal_sum = reciprocal_sum + bb / rr
        at_noise_floor = reciprocal_sum * (NOISE_FLOOR * criteria.accuracy) ** 2 >= 1
        is_undamped = damping <= criteria.eps * max_curvature
        is_active = is_active & ~(at_noise_floor & is_undamped & (CURVATURE_DROP * curvature < baseline))
        min_curvature = min_curvature.minimum(curvature)
        baseline = torch.where(at_noise_floor & (max_curvature > 0), baseline, min_curvature)
        max_curvature = max_curvature.maximum(curvature)

        alpha = _divide_where(rz, pq, is_active)
        x, r, iterations = x.addcmul(p, alpha), r.addcmul(q, -alpha), iterations + is_active
        z = r * preconditioner
        previous_rz, rz, rr = rz, compute_inner_products(r, z), compute_inner_products(r.detach(), r.detach())
        is_active = is_active & (rr > squared_threshold)
        p = z.addcmul(p, _divide_where(rz, previous_rz, is_active))
    with torch.no_grad():
        r = b - apply_matrix(x, x * lam)
    # As one factor, the two scales cannot overflow a gradient between them.
    system.solution_scale = system.solution_scale * matrix_scale
    return system.unscale_solution(view_as_complex_rows(x), iterations, compute_inner_products(r, r), bb, tol)


def _repeat_for_real_rows(factors: Tensor) -> Tensor:
    """Repeat a value for each voxel over its real and imaginary part."""
    return factors if factors.shape[1] == 1 else torch.stack([factors, factors], 2).flatten(1)


def _divide_where(numerator: Tensor, denominator: Tensor, is_active: Tensor) -> Tensor:
    """Divide where active; elsewhere give zero, with a zero gradient."""
    return torch.where(is_active, numerator / torch.where(is_active, denominator, 1), 0)
