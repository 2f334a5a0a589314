"""Arrow tables that stay on disk, memory-mapped, however many rows they have."""

import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
from filelock import FileLock
from huggingface_hub import cached_assets_path
from numpy.typing import ArrayLike

from ..runtime.errors import UserError
from ..runtime.files import flush_to_disk

MOST_BYTES_IN_MEMORY = 32 << 20
CACHE_VERSION = "2"  # raise it when a cell, or a text, comes to be read otherwise
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"  # without it, Arrow would take a file cut between batches as whole


def damaged(path: object, cause: object) -> UserError:
    return UserError(f"{path} is missing, truncated or damaged ({cause}). Copy it, or make it again.")


def map_file(path: Path) -> pa.Buffer:
    try:
        with pa.memory_map(str(path)) as file:
            return file.read_buffer()
    except OSError as error:
        raise damaged(path, error) from error


def read_stream(content: pa.Buffer, path: object) -> pa.Table:
    if content[-len(_END_OF_STREAM) :].to_pybytes() != _END_OF_STREAM:
        raise damaged(path, "it ends early")
    try:
        table = pa.ipc.open_stream(content).read_all()
        table.validate(full=True)  # Arrow would follow a damaged offset out of the file
    except (pa.ArrowException, OSError, ValueError) as error:
        raise damaged(path, error) from error
    return table


def read_shard(path: Path) -> pa.Table:
    return read_stream(map_file(path), path)


def _write(batches: Iterable[pa.RecordBatch], schema: pa.Schema, file: IO[bytes]) -> None:
    with pa.ipc.new_stream(file, schema) as stream:
        for batch in batches:
            stream.write_batch(batch)


def _cache_folder() -> Path:
    return cached_assets_path("modeling_uniter", "tables", CACHE_VERSION)


def collect(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    """A table in memory or, once it outgrows that, in a file that disappears with it."""
    batches, first, size = iter(batches), [], 0
    for batch in batches:
        first.append(batch)
        if (size := size + batch.nbytes) > MOST_BYTES_IN_MEMORY:
            with tempfile.TemporaryFile(dir=_cache_folder(), prefix=".") as file:
                _write(chain(first, batches), schema, file)
                file.flush()
                return read_stream(pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), file.name)
    return pa.Table.from_batches(first, schema).combine_chunks()


def cached(key: str, batches: Callable[[], Iterable[pa.RecordBatch]], schema: pa.Schema) -> pa.Table:
    """The table that `key` identifies. One process computes it, and later runs map its file."""
    path = _cache_folder() / f"{key}.arrow"
    with FileLock(path.with_suffix(".lock")):
        with suppress(UserError):  # a damaged file is made again, like a missing one
            return read_shard(path)
        with (draft := path.with_suffix(".draft")).open("wb") as file:
            _write(batches(), schema, file)
        flush_to_disk(draft)
        return read_shard(draft.replace(path))


def take_rows(table: pa.Table, indices: np.ndarray) -> pa.Table:
    """`Table.take` would first copy the whole table into memory."""
    if (indices[1:] < indices[:-1]).any() or (len(indices) and not 0 <= indices[0] <= indices[-1] < len(table)):
        return table.take(indices)

    def parts() -> Iterator[pa.RecordBatch]:
        start = 0
        for batch in table.to_batches():
            low, high = indices.searchsorted(np.array([start, start + len(batch)], indices.dtype))
            yield batch.take(indices[low:high] - start)
            start += len(batch)

    return collect(parts(), table.schema)


def cells_at(column: pa.ChunkedArray, indices: ArrayLike) -> list[Any]:
    indices = np.asarray(indices, dtype=np.int64)
    if column.num_chunks == 1:
        return column.take(indices).to_pylist()
    return [column[index].as_py() for index in indices.tolist()]
