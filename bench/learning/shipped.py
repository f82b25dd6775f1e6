"""Trains a shipped model and replaces its file: python -m bench.learning.shipped modl-2d|modl-3d.

The same command resumes an interrupted run.
"""

import sys
from functools import partial
from pathlib import Path

import torch

from bench.learning.sources import draw_random_batch
from rfops import models, training
from rfops.training._checkpoint import WEIGHTS_DIRECTORY

OUTPUT_DIRECTORY = Path(__file__).parents[2] / "build" / "evidence"
VOLUME_OPTIONS = {"steps": 1400, "batch": 2}
# The number of axes, the model, and the options of `train`.
RECIPES = {
    "modl-2d": (
        2,
        partial(models.ReweightedMoDL, width=12, levels=3),
        {"steps": 2400, "batch": 4, "lr": 4e-3},
    ),
    "modl-3d": (3, partial(models.ReweightedMoDL, width=8, levels=2), VOLUME_OPTIONS | {"lr": 5e-3}),
    # A baseline for modl-3d, on the same examples. It is not shipped.
    "unet-3d": (3, models.PhysicsInformedNet, VOLUME_OPTIONS | {"lr": 2e-3}),
}


def train_recipe(name, seed=0):
    """Return the trained model, after starting or resuming its run if that is incomplete."""
    ndim, build_model, options = RECIPES[name]
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    model, path = models.Resampled(build_model(ndim)), OUTPUT_DIRECTORY / f"{name}-{seed}.safetensors"
    training.train(model, partial(draw_random_batch, ndim), path, seed=seed, every=300, **options)
    return model


if __name__ == "__main__":
    if sys.argv[1:] not in (["modl-2d"], ["modl-3d"]):
        sys.exit(__doc__)
    training.save(train_recipe(sys.argv[1]), WEIGHTS_DIRECTORY / f"{sys.argv[1]}.safetensors")
