"""A short path from the embeddings to the answers, for training sets too small to teach the encoder."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .configuration_uniter import UniterConfig
from .task_model import two_layer_head
from .uniter_model import real_slots, word_slots

DROPOUT = 0.3


class Standardiser(nn.Module):
    """Means of embeddings differ little between examples, and are learnt from slowly until that is undone."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.bias = nn.Parameter(torch.zeros(size))

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return values * self.weight + self.bias

    @torch.no_grad()
    def fit(self, values: torch.Tensor) -> None:
        spread = values.std(0, correction=0)
        self.weight.copy_(torch.where(spread > 1e-3, 1 / spread, 1.0))
        self.bias.copy_(-values.mean(0) * self.weight)


class VqaShortcut(nn.Module):
    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        size = 2 * config.hidden_size
        self.standardiser = Standardiser(size)
        self.dropout = nn.Dropout(DROPOUT if config.hidden_dropout_prob else 0.0)
        self.answers = two_layer_head(config, size, size, config.num_labels)

    def forward(self, means: torch.Tensor) -> torch.Tensor:
        return self.answers(self.dropout(self.standardiser(means)))


def modality_means(states: torch.Tensor, inputs: Mapping[str, Any]) -> torch.Tensor:
    """B,T+K,H with zeros at padding to B,2H: the mean word, then the mean region. An absent modality gives zeros."""
    words = word_slots(inputs.get("input_ids"), inputs.get("inputs_embeds"))
    text_slots = 0 if words is None else words.shape[1]
    parts = {"attention_mask": states[:, :text_slots], "region_mask": states[:, text_slots:]}
    counts = {name: real_slots(inputs.get(name), part).sum(1, keepdim=True) for name, part in parts.items()}
    return torch.cat([part.sum(1) / counts[name].clamp(min=1) for name, part in parts.items()], dim=1)
