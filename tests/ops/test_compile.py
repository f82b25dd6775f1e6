"""The operator under torch.compile."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rfops
from tests.helpers.problems import BASE, DOUBLE, build_dense_matrix, make_random_problem
from tests.helpers.reference import make_noise
from tests.ops.linear_maps import TOL, A, compute_energy


def run_model_step(A, c, mask, lam):
    """Use every operation that a model can."""
    B = A.weighted(mask).normalized()
    image = B.H(B(c)) + B.normal(c) * B.psf_diagonal(like=c) + B.psf_column(like=c)
    return rfops.cg(B, image, lam, tol=1e-10).x + rfops.cg(B, image, lam, tol=0, max_iter=2).x


@pytest.mark.filterwarnings("ignore:Torchinductor does not support code generation for complex")
@pytest.mark.parametrize(
    ("backend", "kind"), [("aot_eager", "fixed"), ("aot_eager", "stacked"), ("inductor", "learnable")]
)
def test_compiled_step_matches_eager_without_recompiling_for_a_new_geometry(
    native_device, override_plans, backend, kind
):
    override_plans(plans_columns=backend == "aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(run_model_step, backend=backend, fullgraph=True)
    for seed in range(2):
        problem = make_random_problem(band=(1e9, 2e9 + seed), seed=seed).replace(
            spreading=seed / 2, ref_path=seed / 7
        )
        c, lam = (
            native_device.to_tensor(make_noise(2, 9, 7, 5, dtype=DOUBLE, seed=seed)),
            native_device.to_tensor(np.array([0.1, 0.2])),
        )
        leaves = [c.requires_grad_(), lam.requires_grad_()]
        if kind == "learnable":
            leaves.append(tx := torch.tensor(problem.tx, requires_grad=True))
            problem = problem.replace(tx=tx)
        B = problem.build_operator(method="direct")
        inputs = (
            rfops.stack([B, A]) if kind == "stacked" else B,
            c,
            native_device.to_tensor(make_noise(2, 1, 1, 9, seed=seed).real > 0),
            lam,
        )
        with torch._dynamo.config.patch(error_on_recompile=True):
            actual, expected = compiled(*inputs), run_model_step(*inputs)
        assert_close(actual, expected)
        assert_close(
            torch.autograd.grad(compute_energy(actual), leaves),
            torch.autograd.grad(compute_energy(expected), leaves),
        )


def test_compiled_jvp_matches_eager(linear_map):
    call, x = linear_map
    torch.compiler.reset()
    compute_tangent = torch.compile(
        lambda x, t: torch.func.jvp(lambda x: call(A, x), (x,), (t,))[1], backend="aot_eager", fullgraph=True
    )
    assert_close(compute_tangent(x, 2 * x), 2 * call(A, x), **TOL)


@pytest.mark.parametrize("is_learnable", [False, True])
def test_compiled_norm_follows_each_geometry_without_a_graph_break(native_device, is_learnable):
    torch.compiler.reset()
    divide_by_norm = torch.compile(
        lambda A, x: x / A.norm(device=x.device), backend="aot_eager", fullgraph=True
    )
    x = native_device.to_tensor(np.ones(2, np.float32))
    for spreading in (0.0, 1.0):
        problem = BASE.replace(spreading=spreading)
        B = problem.replace(tx=torch.tensor(BASE.tx, requires_grad=is_learnable)).build_operator()
        with torch._dynamo.config.patch(error_on_recompile=True):
            actual = divide_by_norm(B, x)
        assert actual.dtype == torch.float32
        assert actual.tolist() == pytest.approx(
            [1 / np.linalg.norm(build_dense_matrix(problem), 2)] * 2, rel=0.01
        )
        assert_close(actual, x / B.norm(device=x.device))
