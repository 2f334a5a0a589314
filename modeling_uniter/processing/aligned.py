"""The `aligned` extractor: a detector's boxes, described in the space that a dual encoder shares with text."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from PIL import Image
from torch.nn import functional
from torchvision.ops import batched_nms, box_iou
from transformers import SiglipVisionConfig

from .backbone import grid_boxes, model_type
from .detector import Detector, detector_classes, is_panorama
from .dual_encoder import ImageTower, image_tower, quietly, text_tower
from .errors import UserError
from .extractor_base import CELLS_HELP, REVISION_HELP, Extractor, Settings, setting
from .graphs import runs_graphs
from .model_names import BackboneName, model_folder
from .precision import PHOTOS_AT_ONCE, has_fast_bfloat16
from .regions import Regions

SAME_THING_IOU = 0.7  # of two boxes of one class, which would be counted twice
NAMING_IOU = 0.4  # of a given box with the detection that names it

shared_detector = lru_cache(maxsize=1)(Detector)


@dataclass
class AlignedExtractor(Extractor):
    """The whole photo, a detector's boxes with the most confident first, then cells for what it does not know.

    The whole photo and the cells have the class "background". Features have a root mean square of 1.
    """

    name = "aligned"
    reads_text = True
    gpu_batch = PHOTOS_AT_ONCE
    backbone: str = setting("google/siglip2-base-patch16-224", "SigLIP or fixed-size SigLIP 2 model")
    backbone_revision: str | None = setting(None, REVISION_HELP)
    detector: str = setting("facebook/detr-resnet-50", "Transformers object detector")
    detector_revision: str | None = setting(None, REVISION_HELP)
    detector_size: int = setting(480, "short side of the photo that the detector sees", least=1)
    threshold: float = setting(0.3, "confidence that a box must exceed")
    min_boxes: int = setting(4, "fewest detected boxes", least=0)
    max_boxes: int = setting(40, "most detected boxes", least=1)
    cells: int = setting(2, CELLS_HELP, least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pin("backbone")
        self.pin("detector")
        if not self.takes({"backbone": self.backbone, "backbone_revision": self.backbone_revision}):
            raise UserError(
                f"The aligned extractor takes a SigLIP model of fixed size as its backbone, and {self.backbone} is "
                f"none. For any other vision model, add --extractor detr."
            )

    @classmethod
    def takes(cls, settings: Settings) -> bool:
        if not super().takes(settings) or "backbone" not in settings:
            return super().takes(settings)
        name, revision = BackboneName.parse(str(settings["backbone"])), settings.get("backbone_revision")
        with suppress(OSError):  # `pin` says what is wrong
            return (
                name == BackboneName(name.model)
                and model_type(name.model, str(revision) if revision else None) == "siglip"
            )
        return True

    @cached_property
    def image_tower(self) -> ImageTower:
        return image_tower(self.backbone, self.backbone_revision, self.device, runs_graphs(self.device, self.runtime))

    @cached_property
    def detector_model(self) -> Detector:
        how = self.device, has_fast_bfloat16(self.device), runs_graphs(self.device, self.runtime)
        with quietly():
            return shared_detector(self.detector, self.detector_revision, self.detector_size, *how)

    @cached_property
    def width(self) -> int:
        with quietly():
            return SiglipVisionConfig.from_pretrained(model_folder(self.backbone, self.backbone_revision)).hidden_size

    @property
    def class_names(self) -> list[str]:
        return detector_classes(self.detector, self.detector_revision)

    def load(self, detect: bool) -> None:
        _ = self.image_tower, self.detector_model  # the detector names given boxes too

    def text_vectors(self, texts: Sequence[str]) -> torch.Tensor:
        if not any(text.strip() for text in texts):  # photos alone need no text tower
            return torch.zeros(len(texts), self.width)
        device = self.device if torch.utils.data.get_worker_info() is None else "cpu"  # a forked worker has no GPU
        tower = text_tower(self.backbone, self.backbone_revision, device, runs_graphs(device, self.runtime))
        return torch.from_numpy(tower(texts))

    def find(self, image: Image.Image) -> Regions:
        boxes, probs = self.detector_model(image)
        scores, classes = probs[:, 1:].max(1)
        distinct = batched_nms(boxes, scores, classes, SAME_THING_IOU)
        count = min(max(int((scores[distinct] > self.threshold).sum()), self.min_boxes), self.max_boxes)
        if is_panorama(image.size):  # a crowd in one part must not push out the other parts' things
            repeats = (classes[distinct, None] == classes[distinct]).tril(-1).sum(1)
            turns = torch.where(scores[distinct] > self.threshold, repeats, len(distinct))
            distinct = distinct[turns.argsort(stable=True)[:count].sort().values]
        kept, cells = distinct[:count], grid_boxes(image.size, self.cells)[: (self.cells > 1) * self.cells**2]
        regions = self._regions(image, torch.cat([grid_boxes(image.size, 1), boxes[kept], cells]))
        background = torch.eye(1, probs.shape[1])
        regions.class_probs = torch.cat([background, probs[kept], background.expand(len(cells), -1)])
        regions.scores = torch.cat([torch.ones(1), scores[kept], torch.zeros(len(cells))])
        names = self.detector_model.config.id2label
        regions.objects = ["whole photo", *(names[index] for index in classes[kept].tolist()), *["cell"] * len(cells)]
        return regions

    def describe(self, image: Image.Image, boxes: torch.Tensor) -> Regions:
        """A given box holds something. It takes the classes of a detection in its place, or else all alike."""
        found, probs = self.detector_model(image)
        overlaps = box_iou(boxes, found).nan_to_num()
        fit, best = (overlaps * (overlaps > NAMING_IOU) * (probs[:, 1:].amax(1) + 0.5)).max(1)
        regions = self._regions(image, boxes)
        classes = torch.where(fit[:, None] > 0, probs[best, 1:], 1.0)
        regions.class_probs = functional.pad(functional.normalize(classes, p=1), (1, 0))
        return regions

    def _regions(self, image: Image.Image, boxes: torch.Tensor) -> Regions:
        vectors = self.image_tower(image, boxes)
        return Regions(vectors * vectors.shape[1] ** 0.5, boxes, image.size)
