"""Our adapters for `from_pretrained` and the Auto classes, which take a folder with a config for a whole model."""

import os
from typing import Any

from ..processing.model_names import HubOptions, model_folder
from ..runtime.files import PathLike
from .hub_files import ADAPTER_CONFIG, CONFIG, WEIGHTS, find_file, is_hub_name, local_folder

Call = tuple[PathLike | None, dict[str, Any]]


def merge_own_adapter(name: PathLike | None, options: dict[str, Any]) -> Call:
    """The arguments of `from_pretrained`: as they are or, for an adapter with its own config, its merged weights."""
    from_auto = options.get("adapter_kwargs") or {}  # for one on the Hub, `name` and `config` are then its base's
    adapter = from_auto.get("_adapter_model_path", name)
    known = ("subfolder", "revision", *HubOptions.__annotations__)
    hub: Any = {key: value for key, value in (options | from_auto).items() if key in known}
    if not adapter or not (is_hub_name(adapter) or os.path.isdir(adapter)):
        return name, options
    listed = model_folder(str(adapter), needs=(ADAPTER_CONFIG, CONFIG), **hub)
    if not all(find_file(listed, file) for file in (ADAPTER_CONFIG, CONFIG)):
        return name, options
    folder = local_folder(adapter, **hub)
    if find_file(folder, WEIGHTS):
        return name, options
    from .loading import read_checkpoint

    merged = read_checkpoint(folder)
    config = options["config"] if adapter == name and options.get("config") else merged.config
    return None, options | {"config": config, "state_dict": merged.state, "adapter_kwargs": None}
