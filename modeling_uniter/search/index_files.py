"""The files of a search index. docs/formats.md describes them."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
import pyarrow as pa
import torch

from ..data.shards import Manifest, Shard, ShardedFolder, read_listing
from ..runtime.identity import digest
from ..tasks.ranking import similarities
from .vector_codes import CodeScanner, coded, is_worth_coding

FORMAT = "uniter-index"
MANIFEST, REGIONS, FITTED_MODEL = "index.json", "regions", "model"
SHARD_ROWS = 16_384
CODE_LEADERS = 2048  # scored again by their vectors, with a few more for each row that is wanted


class Entry(TypedDict):
    """What a hit is made of: a table's row, with its other columns as `fields`."""

    image: str
    text: NotRequired[str]
    fields: dict[str, object]


class Scored(NamedTuple):
    score: float
    entry: Entry
    vector: torch.Tensor


def read_manifest(folder: Path) -> Manifest:
    fields = {"model": str, "probe": dict, "sources": list, "photos": list, "texts": list}
    return read_listing(folder / MANIFEST, FORMAT, "an index", "uniter index", fields)


def new_manifest() -> Manifest:
    empty: Manifest = {"probe": {}, "sources": [], "photos": [], "texts": [], "checksums": {}}
    return {"format": FORMAT, "format_version": 1, "model": ""} | empty


class Shelf:
    """The photos or the texts of an index: memory-mapped shards of `key`, `fingerprint`, `fields` and `vector`."""

    def __init__(self, folder: Path, kind: str, manifest: Manifest) -> None:
        def shard(name: str) -> Shard:
            return Shard(folder / Path(name).name, manifest["checksums"].get(name))

        self.kind, self.shards = kind, list(map(shard, manifest[kind]))
        codes = manifest.get("codes", {}).get(self.version)
        self._codes = {self.version: shard(codes)} if codes else {}

    def __len__(self) -> int:
        return sum(len(shard.table) for shard in self.shards)

    @property
    def version(self) -> str:
        return digest([shard.path.name for shard in self.shards])

    @property
    def codes(self) -> Shard | None:
        """A large shelf's, unless its shards have changed since they were made."""
        return self._codes.get(self.version)

    def by_key(self, column: str) -> dict[str, str]:
        parts = (
            zip(shard.table["key"].to_pylist(), shard.table[column].to_pylist(), strict=True) for shard in self.shards
        )
        return {key: cell for part in parts for key, cell in part}

    def entries(self) -> dict[str, Entry]:
        return {key: json.loads(fields) for key, fields in self.by_key("fields").items()}

    def each_entry(self) -> Iterator[Entry]:
        return (json.loads(fields) for shard in self.shards for fields in shard.table["fields"].to_pylist())

    def best(
        self, query: torch.Tensor, count: int, allowed: np.ndarray | None = None, by_distance: bool = False
    ) -> list[Scored]:
        """The rows with the highest dot products, best first.

        Args:
            allowed: A mask of the rows to choose among. They are searched exactly, since codes may lead to none.
            by_distance: For a query of the shelf's own kind. The score is still the cosine, for unit vectors.
        """
        starts = np.cumsum([0, *(len(shard.table) for shard in self.shards)])
        if self.codes and allowed is None:
            rows = self._scanner.leaders(query, CODE_LEADERS + 4 * count)
        else:
            rows = self._exact_leaders(query, 2 * count + 32, allowed)
        parts = zip(self.shards, starts, np.split(rows, rows.searchsorted(starts[1:-1])), strict=False)
        vectors = torch.cat([_vectors(shard)[its_rows - start] for shard, start, its_rows in parts]).float()
        scores = 1 - (vectors - query).square().sum(1) / 2 if by_distance else similarities(query[None], vectors)[0]
        order = scores.argsort(descending=True, stable=True)[:count].numpy()
        places = starts.searchsorted(rows[order], "right") - 1
        cells = (self.shards[p].table["fields"][row - starts[p]] for p, row in zip(places, rows[order], strict=True))
        return list(map(Scored, scores[order].tolist(), (json.loads(cell.as_py()) for cell in cells), vectors[order]))

    def _exact_leaders(self, query: torch.Tensor, count: int, allowed: np.ndarray | None) -> np.ndarray:
        """Half precision reads half the memory but rounds the sums, so these must be scored again."""
        rows = torch.arange(len(self)) if allowed is None else torch.from_numpy(np.flatnonzero(allowed))
        scores = torch.cat([_vectors(shard) @ query.half() for shard in self.shards]).float()[rows]
        if len(rows) <= count:
            return rows.numpy()
        return rows[scores >= scores.topk(count, sorted=False).values.min()].numpy()

    @cached_property
    def _scanner(self) -> CodeScanner:
        assert self.codes is not None
        for shard in self.shards:  # one at a time, so that they are never all in memory
            shard.check()
            shard.release()
        return CodeScanner(self.codes, _vectors(self.shards[0]).shape[1])

    def encode(self, folder: ShardedFolder) -> None:
        """Give a large shelf its codes. The manifest must then list them."""
        if is_worth_coding(len(self)) and not self.codes:
            table = coded(list(map(_vectors, self.shards)))
            self._codes = {self.version: folder.write("codes", table.schema, table.to_batches())}

    def add(self, folder: ShardedFolder, columns: Mapping[str, Sequence[str]], vectors: torch.Tensor) -> None:
        """Write a shard whose rows replace those of the same keys. The manifest must then list the shards."""
        self.remove(folder, columns["key"])
        packed = pa.FixedSizeListArray.from_arrays(vectors.half().flatten().numpy(), vectors.shape[1])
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


def _vectors(shard: Shard) -> torch.Tensor:
    shard.check()
    return torch.from_dlpack(shard.table["vector"].chunk(0).flatten()).view(len(shard.table), -1)
