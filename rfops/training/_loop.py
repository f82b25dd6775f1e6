"""The training loop."""

import atexit
import gc
import importlib
import os
from functools import partial
from os import PathLike
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from rfops._core.atomic_write import check_writable
from rfops._core.batch_reductions import view_as_real_if_complex
from rfops._core.progress import create_progress_bar
from rfops._core.validation import check_count, check_range
from rfops.training._checkpoint import set_trained_settings
from rfops.training._datasets import (
    TRAINING_STREAM,
    VALIDATION_STREAM,
    Batch,
    Source,
    create_generator,
    draw_batch,
    fork_rng,
)
from rfops.training._evaluate import (
    EVALUATION_BATCH_SIZE,
    compute_mean_scores,
    format_scores,
    get_model_device,
)
from rfops.training._loader import LoaderSource, get_example_limit, to_source
from rfops.training._memory import check_step_memory
from rfops.training._objective import NMSE_WARM_UP_FRACTIONS, Loss, Objective
from rfops.training._state import TrainingState
from rfops.training._trained_settings import extend_settings

VALIDATION_COUNT = 32
MAX_UNCHECKED_BATCH_SIZE = 256  # a larger batch is not even drawn before its memory is checked


def _destroy_process_group() -> None:
    if dist.is_initialized():
        gc.collect()  # a DistributedDataParallel in a reference cycle would keep the group alive
        dist.destroy_process_group()


def _join(device: torch.device) -> tuple[int, int]:
    """Return the rank and the world size. Under torchrun, first initialise the process group."""
    if "TORCHELASTIC_RUN_ID" in os.environ and not dist.is_initialized():
        # A group whose threads outlive Python can abort it. A later import would keep the group alive.
        importlib.import_module("torch.distributed.nn")
        if device.type == "cuda":
            torch.cuda.set_device(device)  # else NCCL creates a context on GPU 0 in every process
            dist.init_process_group("nccl", device_id=device)
        else:
            dist.init_process_group("gloo")
        atexit.register(_destroy_process_group)
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _compute_lr_factor(step: int, step_count: int) -> float:
    """Warm up, then fall linearly to zero."""
    warm_up_steps = max(0.05 * step_count, min(75, step_count / 2))
    return min((step + 1) / warm_up_steps, 1 - step / step_count)


def _normalize_gradients(gradients: list[torch.Tensor], step: int) -> None:
    """Scale to norm 1, so that easy and hard batches count equally."""
    real_views = map(view_as_real_if_complex, gradients)
    norm = torch.cat([x.flatten() for x in real_views]).double().norm()
    if not norm.isfinite():
        raise ValueError(f"the gradient is not finite at step {step}: lower lr, or check the examples")
    torch._foreach_div_(gradients, max(float(norm), 1e-30))


def _get_loss_name(loss: str | Loss) -> str:
    if isinstance(loss, str):
        return loss
    return getattr(loss, "__name__", None) or str(getattr(loss, "weights", ""))


def train(
    model: nn.Module,
    source: Source | DataLoader,
    checkpoint: str | PathLike | None = None,
    *,
    steps: int = 2000,
    batch: int = 8,
    lr: float | None = None,
    loss: str | Loss = "log_nmse",
    seed: int = 0,
    every: int = 250,
    validation: Source | DataLoader | None = None,
    autocast: bool = False,
    progress: bool = True,
    tag: str = "",
) -> list[dict[str, float]]:
    """Train a model in place with Adam, on the device of its parameters.

    Parameters
    ----------
    model
        A module called as `model(y, A, noise_std)`. It is left in evaluation mode, with the attribute
        `trained_settings` that `load` describes.
    source
        A `Simulation`, `Measurements`, `OpticalImages`, or any function of `(size, generator)` that returns
        a `Batch`; or a `DataLoader` of batches, whose epochs repeat.
    checkpoint
        The file to save to. If it holds this run, training resumes; any other file there is an error.
    steps
        The number of updates.
    batch
        The number of examples in each update, for each process. A `DataLoader` sets its own.
    lr
        The peak learning rate: 3e-3 by default, or 1e-3 with 3-D convolutions, which diverge sooner.
    loss
        A name in `LOSSES`, or a function of `(estimate, target, y, A)`. Examples without a target use
        `rfops.losses.splitting` instead.
    seed
        Fixes every random draw of the run. For repeatable initial weights, seed torch before building
        the model.
    every
        The number of steps between validations, each of which also saves the checkpoint.
    validation
        The source of the validation examples; `source` by default.
    autocast
        Run the networks in bfloat16.
    progress
        Show a progress bar and the validation scores on standard error.
    tag
        Any text that distinguishes this run from others, such as the origin of its initial weights.

    Returns
    -------
    list of dict
        For each validation, the "step" and the scores that `evaluate` returns.

    Raises
    ------
    ValueError
        If `checkpoint` holds anything but this run, or a gradient is not finite.
    MemoryError
        If a step with `batch` examples cannot fit in the device's memory.
    """
    for name, count in {"steps": steps, "batch": batch, "every": every}.items():
        check_count(count, name)
    check_count(seed, "seed", 0)
    if lr is None:
        lr = 1e-3 if any(isinstance(layer, nn.Conv3d) for layer in model.modules()) else 3e-3
    check_range(lr, "lr")
    device, path = get_model_device(model), None if checkpoint is None else Path(checkpoint)
    rank, world_size = _join(device)
    validation_count = get_example_limit(validation, VALIDATION_COUNT)
    source, validation = to_source(source, seed), None if validation is None else to_source(validation, seed)
    if isinstance(source, LoaderSource):
        batch = len(source.first_batch.y)
    nmse_fraction = NMSE_WARM_UP_FRACTIONS.get(loss, 0) if isinstance(loss, str) else 0
    settings = {
        "steps": steps,
        "batch": batch,
        "lr": lr,
        "loss": _get_loss_name(loss),
        "seed": seed,
        "tag": tag,
        "autocast": autocast,
        "processes": world_size,
    }
    use_autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=autocast)

    def draw_probe_batch(source: Source, size: int) -> Batch:
        return draw_batch(source, size, create_generator(seed, VALIDATION_STREAM), device)

    with (
        fork_rng(device),
        create_progress_bar(progress and rank == 0) as bar,
    ):
        torch.manual_seed(seed)
        objective = Objective(model, loss).to(device).train()
        is_large = batch > MAX_UNCHECKED_BATCH_SIZE
        probe_batch = draw_probe_batch(source, EVALUATION_BATCH_SIZE if is_large else batch)
        with use_autocast():
            check_step_memory(objective, probe_batch, batch)
        if is_large:
            probe_batch = draw_probe_batch(source, batch)
        state = TrainingState(objective, settings, probe_batch)
        if path:
            state.add_source_fingerprint(source, probe_batch)
            with fork_rng(device):
                validation_batch = draw_probe_batch(validation or source, EVALUATION_BATCH_SIZE)
            state.add_source_fingerprint(validation or source, validation_batch, " in validation")
            if path.exists():
                # Rank 0 wrote the fingerprint, and a loader gives the other ranks other examples.
                has_loader = any(isinstance(each, LoaderSource) for each in (source, validation))
                state.resume(path, compare_examples=rank == 0 or not has_loader)
            else:
                check_writable(path)
        compute_loss: nn.Module = objective
        if world_size > 1:
            compute_loss = nn.parallel.DistributedDataParallel(objective, find_unused_parameters=True)
        task = bar.add_task("Training", total=steps, completed=state.step)
        step_source = source
        if isinstance(source, LoaderSource):
            step_source = source.repeat_epochs(state.step, seed, TRAINING_STREAM, rank)
        while state.step < steps:
            generator = create_generator(seed, TRAINING_STREAM, state.step, rank)
            examples = draw_batch(step_source, batch, generator, device)
            if examples.A is not None:
                state.trained_settings = extend_settings(state.trained_settings, examples.A)
            torch.manual_seed(torch.randint(1 << 62, (), generator=generator, device=generator.device))
            with use_autocast():
                # Half of the steps get noise_std, so that the model works with and without it.
                value = compute_loss(examples, state.step % 2 == 1, state.step / steps < nmse_fraction)
            state.optimiser.zero_grad()
            value.backward()
            _normalize_gradients(
                [p.grad for p in state.parameters.values() if p.grad is not None], state.step
            )
            state.optimiser.param_groups[0]["lr"] = lr * _compute_lr_factor(state.step, steps)
            state.optimiser.step()
            state.step += 1
            bar.advance(task)
            if rank == 0 and (state.step % every == 0 or state.step == steps):
                stream_keys = seed, VALIDATION_STREAM
                scores = compute_mean_scores(model, validation or source, validation_count, stream_keys)
                state.history.append({"step": state.step, **scores})
                if path:
                    state.save(path)
                bar.print(f"step {state.step} of {steps}: {format_scores(scores)}")
    if world_size > 1:
        # The checkpoint is complete before any process returns. NCCL's default is the current device.
        dist.barrier(device_ids=[device.index] if device.type == "cuda" else None)
    set_trained_settings(model, state.trained_settings)
    model.eval()
    return state.history
