"""Finding the files of a checkpoint that is a folder or a Hub repository."""

import os
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers.utils import cached_file

from ..runtime.files import PathLike

ADAPTER_CONFIG, GRAPH = "adapter_config.json", "model.onnx"
NOT_NEEDED = ["checkpoint-*", "last-checkpoint/*", "*.bin", "*.pt", "*.pth", "regions/*"]


def is_hub_name(name: PathLike) -> bool:
    text = str(name)
    return not (os.path.exists(text) or text.startswith((".", "/", "~")) or text.count("/") > 1)


def has_file(name: PathLike, file_name: str, **hub: Any) -> bool:
    if not is_hub_name(name):
        return Path(name, file_name).is_file()
    return cached_file(str(name), file_name, _raise_exceptions_for_missing_entries=False, **hub) is not None


def is_export(name: PathLike) -> bool:
    return has_file(name, GRAPH) and not has_file(name, "model.safetensors")


def local_folder(name: PathLike, revision: str | None = None, **hub: Any) -> str:
    """The folder itself, or a download of the repository."""
    if not is_hub_name(name):
        return str(name)
    if has_file(name, ADAPTER_CONFIG, **hub):  # for an adapter, `pipeline()` passes on the revision of its base
        revision = None
    return snapshot_download(str(name), revision=revision, ignore_patterns=NOT_NEEDED, **hub)
