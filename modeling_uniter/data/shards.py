"""Memory-mapped Arrow files: cached tables, and the listed shards that stores and indexes are both made of."""

import ctypes
import mmap
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import IO, Any, Self, TypeVar

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from filelock import FileLock
from numpy.typing import ArrayLike

from ..runtime.errors import UserError
from ..runtime.files import (
    OwnedFolder,
    PathLike,
    flush_to_disk,
    json_text,
    read_json,
    require_fields,
    require_known_version,
    sole_writer,
)
from ..runtime.processes import on_main
from .digests import table_digest

Manifest = dict[str, Any]
T = TypeVar("T")

FORMAT_VERSION = 2
BLOCK_BYTES, SMALL_SHARD_BYTES, MOST_BYTES_IN_MEMORY = 1 << 20, 16 << 20, 32 << 20
_BLOCK_DIGITS, _LONGEST_HEADER = 8, 2048
CACHE_VERSION = "2"  # raise it when a cell, or a text, comes to be read otherwise
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"  # without it, Arrow would take a file cut between batches as whole


def damaged(path: object, cause: object) -> UserError:
    return UserError(f"{path} is missing, truncated or damaged ({cause}). Copy it, or make it again.")


def _write(batches: Iterable[pa.RecordBatch], schema: pa.Schema, file: IO[bytes]) -> None:
    with pa.ipc.new_stream(file, schema) as stream:
        for batch in batches:
            stream.write_batch(batch)


def _cache_folder() -> Path:
    return huggingface_hub.cached_assets_path("modeling_uniter", "tables", CACHE_VERSION)


def collect(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> pa.Table:
    """A table in memory or, once it outgrows that, in a file that disappears with it."""
    batches, first, size = iter(batches), [], 0
    for batch in batches:
        first.append(batch)
        if (size := size + batch.nbytes) > MOST_BYTES_IN_MEMORY:
            with tempfile.TemporaryFile(dir=_cache_folder(), prefix=".") as file:
                _write(chain(first, batches), schema, file)
                file.flush()
                content = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
                return pa.ipc.open_stream(content).read_all()
    return pa.Table.from_batches(first, schema).combine_chunks()


def cached(key: str, batches: Callable[[], Iterable[pa.RecordBatch]], schema: pa.Schema) -> pa.Table:
    """The table that `key` identifies. One process computes it, and later runs map its file."""
    path = _cache_folder() / f"{key}.arrow"
    with FileLock(path.with_suffix(".lock")):
        with suppress(UserError):  # a damaged file is made again, like a missing one
            return Shard(path).table
        with (draft := path.with_suffix(".draft")).open("wb") as file:
            _write(batches(), schema, file)
        flush_to_disk(draft)
        return Shard(draft.replace(path)).table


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


def read_listing(path: Path, format: str, kind: str, command: str, fields: Mapping[str, object]) -> Manifest:
    """The manifest at `path`, of a `kind` of folder that `command` makes. Its shards need not have checksums."""
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} is not {kind}: it has no {path.name}. Make one with `{command}`.")
    manifest = read_json(path)
    if not isinstance(manifest, dict) or manifest.get("format") != format:
        raise UserError(f"{path.parent} is not {kind}: its {path.name} belongs to something else.")
    require_known_version(manifest.get("format_version"), FORMAT_VERSION, path.parent, kind.split()[-1])
    manifest.setdefault("checksums", {})
    require_fields(manifest, {"checksums": dict, **fields}, path)
    return manifest


class Shard:
    """One memory-mapped file. Its plain columns are checked at once, and its arrays block by block as they are read."""

    def __init__(self, path: Path, checksum: str | None = None) -> None:
        self.path, self._checksum = path, checksum
        try:
            with pa.memory_map(str(path)) as file:
                self._content = file.read_buffer()
            if self._content[-len(_END_OF_STREAM) :].to_pybytes() != _END_OF_STREAM:
                raise ValueError("it ends early")
            self.table = pa.ipc.open_stream(self._content).read_all()
            self.table.validate(full=True)  # Arrow would follow a damaged offset out of the file
        except (pa.ArrowException, OSError, ValueError) as error:
            raise damaged(path, error) from error
        outline, _, self._block_sums = str(checksum or "").partition(":")
        self._unchecked = set(self._blocks()) if checksum else set()
        if checksum and outline != self._outline():
            raise damaged(path, "it does not match its checksum")

    @classmethod
    def listed(cls, folder: Path, name: str, manifest: Manifest) -> Self:
        return cls(folder / Path(name).name, manifest["checksums"].get(name))

    @property
    def checksum(self) -> str:
        self._checksum = self._checksum or f"{self._outline()}:{''.join(map(self._block_sum, self._blocks()))}"
        return self._checksum

    def check(self, parts: Iterable[pa.Buffer | None] | None = None) -> None:
        """Refuse damage anywhere or, in a large shard, in these parts of the table's memory."""
        if parts is None or not self._unchecked or self._content.size <= SMALL_SHARD_BYTES:
            wanted = self._unchecked.copy()
        else:
            wanted = self._unchecked.intersection(block for part in parts if part for block in self._blocks(part))
        for block in wanted:
            if not self._block_sums.startswith(self._block_sum(block), block * _BLOCK_DIGITS):
                raise damaged(self.path, "it does not match its checksum")
        self._unchecked -= wanted

    def header_of(self, batch: pa.RecordBatch) -> pa.Buffer:
        """The bytes that say where the batch's arrays lie. They stand before its keys."""
        end = batch["key"].buffers()[1].address - self._content.address
        return self._content[max(end - _LONGEST_HEADER, 0) : end]

    def release(self) -> None:
        """Give back the pages that were read. They stay in the system's cache, but no longer count as ours."""
        if hasattr(mmap, "MADV_DONTNEED"):
            place, size = ctypes.c_void_p(self._content.address), ctypes.c_size_t(self._content.size)
            ctypes.CDLL(None).madvise(place, size, mmap.MADV_DONTNEED)

    def _outline(self) -> str:
        plain = [f.name for f in self.table.schema if pa.types.is_primitive(f.type) or pa.types.is_string(f.type)]
        return table_digest(self.table.select(plain).combine_chunks())

    def _blocks(self, part: pa.Buffer | None = None) -> range:
        start, size = (part.address - self._content.address, part.size) if part else (0, self._content.size)
        return range(start // BLOCK_BYTES, (start + size - 1) // BLOCK_BYTES + 1)

    def _block_sum(self, block: int) -> str:
        content = memoryview(self._content)[block * BLOCK_BYTES : (block + 1) * BLOCK_BYTES]
        return xxhash.xxh3_64_hexdigest(content)[:_BLOCK_DIGITS]


class ShardedFolder:
    """Writes shards, which count once `commit` lists them. A stop loses only those that are not listed yet.

    With `shared`, all processes of a launch enter it together, and they commit in their `turn`.
    """

    def __init__(self, path: PathLike, owner: str, manifest: str, shared: bool = False) -> None:
        self.path, self.owned, self.shared = Path(path), OwnedFolder(path, owner), shared
        if any(self.path.glob("[!.]*")) and not (self.path / manifest).exists():
            raise UserError(f"{path} holds other files, and no {owner}'s {manifest}. Choose an empty folder.")

    def __enter__(self) -> Self:
        with ExitStack() as held:
            self._open(held)
            self.held = held.pop_all()
        return self

    def _open(self, held: ExitStack) -> None:
        """Take what is `held` until the end."""
        self.once(lambda: held.enter_context(sole_writer(self.path)))
        self.drafts = held.enter_context(self.owned.draft())

    def __exit__(self, *exception: object) -> None:
        self.held.close()

    def once(self, work: Callable[[], T]) -> T:
        return on_main(work) if self.shared else work()

    def turn(self) -> AbstractContextManager[object]:
        return FileLock(self.path / ".commit") if self.shared else nullcontext()

    def write(self, prefix: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Shard:
        draft = ShardDraft(self, prefix, schema)
        for batch in batches:
            draft.stream.write_batch(batch)
        return draft.finish()

    def without(self, shards: Iterable[Shard], keys: Collection[str]) -> list[Shard]:
        """The shards, with each that has any of these keys written again without them."""
        unwanted, kept = pa.array(list(keys), pa.string()), []
        for shard in shards:
            count = pc.sum(pc.is_in(shard.table["key"], unwanted)).as_py()
            if not count:
                kept.append(shard)
            elif count < len(shard.table):
                shard.check()
                rest = (part.filter(pc.invert(pc.is_in(part["key"], unwanted))) for part in shard.table.to_batches())
                kept.append(self.write(shard.path.name.partition("-")[0], shard.table.schema, rest))
        return kept

    def commit(self, listings: Mapping[str, object], shards: Collection[str], earlier: Iterable[str] = ()) -> None:
        """Write the files that list `shards`, in order. Then delete the `earlier` ones and those of stopped runs."""
        # The caller has read these, so they are ours even where no record says so.
        self.owned.claim(*listings, *(name for name in earlier if name not in shards))
        for name, content in listings.items():
            (draft := self.drafts / "listing").mkdir(exist_ok=True)
            # A path that is not UTF-8 becomes JSON's escapes.
            encoded = content if isinstance(content, bytes) else json_text(content).encode(errors="backslashreplace")
            (draft / name).write_bytes(encoded)
            self.owned.install(draft)
        unlisted = set(self.owned.recorded_files()).difference(shards)
        self.owned.remove(name for name in unlisted if name.endswith(".arrow"))


class ShardDraft:
    """A shard in progress, in a folder of its own. It is written batch by batch, so that memory stays constant."""

    def __init__(self, folder: ShardedFolder, prefix: str, schema: pa.Schema) -> None:
        name = uuid.uuid4().hex[:12]
        self.folder, self.path = folder, folder.drafts / name / f"{prefix}-{name}.arrow"
        self.path.parent.mkdir()
        # Unbuffered, so closing it does not try a failed write again.
        self.file = folder.held.enter_context(pa.OSFile(str(self.path), "wb"))
        self.stream = pa.ipc.new_stream(self.file, schema)

    def finish(self) -> Shard:
        with self.file:
            self.stream.close()
        self.folder.owned.install(self.path.parent)
        return Shard(self.folder.path / self.path.name)
