"""Running an extractor over many photos into a region store."""

import hashlib
import logging
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from PIL import UnidentifiedImageError
from tqdm.auto import tqdm

from ..processing.extractor_base import Extractor
from ..processing.extractors import load_extractor
from ..processing.photo import load_photo
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.processes import gather, rank_and_count
from .boxes_table import GivenBoxes, read_boxes
from .photos import open_photos
from .store import RegionStore
from .store_writer import StoreWriter

logger = logging.getLogger(__name__)

GPU_THREADS = 4  # enough to decode while the GPU computes


@dataclass
class ExtractionReport:
    extracted: int = 0
    unchanged: int = 0
    skipped: list[str] = field(default_factory=list)

    def __add__(self, other: "ExtractionReport") -> "ExtractionReport":
        counts = (self.extracted + other.extracted, self.unchanged + other.unchanged)
        return ExtractionReport(*counts, self.skipped + other.skipped)


def extract_regions(
    photos: PathLike | Sequence[PathLike],
    output_dir: PathLike,
    extractor: str | Extractor = "detr",
    *,
    boxes: Any = None,
    shard: str | None = None,
    shared: bool = False,
) -> RegionStore:
    """Extract folders or tar archives into a store, adding new photos and refreshing changed ones.

    `boxes` is a table with the columns `image` and `boxes` (or `box`); only the photos that it names are extracted.
    `shard`, such as "3/64", takes one of 64 parts of the photos, each for a store of its own.
    With `shared`, every process of a launch makes this call, and they divide the photos.
    """
    chosen = load_extractor(extractor) if isinstance(extractor, str) else extractor
    extract_photos(photos, output_dir, chosen, boxes, shard=shard, shared=shared)
    return RegionStore(output_dir)


def extract_photos(
    photos: PathLike | Sequence[PathLike],
    output_dir: PathLike,
    extractor: Extractor,
    boxes: Any = None,
    columns: Mapping[str, str] | None = None,
    shard: str | None = None,
    shared: bool = False,
) -> ExtractionReport:
    part, parts = parse_shard(shard or "1/1")
    with open_photos(photos) as readers:
        given = None if boxes is None else read_boxes(boxes, readers, columns)
        wanted = {key: read for key, read in readers.items() if given is None or key in given}
        # By the key alone, so that adding photos moves none to another shard.
        wanted = {key: read for key, read in wanted.items() if zlib.crc32(key.encode()) % parts == part}
        if not wanted:
            raise UserError(f"None of the {len(readers)} photos falls in shard {shard}. Use fewer shards.")
        return fill_store(wanted.items(), len(wanted), output_dir, extractor, given, shared)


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
) -> ExtractionReport:
    """With `shared`, every process of a launch calls it with the same photos, and takes its share of them."""
    rank, processes = rank_and_count() if shared else (0, 1)
    report = ExtractionReport()
    running: deque[tuple[str, str, Future[Regions | Exception]]] = deque()

    def skip(key: str, error: Exception) -> None:
        reason = "it is not a picture that Pillow reads" if isinstance(error, UnidentifiedImageError) else error
        logger.warning("Skipped %s: %s", key, reason)
        report.skipped.append(key)
        progress.update()

    def store_oldest() -> None:
        key, fingerprint, future = running.popleft()
        if isinstance(result := future.result(), Exception):
            skip(key, result)
        else:
            writer.add(key, result, fingerprint, annotated=boxes is not None)
            report.extracted += 1
            progress.update()

    with (
        _pool(extractor) as (pool, size),  # it ends last, so that a stop saves before it waits for any photo
        StoreWriter(output_dir, extractor.settings, extractor.class_names, processes > 1) as writer,
        tqdm(
            total=-(-count // processes), desc="Extracting", unit="photo", mininterval=1, disable=rank > 0
        ) as progress,
    ):
        for key, read in islice(photos, rank, None, processes):
            try:
                content = read()
            except OSError as error:
                skip(key, error)
                continue
            given = boxes[key] if boxes else None
            fingerprint = hashlib.sha256(content + repr(given and given.corners).encode()).hexdigest()[:32]
            if writer.fingerprints.get(key) == fingerprint:
                report.unchanged += 1
                progress.update()
                continue
            extractor.load(detect=boxes is None)
            running.append((key, fingerprint, pool.submit(_extract_one, extractor, content, given)))
            if len(running) > 2 * size:
                store_oldest()
        while running:
            store_oldest()
    if processes > 1:
        report = sum(gather(report), ExtractionReport())
    if not report.extracted + report.unchanged:
        raise UserError(f"None of the {count} photos could be read.")
    return report


def _extract_one(extractor: Extractor, content: bytes, given: GivenBoxes | None) -> Regions | Exception:
    try:
        image = load_photo(content)
    except Exception as error:  # Pillow's decoders raise many kinds of error on a damaged file
        return error
    if given is None:
        return extractor(image)
    try:
        return extractor(image, given.corners)
    except ValueError as error:
        raise UserError(f"{given.origin}: {error}") from error


@contextmanager
def _pool(extractor: Extractor) -> Iterator[tuple[ThreadPoolExecutor, int]]:
    """One photo on each core, which keeps cores busier than splitting one photo among them."""
    threads = torch.get_num_threads()
    size = threads if extractor.device == "cpu" else GPU_THREADS
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(size)
    try:
        yield pool, size
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
