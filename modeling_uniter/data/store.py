"""Reading region stores. docs/formats.md describes the files."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from huggingface_hub import hf_hub_download, snapshot_download

from ..processing.regions import Regions
from .files import PathLike, read_json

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
    def read(self, key: str, class_probs: bool = True) -> Regions:
        """One photo's regions. Class probabilities are nearly half of the bytes, so they can be left unread."""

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
        return iter(self._rows)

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
        shards = [read_shard(self.path / name) for name in shard_names(self.path)]
        self._table = pa.concat_tables([SCHEMA.empty_table(), *shards], promote_options="default")
        self._columns = {name: self._table[name] for name in SCHEMA.names}

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return type(self), (self.path,)  # loader workers map the files again instead of copying them

    def read_catalog(self) -> pa.Table:
        catalog = self._table.select(_DESCRIPTION)
        return catalog.append_column("has_class_probs", self._table["class_probs"].is_valid())

    def fingerprints(self) -> dict[str, str | None]:
        """For each key, a value that changes when its photo does."""
        return dict(zip(self, self._columns["fingerprint"].to_pylist(), strict=True))

    def read(self, key: str, class_probs: bool = True) -> Regions:
        row = self.row_of(key)
        count, width, height = (self._columns[name][row].as_py() for name in ("num_regions", "width", "height"))

        def array(name: str, *shape: int) -> Any:
            cell = self._columns[name][row]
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
            objects=self._columns["objects"][row].as_py(),
            attributes=self._columns["attributes"][row].as_py(),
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
        raise ValueError(f"{folder} is not a region store: its {MANIFEST} belongs to something else.")
    if manifest["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{folder} has store format {manifest['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            f"Upgrade modeling_uniter."
        )
    return manifest


def shard_names(folder: Path) -> list[str]:
    if not (folder / STATE).exists():  # stopped before its first shard was complete
        return []
    return [Path(entry["filename"]).name for entry in read_json(folder / STATE)["_data_files"]]


def read_shard(path: Path) -> pa.Table:
    end_of_stream = b"\xff\xff\xff\xff\0\0\0\0"  # without it, Arrow would take a file cut between batches as whole
    try:
        content = pa.memory_map(str(path)).read_buffer()
        if content[-len(end_of_stream) :].to_pybytes() != end_of_stream:
            raise OSError("it ends early")
        return pa.ipc.open_stream(content).read_all()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} is missing or truncated ({error}). Copy or extract the store again.") from error
