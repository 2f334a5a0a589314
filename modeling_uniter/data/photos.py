"""Listing the photos in folders, and in tar and zip archives."""

import gzip
import logging
import lzma
import os
import posixpath
import re
import tarfile
import unicodedata
import zipfile
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, Self

from PIL import Image

from ..processing.photo import photo_formats
from ..runtime.errors import UserError
from ..runtime.files import PathLike, file_stamp

logger = logging.getLogger(__name__)

PhotoReaders = Mapping[str, Callable[[], bytes]]

MOST_MEMBERS = 5_000_000
LARGEST_FILE = 2 << 30
# Where Synology, QNAP, NetApp, Windows, macOS and Lightroom keep thumbnails, snapshots and what was deleted.
_HOUSEKEEPING = re.compile(
    r"(^|[/\\])(@eaDir|[#@]recycle|[#~]snapshot|@Recently-Snapshot|@__thumb|@Transcode|@sharesnap|\$RECYCLE\.BIN"
    r"|(?-i:RECYCLER)|System Volume Information|__MACOSX|Network Trash Folder|Temporary Items|[^/\\]*\.lrdata)[/\\]",
    re.IGNORECASE,
)
_ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)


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

    def stamp(self) -> str | None:
        """An archive's stands for its members'."""
        return file_stamp(self.origin) or (
            file_stamp(self.source) if self.source and os.path.isfile(self.source) else None
        )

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
