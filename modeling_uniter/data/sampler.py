"""Cutting examples into batches, by count or by a budget of tokens."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

import numpy as np

from .seeding import mix

BUCKET_SIZE = 8192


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


def _epochs(size: int, seed: int) -> Iterator[tuple[Batch, np.random.Generator]]:
    for epoch in count():
        rng = np.random.default_rng([seed, epoch])
        order = rng.permutation(size)
        yield Batch(order, mix(mix(seed, epoch), order)), rng


def token_batches(size: int, lengths: Callable[[Batch], np.ndarray], budget: int, seed: int) -> Iterator[Batch]:
    """Endless batches of similar lengths. `lengths` sees the seeds, so it can count the negatives that they draw."""
    for epoch, rng in _epochs(size, seed):
        for start in range(0, size, BUCKET_SIZE):
            bucket = Batch(*(part[start : start + BUCKET_SIZE] for part in epoch))
            batches = cut_by_tokens(lengths(bucket), budget)
            for place in rng.permutation(len(batches)):
                yield Batch(*(part[batches[place]] for part in bucket))


def fixed_batches(size: int, batch_size: int, seed: int) -> Iterator[Batch]:
    """Endless batches of exactly `batch_size` examples; one may span two epochs."""
    left = Batch(np.empty(0, np.int64), np.empty(0, np.uint64))
    for epoch, _ in _epochs(size, seed):
        left = join_batches([left, epoch])
        while len(left.indices) >= batch_size:
            yield Batch(*(part[:batch_size] for part in left))
            left = Batch(*(part[batch_size:] for part in left))


def join_batches(batches: list[Batch]) -> Batch:
    return Batch(*map(np.concatenate, zip(*batches, strict=True)))


def regroup(batches: list[Batch], count: int) -> list[Batch]:
    """The same examples as `count` batches. Some are empty if there are fewer examples than that."""
    if len(batches) == count:
        return batches
    indices, seeds = (np.array_split(part, count) for part in join_batches(batches))
    return [Batch(*parts) for parts in zip(indices, seeds, strict=True)]
