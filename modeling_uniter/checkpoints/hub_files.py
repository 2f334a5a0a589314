"""Finding the files of a checkpoint that is a folder or a Hub repository."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Unpack

from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError

from ..processing.extractor_base import quietly
from ..processing.model_names import COMMITS, TOKENIZER, HubOptions, model_folder
from ..runtime.errors import UserError, refusals_as_mistakes
from ..runtime.files import PathLike, read_json

CONFIG, PROCESSOR, WEIGHTS, GRAPH = "config.json", "processor_config.json", "model.safetensors", "model.onnx"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
GRAPHS = (GRAPH, "text_vectors.onnx", "photo_vectors.onnx")
CARD, CURVES, RUN = "README.md", "curves.png", "run.json"


def is_hub_name(name: PathLike) -> bool:
    try:
        validate_repo_id(str(name))
    except HFValidationError:
        return False
    return not os.path.exists(name)


def find_file(name: PathLike, file_name: str) -> Path | None:
    """Of a Hub repository, a small file, or one that `local_folder` has fetched."""
    folder = model_folder(str(name), needs=[file_name]) if is_hub_name(name) else name
    return path if (path := Path(folder, file_name)).is_file() else None


def has_config(folder: PathLike) -> bool:
    return any(find_file(folder, file_name) for file_name in (CONFIG, ADAPTER_CONFIG))


def is_export(folder: PathLike) -> bool:
    return bool(find_file(folder, GRAPH)) and not (find_file(folder, WEIGHTS) or find_file(folder, ADAPTER_CONFIG))


def local_folder(
    name: PathLike, subfolder: str | None = None, revision: str | None = None, **hub: Unpack[HubOptions]
) -> str:
    """The folder or file itself, or the repository's files at that level, in the cache."""
    if is_hub_name(name):
        needs = [CONFIG, *TOKENIZER, *(() if name in COMMITS else (PROCESSOR, ADAPTER_CONFIG, CARD))]
        return str(model_folder(str(name), revision, needs, True, subfolder, **hub))
    folder = os.path.join(name, subfolder) if subfolder else str(name)
    if not os.path.exists(folder):
        raise FileNotFoundError(f"No such folder: {folder} does not exist.")
    return folder


@contextmanager
def reading(name: PathLike, refusals: tuple[type[Exception], ...] = (ValueError, KeyError)) -> Iterator[None]:
    try:
        with quietly():
            yield
    except (SafetensorError, UnpicklingError, EOFError) as error:
        raise UserError(f"The weights of {name} are truncated or damaged ({error}). Copy them again.") from error
    except Exception:
        for file in Path(name).glob("*.json"):  # a cut one raises errors of several kinds, and few of them name it
            if file.name.startswith(("config", "token", "processor", "adapter", "model")):
                read_json(file)
        with refusals_as_mistakes(f"{name} cannot be loaded", refusals):
            raise
