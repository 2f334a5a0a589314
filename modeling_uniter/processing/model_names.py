"""Names of models, and the revisions that tell their weights apart: a commit on the Hub, the content elsewhere."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from transformers.utils import cached_file
from transformers.utils.hub import extract_commit_hash

from .errors import UserError

UNTRAINED, BY_CONTENT = "untrained:", "sha256-"
MODEL_FILES = ("*config.json", "*.safetensors", "*model*.bin", "*.pt", "*.pth", "*.onnx")


class BackboneName(NamedTuple):
    """`[untrained:]MODEL[:LAYER]`. One text says all, so that what was probed can be given to an extractor."""

    model: str
    layer: int | None = None
    untrained: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        if os.path.exists(text):
            return cls(text)
        model, layer = text.removeprefix(UNTRAINED), None
        if not os.path.exists(model) and (parts := re.fullmatch(r"(.+):(-?\d+)", model)):
            model, layer = parts[1], int(parts[2])
        return cls(model, layer, text.startswith(UNTRAINED))

    def at(self, model: object) -> str:
        """The whole name, with the model in another place."""
        return UNTRAINED * self.untrained + str(model) + ("" if self.layer is None else f":{self.layer}")


def is_by_content(revision: object) -> bool:
    return isinstance(revision, str) and revision.startswith(BY_CONTENT)


def content_revision(path: Path) -> str:
    """Of a file, or of a folder's weights and configs. Their own place and name do not count."""
    files = sorted(file for pattern in MODEL_FILES for file in path.glob(pattern)) if path.is_dir() else [path]
    whole = hashlib.sha256()
    for file in files:
        if file == path or not file.name.startswith("."):
            with file.open("rb") as stream:
                whole.update(hashlib.file_digest(stream, "sha256").digest())
    return BY_CONTENT + whole.hexdigest()[:24]


def pinned(setting: str, text: str, revision: str | None, hub_file: str) -> tuple[str, str | None]:
    """A name and a revision that find the same weights later, from any directory."""
    name = BackboneName.parse(text)
    if os.path.exists(name.model):
        found = content_revision(Path(name.model))
        if is_by_content(revision) and found != revision:
            raise UserError(
                f"The {setting} {name.model} is not the one that made these features: its files have changed. "
                f"Put back the earlier ones, or extract and train again."
            )
        return name.at(os.path.abspath(name.model)), found
    if revision and not os.path.isabs(name.model):
        return text, revision
    try:
        return text, extract_commit_hash(cached_file(name.model, hub_file), None)
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"No such folder or file as the {setting} '{name.model}', and no Hub model of that name can be reached. "
            f"Put it back if it has moved, or give --{setting} FILE or a folder."
        ) from error


def after_move(text: str, revision: str, holder: Path) -> str:
    """The name under which a local model is now found, if it has moved together with the checkpoint in `holder`."""
    name = BackboneName.parse(text)
    places = filter(os.path.exists, dict.fromkeys(_places(Path(name.model), holder.absolute())))
    return next((name.at(place) for place in places if content_revision(place) == revision), text)


def _places(earlier: Path, holder: Path) -> Iterator[Path]:
    yield earlier
    for folder in (holder, *holder.parents, Path.cwd()):
        yield from (folder.joinpath(*earlier.parts[start:]) for start in range(1, len(earlier.parts)))
