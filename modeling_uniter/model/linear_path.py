"""Two linear maps that put a sentence and a photo's pooled regions in one space."""

import torch
from torch import nn
from torch.nn import functional

from .configuration_uniter import UniterConfig

# Part of the checkpoint format: the rows of the banks, and how they are read.
BANK_TEXTS, BANK_PHOTOS = 8192, 4096
HUB_TEMPERATURE, HUB_WEIGHT = 0.05, 0.75
WHOLE_AREA = 0.99


def pool_regions(
    features: torch.Tensor, positions: torch.Tensor, real: torch.Tensor, class_probs: torch.Tensor | None = None
) -> torch.Tensor:
    """B,2D: the whole photo, and the mean of its parts by size. Classes add B,3C: presence, count and area.

    Those are NaN for a photo whose probabilities are all zero, which stands for having none.
    """
    features, area = features.float() * real[..., None], positions[..., 6].float().clamp(min=0)
    has_whole = area[:, :1] >= WHOLE_AREA
    whole = torch.where(has_whole, features[:, 0], features.sum(1) / real.sum(1, keepdim=True))
    is_part = torch.cat([~has_whole, real[:, 1:]], 1)
    weights = functional.normalize(area.sqrt() * is_part, p=1)
    pooled = [whole, (features * weights[..., None]).sum(1)]
    if class_probs is not None:
        probs = class_probs.float() * is_part[..., None]
        classes = [probs.amax(1).sqrt(), probs.sum(1).log1p(), (probs * area[..., None]).sum(1).sqrt()]
        pooled.append(torch.cat(classes, 1).masked_fill(probs.sum((1, 2))[:, None] == 0, torch.nan))
    return torch.cat(pooled, 1)


class LinearPath(nn.Module):
    """It is fitted before training, and no loss reaches it afterwards.

    The banks hold vectors of training texts and photos, followed by zeros. A vector close to much of the other
    modality's bank is a hub, which would top many queries, so its scores are lowered.
    """

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()
        size, pooled = config.hidden_size, 2 * config.region_feature_size + 3 * config.linear_classes
        self.text_map, self.photo_map = nn.Linear(size, size), nn.Linear(pooled, size)
        self.photo_centre = nn.Parameter(torch.zeros(pooled))
        self.text_bank = nn.Parameter(torch.zeros(BANK_TEXTS, size))
        self.photo_bank = nn.Parameter(torch.zeros(BANK_PHOTOS, size))

    def map_texts(self, sentences: torch.Tensor) -> torch.Tensor:
        return functional.normalize(self.text_map(sentences.to(self.text_bank.dtype)))

    def map_photos(self, pooled: torch.Tensor) -> torch.Tensor:
        """A photo without class probabilities gets the average photo's."""
        centre = self.photo_centre
        return functional.normalize(self.photo_map(torch.where(pooled.isnan(), centre, pooled.to(centre.dtype))))

    # The dot product of these two is the cosine less both hub penalties.
    def text_vectors(self, sentences: torch.Tensor) -> torch.Tensor:
        vectors = self.map_texts(sentences)
        penalty = _hub_penalty(vectors, self.photo_bank)
        return torch.cat([vectors, torch.ones_like(penalty), -penalty], 1)

    def photo_vectors(self, pooled: torch.Tensor) -> torch.Tensor:
        vectors = self.map_photos(pooled)
        penalty = _hub_penalty(vectors, self.text_bank)
        return torch.cat([vectors, -penalty, torch.ones_like(penalty)], 1)


def _hub_penalty(vectors: torch.Tensor, bank: torch.Tensor) -> torch.Tensor:
    return HUB_WEIGHT * HUB_TEMPERATURE * (vectors @ bank.T / HUB_TEMPERATURE).logsumexp(1, keepdim=True)
