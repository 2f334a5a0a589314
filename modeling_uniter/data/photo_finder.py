"""Finding the files of photos that are known by their keys in a store, to show them."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from ..runtime.errors import MISTAKES
from .photo_sources import PhotoSources, is_store_place
from .photos import PhotoReaders, open_photos, photo_file
from .table_photos import Photos


class PhotoFinder(ExitStack):
    """It looks in `images`, then where the stores found a photo, then in `other_places`. Archives stay open."""

    def __init__(
        self, sources: Sequence[PhotoSources], images: Photos | None = None, other_places: Sequence[str] = ()
    ) -> None:
        super().__init__()
        self._given: PhotoReaders = self.enter_context(open_photos(images)) if images else {}
        self._sources, self._other_places = sources, list(map(Path, other_places))
        self._listing, self._sources_of = cache(self._open), cache(PhotoSources)
        self._turn = threading.Lock()  # an archive has one position to read from

    def read(self, key: str) -> bytes:
        with self._turn:
            if key in self._given:
                return self._given[key]()
            for place in self._places(key):
                if os.path.isfile(place / key):
                    return photo_file(place / key)()
                if place != Path("/") and key in self._listing(place):
                    return self._listing(place)[key]()
        raise FileNotFoundError(f"{key} is no longer where it was found. Give the photos with --images.")

    def _places(self, key: str) -> Iterator[Path]:
        for sources in self._sources:
            place = sources.places.get(key)
            if place and is_store_place(place):
                place = self._sources_of(place.parent).places.get(key)
            if place:
                yield place
        if os.path.isabs(key):
            yield Path("/")
        yield from self._other_places

    def _open(self, place: Path) -> PhotoReaders:
        with suppress(*MISTAKES):  # it has gone, or was a database
            return self.enter_context(open_photos(place))
        return {}
