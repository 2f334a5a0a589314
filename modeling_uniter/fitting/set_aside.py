"""Photos that training leaves alone for a while, so that scores can be weighed on them."""

import zlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.examples import Examples

ASIDE_SHARE, FEWEST_ASIDE, MOST_ASIDE = 0.1, 8, 256
FEWEST_PHOTOS = 4 * FEWEST_ASIDE


def photos_to_set_aside(examples: Examples) -> list[str]:
    """Chosen by their keys alone, so that a later run on the same photos sets the same ones aside."""
    if len(examples.keys) < FEWEST_PHOTOS:
        return []
    count = min(max(round(ASIDE_SHARE * len(examples.keys)), FEWEST_ASIDE), MOST_ASIDE)
    hashes = np.fromiter((zlib.crc32(key.as_buffer()) for key in examples.keys), np.uint32)
    return examples.keys.take(hashes.argsort(kind="stable")[:count]).to_pylist()


def set_aside(corpora: Sequence[Examples], keys: Sequence[str]) -> tuple[list[Examples], Examples | None]:
    """Each corpus without these photos, and the first one's examples of them if it has enough to weigh on."""
    if not keys:
        return list(corpora), None
    are_aside = [np.asarray(pc.is_in(examples.keys, pa.array(keys))) for examples in corpora]
    if are_aside[0].sum() < FEWEST_ASIDE // 2 or are_aside[0].all():
        return list(corpora), None
    masks = [photos[examples.photos[:, 0]] for examples, photos in zip(corpora, are_aside, strict=True)]
    kept = [
        examples.select(np.flatnonzero(~mask)) if mask.any() and not mask.all() else examples
        for examples, mask in zip(corpora, masks, strict=True)
    ]
    return kept, corpora[0].select(np.flatnonzero(masks[0]))
