"""Choosing the photos to validate on, where an example may link two of them."""

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee


def photos_to_set_aside(photos: np.ndarray, count: int, fraction: float, seed: int) -> np.ndarray:
    """A mask over `count` photos. `photos` has each example's; linked ones stay together unless they are too many."""
    links = csr_array((np.ones(len(photos)), (photos[:, 0], photos[:, -1])), shape=(count, count))
    groups, group_of_photo = connected_components(links, directed=False)
    turn = np.random.default_rng(seed).permutation(groups)[group_of_photo]
    # Within a group, linked photos come close together, so that a cut through it separates few examples.
    order = np.lexsort((np.argsort(reverse_cuthill_mckee(links)), turn))
    wanted = min(max(round(fraction * count), 2 if photos.shape[1] > 1 else 1), count - 1)
    last = turn[order[wanted - 1]]
    for size in (int((turn <= last).sum()), int((turn < last).sum())):  # the nearest cuts between groups
        if wanted / 2 <= size <= min(2 * wanted, count - 1):
            wanted = size
            break
    return np.isin(np.arange(count), order[:wanted])
