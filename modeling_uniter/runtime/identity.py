"""Identity by content: nothing stale passes for fresh, and nothing that was only moved or renamed for changed."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from .files import PathLike

if TYPE_CHECKING:
    import torch

Identity = dict[str, str]  # a short digest of each named part


def digest(*parts: object) -> str:
    """Of arrays, by their bytes, and of anything else by its `repr`."""
    hashed = (
        np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else repr(part).encode() for part in parts
    )
    return xxhash.xxh3_128_hexdigest(b"".join(map(xxhash.xxh3_128_digest, hashed)))


def file_digest(path: PathLike) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def file_stamp(path: PathLike) -> str | None:
    """A shortcut to the content: it changes when the file is edited, or replaced even by one of its size and date."""
    try:
        found = os.stat(path)
    except OSError:
        return None
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def content_digest(path: PathLike) -> str:
    """Of a file, or of the names and bytes of a folder's files. Hidden ones, such as locks, do not count."""
    if not Path(path).is_dir():
        return file_digest(path)
    files = {file.relative_to(path).as_posix(): file for file in Path(path).rglob("*") if file.is_file()}
    return digest([(name, file_digest(files[name])) for name in sorted(files) if "/." not in f"/{name}"])


def weights_digest(state: Mapping[str, "torch.Tensor"]) -> str:
    """Of every tensor's name and values, whichever files and device hold them."""
    return digest([(name, digest(state[name].float().numpy(force=True))) for name in sorted(state)])


def identity_of(parts: Mapping[str, object]) -> Identity:
    """Digests, so that no path or long list is kept. Give a file or a model by its own digest."""
    return {name: digest(json.dumps(value, default=str))[:16] for name, value in sorted(parts.items())}


def changed_parts(earlier: Identity, now: Identity) -> list[str]:
    return [name for name in now | earlier if now.get(name) != earlier.get(name)]


def relative_place(target: PathLike, holder: PathLike) -> str | None:
    """The way from the folder `holder` to a local `target`. Stored beside its full path, it survives a move of both."""
    if not os.path.exists(target) or Path(target).absolute().anchor != Path(holder).absolute().anchor:
        return None
    return Path(os.path.relpath(os.path.realpath(target), os.path.realpath(holder))).as_posix()


def places_to_try(name: str, relative: str | None, holder: PathLike) -> list[str]:
    """Where something that `holder` refers to may be now. The caller takes the first whose content is right."""
    beside = [] if relative is None else [os.path.normpath(Path(os.path.realpath(holder), relative))]
    return list(dict.fromkeys([*filter(os.path.exists, beside), name]))
