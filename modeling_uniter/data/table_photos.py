"""The photos that a table names or holds, or that an album has, found and extracted."""

import filecmp
import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..processing.extractor_base import Extractor
from ..runtime.errors import UserError
from ..runtime.files import PathLike, read_json
from .examples import Examples
from .extraction import ExtractionReport, fill_store
from .keys import AMBIGUOUS, match_places, missing_photo, path_of, require_own_photos, stores_in
from .photos import PhotoFile, PhotoFinder, PhotoListing, PhotoSources, image_key, open_photos, photo_file
from .store import MANIFEST, RegionSource, RegionStore
from .tables import Column, Table, is_embedded

logger = logging.getLogger(__name__)

Photos = PathLike | Sequence[PathLike]

INDEX_MANIFEST, INDEX_REGIONS = "index.json", "regions"


@dataclass
class NamedPhotos:
    """`parts` name each photo by its key: one of `readers`, or that of a picture that their tables hold."""

    parts: list[Examples]
    readers: dict[str, PhotoFile]
    tables: Sequence[Table]
    columns: Sequence[Column]

    @property
    def keys(self) -> set[str]:
        return {key for part in self.parts for key in part.keys.to_pylist()}

    def __iter__(self) -> Iterator[tuple[str, Callable[[], bytes]]]:
        pending = self.keys
        yield from ((key, read) for key, read in self.readers.items() if key in pending)  # in their archives' order
        pending.difference_update(self.readers)
        for table in self.tables if pending else ():
            for key, picture in table.pictures(self.columns):
                if key in pending:
                    pending.remove(key)
                    yield key, picture.__bytes__


@contextmanager
def named_photos(
    parts: Sequence[Examples], tables: Sequence[Table], columns: Sequence[Column], images: Photos | None
) -> Iterator[NamedPhotos]:
    """A name is joined to a photo of `images`, unless it is the path of another file."""
    with open_photos(images) if images else nullcontext(PhotoListing()) as given:
        known, files = list(given), dict[str, Path]()
        holder = " + ".join(map(str, places_of(images or ())))

        def key_of(name: str, place: int, folders: Collection[Path]) -> str | None:
            if name in given or is_embedded(name):
                return name
            key = None if place == AMBIGUOUS else known[place]
            if (file := _file_at(name, folders)) is None or (key and _is_same_photo(given[key], file)):
                return key
            if not file.samefile(files.setdefault(name, file)):  # another table's photo has this name
                files[name := image_key(str(file))] = file
            return name

        def joined(examples: Examples) -> Examples:
            names, folders = examples.keys.to_pylist(), examples.folders
            places = match_places(examples.keys, known).fill_null(AMBIGUOUS).to_pylist()
            keys = [key_of(name, place, folders) for name, place in zip(names, places, strict=True)]
            if None in keys:
                name, where = names[keys.index(None)], examples.where_photo(keys.index(None))
                if images:
                    raise missing_photo(name, keys.count(None), len(keys), known, where, holder)
                raise UserError(
                    f"{where}: there is no file '{name}' here or beside the table. "
                    f"Give --images PHOTOS or --regions STORE."
                )
            found = pa.array(keys, pa.string())
            guessed = pc.if_else(pc.is_in(found, pa.array(list(files), pa.string())), found, examples.keys)
            require_own_photos(guessed, found, given, folders, examples.where_photo, holder)
            return examples.with_keys(found)

        found = list(map(joined, parts))
        yield NamedPhotos(found, given | {key: photo_file(file) for key, file in files.items()}, tables, columns)


def _file_at(name: str, folders: Collection[Path]) -> Path | None:
    files = [folder / name for folder in sorted(folders) if os.path.isfile(folder / name)]
    for other in files[1:]:
        if not (other.samefile(files[0]) or filecmp.cmp(files[0], other, shallow=False)):
            raise UserError(f"'{name}' could be {files[0]} or {other}. Write its full path in the table.")
    return next(iter(files), None)


def _is_same_photo(read: Callable[[], bytes], file: Path) -> bool:
    try:
        return read() == photo_file(file)()
    except OSError:  # extraction names it
        return True


def extract_named(
    parts: Sequence[Examples],
    tables: Sequence[Table],
    columns: Sequence[Column],
    images: Photos | None,
    store: PathLike,
    make_extractor: Callable[[], Extractor],
    shared: bool = False,
    is_cache: bool = True,
) -> tuple[list[Examples], ExtractionReport]:
    """The parts with the store's keys.

    Args:
        shared: The processes of a launch divide the work.
        is_cache: A photo may replace another of the same name, which a user's store refuses.
    """
    with named_photos(parts, tables, columns, images) as photos:
        keys = photos.keys
        listed = None if is_cache else {key: file for key, file in photos.readers.items() if key in keys}
        report = fill_store(photos, len(keys), store, make_extractor(), None, shared, listed)
    stored = ([report.aliases.get(key, key) for key in part.keys.to_pylist()] for part in photos.parts)
    return [part.with_keys(pa.array(keys)) for part, keys in zip(photos.parts, stored, strict=True)], report


def rows_showing(examples: Examples, keys: Collection[str]) -> np.ndarray:
    """A mask of the rows that have one of these photos."""
    return np.asarray(pc.is_in(examples.keys, pa.array(list(keys), pa.string())))[examples.photos].any(1)


def without_photos(examples: Examples, skipped: Collection[str]) -> Examples:
    if not (unreadable := rows_showing(examples, skipped)).any():
        return examples
    if unreadable.all():
        raise UserError(f"{examples.where(0)} and on: none of these photos can be read.")
    logger.warning("Left out %d examples whose photos cannot be read.", unreadable.sum())
    return examples.select(np.flatnonzero(~unreadable))


def places_of(images: Photos) -> list[PathLike]:
    return [images] if isinstance(images, str | os.PathLike) else list(images)


def is_index(place: PathLike) -> bool:
    return Path(place, INDEX_MANIFEST).is_file() and Path(place, INDEX_REGIONS, MANIFEST).is_file()


def index_of(source: RegionSource) -> Path | None:
    """The index whose store it is."""
    if isinstance(source, RegionStore) and source.path.name == INDEX_REGIONS and is_index(source.path.parent):
        return source.path.parent
    return None


def stored_photos(source: RegionSource, size: int) -> Iterator[dict[str, str | None]]:
    """Every key with its photo's path, in parts. A store outlives its photos, but an index does not."""
    if sum(map(len, stores := stores_in(source))) < len(source):
        keys = iter(source)
        yield from iter(lambda: dict.fromkeys(islice(keys, size)), {})
        return
    for store in stores:
        index, sources, lost = index_of(store), PhotoSources(store.path), 0
        finder = PhotoFinder([sources], None, read_json(index / INDEX_MANIFEST).get("sources", ()) if index else ())
        pending = iter(store)
        while part := list(islice(pending, size)):
            gone, files = sources.missing(part)[0] if index else (), finder.sightings(part)
            lost += len(gone)
            if paths := {key: path_of(store, key, files[key]) for key in part if key not in gone}:
                yield paths
            for shard in store.shards:
                shard.release()
        if lost:
            logger.warning("Left out %d photos that are gone since %s was brought up to date.", lost, index)
