"""What extractors share (a device, the settings that identify their features, a table of names), and `pixels`."""

import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import KW_ONLY, Field, dataclass, field, fields, replace
from functools import cache, cached_property
from importlib import import_module
from importlib.metadata import entry_points
from types import NoneType, UnionType
from typing import Any, ClassVar, Self, TypeVar, get_args, get_type_hints

import numpy as np
import torch
from PIL import Image
from torch import nn
from transformers.utils import logging as library_logging

from .errors import UserError
from .model_names import BackboneName, is_by_content, pinned
from .photo import read_photo
from .regions import Regions, checked_boxes, grid_boxes

logger = logging.getLogger(__name__)

T = TypeVar("T")
Device = str | int | torch.device | None
Settings = Mapping[str, object]

GROUP = "modeling_uniter.plugins"
PHOTOS_AT_ONCE = 8  # on a GPU
REVISION = "_revision"
NO_SETTINGS = ("device", "runtime")
REVISION_HELP = "its Hub revision; by default a pinned one, or else the newest"
CELLS_HELP = "cells along each side of the photo"
DEFAULT_EXTRACTOR = "aligned"
# Each one's file and class. A file is imported on first use, so that a checkpoint need carry only its own.
BUILT_IN = {
    "aligned": "aligned.AlignedExtractor",
    "detr": "backbone.DetrExtractor",
    "bottom-up": "bottom_up.BottomUpExtractor",
    "grid": "backbone.GridExtractor",
    "pixels": "extractor_base.PixelsExtractor",
}


def choose_device(device: Device = None) -> torch.device:
    """The one that is named, which must be there. By default the current CUDA device if there is one, else the CPU.

    Joining a launch makes each process's own GPU its current one. Apple's GPU is used only where it is named: it
    lacks operators, takes one thread at a time, and cannot join a launch.
    """
    name = ("cuda" if torch.cuda.is_available() else "cpu") if device is None else str(device).strip().lower()
    kind, colon, number = (f"cuda:{name}" if name.isdecimal() else name).partition(":")
    if kind == "cpu" and (not colon or number == "0"):
        return torch.device("cpu")
    backends = {"cuda": torch.cuda, "mps": torch.mps, "xpu": torch.xpu}
    if other := torch.accelerator.current_accelerator():
        backends[other.type] = torch.get_device_module(other)
    if kind in backends and backends[kind].is_available() and not colon:
        return torch.device(kind, backends[kind].current_device() if kind != "mps" else 0)
    present = [f"{one}:{n}" for one, its in backends.items() if its.is_available() for n in range(its.device_count())]
    if f"{kind}:{number}" not in present:
        raise UserError(f"The device '{device}' is not available here. Choose from: {', '.join(['cpu', *present])}.")
    return torch.device(kind, int(number))


def has_fast_bfloat16(device: str) -> bool:
    """Elsewhere it is emulated, and several times slower than float32."""
    if (kind := torch.device(device).type) == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    has_it = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return kind == "cpu" and has_it and torch.backends.cpu.get_cpu_capability() == "AVX512"


def halve_products(model: nn.Module) -> None:
    """Round the weights once; autocast would do so in every call. Norms and residual sums stay in float32."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.to(torch.bfloat16)


class Products:
    # A context for a device, in which the package chooses faster kernels.
    kernels: ClassVar[Callable[[str], AbstractContextManager[object]]] = nullcontext


@contextmanager
def products_in(device: str, is_halved: bool) -> Iterator[None]:
    """Whatever autocast the caller runs under."""
    with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=is_halved), Products.kernels(device):
        yield


def takes_batches(device: str) -> bool:
    return torch.device(device).type not in ("cpu", "mps")


def filled(rows: torch.Tensor, size: int) -> torch.Tensor:
    """Kernels, and so their rounding, are chosen by shape. At a fixed size, no row depends on the others."""
    return torch.cat([rows, rows[:1].expand(size - len(rows), *rows.shape[1:])])


class Batches:
    """A network that threads call with one photo each. Those of one shape that wait for a GPU then run together."""

    def __init__(self, network: Callable[[torch.Tensor], torch.Tensor], device: str) -> None:
        self.network, self.size = network, PHOTOS_AT_ONCE if takes_batches(device) else 1
        self.waiting: dict[Future[torch.Tensor], torch.Tensor] = {}
        self.changed, self.is_busy = threading.Condition(), False

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.size == 1:
            return self.network(pixels[None])[0]
        with self.changed:
            self.waiting[own := Future[torch.Tensor]()] = pixels
            self.changed.wait_for(lambda: own.done() or not self.is_busy)
            if own.done():
                return own.result()
            mates = [other for other, row in self.waiting.items() if other is not own and row.shape == pixels.shape]
            batch = {result: self.waiting.pop(result) for result in [own, *mates][: self.size]}
            self.is_busy = True
        try:
            outputs = self.network(filled(torch.stack(list(batch.values())), self.size))
            for result, output in zip(batch, outputs, strict=False):
                result.set_result(output)
        except BaseException as error:
            for result in batch:
                result.set_exception(error)
        with self.changed:
            self.is_busy = False
            self.changed.notify_all()
        return own.result()


@contextmanager
def quietly() -> Iterator[None]:
    """Transformers would report on weights that are left out on purpose, such as the other tower's."""
    verbosity, bars = library_logging.get_verbosity(), library_logging.is_progress_bar_enabled()
    library_logging.set_verbosity_error()
    library_logging.disable_progress_bar()
    try:
        yield
    finally:
        library_logging.set_verbosity(verbosity)
        if bars:
            library_logging.enable_progress_bar()


def plugin_names() -> list[str]:
    """The names of the entry points, without importing anything."""
    return sorted(entry_points(group=GROUP).names)


@cache
def load_plugins() -> None:
    """Import each plugin, which registers what it adds. A broken one must not stop those who do not use it."""
    for plugin in entry_points(group=GROUP):
        try:
            plugin.load()
        except Exception:
            logger.exception("The plugin %s cannot be loaded. Repair or uninstall it.", plugin.value)


class Registry(Mapping[str, T]):
    """Plugins load when it is first read, so that importing the package does not wait for them."""

    def __init__(self, kind: str, built_in: Mapping[str, T | str]) -> None:
        self.kind, self._built_in, self._entries = kind, set(built_in), dict(built_in)

    def add(self, name: str, entry: T) -> None:
        """A user's entry may be given again, as a notebook's cell does. Checkpoints rely on the built-in ones."""
        if name in self._built_in:
            raise UserError(f"The {self.kind} '{name}' is built in. Give yours another name.")
        self._entries[name] = entry

    def named(self, name: str) -> T:
        if name not in self:
            choices = ", ".join(self)
            raise UserError(f"There is no {self.kind} '{name}'. Choose from {choices}, or install its plugin.")
        return self[name]

    def __getitem__(self, name: str) -> T:
        if name not in self._built_in:
            load_plugins()
        if isinstance(entry := self._entries[name], str):
            file, _, kind = entry.partition(".")
            return getattr(import_module(f".{file}", __package__), kind)
        return entry

    def __iter__(self) -> Iterator[str]:
        load_plugins()
        return iter(list(self._entries))

    def __len__(self) -> int:
        load_plugins()
        return len(self._entries)


def setting(default: T, help: str, least: float | None = None) -> T:
    """An extractor's field, with the help for its flag and the smallest value that it takes."""
    return field(default=default, metadata={"help": help, "least": least})


@dataclass
class Extractor:
    """A photo goes in, `Regions` come out. For one's own, write a dataclass with a `name` and `find`.

    Its fields are its settings. Stores and checkpoints record them, and the commands take them as flags, with the
    help in a field's `metadata`.

    Args:
        device: Where it runs. This is no setting.
        runtime: What runs it, as for `load_extractor`. Nor is this.
    """

    name: ClassVar[str]
    reads_text: ClassVar[bool] = False  # it has `text_vectors`
    gpu_batch: ClassVar[int] = 1  # how many threads' photos a GPU takes at once
    _: KW_ONLY
    device: str = "cpu"
    runtime: str | None = None

    def __post_init__(self) -> None:
        kinds = get_type_hints(type(self))
        for name, described in self.described_settings().items():
            value, least = getattr(self, name), described.metadata.get("least")
            if value is None and described.default is None:
                continue
            kind = _without_none(kinds[name])
            try:
                setattr(self, name, _typed(value, kind, least))
            except ValueError:
                wanted = kind.__name__ + ("" if least is None else f", at least {least}")
                raise UserError(f"The {self.name} extractor's {name} must be {wanted}, not {value!r}.") from None

    def __getstate__(self) -> dict[str, object]:
        """A copy loads its own weights."""
        loaded = {name for name in vars(self) if isinstance(getattr(type(self), name, None), cached_property)}
        return {name: value for name, value in vars(self).items() if name not in loaded}

    @classmethod
    def described_settings(cls) -> dict[str, Field]:
        return {one.name: one for one in fields(cls) if one.init and one.name not in NO_SETTINGS}

    @classmethod
    def takes(cls, settings: Settings) -> bool:
        return settings.keys() <= cls.described_settings().keys()

    @property
    def settings(self) -> dict[str, object]:
        names = [one.name for one in fields(self) if one.name not in NO_SETTINGS]
        return {"name": self.name} | {name: getattr(self, name) for name in names}

    @property
    def class_names(self) -> list[str] | None:
        """Names of the columns of `class_probs`, background first."""
        return None

    def running_on(self, device: Device, runtime: str | None) -> Self:
        """Itself, or a copy if either is given and is not its own."""
        place = self.device if device is None or str(device) == self.device else str(choose_device(device))
        runtime = runtime or self.runtime
        return self if (place, runtime) == (self.device, self.runtime) else replace(self, device=place, runtime=runtime)

    def pin(self, name: str) -> None:
        """The setting `name` names weights. Fill in the setting `name_revision`, which tells them from any others."""
        model, revision = pinned(name, getattr(self, name), getattr(self, name + REVISION))
        setattr(self, name, model)
        setattr(self, name + REVISION, revision)

    def load(self, detect: bool) -> None:
        """Load the weights now rather than at the first photo, which several threads may reach at once."""

    def __call__(self, photo: object, boxes: object = None) -> Regions:
        """The regions that the extractor finds or, with `boxes`, exactly those, in their order."""
        photo = read_photo(photo)
        given = None if boxes is None else checked_boxes(boxes, photo.size)
        seen = torch.tensor(photo.image.size * 2)
        reduction = torch.tensor(photo.size * 2) / seen
        with torch.no_grad():
            if given is None:
                regions = self.find(photo.image)
            else:
                regions = self.describe(photo.image, (given / reduction).minimum(seen))
        regions.boxes, regions.size = regions.boxes.cpu() * reduction if given is None else given, photo.size
        # Rounded as a store rounds, so that a raw photo and its stored regions give the same result.
        regions.features = regions.features.half().cpu()
        regions.class_probs = None if regions.class_probs is None else regions.class_probs.half().cpu()
        regions.extractor = self.settings
        return regions

    def find(self, image: Image.Image) -> Regions:
        """The regions of an upright RGB image, with boxes in its pixels, the most important first."""
        raise NotImplementedError

    def describe(self, image: Image.Image, boxes: torch.Tensor) -> Regions:
        """The same for K,4 given boxes."""
        raise UserError(f"The {self.name} extractor finds its own boxes, and takes none.")

    def text_vectors(self, texts: Sequence[str]) -> torch.Tensor:
        """N,D of unit length, if the features lie in a space that they share with text."""
        raise NotImplementedError


def _without_none(kind: type) -> type:
    return next(one for one in get_args(kind) if one is not NoneType) if isinstance(kind, UnionType) else kind


def _typed(value: Any, kind: type, least: float | None) -> object:
    """Numbers may come as text, and names as paths."""
    if kind in (int, float):
        value = kind(str(value))
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    if (kind in (str, bool) and not isinstance(value, kind)) or (least is not None and not value >= least):
        raise ValueError
    return value


@dataclass
class PixelsExtractor(Extractor):
    """Raw pixels of grid cells, each reduced to `patch_size` squared."""

    name = "pixels"
    cells: int = setting(4, CELLS_HELP, least=1)
    patch_size: int = setting(8, "side of the square that a cell is reduced to", least=1)

    def find(self, image: Image.Image) -> Regions:
        return self.describe(image, grid_boxes(image.size, self.cells))

    def describe(self, image: Image.Image, boxes: torch.Tensor) -> Regions:
        patches = []
        for x1, y1, x2, y2 in boxes.tolist():
            x1, y1 = min(x1, image.width - 1), min(y1, image.height - 1)
            crop = (x1, y1, max(x2, x1 + 1), max(y2, y1 + 1))
            patches.append(np.asarray(image.resize((self.patch_size,) * 2, Image.Resampling.BILINEAR, crop)))
        levels = torch.from_numpy(np.stack(patches)).permute(0, 3, 1, 2).flatten(1).float()
        return Regions(levels / 255 * 2 - 1, boxes, image.size)


EXTRACTORS = Registry[type[Extractor]]("extractor", BUILT_IN)
Kind = TypeVar("Kind", bound=type[Extractor])


def register_extractor(kind: Kind) -> Kind:
    """Make an extractor known by its name to `load_extractor`, processors and the commands. It is a decorator too.

    Args:
        kind: A subclass of `Extractor`.
    """
    if not (isinstance(kind, type) and issubclass(kind, Extractor) and hasattr(kind, "name")):
        raise UserError(f"`register_extractor` takes a subclass of Extractor that has a `name`, not {kind!r}.")
    EXTRACTORS.add(kind.name, kind)
    return kind


def extractor_class(name: str | None, settings: Settings) -> type[Extractor]:
    """The class of that name, which must have these settings. Without a name, the first that takes them."""
    name = name or next((key for key, kind in EXTRACTORS.items() if kind.takes(settings)), DEFAULT_EXTRACTOR)
    known = EXTRACTORS.named(name).described_settings()
    if unknown := sorted(set(settings) - set(known)):
        raise UserError(f"The {name} extractor has no setting {', '.join(unknown)}. It has: {', '.join(known)}.")
    return EXTRACTORS[name]


def load_extractor(
    name: str | None = None, *, device: Device = None, runtime: str | None = None, **settings: object
) -> Extractor:
    """An extractor: call it with a photo to get `Regions`.

    Args:
        name: `aligned` (the default), `detr`, `bottom-up`, `grid`, `pixels`, or one that was registered.
        device: By default the current CUDA device if there is one, else the CPU.
        runtime: "torch" keeps `aligned` on PyTorch, where "auto" gives it faster graphs. By default the process's.
        settings: The extractor's own, such as `backbone` or `cells`.
    """
    return extractor_class(name, settings)(device=str(choose_device(device)), runtime=runtime, **settings)


def without_places(settings: Settings) -> dict[str, object]:
    """What identifies the features: the settings without the paths of weights that are known by their content."""
    return {
        name: BackboneName.parse(str(value)).at("") if is_by_content(settings.get(name + REVISION)) else value
        for name, value in settings.items()
    }


def same_extractor(first: Settings, second: Settings) -> bool:
    """A setting that only one of them states does not count."""

    def agree(one: Settings, other: Settings, name: str) -> bool:
        return one[name] is None or other.get(name) in (None, one[name])

    placeless = without_places(first), without_places(second)
    return all(agree(first, second, name) or agree(*placeless, name) for name in first)


def require_same_extractor(expected: Settings | None, found: Settings | None, owner: str, source: str) -> None:
    """Refuse features of another extractor. Features or models of unknown origin pass."""
    if expected is not None and found is not None and not same_extractor(expected, found):
        raise UserError(
            f"{owner} uses features of the extractor {_described(expected)}, but those of {source} come from "
            f"{_described(found)}. Extract the photos into a new store, with the same extractor, settings and weights."
        )


def _described(settings: Settings) -> str:
    details = ", ".join(f"{key}={value}" for key, value in settings.items() if key != "name" and value is not None)
    return f"'{settings['name']}' ({details})" if details else f"'{settings['name']}'"
