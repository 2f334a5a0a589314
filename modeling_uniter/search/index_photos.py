"""The region store inside an index: copying or extracting photos into it, and dropping those that were deleted."""

import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..data.columns import is_embedded
from ..data.digests import copy_digest, stored_digest
from ..data.examples import Examples
from ..data.extraction import ExtractionReport, extract_photos
from ..data.keys import match_places
from ..data.near_duplicates import Traits
from ..data.photo_sources import SOURCES, PhotoSources
from ..data.photos import open_photos
from ..data.store import MANIFEST, RegionSource, RegionStore
from ..data.store_writer import StoreWriter
from ..data.table_photos import Photos, extract_named
from ..data.tables import Table
from ..processing.extractor_base import require_same_extractor
from ..runtime.errors import MISTAKES, UserError
from ..runtime.processes import on_main
from .index_model import IndexModel
from .index_rows import COLUMNS, is_absent


class IndexPhotos:
    """Every process of a launch makes the same calls. They divide the extracting, and the main one writes the rest."""

    def __init__(self, store: Path, model: IndexModel, earlier_places: Sequence[str]) -> None:
        self.store, self.model, self.report = store, model, ExtractionReport()
        self._gone_from_archives: set[str] = set()
        if earlier_places:
            on_main(lambda: self._trace(earlier_places))

    def copy(self, source: RegionSource, only: Collection[str] | None) -> None:
        """Re-ranking reads regions, and a copy keeps the index whole when the store moves or changes."""
        require_same_extractor(self.model.processor.extractor, source.extractor, self.model.name, source.name)
        if source.feature_size != (width := self.model.network.config.region_feature_size):
            raise UserError(f"{source.name} has features of width {source.feature_size}, but the model takes {width}.")
        on_main(lambda: self._copy(source, [key for key in source if only is None or key in only]))

    def extract_all(self, images: Photos, shard: str | None) -> None:
        self.report += extract_photos(images, self.store, self.model.extractor(), shard=shard, shared=True)
        given = {Path(path).resolve() for path in ([images] if isinstance(images, str | os.PathLike) else images)}
        sources = PhotoSources(self.store)
        for place, keys in sources.grouped(sources.places).items():
            if place in given and place.is_file():
                with open_photos(place) as listed:
                    self._gone_from_archives.update(key for key in keys if key not in listed)

    def extract_named(
        self, examples: Examples, tables: Sequence[Table], images: Photos | None, afresh: bool
    ) -> Examples:
        """The rows with their photos' keys. Unless `afresh`, only those that may not be here yet are extracted."""
        present, absent = self.survey()
        beside = {Path(), *(Path(table.name).parent for table in tables)}
        names = np.array([self.report.aliases.get(name, name) for name in examples.keys.to_pylist()], object)
        is_new = np.asarray(match_places(names, present).is_null()) | afresh
        is_new |= [is_embedded(name) or any(os.path.isfile(up / name) for up in beside) for name in names]
        is_new &= ~is_absent(names, present, absent)
        if is_new.any():
            new = examples.select(np.flatnonzero(is_new[examples.photos[:, 0]]))
            (found,), report = extract_named(
                [new], tables, COLUMNS, images, self.store, self.model.extractor, shared=True, is_cache=False
            )
            self.report += report
            keys = dict(zip(new.values("image"), found.values("image"), strict=True))
            names[is_new] = [keys[name] for name in examples.keys.filter(is_new).to_pylist()]
        return examples.with_keys(pa.array(names, pa.string()))

    def survey(self) -> tuple[list[str], set[str]]:
        """The keys of the photos to search, and of those that were deleted or cannot be read."""

        def look() -> tuple[list[str], set[str]]:
            sources = PhotoSources(self.store)
            deleted = self._gone_from_archives.union(sources.deleted(sources.places))
            stored = RegionStore(self.store) if (self.store / MANIFEST).exists() else []
            if isinstance(stored, RegionStore):
                deleted.update(_moved_away(stored, sources))
            present = [key for key in stored if key not in deleted]
            return present, deleted.union(self.report.skipped).difference(present)

        return on_main(look)

    def remove(self, keys: Collection[str]) -> None:
        with StoreWriter(self.store, None, None) as writer:
            writer.remove(keys)

    def _copy(self, source: RegionSource, keys: Sequence[str]) -> None:
        rows = np.array([source.row_of(key) for key in keys], np.int64)
        photos = dict(zip(keys, source.photo_digests(rows).to_pylist(), strict=True))
        origins = {key: origin for key, origin in source.origins().items() if key in photos}
        store, thumbnails = cache(lambda: RegionStore(self.store)), source.thumbnails()

        def is_same(key: str) -> bool:
            return store().holds_file(key, photos[key]) or stored_digest(store()[key]) == stored_digest(source[key])

        with StoreWriter(self.store, source.extractor, source.class_names) as writer:
            writer.sources.admit(origins, writer.fingerprints, is_same)
            for key in keys:
                if key not in origins:
                    writer.sources.places.pop(key, None)
                if writer.fingerprints.get(key) != (fingerprint := copy_digest(regions := source[key])):
                    writer.add(
                        key,
                        regions,
                        fingerprint,
                        photo=photos[key],
                        traits=Traits(thumbnails[source.row_of(key)].as_py() or b""),
                    )

    def _trace(self, places: Sequence[str]) -> None:
        """Find each photo of an index that lists only the places of them all, the latest first."""
        if (self.store / SOURCES).exists() or not (self.store / MANIFEST).exists():
            return
        store, origins, reached = RegionStore(self.store), dict[str, str](), []
        for place in places:
            with suppress(*MISTAKES), open_photos(place) as listed:
                origins = {key: file.origin for key, file in listed.items() if key in store} | origins
                reached.append(Path(place).resolve())
        if len(reached) == len(places):  # then any other that came from a file was deleted
            others = (key for key in store if not is_embedded(key) and store.holds_file(key, "?") is False)
            origins = {key: f"{reached[0]}/{key}" for key in others if key not in origins} | origins
        with StoreWriter(self.store, None, None) as writer:
            writer.sources.admit(origins, (), lambda key: None)


def _moved_away(store: RegionStore, sources: PhotoSources) -> list[str]:
    """The old keys of a place that is gone, once most of its photos have turned up elsewhere under other names.

    A few that turn up are only copies from a drive that is unplugged.
    """
    if not (unreachable := sources.unreachable()):
        return []
    lost = {key for keys in unreachable.values() for key in keys}
    at_hand, moved = {store.photo_of(key) for key in store if key not in lost}, []
    for keys in ([key for key in its if key in store] for its in unreachable.values()):
        found = [key for key in keys if store.photo_of(key) in at_hand]
        moved += found if 2 * len(found) > len(keys) else []
    return moved
