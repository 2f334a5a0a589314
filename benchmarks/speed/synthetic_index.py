"""A starter's index of any size, whose entries are real photos' regions with their whole-photo vectors under noise."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch.nn import functional

from modeling_uniter import RegionStore
from modeling_uniter.data.shards import ShardedFolder
from modeling_uniter.data.store import MANIFEST as STORE_MANIFEST
from modeling_uniter.data.store import SCHEMA, read_manifest
from modeling_uniter.data.store_writer import DESCRIPTION, dataset_files
from modeling_uniter.search.index_files import MANIFEST, REGIONS, SHARD_ROWS
from modeling_uniter.search.index_model import IndexModel
from modeling_uniter.search.index_writer import IndexWriter

NOISE = 0.5  # of a vector's length, which leaves a cosine of 0.9 with its photo's


def synthetic_index(source: RegionStore, count: int, path: Path) -> Path:
    """It writes whole shards, since a million photos added one by one would take a quarter of an hour."""
    if (path / MANIFEST).exists():
        return path
    real, checksums = source.table, {}
    with ShardedFolder(path, "index", MANIFEST) as folder:
        writer = IndexWriter(folder, IndexModel("starter"))
        things = writer.model.kept_of(source.read_row, real["num_regions"].to_numpy())["things"]
        with ShardedFolder(path / REGIONS, "store", STORE_MANIFEST) as store:
            for start in range(0, count, SHARD_ROWS):
                numbers = np.arange(start, min(start + SHARD_ROWS, count))
                table, vectors = _entries(real, numbers, source.feature_size)
                shard = store.write("regions", SCHEMA, table.to_batches())
                checksums[shard.path.name] = shard.checksum
                keys = table["key"].to_pylist()
                fields = [f'{{"image": "{key}", "fields": {{}}}}' for key in keys]
                arrays = {"vector": vectors.numpy(), "things": things[numbers % len(real)]}
                writer.photos.add(folder, {"key": keys, "fingerprint": keys, "fields": fields}, arrays)
            manifest = read_manifest(source.path) | {"checksums": checksums}
            store.commit({STORE_MANIFEST: manifest} | dataset_files(checksums, DESCRIPTION), checksums)
        writer.finish()
    return path


def _entries(real: pa.Table, numbers: np.ndarray, width: int) -> tuple[pa.Table, torch.Tensor]:
    table = real.take(numbers % len(real)).combine_chunks()
    _, offsets, content = table["features"].chunk(0).buffers()
    values = np.frombuffer(content, np.float16).copy()
    whole = np.frombuffer(offsets, np.int64)[: len(numbers), None] // 2 + np.arange(width)
    noise = torch.randn(whole.shape, generator=torch.Generator().manual_seed(int(numbers[0])))
    vectors = functional.normalize(torch.from_numpy(values[whole]) + NOISE * noise)
    values[whole] = (vectors * width**0.5).numpy()
    features = pa.Array.from_buffers(pa.large_binary(), len(numbers), [None, offsets, pa.py_buffer(values)])
    own = {"key": [f"{n}.jpg" for n in numbers], "fingerprint": [f"{n:032x}" for n in numbers], "features": features}
    return pa.table({name: own.get(name, table[name]) for name in SCHEMA.names}, SCHEMA), vectors
