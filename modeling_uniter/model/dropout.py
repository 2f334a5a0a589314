"""Dropout that is cheap on a CPU, where PyTorch's own draws a number for each value and keeps a float mask."""

import torch
from torch import nn

LEVELS = 2**16  # one 64-bit draw decides four values, so the rate is rounded to this many levels


def dropout(values: torch.Tensor, rate: float, residual: torch.Tensor | None = None) -> torch.Tensor:
    """`values` with a share `rate` zeroed and the rest scaled up, plus `residual`."""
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
