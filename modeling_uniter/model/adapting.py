"""Making PEFT train and save our heads. It finds a head by the name `classifier`; ours have the original's names."""

from collections.abc import Collection, Iterator
from typing import Protocol

from torch import nn


class AdapterConfig(Protocol):
    inference_mode: bool
    modules_to_save: list[str] | None


def save_in_full(model: nn.Module, adapter: AdapterConfig, names: Collection[str]) -> None:
    """Where a new adapter saves `classifier`, have it save these modules too. A stored adapter has its own list."""
    saved = getattr(adapter, "modules_to_save", None) or []
    if adapter.inference_mode or "classifier" not in saved:
        return
    layers = [layer for head in names for layer in _unsaved_layers(head, model.get_submodule(head))]
    for name, layer in layers:
        for path, part in list(layer.named_modules(prefix=name)):
            if hasattr(part, "base_layer"):  # "all-linear" has adapted it, and PEFT refuses to do both
                model.set_submodule(path, part.get_submodule("base_layer"))
        saved.append(name)


def _unsaved_layers(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Layers, and not what holds them: PEFT matches the ends of names, so it would find `fc` in `attn_pool` too."""
    if hasattr(module, "original_module"):
        return
    if hasattr(module, "base_layer") or list(module.parameters(recurse=False)):
        yield name, module
    else:
        for child, part in module.named_children():
            yield from _unsaved_layers(f"{name}.{child}", part)
