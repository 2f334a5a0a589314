"""Our adapters for `from_pretrained` and the Auto classes, which take a folder with a config for a whole model."""

from typing import Any

from ..runtime.files import PathLike
from .hub_files import ADAPTER_CONFIG, CONFIG, WEIGHTS, HubOptions, find_file, local_folder

Call = tuple[PathLike | None, dict[str, Any]]


def merge_own_adapter(name: PathLike | None, options: dict[str, Any]) -> Call:
    """The arguments of `from_pretrained`: as they are or, for an adapter with its own config, its merged weights."""
    from_auto = options.get("adapter_kwargs") or {}  # for one on the Hub, `name` and `config` are then its base's
    adapter = from_auto.get("_adapter_model_path", name)
    hub: Any = {key: value for key, value in (options | from_auto).items() if key in HubOptions.__annotations__}
    inside = f"{options['subfolder']}/" if options.get("subfolder") else ""
    if not adapter or not all(find_file(adapter, inside + file, **hub) for file in (ADAPTER_CONFIG, CONFIG)):
        return name, options
    folder = local_folder(adapter, options.get("subfolder"), **hub)
    if find_file(folder, WEIGHTS):
        return name, options
    from .loading import read_checkpoint

    merged = read_checkpoint(folder)
    config = options["config"] if adapter == name and options.get("config") else merged.config
    return None, options | {"config": config, "state_dict": merged.state, "adapter_kwargs": None}
