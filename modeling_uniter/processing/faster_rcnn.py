"""The bottom-up detector's network: Faster R-CNN on ResNet-101 C4, for inference, under its checkpoint's key names."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch.nn import functional
from torchvision.ops import box_convert, clip_boxes_to_image, nms, roi_pool

FEATURE_SIZE = 2048
STRIDE = 16
BLOCKS = {"backbone.res2": 3, "backbone.res3": 4, "backbone.res4": 23, "roi_heads.res5": 3}
NORM_EPSILON = 1e-5
PROPOSALS_BEFORE_NMS, PROPOSAL_NMS = 6000, 0.7
LARGEST_GROWTH = math.log(62.5)
POOLED_SIDE = 14
REGIONS_AT_ONCE = 16  # the last stage takes 1.6 MB for each region and tensor
REFINEMENT_SCALES = (10, 10, 5, 5)
_RPN, _PREDICTOR = "proposal_generator.rpn_head", "roi_heads.box_predictor"
_ANCHORS = "proposal_generator.anchor_generator.cell_anchors.0"


class Predictions(NamedTuple):
    class_probs: torch.Tensor  # P,1601; background last
    attribute_logits: torch.Tensor  # P,401; "no attribute" last


class FasterRcnn:
    def __init__(self, state: Mapping[str, torch.Tensor], device: str) -> None:
        """Frozen batch norms are folded into their convolutions."""
        weights = {name: value.float() for name, value in state.items() if ".norm." not in name}
        for conv in [name.removesuffix(".norm.weight") for name in state if name.endswith(".norm.weight")]:
            gain, bias, mean, variance = (
                state[f"{conv}.norm.{part}"].float() for part in ("weight", "bias", "running_mean", "running_var")
            )
            scale = gain * (variance + NORM_EPSILON).rsqrt()
            weights[f"{conv}.weight"] = weights[f"{conv}.weight"] * scale[:, None, None, None]
            weights[f"{conv}.bias"] = bias - mean * scale
        self.weights = {
            name: value.to(device, memory_format=torch.channels_last if value.ndim == 4 else torch.contiguous_format)
            for name, value in weights.items()
        }

    @staticmethod
    def required_keys() -> list[str]:
        convs = ["backbone.stem.conv1", *(f"{stage}.0.shortcut" for stage in BLOCKS)]
        convs += [
            f"{stage}.{block}.conv{n}" for stage, count in BLOCKS.items() for block in range(count) for n in (1, 2, 3)
        ]
        parts = ("weight", "norm.weight", "norm.bias", "norm.running_mean", "norm.running_var")
        biased = [f"{_RPN}.{name}" for name in ("conv", "objectness_logits", "anchor_deltas")]
        biased += [f"{_PREDICTOR}.{name}" for name in ("cls_score", "bbox_pred", "fc_attr", "attr_score")]
        keys = [f"{conv}.{part}" for conv in convs for part in parts] + [_ANCHORS, f"{_PREDICTOR}.cls_embedding.weight"]
        return keys + [f"{layer}.{part}" for layer in biased for part in ("weight", "bias")]

    def _conv(self, name: str, inputs: torch.Tensor, stride: int = 1, dilation: int = 1) -> torch.Tensor:
        weight = self.weights[f"{name}.weight"]
        padding = dilation * (weight.shape[-1] // 2)
        return functional.conv2d(inputs, weight, self.weights[f"{name}.bias"], stride, padding, dilation)

    def _linear(self, name: str, inputs: torch.Tensor) -> torch.Tensor:
        return functional.linear(inputs, *(self.weights[f"{_PREDICTOR}.{name}.{part}"] for part in ("weight", "bias")))

    def _stage(self, stage: str, maps: torch.Tensor, stride: int = 1, dilation: int = 1) -> torch.Tensor:
        for block in range(BLOCKS[stage]):
            name = f"{stage}.{block}"
            update = self._conv(f"{name}.conv1", maps, 1 if block else stride).relu_()  # Caffe strides here
            update = self._conv(f"{name}.conv3", self._conv(f"{name}.conv2", update, dilation=dilation).relu_())
            maps = update.add_(maps if block else self._conv(f"{name}.shortcut", maps, stride)).relu_()
        return maps

    def feature_map(self, pixels: torch.Tensor) -> torch.Tensor:
        """1,3,H,W centred BGR to 1,1024,H/16,W/16."""
        maps = self._conv("backbone.stem.conv1", pixels.contiguous(memory_format=torch.channels_last), 2).relu_()
        maps = self._stage("backbone.res2", functional.max_pool2d(maps, 3, 2, ceil_mode=True))
        return self._stage("backbone.res4", self._stage("backbone.res3", maps, 2), 2)

    def propose(self, maps: torch.Tensor, size: tuple[int, int], count: int) -> torch.Tensor:
        """Up to `count` boxes, best first, inside an input of `size` (height, width)."""
        hidden = self._conv(f"{_RPN}.conv", maps).relu_()
        logits = self._conv(f"{_RPN}.objectness_logits", hidden).permute(0, 2, 3, 1).flatten()
        deltas = self._conv(f"{_RPN}.anchor_deltas", hidden).permute(0, 2, 3, 1).reshape(-1, 4)
        cells = torch.cartesian_prod(*(torch.arange(side, device=maps.device) for side in maps.shape[2:]))
        anchors = (STRIDE * cells.flip(1).repeat(1, 2)[:, None] + self.weights[_ANCHORS]).flatten(0, 1)
        best = logits.argsort(descending=True, stable=True)[:PROPOSALS_BEFORE_NMS]
        boxes = clip_boxes_to_image(move_boxes(anchors[best], deltas[best]), size)
        has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
        return boxes[has_area][nms(boxes[has_area], logits[best][has_area], PROPOSAL_NMS)[:count]]

    def region_features(self, maps: torch.Tensor, boxes: torch.Tensor) -> torch.Tensor:
        maps = maps.contiguous()  # once, instead of in every call of `roi_pool`
        features = []
        for part in boxes.split(REGIONS_AT_ONCE):
            pooled = roi_pool(maps, [part], POOLED_SIDE, 1 / STRIDE).contiguous(memory_format=torch.channels_last)
            features.append(self._stage("roi_heads.res5", pooled, dilation=2).mean((2, 3)))
        return torch.cat(features)

    def predict(self, features: torch.Tensor) -> Predictions:
        logits = self._linear("cls_score", features)
        classes = self.weights[f"{_PREDICTOR}.cls_embedding.weight"][logits.argmax(1)]
        hidden = self._linear("fc_attr", torch.cat([features, classes], dim=1)).relu_()
        return Predictions(logits.softmax(1), self._linear("attr_score", hidden))

    def refine(self, features: torch.Tensor, boxes: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        """Each box as the regression of its class would have it."""
        deltas = self._linear("bbox_pred", features).unflatten(1, (-1, 4))[torch.arange(len(boxes)), classes]
        return move_boxes(boxes, deltas / deltas.new_tensor(REFINEMENT_SCALES))


def move_boxes(boxes: torch.Tensor, deltas: torch.Tensor) -> torch.Tensor:
    centres, sides = box_convert(boxes, "xyxy", "cxcywh").chunk(2, dim=1)
    moved = [centres + deltas[:, :2] * sides, sides * deltas[:, 2:].clamp(max=LARGEST_GROWTH).exp()]
    return box_convert(torch.cat(moved, dim=1), "cxcywh", "xyxy")
