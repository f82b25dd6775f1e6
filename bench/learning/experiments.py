"""The experiments. Each trains or tunes one method, then scores it on scenes that neither has drawn."""

import json
import time
from functools import partial

import torch

from bench.learning import measured_scans, stability
from bench.learning.arrays import TOL, build_reference_operator, build_test_operators
from bench.learning.scoring import compute_noise_peak_ratio, score_method, score_tuned_l1
from bench.learning.shipped import OUTPUT_DIRECTORY, train_recipe
from rfops import models, training
from tests.helpers.standard_cases import CASES

KINDS = "points", "extended"
SEEDS = range(3)
REFERENCE_KINDS = 2 * ["points"] + 5 * ["extended"] + ["speckle"]
REFERENCE_SAMPLING = 2.5
SCAN_METHODS = "Matched filter", "l1", "Model"
# For each task: its operators, its kinds of scene, and the numbers of test and tuning scenes of each kind.
TASKS = {
    "reference": ({"reference": build_reference_operator()}, (*KINDS, "speckle"), 32, 8),
    "arrays": (build_test_operators(), KINDS, 16, 8),
    "mills": ({"mills": CASES["mills"].build_operator(tol=TOL)}, KINDS, 8, 2),
}


def score_l1(task, **options):
    operators, kinds, *counts = TASKS[task]
    return {
        name: {kind: score_tuned_l1(A, kind, *counts, **options) for kind in kinds}
        for name, A in operators.items()
    }


def score_model(task, build_model):
    (operators, kinds, count, _), model = TASKS[task], build_model()
    return {
        name: {kind: score_method(model, A, kind, count) for kind in kinds} for name, A in operators.items()
    }


def measure_noise_peaks(task, model_name):
    (operators, _, count, _), model = TASKS[task], training.load(model_name)
    return {name: compute_noise_peak_ratio(model, A, count) for name, A in operators.items()}


def train_on_reference(seed):
    """Train the default model on the central 20 x 20 voxels, which costs a third as much as on all."""
    torch.manual_seed(seed)
    model, A = models.Resampled(models.ReweightedMoDL(), REFERENCE_SAMPLING), build_reference_operator(20)

    def draw_batch(size, generator):
        # With one kind in a batch, each kind's gradient is normalised on its own.
        kind = REFERENCE_KINDS[torch.randint(len(REFERENCE_KINDS), (), generator=generator)]
        return training.Simulation(A, kind, snr_db=(15, 40))(size, generator)

    path = OUTPUT_DIRECTORY / f"reference-{seed}.safetensors"
    training.train(model, draw_batch, path, steps=600, batch=4, lr=5e-3, seed=seed, every=300)
    return model


def load_or_train(name, seed):
    """Seed 0 of a shipped model is its file."""
    return training.load(name) if seed == 0 and name.startswith("modl") else train_recipe(name, seed)


def list_seeds(task, label, build_model):
    return {
        f"{task} {label}, seed {seed}": partial(score_model, task, partial(build_model, seed))
        for seed in SEEDS
    }


EXPERIMENTS = {
    "reference l1": partial(score_l1, "reference", sampling=REFERENCE_SAMPLING),
    "reference l1 to 1e-6": partial(score_l1, "reference", sampling=REFERENCE_SAMPLING, tol=1e-6),
    **list_seeds("reference", "Model", train_on_reference),
    "arrays l1": partial(score_l1, "arrays"),
    **list_seeds("arrays", "modl-2d", partial(load_or_train, "modl-2d")),
    "mills l1": partial(score_l1, "mills"),
    **list_seeds("mills", "U-Net", partial(load_or_train, "unet-3d")),
    **list_seeds("mills", "modl-3d", partial(load_or_train, "modl-3d")),
    "noise modl-2d": partial(measure_noise_peaks, "arrays", "modl-2d"),
    "noise modl-3d": partial(measure_noise_peaks, "mills", "modl-3d"),
    "stability": stability.run_all_trainings,
}
if measured_scans.DATA_DIRECTORY.exists():
    EXPERIMENTS |= {
        f"scan {name} {method}": partial(measured_scans.score_scan, name, method)
        for name in measured_scans.SCANS
        for method in SCAN_METHODS
    }


def run_experiment(name):
    """Return an experiment's result, running it unless its file exists."""
    path = OUTPUT_DIRECTORY / f"{name}.json"
    if not path.exists():
        OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
        torch.set_num_threads(1)
        start = time.process_time()
        path.write_text(json.dumps(EXPERIMENTS[name]()))
        print(f"Finished {name} in {time.process_time() - start:.0f} CPU seconds", flush=True)
    return json.loads(path.read_text())
