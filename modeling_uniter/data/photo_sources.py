"""Where a store's photos came from, which tells an edited photo from a namesake, and a deleted from a moved one."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from ..runtime.errors import UserError
from ..runtime.files import read_json
from ..runtime.identity import places_to_try, relative_place
from .arrow_files import damaged
from .photos import image_key
from .store import MANIFEST

SOURCES = "photo_sources.json"

Comparison = Callable[[str], bool | None]  # whether a key's new photo is the stored one, or None if that is unknown


class PhotoSources:
    """`places` has the folder, archive or store in which each key was found. It may lack keys, or be missing."""

    def __init__(self, store: Path) -> None:
        self.store = store
        self.places: dict[str, Path] = {}
        try:
            for source in read_json(store / SOURCES)["sources"] if (store / SOURCES).exists() else []:
                tried = [Path(name) for name in places_to_try(source["path"], source["relative"], store)]
                holders = (place for place in tried if _is_there(place, source["keys"]))
                self.places |= dict.fromkeys(source["keys"], next(holders, tried[0]))
        except (KeyError, TypeError) as error:
            raise damaged(store / SOURCES, "it does not list the sources") from error
        self._saved = self.places.copy()

    def changed_files(self) -> dict[str, object]:
        if self.places == self._saved:
            return {}
        self._saved = self.places.copy()
        sources = [
            {"path": str(place), "relative": relative_place(place, self.store), "keys": keys}
            for place, keys in self.grouped(self.places).items()
        ]
        return {SOURCES: {"sources": sources}}

    def grouped(self, keys: Iterable[str]) -> dict[Path, list[str]]:
        groups = defaultdict(list)
        for key in keys:
            if key in self.places:
                groups[self.places[key]].append(key)
        return groups

    def admit(self, origins: Mapping[str, str], stored: Container[str], is_same: Comparison) -> dict[str, str]:
        """Note where photos are, and refuse one that would take another's key. An origin is a photo's whole path.

        Returns the keys of those that are the same file as another key, as happens with a folder and its subfolder.
        """
        key_of_file = {image_key(f"{place}/{key}"): key for key, place in self.places.items() if key in stored}
        aliases, contested, as_path = {}, defaultdict(list), cache(Path)
        for key, origin in origins.items():
            if not image_key(origin).endswith(f"/{key}"):  # the key is a path of its own, and needs no folder
                continue
            place = as_path(origin.replace("\\", "/").rsplit("/", key.count("/") + 1)[0])
            if (known := key_of_file.setdefault(image_key(origin), key)) != key:
                aliases[key] = known
            elif key in stored and self.places.get(key) != place:
                contested[self.places.get(key), place].append(key)
            else:
                self.places[key] = place
        for (earlier, place), keys in contested.items():
            self._settle(earlier, place, {key: is_same(key) for key in keys})
        return aliases

    def _settle(self, earlier: Path | None, place: Path, sameness: Mapping[str, bool | None]) -> None:
        """Keys that came from `earlier` are in `place`: it is that folder after a move, or a copy, or another."""
        same, other = ([key for key in sameness if sameness[key] is verdict] for verdict in (True, False))
        is_gone = earlier is None or not _is_there(earlier, self._keys_of(earlier))
        if other and not (is_gone and len(same) >= len(other)):
            more = f", and likewise for {len(other) - 1:,} more" * (len(other) > 1)
            raise UserError(
                f"{self.store} has a photo '{other[0]}' from {earlier or 'an earlier run'}, and {place} has another of "
                f"that name{more}. Give their common parent folder, rename one, or choose a new --output-dir."
            )
        # A few copies from a drive that is unplugged are not the whole drive after a move.
        its_keys = list(self._keys_of(earlier))
        moved = its_keys if is_gone and 2 * len(sameness) > len(its_keys) else []
        is_own_place = earlier is not None and is_store_place(earlier) and not is_store_place(place)
        stayed = set() if is_gone or is_own_place else set(same).difference(self.deleted(same))
        self.places |= dict.fromkeys([*moved, *(key for key in sameness if key not in stayed)], place)

    def deleted(self, keys: Collection[str]) -> list[str]:
        """Those that their folder has lost. One that has lost all may be on an unplugged drive, so it loses none."""

        @cache
        def names_in(folder: Path) -> dict[str, str] | None:
            with suppress(OSError):
                return {image_key(os.fsencode(name).decode(errors="replace")): name for name in os.listdir(folder)}
            return None

        def lacks(folder: Path, key: str) -> bool:
            if os.path.lexists(folder / key) or (names := names_in(folder)) is None or key in names:
                return False
            first, _, rest = key.partition("/")  # a key may be spelled otherwise than its file
            return first not in names or lacks(folder / names[first], rest)

        lost = self.grouped(key for key in keys if key in self.places and lacks(self.places[key], key))
        reachable = (place for place in lost if names_in(place) and _is_there(place, self._keys_of(place)))
        return [key for place in reachable for key in lost[place]]

    def unreachable(self) -> dict[Path, list[str]]:
        """The keys of each place that is gone, or holds none of its photos."""
        return {place: keys for place, keys in self.grouped(self.places).items() if not _is_there(place, keys)}

    def _keys_of(self, place: Path | None) -> Iterator[str]:
        return (key for key, its_place in self.places.items() if its_place == place)


def is_store_place(place: Path) -> bool:
    """Photos that were copied from a store are noted under its manifest."""
    return place.name == MANIFEST


def _is_there(place: Path, keys: Iterable[str]) -> bool:
    return os.path.isfile(place) or (os.path.isdir(place) and any(os.path.lexists(place / key) for key in keys))
