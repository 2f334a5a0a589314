"""Fitting small modules to features that are computed once and held in memory."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from transformers import get_linear_schedule_with_warmup


def minimise(
    loss: Callable[[], torch.Tensor],
    rates: Sequence[tuple[Sequence[torch.Tensor], float]],
    steps: int,
    weight_decay: float,
    warmup: int = 0,
) -> None:
    """AdamW, with a learning rate for each group of tensors."""
    groups = [{"params": [tensor.requires_grad_() for tensor in tensors], "lr": rate} for tensors, rate in rates]
    optimizer = torch.optim.AdamW(groups, fused=True, weight_decay=weight_decay)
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


def sample(count: int, most: int) -> np.ndarray:
    """The same `most` of so many places, every time."""
    return np.random.default_rng(0).permutation(count)[:most]
