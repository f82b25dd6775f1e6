"""No weights give the empty image. bench/learning/stability.py checks whole runs."""

import pytest
import torch

from rfops import losses, models
from tests.models.problems import MODELS, A, simulate_examples


@pytest.mark.parametrize(("name", "bias"), [("unet", -100), ("cascade", -100), ("reweighted", 100)])
def test_saturating_bias_leaves_an_image_and_a_gradient(name, bias):
    torch.manual_seed(0)
    model, (c, y) = MODELS[name](2), simulate_examples(A)
    tails = [module.tail for module in model.modules() if isinstance(module, models.UNet)]
    for tail in tails:
        tail.bias.data[0] = bias
    estimate = model(y, A)
    losses.log_nmse(estimate, c).backward()
    assert (estimate.flatten(1).norm(dim=1) > 0.02 * c.flatten(1).norm(dim=1)).all()
    assert all(tail.weight.grad.abs().max() > 1e-5 for tail in tails)


@pytest.mark.parametrize(("factor", "bias"), [(30, 0), (1, -100)])
def test_diverged_hidden_layers_leave_the_reweighting_bounded_and_trainable(factor, bias):
    torch.manual_seed(0)
    model, (c, y) = models.ReweightedMoDL(steps=2, levels=3), simulate_examples(A)
    network, activations = model.network, []
    for block in (*network.encoders, *network.decoders):
        block.second.weight.data *= factor
        block.second.bias.data += bias
        block.first.register_forward_pre_hook(lambda _, inputs: activations.append(inputs[0]))
    losses.log_nmse(model(y, A), c).backward()
    assert max(x.square().mean().sqrt() for x in activations) <= 5.001
    assert network.tail.weight.grad.abs().max() > 1e-5
