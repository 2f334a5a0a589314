"""A short path from the embeddings to the answers, for training sets too small to teach the encoder."""

import torch
from torch import nn

from .configuration_uniter import UniterConfig
from .packing import Embedded
from .task_model import two_layer_head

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


def modality_means(text: Embedded | None, regions: Embedded | None) -> torch.Tensor:
    """B,2H: the mean word, then the mean region. An absent modality gives zeros."""
    means = [None if part is None else part.mean() for part in (text, regions)]
    absent = torch.zeros_like(next(mean for mean in means if mean is not None))
    return torch.cat([absent if mean is None else mean for mean in means], dim=1)
