"""The results as Markdown."""

import numpy as np

from bench.learning.experiments import KINDS, SCAN_METHODS, SEEDS
from bench.learning.measured_scans import SCANS
from bench.markdown import format_table, format_values


def _format_scores(cells, name, format_spec):
    return " / ".join(format(np.mean(scores[name]), format_spec) for scores in cells.values())


def _format_gains(baseline_cells, cells):
    """Return the mean gain in dB for each kind, with the standard error of the paired differences."""
    gains = [np.subtract(baseline_cells[kind]["nmse"], cells[kind]["nmse"]) for kind in cells]
    return " / ".join(f"{x.mean():.1f} ± {x.std(ddof=1) / np.sqrt(len(x)):.1f}" for x in gains)


def _tabulate_methods(results, task):
    methods = {key.removeprefix(f"{task} "): x[task] for key, x in results.items() if key.startswith(task)}
    rows = [
        (
            name,
            _format_scores(cells, "nmse", ".1f"),
            "" if name == "l1" else _format_gains(methods["l1"], cells),
            _format_scores(cells, "detection_rate", ".0%"),
            _format_scores(cells, "false_alarm_rate", ".2%"),
        )
        for name, cells in methods.items()
    ]
    return format_table(("Method", "NMSE, dB", "Gain over l1, dB", "Detected", "False alarms"), rows)


def _average_cells(arrays):
    """Return each scene's mean over the arrays, which all image the same scenes."""
    return {kind: {"nmse": np.mean([cells[kind]["nmse"] for cells in arrays.values()], 0)} for kind in KINDS}


def _tabulate_arrays(results):
    names = "arrays l1", *(f"arrays modl-2d, seed {seed}" for seed in SEEDS)
    l1, *models = (results[name] | {"Mean": _average_cells(results[name])} for name in names)
    rows = [
        (
            name,
            *(_format_scores(x[name], "nmse", ".1f") for x in (l1, models[0])),
            *(_format_gains(l1[name], model[name]) for model in models),
        )
        for name in l1
    ]
    header = "Array", "l1, dB", "modl-2d, dB", "Gain, dB", *(f"Seed {seed}" for seed in SEEDS[1:])
    return format_table(header, rows)


def _tabulate_scans(results):
    rows = [
        (
            name,
            method,
            " / ".join(f"{residual:.1f}" for residual in result["residuals"]),
            "; ".join(
                f"{target}: {1e3 * x['distance']:.1f} mm, {20 * np.log10(max(x['level'], 1e-10)):.0f} dB"
                for target, x in result["targets"].items()
            ),
        )
        for name in SCANS
        for method in SCAN_METHODS
        if (result := results.get(f"scan {name} {method}"))
    ]
    return format_table(("Scan", "Method", "Residual, dB", "Known targets"), rows)


def _tabulate_stability(runs):
    names = dict.fromkeys(run["model"] for run in runs)
    rows = [
        (name, format_values((run["gain"] for run in runs if run["model"] == name), ".1f")) for name in names
    ]
    return format_table(("Model", "Gain of each run, dB"), rows)


def format_results(results):
    noise_ratios = {name: max(results[f"noise {name}"].values()) for name in ("modl-2d", "modl-3d")}
    sections = {
        "Reference task": _tabulate_methods(results, "reference"),
        "Ten arrays": _tabulate_arrays(results),
        "mills": _tabulate_methods(results, "mills"),
        "Noise alone": format_table(
            ("Model", "Largest peak ratio"), [(n, f"{x:.2f}") for n, x in noise_ratios.items()]
        ),
        "Measured scans": _tabulate_scans(results),
        "Stability": _tabulate_stability(results["stability"]),
    }
    return "".join(f"## {title}\n\n{text}" for title, text in sections.items())
