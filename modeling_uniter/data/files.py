"""Writing a file so that it is either whole or untouched."""

import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

PathLike = str | os.PathLike[str]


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
def new_folder(path: PathLike) -> Iterator[Path]:
    """A draft for a checkpoint. Its files move to `path`, which must be empty, once the block ends without an error."""
    folder = Path(path).absolute()
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise ValueError(f"{path} is not empty. Choose a new folder.")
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
                raise ValueError(f"The output would replace the input {path}. Give it another name.")


def write_json(path: PathLike, content: Any) -> None:
    with replacing(path) as stream:
        json.dump(content, stream, indent=2, ensure_ascii=False)
        stream.write("\n")


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(Path(path).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid UTF-8 JSON: {error}") from error
