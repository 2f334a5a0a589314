"""Stored files: reading them, knowing them by their content, and replacing only those that are ours."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from .errors import UserError

if TYPE_CHECKING:
    import torch

PathLike = str | os.PathLike[str]
Identity = dict[str, str]  # a short digest of each named part

RECORD, DRAFT = ".uniter-outputs", ".uniter-draft"
CARD = "README.md"  # users edit cards, so one that is not ours stays, and the rest is written around it
FULL_DISK_ADVICE = (
    "If the disk is full, free some space and run the same command again: what was saved before is whole."
)
_FAILED_WRITE = re.compile("unexpected pos|write failed|failed writing|open file")


def json_text(content: object) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is truncated, or is not valid UTF-8 JSON: {error}") from error


def require_known_version(found: Any, newest: int, path: PathLike, kind: str) -> None:
    if not isinstance(found, int):
        raise UserError(f"{path} is damaged: it has no format version. Copy it again.")
    if found > newest:
        raise UserError(
            f"{path} has {kind} format {found}, and this release reads up to {newest}. Upgrade modeling_uniter."
        )


def require_fields(content: Mapping[str, Any], kinds: Mapping[str, Any], path: Path) -> None:
    for name, kind in kinds.items():
        if name not in content or not isinstance(content[name], kind):
            raise UserError(f"{path} is damaged: it has no valid `{name}`. Copy it again.")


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


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Torch and safetensors report a full disk as errors of their own, which name neither the file nor the cause."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        reason = str(error).partition("\n")[0]
        if isinstance(error, RuntimeError) and not _FAILED_WRITE.search(reason):
            raise
        raise OSError(f"{path} could not be written ({reason}). {FULL_DISK_ADVICE}") from error


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """The system drops the lock when its process ends, however that happens."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"Another process is writing to {folder}. Wait for it, or choose another folder.") from None
    with held:
        yield


class OwnedFolder:
    """One command's view of a folder that it writes to. Names are paths inside the folder, with `/`.

    A file enters the record before it gets its name, so the same command finishes after a kill at any moment.

    Args:
        owner: The kind of output, such as "checkpoint". One owner never replaces another's files.
        inputs: Whatever the command reads, in any nesting. Nothing at or under a path among them is replaced.
    """

    def __init__(self, path: PathLike, owner: str, inputs: object = ()) -> None:
        self.path, self.owner, self.inputs = Path(path), owner, list(_paths_in(inputs))
        self._digests: dict[str, set[str]] = defaultdict(set)
        self._bytes_read = 0
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{path} is a file. Name a folder.")

    def owns(self, name: str) -> bool:
        file, recorded = self.path / name, self._recorded().get(name)
        return recorded is not None and file.is_file() and not file.is_symlink() and file_digest(file) in recorded

    def recorded_files(self, under: str = "") -> list[str]:
        """The files that this owner wrote in a subfolder, or anywhere, and that still exist, changed or not."""
        inside = (name for name in self._recorded() if not under or name.startswith(f"{under}/"))
        return [name for name in inside if (self.path / name).is_file()]

    def adopt(self, marker: str, names: Callable[[], Iterable[str]]) -> None:
        """Record the files of a folder that has no record: it is of format 1, or was copied without hidden files.

        The caller has seen that `marker` is a file of this owner's format. Cards stay the user's, who may have edited.
        """
        if marker not in self._recorded():
            self.claim(*(name for name in [*names(), marker] if name != CARD))

    def claim(self, *names: str) -> None:
        """Record files as they are now. The caller has read them, and seen that they are of this owner's format."""
        self._record({name: file_digest(self.path / name) for name in names if (self.path / name).is_file()})

    def require_free(self, names: Iterable[str]) -> None:
        """Refuse, before any work, if writing these names would replace something that is not ours."""
        for name in names:
            file = self.path / name
            if blocker := next((up for up in Path(name).parents if (self.path / up).is_file()), None):
                raise UserError(f"{self.path / blocker} is a file, where a folder must go. Choose another output.")
            if not os.path.lexists(file):
                continue
            if source := self._input_at(file):
                raise UserError(f"The output {file} would replace the input {source}. Choose another output.")
            if file.is_dir():
                raise UserError(f"The output {file} is a folder. Move it, or choose another output.")
            if file.name != CARD and not self._may_replace(name):
                cause = "has changed since this command wrote it" if name in self._recorded() else "already exists"
                raise UserError(f"{file} {cause}, and would be replaced. Move or delete it, or choose another output.")

    @contextmanager
    def draft(self, purpose: str = "") -> Iterator[Path]:
        """An empty scratch folder to `install` from. Those that a killed run left for the same purpose are removed."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        prefix = f"{DRAFT}-{digest(self.owner, purpose)[:8]}"
        for left in self.path.glob(f"{prefix}-*[0-9a-f]"):
            with suppress(Timeout), _held(left):
                pass
        try:
            with _held(self.path / f"{prefix}-{uuid.uuid4().hex[:8]}") as draft:
                draft.mkdir()
                yield draft
        finally:
            _remove_empty(made)

    def install(self, draft: Path, last: str | None = None, stale: Collection[str] = ()) -> None:
        """Move a draft's files to the same names here, or none if one is refused. Ours among `stale` are deleted.

        The file `last` marks a whole result, so an earlier one goes first and the new one comes last.
        """
        files = {file.relative_to(draft).as_posix(): file for file in sorted(draft.rglob("*")) if file.is_file()}
        digests = {name: file_digest(file) for name, file in files.items()}
        is_there = [name for name in files if (self.path / name).is_file()]
        same = {name for name in is_there if file_digest(self.path / name) == digests[name]}
        self.require_free(files.keys() - same)
        kept = {name for name in files if os.path.lexists(self.path / name) and not self._may_replace(name)}
        moved = sorted(files.keys() - kept, key=lambda name: (name == last, name))
        for name in moved:
            flush_to_disk(files[name])
        self._record({name: digests[name] for name in moved})
        self.remove([*([last] if last in moved else []), *(name for name in stale if name not in files)])
        for folder in sorted(draft.iterdir()):  # a new subfolder appears whole
            if folder.is_dir() and not os.path.lexists(self.path / folder.name):
                folder.rename(self.path / folder.name)
        for name in moved:
            if files[name].exists():
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                files[name].replace(self.path / name)

    @contextmanager
    def file(self, name: str) -> Iterator[Path]:
        """A path to write to, whose content gets the name once the block ends without an error."""
        self.require_free([name])
        with self.draft(name) as draft:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            yield draft / name
            self.install(draft)

    def write_text(self, name: str, text: str) -> None:
        with self.file(name) as path:
            path.write_text(text, "utf-8", newline="")

    def write_json(self, name: str, content: object) -> None:
        self.write_text(name, json_text(content))

    def remove(self, names: Iterable[str]) -> None:
        """Delete those that are ours and no input, and the subfolders that this empties."""
        for name in names:
            if self.owns(name) and not self._input_at(self.path / name):
                with suppress(PermissionError):  # Windows keeps a mapped file, which then goes the next time
                    (self.path / name).unlink()
                _remove_empty([self.path / up for up in Path(name).parents[:-1]])

    def _may_replace(self, name: str) -> bool:
        file = self.path / name
        return self.owns(name) or (file.is_file() and not file.is_symlink() and not file.stat().st_size)

    def _input_at(self, file: Path) -> Path | None:
        places = [place for place in (file, *file.resolve().parents) if place.exists()]
        return next((path for path in self.inputs if path.exists() and any(map(path.samefile, places))), None)

    def _recorded(self) -> dict[str, set[str]]:
        """Every content that each name has had. Other processes may add lines, and a kill may tear one."""
        with suppress(FileNotFoundError), (self.path / RECORD).open("rb") as record:
            record.seek(self._bytes_read)
            lines = record.read().rpartition(b"\n")[0]
            self._bytes_read += len(lines)
            for line in lines.splitlines():
                with suppress(ValueError, TypeError):
                    owner, name, content = json.loads(line)
                    if owner == self.owner and not Path(name).anchor and ".." not in Path(name).parts:
                        self._digests[name].add(content)
        return self._digests

    def _record(self, digests: dict[str, str]) -> None:
        known = self._recorded()
        new = [[self.owner, name, content] for name, content in digests.items() if content not in known.get(name, ())]
        if new:
            with (self.path / RECORD).open("ab") as record:
                record.write("\n".join(["", *map(json.dumps, new), ""]).encode())
            flush_to_disk(self.path / RECORD)


class OwnedFile:
    """An output that is one file. Making it refuses a name that is taken, so make it before the work."""

    def __init__(self, path: PathLike, owner: str, inputs: object = ()) -> None:
        self.path = Path(os.path.abspath(path))
        self.folder = OwnedFolder(self.path.parent, owner, inputs)
        self.folder.require_free([self.path.name])

    def draft(self) -> AbstractContextManager[Path]:
        """A path of the same name to write to, which takes the output's place once the block ends without an error."""
        return self.folder.file(self.path.name)


@contextmanager
def _held(draft: Path) -> Iterator[Path]:
    """Its lock tells a draft in use from one whose process was killed."""
    lock = FileLock(draft.with_name(f"{draft.name}.lock"), timeout=0)
    lock.acquire()
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            os.unlink(lock.lock_file)


def _remove_empty(folders: Iterable[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, str | os.PathLike) and os.path.exists(value):
        yield Path(value)
    elif isinstance(value, list | tuple):
        yield from (path for item in value for path in _paths_in(item))
