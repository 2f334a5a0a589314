"""Losses that several heads share. All are computed in float32."""

import torch
from torch.nn import functional

from .configuration_uniter import UniterConfig

IGNORED = -100
PADDING_SCORE = -10000.0
CONTRASTIVE_TEMPERATURE = 0.05


def mean_or_zero(values: torch.Tensor) -> torch.Tensor:
    """The mean, except that nothing to learn from gives a loss of 0 instead of NaN."""
    return values.sum() / max(values.numel(), 1)


def softmax_loss(logits: torch.Tensor, labels: torch.Tensor, config: UniterConfig) -> torch.Tensor:
    return functional.cross_entropy(logits.float(), labels, label_smoothing=config.label_smoothing)


def sigmoid_loss(logits: torch.Tensor, targets: torch.Tensor, config: UniterConfig) -> torch.Tensor:
    """Summed over the labels, and averaged over the batch."""
    targets = targets.float().lerp(targets.float().mean(1, keepdim=True), config.label_smoothing)
    return functional.binary_cross_entropy_with_logits(logits.float(), targets, reduction="sum") / len(logits)


def with_label_offsets(logits: torch.Tensor, config: UniterConfig) -> torch.Tensor:
    """For a training loss, which then supplies some of each label's prior. They do not outlive a change of labels."""
    offsets = config.label_offsets or ()
    return logits + logits.new_tensor(offsets) if len(offsets) == logits.shape[1] else logits


def classification_loss(logits: torch.Tensor, labels: torch.Tensor, config: UniterConfig) -> torch.Tensor:
    """The loss of `config.problem_type`. Unset, that follows from the shapes, as in BERT."""
    problem, width = config.problem_type, logits.shape[1]
    if problem == "regression" or (problem is None and width == 1):
        return functional.mse_loss(logits.float(), labels.float().view_as(logits))
    if problem == "multi_label_classification" or width == 1 or (problem is None and labels.shape == logits.shape):
        return sigmoid_loss(logits, labels.view_as(logits), config) / width
    return softmax_loss(logits, labels if labels.shape == logits.shape else labels.long().flatten(), config)


def contrastive_loss(logits: torch.Tensor, matches: torch.Tensor) -> torch.Tensor:
    """InfoNCE in both directions over texts × photos. A batch's other true pairs do not count as rivals."""
    own = torch.arange(len(logits), device=logits.device)
    logits = logits.float().masked_fill(matches.bool() & (own[:, None] != own), -torch.inf)
    return (functional.cross_entropy(logits, own) + functional.cross_entropy(logits.T, own)) / 2


def log_odds(logits: torch.Tensor) -> torch.Tensor:
    """A softmax's logits as sigmoids'. For a likely answer, 1 − p would round badly, so the others are summed."""
    shares = logits.log_softmax(1)
    is_likely = shares.exp() > 0.75
    others = shares.masked_fill(is_likely, -1e4).logsumexp(1, keepdim=True)
    return shares - torch.where(is_likely, others, torch.log1p(-shares.exp().clamp(max=0.75)))


def direction(states: torch.Tensor) -> torch.Tensor:
    """B,slots,H to B,H of unit length. Padding's states are zero, so the sum points where the mean does."""
    return functional.normalize(states.float().sum(1))
