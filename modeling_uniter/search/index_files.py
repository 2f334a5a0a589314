"""The files of a search index. docs/formats.md describes them."""

import json
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np
import pyarrow as pa

from ..data.shards import FORMAT_VERSION, Manifest, Shard, ShardedFolder, read_listing
from ..data.table_files import plain_name
from ..runtime.errors import UserError
from ..runtime.identity import digest

logger = logging.getLogger(__name__)

FORMAT = "uniter-index"
MANIFEST, REGIONS, FITTED_MODEL = "index.json", "regions", "model"
GONE = "gone/regions"  # deep enough that the index is not taken for a folder of two stores
SHARD_ROWS = 16_384


class Row(TypedDict):
    """Of a user's table, with its other columns as `fields`."""

    text: NotRequired[str]
    fields: dict[str, object]


class Entry(Row):
    """What a hit is made of. With several rows, `tables` has them all, and the rest is of each one's first."""

    image: str
    tables: NotRequired[list[list[Row]]]
    is_copy: NotRequired[bool]  # the tables name another file of the photo


def entry_of(image: str, tables: list[list[Row]]) -> Entry:
    entry: Entry = {"image": image, **joined(rows[0] for rows in tables)}
    return entry | {"tables": tables} if sum(map(len, tables)) > 1 else entry


def tables_of(entry: Entry) -> list[list[Row]]:
    return entry.get("tables") or [[joined([entry])]]


def joined(rows: Iterable[Row]) -> Row:
    """Rows of different tables as one. Of a column that several have, the first cell that is filled counts."""
    texts, fields = [], dict[str, object]()
    for row in rows:
        texts += [row["text"]] if "text" in row else []
        fields |= {name: cell for name, cell in row["fields"].items() if is_blank(fields.get(name))}
    return Row(text=texts[0], fields=fields) if texts else Row(fields=fields)


def cells_of(row: Row) -> dict[str, object]:
    """By the plain names of their columns."""
    cells = {plain_name(name): cell for name, cell in row["fields"].items()}
    return cells | {"text": row["text"]} if "text" in row else cells


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def read_manifest(folder: Path) -> Manifest:
    fields = {"model": str, "probe": dict, "sources": list, "photos": list, "texts": list}
    return read_listing(folder / MANIFEST, FORMAT, "an index", "uniter index", fields)


def new_manifest() -> Manifest:
    empty: Manifest = {"probe": {}, "sources": [], "photos": [], "texts": [], "checksums": {}}
    return {"format": FORMAT, "format_version": FORMAT_VERSION, "model": ""} | empty


class Shelf:
    """The photos or the texts of an index: memory-mapped shards of `key`, `fingerprint`, `fields` and `vector`.

    With `mend`, it does without the shards that are damaged, so that an update makes their rows again.
    """

    def __init__(self, folder: Path, kind: str, manifest: Manifest, mend: bool = False) -> None:
        self.kind, self._damaged = kind, list[Shard]()

        def opened(name: str) -> Iterator[Shard]:
            shard = None
            try:
                shard = Shard(folder / Path(name).name, manifest["checksums"].get(name))
                if mend:
                    shard.check()
                    shard.release()
                yield shard
            except UserError as error:
                if not mend:
                    raise UserError(f"{error} `uniter index` makes it again, without extracting.") from error
                logger.warning("%s is damaged, and is made again.", folder / name)
                if name in manifest[kind] and shard:
                    self._damaged.append(shard)
                elif name in manifest[kind] and not manifest.get("rows"):
                    logger.warning("This index kept the tables' rows only there. Give them again with --data.")

        self.shards = [shard for name in manifest[kind] for shard in opened(name)]
        codes = manifest.get("codes", {}).get(self.version)
        self._codes = {self.version: next(opened(codes), None)} if codes else {}

    def __len__(self) -> int:
        return sum(len(shard.table) for shard in self.shards)

    @property
    def version(self) -> str:
        return digest([shard.path.name for shard in self.shards])

    @property
    def codes(self) -> Shard | None:
        """A large shelf's, unless its shards have changed since they were made."""
        return self._codes.get(self.version)

    @codes.setter
    def codes(self, shard: Shard) -> None:
        self._codes = {self.version: shard}

    def by_key(self, column: str) -> dict[str, str]:
        parts = (
            zip(shard.table["key"].to_pylist(), shard.table[column].to_pylist(), strict=True) for shard in self.shards
        )
        return {key: cell for part in parts for key, cell in part}

    def each_entry(self, with_damaged: bool = False) -> Iterator[Entry]:
        """A shard of which only the vectors are damaged still has its entries."""
        shards = [*self.shards, *self._damaged * with_damaged]
        return (json.loads(fields) for shard in shards for fields in shard.table["fields"].to_pylist())

    def entries_at(self, rows: np.ndarray) -> list[Entry]:
        cells = pa.chunked_array([chunk for shard in self.shards for chunk in shard.table["fields"].chunks])
        return [json.loads(cells[row].as_py()) for row in rows.tolist()]

    def vectors_at(self, rows: np.ndarray) -> np.ndarray:
        """The rows must be in the shelf's order."""
        starts = np.cumsum([0, *(len(shard.table) for shard in self.shards)])
        parts = zip(self.shards, starts, np.split(rows, rows.searchsorted(starts[1:-1])), strict=False)
        return np.concatenate([vectors_of(shard)[its_rows - start] for shard, start, its_rows in parts])

    def add(self, folder: ShardedFolder, columns: Mapping[str, Sequence[str]], vectors: np.ndarray) -> None:
        """Write a shard whose rows replace those of the same keys. The manifest must then list the shards."""
        self.remove(folder, columns["key"])
        packed = pa.FixedSizeListArray.from_arrays(vectors.astype(np.float16).ravel(), vectors.shape[1])
        table = pa.table({**columns, "vector": packed})
        # Many small additions would otherwise leave many small files for every query to visit.
        alike = (shard for shard in self.shards if shard.table.schema == table.schema)
        if small := next((shard for shard in alike if len(shard.table) + len(table) <= SHARD_ROWS), None):
            small.check()
            self.shards.remove(small)
            table = pa.concat_tables([small.table, table]).combine_chunks()
        self.shards.append(folder.write(self.kind, table.schema, table.to_batches()))

    def remove(self, folder: ShardedFolder, keys: Collection[str]) -> None:
        self.shards = folder.without(self.shards, keys)


def vectors_of(shard: Shard) -> np.ndarray:
    shard.check()
    return shard.table["vector"].chunk(0).flatten().to_numpy().reshape(len(shard.table), -1)
