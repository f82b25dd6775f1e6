"""The shipped 2-D model through torch, NumPy, autograd and the command line."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

import rfops
from bench import report
from bench.learning.arrays import build_reference_operator
from bench.markdown import format_values
from bench.reference import Expected
from bench.timing import Workload, time_interleaved
from bench.workloads import make_check
from rfops import training

MAX_RELATIVE_ERROR = 0.3  # on point targets
MAX_HOMOGENEITY_ERROR = 0.02


@pytest.mark.parametrize("size", [24, 64])
def test_shipped_model_time(tmp_path, size):
    A, model = build_reference_operator(size), training.load("modl-2d").requires_grad_(False)
    y, _, target, _ = training.Simulation(A, "points", snr_db=30)(1, torch.Generator().manual_seed(0))
    rfops.io.write_measurement(tmp_path / "scan.npz", A.geometry, y[0].numpy(), A.grid)
    command = [sys.executable, "-m", "rfops", "image", "scan.npz", "--checkpoint=modl-2d", "--out=image.npy"]
    check_image = make_check(Expected(target), MAX_RELATIVE_ERROR)

    def compute_norm_and_gradient():
        leaf = y.clone().requires_grad_()
        norm = model(leaf, A).norm()
        return norm.detach(), *torch.autograd.grad(norm, leaf)

    def check_gradient(result):
        norm, gradient = result  # scaling y scales the norm, which gives the derivative along y
        assert abs((gradient.conj() * y).real.sum() / norm - 1) <= MAX_HOMOGENEITY_ERROR

    times = time_interleaved(
        Workload(partial(model, y, A), check_image),
        Workload(partial(model, y.numpy(), A), check_image),
        Workload(compute_norm_and_gradient, check_gradient),
        Workload(
            partial(subprocess.run, command, cwd=tmp_path, check=True, stdout=subprocess.PIPE),
            lambda _: check_image(np.load(tmp_path / "image.npy")),
        ),
        min_seconds=0,
        min_round_count=2,
    )
    description = f"`modl-2d` on {size} x {size}: torch, NumPy, with a backward pass, `rfops image`"
    report.measurements[description] = f"{format_values(times)} s"
