"""Drawing batches and wrong pairs by each example's own seed, so that nothing depends on workers or processes."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)

BUCKET_SIZE = 8192
Cursor = dict[str, Any]  # where a stream stands after a batch, as JSON: it goes on from there without being replayed

NONE = -1
_REDRAWS = 16
LookAlikes = tuple[np.ndarray, np.ndarray]  # some photos in ascending order, and for each the k most like it


def mix(seeds: ArrayLike, salt: ArrayLike) -> np.ndarray:
    """New 64-bit seeds, unrelated to the old ones: SplitMix64's output function. The arguments broadcast."""
    state = np.atleast_1d(seeds).astype(np.uint64) + _GOLDEN * (np.atleast_1d(salt).astype(np.uint64) + np.uint64(1))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state ^ (state >> np.uint64(31))


def uniform(seeds: np.ndarray, purpose: int, count: int) -> np.ndarray:
    """len(seeds),count numbers in [0, 1). Column j does not depend on `count`; each `purpose` has its own numbers."""
    return (mix(mix(seeds, purpose)[:, None], np.arange(count)) >> np.uint64(11)) * 2.0**-53


class Batch(NamedTuple):
    indices: np.ndarray
    seeds: np.ndarray  # one for each example, new in each epoch


def cut_by_tokens(lengths: np.ndarray, budget: int) -> list[np.ndarray]:
    """Places in `lengths`, longest first, cut so that each batch's longest length × count is within the budget.

    Nothing is dropped: an example over the budget is a batch of its own.
    """
    order = np.argsort(-lengths, kind="stable")
    batches, start = [], 0
    while start < len(order):
        size = max(budget // max(int(lengths[order[start]]), 1), 1)
        batches.append(order[start : start + size])
        start += size
    return batches


def count_batches(examples_of_length: np.ndarray, budget: int) -> int:
    """How many batches `cut_by_tokens` makes, given how many examples have each length."""
    batches = room = 0
    for length in np.flatnonzero(examples_of_length)[::-1].tolist():
        size, left = max(budget // max(length, 1), 1), int(examples_of_length[length]) - room
        added = max(-(-left // size), 0)
        batches, room = batches + added, added * size - left
    return batches


class _Epoch:
    def __init__(self, size: int, seed: int, number: int) -> None:
        self.rng, self.seed = np.random.default_rng([seed, number]), mix(seed, number)
        self.order = np.arange(size, dtype=np.int32)
        self.rng.shuffle(self.order)

    def part(self, start: int, count: int) -> Batch:
        indices = self.order[start : start + count].astype(np.int64)
        return Batch(indices, mix(self.seed, indices))


def token_batches(
    size: int, lengths: Callable[[Batch], np.ndarray], budget: int, seed: int, after: Cursor | None = None
) -> Iterator[tuple[Batch, Cursor]]:
    """Endless batches of similar lengths. `lengths` sees the seeds, so it can count the negatives that they draw."""
    resumed = after or {}
    for number in count(resumed.get("epoch", 0)):
        epoch = _Epoch(size, seed, number)
        epoch.rng.bit_generator.state = resumed.get("rng", epoch.rng.bit_generator.state)
        for start in range(resumed.get("start", 0), size, BUCKET_SIZE):
            bucket, cursor = epoch.part(start, BUCKET_SIZE), {"epoch": number, "start": start}
            batches, state = cut_by_tokens(lengths(bucket), budget), epoch.rng.bit_generator.state
            skipped, resumed = resumed.get("taken", 0), {}
            for taken, place in enumerate(epoch.rng.permutation(len(batches))[skipped:], skipped + 1):
                yield Batch(*(part[batches[place]] for part in bucket)), cursor | {"rng": state, "taken": taken}
        resumed = {}


def fixed_batches(size: int, batch_size: int, seed: int, after: Cursor | None = None) -> Iterator[tuple[Batch, Cursor]]:
    """Endless batches of exactly `batch_size` examples; one may span two epochs."""
    start, parts, missing = (after or {}).get("start", 0), [], batch_size
    for number in count((after or {}).get("epoch", 0)):
        epoch = _Epoch(size, seed, number)
        while start < size:
            parts.append(epoch.part(start, missing))
            start, missing = start + len(parts[-1].indices), missing - len(parts[-1].indices)
            if not missing:
                yield join_batches(parts), {"epoch": number, "start": start}
                parts, missing = [], batch_size
        start = 0


def join_batches(batches: list[Batch]) -> Batch:
    return Batch(*map(np.concatenate, zip(*batches, strict=True)))


def regroup(batches: list[Batch], count: int) -> list[Batch]:
    """The same examples as `count` batches. Some are empty if there are fewer examples than that."""
    if len(batches) == count:
        return batches
    indices, seeds = (np.array_split(part, count) for part in join_batches(batches))
    return [Batch(*parts) for parts in zip(indices, seeds, strict=True)]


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
