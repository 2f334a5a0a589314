"""Listing the photos in folders, and in tar and zip archives."""

import gzip
import logging
import lzma
import os
import posixpath
import tarfile
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO

from PIL import Image

from ..processing.photo import photo_formats
from ..runtime.errors import UserError
from ..runtime.files import PathLike

logger = logging.getLogger(__name__)

PhotoReaders = Mapping[str, Callable[[], bytes]]

MOST_MEMBERS = 5_000_000
LARGEST_FILE = 2 << 30
_ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile)


@dataclass(frozen=True, slots=True)
class PhotoFile:
    """Call it for the photo's bytes.

    Args:
        origin: The real path of the folder or archive, then the path inside it. A folder and its subfolder agree on it.
    """

    origin: str
    read: Callable[[], bytes]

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
                key = image_key(os.fsencode(name).decode(errors="replace")).lstrip("/")
                if "/." in f"/{key}":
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
        for file in _walk(real, frozenset(), unreadable):
            yield file.relative_to(real).as_posix(), PhotoFile(str(file), partial(_read_file, file))
    elif not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Give a folder of photos, or a tar or zip archive.")
    elif path.suffix and path.suffix.lower() in _photo_suffixes():
        yield path.name, photo_file(path)
    else:
        try:
            members = list(islice(_members(path, archives), MOST_MEMBERS + 1))
        except _ARCHIVE_ERRORS as error:
            raise UserError(f"{path} is not a folder, a photo, or a complete tar or zip archive.") from error
        if len(members) > MOST_MEMBERS:
            raise UserError(f"{path} has over {MOST_MEMBERS:,} members. Split it into several archives.")
        for name, read in members:
            yield name, PhotoFile(os.path.join(real, image_key(name).lstrip("/")), read)


def _members(path: Path, archives: ExitStack) -> Iterator[tuple[str, Callable[[], bytes]]]:
    if tarfile.is_tarfile(path):
        tar = archives.enter_context(tarfile.open(path))  # noqa: SIM115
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


def _walk(folder: Path, ancestors: frozenset[Path], unreadable: list[str]) -> Iterator[Path]:
    if (real := folder.resolve()) in ancestors:  # a link back to a folder above
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        if not ancestors:
            raise
        logger.warning("Skipped the folder %s: %s.", folder, error.strerror)
        unreadable.append(str(folder))
        return
    for entry in entries:
        if not os.path.isdir(entry):
            yield entry
        elif not entry.name.startswith("."):
            yield from _walk(entry, ancestors | {real}, unreadable)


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
