"""Small pieces that the encoder, the heads and the additions share."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

from .configuration_uniter import UniterConfig

LEVELS = 2**16  # one 64-bit draw decides four values, so dropout's rate is rounded to this many levels


def dropout(values: torch.Tensor, rate: float, residual: torch.Tensor | None = None) -> torch.Tensor:
    """Dropout plus `residual`. On a CPU, PyTorch's own draws a number for each value and keeps a float mask."""
    dropped = round(rate * LEVELS)
    if not 0 < dropped < LEVELS or values.device.type != "cpu" or torch.compiler.is_compiling():
        values = nn.functional.dropout(values, rate) if rate else values
        return values if residual is None else values + residual
    draws = torch.empty((values.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    kept = draws.view(torch.int16)[: values.numel()].view(values.shape).ge(dropped - LEVELS // 2).view(torch.uint8)
    start = values.new_zeros(()) if residual is None else residual
    return torch.addcmul(start, values, kept, value=LEVELS / (LEVELS - dropped))


class Dropout(nn.Dropout):
    def forward(self, values: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        return dropout(values, self.p if self.training else 0.0, residual)


class Standardiser(nn.Module):
    """Means of embeddings differ little between examples, and are learnt from slowly until that is undone."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values * self.weight + self.bias

    @torch.no_grad()
    def fit(self, centre: torch.Tensor, scale: torch.Tensor) -> None:
        self.weight.copy_(scale)
        self.bias.copy_(-centre * scale)


def two_layer_head(
    config: UniterConfig, inputs: int, hidden: int, outputs: int, activation: type[nn.Module] = nn.GELU
) -> nn.Sequential:
    norm = nn.LayerNorm(hidden, eps=config.layer_norm_eps)
    return nn.Sequential(nn.Linear(inputs, hidden), activation(), norm, nn.Linear(hidden, outputs))


def without_autocast(like: torch.Tensor) -> AbstractContextManager[object]:
    """For scores that are ranked: in half precision, they would tie."""
    kind = like.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


def reaching(values: torch.Tensor, modules: Iterable[nn.Module]) -> torch.Tensor:
    """`values`, made to give these modules' weights a gradient of zero."""
    weights = (weight for module in modules for weight in module.parameters() if weight.requires_grad)
    return values + sum(weight[:0].sum().to(values) for weight in weights)
