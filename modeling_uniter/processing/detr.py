"""The `detr` extractor: a detector's boxes, described by any vision model."""

from dataclasses import dataclass
from functools import cached_property

import torch
from PIL import Image

from .backbone import BackboneExtractor
from .detector import Detector, detector_classes
from .extractor_base import PHOTOS_AT_ONCE, REVISION_HELP, setting
from .regions import Regions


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
