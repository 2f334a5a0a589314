"""The `detr`, `grid` and `pixels` extractors, and the table that finds an extractor by name."""

import os
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor
from transformers import AutoConfig

from .backbone import Backbone, BackboneName, pool_boxes, unit_scale
from .bottom_up import BottomUpExtractor
from .detector import Detector
from .errors import UserError
from .extractor_base import Extractor, pin_model
from .regions import MOST_REGIONS, Regions


def grid_boxes(size: tuple[int, int], cells: int) -> torch.Tensor:
    """The cells × cells boxes that tile a photo, row by row."""
    if cells**2 > MOST_REGIONS:
        raise UserError(f"{cells} × {cells} cells are more than the {MOST_REGIONS:,} regions that a photo takes.")
    corners = [[x, y, x + 1, y + 1] for y in range(cells) for x in range(cells)]
    return torch.tensor(corners) * torch.tensor(size * 2) / cells


@dataclass
class PixelsExtractor(Extractor):
    """Raw pixels of grid cells, each reduced to `patch_size` squared. It needs no weights."""

    name = "pixels"
    cells: int = 4
    patch_size: int = 8

    def __post_init__(self) -> None:
        self.require_positive("cells", "patch_size")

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

    backbone: str = "facebook/dinov2-small"
    backbone_revision: str | None = None
    backbone_size: int = 224

    def __post_init__(self) -> None:
        self.require_positive("backbone_size")
        name = BackboneName.parse(os.fspath(self.backbone))
        model, self.backbone_revision = pin_model(name.model, self.backbone_revision)
        self.backbone = str(name._replace(model=model))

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
    cells: int = 3

    def __post_init__(self) -> None:
        self.require_positive("cells")
        super().__post_init__()

    def find(self, image: Image.Image) -> Regions:
        return self.with_whole_photo(image, grid_boxes(image.size, self.cells))


@dataclass
class DetrExtractor(BackboneExtractor):
    """The whole photo, then a detector's boxes above `threshold`, most confident first."""

    name = "detr"
    detector: str = "facebook/detr-resnet-50"
    detector_revision: str | None = None
    detector_size: int = 320
    threshold: float = 0.5
    min_boxes: int = 4
    max_boxes: int = 15

    def __post_init__(self) -> None:
        self.require_positive("detector_size", "min_boxes", "max_boxes")
        super().__post_init__()
        self.detector, self.detector_revision = pin_model(self.detector, self.detector_revision)

    @cached_property
    def detector_model(self) -> Detector:
        return Detector(self.detector, self.detector_revision, self.detector_size, self.device)

    @property
    def class_names(self) -> list[str]:
        config = AutoConfig.from_pretrained(self.detector, revision=self.detector_revision, trust_remote_code=False)
        return ["background", *(config.id2label[index] for index in range(config.num_labels))]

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
        names = self.detector_model.model.config.id2label
        regions.objects = ["whole photo", *(names[index] for index in probs[kept, 1:].argmax(1).tolist())]
        return regions


EXTRACTORS: dict[str, type[Extractor]] = {
    kind.name: kind for kind in (DetrExtractor, BottomUpExtractor, GridExtractor, PixelsExtractor)
}


def load_extractor(name: str = "detr", *, device: str | None = None, **settings: Any) -> Extractor:
    """The extractor of that name: call it with a photo to get `Regions`. It runs on a GPU where there is one."""
    if name not in EXTRACTORS:
        raise UserError(
            f"No extractor called '{name}' can process photos. Choose from {', '.join(EXTRACTORS)}, "
            f"or give regions that are already extracted."
        )
    known = [field.name for field in fields(EXTRACTORS[name]) if field.name != "device"]
    if unknown := sorted(set(settings) - set(known)):
        raise UserError(f"The {name} extractor has no setting {', '.join(unknown)}. It has: {', '.join(known)}.")
    device = device or (f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"The device '{device}' is not available here. Use 'cpu'.") from error
    return EXTRACTORS[name](device=device, **settings)
