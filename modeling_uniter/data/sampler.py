"""Cutting examples into batches, by count or by a budget of tokens."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from .seeding import mix

BUCKET_SIZE = 8192
Cursor = dict[str, Any]  # where a stream stands after a batch, as JSON: it goes on from there without being replayed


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
