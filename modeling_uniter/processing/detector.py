"""A Transformers object detector as boxes with class probabilities."""

import math
from collections.abc import Callable
from itertools import pairwise

import torch
from PIL import Image
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torchvision.ops import box_convert, box_iou
from transformers import AutoConfig, AutoImageProcessor, AutoModelForObjectDetection, PreTrainedModel

from .extractor_base import Batches, halve_products, products_in
from .model_names import CONFIG, PREPROCESSOR, model_folder
from .photo import Size

LONG_SIDE_RATIO = 5 / 3  # DETR's own 1333 / 800
SMALLEST_SIDE = 32
REDUCING_GAP = 2  # a large photo is first averaged in blocks, which is far quicker, to at least twice what is needed
PANORAMA_RATIO, MOST_PARTS = 2.5, 16  # a photo that is longer than this is looked at in parts
OVERLAP = 1 / 3  # of a part, with the next
LIKELY, SAME_THING_IOU = 0.25, 0.5  # for joining what two parts have found
NORM_EPSILON = 1e-5
Found = tuple[torch.Tensor, torch.Tensor]


def is_panorama(size: Size) -> bool:
    return max(size) > PANORAMA_RATIO * min(size)


def parts_of(size: Size, ratio: float, overlap: float) -> list[tuple[int, int, int, int]]:
    """Windows that cover a photo along its long side, each about `ratio` times as long as the short side."""
    long, short = max(size), min(size)
    count = min(math.ceil((long / short / ratio - overlap) / (1 - overlap)), MOST_PARTS)
    length = long / (count - overlap * (count - 1))
    spans = ((round(start), round(start + length)) for start in (length * (1 - overlap) * i for i in range(count)))
    return [(start, 0, end, short) if size[0] == long else (0, start, short, end) for start, end in spans]


class DetectorNetwork(nn.Module):
    def __init__(self, name: str, revision: str | None) -> None:
        super().__init__()
        folder, options = model_folder(name, revision, weights=True), {"trust_remote_code": False}
        self.model = AutoModelForObjectDetection.from_pretrained(folder, dtype=torch.float32, **options).eval()
        fold_frozen_norms(self.model)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Each query's centre, width and height, and then its logits."""
        output = self.model(pixel_values=pixels)
        return torch.cat([output.pred_boxes, output.logits], 2).float()


class Detector:
    """Photos are never padded to one size, which would make a photo's boxes depend on its neighbours."""

    def __init__(self, name: str, revision: str | None, short_side: int, device: str, is_halved: bool = False) -> None:
        self.short_side, self.device, self.is_halved = short_side, device, is_halved
        folder = model_folder(name, revision, (CONFIG, PREPROCESSOR))
        self.preprocessing = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
        self.config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.network = self.open_network(name, revision)

    def open_network(self, name: str, revision: str | None) -> Callable[[torch.Tensor], torch.Tensor]:
        """As `DetectorNetwork`, for one photo."""
        network = DetectorNetwork(name, revision)
        network.model.to(self.device, memory_format=torch.channels_last)
        if self.is_halved:
            halve_products(network)

        def run(pixels: torch.Tensor) -> torch.Tensor:
            with products_in(self.device, self.is_halved):
                return network(pixels.to(self.device, memory_format=torch.channels_last)).cpu()

        return Batches(run, self.device)

    def __call__(self, image: Image.Image) -> Found:
        """Every query's pixel box (Q,4) and class probabilities (Q,C; background first)."""
        if not is_panorama(image.size):
            return self.detect(image)
        windows = parts_of(image.size, LONG_SIDE_RATIO, OVERLAP)
        return stitched([self.detect(image.crop(window)) for window in windows], torch.tensor(windows).float())

    def detect(self, image: Image.Image) -> Found:
        pixels, seen = self.pixels(image)
        output = self.network(pixels[0])
        logits = output[:, 4:]
        if logits.shape[1] > self.config.num_labels:  # softmax, with "no object" last
            probs = logits.softmax(1).roll(1, dims=1)
        else:  # one sigmoid for each class
            objects = logits.sigmoid()
            probs = nn.functional.normalize(torch.cat([1 - objects.amax(1, keepdim=True), objects], 1), p=1)
        corners = box_convert(output[:, :4], "cxcywh", "xyxy")
        padded = torch.tensor(pixels.shape[:1:-1] * 2) / torch.tensor(seen * 2)  # boxes are shares of all that it saw
        return (corners * padded).clamp(0, 1) * corners.new_tensor(image.size * 2), probs

    def pixels(self, image: Image.Image, short_side: int | None = None) -> tuple[torch.Tensor, Size]:
        """The model's input, and the size that the photo has in its top left corner. The rest is padding."""
        fixed = self.preprocessing.size
        canvas = getattr(self.preprocessing, "do_pad", False) and getattr(self.preprocessing, "pad_size", None)
        if is_fixed := fixed.get("height") is not None:
            seen = fixed["width"], fixed["height"]
        else:
            image = self.resized(image, (canvas["width"], canvas["height"]) if canvas else None, short_side)
            seen = image.size
        options = {"do_resize": is_fixed, "do_pad": bool(canvas), "return_tensors": "pt"}
        return self.preprocessing(images=image, **options)["pixel_values"], seen

    def resized(self, image: Image.Image, canvas: Size | None = None, short_side: int | None = None) -> Image.Image:
        scale = (short_side or self.short_side) * min(1 / min(image.size), LONG_SIDE_RATIO / max(image.size))
        if canvas:
            scale = min(canvas[0] / image.width, canvas[1] / image.height)
        width, height = (max(SMALLEST_SIDE, round(side * scale)) for side in image.size)
        return image.resize((width, height), Image.Resampling.BILINEAR, reducing_gap=REDUCING_GAP)


def stitched(parts: list[Found], windows: torch.Tensor) -> Found:
    """What overlapping windows found, with each thing once. One that their edges cut is joined."""
    boxes, probs = (torch.cat(values) for values in zip(*parts, strict=True))
    part = torch.cat([torch.full((len(found),), place) for place, (found, _) in enumerate(parts)])
    boxes += windows[part, :2].repeat(1, 2)
    scores, classes = probs[:, 1:].max(1)
    is_kept = torch.ones(len(boxes), dtype=torch.bool)
    for place, (window, following) in enumerate(pairwise(windows)):
        shared = torch.cat([following[:2], window[2:]])
        inside = boxes.clamp(shared[:2].repeat(2), shared[2:].repeat(2))
        earlier, later = (((part == one) & (scores > LIKELY)).nonzero()[:, 0] for one in (place, place + 1))
        fits = box_iou(inside[earlier], inside[later]).nan_to_num() * (classes[earlier, None] == classes[later])
        while fits.numel() and fits.max() > SAME_THING_IOU:
            row, column = divmod(int(fits.argmax()), len(later))
            fits[row], fits[:, column], pair = 0, 0, torch.stack([earlier[row], later[column]])
            boxes[pair[1]] = torch.cat([boxes[pair, :2].amin(0), boxes[pair, 2:].amax(0)])
            probs[pair[1]], scores[pair[1]] = probs[pair[scores[pair].argmax()]], scores[pair].max()
            is_kept[pair[0]] = False
    return boxes[is_kept], probs[is_kept]


def detector_classes(name: str, revision: str | None) -> list[str]:
    config = AutoConfig.from_pretrained(model_folder(name, revision), trust_remote_code=False)
    return ["background", *(config.id2label[index] for index in range(config.num_labels))]


def fold_frozen_norms(model: PreTrainedModel) -> None:
    """Merge each frozen batch norm into the convolution declared just before it, saving a pass over memory."""
    for parent in list(model.modules()):
        for (_, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and "FrozenBatchNorm" in type(norm).__name__:
                statistics = norm.running_mean, norm.running_var, NORM_EPSILON, norm.weight, norm.bias
                conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics)
                setattr(parent, norm_name, nn.Identity())
