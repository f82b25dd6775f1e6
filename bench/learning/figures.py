"""The first test scene of each kind, and the measured scans, as each method reconstructs them."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bench.learning.experiments import KINDS, SCAN_METHODS
from bench.learning.measured_scans import SCANS

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def _save_figure(name, rows, colour_label):
    """`rows` maps each row's label to its panels, which map a title to magnitudes."""
    column_count = len(next(iter(rows.values())))
    figure = Figure(figsize=(2.3 * column_count + 1, 2.4 * len(rows)), layout="constrained")
    for row, (label, panels) in zip(figure.subplots(len(rows), column_count), rows.items(), strict=True):
        row[0].set_ylabel(label)
        for axes, (title, magnitudes) in zip(row, panels.items(), strict=True):
            levels = 20 * np.log10(np.maximum(magnitudes, 1e-3))
            artist = axes.imshow(levels.T, "inferno", vmin=-30, vmax=0, origin="lower", aspect="auto")
            axes.set(xticks=[], yticks=[])
            axes.set_title(title, fontsize="medium")
    figure.colorbar(artist, ax=figure.axes, label=colour_label)
    figure.savefig(DOCS_DIRECTORY / name, dpi=80)


def _save_scene_figure(name, results, task, model_labels):
    rows, methods = {}, {"l1": "l1"} | {label: f"{label}, seed 0" for label in model_labels}
    for kind in KINDS:
        cells = {label: results[f"{task} {method}"][task][kind] for label, method in methods.items()}
        rows[kind] = {"Truth": cells["l1"]["truth"]} | {
            f"{label}, {cell['nmse'][0]:.1f} dB": cell["picture"] for label, cell in cells.items()
        }
    _save_figure(name, rows, "dB below the true peak")


def save_figures(results):
    _save_scene_figure("evidence.png", results, "reference", ["Model"])
    _save_scene_figure("evidence-3d.png", results, "mills", ["U-Net", "modl-3d"])
    if any(name.startswith("scan") for name in results):
        rows = {name: {x: results[f"scan {name} {x}"]["picture"] for x in SCAN_METHODS} for name in SCANS}
        _save_figure("evidence-scans.png", rows, "dB below each image's peak")
