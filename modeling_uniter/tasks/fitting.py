"""Fitting small modules to features that are computed once and held in memory."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from transformers import get_linear_schedule_with_warmup


def minimise(
    loss: Callable[[], torch.Tensor], groups: Iterable[Any], steps: int, warmup: int = 0, **adamw: Any
) -> None:
    optimizer = torch.optim.AdamW(groups, fused=True, **adamw)
    schedule = get_linear_schedule_with_warmup(optimizer, warmup, steps)
    with torch.enable_grad():
        for _ in range(steps):
            loss().backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


def drop(values: torch.Tensor, rate: float, generator: torch.Generator) -> torch.Tensor:
    """Dropout from a generator of our own, so that every process fits the same weights."""
    return values * (torch.rand(values.shape, generator=generator) >= rate) / (1 - rate)


def block_scale(centred: torch.Tensor, length: float) -> torch.Tensor:
    """For each column, the one factor that gives the rows this root-mean-square length; 0 if they are all alike."""
    found = float(centred.square().sum(1).mean().sqrt())
    return torch.full(centred.shape[1:], length / found if found > 1e-5 else 0.0)
