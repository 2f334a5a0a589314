"""Writing files so that each is either whole or untouched, by one writer at a time."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from .errors import UserError

PathLike = str | os.PathLike[str]

FULL_DISK_ADVICE = (
    "If the disk is full, free some space and run the same command again: what was saved before is whole."
)


@contextmanager
def replacing(path: PathLike, binary: bool = False) -> Iterator[IO[Any]]:
    """A stream whose content takes the place of `path` once the block ends without an error."""
    target = Path(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
    try:
        with draft.open("wb") if binary else draft.open("w", encoding="utf-8", newline="") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Torch and safetensors report a full disk as errors of their own, which name neither the file nor the cause."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        reason = str(error).partition("\n")[0]
        if isinstance(error, RuntimeError) and not re.search(
            "unexpected pos|write failed|failed writing|open file", reason
        ):
            raise
        raise OSError(f"{path} could not be written ({reason}). {FULL_DISK_ADVICE}") from error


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


def remove_drafts(folder: Path, name: str = "*") -> None:
    """What `replacing` leaves when its process is killed. Call it only under the folder's lock."""
    for draft in folder.glob(f".{name}.*.tmp"):
        draft.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """The system drops the lock when its process ends, however that happens."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"Another process is writing to {folder}. Wait for it, or choose another folder.") from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def new_folder(path: PathLike) -> Iterator[Path]:
    """A draft for a checkpoint. Its files move to `path`, which must be empty, once the block ends without an error."""
    folder = Path(path).absolute()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{path} is not empty. Choose a new folder.")
    existed = folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as draft:
            yield Path(draft)
            for file in sorted(Path(draft).iterdir(), key=lambda file: file.name == "config.json"):  # it marks one
                file.rename(folder / file.name)
    finally:
        if not existed and not any(folder.iterdir()):
            folder.rmdir()


def require_other_file(output: PathLike, inputs: Iterable[Any]) -> None:
    """Refuse an output that is one of the inputs, each of which may be a list, or no path at all."""
    for source in inputs:
        for path in source if isinstance(source, list | tuple) else [source]:
            if isinstance(path, str | os.PathLike) and Path(path).resolve() == Path(output).resolve():
                raise UserError(f"The output would replace the input {path}. Give it another name.")


def json_text(content: object) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def write_json(path: PathLike, content: Any) -> None:
    with replacing(path) as stream:
        stream.write(json_text(content))


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is truncated, or is not valid UTF-8 JSON: {error}") from error
