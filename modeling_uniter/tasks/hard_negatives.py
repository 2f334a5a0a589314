"""Wrong photos that look like the right one."""

from typing import Any

import numpy as np
import torch

from ..data.examples import Examples
from ..data.negatives import LookAlikes
from .collator import Collator
from .vectors import embed_photos

NEIGHBOURS = 16
POOL = 4096  # photos compared with each other, which keeps the cost linear in the corpus
MOST_PHOTOS = 8 * POOL  # a run must not wait for millions to be embedded


def nearest_photos(model: Any, collator: Collator, examples: Examples) -> LookAlikes:
    """For each photo, or a sample of a large corpus's, the others that are closest by the model's vectors."""
    photos = np.sort(np.random.default_rng(0).permutation(len(examples.keys))[:MOST_PHOTOS])
    vectors = embed_photos(model, collator, examples, photos=photos)
    pools = np.array_split(np.random.default_rng(0).permutation(len(vectors)), len(vectors) // POOL + 1)
    nearest = np.empty((len(vectors), min(NEIGHBOURS, len(vectors) - 1)), np.int32)
    for pool in pools:
        distances = torch.cdist(vectors[pool], vectors[pool]).fill_diagonal_(torch.inf)
        nearest[pool] = pool[distances.topk(nearest.shape[1], largest=False).indices.numpy()]
    return photos, photos[nearest]
