"""`instances` and `parts`: COCO's masks, the heads that segment a patch grid, and their probes."""

import ast
import json
import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import cache, partial
from io import StringIO
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torchvision.models.convnext import LayerNorm2d
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNConvFCHead, FastRCNNPredictor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.mask_rcnn import MaskRCNN, MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead
from torchvision.ops import MultiScaleRoIAlign, masks_to_boxes
from tqdm.auto import tqdm

from ..data.examples import Examples
from ..data.store import RegionStore
from ..data.tables import BOX, ID, IMAGE, Column, as_list, parse_count, parse_number, parse_text
from ..processing.photo import Size
from ..processing.regions import Regions
from ..runtime.errors import UserError, extra_module
from ..runtime.options import typed
from .probe import Probe, Samples, Scores, Standardise, Tensors, average_precision, rows_by_photo

Mask = dict[str, list[int]] | list[list[float]]  # the `size` (height, width) and `counts` of runs, or polygons
Record = dict[str, Any]  # one of COCO's annotations or detections
BACKGROUND = 0
LONGEST_SIDE = 100_000
_EXPECTED = 'expected polygons, such as [[x1, y1, x2, y2, x3, y3]], or COCO\'s {"size": [height, width], "counts": …}'

# The heads take patch grids, B,rows,columns,D, and are built from a sample of patches.
STRIDE = 16
LEVELS = ["4", "8", "16", "32"]
ANCHOR_SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 1)  # of the side; ViTDet's sizes assume 1024 pixels
VITDET_WIDTH, SEGMENTER_WIDTH = 256, 768
SPARSE_STEP = 4  # pixels; it divides STRIDE
FINENESS = 2  # a mask has this many cells to a patch's side
KEY_WIDTH, DROPOUT = 16, 0.5
NEIGHBOURS = 2  # on each side of a patch, whose likeness to it shows the edges around it
LEAST_COVER = 0.3  # of a patch, for it to be taught an object
SAME_MASK, MOST_FOUND, CLASSES_OF_EACH = 0.5, 50, 2

LIGHT, MASK_RCNN = INSTANCE_HEADS = ("light", "mask-rcnn")
KEPT_TARGETS = 4096  # a small table's masks are drawn once
SAMPLES = 4  # on the page
SAMPLED_PHOTOS = 64  # to standardise by
LONGEST_SCORED_SIDE = 1024
SHOWN_SCORE = 0.3  # detections from here up make an instance head's segmentation map
_norm = partial(LayerNorm2d, eps=1e-6)


def coco_masks() -> ModuleType:
    return extra_module("pycocotools.mask", "probing")


def parse_mask(cell: object) -> str:
    """Checked here, where the row is known, since pycocotools trusts its input. Kept as JSON."""
    if isinstance(cell, str) and cell.lstrip().startswith("{"):
        try:
            cell = ast.literal_eval(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise UserError(_EXPECTED) from None
    if isinstance(cell, Mapping):
        return json.dumps(_checked_runs(cell))
    if (polygons := as_list(cell)) is None:
        raise UserError(_EXPECTED)
    if polygons and as_list(polygons[0]) is None:
        polygons = [polygons]
    outlines = [[parse_number(value) for value in as_list(polygon) or []] for polygon in polygons]
    if any(len(outline) % 2 or max(map(abs, outline), default=0) > LONGEST_SIDE for outline in outlines):
        raise UserError(_EXPECTED)
    return json.dumps([outline for outline in outlines if len(outline) >= 6])  # fewer points enclose nothing


def _checked_runs(cell: Mapping[str, object]) -> Mask:
    size, counts = list(map(parse_count, as_list(cell.get("size")) or [])), cell.get("counts")
    counts = counts.decode("ascii") if isinstance(counts, bytes) else counts
    runs = _expand(counts) if isinstance(counts, str) else list(map(parse_count, as_list(counts) or []))
    if len(size) != 2 or not runs:
        raise UserError(_EXPECTED)
    if min(runs) < 0 or sum(runs) != size[0] * size[1]:
        raise UserError(f"its runs do not cover the {size[0]} × {size[1]} pixels of its size")
    return {"size": size, "counts": runs}


def _expand(text: str) -> list[int]:
    """COCO's compressed runs: five bits a character and, from the fourth on, differences from two before."""
    runs: list[int] = []
    value = shift = 0
    for bits in (ord(character) - 48 for character in text):
        value, shift = value | (bits & 31) << shift, shift + 5
        if not 0 <= bits < 64 or shift > 40:
            raise UserError(_EXPECTED)
        if not bits & 32:
            runs.append(value - (1 << shift if bits & 16 else 0) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def require_fit(mask: Mask, photo: Size, where: str) -> None:
    if isinstance(mask, dict):
        fits = tuple(mask["size"][::-1]) == photo
    else:  # published outlines overshoot a little
        fits = all((np.abs(np.reshape(outline, (-1, 2)) / photo - 0.5) <= 0.6).all() for outline in mask)
    if not fits:
        raise UserError(
            f"{where}: The mask does not fit its {photo[0]}×{photo[1]} photo. Give it in that photo's pixels."
        )


def draw_mask(mask: Mask, photo: Size, canvas: Size) -> np.ndarray:
    """Booleans, rows by columns, of the photo squeezed to `canvas`."""
    if isinstance(mask, dict):
        pixels = (np.arange(len(mask["counts"])) % 2 == 1).repeat(mask["counts"]).reshape(photo).T
        return np.array(Image.fromarray(pixels).resize(canvas, Image.Resampling.NEAREST))
    if not mask:
        return np.zeros(canvas[::-1], bool)
    outlines = [(np.reshape(outline, (-1, 2)) * canvas / photo).ravel().tolist() for outline in mask]
    tools = coco_masks()
    return tools.decode(tools.merge(tools.frPyObjects(outlines, *canvas[::-1]))).astype(bool, order="C")


def encode_mask(pixels: np.ndarray) -> dict[str, object]:
    runs = coco_masks().encode(np.asfortranarray(pixels, np.uint8))
    return runs | {"counts": runs["counts"].decode()}


class MaskTransformer(nn.Module):
    """Segmenter's decoder (Strudel et al., 2021), after a linear layer that gives every backbone the same width.

    A narrower head than Segmenter's takes its loss on a randomly shifted lattice of pixels. On average that is the same
    loss, and upsampling every class to every pixel would cost several times as much as the head.
    """

    def __init__(self, sample: torch.Tensor, width: int, classes: int) -> None:
        super().__init__()
        self.match = nn.Sequential(Standardise(sample), nn.Linear(sample.shape[1], width))
        self.step = SPARSE_STEP if width < SEGMENTER_WIDTH else 1
        self.class_vectors = nn.Parameter(torch.empty(classes, width))
        heads = width // 64 if width % 64 == 0 else 1
        blocks = (
            nn.TransformerEncoderLayer(width, heads, 4 * width, 0.1, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(width))
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                nn.init.trunc_normal_(weight, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)
        self.for_patches, self.for_classes = (nn.Parameter(torch.randn(width, width) * width**-0.5) for _ in range(2))
        self.across_classes = nn.LayerNorm(classes)

    def _patch_logits(self, grids: torch.Tensor) -> torch.Tensor:
        tokens = torch.cat([self.match(grids.flatten(1, 2)), self.class_vectors.expand(len(grids), -1, -1)], 1)
        patches, classes = self.blocks(tokens).tensor_split([-len(self.class_vectors)], 1)
        patches, classes = (
            functional.normalize(part, dim=2) for part in (patches @ self.for_patches, classes @ self.for_classes)
        )
        maps = self.across_classes(patches @ classes.transpose(1, 2)).unflatten(1, grids.shape[1:3])
        return maps.permute(0, 3, 1, 2).float().contiguous()

    def logits(self, grids: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
        """B,classes,rows,columns of `shape`."""
        return functional.interpolate(self._patch_logits(grids), shape, mode="bilinear")

    def forward(self, grids: torch.Tensor, labels: list[torch.Tensor]) -> Tensors:
        maps, truth = self._patch_logits(grids), torch.stack(labels)
        rows, columns = (slice(start, None, self.step) for start in torch.randint(self.step, (2,)).tolist())
        down, across = (
            functional.interpolate(torch.eye(cells, device=maps.device)[None], pixels, mode="linear")[0]
            for cells, pixels in zip(maps.shape[2:], truth.shape[1:], strict=True)
        )
        logits = down[:, rows].T @ maps @ across[:, columns]
        return {"loss": functional.cross_entropy(logits, truth[:, rows, columns])}


class SimplePyramid(nn.Module):
    """ViTDet's (Li et al., 2022): every level from the one stride-16 map."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.out_channels, half, quarter = width, max(features // 2, 1), max(features // 4, 1)
        doubled = partial(nn.ConvTranspose2d, kernel_size=2, stride=2)
        scalers: list[tuple[int, list[nn.Module]]] = [
            (quarter, [doubled(features, half), _norm(half), nn.GELU(), doubled(half, quarter)]),
            (half, [doubled(features, half)]),
            (features, []),
            (features, [nn.MaxPool2d(2)]),
        ]
        self.levels = nn.ModuleList(
            nn.Sequential(
                *scale,
                nn.Conv2d(channels, width, 1, bias=False),
                _norm(width),
                nn.Conv2d(width, width, 3, padding=1, bias=False),
                _norm(width),
            )
            for channels, scale in scalers
        )

    def forward(self, maps: torch.Tensor) -> Tensors:
        levels = {name: level(maps).float().contiguous() for name, level in zip(LEVELS, self.levels, strict=True)}
        return levels | {"64": levels["32"][:, :, ::2, ::2]}


class InstanceHead(nn.Module):
    """Mask R-CNN on a square of `side` pixels. A narrower head than ViTDet's also samples fewer boxes."""

    def __init__(self, sample: torch.Tensor, width: int, classes: int, side: int) -> None:
        super().__init__()
        self.standardise = Standardise(sample)
        self.side, share = side, min(width / VITDET_WIDTH, 1) ** 1.5
        samples, proposals = max(round(512 * share), 32), max(round(1000 * share), 100)
        pools = [MultiScaleRoIAlign(LEVELS, size, 2, canonical_scale=side // 2) for size in (7, 14)]
        self.detector = MaskRCNN(
            SimplePyramid(sample.shape[1], width),
            rpn_anchor_generator=AnchorGenerator([[side * part] for part in ANCHOR_SHARES], [[0.5, 1, 2]] * 5),
            rpn_head=RPNHead(width, 3, conv_depth=2),
            rpn_pre_nms_top_n_train=2 * proposals,
            rpn_pre_nms_top_n_test=proposals,
            rpn_post_nms_top_n_train=proposals,
            rpn_post_nms_top_n_test=proposals,
            box_roi_pool=pools[0],
            box_head=FastRCNNConvFCHead((width, 7, 7), [width] * 4, [4 * width], _norm),
            box_predictor=FastRCNNPredictor(4 * width, classes),
            box_batch_size_per_image=samples,
            mask_roi_pool=pools[1],
            mask_head=MaskRCNNHeads(width, [width] * 4, 1, _norm),
            mask_predictor=MaskRCNNPredictor(width, width, classes),
        )
        # From torchvision's start, narrow proposal layers lose the signal, and the first losses drown the rest.
        for weight in (weight for weight in self.detector.rpn.head.conv.parameters() if weight.ndim > 1):
            nn.init.kaiming_normal_(weight, nonlinearity="relu")
        boxes, masks = self.detector.roi_heads.box_predictor, self.detector.roi_heads.mask_predictor
        for layer, spread in ((boxes.cls_score, 0.01), (boxes.bbox_pred, 0.001), (masks.mask_fcn_logits, 0.001)):
            nn.init.normal_(layer.weight, std=spread)
            nn.init.zeros_(layer.bias)

    def _run(self, grids: torch.Tensor, targets: list[Tensors] | None) -> tuple[list[Tensors], Tensors]:
        maps = functional.interpolate(
            self.standardise(grids).permute(0, 3, 1, 2), (self.side // STRIDE,) * 2, mode="bilinear"
        )
        levels, sizes = self.detector.backbone(maps), [(self.side, self.side)] * len(grids)
        canvas = ImageList(grids.new_empty(len(grids), 0, self.side, self.side), sizes)  # only its shape is read
        with torch.autocast(grids.device.type, enabled=False):  # bfloat16 is too coarse for box coordinates
            proposals, first_losses = self.detector.rpn(canvas, levels, targets)
            found, second_losses = self.detector.roi_heads(levels, proposals, sizes, targets)
        return found, first_losses | second_losses

    def forward(self, grids: torch.Tensor, labels: list[Tensors]) -> Tensors:
        return {"loss": torch.stack([*self._run(grids, labels)[1].values()]).sum()}

    def detect(self, grid: torch.Tensor, shape: tuple[int, int]) -> Tensors:
        """One photo's `boxes`, `labels`, `scores` and soft `masks`, at `shape` (rows, columns)."""
        return self.detector.transform.postprocess(self._run(grid[None], None)[0], [(self.side,) * 2], [shape])[0]


class SeedHead(nn.Module):
    """`labels` are each photo's `masks`, as shares of the fine cells, their `labels`, and the `ignored` crowds."""

    def __init__(self, sample: torch.Tensor, width: int, classes: int, cells: int) -> None:
        super().__init__()
        self.cells, self.standardise, self.dropout = cells, Standardise(sample), nn.Dropout(DROPOUT)
        self.edges = nn.Conv2d((2 * NEIGHBOURS + 1) ** 2, width, 1)
        self.match, self.naming = nn.Linear(sample.shape[1], width), nn.Linear(sample.shape[1], classes)
        self.context = nn.ModuleList(
            nn.Sequential(nn.GroupNorm(1, width), nn.GELU(), nn.Conv2d(width, width, 3, padding=step, dilation=step))
            for step in (1, 2)
        )
        # A seed's query, its object's centre and reach, the mask's bias, the weight of likeness, and its quality.
        self.seeds = nn.Conv2d(width, KEY_WIDTH + 7, 1)
        self.keys = nn.Conv2d(width, (KEY_WIDTH + 1) * FINENESS**2, 1)
        for weight in (*self.naming.parameters(), *self.seeds.parameters()):
            nn.init.normal_(weight, std=0.01)

    def _propose(self, grids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For each of the P patches: B,P,cells mask logits, B,P logits of their quality, and B,P,C class logits."""
        resampled = functional.interpolate(grids.permute(0, 3, 1, 2), (self.cells,) * 2, mode="bilinear")
        patches = self.standardise(resampled.permute(0, 2, 3, 1))
        directions = functional.normalize(patches - patches.mean((1, 2), keepdim=True) / 2, dim=3).flatten(1, 2)
        likeness = (directions @ directions.mT).float().unflatten(2, (self.cells,) * 2)
        patches = self.dropout(patches)
        maps = self.match(patches).permute(0, 3, 1, 2) + self.edges(8 * _around_each(likeness))
        for block in self.context:
            maps = maps + block(maps)
        maps = functional.gelu(maps)
        seeds = self.seeds(maps).float().flatten(2).mT
        query, shift, reach, bias, trust, quality = seeds.split([KEY_WIDTH, 2, 2, 1, 1, 1], 2)
        alike = functional.interpolate(likeness, scale_factor=FINENESS, mode="bilinear").flatten(2) - 0.3
        keys = functional.pixel_shuffle(self.keys(maps).float(), FINENESS).flatten(2)
        centres, places = _places(self.cells, grids.device) + shift / 4, _places(self.cells * FINENESS, grids.device)
        # The squared distance from the centre, written out so that one product gives the whole mask.
        tightness = 20 * reach.clamp(-5, 5).exp()
        constant = bias + 1 - (tightness * centres.square()).sum(2, keepdim=True)
        weights = torch.cat([query, torch.ones_like(bias), 2 * tightness * centres, -tightness], 2)
        terms = torch.cat([keys, torch.cat([places, places.square()], 1).T.expand(len(keys), -1, -1)], 1)
        with torch.autocast(grids.device.type, enabled=False):
            masks = weights @ terms + constant + 5 * (1 + trust) * alike
            return masks, quality[..., 0], self.naming(patches.float()).flatten(1, 2)

    def forward(self, grids: torch.Tensor, labels: list[Tensors]) -> Tensors:
        if torch.rand(()) < 0.5:  # features are cached, so their grid is mirrored in place of the photo
            grids = grids.flip(2)
            labels = [photo | {name: photo[name].flip(-1) for name in ("masks", "ignored")} for photo in labels]
        logits, quality, classes = self._propose(grids)
        truth, names, weights, counts = map(torch.stack, zip(*map(self._of_each_seed, labels), strict=True))
        is_seed = names > 0
        logits, truth, weights = logits[is_seed], truth[is_seed], weights[is_seed] / weights.sum().clamp(min=1e-6)
        shares = logits.sigmoid()
        dice = 1 - 2 * (shares * truth).sum(1) / (shares + truth).sum(1)
        pixels = functional.binary_cross_entropy_with_logits(logits, truth, reduction="none").mean(1)
        found = (logits > 0).float()
        overlap = torch.zeros_like(quality).index_put(
            (is_seed,), found.minimum(truth).sum(1) / found.maximum(truth).sum(1)
        )
        rating = functional.binary_cross_entropy_with_logits(quality, overlap, counts)
        naming = functional.cross_entropy(classes[is_seed], names[is_seed], reduction="none", label_smoothing=0.05)
        return {"loss": ((dice + 2 * pixels + naming / 2) * weights).sum() + 2 * rating}

    def _of_each_seed(self, photo: Tensors) -> tuple[torch.Tensor, ...]:
        """Its object's mask and class, or 0, its weight among the seeds, and whether it counts at all."""
        masks = functional.pad(photo["masks"], (0, 0, 0, 0, 1, 0))
        covers = functional.avg_pool2d(masks, FINENESS).flatten(1)
        cover, owner = covers.max(0)
        owner = owner * (cover >= LEAST_COVER)
        weights = (owner > 0) * owner.bincount()[owner] ** -0.5  # large objects count more, but not by their area
        counts = functional.avg_pool2d(photo["ignored"][None], FINENESS).flatten() < LEAST_COVER
        return masks.flatten(1)[owner], functional.pad(photo["labels"], (1, 0))[owner], weights, counts.float()

    def detect(self, grid: torch.Tensor, shape: tuple[int, int]) -> Tensors:
        """One photo's `boxes`, `labels`, `scores` and soft `masks`, at `shape` (rows, columns)."""
        logits, quality, classes = (part[0] for part in self._propose(grid[None]))
        found, quality, side = (logits > 0).float(), quality.sigmoid(), self.cells * FINENESS
        shared = found @ found.T
        overlap = shared / (shared.diagonal() + shared.diagonal()[:, None] - shared).clamp(min=1)
        # On new photos the learnt quality is too sure. A good mask also has sharp edges, and the patches in it agree.
        inside = functional.avg_pool2d(found.view(-1, side, side), FINENESS).flatten(1)
        sharpness = (logits > 1).sum(1) / (logits > -1).sum(1).clamp(min=1)
        quality = quality * sharpness * (overlap * functional.normalize(inside, p=1)).sum(1)
        is_free, kept = found.any(1), list[int]()
        for seed in quality.argsort(descending=True).tolist():
            if is_free[seed] and len(kept) < MOST_FOUND:
                kept.append(seed)
                is_free &= overlap[seed] <= SAME_MASK
        # The seeds that agree with a kept one vote on its mask and its class.
        votes = functional.normalize((overlap[kept] > SAME_MASK) * overlap[kept] * (quality + 1e-6), p=1)
        shares, names = (votes @ classes)[:, 1:].softmax(1).topk(min(CLASSES_OF_EACH, classes.shape[1] - 1))
        masks = functional.interpolate((votes @ logits.sigmoid()).view(-1, 1, side, side), shape, mode="bilinear")
        is_seen = (masks > 0.5).flatten(1).any(1)
        masks, shares, names = masks[is_seen], (shares * quality[kept, None])[is_seen], names[is_seen] + 1
        boxes = masks_to_boxes(masks[:, 0] > 0.5) + masks.new_tensor([0, 0, 1, 1])
        each = names.shape[1]
        return {
            "masks": masks.repeat_interleave(each, 0),
            "boxes": boxes.repeat_interleave(each, 0),
            "labels": names.flatten(),
            "scores": shares.flatten(),
        }


def _around_each(likeness: torch.Tensor) -> torch.Tensor:
    """B,P,rows,columns of every patch with all, to B,N,rows,columns of every patch with its N neighbours."""
    cells, side = likeness.shape[2], 2 * NEIGHBOURS + 1
    windows = functional.pad(likeness, (NEIGHBOURS,) * 4).unfold(2, side, 1).unfold(3, side, 1)
    own = windows.unflatten(1, (cells, cells)).diagonal(dim1=1, dim2=3).diagonal(dim1=1, dim2=2)
    return own.flatten(1, 2)


def _places(cells: int, device: torch.device) -> torch.Tensor:
    """cells²,2: the centres of a grid's cells, from −0.5 to 0.5."""
    line = (torch.arange(cells, device=device) + 0.5) / cells - 0.5
    return torch.cartesian_prod(line, line)


class Segment(NamedTuple):
    label: int
    mask: np.ndarray
    box: np.ndarray
    crowd: bool


def label_map(segments: list[Segment], canvas: Size) -> np.ndarray:
    """Smaller segments lie on top."""
    labels = np.full(canvas[::-1], BACKGROUND)
    for segment in sorted(segments, key=lambda segment: -segment.mask.sum()):
        labels[segment.mask] = segment.label
    return labels


class Tally:
    """Compares each photo's predicted and true segmentation: which classes are in it, and where anything is."""

    def __init__(self, classes: int) -> None:
        self.confusion = np.zeros((classes, classes), np.int64)  # of pixels
        self.right, self.said, self.present = np.zeros((3, classes))  # photos
        self.samples: Samples = {}

    def add(self, key: str, predicted: np.ndarray, truth: np.ndarray, said: Iterable, present: Iterable) -> None:
        np.add.at(self.confusion.ravel(), (truth * len(self.confusion) + predicted).ravel(), 1)
        said, present = set(said) - {BACKGROUND}, set(present) - {BACKGROUND}
        for counts, labels in ((self.right, said & present), (self.said, said), (self.present, present)):
            counts[list(labels)] += 1
        if len(self.samples) < SAMPLES:
            self.samples[key] = (predicted, truth)

    def halves(self) -> Scores:
        seen = max((self.said + self.present > 0).sum(), 1)
        precision, recall = (float((self.right / counts.clip(1)).sum() / seen) for counts in (self.said, self.present))
        merged = np.add.reduceat(np.add.reduceat(self.confusion, [0, 1], axis=0), [0, 1], axis=1)  # all classes as one
        return {"label_f1": 200 * precision * recall / (precision + recall or 1), "foreground_miou": mean_iou(merged)}


def mean_iou(confusion: np.ndarray) -> float:
    shared = confusion.diagonal()
    either = confusion.sum(0) + confusion.sum(1) - shared
    return 100 * float((shared[either > 0] / either[either > 0]).mean())


class Photos:
    """Each photo's patch grid, with its segments drawn at any size."""

    def __init__(self, probe: "DenseProbe", examples: Examples, store: RegionStore) -> None:
        self.probe, self.examples, self.store = probe, examples, store
        self.rows = rows_by_photo(examples)
        self.keys, self._kept = list(self.rows), dict[str, object]()

    def __len__(self) -> int:
        return len(self.keys)

    def sample(self) -> torch.Tensor:
        places = np.random.default_rng(0).permutation(len(self))[:SAMPLED_PHOTOS]
        return torch.cat([self.store[self.keys[place]].features.float() for place in places])

    def batch(self, places: Sequence[int]) -> dict[str, object]:
        keys = [self.keys[place] for place in places]
        return {"grids": torch.stack([_grid(self.store[key]) for key in keys]), "labels": list(map(self._target, keys))}

    def to_score(self, head: nn.Module) -> Iterator[tuple[str, torch.Tensor, list[Segment], Size]]:
        for key in tqdm(self.keys, "Scoring", leave=False, delay=3):
            regions = self.store[key]
            grid, canvas = _grid(regions).to(next(head.parameters()).device), _scored_size(regions.size)
            yield key, grid, list(self._segments(key, regions.size, canvas)), canvas

    def _target(self, key: str) -> object:
        if (target := self._kept.get(key)) is None:
            canvas = (self.probe.side, self.probe.side)
            target = self.probe.target(list(self._segments(key, self.store[key].size, canvas)), canvas)
        if len(self) <= KEPT_TARGETS:
            self._kept[key] = target
        return target

    def _segments(self, key: str, photo: Size, canvas: Size) -> Iterator[Segment]:
        for row in self.examples.rows(self.rows[key]):
            if row["label"] is not None:
                mask = draw_mask(json.loads(row["mask"]), photo, canvas)
                box = _extent(mask) if row["box"] is None else np.multiply(row["box"], canvas * 2) / (photo * 2)
                yield Segment(self.probe.index_of(row["label"]), mask, box, bool(row["crowd"]))


def _grid(regions: Regions) -> torch.Tensor:
    return regions.features.float().unflatten(0, (math.isqrt(len(regions)), -1))


def _scored_size(photo: Size) -> Size:
    width, height = (max(round(side * min(LONGEST_SCORED_SIDE / max(photo), 1)), 1) for side in photo)
    return width, height


def _extent(mask: np.ndarray) -> np.ndarray:
    return np.array(Image.fromarray(mask).getbbox() or [0] * 4, float)


def parse_crowd(cell: object) -> bool:
    return _is_set(str(cell))


@cache  # COCO has a million of them
def _is_set(text: str) -> bool:
    return typed("it", text, bool)


class DenseProbe(Probe):
    columns = (
        *(ID, IMAGE, replace(BOX, target=False), Column("label", pa.string(), parse_text)),
        *(Column("mask", pa.string(), parse_mask), Column("crowd", pa.bool_(), parse_crowd)),
    )

    @property
    def side(self) -> int:
        return max(self.backbone_size // STRIDE, 2) * STRIDE

    def __post_init__(self) -> None:
        coco_masks()
        for examples in (self.train, self.validation):
            has_label, has_mask = (examples.table[name].is_valid().to_numpy() for name in ("label", "mask"))
            if (has_label != has_mask).any() or not has_label.any():
                raise UserError(
                    f"{examples.where(int((has_label != has_mask).argmax()))}: give both `label` and `mask`, or "
                    f"neither for a photo with nothing in it. --column maps other names."
                )
        self.name_classes(list(filter(None, [*self.train.each("label"), *self.validation.each("label")])), first=1)

    def check(self, sizes: Mapping[str, Size]) -> None:
        super().check(sizes)
        for examples in (self.train, self.validation):
            for row, (key, mask) in enumerate(zip(examples.each("image"), examples.each("mask"), strict=True)):
                require_fit(json.loads(mask or "[]"), sizes[key], examples.where(row))

    @abstractmethod
    def target(self, segments: list[Segment], canvas: Size) -> object:
        """What the head takes as one photo's `labels`."""


class PartProbe(DenseProbe):
    name = "parts"
    takes = ("head_width",)
    recipes = {
        "laptop": {"head_width": 128, "learning_rate": 1e-3, "batch_size": 8, "max_steps": 400, "warmup_steps": 0.05},
        "paper": {"head_width": 768, "learning_rate": 1e-3, "batch_size": 8, "num_train_epochs": 64, "optim": "sgd"}
        | {
            "lr_scheduler_type": "polynomial",
            "lr_scheduler_kwargs": {"power": 0.9, "lr_end": 1e-5},
            "max_grad_norm": 0,
        },
    }

    def target(self, segments: list[Segment], canvas: Size) -> torch.Tensor:
        return torch.from_numpy(label_map(segments, canvas))

    def start(self, store: RegionStore) -> tuple[MaskTransformer, Photos]:
        photos = Photos(self, self.train, store)
        return MaskTransformer(photos.sample(), self.head_width, len(self.classes) + 1), photos

    def score(self, head: MaskTransformer, store: RegionStore) -> tuple[Scores, Samples]:
        tally, precisions = Tally(len(self.classes) + 1), []
        for key, grid, segments, canvas in Photos(self, self.validation, store).to_score(head):
            probs, truth = head.logits(grid[None], canvas[::-1])[0].softmax(0), label_map(segments, canvas)
            predicted = probs.max(0).indices.cpu().numpy()
            tally.add(key, predicted, truth, np.unique(predicted), np.unique(truth))
            if truth.any():
                precisions.append(average_precision(-probs[BACKGROUND].cpu().numpy().ravel(), truth.ravel() > 0))
        foreground = 100 * sum(precisions) / max(len(precisions), 1)
        return {"miou": mean_iou(tally.confusion)} | tally.halves() | {"foreground_map": foreground}, tally.samples


class InstanceProbe(DenseProbe):
    name = "instances"
    takes = ("head", "head_width")
    recipes = {
        "laptop": {"head": LIGHT, "head_width": 96, "learning_rate": 2e-3, "batch_size": 8, "max_steps": 1200}
        | {"warmup_steps": 0.05, "weight_decay": 0.05},
        "paper": {"head_width": 256, "learning_rate": 1e-4, "batch_size": 64, "num_train_epochs": 100}
        | {"weight_decay": 0.1, "warmup_steps": 250, "lr_scheduler_type": "cosine", "max_grad_norm": 0},
    }

    def target(self, segments: list[Segment], canvas: Size) -> dict[str, torch.Tensor]:
        kept = [part for part in segments if not part.crowd and (part.box[2:] > part.box[:2]).all()]
        if self.head_kind == LIGHT:
            crowds = np.any([np.zeros(canvas[::-1], bool), *(part.mask for part in segments if part.crowd)], axis=0)
            masks = torch.tensor(np.array([crowds, *(part.mask for part in kept)]), dtype=torch.float32)
            shares, labels = functional.avg_pool2d(masks, STRIDE // FINENESS), [part.label for part in kept]
            return {"masks": shares[1:], "ignored": shares[0], "labels": torch.tensor(labels, dtype=torch.long)}
        return {
            "boxes": torch.tensor(np.array([part.box for part in kept]), dtype=torch.float32).view(-1, 4),
            "labels": torch.tensor([part.label for part in kept], dtype=torch.long),
            "masks": torch.tensor(np.array([part.mask for part in kept], np.uint8)).view(-1, *canvas[::-1]),
        }

    def start(self, store: RegionStore) -> tuple[InstanceHead | SeedHead, Photos]:
        photos = Photos(self, self.train, store)
        kind, side = (SeedHead, self.side // STRIDE) if self.head_kind == LIGHT else (InstanceHead, self.side)
        return kind(photos.sample(), self.head_width, len(self.classes) + 1, side), photos

    def score(self, head: InstanceHead | SeedHead, store: RegionStore) -> tuple[Scores, Samples]:
        photos, tally = Photos(self, self.validation, store), Tally(len(self.classes) + 1)
        found, true = list[Record](), list[Record]()
        for photo, (key, grid, segments, canvas) in enumerate(photos.to_score(head)):
            output = {name: value.cpu().numpy() for name, value in head.detect(grid, canvas[::-1]).items()}
            parts = zip(output["labels"].tolist(), output["masks"][:, 0] > 0.5, output["boxes"], strict=True)
            scored = list(zip((Segment(*part, False) for part in parts), output["scores"].tolist(), strict=True))
            found += [_record(photo, segment) | {"score": score} for segment, score in scored]
            true += [_record(photo, segment) for segment in segments]
            shown = [segment for segment, score in scored if score >= SHOWN_SCORE]
            said, present = ([segment.label for segment in side] for side in (shown, segments))
            tally.add(key, label_map(shown, canvas), label_map(segments, canvas), said, present)
        boxes, masks = (coco_map(found, true, len(photos), kind, True) for kind in ("bbox", "segm"))
        anything = coco_map(_each_mask_once(found), true, len(photos), "segm", False)
        return {"box_map": boxes, "mask_map": masks} | tally.halves() | {"foreground_map": anything}, tally.samples


def coco_map(found: list[Record], true: list[Record], photos: int, kind: str, by_class: bool) -> float:
    """pycocotools' mAP over IoU 0.5 to 0.95, of `bbox` or `segm`. Records have both, and an `image_id` from 0."""
    coco, evaluation = (extra_module(f"pycocotools.{name}", "probing") for name in ("coco", "cocoeval"))
    labels = {record["category_id"] for record in [*found, *true]}

    def indexed(records: list[Record]) -> object:
        index = coco.COCO()
        index.dataset = {
            "images": [{"id": photo, "height": 0, "width": 0} for photo in range(photos)],  # masks have their sizes
            "categories": [{"id": label} for label in labels],
            "annotations": [record | {"id": number} for number, record in enumerate(records, 1)],
        }
        index.createIndex()
        return index

    with redirect_stdout(StringIO()):
        judge = evaluation.COCOeval(indexed(true), indexed(found), kind)
        judge.params.useCats, judge.params.maxDets = int(by_class), [100]
        del judge.params.areaRng[1:]
        judge.evaluate()
        judge.accumulate()
    precisions = judge.eval["precision"]
    return 100 * float(precisions[precisions >= 0].mean()) if (precisions >= 0).any() else 0.0


def _each_mask_once(found: list[Record]) -> list[Record]:
    """A mask that is offered under several classes is one detection when classes are ignored."""
    merged: dict[str, Record] = {}
    for record in found:
        earlier = merged.setdefault(str((record["image_id"], record["segmentation"])), record | {"score": 0.0})
        earlier["score"] += record["score"]
    return list(merged.values())


def _record(photo: int, segment: Segment) -> Record:
    box = [*segment.box[:2].tolist(), *(segment.box[2:] - segment.box[:2]).tolist()]
    shape = {"bbox": box, "segmentation": encode_mask(segment.mask), "area": int(segment.mask.sum())}
    return {"image_id": photo, "category_id": segment.label, "iscrowd": int(segment.crowd)} | shape
