"""The default networks."""

from typing import Any

import torch
from torch import Tensor, nn

from rfops._core.batch_reductions import reshape_per_item
from rfops._core.validation import check_choice, check_count
from rfops.models._convolution import Conv1d, Conv2d, Conv3d

CONVOLUTIONS = {1: Conv1d, 2: Conv2d, 3: Conv3d}
MAGNITUDE_FLOOR = 1e-4  # relative to the peak; bounds the log-magnitude channels
GATE_LOGIT_FLOOR = -15.0
MAX_RMS_GATE_LOGIT = 8.0
MAX_RMS_ACTIVATION = 5.0  # at a block's input; trained networks have about 3, and diverged ones 500 or more


class Film(nn.Module):
    """Feature-wise linear modulation: a scale and a shift for each channel, predicted from a code."""

    def __init__(self, code_size: int, channel_count: int) -> None:
        super().__init__()
        self.linear = _scale_down_weights(nn.Linear(code_size, 2 * channel_count))

    def forward(self, x: Tensor, code: Tensor) -> Tensor:
        scale, shift = self.linear(code)[(..., *[None] * (x.ndim - 2))].to(x.dtype).chunk(2, 1)
        return torch.addcmul(shift, x, 1 + scale)


def _scale_down_weights(layer: nn.Module) -> nn.Module:
    """Initialise a layer near zero, but not at zero, so that earlier layers get gradients at once."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.mul_(0.1)
    return layer


def _limit_activations(x: Tensor) -> Tensor:
    """Bound each item's root mean square, so that the gains of successive blocks do not multiply."""
    mean_square = x.square().mean(tuple(range(1, x.ndim)), keepdim=True)
    return x * (mean_square / MAX_RMS_ACTIVATION**2).clamp_min(1).rsqrt()


def _raise_activations(x: Tensor) -> Tensor:
    """Raise each item until its voxels' largest channels average 0, so that a ReLU passes some."""
    return x - reshape_per_item(x.amax(1).flatten(1).mean(1).clamp_max(0), x)


class _ResidualBlock(nn.Module):
    def __init__(self, ndim: int, channel_count: int, code_size: int, has_limits: bool) -> None:
        super().__init__()
        self.has_limits = has_limits
        conv = CONVOLUTIONS[ndim]
        self.first, self.second = (conv(channel_count, channel_count, 3, padding=1) for _ in range(2))
        self.film = Film(code_size, channel_count) if code_size else None

    def forward(self, x: Tensor, code: Tensor | None) -> Tensor:
        x = _limit_activations(x) if self.has_limits else x
        hidden = self.first(x)
        return x + self.second((hidden if self.film is None else self.film(hidden, code)).relu())


class UNet(nn.Module):
    """A residual U-Net from (batch, inputs, *size) to (batch, outputs, *size), for any size.

    Parameters
    ----------
    ndim
        The number of axes in `size`.
    inputs, outputs
        The numbers of input and output channels.
    width
        The number of channels at full resolution, which doubles at each coarser level.
    levels
        The number of resolutions.
    code
        If above 0, a second argument (batch, code) modulates every block by FiLM.
    limits
        Keep the activations from diverging, and the last ones from all being negative.
    """

    def __init__(
        self,
        ndim: int,
        inputs: int,
        outputs: int,
        *,
        width: int = 16,
        levels: int = 3,
        code: int = 0,
        limits: bool = False,
    ) -> None:
        super().__init__()
        check_choice(ndim, "ndim", CONVOLUTIONS)
        check_count(width, "width")
        check_count(levels, "levels")
        conv, widths = CONVOLUTIONS[ndim], [width << level for level in range(levels)]
        self.has_limits = limits
        self.head, self.tail = conv(inputs, width, 1), _scale_down_weights(conv(width, outputs, 1))
        self.encoders = nn.ModuleList(_ResidualBlock(ndim, count, code, limits) for count in widths)
        self.downs = nn.ModuleList(conv(count, 2 * count, 3, stride=2, padding=1) for count in widths[:-1])
        self.ups = nn.ModuleList(conv(2 * count, count, 1) for count in widths[:-1])
        self.decoders = nn.ModuleList(_ResidualBlock(ndim, count, code, limits) for count in widths[:-1])

    def forward(self, x: Tensor, code: Tensor | None = None) -> Tensor:
        """Apply the network. No layer mixes the items of the batch.

        Parameters
        ----------
        x
            Real (batch, inputs, *size).
        code
            The conditioning code (batch, code), if the network was built with one.

        Returns
        -------
        Tensor
            Real (batch, outputs, *size).
        """
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)  # convolutions are fastest with channels last
        skips = [self.encoders[0](self.head(x), code)]
        for level, down in enumerate(self.downs, 1):
            skips.append(self.encoders[level](down(skips[-1]), code))
        x = skips.pop()
        for level, skip in reversed(list(enumerate(skips))):
            x = skip + nn.functional.interpolate(self.ups[level](x), skip.shape[2:])
            x = self.decoders[level](x, code)
        return self.tail((_raise_activations(x) if self.has_limits else x).relu())


def _compute_gate(logit: Tensor) -> Tensor:
    """Return a sigmoid with a slowly decaying lower tail, as a gate that underflows has zero gradient."""
    return (logit.clamp_min(GATE_LOGIT_FLOOR) - (GATE_LOGIT_FLOOR - logit).relu().log1p()).sigmoid()


def _limit_logits(logits: Tensor) -> Tensor:
    """Bound each item's root mean square, and raise its largest logit to 0, so the gate cannot close."""
    mean_square = reshape_per_item(logits.square().flatten(1).mean(1), logits)
    logits = logits * (1 + mean_square / MAX_RMS_GATE_LOGIT**2).rsqrt()
    return logits - reshape_per_item(logits.flatten(1).amax(1).clamp_max(0), logits)


class GatedUNet(nn.Module):
    """Refines the first of several complex maps: a U-Net mixes in the others, adds a term and gates the sum.

    Radar scenes span many decades, so the U-Net also sees each map's logarithm, and its gate can reach
    the near-zero background that a sum cannot.
    """

    def __init__(self, ndim: int, map_count: int, extra_output_count: int = 0, **unet_options: Any) -> None:
        super().__init__()
        self.sizes = [1, 1, map_count - 1, 2, extra_output_count]
        self.unet = UNet(ndim, 3 * map_count, sum(self.sizes), **unet_options)
        # False in the weights of format 1 checkpoints, which were trained without the limits.
        self.has_gate_limits: Tensor = nn.Buffer(torch.tensor(True))

    def forward(self, x: Tensor, code: Tensor | None = None) -> Tensor:
        x = x.contiguous()
        maps = x.unflatten(1, (-1, 2))
        log_magnitudes = (maps.square().sum(2) + MAGNITUDE_FLOOR**2).log() / 4 + 1.5
        result = self.unet(torch.cat([2 * x, log_magnitudes], 1), code).to(x.dtype).contiguous()
        gate, gain, mixing, offset, extra_outputs = result.split(self.sizes, 1)
        # The factors give each output the range that it needs, so that all learn at one rate.
        refined = (1 + gain) * maps[:, 0] + 4 * (mixing.unsqueeze(2) * maps[:, 1:]).sum(1) + offset / 4
        logits = 4 * gate + 2
        logits = torch.where(self.has_gate_limits, _limit_logits(logits), logits)
        return torch.cat([refined * _compute_gate(logits), 4 * extra_outputs], 1)
