"""Finding a checkpoint, and the files that describe it, in a file, a run folder, a tar archive or at a URL."""

import json
import posixpath
import re
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

import torch

from ..processing.weights_file import named_tensors, read_weights
from ..runtime.errors import UserError, refusals_as_mistakes
from ..runtime.files import PathLike

Descriptions = dict[str, Any]  # the content of those `_DESCRIPTIONS` that exist

WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
# Where a run keeps each description, seen from its weights.
_DESCRIPTIONS = {
    "config": ("../log/model.json", "config.json"),
    "options": ("../log/hps.json",),
    "answers": ("ans2label.json",),
    "processor": ("processor_config.json",),  # only our own checkpoints have one
}


@dataclass
class CheckpointFiles:
    name: str
    state: dict[str, torch.Tensor]
    descriptions: Descriptions = field(default_factory=dict)


def is_url(source: PathLike) -> bool:
    return str(source).startswith(("http://", "https://"))


def read_checkpoint_files(source: PathLike | Mapping[str, object]) -> CheckpointFiles:
    if isinstance(source, Mapping):
        return CheckpointFiles("the state dictionary", named_tensors(source, "The state dictionary"))
    name = str(source)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(source)
        if is_url(name):
            path = Path(scratch, "download.safetensors" if name.endswith(".safetensors") else "download")
            try:
                torch.hub.download_url_to_file(name, str(path))
            except OSError as error:
                raise OSError(f"{name} could not be downloaded: {error}") from error
        if not path.exists():
            raise FileNotFoundError(f"The checkpoint {name} does not exist.")
        if path.is_dir():
            near = [file for file in (*path.glob("*"), *path.glob("ckpt/*")) if file.suffix in WEIGHT_SUFFIXES]
            path = Path(choose_weights([file.as_posix() for file in near or path.rglob("*")], name))
            name = str(path)
        with refusals_as_mistakes(f"Download {name} again. It is cut short", (tarfile.TarError, EOFError, zlib.error)):
            if tarfile.is_tarfile(path):
                return _read_archive(path, name, Path(scratch))
        described = _descriptions(path.absolute().as_posix(), lambda file: _bytes_if_there(Path(file)))
        return CheckpointFiles(name, read_weights(path, name), described)


def choose_weights(files: list[str], name: str) -> str:
    """The only weights file or, of one run's, the best or else the last."""
    weights = [
        path
        for path in map(PurePosixPath, files)
        if path.suffix in WEIGHT_SUFFIXES and not path.name.startswith((".", "train_state", "training_args", "results"))
    ]
    steps = {
        path: match[1] for path in weights if (match := re.fullmatch(r"model_(?:step|epoch)_(\d+|best)", path.stem))
    }
    if len({path.parent for path in steps}) == 1:
        return str(max(steps, key=lambda path: float(steps[path].replace("best", "inf"))))
    if not weights:
        raise UserError(f"{name} holds no checkpoint: no file ends in {', '.join(WEIGHT_SUFFIXES)}.")
    if len(weights) > 1:
        raise UserError(f"{name} holds several checkpoints: {', '.join(map(str, weights)):.300}. Give one of them.")
    return str(weights[0])


def _read_archive(path: Path, name: str, scratch: Path) -> CheckpointFiles:
    """Members are read, never unpacked under their own names, so none can be written outside the scratch folder."""
    with tarfile.open(path) as archive:
        members = {posixpath.normpath(member.name): member for member in archive if member.isfile()}
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # or an earlier step would be the last
            raise EOFError("it ends between two files")

        def stream(member: str) -> IO[bytes]:
            return cast(IO[bytes], archive.extractfile(members[member]))

        chosen = choose_weights(list(members), name)
        with (copy := scratch / f"weights{PurePosixPath(chosen).suffix}").open("wb") as target:
            shutil.copyfileobj(stream(chosen), target)
        described = _descriptions(chosen, lambda file: stream(file).read() if file in members else None)
    name = f"{chosen} in {name}"
    return CheckpointFiles(name, read_weights(copy, name), described)


def _bytes_if_there(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _descriptions(weights: str, read: Callable[[str], bytes | None]) -> Descriptions:
    found: Descriptions = {}
    for kind, places in _DESCRIPTIONS.items():
        for file in (posixpath.normpath(posixpath.join(posixpath.dirname(weights), place)) for place in places):
            if kind not in found and (content := read(file)) is not None:
                with refusals_as_mistakes(f"{file} is not valid JSON"):
                    found[kind] = json.loads(content)
    return found
