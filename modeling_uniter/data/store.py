"""Reading region stores. docs/formats.md describes the files."""

import re
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from huggingface_hub import hf_hub_download, snapshot_download

from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike, read_json, require_fields, require_known_version
from .arrow_files import read_shard
from .digests import cell_hashes, stored_digest

FORMAT_VERSION = 1
MANIFEST, STATE = "manifest.json", "state.json"
SCHEMA = pa.schema(
    {
        "key": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "num_regions": pa.int32(),
        "annotated": pa.bool_(),
        "fingerprint": pa.string(),
        "features": pa.large_binary(),
        "boxes": pa.large_binary(),
        "class_probs": pa.large_binary(),
        "scores": pa.large_binary(),
        "positions": pa.large_binary(),
        "objects": pa.list_(pa.string()),
        "attributes": pa.list_(pa.string()),
    }
)
ARRAY_TYPES = {"features": "<f2", "boxes": "<f4", "class_probs": "<f2", "scores": "<f4", "positions": "<f4"}
_DESCRIPTION = ["key", "width", "height", "num_regions", "annotated"]
CATALOG_SCHEMA = pa.schema([*map(SCHEMA.field, _DESCRIPTION), pa.field("has_class_probs", pa.bool_())])


class RegionSource(Mapping[str, Regions]):
    """A read-only mapping from image key to `Regions` that can also describe its photos without reading them."""

    name: str
    extractor: Mapping[str, Any] | None
    feature_size: int
    num_classes: int | None
    class_names: list[str] | None = None

    @cached_property
    def catalog(self) -> pa.Table:
        """One row for each photo, with the columns of `CATALOG_SCHEMA`."""
        return self.read_catalog()

    @abstractmethod
    def read_catalog(self) -> pa.Table: ...

    @abstractmethod
    def read_row(self, row: int, class_probs: bool = True) -> Regions:
        """The regions of a row of the catalog. Training reads so, since a dictionary of millions of keys is large."""

    def read(self, key: str, class_probs: bool = True) -> Regions:
        """One photo's regions. Class probabilities are nearly half of the bytes, so they can be left unread."""
        return self.read_row(self.row_of(key), class_probs)

    def content_hashes(self) -> np.ndarray:
        """For each row, a number that changes when its regions do, where that is known without reading them."""
        return np.zeros(len(self), np.uint64)

    def photo_digests(self, rows: np.ndarray) -> pa.Array:
        """For these rows, a digest that every copy of a photo shares: of its file where known, else of its regions."""
        return pa.array([stored_digest(self.read_row(row, False)) for row in rows.tolist()], pa.string())

    def photo_hashes(self, rows: np.ndarray) -> np.ndarray:
        """The same as 64-bit numbers."""
        return cell_hashes(pa.chunked_array([self.photo_digests(rows)]))

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.catalog["key"].to_pylist())}

    def row_of(self, key: str) -> int:
        if key not in self._rows:
            raise KeyError(f"{self.name} has no image {key!r}")
        return self._rows[key]

    def __getitem__(self, key: str) -> Regions:
        return self.read(key)

    def __contains__(self, key: object) -> bool:
        return key in self._rows

    def __iter__(self) -> Iterator[str]:
        for batch in self.catalog.select(["key"]).to_batches(10_000):
            yield from batch["key"].to_pylist()

    def __len__(self) -> int:
        return len(self.catalog)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class RegionStore(RegionSource):
    """A folder written by `uniter extract`, memory-mapped, as a read-only mapping from image key to `Regions`.

    `path` may be the `owner/name` of a store on the Hub, which is then downloaded.
    """

    def __init__(self, path: PathLike) -> None:
        folder = _download(path) if isinstance(path, str) and _is_repository(path) else Path(path)
        self.path, self.name = folder.absolute(), str(path)
        manifest = read_manifest(folder)
        self.extractor, self.feature_size = manifest["extractor"], manifest["feature_size"]
        self.num_classes, self.class_names = manifest["num_classes"], manifest["class_names"]
        shards = [read_store_shard(self.path / name) for name in shard_names(self.path)]
        self._table = pa.concat_tables([SCHEMA.empty_table(), *shards], promote_options="default")
        self._batches = self._table.to_batches()
        self._starts = [0, *accumulate(map(len, self._batches))]

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return type(self), (self.path,)  # loader workers map the files again instead of copying them

    def read_catalog(self) -> pa.Table:
        catalog = self._table.select(_DESCRIPTION)
        return catalog.append_column("has_class_probs", self._table["class_probs"].is_valid())

    def fingerprints(self) -> dict[str, str | None]:
        """For each key, a value that changes when its photo does."""
        return dict(zip(self, self._table["fingerprint"].to_pylist(), strict=True))

    def content_hashes(self) -> np.ndarray:
        return cell_hashes(self._table["fingerprint"])

    def photo_digests(self, rows: np.ndarray) -> pa.Array:
        return pc.utf8_slice_codeunits(self._table["fingerprint"].combine_chunks().take(rows), -32)

    def read_row(self, row: int, class_probs: bool = True) -> Regions:
        place = bisect_right(self._starts, row) - 1
        batch, row = self._batches[place], row - self._starts[place]
        count, width, height = (batch[name][row].as_py() for name in ("num_regions", "width", "height"))

        def array(name: str, *shape: int) -> Any:
            cell = batch[name][row]
            if not cell.is_valid:
                return None
            return torch.from_numpy(np.frombuffer(cell.as_buffer(), ARRAY_TYPES[name]).reshape(count, *shape).copy())

        return Regions(
            array("features", -1),
            array("boxes", 4),
            (width, height),
            class_probs=array("class_probs", -1) if class_probs else None,
            scores=array("scores"),
            extractor=self.extractor,
            stored_positions=array("positions", 7),
            objects=batch["objects"][row].as_py(),
            attributes=batch["attributes"][row].as_py(),
        )


def _is_repository(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and not Path(name).exists()


def _download(name: str) -> Path:
    try:
        hf_hub_download(name, MANIFEST, repo_type="dataset")  # before gigabytes of some other dataset
        return Path(snapshot_download(name, repo_type="dataset", allow_patterns=["*.json", "regions-*.arrow"]))
    except Exception as error:  # network and Hub errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(f"{name} is not a region store, here or on the Hub ({reason}).") from error


def read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        raise FileNotFoundError(
            f"{folder} is not a region store: it has no {MANIFEST}. Make one with `uniter extract PHOTOS --output-dir`."
        )
    manifest = read_json(folder / MANIFEST)
    if not isinstance(manifest, dict) or manifest.get("format") != "uniter-regions":
        raise UserError(f"{folder} is not a region store: its {MANIFEST} belongs to something else.")
    require_known_version(manifest.get("format_version"), FORMAT_VERSION, folder, "store")
    kinds = {"extractor": dict | None, "feature_size": int, "num_classes": int | None, "class_names": list | None}
    require_fields(manifest, kinds, folder / MANIFEST)
    return manifest


def shard_names(folder: Path) -> list[str]:
    if not (folder / STATE).exists():
        if len(list(folder.glob("regions-*.arrow"))) > 1:
            raise UserError(f"{folder} is truncated: it has shards, but no {STATE} to list them. Copy it again.")
        return []  # stopped before its first shard was complete
    try:
        return [Path(entry["filename"]).name for entry in read_json(folder / STATE)["_data_files"]]
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder / STATE} is damaged: it does not list the shards. Copy it again.") from error


def store_files(folder: Path) -> list[str]:
    """What a copy of the store needs. The manifest, which marks a store, comes last."""
    return [*shard_names(folder), "dataset_info.json", STATE, MANIFEST]


def read_store_shard(path: Path) -> pa.Table:
    shard = read_shard(path)
    if not all(SCHEMA.field(name) in shard.schema for name in (*_DESCRIPTION, "features", "boxes")):
        raise UserError(f"{path} is damaged: it lacks a store's columns. Copy it again.")
    return shard
