"""Writing region stores: from given regions, from photos (`uniter extract`), or from a table of boxes."""

import logging
import re
import time
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
from tqdm.auto import tqdm

from ..processing.extractor_base import REVISION, Device, Extractor, Settings, load_extractor, require_same_extractor
from ..processing.graphs import chosen_runtime
from ..processing.photo import UnreadablePhoto, read_photo
from ..processing.regions import MOST_REGIONS, Regions, checked_boxes
from ..runtime.errors import UserError
from ..runtime.files import PathLike, digest
from ..runtime.processes import gather, on_every_process, on_main, rank_and_count, stops_deferred, termination_unwinds
from .digests import Traits, photo_digest, regions_digest, stored_digest, traits_of
from .examples import Examples
from .keys import find_keys
from .photos import SOURCES, SOURCES_OF_FORMAT_1, Claim, PhotoFile, PhotoReaders, PhotoSources, Sighting, open_photos
from .shards import FORMAT_VERSION, Manifest, ShardDraft, ShardedFolder
from .store import ARRAY_TYPES, FORMAT, INFO, MANIFEST, SCHEMA, STATE, RegionStore, read_manifest, shard_names
from .tables import BOX, IMAGE, Column, TableSource, as_list, as_tables, list_of, parse_box, parse_count, parse_text

logger = logging.getLogger(__name__)

Add = Callable[..., None]  # `StoreWriter.add` for one key, which still needs the regions and traits

BATCH_BYTES = 32 << 20  # each batch costs its readers some kilobytes of memory, and a terabyte has many
BATCH_ROWS = 8192
SHARD_BYTES = 512 << 20
SHARD_SECONDS = 300
DESCRIPTION = "UNITER region features"
GPU_THREADS = 4  # enough to decode while the GPU computes


class StoreWriter(ShardedFolder):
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
        super().__init__(path, "store", MANIFEST, shared)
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

    def _open(self, held: ExitStack) -> None:
        held.enter_context(termination_unwinds())
        super()._open(held)
        with self.turn():
            if self._merge_stored_manifest():
                self.fingerprints = RegionStore(self.path).fingerprints()

    def __exit__(self, *exception: object) -> None:
        with self.held:
            if self.shared and not exception[0]:  # the lock must outlast every process's last shard
                on_every_process(self._commit)
            elif self._draft or not exception[0]:
                self._commit()

    @cached_property
    def sources(self) -> PhotoSources:
        """Changes to them are saved with the next shard."""
        return PhotoSources(self.path)

    def admit(self, files: dict[str, Sighting], readers: PhotoReaders) -> dict[str, str]:
        """As `PhotoSources.admit`. The `files` get their digests where those are known, or their names contested."""
        store = cache(self.committed)
        held = cache(lambda: set(store().photos().values()))

        def claim(key: str) -> Claim:
            with suppress(OSError):  # it will be skipped
                files[key] = files[key]._replace(photo=files[key].photo or photo_digest(readers[key]()))
            if files[key].photo in (None, store().photo_of(key)) or not store().knows_file(key):
                return "same"
            return "renamed" if files[key].photo in held() else "unknown"

        aliases = self.sources.admit(files, self.fingerprints, claim)
        for name, file in files.items():
            if file.photo:
                self.sources.note(aliases.get(name, name), file)
            files[name] = file._replace(photo=self.sources.photo_at(aliases.get(name, name), file))
        return aliases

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

    def committed(self) -> RegionStore:
        """The store with all that was added. Its maps outlive the shards that later additions replace."""
        if self._draft:
            self._commit()
        with self.turn():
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
        with self.turn():
            if not self._merge_stored_manifest():  # it marks the folder as a store before any shard is in it
                self._list({}, [])
        self._deadline = time.monotonic() + SHARD_SECONDS
        return ShardDraft(self, "regions", SCHEMA)

    def _with_rows_written(self, draft: ShardDraft) -> ShardDraft:
        rows, self._rows, self._pending_bytes = self._rows, [], 0
        if rows:
            draft.stream.write_batch(pa.RecordBatch.from_pylist(rows, SCHEMA))
        return draft

    def _commit(self) -> None:
        with stops_deferred(), self.turn():
            draft, self._draft = self._draft, None
            if not self._merge_stored_manifest():
                return
            earlier = shard_names(self.path)
            checksums = self._checksums_of_kept(earlier)
            if draft:
                shard = self._with_rows_written(draft).finish()
                checksums[shard.path.name] = shard.checksum
            self._list(checksums, earlier)
            self._added, self._outdated = set(), set()

    def _checksums_of_kept(self, names: list[str]) -> dict[str, str]:
        known = self._manifest["checksums"]
        if not self._outdated and all(name in known for name in names):
            return {name: known[name] for name in names}
        kept = self.without(RegionStore(self.path).shards, self._outdated)
        return {shard.path.name: shard.checksum for shard in kept}

    def _list(self, checksums: dict[str, str], earlier: list[str]) -> None:
        """`state.json` is what commits. The manifest goes first, so that no listed shard lacks its checksum."""
        listings = {MANIFEST: self._manifest | {"checksums": checksums}} | dataset_files(checksums, DESCRIPTION)
        if (self.path / INFO).exists():
            del listings[INFO]
        if "sources" in vars(self):  # before the rows, so that no stop leaves a photo whose file is unknown
            listings = {MANIFEST: listings[MANIFEST]} | self.sources.changed_files() | listings
        self.commit(listings, checksums, earlier)
        if SOURCES in listings:
            self.owned.claim(SOURCES_OF_FORMAT_1)
            self.owned.remove([SOURCES_OF_FORMAT_1])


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


def _parse_names(cell: object) -> list[str]:
    return list(map(parse_text, [cell] if (items := as_list(cell)) is None else items))


BOXES = Column("boxes", pa.list_(BOX.type), list_of(parse_box), required=True, stand_in="box")
SIZE = [Column(side, pa.int32(), parse_count, required=True) for side in ("width", "height")]
NAMES = Column("names", pa.list_(pa.string()), _parse_names, required=True, stand_in="name", separable=True)
NAME = Column("name", pa.string(), parse_text)


@dataclass
class GivenBoxes:
    """One photo's boxes, and where they were written, for error messages."""

    corners: list[list[float]]
    origin: str


def _box_rows(
    source: TableSource, more: list[Column], columns: Mapping[str, str] | None, encoding: str | None
) -> tuple[Examples, Iterator[dict[str, Any]]]:
    table = Examples.read("boxes", as_tables(source, None, columns, None, encoding), [IMAGE, *more, BOXES, BOX])
    rows = (row for batch in table.table.to_batches(10_000) for row in batch.to_pylist())
    return table, (row | {"boxes": [row["box"]]} if row["boxes"] is None else row for row in rows)


def _add_boxes(known: list[Any], boxes: Iterable[Any], where: str) -> None:
    """A photo's boxes keep the order written. Later rows add only those that it does not have yet."""
    known += [box for box in boxes if box not in known]
    if len(known) > MOST_REGIONS:
        raise UserError(f"{where}: there are over the {MOST_REGIONS:,} boxes that a photo takes.")


def read_boxes(
    source: TableSource, keys: Collection[str], columns: Mapping[str, str] | None, encoding: str | None
) -> dict[str, GivenBoxes]:
    table, rows = _box_rows(source, [], columns, encoding)
    found, given = find_keys(table.keys, keys, table.where_photo).to_pylist(), dict[str, GivenBoxes]()
    for row, photo in zip(rows, table.photos[:, 0], strict=True):
        if (key := found[photo]) in given:
            given[key].origin = f"{row['source']}, rows of {key}"
            _add_boxes(given[key].corners, row["boxes"], given[key].origin)
        elif row["boxes"]:
            given[key] = GivenBoxes(row["boxes"], f"{row['source']}, row {row['row']} ({key})")
    if not given:
        raise UserError(f"{row['source']} holds no boxes.")
    if len(given) < len(keys):
        logger.warning("%d photos have no box in %s and are left out.", len(keys) - len(given), row["source"])
    return given


def store_boxes(
    source: TableSource, output_dir: PathLike, columns: Mapping[str, str] | None, encoding: str | None
) -> None:
    """A store without photos. Every row is checked before any is written."""
    sizes, named_boxes = dict[str, tuple[int, int]](), defaultdict[str, list[tuple[str, list[float]]]](list)
    for row in _box_rows(source, [*SIZE, NAMES, NAME], columns, encoding)[1]:
        where, size = f"{row['source']}, row {row['row']} ({row['image']})", (row["width"], row["height"])
        corners, names = row["boxes"], [row["name"]] if row["names"] is None else row["names"]
        if len(names) != len(corners) or not all(names):
            raise UserError(f"{where}: there are {len(corners)} boxes and the names {names!r:.80}. Name each box.")
        if not min(size):
            raise UserError(f"{where}: `width` and `height` are the photo's in pixels, and cannot be 0.")
        clipped = checked_boxes(corners, size, where).tolist() if corners else []
        if (earlier := sizes.setdefault(row["image"], size)) != size:
            raise UserError(f"{where}: its size is {size}, and {earlier} in an earlier row. Correct one.")
        _add_boxes(named_boxes[row["image"]], zip(names, clipped, strict=True), where)
    with StoreWriter(output_dir, None, None, without_photos=True) as writer:
        for key, pairs in tqdm(named_boxes.items(), "Storing", unit="photo", delay=3):
            names, boxes = [name for name, _ in pairs], torch.tensor([box for _, box in pairs]).view(-1, 4)
            if writer.fingerprints.get(key) != (fingerprint := digest(sizes[key], boxes.numpy(), names)):
                regions = Regions(torch.empty(len(boxes), 0), boxes, sizes[key], objects=names)
                writer.add(key, regions, fingerprint, annotated=True, photo=digest("without photos", key))


@dataclass
class ExtractionReport:
    extracted: int = 0
    unchanged: int = 0
    reused: int = 0  # renamed, moved or copied, so their regions were there under another key
    reasons: dict[str, str] = field(default_factory=dict)  # why each photo that was skipped cannot be read
    aliases: dict[str, str] = field(default_factory=dict)  # the stored key of each file that is there under another
    passed_over: int = 0
    unreadable_folders: list[str] = field(default_factory=list)

    @property
    def skipped(self) -> list[str]:
        return list(self.reasons)

    def __add__(self, other: "ExtractionReport") -> "ExtractionReport":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return ExtractionReport(*(one | two if isinstance(one, dict) else one + two for one, two in pairs))

    def left_out(self) -> dict[str, object]:
        return {"skipped": self.skipped, "passed_over": self.passed_over, "unreadable_folders": self.unreadable_folders}

    def summary(self) -> dict[str, object]:
        return {"extracted": self.extracted, "unchanged": self.unchanged, "reused": self.reused} | self.left_out()


def extract_regions(
    photos: PathLike | Sequence[PathLike] | None = None,
    output_dir: PathLike | None = None,
    extractor: str | Extractor | None = None,
    *,
    boxes: TableSource | None = None,
    without_photos: bool = False,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    shard: str | None = None,
    shared: bool = False,
    device: Device = None,
    runtime: str | None = None,
) -> RegionStore:
    """Extract photos into a store, adding new ones and refreshing those that were edited.

    Args:
        photos: Folders, tar or zip archives, or single photos.
        output_dir: A new store, or one to bring up to date. Another photo under a key that it has is refused.
        extractor: An extractor or the name of one, if not the store's own or the default.
        boxes: A table with the columns `image` and `boxes` (or `box`). Only the photos that it names are extracted.
        without_photos: Store that table alone, which then also has `width`, `height` and the boxes' `names`.
        columns: Our column names to that table's.
        encoding: That table's, if it is not UTF-8.
        shard: Such as "3/64": one of 64 parts of the photos, each for a store of its own.
        shared: Every process of a launch makes this call, and they divide the photos.
        device, runtime: As for `load_extractor`. By default, one that is given stays as it is.
    """
    if output_dir is None:
        raise UserError("Give the store's folder as `output_dir`.")
    if without_photos:
        if boxes is None or photos or extractor or shard:
            raise UserError("--without-photos takes --boxes TABLE, and no photos, extractor or --shard.")
        store_table = partial(store_boxes, boxes, output_dir, columns, encoding)
        on_main(store_table) if shared else store_table()
    elif not photos:
        raise UserError("Give the folders or archives of photos, or --boxes TABLE with --without-photos.")
    else:
        chosen = extractor_for(output_dir, extractor, device=device, runtime=runtime and chosen_runtime(runtime))
        extract_photos(photos, output_dir, chosen, boxes, columns, shard, shared, encoding)
    return RegionStore(output_dir)


def extractor_for(store: PathLike, extractor: str | Extractor | None = None, **settings: Any) -> Extractor:
    """Unless one is named, a store that exists keeps its own. `settings` are as for `load_extractor`."""
    if isinstance(extractor, Extractor):
        return extractor.running_on(settings.get("device"), settings.get("runtime"))
    if extractor is None and Path(store, MANIFEST).is_file():
        with suppress(UserError):  # writing to it will say what is wrong
            own = dict(read_manifest(Path(store))["extractor"] or {})
            extractor = own.pop("name", None)
            stale = {*settings, *(name + REVISION for name in settings)}
            settings |= {name: value for name, value in own.items() if value is not None and name not in stale}
    return load_extractor(extractor, **settings)


def extract_photos(
    photos: PathLike | Sequence[PathLike],
    output_dir: PathLike,
    extractor: Extractor,
    boxes: TableSource | None = None,
    columns: Mapping[str, str] | None = None,
    shard: str | None = None,
    shared: bool = False,
    encoding: str | None = None,
    spare: RegionStore | None = None,
) -> ExtractionReport:
    part, parts = parse_shard(shard or "1/1")
    with open_photos(photos) as listed:
        given = None if boxes is None else read_boxes(boxes, listed, columns, encoding)
        named = (key for key in listed if given is None or key in given)
        # By the key alone, so that adding photos moves none to another shard.
        wanted = {key: listed[key] for key in named if zlib.crc32(key.encode()) % parts == part}
        if not wanted:
            raise UserError(f"None of the {len(listed)} photos falls in shard {shard}. Use fewer shards.")
        report = fill_store(wanted.items(), len(wanted), output_dir, extractor, given, shared, wanted, spare)
    return replace(report, passed_over=listed.passed_over.total(), unreadable_folders=listed.unreadable_folders)


def parse_shard(text: str) -> tuple[int, int]:
    """Job arrays count from 0 or from 1. Either covers every photo, since N/N is 0/N."""
    numbers = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    part, parts = map(int, numbers.groups()) if numbers else (1, 0)
    if not parts or part > parts:
        raise UserError(f"A shard is a job's number and the count of jobs, such as 3/64, not '{text}'.")
    return part % parts, parts


def fill_store(
    photos: Iterable[tuple[str, Callable[[], bytes]]],
    count: int,
    output_dir: PathLike,
    extractor: Extractor,
    boxes: Mapping[str, GivenBoxes] | None = None,
    shared: bool = False,
    listed: Mapping[str, PhotoFile] | None = None,
    spare: RegionStore | None = None,
) -> ExtractionReport:
    """With `shared`, every process of a launch calls it with the same photos, and takes its share of them.

    The store notes where the `listed` photos are, reads them only when they have changed, and keeps them from being
    replaced by others of the same name. A photo that it or the `spare` store has under any key is not extracted again.
    """
    rank, processes = rank_and_count() if shared else (0, 1)
    with (
        _pool(extractor) as (pool, size),  # it ends last, so that a stop saves before it waits for any photo
        StoreWriter(output_dir, extractor.settings, extractor.class_names, processes > 1) as writer,
    ):
        filling, files = _Filling(writer, extractor, pool, spare), dict[str, Sighting]()
        if listed:
            files = {} if rank else {name: Sighting.of(name, file) for name, file in listed.items()}
            filling.report.aliases, files = writer.once(lambda: (writer.admit(files, listed), files))
        share = islice(_each_file_once(photos, filling.report.aliases), rank, None, processes)
        total, seen = -(-count // processes), list[tuple[str, Sighting]]()
        for name, key, read in tqdm(share, "Extracting", total, unit="photo", mininterval=1, disable=rank > 0):
            file = files.get(name)
            if (photo := filling.take(key, read, boxes[name] if boxes else None, file)) and file and not file.photo:
                file = file._replace(photo=photo)
                seen.append((key, file)) if rank else writer.sources.note(key, file)
            filling.store_all_but(2 * size)
        report = filling.finish()
        others = gather(seen) if processes > 1 else []
        for key, file in () if rank else chain(*others):  # the main process alone writes where the files are
            writer.sources.note(key, file)
    if processes > 1:
        report = sum(gather(report), ExtractionReport())
    if not report.extracted + report.unchanged + report.reused:
        raise UserError(f"None of the {count} photos could be read.")
    return report


class _Filling:
    """Gives each key the regions of its photo, by the least work that will do."""

    def __init__(self, writer: StoreWriter, extractor: Extractor, pool: Executor, spare: RegionStore | None) -> None:
        self.writer, self.extractor, self.pool, self.report = writer, extractor, pool, ExtractionReport()
        self._store = writer.committed() if writer.fingerprints else None
        self._made_of = _made_of(self._store)
        self._held = {made_of: (spare, key) for key, made_of in _made_of(spare).items()}
        self._held |= {made_of: (self._store, key) for key, made_of in self._made_of.items()}
        self._running: deque[tuple[str, Add, Future[tuple[Regions, Traits]]]] = deque()
        self._begun_as, self._copies = dict[str, str](), list[tuple[str, Add, str]]()

    def take(self, key: str, read: Callable[[], bytes], given: GivenBoxes | None, file: Sighting | None) -> str | None:
        """Returns the photo's digest, if it can be read."""
        content = cache(read)
        try:
            photo = (file and file.photo) or photo_digest(content())
            fingerprint = photo_digest(content(), given.corners) if given else photo
            is_unchanged = self._made_of.get(key) == fingerprint
            store, stored = (self._store, key) if is_unchanged else self._held.get(fingerprint, (None, key))
            lacks_traits = file and store and not store.traits(stored).thumbnail  # format 1 kept none
            traits = traits_of(content()) if lacks_traits else None
            to_extract = b"" if store else content()
        except (OSError, UnreadablePhoto) as error:
            self._skip(key, getattr(error, "reason", error))
            return None
        add = partial(self.writer.add, key, fingerprint=fingerprint, annotated=given is not None, photo=photo)
        if store is not None:
            if traits or not is_unchanged:
                add(store[stored], traits=traits or store.traits(stored))
            self.report.unchanged += is_unchanged
            self.report.reused += not is_unchanged
        elif (original := self._begun_as.setdefault(fingerprint, key)) != key:
            self._copies.append((key, add, original))
        else:
            self.extractor.load(detect=given is None)
            self._running.append((key, add, self.pool.submit(_extract_one, self.extractor, to_extract, given)))
        return photo

    def store_all_but(self, count: int) -> None:
        while len(self._running) > count:
            key, add, future = self._running.popleft()
            try:
                regions, traits = future.result()
            except UnreadablePhoto as error:
                self._skip(key, error.reason)
            else:
                add(regions, traits=traits)
                self.report.extracted += 1

    def finish(self) -> ExtractionReport:
        self.store_all_but(0)
        store = cache(self.writer.committed)
        for key, add, original in self._copies:
            if original in self.report.reasons:
                self._skip(key, self.report.reasons[original])
            else:
                add(store()[original], traits=store().traits(original))
                self.report.reused += 1
        return self.report

    def _skip(self, key: str, reason: object) -> None:
        logger.warning("Skipped %s: %s", key, reason)
        self.report.reasons[key] = str(reason)


def _made_of(store: RegionStore | None) -> dict[str, str]:
    """For each key, a digest of the photo, and of the boxes if they were given."""
    if store is None:
        return {}
    fingerprints, annotated = store.fingerprints(), store.catalog["annotated"].to_pylist()
    pairs = zip(store.photos().items(), annotated, strict=True)
    return {key: fingerprints[key] if has_boxes else photo for (key, photo), has_boxes in pairs}


def _each_file_once(
    photos: Iterable[tuple[str, Callable[[], bytes]]], aliases: Mapping[str, str]
) -> Iterator[tuple[str, str, Callable[[], bytes]]]:
    """Each photo's name as given, and its key in the store."""
    seen = set()
    for name, read in photos:
        if (key := aliases.get(name, name)) not in seen:
            seen.add(key)
            yield name, key, read


def _extract_one(extractor: Extractor, content: bytes, given: GivenBoxes | None) -> tuple[Regions, Traits]:
    photo = read_photo(content)
    return extractor(photo, given and checked_boxes(given.corners, photo.size, given.origin)), traits_of(content, photo)


@contextmanager
def _pool(extractor: Extractor) -> Iterator[tuple[ThreadPoolExecutor, int]]:
    """One photo on each core, which keeps cores busier than splitting one photo among them."""
    threads = torch.get_num_threads()
    for_gpu = max(GPU_THREADS, 3 * extractor.gpu_batch)  # a batch in each of two networks, and one being decoded
    size = {"cpu": threads, "mps": 1}.get(torch.device(extractor.device).type, for_gpu)  # MPS crashes on two
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(size)
    try:
        yield pool, size
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
