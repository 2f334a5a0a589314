"""Writing region stores. Replacing `state.json` commits a shard, so a stop loses only the shard in progress."""

import os
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock

from ..processing.extractor_base import require_same_extractor
from ..processing.regions import MOST_REGIONS, Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike, remove_drafts, sole_writer, write_json
from ..runtime.processes import on_every_process, on_main
from ..runtime.stopping import stops_deferred, termination_unwinds
from .arrow_files import read_shard
from .digests import regions_digest
from .store import (
    ARRAY_TYPES,
    FORMAT_VERSION,
    MANIFEST,
    SCHEMA,
    STATE,
    RegionStore,
    read_manifest,
    shard_names,
)

BATCH_BYTES = 32 << 20  # each batch costs its readers some kilobytes of memory, and a terabyte has many
BATCH_ROWS = 8192
SHARD_BYTES = 512 << 20
SHARD_SECONDS = 300
DESCRIPTION = "UNITER region features"


class _Shard:
    """One Arrow file in progress, written in small batches so that memory stays constant."""

    def __init__(self, folder: Path) -> None:
        self.path, self.started = folder / f"regions-{uuid.uuid4().hex[:12]}.arrow", time.monotonic()
        self.file = self.path.open("wb")
        self.stream = pa.ipc.new_stream(self.file, SCHEMA)
        self.rows: list[dict[str, Any]] = []
        self.pending_bytes = 0

    def add(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        self.pending_bytes += sum(len(row[name] or b"") for name in ARRAY_TYPES)
        if self.pending_bytes >= BATCH_BYTES or len(self.rows) >= BATCH_ROWS:
            self._write_rows()

    @property
    def due(self) -> bool:
        return self.file.tell() >= SHARD_BYTES or time.monotonic() - self.started >= SHARD_SECONDS

    def _write_rows(self) -> None:
        if self.rows:
            self.stream.write_batch(pa.RecordBatch.from_pylist(self.rows, SCHEMA))
        self.rows, self.pending_bytes = [], 0

    def discard(self) -> None:
        with suppress(OSError):  # closing tries the failed write again
            self.file.close()
        self.path.unlink(missing_ok=True)

    def close(self) -> None:
        with self.file:
            self._write_rows()
            self.stream.close()
            self.file.flush()
            os.fsync(self.file.fileno())


class StoreWriter:
    """Adds photos to a new or existing store. A key that is already there is replaced.

    With `shared`, all processes of a launch open it together. Each writes its own shards, and they commit in turn.
    """

    def __init__(
        self, path: PathLike, extractor: Mapping[str, Any] | None, class_names: list[str] | None, shared: bool = False
    ) -> None:
        self.path, self.shared = Path(path), shared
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
        with ExitStack() as held:
            held.enter_context(termination_unwinds())
            if self.shared:
                on_main(lambda: self._claim(held))
            else:
                self._claim(held)
            with self._turn():
                self._adopt_stored_manifest()
                for name in shard_names(self.path):
                    shard = read_shard(self.path / name)
                    self.fingerprints.update(
                        zip(shard["key"].to_pylist(), shard["fingerprint"].to_pylist(), strict=True)
                    )
            self._held = held.pop_all()
        return self

    def _turn(self) -> AbstractContextManager[Any]:
        return FileLock(self.path / ".commit") if self.shared else nullcontext()

    def _claim(self, held: ExitStack) -> None:
        if not (self.path / MANIFEST).exists() and any(not entry.name.startswith(".") for entry in self.path.glob("*")):
            raise UserError(f"{self.path} holds other files and is not a region store. Choose an empty folder.")
        held.enter_context(sole_writer(self.path))
        self._adopt_stored_manifest()
        remove_drafts(self.path)
        for unfinished in {path.name for path in self.path.glob("regions-*.arrow")}.difference(shard_names(self.path)):
            (self.path / unfinished).unlink()

    def _adopt_stored_manifest(self) -> None:
        if (self.path / MANIFEST).exists():
            stored = read_manifest(self.path)
            require_same_extractor(
                stored["extractor"], self.manifest["extractor"], f"The store {self.path}", "this run"
            )
            widths = {name: self.manifest[name] for name in ("feature_size", "num_classes") if stored[name] is None}
            self.manifest = stored | widths

    def __exit__(self, kind: Any, *exception: object) -> None:
        with self._held:
            if self.shared and kind is None:  # the lock must outlast every process's last shard
                on_every_process(self._commit)
            else:
                self._commit()

    def add(self, key: str, regions: Regions, fingerprint: str | None = None, annotated: bool = False) -> None:
        if not 0 < len(regions) <= MOST_REGIONS:
            raise UserError(f"{key} has {len(regions) or 'no'} regions. A photo must have 1 to {MOST_REGIONS:,}.")
        replace(regions, features=regions.features.half()).check_finite(key)
        self._fix_width("feature_size", regions.features.shape[1], key)
        if regions.class_probs is not None:
            self._fix_width("num_classes", regions.class_probs.shape[1], key)
        if key in self._added:  # only committed rows can be replaced
            self._commit()
        fingerprint = fingerprint or regions_digest(regions)
        row = {"key": key, "width": regions.size[0], "height": regions.size[1], "num_regions": len(regions)}
        row |= {"annotated": annotated, "fingerprint": fingerprint}
        row |= {"objects": regions.objects, "attributes": regions.attributes}
        for name, dtype in ARRAY_TYPES.items():
            values = getattr(regions, "stored_positions" if name == "positions" else name)
            row[name] = None if values is None else values.float().numpy(force=True).astype(dtype).tobytes()
        with stops_deferred():
            shard, self._shard = self._shard or self._new_shard(), None  # after a failed write it must not be committed
            try:
                shard.add(row)
            except BaseException:
                shard.discard()
                raise
            self._shard = shard
            if key in self.fingerprints:
                self._replaced.append(key)
            self._added.add(key)
            self.fingerprints[key] = fingerprint
        if shard.due:
            self._commit()

    def _fix_width(self, name: str, width: int, key: str) -> None:
        if self.manifest[name] is None:
            self.manifest[name] = width
        if self.manifest[name] != width:
            raise UserError(f"{key} has {name} {width}, but the store {self.path} has {self.manifest[name]}.")

    def _new_shard(self) -> _Shard:
        with self._turn():
            self._adopt_stored_manifest()
            write_json(self.path / MANIFEST, self.manifest)
            if not (self.path / STATE).exists():
                write_dataset_state(self.path, [], DESCRIPTION)
        return _Shard(self.path)

    def _commit(self) -> None:
        with stops_deferred():
            shard, self._shard = self._shard, None
            if shard is None:
                return
            try:
                shard.close()
            except BaseException:
                shard.discard()
                raise
            with self._turn():
                earlier = shard_names(self.path)
                kept = list(filter(None, map(self._without_replaced, earlier))) if self._replaced else earlier
                self._adopt_stored_manifest()
                write_json(self.path / MANIFEST, self.manifest)
                write_dataset_state(self.path, [*kept, shard.path.name], DESCRIPTION)
                for stale in set(earlier).difference(kept):
                    (self.path / stale).unlink()
            self._added, self._replaced = set(), []

    def _without_replaced(self, name: str) -> str | None:
        """The name of a shard that holds this one's rows except those replaced, or None if none is left."""
        table = read_shard(self.path / name)
        replaced = pa.array(self._replaced)
        count = pc.sum(pc.is_in(table["key"], replaced)).as_py()
        if count in (0, len(table)):
            return None if count else name
        shard = _Shard(self.path)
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
        raise UserError("There are no regions to save.")
    with StoreWriter(output_dir, first[1].extractor, class_names) as writer:
        writer.add(*first, annotated=annotated)
        for key, photo in pairs:
            require_same_extractor(first[1].extractor, photo.extractor, first[0], key)
            writer.add(key, photo, annotated=annotated)
    return RegionStore(output_dir)
