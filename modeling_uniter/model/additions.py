"""How anything is added to the model: our own modules, by entries of the config, and PEFT's adapters."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self, cast

import torch
from torch import nn
from transformers import initialization
from transformers.dynamic_module_utils import get_relative_import_files

from .configuration_uniter import UniterConfig
from .packing import Embedded, PhotoInputs, TextInputs

# In a checkpoint. Under its own name, the modeling file would hide the package from a program that is run there.
CARRIED_AS, WITH_ADDITIONS = "uniter_model", "uniter_with_additions"
ENCODER = "encoder"  # in place of a task, for an addition that goes on the encoder and so under every head


class Pair(NamedTuple):
    """What a head was given, and the vectors that the encoder made of it."""

    text: TextInputs
    photo: PhotoInputs
    words: Embedded | None = None
    regions: Embedded | None = None
    found: Any = None  # what an addition on the encoder leaves for those on the head
    pooled: torch.Tensor | None = None


def without_autocast(like: torch.Tensor) -> AbstractContextManager[object]:
    """For scores that are ranked: in half precision, they would tie."""
    kind = like.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if is_on else nullcontext()


def log_odds(logits: torch.Tensor) -> torch.Tensor:
    """A softmax's logits as sigmoids'. For a likely answer, 1 − p would round badly, so the others are summed."""
    shares = logits.log_softmax(1)
    is_likely = shares.exp() > 0.75
    others = shares.masked_fill(is_likely, -1e4).logsumexp(1, keepdim=True)
    return shares - torch.where(is_likely, others, torch.log1p(-shares.exp().clamp(max=0.75)))


class Part(nn.Module):
    """It has parameters or buffers that are in no layer which Transformers knows how to start."""

    def initialise(self) -> None:
        for name, values in chain(self.named_parameters(recurse=False), self.named_buffers(recurse=False)):
            initialization.constant_(values, float(name == "weight"))


class Addition(Part):
    """A subclass that has a `name` is known from the moment that its file is imported."""

    kinds: ClassVar[dict[str, type["Addition"]]] = {}
    name: ClassVar[str]  # its attribute on the model, and so the first part of its weights' names
    entry: ClassVar[str]  # its key in `config.additions`
    needs: ClassVar[tuple[str, ...]] = ()  # other entries that it reads
    tasks: ClassVar[tuple[str, ...]]  # of the heads that it goes on
    is_frozen: ClassVar[bool] = True  # it is fitted before training, and no loss reaches it afterwards
    frozen_parts: ClassVar[tuple[str, ...]] = ()  # or only these are
    is_fed = True  # the head around it passes on the inputs that the paper's model lacks

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            cls.kinds[cls.name] = cls

    def __init__(self, config: UniterConfig) -> None:
        super().__init__()

    @classmethod
    def suits(cls, config: UniterConfig, tasks: Collection[str]) -> bool:
        return cls.entry in config.entries and any(task in cls.tasks for task in tasks)

    @classmethod
    def is_on(cls, model: nn.Module) -> bool:
        return hasattr(model, cls.name)

    @classmethod
    def on(cls, model: nn.Module) -> Self:
        return getattr(model, cls.name)

    def stored_entry(self, config: UniterConfig) -> object:
        return config.entries[self.entry]  # type: ignore[literal-required]

    def resize_words(self, table: nn.Embedding) -> None:
        """The encoder's table has just become this one."""

    def join(self, pair: Pair, model: nn.Module) -> Pair:
        """The encoder's words and regions before its first layer, with this addition's say."""
        return pair

    def summarise(self, pair: Pair) -> Pair:
        """The `pooled` state that the head is about to read, with this addition's say."""
        return pair

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        """The head's logits, with this addition's say."""
        return logits

    def amend_words(
        self, logits: torch.Tensor, states: torch.Tensor, rows: torch.Tensor, pair: Pair, model: nn.Module
    ) -> torch.Tensor:
        """The same for masked words, each with its last state and its row of the batch."""
        return logits


def mount(model: nn.Module, config: UniterConfig, tasks: Collection[str]) -> None:
    """Give a head of these tasks whichever of the config's additions suit it."""
    for kind in Addition.kinds.values():
        if kind.suits(config, tasks) and not kind.is_on(model):
            model.add_module(kind.name, kind(config))
    freeze_additions(model)


def mounted(model: nn.Module) -> list[Addition]:
    return [kind.on(model) for kind in Addition.kinds.values() if kind.is_on(model)]


def own_entries(model: nn.Module, config: UniterConfig, tasks: Collection[str]) -> dict[str, object]:
    """The entries that give this model again. The config may also have those of the checkpoint it started from."""
    suiting = [kind for kind in Addition.kinds.values() if kind.suits(config, {*tasks, ENCODER})]
    names = {name for kind in suiting for name in (kind.entry, *kind.needs)}
    entries = {name: entry for name, entry in config.entries.items() if name in names}
    return entries | {addition.entry: addition.stored_entry(config) for addition in mounted(model)}


def freeze_additions(model: nn.Module) -> None:
    for addition in mounted(model):
        if addition.is_frozen:
            addition.requires_grad_(False)
        for part in addition.frozen_parts:
            addition.get_submodule(part).requires_grad_(False)


def carry_code(model: nn.Module, modeling: Path, folder: Path) -> None:
    """Write the `modeling` file and those of the model's own additions, and make its `auto_map` lead there."""
    kinds = {inspect.getfile(type(one)): type(one).__name__ for one in model.modules() if isinstance(one, Addition)}
    (folder / modeling.name).unlink(missing_ok=True)
    for file in {Path(needed) for own in (str(modeling), *kinds) for needed in (own, *get_relative_import_files(own))}:
        code = file.read_text("utf-8").replace(f"from .{modeling.stem} ", f"from .{CARRIED_AS} ")
        (folder / (f"{CARRIED_AS}.py" if file == modeling else file.name)).write_text(code, "utf-8")
    targets: dict[str, str] = cast(Any, model).config.auto_map
    heads = {auto: name.split(".")[1] for auto, name in targets.items() if name.startswith(f"{modeling.stem}.")}
    targets |= {auto: f"{WITH_ADDITIONS if kinds else CARRIED_AS}.{name}" for auto, name in heads.items()}
    if kinds:
        imports = {
            *((Path(file).stem, name) for file, name in kinds.items()),
            *((CARRIED_AS, n) for n in heads.values()),
        }
        code = "".join(f"from .{module} import {name}\n" for module, name in sorted(imports))
        (folder / f"{WITH_ADDITIONS}.py").write_text(code, "utf-8")


def takes_aligned_inputs(head: type[nn.Module]) -> bool:
    """A user's own head need not."""
    return {"text_features", "region_classes"} <= inspect.signature(head.forward).parameters.keys()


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
