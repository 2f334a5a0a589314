"""A Transformers object detector as boxes with class probabilities."""

from itertools import pairwise

import torch
from PIL import Image
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torchvision.ops import box_convert
from transformers import AutoConfig, AutoImageProcessor, AutoModelForObjectDetection

from .precision import halve_products, products_in

LONG_SIDE_RATIO = 5 / 3  # DETR's own 1333 / 800
SMALLEST_SIDE = 32


class Detector:
    """Runs one photo at a time: padding a batch would make a photo's boxes depend on its neighbours."""

    def __init__(self, name: str, revision: str | None, short_side: int, device: str, is_halved: bool = False) -> None:
        self.short_side, self.device, self.is_halved = short_side, device, is_halved
        options = {"revision": revision, "trust_remote_code": False}
        self.preprocessing = AutoImageProcessor.from_pretrained(name, **options)
        self.model = AutoModelForObjectDetection.from_pretrained(name, dtype=torch.float32, **options).eval()
        fold_frozen_norms(self.model)
        self.model.to(device, memory_format=torch.channels_last)
        if is_halved:
            halve_products(self.model)

    def __call__(self, image: Image.Image) -> tuple[torch.Tensor, torch.Tensor]:
        """Every query's pixel box (Q,4) and class probabilities (Q,C; background first)."""
        fixed_size = self.preprocessing.size.get("height") is not None
        inputs = self.preprocessing(
            images=image if fixed_size else self.resized(image), do_resize=fixed_size, return_tensors="pt"
        )
        pixels = inputs["pixel_values"].to(self.device, memory_format=torch.channels_last)
        with products_in(self.device, self.is_halved):
            output = self.model(pixel_values=pixels)
        logits = output.logits[0].float().cpu()
        if logits.shape[1] > self.model.config.num_labels:  # softmax, with "no object" last
            probs = logits.softmax(1).roll(1, dims=1)
        else:  # one sigmoid for each class
            objects = logits.sigmoid()
            probs = nn.functional.normalize(torch.cat([1 - objects.amax(1, keepdim=True), objects], 1), p=1)
        corners = box_convert(output.pred_boxes[0].float().cpu(), "cxcywh", "xyxy").clamp(0, 1)
        return corners * corners.new_tensor(image.size * 2), probs

    def resized(self, image: Image.Image) -> Image.Image:
        scale = self.short_side * min(1 / min(image.size), LONG_SIDE_RATIO / max(image.size))
        width, height = (max(SMALLEST_SIDE, round(side * scale)) for side in image.size)
        return image.resize((width, height), Image.Resampling.BILINEAR)


def detector_classes(name: str, revision: str | None) -> list[str]:
    config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    return ["background", *(config.id2label[index] for index in range(config.num_labels))]


def fold_frozen_norms(model: nn.Module) -> None:
    """Merge each frozen batch norm into the convolution declared just before it, saving a pass over memory."""
    for parent in list(model.modules()):
        for (_, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and "FrozenBatchNorm" in type(norm).__name__:
                statistics = dict(norm.named_buffers())
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight,
                    conv.bias,
                    statistics["running_mean"],
                    statistics["running_var"],
                    1e-5,
                    statistics["weight"],
                    statistics["bias"],
                )
                setattr(parent, norm_name, nn.Identity())
