"""Writing region stores. A stop loses only the shard in progress."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain
from pathlib import Path
from typing import Self

import pyarrow as pa

from ..processing.extractor_base import Settings, require_same_extractor
from ..processing.regions import MOST_REGIONS, Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike, digest
from ..runtime.processes import on_every_process, stops_deferred, termination_unwinds
from .digests import DIGITS, Traits, regions_digest, stored_digest
from .photo_sources import SOURCES, SOURCES_OF_FORMAT_1, Claim, PhotoSources, Sighting
from .shards import FORMAT_VERSION, Manifest, ShardDraft, ShardedFolder
from .store import ARRAY_TYPES, FORMAT, INFO, MANIFEST, SCHEMA, STATE, RegionStore, read_manifest, shard_names

BATCH_BYTES = 32 << 20  # each batch costs its readers some kilobytes of memory, and a terabyte has many
BATCH_ROWS = 8192
SHARD_BYTES = 512 << 20
SHARD_SECONDS = 300
DESCRIPTION = "UNITER region features"


class StoreWriter:
    """Adds photos to a new or existing store. A key that is already there is replaced.

    With `shared`, all processes of a launch open it together, and each writes its own shards.
    """

    def __init__(
        self,
        path: PathLike,
        extractor: Settings | None,
        class_names: list[str] | None,
        shared: bool = False,
        without_photos: bool = False,
    ) -> None:
        self.path, self._folder = Path(path), ShardedFolder(path, "store", MANIFEST, shared)
        self._manifest: Manifest = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "extractor": extractor,
            "feature_size": None,
            "num_classes": len(class_names) if class_names else None,
            "class_names": class_names,
            "without_photos": without_photos,
            "checksums": {},
        }
        self.fingerprints: dict[str, str] = {}
        self._draft: ShardDraft | None = None
        self._rows: list[dict[str, object]] = []
        self._pending_bytes, self._deadline = 0, 0.0
        self._added: set[str] = set()
        self._outdated: set[str] = set()

    def __enter__(self) -> Self:
        with ExitStack() as held:
            held.enter_context(termination_unwinds())
            held.enter_context(self._folder)
            with self._folder.turn():
                if self._merge_stored_manifest():
                    self.fingerprints = RegionStore(self.path).fingerprints()
            self._held = held.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        with self._held:
            if self._folder.shared and kind is None:  # the lock must outlast every process's last shard
                on_every_process(self._commit)
            elif kind is None or self._draft:
                self._commit()

    @cached_property
    def sources(self) -> PhotoSources:
        """Changes to them are saved with the next shard."""
        return PhotoSources(self.path)

    def admit(self, offered: Mapping[str, Sighting], photo_of: Callable[[str], str | None]) -> dict[str, str]:
        """As `PhotoSources.admit`. Only the files whose names are contested are asked for their digests."""
        store = cache(self.committed)
        held = cache(lambda: set(store().photos().values()))

        def claim(key: str) -> Claim:
            if (photo := photo_of(key)) in (None, store().photo_of(key)) or not store().knows_file(key):
                return "same"
            return "renamed" if photo in held() else "unknown"

        return self.sources.admit(offered, self.fingerprints, claim)

    def add(
        self,
        key: str,
        regions: Regions,
        fingerprint: str | None = None,
        annotated: bool = False,
        photo: str = "",
        traits: Traits | None = None,
    ) -> None:
        """`fingerprint` is a digest of what the regions were made from, and `photo` the `photo_digest` of the file."""
        if not (len(regions) or self._manifest.get("without_photos")) or len(regions) > MOST_REGIONS:
            raise UserError(f"{key} has {len(regions) or 'no'} regions. A photo must have 1 to {MOST_REGIONS:,}.")
        replace(regions, features=regions.features.half()).check_finite(key)
        self._fix_width("feature_size", regions.features.shape[1], key)
        if regions.class_probs is not None:
            self._fix_width("num_classes", regions.class_probs.shape[1], key)
        if key in self._added:  # only committed rows can be replaced
            self._commit()
        fingerprint = fingerprint or regions_digest(regions)
        both = fingerprint if photo == fingerprint else fingerprint + (photo or stored_digest(regions))
        row = {"key": key, "width": regions.size[0], "height": regions.size[1], "num_regions": len(regions)}
        row |= {"annotated": annotated, "fingerprint": both}
        row |= {"objects": regions.objects, "attributes": regions.attributes} | (traits or Traits())._asdict()
        arrays = _packed(regions)
        with stops_deferred():
            self._draft = draft = self._draft or self._begin()
            self._rows.append(row | arrays)
            self._pending_bytes += sum(map(len, arrays.values()))
            if key in self.fingerprints:
                self._outdated.add(key)
            self._added.add(key)
            self.fingerprints[key] = fingerprint
            if self._pending_bytes >= BATCH_BYTES or len(self._rows) >= BATCH_ROWS:
                self._draft = None  # after a failed write it must not be committed
                self._draft = self._with_rows_written(draft)
        if draft.file.tell() >= SHARD_BYTES or time.monotonic() >= self._deadline:
            self._commit()

    def copy(self, store: RegionStore, key: str, new_key: str) -> None:
        fingerprint = store.table["fingerprint"][store.row_of(key)].as_py()[:DIGITS]
        self.add(new_key, store[key], fingerprint, store.is_annotated(key), store.photo_of(key), store.traits(key))

    def committed(self) -> RegionStore:
        """The store with all that was added. Its maps outlive the shards that later additions replace."""
        if self._draft:
            self._commit()
        with self._folder.turn():
            return RegionStore(self.path)

    def remove(self, keys: Collection[str]) -> None:
        self._outdated.update(keys)
        for key in keys:
            del self.fingerprints[key]
            self.sources.files.pop(key, None)

    def _fix_width(self, name: str, width: int, key: str) -> None:
        if self._manifest[name] is None:
            self._manifest[name] = width
        if self._manifest[name] != width:
            raise UserError(f"{key} has {name} {width}, but the store {self.path} has {self._manifest[name]}.")

    def _merge_stored_manifest(self) -> bool:
        if exists := (self.path / MANIFEST).exists():
            stored, own = read_manifest(self.path), self._manifest
            if bool(stored.get("without_photos")) != bool(own.get("without_photos")):
                raise UserError(
                    f"{self.path} cannot hold both photos and boxes without photos. Give each a store of its own, "
                    f"and name both after --regions."
                )
            require_same_extractor(stored["extractor"], own["extractor"], f"The store {self.path}", "this run")
            self._manifest = stored | {key: own[key] for key in ("feature_size", "num_classes") if stored[key] is None}
            self._manifest["format_version"] = FORMAT_VERSION
        return exists

    def _begin(self) -> ShardDraft:
        with self._folder.turn():
            if not self._merge_stored_manifest():  # it marks the folder as a store before any shard is in it
                self._list({}, [])
        self._deadline = time.monotonic() + SHARD_SECONDS
        return self._folder.begin("regions", SCHEMA)

    def _with_rows_written(self, draft: ShardDraft) -> ShardDraft:
        rows, self._rows, self._pending_bytes = self._rows, [], 0
        if rows:
            draft.stream.write_batch(pa.RecordBatch.from_pylist(rows, SCHEMA))
        return draft

    def _commit(self) -> None:
        with stops_deferred(), self._folder.turn():
            draft, self._draft = self._draft, None
            if not self._merge_stored_manifest():
                return
            earlier = shard_names(self.path)
            checksums = self._checksums_of_kept(earlier)
            if draft:
                shard = self._folder.finish(self._with_rows_written(draft))
                checksums[shard.path.name] = shard.checksum
            self._list(checksums, earlier)
            self._added, self._outdated = set(), set()

    def _checksums_of_kept(self, names: list[str]) -> dict[str, str]:
        known = self._manifest["checksums"]
        if not self._outdated and all(name in known for name in names):
            return {name: known[name] for name in names}
        kept = self._folder.without(RegionStore(self.path).shards, self._outdated)
        return {shard.path.name: shard.checksum for shard in kept}

    def _list(self, checksums: dict[str, str], earlier: list[str]) -> None:
        """`state.json` is what commits. The manifest goes first, so that no listed shard lacks its checksum."""
        listings = {MANIFEST: self._manifest | {"checksums": checksums}} | dataset_files(checksums, DESCRIPTION)
        if (self.path / INFO).exists():
            del listings[INFO]
        if "sources" in vars(self):  # before the rows, so that no stop leaves a photo whose file is unknown
            listings = {MANIFEST: listings[MANIFEST]} | self.sources.changed_files() | listings
        self._folder.commit(listings, checksums, earlier)
        if SOURCES in listings:
            self._folder.owned.claim(SOURCES_OF_FORMAT_1)
            self._folder.owned.remove([SOURCES_OF_FORMAT_1])


def _packed(regions: Regions) -> dict[str, bytes]:
    arrays = {name: getattr(regions, "stored_positions" if name == "positions" else name) for name in ARRAY_TYPES}
    return {
        name: values.float().numpy(force=True).astype(ARRAY_TYPES[name]).tobytes()
        for name, values in arrays.items()
        if values is not None
    }


def dataset_files(shards: Collection[str], description: str) -> dict[str, object]:
    """The two files by which `datasets.load_from_disk` opens a folder of Arrow shards."""
    state = {"_data_files": [{"filename": name} for name in shards], "_fingerprint": digest(list(shards))[:16]}
    unset = dict.fromkeys(["_format_columns", "_format_type", "_split"])
    formats = {"_format_kwargs": {}, "_output_all_columns": False}
    return {INFO: {"description": description}, STATE: state | unset | formats}


def save_regions(
    regions: Mapping[str, Regions] | Iterable[tuple[str, Regions]],
    output_dir: PathLike,
    *,
    class_names: list[str] | None = None,
    annotated: bool = False,
) -> RegionStore:
    """Write your own regions to a store. A key that is already there is replaced.

    Args:
        regions: Each photo's key and `Regions`, as a mapping or as pairs.
        output_dir: A new store, or one to add to.
        class_names: Names of the columns of `class_probs`, background first.
        annotated: People, not a detector, drew the boxes.
    """
    pairs = iter(regions.items() if isinstance(regions, Mapping) else regions)
    first = next(pairs, None)
    if first is None:
        raise UserError("There are no regions to save.")
    with StoreWriter(output_dir, first[1].extractor, class_names) as writer:
        for key, photo in chain([first], pairs):
            require_same_extractor(first[1].extractor, photo.extractor, first[0], key)
            photo.check(key)
            writer.add(key, photo, annotated=annotated)
    return RegionStore(output_dir)
