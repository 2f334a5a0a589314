"""The `detr`, `grid` and `pixels` extractors, and the table that finds an extractor by name."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from .aligned import AlignedExtractor
from .backbone import Backbone, grid_boxes, pool_boxes, unit_scale
from .bottom_up import BottomUpExtractor
from .detector import Detector, detector_classes
from .errors import UserError
from .extractor_base import CELLS_HELP, PHOTOS_AT_ONCE, REVISION_HELP, Extractor, Registry, Settings, setting
from .regions import Regions

Kind = TypeVar("Kind", bound=type[Extractor])

DEFAULT_EXTRACTOR = AlignedExtractor.name


@dataclass
class PixelsExtractor(Extractor):
    """Raw pixels of grid cells, each reduced to `patch_size` squared. It needs no weights."""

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
            patches.append(to_tensor(image.resize((self.patch_size,) * 2, Image.Resampling.BILINEAR, crop)))
        return Regions(torch.stack(patches).flatten(1) * 2 - 1, boxes, image.size)


@dataclass
class BackboneExtractor(Extractor):
    """Features are a vision backbone's patches averaged over each box, after one region for the whole photo."""

    backbone: str = setting("facebook/dinov2-small", "vision model whose patches are pooled: [untrained:]MODEL[:LAYER]")
    backbone_revision: str | None = setting(None, REVISION_HELP)
    backbone_size: int = setting(224, "side of the square that the backbone sees", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pin("backbone")

    @cached_property
    def backbone_model(self) -> Backbone:
        return Backbone(self.backbone, self.backbone_revision, self.backbone_size, self.device)

    def load(self, detect: bool) -> None:
        _ = self.backbone_model

    def describe(self, image: Image.Image, boxes: torch.Tensor) -> Regions:
        grid, _ = self.backbone_model(image)
        return Regions(unit_scale(pool_boxes(grid, boxes, image.size)), boxes, image.size)

    def with_whole_photo(self, image: Image.Image, boxes: torch.Tensor) -> Regions:
        grid, whole = self.backbone_model(image)
        features = torch.cat([whole[None], pool_boxes(grid, boxes, image.size)])
        return Regions(unit_scale(features), torch.cat([grid_boxes(image.size, 1), boxes]), image.size)


@dataclass
class GridExtractor(BackboneExtractor):
    """The whole photo, then `cells` × `cells` cells."""

    name = "grid"
    cells: int = setting(3, CELLS_HELP, least=1)

    def find(self, image: Image.Image) -> Regions:
        return self.with_whole_photo(image, grid_boxes(image.size, self.cells))


@dataclass
class DetrExtractor(BackboneExtractor):
    """The whole photo, then a detector's boxes above `threshold`, most confident first."""

    name = "detr"
    gpu_batch = PHOTOS_AT_ONCE
    detector: str = setting("facebook/detr-resnet-50", "Transformers object detector")
    detector_revision: str | None = setting(None, REVISION_HELP)
    detector_size: int = setting(320, "short side of the photo that the detector sees", least=1)
    threshold: float = setting(0.5, "confidence that a box must exceed")
    min_boxes: int = setting(4, "fewest detected boxes", least=1)
    max_boxes: int = setting(15, "most detected boxes", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pin("detector")

    @cached_property
    def detector_model(self) -> Detector:
        return Detector(self.detector, self.detector_revision, self.detector_size, self.device)

    @property
    def class_names(self) -> list[str]:
        return detector_classes(self.detector, self.detector_revision)

    def load(self, detect: bool) -> None:
        super().load(detect)
        if detect:
            _ = self.detector_model

    def find(self, image: Image.Image) -> Regions:
        boxes, probs = self.detector_model(image)
        scores = probs[:, 1:].amax(1)
        count = min(max(int((scores > self.threshold).sum()), self.min_boxes), self.max_boxes)
        kept = scores.argsort(descending=True, stable=True)[:count]
        regions = self.with_whole_photo(image, boxes[kept])
        regions.class_probs = torch.cat([probs[kept].mean(0, keepdim=True), probs[kept]])
        regions.scores = torch.cat([torch.ones(1), scores[kept]])
        names = self.detector_model.config.id2label
        regions.objects = ["whole photo", *(names[index] for index in probs[kept, 1:].argmax(1).tolist())]
        return regions


_BUILT_IN = (AlignedExtractor, DetrExtractor, BottomUpExtractor, GridExtractor, PixelsExtractor)
EXTRACTORS = Registry[type[Extractor]]("extractor", {kind.name: kind for kind in _BUILT_IN})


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
    name: str | None = None, *, device: str | torch.device | None = None, runtime: str | None = None, **settings: object
) -> Extractor:
    """An extractor: call it with a photo to get `Regions`.

    Args:
        name: `aligned` (the default), `detr`, `bottom-up`, `grid`, `pixels`, or one that was registered.
        device: By default a GPU where there is one.
        runtime: "torch" keeps `aligned` on PyTorch, where "auto" gives it faster graphs. By default the process's.
        settings: The extractor's own, such as `backbone` or `cells`.
    """
    kind = extractor_class(name, settings)
    device = device or (f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The device '{device}' is not available here. Use 'cpu'.") from error
    return kind(device=str(device), runtime=runtime, **settings)
