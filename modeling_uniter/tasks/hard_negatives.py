"""Wrong photos that look like the right one."""

from typing import Any

import numpy as np
import torch

from ..data.examples import Examples
from .collator import Collator
from .vectors import embed_photos

NEIGHBOURS = 16
POOL = 4096  # photos compared with each other, which keeps the cost linear in the corpus


def nearest_photos(model: Any, collator: Collator, examples: Examples) -> np.ndarray:
    """For each photo, the others that are closest by the model's vectors."""
    vectors = embed_photos(model, collator, examples)
    pools = np.array_split(np.random.default_rng(0).permutation(len(vectors)), len(vectors) // POOL + 1)
    nearest = np.empty((len(vectors), min(NEIGHBOURS, len(vectors) - 1)), np.int32)
    for pool in pools:
        distances = torch.cdist(vectors[pool], vectors[pool]).fill_diagonal_(torch.inf)
        nearest[pool] = pool[distances.topk(nearest.shape[1], largest=False).indices.numpy()]
    return nearest
