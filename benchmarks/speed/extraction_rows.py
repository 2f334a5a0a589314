"""`uniter extract` with both detectors. Loading their weights is not timed."""

import io
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode
from torchvision.ops import box_convert
from transformers import AutoImageProcessor, AutoModel, AutoModelForObjectDetection

from modeling_uniter import Regions, load_extractor
from modeling_uniter.processing.backbone import pool_boxes, unit_scale
from modeling_uniter.processing.bottom_up import BLOCKS, FasterRcnn

from .encoder_rows import Setup
from .measuring import Row, race, ratios, share_of_limit

PHOTOS_PER_CORE = 6


def _extract(photos: list[bytes], extractor: Any) -> list[Regions]:
    from modeling_uniter import RegionStore
    from modeling_uniter.data.extraction import fill_store

    with tempfile.TemporaryDirectory() as store:
        fill_store([(str(n), photo.__bytes__) for n, photo in enumerate(photos)], len(photos), store, extractor)
        return list(RegionStore(store).values())


class PlainLoop:
    """The `detr` extractor's regions, as one would write them with Transformers."""

    def __init__(self, extractor: Any) -> None:
        self.settings, self.device = extractor, extractor.device
        self.detector = AutoModelForObjectDetection.from_pretrained(extractor.detector).to(self.device).eval()
        self.backbone = AutoModel.from_pretrained(extractor.backbone).to(self.device).eval()
        self.for_detector, self.for_backbone = map(
            AutoImageProcessor.from_pretrained, (extractor.detector, extractor.backbone)
        )

    @torch.inference_mode()
    def __call__(self, content: bytes) -> tuple[torch.Tensor, torch.Tensor]:
        settings, image = self.settings, Image.open(io.BytesIO(content)).convert("RGB")
        inputs = self.for_detector(settings.detector_model.resized(image), do_resize=False, return_tensors="pt")
        found = self.detector(**inputs.to(self.device))
        scores = found.logits[0].softmax(1)[:, :-1].amax(1)
        count = min(max(int((scores > settings.threshold).sum()), settings.min_boxes), settings.max_boxes)
        corners = box_convert(found.pred_boxes[0, scores.topk(count).indices].cpu(), "cxcywh", "xyxy").clamp(0, 1)
        boxes = corners * torch.tensor(image.size * 2)
        square = image.resize((settings.backbone_size,) * 2, Image.Resampling.BICUBIC)
        inputs = self.for_backbone(square, do_resize=False, do_center_crop=False, return_tensors="pt")
        states = self.backbone(**inputs.to(self.device)).last_hidden_state[0].cpu()
        grid = states[1:].unflatten(0, (settings.backbone_size // self.backbone.config.patch_size, -1))
        return boxes, unit_scale(torch.cat([states[:1], pool_boxes(grid, boxes, image.size)]))


def detr_rows(setup: Setup, source: str | None) -> Iterator[Row]:
    what, target = "`detr` extraction, beside a plain loop", setup.target("1.5×")
    if source is None:
        yield Row(f"{what} (needs --photos)", [], "×", target)
        return
    from modeling_uniter.data.photos import open_photos

    with open_photos(source) as readers:
        photos = [read() for read in islice(readers.values(), PHOTOS_PER_CORE * torch.get_num_threads())]
    extractor = load_extractor("detr", device=str(setup.device))
    loop = PlainLoop(extractor)
    for regions, (boxes, features) in zip(_extract(photos, extractor), map(loop, photos), strict=True):
        torch.testing.assert_close(regions.boxes[1:], boxes, atol=1.0 if setup.on_gpu else 0.05, rtol=0)
        torch.testing.assert_close(regions.features.float(), features, atol=0.1 if setup.on_gpu else 0.01, rtol=0)
    contenders = {"ours": lambda _: _extract(photos, extractor), "plain": lambda _: list(map(loop, photos))}
    times = race(contenders, setup.rounds, setup.device, warm_up=False)
    yield Row(what, ratios(times["plain"], times["ours"]), "×", target)


def bottom_up_rows(setup: Setup) -> Iterator[Row]:
    """With random weights, on a photo of COCO's size: the work does not depend on what is in it."""
    encoded = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)).save(encoded, "JPEG")
    photos = [encoded.getvalue()] * torch.get_num_threads()
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(_random_detector(), weights := Path(scratch, "weights.pt"))
        extractor: Any = load_extractor("bottom-up", weights=str(weights), device=str(setup.device))
        extractor.load(detect=True)
    flops = [len(photos) * _convolution_flops(extractor, Image.open(encoded))] * setup.rounds
    times = race({"ours": lambda _: _extract(photos, extractor)}, setup.rounds, setup.device, warm_up=setup.on_gpu)
    what = "`bottom-up` extraction, of the limit for its convolutions"
    yield Row(what, share_of_limit(flops, times), "%", setup.target("75%"))
    yield Row("… seconds a photo", [total / len(photos) for total in times["ours"]], "s")


@torch.no_grad()
def _convolution_flops(extractor: Any, image: Image.Image) -> float:
    pixels, network = extractor.pixels(image)[0], extractor.network
    with FlopCounterMode(display=False) as whole:
        maps = network.feature_map(pixels)
        boxes = network.propose(maps, pixels.shape[2:], extractor.proposals)
    with FlopCounterMode(display=False) as one_region:
        network.region_features(maps, boxes[:1])
    return whole.get_total_flops() + len(boxes) * one_region.get_total_flops()


def _random_detector() -> dict[str, torch.Tensor]:
    shapes, channels = {"backbone.stem.conv1": (64, 3, 7, 7)}, 64
    for level, (stage, blocks) in enumerate(BLOCKS.items()):
        inner, outer = 64 << level, 256 << level
        shapes[f"{stage}.0.shortcut"] = (outer, channels, 1, 1)
        for block in range(blocks):
            parts = [(inner, channels, 1, 1), (inner, inner, 3, 3), (outer, inner, 1, 1)]
            shapes |= {f"{stage}.{block}.conv{n}": shape for n, shape in enumerate(parts, 1)}
            channels = outer
    heads = {"conv": (512, 1024, 3, 3), "objectness_logits": (12, 512, 1, 1), "anchor_deltas": (48, 512, 1, 1)}
    predictors = {"cls_score": (1601, 2048), "bbox_pred": (6400, 2048), "cls_embedding": (1601, 256)}
    named: dict[str, Any] = {**heads, **predictors, "fc_attr": (512, 2304), "attr_score": (401, 512)}
    state = {}
    for key in FasterRcnn.required_keys():
        layer = key.rpartition(".")[0].removesuffix(".norm")
        if "cell_anchors" in key:
            halves = [[side / r**0.5, side * r**0.5] for r in (0.5, 1, 2) for side in (32, 64, 128, 256)]
            state[key] = torch.tensor(halves).repeat(1, 2) * torch.tensor([-1, -1, 1, 1])
            continue
        shape = shapes.get(layer) or named[layer.rpartition(".")[2]]
        if key == f"{layer}.weight":
            state[key] = torch.randn(shape) * 0.5 * np.prod(shape[1:]) ** -0.5
        else:
            state[key] = torch.full(shape[:1], float(key.endswith(("weight", "var"))))
    return state
