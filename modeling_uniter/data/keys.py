"""Joining what a table calls a photo to the key that it has in a store or folder."""

import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import file_stamp
from .digests import are_alike, as_thumbnails, photo_digest, traits_of
from .photos import PhotoListing, PhotoSources, Sighting, image_key, photo_file
from .store import RegionSource, RegionStore
from .tables import split_name

logger = logging.getLogger(__name__)

Keys: TypeAlias = pa.Array | pa.ChunkedArray | Collection[str]
Holder: TypeAlias = RegionSource | PhotoListing
Where = Callable[[int], str]  # says where the name at a place is written

MOST_COMPARED, MOST_CHECKED = 200_000, 2000
AMBIGUOUS = -1
_SPLITS = {"train", "validation", "test"}
_NUMERIC_ID = r"^0*(?P<number>\d+)(?:\.0)?$"
_NUMBERED_FILE = r"(?:^|[/_])0*(?P<number>\d+)(?:\.[A-Za-z]\w*)?$"


def _as_array(keys: Keys) -> pa.Array:
    keys = keys.catalog["key"] if isinstance(keys, RegionSource) else keys
    return keys if isinstance(keys, pa.Array | pa.ChunkedArray) else pa.array(list(keys), pa.string())


def match_places(given: Keys, keys: Keys) -> pa.Array:
    """For each name, the place in `keys` of the photo that fits it: AMBIGUOUS if several do, and null if none does.

    In turn, a name is tried as a key, as a file's number, as the end of a key, as a path that ends in a key, and so
    again without regard to letter case and without the file's ending.
    """
    named, known = _as_array(given), _as_array(keys)
    places = _whole(pc.index_in(named, known))
    if not places.null_count or not len(known):
        return places
    names = _whole(named.filter(places.is_null()))
    found = pa.nulls(len(names), pa.int32())
    for wanted, forms in _spellings(names, _whole(known)):
        found = pc.coalesce(found, _only_fit(wanted, forms))
        if not found.null_count:
            break
    return _without_merged(named, pc.replace_with_mask(places, places.is_null(), found), places.is_null())


def _whole(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _spellings(names: pa.Array, keys: pa.Array) -> Iterator[tuple[pa.Array, list[pa.Array]]]:
    """The names in one spelling after another, each with the spellings of the keys to look for it among."""
    if (ids := _group(names, _NUMERIC_ID)).null_count < len(ids):
        yield ids, [_group(keys, _NUMBERED_FILE)]
    yield from _with_other_folders(names, keys)
    names, keys = pc.utf8_lower(names), pc.utf8_lower(keys)
    yield from _with_other_folders(names, keys)
    yield from _with_other_folders(names, pc.replace_substring_regex(keys, r"\.[a-z]\w*$", ""))


def _with_other_folders(names: pa.Array, keys: pa.Array) -> Iterator[tuple[pa.Array, list[pa.Array]]]:
    yield names, list(_endings(keys))
    yield from ((ending, [keys]) for ending in islice(_endings(names), 1, None))


def _endings(paths: pa.Array) -> Iterator[pa.Array]:
    """The paths, and then the same with one leading folder fewer each time. Those with none left are null."""
    while paths.null_count < len(paths):
        yield paths
        paths = _group(paths, r"^[^/]*/(?P<rest>.+)")


def _group(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.struct_field(pc.extract_regex(texts, pattern), 0)


def _only_fit(wanted: pa.Array, forms: list[pa.Array]) -> pa.Array:
    places = pa.array(range(len(forms[0])), pa.int32())
    pairs = pa.table({"form": pa.chunked_array(forms), "place": pa.chunked_array([places] * len(forms))})
    fits = pairs.drop_null().group_by("form").aggregate([("place", "count"), ("place", "min")])
    only = pc.if_else(pc.equal(fits["place_count"], 1), fits["place_min"], pa.scalar(AMBIGUOUS, pa.int32()))
    return _whole(only.take(pc.index_in(wanted, fits["form"])))


def _without_merged(named: pa.Array, places: pa.Array, is_loose: pa.Array) -> pa.Array:
    """`2023/a.jpg` and `2024/a.jpg` are two photos, so a key `a.jpg` that fits both stands for neither."""
    pairs = pa.table({"place": places, "folder": pc.utf8_lower(_group(named, r"^(?P<folder>.*/)"))}).drop_null()
    folders = pairs.group_by("place").aggregate([("folder", "distinct")]).rename_columns({"folder_distinct": "all"})
    merged = [
        photo["place"]
        for photo in folders.filter(pc.list_value_length(pc.field("all")) > 1).to_pylist()
        if not all(f"/{max(photo['all'], key=len)}".endswith(f"/{folder}") for folder in photo["all"])
    ]
    is_merged = pc.and_(pc.is_in(places, pa.array(merged, pa.int32())), is_loose)
    return pc.if_else(is_merged, pa.scalar(AMBIGUOUS, pa.int32()), places)


def find_places(named: Keys, known: Keys, where: Where, holder: str) -> pa.Array:
    """The same, where every name must fit one photo."""
    places = match_places(named, known).fill_null(AMBIGUOUS)
    if (first := pc.index(places, AMBIGUOUS).as_py()) >= 0:
        count = pc.sum(pc.equal(places, AMBIGUOUS)).as_py()
        raise missing_photo(_as_array(named)[first].as_py(), count, len(named), known, where(first), holder)
    return places


def find_keys(
    named: Keys, known: Keys, where: Where, holder: str = "the folder of photos", folders: Collection[Path] = (Path(),)
) -> pa.Array:
    """The keys at those places. If `known` has the photos themselves, each name must mean the one that it fits."""
    names, listed = _as_array(named), _as_array(known)
    keys = _whole(listed.take(find_places(names, listed, where, holder)))
    if isinstance(known, RegionSource | PhotoListing):
        require_own_photos(names, keys, known, folders, where, holder)
    if (first := pc.index(pc.not_equal(keys, names), True).as_py()) >= 0:
        logger.info("%s: '%s' is taken for '%s', and other names likewise.", holder, names[first], keys[first])
    return keys


def find_key(name: object, known: Collection[str], holder: str) -> str:
    key = image_key(str(name))
    return key if key in known else find_keys([key], known, lambda _: "", holder)[0].as_py()


def require_own_photos(
    names: pa.Array, keys: pa.Array, known: Holder, folders: Collection[Path], where: Where, holder: str
) -> None:
    """Refuse a name that fits its key, but is shown to mean another photo. Paths may start from any of `folders`."""
    is_doubted = pc.not_equal(names, keys)
    if isinstance(known, RegionSource):  # photos that were given by their folder are meant, whatever lies elsewhere
        entries = pa.array([entry for folder in folders for entry in _entries(folder)], pa.string())
        is_doubted = pc.or_(is_doubted, pc.is_in(_group(names, "^(?P<first>[^/]*)"), entries))
    if not len(doubted := np.flatnonzero(is_doubted)):
        return
    firsts = np.unique(_group(names.take(doubted), "^(?P<folder>.*/|)").dictionary_encode().indices, return_index=True)
    checked = np.union1d(doubted[:: -(-len(doubted) // MOST_CHECKED)], doubted[firsts[1]])
    pairs = list(zip(names.take(checked).to_pylist(), keys.take(checked).to_pylist(), strict=True))
    origins = _origins(known, [key for _, key in pairs])
    for place, (name, key) in zip(checked.tolist(), pairs, strict=True):
        if sign := _sign_of_another(name, key, origins.get(key), known, folders):
            source = f", from {Path(origins[key]).parent}," if key in origins else ""
            raise UserError(
                f"{where(place)}: {holder} has no image '{name}'. Its '{key}'{source} is another photo: {sign}. "
                f"Extract this one too, from a folder that holds both, or correct the name.".removeprefix(": ")
            )


def _sign_of_another(name: str, key: str, origin: str | None, known: Holder, folders: Collection[Path]) -> str | None:
    ancestors, depth = Path(origin or "").parents, name.count("/")
    roots = [*folders, *(ancestors[depth : depth + 1] if origin and name != key else ())]
    if files := [root / name for root in roots if os.path.isfile(root / name)]:
        if any(os.path.realpath(file) == os.path.realpath(origin) for file in files if origin):
            return None  # it may have been edited since
        if None not in (verdicts := [_is_same(file, key, known, origin is not None) for file in files]):
            return None if any(verdicts) else f"{files[0]} shows something else"
    if not origin or depth <= key.count("/"):
        return None
    theirs, ours = (path.split("/")[-key.count("/") - 2] for path in (name, image_key(origin)))
    return f"this one is in {theirs}" if _are_rivals(theirs, ours.partition(".")[0]) else None


def _are_rivals(first: str, second: str) -> bool:
    """Such as `train` and `test`, or `2023` and `2024`. Other names may be those of one folder on two machines."""
    one, other = ({split_name(word) for word in re.findall(r"[^\W\d_]+", name)} & _SPLITS for name in (first, second))
    (words, numbers), (its_words, its_numbers) = (
        (re.sub(r"\d+", "0", name.casefold()), list(map(int, re.findall(r"\d+", name)))) for name in (first, second)
    )
    return bool(one and other and not one & other) or (words == its_words and numbers != its_numbers)


def _is_same(file: Path, key: str, known: Holder, is_of_file: bool) -> bool | None:
    """None where that cannot be told, as of regions that came without their photo."""
    with suppress(*MISTAKES):
        if isinstance(known, PhotoListing):
            content, own = photo_file(file)(), known[key]()
            return content == own or _look_alike(content, traits_of(own).thumbnail)
        for store in (store for store in stores_in(known) if key in store):
            if store.photo_of(key) == photo_digest(content := photo_file(file)()):
                return True
            if thumbnail := store.traits(key).thumbnail:
                return _look_alike(content, thumbnail)
            if is_of_file and not store.is_annotated(key):
                return False
    return None


def _look_alike(content: bytes, thumbnail: bytes) -> bool:
    return bool(are_alike(as_thumbnails([traits_of(content).thumbnail]), as_thumbnails([thumbnail]))[0])


def _origins(known: Holder, keys: list[str]) -> dict[str, str]:
    """The path that each photo was read from, where that is known."""
    if isinstance(known, PhotoListing):
        return {key: known[key].origin for key in keys}
    files = (pair for store in stores_in(known) for pair in PhotoSources(store.path).files_of(keys).items())
    return {key: first.path for key, (first, *_) in files if not first.is_in_store}


def path_of(store: RegionStore, key: str, files: Iterable[Sighting]) -> str | None:
    """A file that has got another content since it was read is not this photo's."""
    for file in filter(lambda file: os.path.isfile(file.path), files):
        is_unchanged = file.photo == store.photo_of(key) and file.stamp == file_stamp(file.path)
        with suppress(OSError):
            if is_unchanged or may_be_photo(store, key, photo_file(file.path)()):
                return file.path
    return None


def may_be_photo(store: RegionStore, key: str, content: bytes) -> bool:
    return photo_digest(content) == store.photo_of(key) or not store.knows_file(key)


def stores_in(source: RegionSource) -> list[RegionStore]:
    return [part for part in source.parts() if isinstance(part, RegionStore)]


def _entries(folder: Path) -> list[str]:
    with suppress(OSError):
        return [image_key(os.fsencode(name).decode(errors="replace")) for name in os.listdir(folder)]
    return []


def missing_photo(name: str, missing: int, count: int, known: Keys, where: str, holder: str) -> UserError:
    def essence(key: str) -> str:
        stem = PurePosixPath(key).stem.casefold()
        return (stem.rpartition("_")[2] if name.isdigit() else stem).lstrip("0")

    keys, wanted = _as_array(known)[:MOST_COMPARED].to_pylist(), essence(name)
    if guesses := " or ".join(islice((f"'{key}'" for key in keys if essence(key) == wanted), 2)):
        advice = f"Did you mean {guesses}? A name must fit one photo, and names in different folders different photos."
    else:
        advice = f"Keys look like '{''.join(keys[:1])}'. Extract the missing photos, or remove their rows."
    share = f" ({missing} of the {count} photos are missing)" if count > 1 else ""
    return UserError(f"{where}: {holder} has no image '{name}'{share}. {advice}".removeprefix(": "))
