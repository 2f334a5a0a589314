"""Choosing the photos to validate on, where an example may link two of them."""

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from ..runtime.errors import UserError
from .seeding import mix


def photos_aside(
    photos: Sequence[np.ndarray], fraction: float, seed: int = 0, by_appearance: bool = False
) -> list[np.ndarray]:
    """Which to set aside, given for each corpus the N,photos of an example hashes of its photos.

    The choice follows from the hashes alone, so copies share a side and the order of rows does not matter. Runs of
    format 1 chose `by_appearance`: among photos numbered as the tables first name them.
    """
    if not 0 < fraction < 1:
        raise UserError(f"The share of photos to set aside must be between 0 and 1, not {fraction}.")
    united = np.concatenate(photos)
    distinct, numbers = np.unique(united if by_appearance else mix(united, seed), return_inverse=True)
    numbers = numbers.reshape(united.shape)
    if by_appearance and united.shape[1] == 1:
        numbers = np.random.default_rng(seed).permutation(len(distinct))[numbers]
    aside = _choose(numbers, len(distinct), fraction, seed)[numbers]
    return np.split(aside, np.cumsum(list(map(len, photos)))[:-1])


def _choose(photos: np.ndarray, count: int, fraction: float, seed: int) -> np.ndarray:
    """A mask over `count` photos. `photos` has each example's; linked ones stay together unless they are too many."""
    wanted = min(max(round(fraction * count), 2 if photos.shape[1] > 1 else 1), count - 1)
    if photos.shape[1] == 1:  # no links, so no graph of millions
        return np.arange(count) < wanted
    links = csr_array((np.ones(len(photos)), (photos[:, 0], photos[:, -1])), shape=(count, count))
    groups, group_of_photo = connected_components(links, directed=False)
    turn = np.random.default_rng(seed).permutation(groups)[group_of_photo]
    # Within a group, linked photos come close together, so that a cut through it separates few examples.
    order = np.lexsort((np.argsort(reverse_cuthill_mckee(links)), turn))
    last = turn[order[wanted - 1]]
    for size in (int((turn <= last).sum()), int((turn < last).sum())):  # the nearest cuts between groups
        if wanted / 2 <= size <= min(2 * wanted, count - 1):
            wanted = size
            break
    return np.isin(np.arange(count), order[:wanted])
