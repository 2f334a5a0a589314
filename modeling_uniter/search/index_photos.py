"""The region stores inside an index: one of the photos that are present, and one of those that may come back."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np

from ..data.columns import is_embedded
from ..data.digests import copy_digest, photo_digest, stored_digest
from ..data.extraction import ExtractionReport, extract_photos
from ..data.keys import match_places
from ..data.near_duplicates import Traits, as_thumbnails, have_near_duplicate
from ..data.photo_sources import SOURCES, SOURCES_OF_FORMAT_1, PhotoSources, Sighting
from ..data.photos import open_photos, photo_file
from ..data.store import MANIFEST, RegionSource, RegionStore, UnitedSources
from ..data.store_writer import StoreWriter
from ..data.table_photos import Photos, extract_named
from ..processing.extractor_base import require_same_extractor
from ..processing.regions import Regions
from ..runtime.errors import MISTAKES, UserError
from ..runtime.processes import on_main
from .index_files import GONE, REGIONS
from .index_files import MANIFEST as INDEX_MANIFEST
from .index_model import IndexModel
from .index_rows import COLUMNS, Given


class IndexPhotos:
    """Every process of a launch makes the same calls. They divide the extracting, and the main one writes the rest."""

    def __init__(self, index: Path, model: IndexModel, places_of_format_1: Collection[str]) -> None:
        self.path, self._gone_path, self.model, self.report = index / REGIONS, index / GONE, model, ExtractionReport()
        self._earlier, self._gone = _opened(self.path), _opened(self._gone_path)  # their maps outlive replaced rows
        self._holders = cache(self._find_holders)
        on_main(lambda: self._trace(places_of_format_1))  # it also waits until every process has opened them

    def keys(self) -> list[str]:
        return on_main(lambda: list(_opened(self.path) or ()))

    def copy(self, source: RegionSource, only: Collection[str] | None) -> None:
        """Re-ranking reads regions, and a copy keeps the index whole when the store moves or changes."""
        require_same_extractor(self.model.processor.extractor, source.extractor, self.model.name, source.name)
        for part in (parts := parts_of(source)):
            if part.feature_size != (width := self.model.network.config.region_feature_size):
                raise UserError(f"{part.name} has features of width {part.feature_size}, but the model takes {width}.")
        for part in parts:
            self.report.aliases |= on_main(
                partial(self._copy, part, [key for key in part if only is None or key in only])
            )

    def extract_all(self, images: Photos, shard: str | None) -> None:
        extractor = self.model.extractor()
        self.report += extract_photos(images, self.path, extractor, shard=shard, shared=True, spare=self._gone)

    def extract_named(
        self, given: Given, images: Photos | None, afresh: bool, former: Collection[str]
    ) -> dict[str, str]:
        """Extract the photos that the tables hold or name by their paths and, `afresh`, those named in `images`.

        Returns the keys of those whose names are not their keys.
        """
        names, renamed = given.examples.keys.to_pylist(), dict(self.report.aliases)
        files = {name: [up / name for up in given.folders if os.path.isfile(up / name)] for name in names}
        known = [*self.keys(), *former, *self.report.skipped]
        is_new = np.array(match_places([renamed.get(name, name) for name in names], known).is_null())
        is_new |= [is_embedded(name) or bool(files[name]) for name in names]
        if images and afresh:
            with open_photos(images) as listed:
                is_new |= np.asarray(match_places(names, listed).is_valid())
        elif images:  # those among them were looked at just now
            key_at = {file.path: key for key, its in PhotoSources(self.path).files.items() for file in its}
            for place, name in enumerate(names):
                keys = {key_at.get(photo_file(file).origin) for file in files[name]}
                if len(keys) == 1 and all(keys) and name not in renamed:
                    renamed[name], is_new[place] = str(keys.pop()), False
        if is_new.any():
            new = given.examples.select(np.flatnonzero(is_new[given.examples.photos[:, 0]]))
            (found,), report = extract_named(
                [new], given.tables, COLUMNS, images, self.path, self.model.extractor, shared=True, is_cache=False
            )
            self.report += report
            renamed |= zip(new.values("image"), found.values("image"), strict=True)
        return renamed

    def present(self, prune: bool) -> dict[str, str]:
        """The photo under each key whose file is there. Those of an unplugged drive stay, unless they are elsewhere."""

        def look() -> dict[str, str]:
            photos, sources = store.photos() if (store := _opened(self.path)) else {}, PhotoSources(self.path)
            gone, away = sources.missing({key: files for key, files in sources.files.items() if key in photos})
            at_hand = {photo for key, photo in photos.items() if key not in gone and key not in away}
            gone.update(key for key in away if prune or photos[key] in at_hand)
            return {key: photo for key, photo in photos.items() if key not in gone}

        return on_main(look)

    def is_edit(self, earlier: str, photo: str) -> bool | None:
        """By how they look and when they were taken. A crop and another photo cannot be told apart by looks alone."""
        if not self._holders().keys() >= {earlier, photo}:
            return None
        first, second = (store.traits(key) for store, key in map(self._holders().__getitem__, (earlier, photo)))
        thumbnails = as_thumbnails([second.thumbnail, first.thumbnail])
        if len(thumbnails) == 2 and have_near_duplicate(thumbnails[:1], thumbnails[1:])[0]:
            return True
        return first.taken == second.taken if first.taken and second.taken else None

    def unseen(self) -> set[str]:
        """The photos of the files in the index's folders that it has not read: a renamed one is not to be forgotten."""
        seen = {file[:3] for files in PhotoSources(self.path).files.values() for file in files}
        photos = set()
        for source in filter(os.path.isdir, {source for source, *_ in seen}):
            with suppress(*MISTAKES), open_photos(source) as listed:
                for key, file in listed.items():
                    with suppress(OSError):
                        photos.update([] if Sighting.of(key, file)[:3] in seen else [photo_digest(file())])
        return photos

    def set_aside(self, present: Mapping[str, str], gone: Collection[str]) -> None:
        """Leave only the `present` keys in the store, and only the `gone` photos in the other."""
        store, holders = RegionStore(self.path), self._holders()
        if gone or self._gone:
            with StoreWriter(self._gone_path, store.extractor, store.class_names) as writer:
                writer.remove(writer.fingerprints.keys() - gone)
                for photo in gone:
                    if photo in holders and photo not in writer.fingerprints:
                        writer.copy(*holders[photo], photo)
        absent = [key for key in store if key not in present]
        self._holders.cache_clear()
        store = holders = self._earlier = self._gone = None  # type: ignore[assignment] # Windows deletes no mapped shard
        if absent:
            with StoreWriter(self.path, None, None) as writer:
                writer.remove(absent)

    def _find_holders(self) -> dict[str, tuple[RegionStore, str]]:
        stores = filter(None, (self._gone, self._earlier, _opened(self.path)))
        return {photo: (store, key) for store in stores for key, photo in store.photos().items()}

    def _copy(self, source: RegionSource, keys: list[str]) -> dict[str, str]:
        rows = np.array([source.row_of(key) for key in keys], np.int64)
        photos, origins = dict(zip(keys, source.photo_digests(rows).to_pylist(), strict=True)), source.origins()
        files = {key: [Sighting(origins[key].removesuffix(f"/{key}"), key)] for key in keys if key in origins}
        if index := index_of(source):
            files |= PhotoSources(index / REGIONS).files_of(keys)  # a store's photos may be deleted, but not an index's
        with StoreWriter(self.path, source.extractor, source.class_names) as writer:
            aliases = writer.admit({key: its[0] for key, its in files.items()}, photos.get)
            for name in keys:
                key, regions, traits = aliases.get(name, name), source[name], source.traits(name)
                if name in files:
                    writer.sources.note(key, files[name][0]._replace(photo=photos[name]))
                if not self._has(key, photos[name], regions, traits):
                    annotated = source.catalog["annotated"][source.row_of(name)].as_py()
                    writer.add(key, regions, copy_digest(regions), annotated, photos[name], traits)
        return aliases

    def _has(self, key: str, photo: str, regions: Regions, traits: Traits) -> bool:
        if not (store := self._earlier) or key not in store or store.photo_of(key) != photo:
            return False
        return stored_digest(store[key]) == stored_digest(regions) and traits in (store.traits(key), Traits())

    def _trace(self, places: Collection[str]) -> None:
        """Find each photo of an index that lists only the places of them all, the latest first."""
        if not (places and (store := self._earlier)) or any(
            (self.path / name).exists() for name in (SOURCES, SOURCES_OF_FORMAT_1)
        ):
            return
        files, reached = dict[str, Sighting](), []
        for place in places:
            with suppress(*MISTAKES), open_photos(place) as listed:
                files = {key: Sighting.of(key, file) for key, file in listed.items() if key in store} | files
                reached.append(os.path.realpath(place))
        if len(reached) == len(places):  # then any other that came from a file was deleted
            others = (key for key in store if key not in files and not is_embedded(key) and store.knows_file(key))
            files |= {key: Sighting(reached[0], key) for key in others}
        with StoreWriter(self.path, None, None) as writer:
            writer.sources.files.update({key: [file._replace(stamp=None)] for key, file in files.items()})


def parts_of(source: RegionSource) -> list[RegionSource]:
    return [part for one in source.sources for part in parts_of(one)] if isinstance(source, UnitedSources) else [source]


def index_of(source: RegionSource) -> Path | None:
    """The index whose store it is."""
    if (
        isinstance(source, RegionStore)
        and source.path.name == REGIONS
        and source.path.with_name(INDEX_MANIFEST).exists()
    ):
        return source.path.parent
    return None


def _opened(path: Path) -> RegionStore | None:
    return RegionStore(path) if (path / MANIFEST).exists() else None
