"""The files of a search index. docs/formats.md describes them."""

import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import pyarrow as pa
import torch

from ..data.shards import FORMAT_VERSION, Manifest, Shard, ShardedFolder, read_listing
from ..tasks.ranking import similarities

FORMAT = "uniter-index"
MANIFEST, REGIONS, FITTED_MODEL = "index.json", "regions", "model"
SHARD_ROWS = 16_384


class Entry(TypedDict):
    """What a hit is made of: a table's row, with its other columns as `fields`."""

    image: str
    text: NotRequired[str]
    fields: dict[str, object]


def read_manifest(folder: Path) -> Manifest:
    fields = {"model": str, "probe": dict, "sources": list, "photos": list, "texts": list}
    return read_listing(folder / MANIFEST, FORMAT, "an index", "uniter index", fields)


def new_manifest() -> Manifest:
    empty: Manifest = {"probe": {}, "sources": [], "photos": [], "texts": [], "checksums": {}}
    return {"format": FORMAT, "format_version": FORMAT_VERSION, "model": ""} | empty


class Shelf:
    """The photos or the texts of an index: memory-mapped shards of `key`, `fingerprint`, `fields` and `vector`."""

    def __init__(self, folder: Path, kind: str, manifest: Manifest) -> None:
        self.kind = kind
        self.shards = [Shard(folder / Path(name).name, manifest["checksums"].get(name)) for name in manifest[kind]]

    def __len__(self) -> int:
        return sum(len(shard.table) for shard in self.shards)

    def by_key(self, column: str) -> dict[str, str]:
        parts = (
            zip(shard.table["key"].to_pylist(), shard.table[column].to_pylist(), strict=True) for shard in self.shards
        )
        return {key: cell for part in parts for key, cell in part}

    def entries(self) -> dict[str, Entry]:
        return {key: json.loads(fields) for key, fields in self.by_key("fields").items()}

    def best(self, query: torch.Tensor, count: int) -> list[tuple[float, Entry]]:
        """The rows with the highest dot products, best first."""
        found = []
        for shard in self.shards:
            shard.check()
            vectors = torch.from_dlpack(shard.table["vector"].chunk(0).flatten()).view(len(shard.table), -1)
            # Half precision reads half the memory but rounds the sums, so the leaders are scored again.
            near = (vectors @ query.half()).float().topk(min(2 * count + 32, len(vectors))).indices.sort().values
            scores = similarities(query[None], vectors[near])[0].tolist()
            found += [(score, shard, row) for score, row in zip(scores, near.tolist(), strict=True)]
        found.sort(key=lambda hit: -hit[0])
        return [(score, json.loads(shard.table["fields"][row].as_py())) for score, shard, row in found[:count]]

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
