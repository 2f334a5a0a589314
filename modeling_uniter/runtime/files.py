"""Stored files: their JSON, versions and fields, a full disk, and one writer at a time."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from .errors import UserError

PathLike = str | os.PathLike[str]

FULL_DISK_ADVICE = (
    "If the disk is full, free some space and run the same command again: what was saved before is whole."
)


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


def json_text(content: object) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is truncated, or is not valid UTF-8 JSON: {error}") from error
