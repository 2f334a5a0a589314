"""Each query's best candidates in a whole table of texts and photos, and their recall.

Only each query's best candidates are kept, so memory grows with the texts plus the photos, not with their product.
Ties go to the lower index, so equal scores give chance and not a perfect result.
"""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple, Self

import numpy as np
import torch

from ..model.shortlist import Reranking
from ..runtime.errors import UserError

DEPTH = 16  # candidates of a query that are kept, and that the joint model re-ranks
RANKS = (1, 5, 10)
RECALL_NAMES = [*(f"{side}_r{rank}" for side in ("image", "text") for rank in RANKS), "mean_recall"]
BLOCK_SCORES = 1 << 22


def similarities(texts: torch.Tensor, photos: torch.Tensor) -> torch.Tensor:
    """Texts × photos, in float32 even under autocast: half precision would create ties."""
    with torch.autocast(texts.device.type, enabled=False):
        return texts.float() @ photos.float().T


class Candidates(NamedTuple):
    """Queries × at most DEPTH. Those with equal scores are in the order of their indices."""

    places: torch.Tensor
    scores: torch.Tensor

    @classmethod
    def best_of(cls, scores: torch.Tensor, places: torch.Tensor) -> Self:
        """`places` gives each column's index, in ascending order."""
        if not scores.isfinite().all():
            raise UserError("Some retrieval scores are NaN or infinite: the model has diverged.")
        count = min(DEPTH, scores.shape[1])
        lowest = scores.topk(count).values[:, -1:]
        above, tied = scores > lowest, scores == lowest
        chosen = above | (tied & (tied.cumsum(1, dtype=torch.int32) <= count - above.sum(1, keepdim=True)))
        return cls(places.expand_as(scores)[chosen].view(-1, count), scores[chosen].view(-1, count))

    def merged(self, other: Self) -> Self:
        places, order = torch.cat([self.places, other.places], 1).sort(1)
        return self.best_of(torch.cat([self.scores, other.scores], 1).gather(1, order), places)

    def best_first(self) -> np.ndarray:
        return self.places.gather(1, self.scores.argsort(dim=1, descending=True, stable=True)).numpy()


class Shortlists(NamedTuple):
    """Each text's best photos, and the best texts of each of `photos`."""

    for_texts: Candidates
    for_photos: Candidates
    photos: torch.Tensor

    @classmethod
    def of_scores(cls, scores: torch.Tensor, photos: torch.Tensor | None = None) -> Self:
        """From texts × photos. `photos` gives the columns' indices, if these are only some of them."""
        photos = torch.arange(scores.shape[1]) if photos is None else photos
        for_photos = Candidates.best_of(scores.T.contiguous(), torch.arange(len(scores)))
        return cls(Candidates.best_of(scores, photos), for_photos, photos)

    @classmethod
    def of_vectors(cls, texts: torch.Tensor, photos: torch.Tensor) -> Self:
        blocks = torch.arange(len(photos)).split(max(BLOCK_SCORES // len(texts), DEPTH))
        return cls.joined(cls.of_scores(similarities(texts, photos[block]), block) for block in blocks)

    @classmethod
    def joined(cls, parts: Iterable[Self]) -> Self:
        """From the shortlists of the same texts over different photos."""

        def join(first: Self, second: Self) -> Self:
            for_photos = Candidates(*map(torch.cat, zip(first.for_photos, second.for_photos, strict=True)))
            return cls(first.for_texts.merged(second.for_texts), for_photos, torch.cat([first.photos, second.photos]))

        return reduce(join, parts)

    def pairs(self) -> torch.Tensor:
        """N,2: the text and the photo of every candidate, first those for texts and then those for photos."""
        texts = torch.arange(len(self.for_texts.places))
        sides = ((texts[:, None], self.for_texts.places), (self.for_photos.places, self.photos[:, None]))
        return torch.cat([torch.stack(torch.broadcast_tensors(*side), 2).view(-1, 2) for side in sides])

    def with_scores(self, scores: torch.Tensor) -> Self:
        """The same candidates, with another score for each of `pairs()`."""
        sides = (self.for_texts.places, self.for_photos.places)
        parts = scores.split([places.numel() for places in sides])
        for_texts, for_photos = (Candidates(p, part.view_as(p)) for p, part in zip(sides, parts, strict=True))
        return type(self)(for_texts, for_photos, self.photos)

    def reranked(self, joint: Self, reranking: Reranking) -> Self:
        """`joint` has the joint model's scores of the same candidates."""
        sides = ((self.for_texts, joint.for_texts), (self.for_photos, joint.for_photos))
        return self.with_scores(torch.cat([reranking(own.scores, its.scores).flatten() for own, its in sides]))

    def finds(self, photo_of_text: np.ndarray) -> dict[str, np.ndarray]:
        """For each text, whether its photo is in its top k (`image_r*`), and its photo has one of its texts in its own.

        The second counts once for each photo, at its first text, and is NaN at the others.
        """
        photos, first_texts = np.unique(photo_of_text, return_index=True)
        finds_photo = self.for_texts.best_first() == photo_of_text[:, None]
        order = self.photos.numpy().argsort()
        rows = order[self.photos.numpy().searchsorted(photos, sorter=order)]
        finds_text = photo_of_text[self.for_photos.best_first()[rows]] == photos[:, None]
        finds = {f"image_r{rank}": finds_photo[:, :rank].any(1).astype(float) for rank in RANKS}
        for rank in RANKS:
            finds[f"text_r{rank}"] = np.full(len(photo_of_text), np.nan)
            finds[f"text_r{rank}"][first_texts] = finds_text[:, :rank].any(1)
        return finds

    def recalls(self, photo_of_text: np.ndarray) -> dict[str, float]:
        return with_mean({name: 100 * float(np.nanmean(found)) for name, found in self.finds(photo_of_text).items()})


def with_mean(figures: dict[str, float]) -> dict[str, float]:
    return figures | {"mean_recall": float(np.mean(list(figures.values())))}


def recalls(scores: np.ndarray | torch.Tensor, photo_of_text: np.ndarray) -> dict[str, float]:
    """Those of a whole texts × photos matrix."""
    return Shortlists.of_scores(torch.as_tensor(scores)).recalls(photo_of_text)
