"""Recall in both directions from a text × image score matrix."""

import numpy as np

from ..runtime.errors import UserError

RANKS = (1, 5, 10)
RECALL_NAMES = [*(f"{side}_r{rank}" for side in ("image", "text") for rank in RANKS), "mean_recall"]


def recalls(scores: np.ndarray, image_of_text: np.ndarray, for_images: np.ndarray | None = None) -> dict[str, float]:
    """`image_r*`: texts whose image is in their top k. `text_r*`: images with one of their texts in their top k.

    `for_images` replaces `scores` where images are the queries.
    """
    for_images = scores if for_images is None else for_images
    if not (np.isfinite(scores).all() and np.isfinite(for_images).all()):
        raise UserError("Some retrieval scores are NaN or infinite: the model has diverged.")
    own = for_images[np.arange(len(scores)), image_of_text]
    image_ranks = np.array([_rank(row, image) for row, image in zip(scores, image_of_text, strict=True)])
    order = np.lexsort((-own, image_of_text))  # by image, its best text first
    images, firsts = np.unique(image_of_text[order], return_index=True)
    text_ranks = np.array(
        [_rank(for_images[:, image], text) for image, text in zip(images, order[firsts], strict=True)]
    )
    figures = [100 * float((ranks < rank).mean()) for ranks in (image_ranks, text_ranks) for rank in RANKS]
    return dict(zip(RECALL_NAMES, [*figures, float(np.mean(figures))], strict=True))


def _rank(scores: np.ndarray, place: int) -> int:
    """Ties go to the lower index, so equal scores give chance and not a perfect result."""
    return int((scores > scores[place]).sum() + (scores[:place] == scores[place]).sum())
