"""A short path from the embeddings to the answers, for training sets too small to teach the encoder."""

import torch
from torch import nn

from .addition import Addition, Pair
from .configuration_uniter import UniterConfig
from .layers import Standardiser, two_layer_head
from .packing import Embedded

DROPOUT = 0.3


class VqaShortcut(Addition):
    name = entry = "shortcut"
    tasks = ("vqa",)
    is_frozen = False

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size = 2 * config.hidden_size
        self.standardiser = Standardiser(size)
        self.dropout = nn.Dropout(DROPOUT if config.hidden_dropout_prob else 0.0)
        self.answers = two_layer_head(config, size, size, config.num_labels)

    def forward(self, means: torch.Tensor) -> torch.Tensor:
        return self.answers(self.dropout(self.standardiser(means)))

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        return logits + self(modality_means(pair.words, pair.regions))


def modality_means(words: Embedded | None, regions: Embedded | None) -> torch.Tensor:
    """B,2H: the mean word, then the mean region. An absent modality gives zeros."""
    means = [None if part is None else part.mean() for part in (words, regions)]
    absent = torch.zeros_like(next(mean for mean in means if mean is not None))
    return torch.cat([absent if mean is None else mean for mean in means], dim=1)
