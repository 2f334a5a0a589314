"""Running an extractor over many photos into a region store."""

import logging
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from ..processing.extractor_base import REVISION, Extractor
from ..processing.extractors import load_extractor
from ..processing.photo import UnreadablePhoto, read_photo
from ..processing.regions import Regions, checked_boxes
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.processes import gather, on_main, rank_and_count
from .boxes_table import GivenBoxes, read_boxes, store_boxes
from .digests import photo_digest
from .near_duplicates import Traits, traits_of
from .photos import PhotoFile, open_photos
from .store import MANIFEST, RegionStore, read_manifest
from .store_writer import StoreWriter
from .tables import TableSource

logger = logging.getLogger(__name__)

GPU_THREADS = 4  # enough to decode while the GPU computes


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
        chosen = extractor_for(output_dir, extractor)
        extract_photos(photos, output_dir, chosen, boxes, columns, shard, shared, encoding)
    return RegionStore(output_dir)


def extractor_for(store: PathLike, extractor: str | Extractor | None = None, **settings: Any) -> Extractor:
    """Unless one is named, a store that exists keeps its own. `settings` are as for `load_extractor`."""
    if isinstance(extractor, Extractor):
        return extractor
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
) -> ExtractionReport:
    part, parts = parse_shard(shard or "1/1")
    with open_photos(photos) as listed:
        given = None if boxes is None else read_boxes(boxes, listed, columns, encoding)
        wanted = {key: file for key, file in listed.items() if given is None or key in given}
        # By the key alone, so that adding photos moves none to another shard.
        wanted = {key: file for key, file in wanted.items() if zlib.crc32(key.encode()) % parts == part}
        if not wanted:
            raise UserError(f"None of the {len(listed)} photos falls in shard {shard}. Use fewer shards.")
        report = fill_store(wanted.items(), len(wanted), output_dir, extractor, given, shared, wanted)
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
) -> ExtractionReport:
    """With `shared`, every process of a launch calls it with the same photos, and takes its share of them.

    The store notes where the `listed` photos are, and keeps them from being replaced by others of the same name.
    """
    rank, processes = rank_and_count() if shared else (0, 1)
    report = ExtractionReport()
    running: deque[tuple[str, str, str, Future[tuple[Regions, Traits]]]] = deque()

    def skip(key: str, reason: object) -> None:
        logger.warning("Skipped %s: %s", key, reason)
        report.reasons[key] = str(reason)

    def store_oldest() -> None:
        key, fingerprint, photo, future = running.popleft()
        try:
            regions, traits = future.result()
            writer.add(key, regions, fingerprint, boxes is not None, photo, traits)
            report.extracted += 1
        except UnreadablePhoto as error:
            skip(key, error.reason)

    def reuse(key: str, fingerprint: str, photo: str, original: str) -> None:
        writer.add(key, earlier[original], fingerprint, boxes is not None, photo, earlier.traits(original))
        report.reused += 1

    with (
        _pool(extractor) as (pool, size),  # it ends last, so that a stop saves before it waits for any photo
        StoreWriter(output_dir, extractor.settings, extractor.class_names, processes > 1) as writer,
    ):
        earlier = writer.committed() if writer.fingerprints else {}
        stored_as = {fingerprint: key for key, fingerprint in writer.fingerprints.items()}
        begun_as, copies = dict[str, str](), list[tuple[str, str, str]]()
        if listed:
            report.aliases = on_main(lambda: _admit(listed, writer)) if shared else _admit(listed, writer)
        share = islice(_each_file_once(photos, report.aliases), rank, None, processes)
        total = -(-count // processes)
        for name, key, read in tqdm(share, "Extracting", total, unit="photo", mininterval=1, disable=rank > 0):
            try:
                content = read()
            except OSError as error:
                skip(key, error)
                continue
            given, photo = boxes[name] if boxes else None, photo_digest(content)
            fingerprint = photo_digest(content, given.corners) if given else photo
            if writer.fingerprints.get(key) == fingerprint:
                report.unchanged += 1
            elif fingerprint in stored_as:
                reuse(key, fingerprint, photo, stored_as[fingerprint])
            elif begun_as.setdefault(fingerprint, key) != key:
                copies.append((key, fingerprint, photo))
            else:
                extractor.load(detect=boxes is None)
                running.append((key, fingerprint, photo, pool.submit(_extract_one, extractor, content, given)))
            if len(running) > 2 * size:
                store_oldest()
        while running:
            store_oldest()
        earlier = writer.committed() if copies and report.extracted else {}
        for key, fingerprint, photo in copies:
            if (original := begun_as[fingerprint]) in report.reasons:
                skip(key, report.reasons[original])
            else:
                reuse(key, fingerprint, photo, original)
    if processes > 1:
        report = sum(gather(report), ExtractionReport())
    if not report.extracted + report.unchanged + report.reused:
        raise UserError(f"None of the {count} photos could be read.")
    return report


def _admit(listed: Mapping[str, PhotoFile], writer: StoreWriter) -> dict[str, str]:
    store = cache(lambda: RegionStore(writer.path))

    def is_same(key: str) -> bool | None:
        try:
            return store().holds_file(key, photo_digest(listed[key]()))
        except OSError:  # it will be skipped
            return None

    return writer.sources.admit({key: file.origin for key, file in listed.items()}, writer.fingerprints, is_same)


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
    size = {"cpu": threads, "mps": 1}.get(torch.device(extractor.device).type, GPU_THREADS)  # MPS crashes on two
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(size)
    try:
        yield pool, size
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
