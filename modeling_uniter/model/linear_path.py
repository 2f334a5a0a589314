"""The linear path: two linear maps that put a sentence and a photo's pooled regions in one space."""

from collections.abc import Collection
from typing import Self

import torch
from torch import nn
from torch.nn import functional

from .addition import Addition
from .configuration_uniter import MATCHING_TASKS, UniterConfig
from .embeddings import UniterImageEmbeddings, UniterTextEmbeddings
from .encoder import UniterEncoder, UniterPooler
from .inputs import PhotoInputs, TextInputs
from .losses import direction
from .packing import Embedded, packing_of

# Part of the checkpoint format: the rows of the banks, and how they are read.
BANK_TEXTS, BANK_PHOTOS = 8192, 4096
HUB_TEMPERATURE, HUB_WEIGHT = 0.05, 0.75
WHOLE_AREA = 0.99


class ScoreWeights(Addition):
    """Its entry is all that it has: the weights of the encoder's cosine and the joint score, beside the path's."""

    name = entry = "score_weights"
    tasks = MATCHING_TASKS


class PathPart(Addition):
    entry = "linear_path"
    tasks = MATCHING_TASKS

    @classmethod
    def suits(cls, config: UniterConfig, tasks: Collection[str]) -> bool:
        """In a VQA model, it serves the answer matcher alone."""
        has_matcher = config.entries.get("matcher") == {"answers": config.labels_checksum}
        return super().suits(config, tasks) or (cls.entry in config.entries and "vqa" in tasks and has_matcher)


class SentenceEncoder(PathPart):
    """A copy of the encoder from before training, whose joint objectives make it a worse sentence model."""

    name = "sentences"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.embeddings, self.encoder = UniterTextEmbeddings(config), UniterEncoder(config)
        self.img_embeddings, self.pooler = UniterImageEmbeddings(config, 1), UniterPooler(config)  # stored, never run
        self.eval()

    def train(self, mode: bool = True) -> Self:
        """It has no dropout in either mode."""
        return super().train(False)

    def forward(self, text: TextInputs) -> tuple[torch.Tensor, Embedded]:
        """The last states, B,T,H, and the words as they entered."""
        words = self.embeddings(text)
        packing = packing_of([words])
        return packing.to_slots(self.encoder(packing.join([words]), packing, packing, False, False)[0]), words

    def vectors(self, text: TextInputs) -> torch.Tensor:
        return direction(self(text)[0])

    @staticmethod
    def resized(table: torch.Tensor, rows: int) -> torch.Tensor:
        """A word that it never learnt is the mean of the others, so an adapter need not store it."""
        return torch.cat([table[:rows], table.mean(0).expand(max(rows - len(table), 0), -1)])

    @torch.no_grad()
    def resize_like(self, table: nn.Embedding) -> None:
        rows = self.resized(self.embeddings.word_embeddings.weight, len(table.weight))
        self.embeddings.word_embeddings = nn.Embedding.from_pretrained(rows, padding_idx=table.padding_idx)


class LinearPath(PathPart):
    """The banks hold vectors of training texts and photos, followed by zeros.

    A vector close to much of the other modality's bank is a hub, which would top many queries, so its scores are
    lowered.
    """

    name = "linear_path"

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.feature_size, self.classes = config.region_feature_size, config.entries["linear_path"]["classes"]
        size, pooled = config.hidden_size, 2 * self.feature_size + 3 * self.classes
        self.text_map, self.photo_map = nn.Linear(size, size), nn.Linear(pooled, size)
        self.photo_centre = nn.Parameter(torch.zeros(pooled))
        self.text_bank = nn.Parameter(torch.zeros(BANK_TEXTS, size))
        self.photo_bank = nn.Parameter(torch.zeros(BANK_PHOTOS, size))

    def pool(self, photo: PhotoInputs, class_probs: torch.Tensor | None = None) -> torch.Tensor:
        """B,2D+3C: the whole photo, the mean of its parts by size, and each class's presence, count and area.

        The last three are NaN for a photo without probabilities, for which all zeros stand too.
        """
        assert photo.region_features is not None and photo.region_positions is not None
        real = photo.real()
        features = photo.region_features.float() * real[..., None]
        area = photo.region_positions[..., 6].float().clamp(min=0)
        has_whole = area[:, :1] >= WHOLE_AREA
        whole = torch.where(has_whole, features[:, 0], features.sum(1) / real.sum(1, keepdim=True))
        is_part = torch.cat([~has_whole, real[:, 1:]], 1)
        weights = functional.normalize(area.sqrt() * is_part, p=1)
        pooled = torch.cat([whole, (features * weights[..., None]).sum(1)], 1)
        if class_probs is None or class_probs.shape[2] != self.classes:
            return functional.pad(pooled, (0, 3 * self.classes), value=torch.nan)
        probs = class_probs.float() * is_part[..., None]
        classes = [probs.amax(1).sqrt(), probs.sum(1).log1p(), (probs * area[..., None]).sum(1).sqrt()]
        return torch.cat([pooled, torch.cat(classes, 1).masked_fill(probs.sum((1, 2))[:, None] == 0, torch.nan)], 1)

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
