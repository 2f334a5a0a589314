"""Retrieval in two stages: the vectors' best candidates, re-ranked with the joint model's score."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from ..data.examples import Examples
from .collator import Collator
from .recall import recalls
from .vectors import score_pairs

DEPTH = 16  # candidates of a query that the joint model scores


@dataclass
class Shortlists:
    """Each pair of tensors is for texts as queries (texts × DEPTH), then for photos (photos × DEPTH)."""

    similarities: torch.Tensor  # texts × photos
    candidates: list[torch.Tensor]
    joint: list[torch.Tensor]

    @classmethod
    def score(cls, model: Any, collator: Collator, examples: Examples, similarities: torch.Tensor, tokens: int) -> Self:
        candidates = [side.topk(min(DEPTH, side.shape[1])).indices for side in (similarities, similarities.T)]
        texts, photos = (torch.arange(count)[:, None] for count in similarities.shape)
        pairs = [texts * len(photos) + candidates[0], candidates[1] * len(photos) + photos]
        needed = torch.cat([side.flatten() for side in pairs]).unique()  # the two directions share many
        rows, columns = np.divmod(needed.numpy(), len(photos))
        scores = score_pairs(model, collator, examples, rows, columns, tokens)
        return cls(similarities, candidates, [scores[torch.searchsorted(needed, side)] for side in pairs])

    def recalls(self, weight: float, image_of_text: np.ndarray) -> dict[str, float]:
        sides = []
        for side, top, joint in zip((self.similarities, self.similarities.T), self.candidates, self.joint, strict=True):
            # Lifted by a query's own lowest joint score, so that every candidate stays above the rest.
            lift = weight * (joint - joint.amin(1, keepdim=True))
            sides.append(side.scatter_add(1, top, lift).numpy())
        return recalls(sides[0], image_of_text, sides[1].T)
