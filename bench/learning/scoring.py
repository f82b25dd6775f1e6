"""Scores of one method on scenes off the grid, and the tuned l1 baseline."""

import math
import warnings
from functools import cache

import torch

import rfops
from rfops import metrics, training
from rfops.models import Resampled
from rfops.training._datasets import TEST_STREAM, VALIDATION_STREAM, create_generator

SNR_DB = 30
L1_TOL, L1_TUNING_TOL, L1_MAX_ITER = 1e-5, 1e-4, 20_000
INITIAL_LAM, LAM_RATIO = 3e-3, 2.5


def draw_scenes(A, kind, count, stream=TEST_STREAM):
    return training.Simulation(A, kind, snr_db=SNR_DB)(count, create_generator(0, stream))


def compute_picture(image, peak):
    """Return the magnitudes over `peak` as nested lists. A volume is projected along y."""
    magnitudes = image.abs().squeeze() / peak
    return (magnitudes.amax(1) if magnitudes.ndim == 3 else magnitudes).tolist()


@torch.no_grad()
def score_method(method, A, kind, count, stream=TEST_STREAM):
    """Return each scene's NMSE, the mean rates, and pictures of the first scene."""
    y, _, target, _ = draw_scenes(A, kind, count, stream)
    estimate, peak = method(y, A), target[0].abs().max()
    return {
        "nmse": metrics.nmse(estimate, target).tolist(),
        "detection_rate": metrics.detection_rate(estimate, target).mean().item(),
        "false_alarm_rate": metrics.false_alarm_rate(estimate, target).mean().item(),
        "picture": compute_picture(estimate[0], peak),
        "truth": compute_picture(target[0], peak),
    }


def compute_scaled_matched_filter(y, A):
    """Return the multiple of the matched filter that fits `y` best."""
    image = A.adjoint(y)
    scales = (image.flatten(1).norm(dim=1) / A(image).flatten(1).norm(dim=1)).square()
    return image * scales.reshape(-1, *[1] * len(A.image_shape))


def make_l1_solver(lam, tol=L1_TOL):
    def solve_l1(y, A, noise_std=None):
        with warnings.catch_warnings(action="error", category=rfops.ConvergenceWarning):
            return rfops.reconstruct(y, A, method="l1", lam=lam, tol=tol, max_iter=L1_MAX_ITER)

    return solve_l1


def score_tuned_l1(A, kind, count, tuning_count, tol=L1_TOL, sampling=2.0):
    """Score l1 on the models' finer grid, with a `lam` that is better than both of its neighbours."""

    @cache
    def compute_tuning_error(exponent):
        solver = Resampled(make_l1_solver(INITIAL_LAM * LAM_RATIO**exponent, L1_TUNING_TOL), sampling)
        return math.fsum(score_method(solver, A, kind, tuning_count, VALIDATION_STREAM)["nmse"])

    exponent = 0
    for direction in (1, -1):
        while compute_tuning_error(exponent + direction) < compute_tuning_error(exponent):
            exponent += direction
    lam = INITIAL_LAM * LAM_RATIO**exponent
    return score_method(Resampled(make_l1_solver(lam, tol), sampling), A, kind, count) | {"lam": lam}


@torch.no_grad()
def compute_noise_peak_ratio(model, A, count):
    """Return the largest ratio of the model's peak to the normalised matched filter's, on noise alone."""
    y = torch.randn(count, *A.data_shape, dtype=torch.complex64, generator=create_generator(0, TEST_STREAM))
    images = model(y, A), rfops.reconstruct(y, A, method="normalized_mf")
    model_peaks, filter_peaks = (image.abs().flatten(1).amax(1) for image in images)
    return (model_peaks / filter_peaks).max().item()
