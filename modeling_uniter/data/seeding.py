"""Random numbers that are a function of an example's seed, so they do not depend on batches, workers or ranks."""

import numpy as np
from numpy.typing import ArrayLike

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def mix(seeds: ArrayLike, salt: ArrayLike) -> np.ndarray:
    """New 64-bit seeds, unrelated to the old ones: SplitMix64's output function. The arguments broadcast."""
    state = np.atleast_1d(seeds).astype(np.uint64) + _GOLDEN * (np.atleast_1d(salt).astype(np.uint64) + np.uint64(1))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state ^ (state >> np.uint64(31))


def uniform(seeds: np.ndarray, purpose: int, count: int) -> np.ndarray:
    """len(seeds),count numbers in [0, 1). Column j does not depend on `count`; each `purpose` has its own numbers."""
    return (mix(mix(seeds, purpose)[:, None], np.arange(count)) >> np.uint64(11)) * 2.0**-53
