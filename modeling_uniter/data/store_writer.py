"""Writing region stores. Replacing `state.json` commits a shard, so a stop loses only the shard in progress."""

import os
import time
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock, Timeout

from ..processing.extractor_base import require_same_extractor
from ..processing.regions import Regions
from .files import PathLike, write_json
from .store import (
    ARRAY_TYPES,
    FORMAT_VERSION,
    MANIFEST,
    SCHEMA,
    STATE,
    RegionStore,
    read_manifest,
    read_shard,
    shard_names,
)

BATCH_BYTES = 2 << 20
SHARD_BYTES = 512 << 20
SHARD_SECONDS = 300


class _Shard:
    """One Arrow file in progress, written in small batches so that memory stays constant."""

    def __init__(self, path: Path) -> None:
        self.path, self.started = path, time.monotonic()
        self.file = path.open("wb")
        self.stream = pa.ipc.new_stream(self.file, SCHEMA)
        self.rows: list[dict[str, Any]] = []
        self.pending_bytes = 0

    def add(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        self.pending_bytes += sum(len(row[name] or b"") for name in ARRAY_TYPES)
        if self.pending_bytes >= BATCH_BYTES:
            self._write_rows()

    @property
    def due(self) -> bool:
        return self.file.tell() >= SHARD_BYTES or time.monotonic() - self.started >= SHARD_SECONDS

    def _write_rows(self) -> None:
        if self.rows:
            self.stream.write_batch(pa.RecordBatch.from_pylist(self.rows, SCHEMA))
        self.rows, self.pending_bytes = [], 0

    def close(self) -> None:
        with self.file:
            self._write_rows()
            self.stream.close()
            self.file.flush()
            os.fsync(self.file.fileno())


class StoreWriter:
    """Adds photos to a new or existing store. A key that is already there is replaced."""

    def __init__(self, path: PathLike, extractor: Mapping[str, Any] | None, class_names: list[str] | None) -> None:
        self.path = Path(path)
        self.manifest: dict[str, Any] = {
            "format": "uniter-regions",
            "format_version": FORMAT_VERSION,
            "extractor": extractor,
            "feature_size": None,
            "num_classes": len(class_names) if class_names else None,
            "class_names": class_names,
        }
        self.fingerprints: dict[str, str | None] = {}
        self._shard: _Shard | None = None
        self._added: set[str] = set()
        self._replaced: list[str] = []

    def __enter__(self) -> Self:
        self.path.mkdir(parents=True, exist_ok=True)
        exists = (self.path / MANIFEST).exists()
        if not exists and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
            raise ValueError(f"{self.path} holds other files and is not a region store. Choose an empty folder.")
        self._lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self._lock.acquire()
        except Timeout:
            raise ValueError(f"Another process is writing to {self.path}. Wait for it to finish.") from None
        try:
            self._names = shard_names(self.path)
            if exists:
                self._continue_existing()
        except BaseException:
            self._lock.release()
            raise
        return self

    def _continue_existing(self) -> None:
        stored = read_manifest(self.path)
        require_same_extractor(stored["extractor"], self.manifest["extractor"], f"The store {self.path}", "this run")
        self.manifest = stored
        for name in self._names:
            shard = read_shard(self.path / name)
            self.fingerprints.update(zip(shard["key"].to_pylist(), shard["fingerprint"].to_pylist(), strict=True))

    def __exit__(self, *exception: object) -> None:
        try:
            self._commit()
        finally:
            self._lock.release()

    def add(self, key: str, regions: Regions, fingerprint: str | None = None, annotated: bool = False) -> None:
        if not len(regions):
            raise ValueError(f"{key} has no regions.")
        replace(regions, features=regions.features.half()).check_finite(key)
        self._fix_width("feature_size", regions.features.shape[1], key)
        if regions.class_probs is not None:
            self._fix_width("num_classes", regions.class_probs.shape[1], key)
        if key in self._added:  # only committed rows can be replaced
            self._commit()
        if key in self.fingerprints:
            self._replaced.append(key)
        row = {"key": key, "width": regions.size[0], "height": regions.size[1], "num_regions": len(regions)}
        row |= {"annotated": annotated, "fingerprint": fingerprint}
        row |= {"objects": regions.objects, "attributes": regions.attributes}
        for name, dtype in ARRAY_TYPES.items():
            values = getattr(regions, "stored_positions" if name == "positions" else name)
            row[name] = None if values is None else values.float().numpy(force=True).astype(dtype).tobytes()
        self._shard = self._shard or self._new_shard()
        self._shard.add(row)
        self._added.add(key)
        self.fingerprints[key] = fingerprint
        if self._shard.due:
            self._commit()

    def _fix_width(self, name: str, width: int, key: str) -> None:
        if self.manifest[name] is None:
            self.manifest[name] = width
        if self.manifest[name] != width:
            raise ValueError(f"{key} has {name} {width}, but the store {self.path} has {self.manifest[name]}.")

    def _new_shard(self) -> _Shard:
        write_json(self.path / MANIFEST, self.manifest)
        return _Shard(self.path / f"regions-{uuid.uuid4().hex[:12]}.arrow")

    def _commit(self) -> None:
        shard, self._shard = self._shard, None
        if shard is None:
            return
        shard.close()
        kept = [self._without_replaced(name) for name in self._names] if self._replaced else self._names
        self._names = [*filter(None, kept), shard.path.name]
        self._added, self._replaced = set(), []
        write_json(self.path / MANIFEST, self.manifest)
        write_dataset_state(self.path, self._names, "UNITER region features")
        for stale in {path.name for path in self.path.glob("regions-*.arrow")}.difference(self._names):
            (self.path / stale).unlink()

    def _without_replaced(self, name: str) -> str | None:
        """The name of a shard that holds this one's rows except those replaced, or None if none is left."""
        table = read_shard(self.path / name)
        replaced = pa.array(self._replaced)
        count = pc.sum(pc.is_in(table["key"], replaced)).as_py()
        if count in (0, len(table)):
            return None if count else name
        shard = self._new_shard()
        for batch in table.to_batches():
            shard.stream.write_batch(batch.filter(pc.invert(pc.is_in(batch["key"], replaced))))
        shard.close()
        return shard.path.name


def write_dataset_state(folder: Path, shards: list[str], description: str) -> None:
    """The two files by which `datasets.load_from_disk` opens a folder of Arrow shards."""
    write_json(folder / "dataset_info.json", {"description": description})
    state = {"_data_files": [{"filename": name} for name in shards], "_fingerprint": uuid.uuid4().hex[:16]}
    unset = dict.fromkeys(["_format_columns", "_format_type", "_split"])
    write_json(folder / STATE, state | unset | {"_format_kwargs": {}, "_output_all_columns": False})


def save_regions(
    regions: Mapping[str, Regions] | Iterable[tuple[str, Regions]],
    output_dir: PathLike,
    *,
    class_names: list[str] | None = None,
    annotated: bool = False,
) -> RegionStore:
    """Write your own regions to a store. `annotated` says that people, not a detector, drew the boxes."""
    pairs = iter(regions.items() if isinstance(regions, Mapping) else regions)
    first = next(pairs, None)
    if first is None:
        raise ValueError("There are no regions to save.")
    with StoreWriter(output_dir, first[1].extractor, class_names) as writer:
        writer.add(*first, annotated=annotated)
        for key, photo in pairs:
            require_same_extractor(first[1].extractor, photo.extractor, first[0], key)
            writer.add(key, photo, annotated=annotated)
    return RegionStore(output_dir)
