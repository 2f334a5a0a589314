"""How far a student's logits are from a teacher's. The temperature's square keeps the gradient's size."""

import torch
from torch.nn import functional

from ..model.losses import mean_or_zero


def softmax_divergence(student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
    """The mean over rows of the KL divergence, where one column is right."""
    ours, theirs = ((logits / temperature).log_softmax(1) for logits in (student, teacher))
    return temperature**2 * mean_or_zero(functional.kl_div(ours, theirs, reduction="none", log_target=True).sum(1))


def sigmoid_divergence(student: torch.Tensor, teacher: torch.Tensor, temperature: float) -> torch.Tensor:
    """The same, summed over columns that are each right or wrong on their own."""
    against_zero = (functional.pad(logits.reshape(-1, 1), (1, 0)) for logits in (student, teacher))
    return softmax_divergence(next(against_zero), next(against_zero), temperature) * student.shape[1]
