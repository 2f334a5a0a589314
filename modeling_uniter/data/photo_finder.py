"""Finding the files of photos that are known by their keys in a store, to show them or hand them over."""

import os
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from ..runtime.errors import MISTAKES
from ..runtime.files import PathLike
from .photo_sources import PhotoSources, Sighting
from .photos import PhotoFile, open_photos, photo_file, photo_key


class PhotoFinder(ExitStack):
    """It looks in `images`, then where the stores saw a photo, then in `other_places`. Archives stay open."""

    def __init__(
        self,
        sources: Sequence[PhotoSources],
        images: PathLike | Sequence[PathLike] | None = None,
        other_places: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self._given: dict[str, PhotoFile] = self.enter_context(open_photos(images)) if images else {}
        self._sources, self._other_places = sources, other_places
        self._listing, self._sources_of = cache(self._open), cache(PhotoSources)
        self._turn = threading.Lock()  # an archive has one position to read from

    def read(self, key: str) -> bytes:
        with self._turn:
            if key in self._given:
                return self._given[key]()
            for file in self.sightings([key])[key]:
                if os.path.isfile(file.path):
                    return photo_file(file.path)()
                if os.path.isfile(file.source) and photo_key(file.name) in self._listing(file.source):
                    return self._listing(file.source)[photo_key(file.name)]()
        raise FileNotFoundError(f"{key} is no longer where it was found. Give the photos with --images.")

    def sightings(self, keys: Collection[str]) -> dict[str, list[Sighting]]:
        """Where each may be, the likeliest first."""
        found = {key: [Sighting.of(key, self._given[key])] if key in self._given else [] for key in keys}
        for sources in self._sources:
            for key, file in self._followed(sources, keys):
                found[key].append(file)
        for key in keys:
            found[key] += [Sighting(place, key) for place in ([""] if os.path.isabs(key) else self._other_places)]
        return found

    def _followed(self, sources: PhotoSources, keys: Collection[str]) -> Iterator[tuple[str, Sighting]]:
        """A photo that was copied from a store is where that store saw it."""
        in_store: dict[str, list[str]] = {}
        for key, files in sources.files_of(keys).items():
            yield from ((key, file) for file in files if not file.is_in_store)
            for file in filter(lambda file: file.is_in_store, files):
                in_store.setdefault(file.source, []).append(key)
        for manifest, its_keys in in_store.items():
            for key, files in self._sources_of(Path(manifest).parent).files_of(its_keys).items():
                yield from ((key, file) for file in files if not file.is_in_store)

    def _open(self, archive: str) -> dict[str, PhotoFile]:
        with suppress(*MISTAKES):  # it is damaged, or was a database
            return self.enter_context(open_photos(archive))
        return {}
