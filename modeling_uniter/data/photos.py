"""The files of photos: listing them in folders and archives, and remembering where a store last saw them."""

import gzip
import json
import logging
import lzma
import os
import posixpath
import re
import tarfile
import threading
import unicodedata
import zipfile
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, Literal, NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image
from pyarrow import parquet

from ..processing.photo import photo_formats
from ..runtime.errors import MISTAKES, UserError
from ..runtime.files import PathLike, file_stamp, places_to_try, read_json, relative_place

logger = logging.getLogger(__name__)

PhotoReaders = Mapping[str, Callable[[], bytes]]
# A file's photo is the one under its key, or one that the store has under another, or new to the store.
Claim = Literal["same", "renamed", "unknown"]

MOST_MEMBERS = 5_000_000
LARGEST_FILE = 2 << 30
# Where Synology, QNAP, NetApp, Windows, macOS and Lightroom keep thumbnails, snapshots and what was deleted.
_HOUSEKEEPING = re.compile(
    r"(^|[/\\])(@eaDir|[#@]recycle|[#~]snapshot|@Recently-Snapshot|@__thumb|@Transcode|@sharesnap|\$RECYCLE\.BIN"
    r"|(?-i:RECYCLER)|System Volume Information|__MACOSX|Network Trash Folder|Temporary Items|[^/\\]*\.lrdata)[/\\]",
    re.IGNORECASE,
)
_ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)

SOURCES, SOURCES_OF_FORMAT_1 = "photo_sources.parquet", "photo_sources.json"
_SCHEMA = pa.schema(
    {"key": pa.string(), "source": pa.int32(), "name": pa.binary(), "stamp": pa.string(), "photo": pa.string()}
)


@dataclass(frozen=True, slots=True)
class PhotoFile:
    """Call it for the photo's bytes.

    Args:
        origin: The real path of the folder or archive, then the path inside it. A folder and its subfolder agree on it.
        source: That folder or archive, unless the photo was named by its own path.
    """

    origin: str
    read: Callable[[], bytes]
    source: str | None = None

    def __call__(self) -> bytes:
        return self.read()


class PhotoListing(dict[str, PhotoFile]):
    """Photos by key, with the count of other files by ending, and the real paths of subfolders that would not open."""

    def __init__(self) -> None:
        self.passed_over: Counter[str] = Counter()
        self.unreadable_folders: list[str] = []


def image_key(name: str) -> str:
    """One spelling of a relative path, whichever system wrote it."""
    return posixpath.normpath(unicodedata.normalize("NFC", name.replace("\\", "/")))


def photo_key(name: str) -> str:
    """The key of a path inside a folder or archive. A byte that is not UTF-8 is written as in a URL, such as %E4."""
    text = os.fsencode(name).decode(errors="surrogateescape")
    return image_key(re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:X}", text)).lstrip("/")


def is_housekeeping(name: str) -> bool:
    return bool(_HOUSEKEEPING.search(name))


def photo_file(path: PathLike) -> PhotoFile:
    """A photo that is named by its own path."""
    file = Path(path).absolute()
    return PhotoFile(str(file.parent.resolve() / file.name), partial(_read_file, file))


@contextmanager
def open_photos(sources: PathLike | Sequence[PathLike]) -> Iterator[PhotoListing]:
    """The photos of folders, archives and single files. Archives are read in place, never unpacked."""
    paths = [Path(sources)] if isinstance(sources, str | os.PathLike) else [Path(source) for source in sources]
    photos = PhotoListing()
    with ExitStack() as archives:
        for path in paths:
            for name, photo in _list_source(path, archives, photos.unreadable_folders):
                if "/." in f"/{(key := photo_key(name))}" or is_housekeeping(key):
                    continue
                if (suffix := PurePosixPath(key).suffix.lower()) not in _photo_suffixes():
                    photos.passed_over[suffix] += 1
                    continue
                if key in photos and photos[key].origin != photo.origin and photos[key]() != photo():
                    raise UserError(
                        f"{photos[key].origin} and {photo.origin} are different photos under the key '{key}'. "
                        f"Give their common parent folder, or extract them into separate stores."
                    )
                photos[key] = photo
        others = ", ".join(f"{count} {suffix}" for suffix, count in photos.passed_over.most_common(8))
        if not photos:
            raise UserError(f"There are no photos in {', '.join(map(str, paths))}{others and f', only {others}'}.")
        if others:
            logger.warning("Passed over %d files of kinds that are not read: %s.", photos.passed_over.total(), others)
        yield photos


@cache
def _photo_suffixes() -> set[str]:
    readable = {*photo_formats(), "MPO"}
    return {suffix for suffix, kind in Image.registered_extensions().items() if kind in readable} | {""}


def _list_source(path: Path, archives: ExitStack, unreadable: list[str]) -> Iterator[tuple[str, PhotoFile]]:
    real = path.resolve()
    if path.is_dir():
        for file in _walk(real, unreadable):
            yield file.relative_to(real).as_posix(), PhotoFile(str(file), partial(_read_file, file), str(real))
    elif not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Give a folder of photos, or a tar or zip archive.")
    elif path.suffix and path.suffix.lower() in _photo_suffixes():
        yield path.name, photo_file(path)
    else:
        try:
            members = list(islice(_members(path, archives), MOST_MEMBERS + 1))
        except _ARCHIVE_ERRORS as error:
            raise UserError(f"{path} is not a folder, a photo, or a complete tar or zip archive ({error}).") from error
        if len(members) > MOST_MEMBERS:
            raise UserError(f"{path} has over {MOST_MEMBERS:,} members. Split it into several archives.")
        for name, read in members:
            yield name, PhotoFile(os.path.join(real, image_key(name).lstrip("/")), read, str(real))


class _CheckedHeader(tarfile.TarInfo):
    """`tarfile` would take a damaged header for the archive's end, and say nothing of the members after it."""

    @classmethod
    def fromtarfile(cls, tar: tarfile.TarFile) -> Self:  # type: ignore[override]
        try:
            return super().fromtarfile(tar)
        except (tarfile.InvalidHeaderError, tarfile.TruncatedHeaderError) as error:  # type: ignore[attr-defined]
            raise tarfile.ReadError(f"it is damaged at byte {tar.offset:,}") from error


def _members(path: Path, archives: ExitStack) -> Iterator[tuple[str, Callable[[], bytes]]]:
    if tarfile.is_tarfile(path):
        tar = archives.enter_context(tarfile.open(path, ignore_zeros=True, tarinfo=_CheckedHeader))  # noqa: SIM115
        for member in tar:
            if member.isfile() or member.islnk():
                yield member.name, partial(_read_member, partial(tar.extractfile, member), member.size)
    else:
        zipped = archives.enter_context(zipfile.ZipFile(path))
        for entry in zipped.infolist():
            if not entry.filename.endswith(("/", "\\")):
                yield _zip_name(entry), partial(_read_member, partial(zipped.open, entry), entry.file_size)


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """macOS writes names in UTF-8 without the flag that says so."""
    try:
        return entry.filename.encode("cp437").decode()
    except UnicodeError:
        return entry.filename


def _walk(top: Path, unreadable: list[str]) -> Iterator[Path]:
    """Each folder once. Links wait until last, so that a folder that needs none keeps its own name."""
    visited, waiting = set(), deque([top])
    while waiting:
        if (entry := waiting.popleft()) != top and not os.path.isdir(entry):
            yield entry
        elif (real := entry.resolve()) not in visited:
            visited.add(real)
            try:
                inside = sorted(one for one in entry.iterdir() if not one.name.startswith("."))
            except OSError as error:
                if entry == top:
                    raise
                logger.warning("Skipped the folder %s: %s.", entry, error.strerror)
                unreadable.append(str(entry))
                continue
            inside = [one for one in inside if not is_housekeeping(f"{one.name}/")]
            links = [one for one in inside if os.path.islink(one) and os.path.isdir(one)]
            waiting.extendleft(sorted(set(inside).difference(links), reverse=True))
            waiting.extend(links)


def _require_photo_size(size: int) -> None:
    if size > LARGEST_FILE:
        raise OSError(f"it has {size / 2**30:.1f} GB, and a photo's file may have {LARGEST_FILE >> 30}")


def _read_file(file: Path) -> bytes:
    _require_photo_size(file.stat().st_size)
    return file.read_bytes() if file.is_file() else b""  # a pipe would never end


def _read_member(open_member: Callable[[], IO[bytes] | None], size: int) -> bytes:
    _require_photo_size(size)
    try:
        stream = open_member()
        return stream.read() if stream else b""
    except _ARCHIVE_ERRORS as error:
        raise OSError(f"its archive is damaged there ({error})") from error
    except RuntimeError as error:
        raise OSError("its archive has a password, or a compression that Python lacks. Unpack it first") from error
    except KeyError as error:
        raise OSError("it is a link to a file that the archive lacks") from error


class Sighting(NamedTuple):
    """One file of a photo.

    Args:
        source: The real path of a folder or archive, or the manifest of a store from which the photo was copied.
        name: The path inside it.
        stamp: The `file_stamp` of the file, or of its archive, when it was seen.
        photo: The `photo_digest` that it then had, if it was read.
    """

    source: str
    name: str
    stamp: str | None = None
    photo: str | None = None

    @classmethod
    def of(cls, key: str, file: PhotoFile) -> "Sighting":
        """A file that a table names by its path belongs to the folder at which that path starts."""
        source = file.source or os.path.dirname(file.origin.removesuffix(f"/{key}") + "/")
        source = os.path.dirname(source) if source == file.origin else source
        stamp = file_stamp(file.origin) or (file_stamp(source) if os.path.isfile(source) else None)
        return cls(source, file.origin[len(source) :].lstrip("/\\"), stamp)

    @property
    def path(self) -> str:
        return os.path.join(self.source, self.name)

    @property
    def is_in_store(self) -> bool:
        return _is_store(self.source)

    def is_there(self) -> bool:
        """A file that may not be looked at is not known to be missing, nor is one inside another."""
        try:
            return bool(os.stat(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return os.path.isfile(self.source)
        except OSError:
            return True


class PhotoSources:
    """`files` has each key's sightings, and may lack keys. Only the first file of a key may change its photo."""

    def __init__(self, store: Path) -> None:
        self.store, self._sources, self._of_store = store, list[str](), cache(PhotoSources)
        try:
            self._table, recorded = _read(store)
            for number, source in enumerate(recorded):  # beside the store first, since both may have moved
                tried = places_to_try(source["path"], source["relative"], store)
                holders = (place for place in tried if len(tried) > 1 and _holds_any(place, self._names_in(number)))
                self._sources.append(next(holders, tried[0]))
        except (pa.ArrowException, KeyError, TypeError, *MISTAKES) as error:
            logger.warning("%s has lost track of its files (%s). Giving it the photos again mends that.", store, error)
            self._sources, self._table = [], _SCHEMA.empty_table()

    @cached_property
    def files(self) -> dict[str, list[Sighting]]:
        return self._sightings(self._table)

    def files_of(self, keys: Collection[str]) -> dict[str, list[Sighting]]:
        """As they were saved. A search needs few, and does not wait for all `files`."""
        return self._sightings(self._table.filter(pc.is_in(self._table["key"], pa.array(list(keys), pa.string()))))

    def real_files_of(self, keys: Collection[str]) -> Iterator[tuple[str, Sighting]]:
        """A photo that was copied from a store is where that store saw it."""
        copied = defaultdict(list)
        for key, files in self.files_of(keys).items():
            yield from ((key, file) for file in files if not file.is_in_store)
            for file in filter(lambda file: file.is_in_store, files):
                copied[Path(file.source).parent].append(key)
        for store, its_keys in copied.items():
            for key, files in self._of_store(store).files_of(its_keys).items():
                yield from ((key, file) for file in files if not file.is_in_store)

    def changed_files(self) -> dict[str, object]:
        numbers: dict[str, int] = {}
        rows = [
            (key, numbers.setdefault(file.source, len(numbers)), os.fsencode(file.name), file.stamp, file.photo)
            for key, files in self.files.items()
            for file in files
        ]
        table = pa.table([[row[column] for row in rows] for column in range(len(_SCHEMA))], _SCHEMA)
        if table.equals(self._table) and list(numbers) == self._sources:
            return {}
        self._table, self._sources = table, list(numbers)
        sources = [{"path": source, "relative": relative_place(source, self.store)} for source in numbers]
        table, content = table.replace_schema_metadata({"sources": json.dumps(sources)}), pa.BufferOutputStream()
        parquet.write_table(table, content, compression="zstd", write_page_checksum=True)
        return {SOURCES: content.getvalue().to_pybytes()}

    def admit(
        self, offered: Mapping[str, Sighting], stored: Container[str], claim: Callable[[str], Claim]
    ) -> dict[str, str]:
        """Note the files that are offered under these names, and refuse one that would take another photo's key.

        Returns the keys of those that have another already, as happens with a folder and its subfolder.
        """
        key_at = {file.path: key for key, files in self.files.items() if key in stored for file in files}
        aliases, contested = {}, defaultdict(list)
        for name, file in offered.items():
            if (key := key_at.setdefault(file.path, name)) != name:
                aliases[name] = key
            files = self.files.get(key, [])
            if key not in stored:
                self.files[key] = [file]
                continue
            if len(files) > 1:
                files = self.files[key] = [known for known in files if known.is_there()] or files
            if key == name and not self.photo_at(key, file) and not (files and files[0].path == file.path):
                contested[files[0].source if files else None, file.source].append(name)
        for (earlier, source), names in contested.items():
            self._settle(earlier, source, {name: (offered[name], claim(name)) for name in names})
        return aliases

    def _settle(self, earlier: str | None, source: str, offered: Mapping[str, tuple[Sighting, Claim]]) -> None:
        """Keys of `earlier` are in `source` too: it is that folder after a move, or a copy of it, or another."""
        has_moved = earlier is None or not self._is_reachable(earlier) or _is_store(earlier) > _is_store(source)
        allowed = ("same", "renamed") if has_moved else ("same",)
        others = [key for key, (_, claim) in offered.items() if claim not in allowed]
        if others and not (has_moved and 2 * len(others) <= len(offered)):
            more = f", and likewise for {len(others) - 1:,} more" * (len(others) > 1)
            raise UserError(
                f"{self.store} has a photo '{others[0]}' from {earlier or 'an earlier run'}, and {source} has another "
                f"of that name{more}. Give their common parent folder, rename one, or choose a new --output-dir."
            )
        its_own = [key for key, files in self.files.items() if files[0].source == earlier] if has_moved else []
        if 2 * len(offered) > len(its_own):  # the rest moved with them. A few would be copies from an unplugged drive
            self.files |= {key: [Sighting(source, self.files[key][0].name)] for key in its_own}
        for key, (file, _) in offered.items():
            kept = [] if has_moved else [known for known in self.files[key] if known.path != file.path]
            self.files[key] = [*kept, file]

    def photo_at(self, key: str, file: Sighting) -> str | None:
        """The file's digest, if it has not changed since it was read."""
        same = (known for known in self.files.get(key, ()) if known.stamp == file.stamp and known.path == file.path)
        return next((known.photo for known in same if known.stamp), None)

    def note(self, key: str, file: Sighting) -> None:
        """The key has this file's photo now, so files that have another are no longer its own."""
        files = [file if known.path == file.path else known for known in self.files.get(key, ())]
        self.files[key] = [known for known in files if known.photo in (None, file.photo)] + [file] * (file not in files)

    def missing(self, keys: Collection[str]) -> tuple[set[str], set[str]]:
        """Those whose files are all gone, and those whose files may only be on an unplugged drive."""
        is_reachable = cache(self._is_reachable)

        def is_there(file: Sighting) -> bool:
            if not file.is_there() or is_housekeeping(file.name):
                return False
            if not os.path.isfile(file.source) or (stamp := file_stamp(file.source)) == file.stamp:
                return True
            return (listed := _keys_in(file.source, stamp)) is None or photo_key(file.name) in listed

        own = {key: [file for file in its if not file.is_in_store] for key, its in self.files_of(keys).items()}
        lost = {key: its for key, its in own.items() if its and not any(map(is_there, its))}
        away = {key for key, its in lost.items() if not all(is_reachable(file.source) for file in its)}
        return lost.keys() - away, away

    def _is_reachable(self, source: str) -> bool:
        """A folder that holds none of its photos may be where a drive is mounted."""
        return source not in self._sources or _holds_any(source, self._names_in(self._sources.index(source)))

    def _names_in(self, source: int) -> Iterator[str]:
        for batch in self._table.to_batches(1024):
            yield from map(os.fsdecode, batch["name"].filter(pc.equal(batch["source"], source)).to_pylist())

    def _sightings(self, table: pa.Table) -> dict[str, list[Sighting]]:
        files: dict[str, list[Sighting]] = {}
        for key, source, name, *read in zip(*table.to_pydict().values(), strict=True):
            files.setdefault(key, []).append(Sighting(self._sources[source], os.fsdecode(name), *read))
        return files


def _is_store(source: str) -> bool:
    return os.path.basename(source) == "manifest.json"


def _holds_any(source: str, names: Iterable[str]) -> bool:
    if not os.path.isdir(source):
        return os.path.isfile(source)
    return any(os.path.lexists(os.path.join(source, name)) for name in names)


@lru_cache(64)
def _keys_in(archive: str, stamp: object) -> set[str] | None:
    """Every search asks this of an archive that has changed, until the index is updated."""
    with suppress(*MISTAKES), open_photos(archive) as listed:
        return set(listed)
    return None


def _read(store: Path) -> tuple[pa.Table, list[dict[str, str]]]:
    if (store / SOURCES).exists():
        content = pa.BufferReader((store / SOURCES).read_bytes())
        table = parquet.ParquetFile(content, page_checksum_verification=True).read(_SCHEMA.names)
        return table.replace_schema_metadata(), json.loads(table.schema.metadata[b"sources"])
    sources = read_json(store / SOURCES_OF_FORMAT_1)["sources"] if (store / SOURCES_OF_FORMAT_1).exists() else []
    names_in, rows = cache(_names_by_key), []
    for number, source in enumerate(sources):
        folder = places_to_try(source["path"], source["relative"], store)[0]
        for key in source["keys"]:  # it kept no names, and a key may be spelled otherwise than its file
            name = ""
            for part in [] if key.isascii() else key.split("/"):
                name = os.path.join(name, names_in(os.path.join(folder, name)).get(part, part))
            rows.append({"key": key, "source": number, "name": os.fsencode(name or key)})
    return pa.Table.from_pylist(rows, _SCHEMA), sources


def _names_by_key(folder: str) -> dict[str, str]:
    with suppress(OSError):
        return {photo_key(os.fsencode(name).decode(errors="replace")): name for name in os.listdir(folder)}
    return {}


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
        self._listing = cache(self._open)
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
            for key, file in sources.real_files_of(keys):
                found[key].append(file)
        for key in keys:
            found[key] += [Sighting(place, key) for place in ([""] if os.path.isabs(key) else self._other_places)]
        return found

    def _open(self, archive: str) -> dict[str, PhotoFile]:
        with suppress(*MISTAKES):  # it is damaged, or was a database
            return self.enter_context(open_photos(archive))
        return {}
