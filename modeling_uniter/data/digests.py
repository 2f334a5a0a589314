"""Hashes that tell whether two runs have the same data. They do not depend on how Arrow lays it out."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from ..runtime.identity import digest
from .sampling import mix

if TYPE_CHECKING:
    from ..processing.regions import Regions

DIGITS = 32  # of every digest here
_ROWS_AT_ONCE = 1 << 15


def photo_digest(content: bytes, boxes: object = None) -> str:
    """Of a photo's file, and of the boxes given for it."""
    return hashlib.sha256(content + repr(boxes).encode()).hexdigest()[:DIGITS]


def joined_digest(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:DIGITS]


def copy_digest(regions: "Regions") -> str:
    """The fingerprint of a photo that an index copied from another source."""
    return joined_digest(*(part.float().numpy(force=True).tobytes() for part in (regions.features, regions.boxes)))


def regions_digest(regions: "Regions") -> str:
    return digest(*(part.float().numpy(force=True) for part in (regions.features, regions.boxes)))


def stored_digest(regions: "Regions") -> str:
    """The same before and after a store has rounded the features."""
    return digest(*(part.float().numpy(force=True) for part in (regions.features.half(), regions.boxes)))


def table_digest(table: pa.Table) -> str:
    """A column without any value does not count, so a task may gain optional columns."""
    hashes: dict[str, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
    for name, column in zip(table.column_names, table.columns, strict=True):
        for chunk in column.chunks if column.null_count < len(column) else []:
            for role, values in _plain_arrays(chunk, name):
                hashes[role].update(np.ascontiguousarray(values).view(np.uint8).data)
    return digest(sorted((role, content.hexdigest()) for role, content in hashes.items()))


def _plain_arrays(array: pa.Array, role: str) -> Iterator[tuple[str, np.ndarray]]:
    yield f"{role}?", array.is_valid().to_numpy(zero_copy_only=False)
    array = array.drop_null()
    if pa.types.is_map(array.type):
        array = array.cast(pa.list_(pa.struct([array.type.key_field, array.type.item_field])))
    if pa.types.is_struct(array.type):
        for field, values in zip(array.type, array.flatten(), strict=True):
            yield from _plain_arrays(values, f"{role}.{field.name}")
    elif pa.types.is_list(array.type):
        yield f"{role}#", pc.list_value_length(array).to_numpy()
        yield from _plain_arrays(array.flatten(), f"{role}[]")
    elif pa.types.is_string(array.type):
        yield from zip((f"{role}#", role), _ragged(array), strict=True)
    else:
        yield role, array.to_numpy(zero_copy_only=False)


def _ragged(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The lengths of texts or of lists of numbers, and all their bytes or numbers."""
    if pa.types.is_list(array.type):
        return pc.list_value_length(array).fill_null(0).to_numpy(), array.flatten().to_numpy()
    if not len(array):
        return np.empty(0, np.int32), np.empty(0, np.uint8)
    _, offsets, content = array.buffers()
    bounds = np.frombuffer(offsets, np.int32)[array.offset : array.offset + len(array) + 1]
    return np.diff(bounds), np.frombuffer(content or b"", np.uint8)[bounds[0] : bounds[-1]]


def cell_hashes(column: pa.ChunkedArray) -> np.ndarray:
    """64 bits for each text or list of numbers: the sum of its values, each times a random factor for its place."""
    hashes, done = np.empty(len(column), np.uint64), 0
    for batch in pa.table([column], ["cells"]).to_batches(_ROWS_AT_ONCE):
        lengths, values = _ragged(batch["cells"])
        ends = lengths.cumsum()
        factors = mix(0, np.arange(lengths.max(initial=0)))[np.arange(len(values)) - (ends - lengths).repeat(lengths)]
        sums = np.concatenate([np.zeros(1, np.uint64), (factors * (values.astype(np.uint64) + 1)).cumsum()])
        hashes[done : done + len(batch)] = sums[ends] - sums[ends - lengths]
        done += len(batch)
    return hashes
