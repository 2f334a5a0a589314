"""What the collators share that draw wrong pairs of text and photo."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch

from ..data.examples import Examples
from ..data.negatives import LookAlikes, Negatives
from ..data.tokens import caption_numbers
from ..processing.regions import Regions
from ..runtime.errors import UserError
from .collator import Collator
from .plain_rows import Row
from .running import Inputs, Network
from .vectors import embed_photos

NEIGHBOURS = 16
POOL = 4096  # photos compared with each other, which keeps the cost linear in the corpus
MOST_PHOTOS = 8 * POOL  # a run must not wait for millions to be embedded


@dataclass
class MatchingCollator(Collator):
    """The base of collators that draw wrong pairs. From a dataset's own rows, they draw within the batch.

    Args:
        hard_negative_rate: Under `UniterTrainer`, the chance that a wrong photo is a look-alike of the right one.
    """

    hard_negative_rate: float = field(default=0.0, kw_only=True)

    def from_plain_rows(self, rows: Sequence[Row]) -> Inputs:
        """What the processor made still has to be paired or masked, unless it has its labels."""
        is_unfinished = "region_features" in rows[0] and "labels" not in rows[0]
        return super().from_plain_rows(list(map(_table_row, rows)) if is_unfinished else rows)

    def negatives(self, examples: Examples) -> Negatives:
        return examples.memo(
            ("negatives", self.tokenising),
            lambda: Negatives(examples.photos[:, 0], caption_numbers(self.tokens(examples))),
        )

    def share_draws(self, examples: Examples, other: Self) -> None:
        examples.memo(("negatives", other.tokenising), lambda: self.negatives(examples))

    def require_negatives(self, examples: Examples) -> None:
        negatives = self.negatives(examples)
        if len(negatives.true_pairs) == negatives.num_photos * (negatives.caption_of_row.max() + 1):
            raise UserError(
                f"{examples.where(0)} and on: matching needs mismatched pairs, so at least two photos with different "
                f"captions, and these {len(examples)} examples have none."
            )

    def begin_training(self, model: Network, examples: Examples) -> None:
        if self.hard_negative_rate and len(examples.keys) > 1:
            self.negatives(examples).look_alikes = nearest_photos(model, self, examples)

    def wrong_photos(self, examples: Examples, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        return self.negatives(examples).wrong_photos(rows, seeds, self.hard_negative_rate)

    def pair_inputs(
        self, examples: Examples, rows: np.ndarray, photos: np.ndarray, seeds: np.ndarray | None = None
    ) -> Inputs:
        """The text of each of `rows` with one of `photos`, labelled 1 where they belong together."""
        labels = torch.from_numpy(self.negatives(examples).is_true(rows, photos)).long()
        return self.text_inputs(examples, rows) | self.photo_inputs(examples, photos, seeds) | {"labels": labels}


def _table_row(processed: Row) -> Row:
    def real(name: str, mask: str) -> torch.Tensor:
        values = torch.as_tensor(processed[name])
        return values[torch.as_tensor(processed[mask]).bool()] if mask in processed else values

    features, positions = real("region_features", "region_mask"), real("region_positions", "region_mask")
    probs = real("region_classes", "region_mask") if "region_classes" in processed else None
    regions = Regions(features, positions[:, :4], (1, 1), probs, stored_positions=positions)
    return {"image": regions, "input_ids": real("input_ids", "attention_mask").tolist()}


def nearest_photos(model: Network, collator: Collator, examples: Examples) -> LookAlikes:
    """For each photo, or a sample of a large corpus's, the others that are closest by the model's vectors."""
    photos = np.sort(np.random.default_rng(0).permutation(len(examples.keys))[:MOST_PHOTOS])
    vectors = embed_photos(model, collator, examples, photos=photos)
    pools = np.array_split(np.random.default_rng(0).permutation(len(vectors)), len(vectors) // POOL + 1)
    nearest = np.empty((len(vectors), min(NEIGHBOURS, len(vectors) - 1)), np.int32)
    for pool in pools:
        distances = torch.cdist(vectors[pool], vectors[pool]).fill_diagonal_(torch.inf)
        nearest[pool] = pool[distances.topk(nearest.shape[1], largest=False).indices.numpy()]
    return photos, photos[nearest]
