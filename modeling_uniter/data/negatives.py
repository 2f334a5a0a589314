"""Drawing wrong photos and wrong captions."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from .seeding import mix, uniform

NONE = -1
_REDRAWS = 16
LookAlikes = tuple[np.ndarray, np.ndarray]  # some photos in ascending order, and for each the k most like it


class Negatives:
    """Knows every true pair of a table, so that a caption shared by two photos is never a negative for either."""

    def __init__(self, photo_of_row: np.ndarray, caption_of_row: np.ndarray) -> None:
        """Rows with the same caption must have the same number in `caption_of_row`."""
        self.photo_of_row, self.caption_of_row = photo_of_row, caption_of_row
        self.num_photos = np.int64(photo_of_row.max()) + 1
        pairs = np.sort(caption_of_row * self.num_photos + photo_of_row)
        self.true_pairs = pairs[np.append(True, pairs[1:] != pairs[:-1])]
        self.look_alikes: LookAlikes | None = None

    def is_true(self, rows: np.ndarray, photos: np.ndarray) -> np.ndarray:
        pairs = self.caption_of_row[rows] * self.num_photos + photos
        return self.true_pairs[np.searchsorted(self.true_pairs, pairs).clip(max=len(self.true_pairs) - 1)] == pairs

    def wrong_photos(self, rows: np.ndarray, seeds: np.ndarray, hard_rate: float = 0.0) -> np.ndarray:
        """For each row, a photo that its caption does not belong to, or NONE if there is none.

        It is drawn uniformly or, at `hard_rate`, from the look-alikes of the row's own photo.
        """
        drawn = _draw(rows, mix(seeds, 0), int(self.num_photos), self.is_true)
        if self.look_alikes is None or not hard_rate:
            return drawn
        chance, place = uniform(mix(seeds, 2), 0, 2).T
        photos, nearest = self.look_alikes
        found = photos.searchsorted(self.photo_of_row[rows]).clip(max=len(photos) - 1)
        hard = nearest[found, (place * nearest.shape[1]).astype(int)]
        is_hard = (chance < hard_rate) & (photos[found] == self.photo_of_row[rows])
        return np.where(is_hard & ~self.is_true(rows, hard), hard, drawn)

    def rivals(self, rows: np.ndarray, seeds: np.ndarray, count: int) -> np.ndarray:
        """For each row, `count` that have its caption, drawn without repeats as far as there are enough."""
        order, captions = self._by_caption
        first, end = (captions.searchsorted(self.caption_of_row[rows], side)[:, None] for side in ("left", "right"))
        return order[first + ((uniform(seeds, 3, 1) + np.arange(count) / count) % 1 * (end - first)).astype(int)]

    @cached_property
    def _by_caption(self) -> tuple[np.ndarray, np.ndarray]:
        return (order := self.caption_of_row.argsort(kind="stable")), self.caption_of_row[order]

    def wrong_captions(self, rows: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        """For each row, a uniformly drawn row whose caption does not belong to its photo, or NONE."""
        photos = self.photo_of_row[rows]
        return _draw(photos, mix(seeds, 1), len(self.photo_of_row), lambda photo, row: self.is_true(row, photo))


def _draw(
    anchors: np.ndarray, seeds: np.ndarray, choices: int, is_true: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> np.ndarray:
    drawn, pending = np.full(len(anchors), NONE), np.arange(len(anchors))
    for attempt in range(_REDRAWS):
        drawn[pending] = uniform(seeds[pending], attempt, 1)[:, 0] * choices
        if not len(pending := pending[is_true(anchors[pending], drawn[pending])]):
            break
    for place in pending:  # nearly every choice is true for these, so list the others
        allowed = np.flatnonzero(~is_true(anchors[[place]], np.arange(choices)))
        drawn[place] = allowed[int(uniform(seeds[[place]], _REDRAWS, 1)[0, 0] * len(allowed))] if len(allowed) else NONE
    return drawn
