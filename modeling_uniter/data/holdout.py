"""Choosing the photos to validate on, where an example may link two of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components, reverse_cuthill_mckee

from ..runtime.errors import UserError


def held_out_photos(corpora: Sequence[Any], fraction: float, seed: int = 0) -> list[np.ndarray]:
    """For each `Examples`, a mask like its `photos`. A photo that corpora share is set aside in all of them or none."""
    if not 0 < fraction < 1:
        raise UserError(f"The share of photos to set aside must be between 0 and 1, not {fraction}.")
    united = pa.concat_arrays([corpus.keys for corpus in corpora]).dictionary_encode()
    places = np.split(united.indices.to_numpy(), np.cumsum([len(corpus.keys) for corpus in corpora])[:-1])
    photos = [its_places[corpus.photos] for its_places, corpus in zip(places, corpora, strict=True)]
    aside = _choose(np.concatenate(photos), len(united.dictionary), fraction, seed)
    return [aside[its_photos] for its_photos in photos]


def _choose(photos: np.ndarray, count: int, fraction: float, seed: int) -> np.ndarray:
    """A mask over `count` photos. `photos` has each example's; linked ones stay together unless they are too many."""
    wanted = min(max(round(fraction * count), 2 if photos.shape[1] > 1 else 1), count - 1)
    if photos.shape[1] == 1:  # no links, so no graph of millions
        return np.random.default_rng(seed).permutation(count) < wanted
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
