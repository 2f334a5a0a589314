"""Finding the files of a checkpoint that is a folder or a Hub repository."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict, Unpack

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id
from transformers.utils import cached_file

from ..runtime.files import PathLike

CONFIG, PROCESSOR, WEIGHTS, GRAPH = "config.json", "processor_config.json", "model.safetensors", "model.onnx"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
GRAPHS = (GRAPH, "text_vectors.onnx", "photo_vectors.onnx")
CARD, CURVES, RUN = "README.md", "curves.png", "run.json"


class HubOptions(TypedDict, total=False):
    revision: str | None
    token: str | bool | None
    cache_dir: str | None
    local_files_only: bool


def is_hub_name(name: PathLike) -> bool:
    try:
        validate_repo_id(str(name))
    except HFValidationError:
        return False
    return not os.path.exists(name)


def find_file(name: PathLike, file_name: str, **hub: Unpack[HubOptions]) -> Path | None:
    if not is_hub_name(name):
        return path if (path := Path(name, file_name)).is_file() else None
    with _fetching(name):
        found = cached_file(str(name), file_name, _raise_exceptions_for_missing_entries=False, **hub)
    return Path(found) if found else None


def has_config(name: PathLike, **hub: Unpack[HubOptions]) -> bool:
    return any(find_file(name, file_name, **hub) for file_name in (CONFIG, ADAPTER_CONFIG))


def require_model(name: PathLike, **hub: Unpack[HubOptions]) -> None:
    if not (os.path.exists(name) or has_config(name, **hub)):
        elsewhere = " No model of that name is cached or could be fetched from the Hub." * is_hub_name(name)
        raise FileNotFoundError(f"No such folder: {name} does not exist.{elsewhere}")


def is_export(name: PathLike) -> bool:
    return bool(find_file(name, GRAPH)) and not (find_file(name, WEIGHTS) or find_file(name, ADAPTER_CONFIG))


def local_folder(name: PathLike, subfolder: str | None = None, **hub: Unpack[HubOptions]) -> str:
    """The folder itself, or a download of the repository's files at that level."""
    if is_hub_name(name):
        inside = f"{Path(subfolder).as_posix()}/" if subfolder else ""
        unused = [f"{inside}*/*", "*training_args.bin", "*.pt", "*.pth"]
        hub["revision"] = str(hub.get("revision") or "main")  # `pipeline()` ties an adapter's to a commit of its base
        with _fetching(name):
            name = snapshot_download(str(name), allow_patterns=f"{inside}*", ignore_patterns=unused, **hub)
    folder = os.path.join(name, subfolder) if subfolder else str(name)
    require_model(folder)
    return folder


@contextmanager
def _fetching(name: PathLike) -> Iterator[None]:
    """A mistyped folder looks like a Hub name, and the Hub's errors do not mention folders."""
    try:
        yield
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        raise FileNotFoundError(f"No such folder: {name}. Nor could it be fetched from the Hub: {reason}") from error
