import numpy as np
import torch

from rfops import models
from tests.helpers.problems import DOUBLE, build_dense_matrix
from tests.helpers.reference import compute_error, make_noise
from tests.models.problems import PROBLEM, A


def test_zero_network_matches_dense_reweighted_least_squares():
    model = models.ReweightedMoDL(steps=3, cg_steps=300).double().eval()
    for parameter in model.network.tail.parameters():
        torch.nn.init.zeros_(parameter)
    matrix, y = build_dense_matrix(PROBLEM), make_noise(1, *A.data_shape, dtype=DOUBLE)
    gram, matched = matrix.conj().T @ matrix, matrix.conj().T @ y.ravel()
    c, diagonal = matched * np.vdot(matched, matched) / np.vdot(matched, gram @ matched), gram.diagonal().real
    for _ in range(3):
        noise_power = np.mean(np.abs(y.ravel() - matrix @ c) ** 2)
        log_lam = 0.6 * np.log(noise_power / (diagonal * np.abs(c) ** 2))
        c = np.linalg.solve(gram + np.diag(diagonal * np.exp(log_lam / np.hypot(1, log_lam / 16))), matched)
    assert compute_error(model(y, A), c) <= 1e-4
