"""The `bottom-up` extractor: the Visual Genome detector whose features UNITER was trained on."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch
from PIL import Image
from torch.nn.functional import interpolate, pad
from torchvision.ops import box_iou, clip_boxes_to_image, nms
from torchvision.transforms.functional import pil_to_tensor

from .errors import UserError
from .extractor_base import Extractor, setting
from .faster_rcnn import STRIDE, FasterRcnn, Predictions
from .photo import Size
from .regions import Regions
from .visual_genome_names import ATTRIBUTE_NAMES, OBJECT_NAMES
from .weights_file import read_weights, weights_file

OBJECTS, ATTRIBUTES = ([name.strip() for name in names.split(",")] for names in (OBJECT_NAMES, ATTRIBUTE_NAMES))
CLASS_NAMES = ["background", *OBJECTS]
BGR_MEAN = (102.9801, 115.9465, 122.7717)
CLASS_NMS = 0.3
PORT_NMS = (0.5, 0.6, 0.7)  # each is tried until enough boxes are left
OF_PRESET = cast(int, None)  # filled in as the extractor is made
PRESETS: dict[str, dict[str, float]] = {
    "uniter": {"detector_size": 600, "longest_side": 1000, "min_boxes": 10, "max_boxes": 100, "threshold": 0.2},
    "lxmert": {"detector_size": 800, "longest_side": 1333, "min_boxes": 36, "max_boxes": 36},
}


@dataclass
class BottomUpExtractor(Extractor):
    """Settings left as None take the preset's value. docs/regions.md says how the presets differ."""

    name = "bottom-up"
    weights: str = setting("unc-nlp/frcnn-vg-finetuned", "the bottom-up detector: a Hub name or a file")
    weights_revision: str | None = setting(None, "its Hub revision; the newest by default")
    preset: str = setting("uniter", f"resizing and region selection: {' or '.join(PRESETS)}")
    detector_size: int = setting(OF_PRESET, "short side of the photo that the detector sees", least=1)
    longest_side: int = setting(OF_PRESET, "most pixels of the long side that the detector sees", least=1)
    proposals: int = setting(300, "most boxes that the detector considers", least=1)
    threshold: float = setting(OF_PRESET, "confidence that a box must exceed")
    min_boxes: int = setting(OF_PRESET, "fewest detected boxes", least=1)
    max_boxes: int = setting(OF_PRESET, "most detected boxes", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preset not in PRESETS:
            raise UserError(f"There is no preset '{self.preset}'. Choose from {', '.join(PRESETS)}.")
        if self.threshold is not None and "threshold" not in PRESETS[self.preset]:
            raise UserError(f"The {self.preset} preset keeps a fixed number of boxes, and takes no threshold.")
        for name, value in PRESETS[self.preset].items():
            if getattr(self, name) is None:
                setattr(self, name, value)
        self.pin("weights")

    @cached_property
    def network(self) -> FasterRcnn:
        path = weights_file(self.weights, self.weights_revision)
        state = read_weights(path, str(path))
        if missing := [key for key in FasterRcnn.required_keys() if key not in state]:
            raise UserError(
                f"{path} is not the bottom-up detector: it lacks {len(missing)} tensors, such as {missing[0]}."
            )
        return FasterRcnn(state, self.device)

    @property
    def class_names(self) -> list[str]:
        return CLASS_NAMES

    def load(self, detect: bool) -> None:
        _ = self.network

    def pixels(self, image: Image.Image) -> tuple[torch.Tensor, torch.Tensor]:
        """The network's input, and the x, y, x, y factors that take the photo's boxes there."""
        scale = min(self.detector_size / min(image.size), self.longest_side / max(image.size))
        width, height = (max(int(side * scale + 0.5), STRIDE) for side in image.size)
        across, down = width / image.width, height / image.height
        if self.preset == "uniter" and min(width, height) > STRIDE:
            across = down = scale  # Caffe samples with the factor that it asked for, not with the rounded sizes' own
        bgr = pil_to_tensor(image).flip(0)[None].to(self.device, torch.float32)
        # Given factors, torch rounds the size down. Repeated last pixels leave enough to cut ours from.
        spare = pad(bgr, (0, math.ceil(2 / across), 0, math.ceil(2 / down)), "replicate")
        resized = interpolate(spare, scale_factor=(down, across), mode="bilinear")[..., :height, :width]
        return resized - resized.new_tensor(BGR_MEAN)[:, None, None], resized.new_tensor([across, down] * 2)

    def find(self, image: Image.Image) -> Regions:
        pixels, factors = self.pixels(image)
        size = (pixels.shape[2], pixels.shape[3])
        maps = self.network.feature_map(pixels)
        boxes = self.network.propose(maps, size, self.proposals)
        if not len(boxes):
            boxes = boxes.new_tensor([[0, 0, size[1], size[0]]])
        features = self.network.region_features(maps, boxes)
        predictions = self.network.predict(features)
        if self.preset == "uniter":
            scores = confidence_after_class_nms(boxes / factors, predictions.class_probs[:, :-1])
            count = max(int((scores.half() > self.threshold).sum()), self.min_boxes)  # UNITER stored them in float16
            kept = scores.argsort(descending=True, stable=True)[: min(count, self.max_boxes)]
        else:
            scores, classes = predictions.class_probs[:, :-1].max(1)
            boxes = clip_boxes_to_image(self.network.refine(features, boxes, classes), size)
            for overlap in PORT_NMS:
                if len(kept := nms(boxes, scores, overlap)[: self.max_boxes]) >= self.min_boxes:
                    break
        corners = clip_boxes_to_image(boxes[kept] / factors, (image.height, image.width))
        regions = _named(features[kept], corners, image.size, Predictions(*(part[kept] for part in predictions)))
        regions.scores = scores[kept].cpu()
        return regions

    def describe(self, image: Image.Image, boxes: torch.Tensor) -> Regions:
        pixels, factors = self.pixels(image)
        features = self.network.region_features(self.network.feature_map(pixels), boxes.to(self.device) * factors)
        return _named(features, boxes, image.size, self.network.predict(features))


def _named(features: torch.Tensor, boxes: torch.Tensor, size: Size, predictions: Predictions) -> Regions:
    scores, classes = predictions.class_probs[:, :-1].cpu().max(1)
    return Regions(
        features.cpu(),
        boxes.cpu(),
        size,
        class_probs=predictions.class_probs.cpu().roll(1, dims=1),
        scores=scores,
        objects=[OBJECTS[index] for index in classes.tolist()],
        attributes=[ATTRIBUTES[index] for index in predictions.attribute_logits[:, :-1].argmax(1).tolist()],
    )


def confidence_after_class_nms(boxes: torch.Tensor, probs: torch.Tensor) -> torch.Tensor:
    """Each box's highest probability among the classes in which it survives NMS, or 0. All classes run at once."""
    inclusive = boxes + boxes.new_tensor([0, 0, 1, 1])  # Caffe counts the last pixel too
    clashes = (box_iou(inclusive, inclusive) >= CLASS_NMS).fill_diagonal_(False)
    classes = torch.arange(probs.shape[1], device=probs.device)
    suppressed = clashes.new_zeros(len(classes), len(boxes))
    for next_best in probs.argsort(dim=0, descending=True, stable=True):
        suppressed |= clashes[next_best] & ~suppressed[classes, next_best][:, None]
    return probs.masked_fill(suppressed.T, 0).amax(1)
