"""Listing the photos in folders and tar archives."""

import gzip
import os
import posixpath
import tarfile
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import islice
from pathlib import Path, PurePosixPath

from PIL import Image

from ..runtime.errors import UserError
from ..runtime.files import PathLike

PhotoReaders = dict[str, Callable[[], bytes]]

MOST_MEMBERS = 5_000_000
LARGEST_FILE = 2 << 30
_ARCHIVE_ERRORS = (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile)
# Pillow knows these formats but decodes them only through another program, or not at all.
_NOT_PHOTOS = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
# Pillow cannot decode these without a plugin. Trying them names them as skipped instead of passing over them.
_PHONE_SUFFIXES = {".heic", ".heif"}


def image_key(name: str) -> str:
    """One spelling of a relative path, whichever system wrote it."""
    return posixpath.normpath(unicodedata.normalize("NFC", name.replace("\\", "/")))


@cache
def _photo_suffixes() -> set[str]:
    registered = Image.registered_extensions()
    readable = (set(Image.OPEN) | {"MPO"}) - _NOT_PHOTOS
    return {suffix for suffix, kind in registered.items() if kind in readable} | _PHONE_SUFFIXES | {""}


def _is_photo(key: str) -> bool:
    path = PurePosixPath(key)
    return path.suffix.lower() in _photo_suffixes() and not any(part.startswith(".") for part in path.parts)


@contextmanager
def open_photos(sources: PathLike | Sequence[PathLike]) -> Iterator[PhotoReaders]:
    """For each photo's key, a function that returns its bytes. Archives are read in place, never unpacked."""
    paths = [Path(sources)] if isinstance(sources, str | os.PathLike) else [Path(source) for source in sources]
    readers: PhotoReaders = {}
    origins: dict[str, Path] = {}
    with ExitStack() as archives:
        for path in paths:
            for key, reader in _list_source(path, archives):
                if origins.setdefault(key, path) != path and reader() != readers[key]():
                    raise UserError(
                        f"{origins[key]} and {path} hold different photos under the key '{key}'. "
                        f"Give their common parent folder, or extract them into separate stores."
                    )
                readers[key] = reader
        if not readers:
            raise UserError(f"There are no photos in {', '.join(map(str, paths))}.")
        yield readers


def _list_source(path: Path, archives: ExitStack) -> Iterator[tuple[str, Callable[[], bytes]]]:
    if path.is_dir():
        for file in _walk(path, frozenset()):
            if _is_photo(key := _printable_key(file.relative_to(path).as_posix())):
                yield key, partial(_read_file, file)
    elif not path.exists():
        raise FileNotFoundError(f"{path} does not exist. Give a folder of photos or a tar archive.")
    elif path.suffix and _is_photo(path.name):
        yield _printable_key(path.name), partial(_read_file, path)
    else:
        try:
            archive = archives.enter_context(tarfile.open(path))  # noqa: SIM115
            members = list(islice(archive, MOST_MEMBERS + 1))
        except _ARCHIVE_ERRORS as error:
            raise UserError(f"{path} is neither a folder nor a complete tar archive.") from error
        if len(members) > MOST_MEMBERS:
            raise UserError(f"{path} has over {MOST_MEMBERS:,} members. Split it into several archives.")
        for member in members:
            if (member.isfile() or member.islnk()) and _is_photo(key := _printable_key(member.name).lstrip("/")):
                yield key, partial(_read_member, archive, member)


def _printable_key(name: str) -> str:
    return image_key(os.fsencode(name).decode(errors="replace"))


def _walk(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in ancestors:  # a link back to a folder above
        return
    for entry in sorted(folder.iterdir()):
        if entry.is_dir():
            yield from () if entry.name.startswith(".") else _walk(entry, ancestors | {real})
        elif entry.is_file() or entry.is_symlink():
            yield entry


def _require_photo_size(size: int) -> None:
    if size > LARGEST_FILE:
        raise OSError(f"it has {size / 2**30:.1f} GB, and a photo's file may have {LARGEST_FILE >> 30}")


def _read_file(file: Path) -> bytes:
    _require_photo_size(file.stat().st_size)
    return file.read_bytes()


def _read_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    _require_photo_size(member.size)
    try:
        stream = archive.extractfile(member)
        return stream.read() if stream else b""
    except _ARCHIVE_ERRORS as error:
        raise OSError(f"its archive is damaged there ({error})") from error
    except KeyError as error:
        raise OSError("it is a link to a file that the archive lacks") from error
