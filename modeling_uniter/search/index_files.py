"""The files of a search index. docs/formats.md describes them."""

import json
import os
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..data.arrow_files import read_shard
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import read_json, require_fields, require_known_version
from ..tasks.vectors import embed_regions, joint_scores, photo_inputs

FORMAT, FORMAT_VERSION = "uniter-index", 1
MANIFEST, REGIONS, FITTED_MODEL = "index.json", "regions", "model"
SHARD_ROWS = 16_384
PROBE_TOLERANCE = 2e-3  # above what another processor or GPU changes


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise FileNotFoundError(f"{folder} is not an index: it has no {MANIFEST}. Make one with `uniter index`.")
    manifest = read_json(folder / MANIFEST)
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise UserError(f"{folder} is not an index: its {MANIFEST} belongs to something else.")
    require_known_version(manifest.get("format_version"), FORMAT_VERSION, folder, "index")
    kinds = {"model": str, "probe": dict, "sources": list, "photos": list, "texts": list}
    require_fields(manifest, kinds, folder / MANIFEST)
    return manifest


@torch.no_grad()
def probe(model: Any) -> dict[str, list[float]]:
    """What the model answers to one fixed pair. Unlike a hash of the weights, it survives a change of machine."""
    features = torch.arange(3.0 * model.config.region_feature_size).sin().view(3, -1)
    photo = Regions(features, torch.tensor([[0, 0, 9, 9], [1, 2, 5, 6], [4, 3, 8, 9]]), (9, 9))
    text = {"input_ids": torch.arange(1, 9, device=model.device)[None] * (model.config.vocab_size - 1) // 8}
    answers = {"joint": joint_scores(model, text | photo_inputs([photo]))}
    if model.has_shortlist:
        answers |= {"text": model.text_vectors(text)[0], "photo": embed_regions(model, [photo])[0]}
    return {name: values.tolist() for name, values in answers.items()}


def same_answers(stored: dict[str, list[float]], found: dict[str, list[float]]) -> bool:
    return all(
        len(values) == len(found.get(name, [])) and np.allclose(values, found[name], 0, PROBE_TOLERANCE)
        for name, values in stored.items()
    )


class Shelf:
    """The photos or the texts of an index: memory-mapped shards of `key`, `fingerprint`, `fields` and `vector`."""

    def __init__(self, folder: Path, kind: str, names: list[str]) -> None:
        self.folder, self.kind = folder, kind
        self.shards = {Path(name).name: read_shard(folder / Path(name).name) for name in names}

    def __len__(self) -> int:
        return sum(map(len, self.shards.values()))

    def column(self, name: str) -> list[Any]:
        return [value for shard in self.shards.values() for value in shard[name].to_pylist()]

    def best(self, query: torch.Tensor, count: int) -> list[tuple[float, dict[str, Any]]]:
        """The rows with the highest dot products, best first."""
        found = []
        for shard in self.shards.values():
            vectors = torch.from_dlpack(shard["vector"].chunk(0).flatten()).view(len(shard), -1)
            # Half precision reads half the memory but rounds the sums, so the leaders are scored again.
            near = (vectors @ query.half()).float().topk(min(2 * count + 32, len(shard))).indices.sort().values
            scores = (vectors[near].float() @ query).tolist()
            found += [(score, shard, row) for score, row in zip(scores, near.tolist(), strict=True)]
        found.sort(key=lambda hit: -hit[0])
        return [(score, json.loads(shard["fields"][row].as_py())) for score, shard, row in found[:count]]

    def add(self, keys: list[str], fingerprints: list[str], fields: list[str], vectors: torch.Tensor) -> None:
        """Write a shard whose rows replace those of the same keys. The manifest must then name the shards."""
        self.remove(keys)
        packed = pa.FixedSizeListArray.from_arrays(vectors.half().flatten().numpy(), vectors.shape[1])
        self._write(pa.table({"key": keys, "fingerprint": fingerprints, "fields": fields, "vector": packed}))

    def remove(self, keys: Collection[str]) -> None:
        unwanted = pa.array(list(keys), pa.string())
        for name, shard in list(self.shards.items()):
            if pc.any(gone := pc.is_in(shard["key"], unwanted)).as_py():
                del self.shards[name]
                self._write(shard.filter(pc.invert(gone)))

    def _write(self, table: pa.Table) -> None:
        if not len(table):
            return
        # Many small additions would otherwise leave many small files for every query to visit.
        if small := next((name for name, shard in self.shards.items() if len(shard) + len(table) <= SHARD_ROWS), None):
            table = pa.concat_tables([self.shards.pop(small), table])
        path = self.folder / f"{self.kind}-{uuid.uuid4().hex[:12]}.arrow"
        with path.open("wb") as file:
            with pa.ipc.new_stream(file, table.schema) as stream:
                stream.write_table(table.combine_chunks())
            file.flush()
            os.fsync(file.fileno())
        self.shards[path.name] = read_shard(path)

    def delete_unlisted(self) -> None:
        for path in self.folder.glob(f"{self.kind}-*.arrow"):
            if path.name not in self.shards:
                path.unlink()
