"""`instances` and `parts`: segmentation from the patch grid. Both take a table with one mask on each row."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
import torch
from torch.nn import functional
from tqdm.auto import tqdm

from ..data.columns import BOX, ID, IMAGE, Column, parse_text
from ..data.examples import Examples
from ..data.store import RegionStore
from ..processing.photo import Size
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.options import typed
from .dense_heads import FINENESS, STRIDE, InstanceHead, MaskTransformer, SeedHead
from .masks import coco_masks, draw_mask, encode_mask, parse_mask, require_fit
from .probe import (
    BACKGROUND,
    Head,
    LabelMap,
    Overlap,
    Probe,
    Record,
    Samples,
    Scores,
    SplitScore,
    average_precision,
    coco_map,
    rows_by_photo,
)

LIGHT, MASK_RCNN = INSTANCE_HEADS = ("light", "mask-rcnn")
KEPT_TARGETS = 4096  # a small table's masks are drawn once
SAMPLES = 4  # on the page
SAMPLED_PHOTOS = 64  # to standardise by
LONGEST_SCORED_SIDE = 1024
SHOWN_SCORE = 0.3  # detections from here up make an instance head's segmentation map


class Segment(NamedTuple):
    label: int
    mask: np.ndarray
    box: np.ndarray
    crowd: bool


def label_map(segments: list[Segment], canvas: Size) -> LabelMap:
    """Smaller segments lie on top."""
    labels = np.full(canvas[::-1], BACKGROUND)
    for segment in sorted(segments, key=lambda segment: -segment.mask.sum()):
        labels[segment.mask] = segment.label
    return labels


class Photos:
    """Each photo's patch grid, with its segments drawn at any size."""

    def __init__(self, probe: "DenseProbe", examples: Examples, store: RegionStore) -> None:
        self.probe, self.examples, self.store = probe, examples, store
        self.photos = list(rows_by_photo(examples).items())
        self._kept: dict[int, object] = {}

    def __len__(self) -> int:
        return len(self.photos)

    def sample(self) -> torch.Tensor:
        places = np.random.default_rng(0).permutation(len(self))[:SAMPLED_PHOTOS]
        return torch.cat([self.store[self.photos[place][0]].features.float() for place in places])

    def read(self, place: int, canvas_for: Callable[[Size], Size]) -> tuple[torch.Tensor, list[Segment], Size]:
        key, rows = self.photos[place]
        regions, segments = self.store[key], []
        canvas = canvas_for(regions.size)
        for row in (row for row in self.examples.rows(rows) if row["label"] is not None):
            mask = draw_mask(json.loads(row["mask"]), regions.size, canvas)
            box = _extent(mask) if row["box"] is None else np.multiply(row["box"], canvas * 2) / (regions.size * 2)
            segments.append(Segment(self.probe.index_of(row["label"]), mask, box, bool(row["crowd"])))
        return _grid(regions), segments, canvas

    def __getitems__(self, places: list[int]) -> dict[str, object]:
        grids = [_grid(self.store[self.photos[place][0]]) for place in places]
        return {"grids": torch.stack(grids), "labels": list(map(self._target, places))}

    def _target(self, place: int) -> object:
        if (target := self._kept.get(place)) is None:
            target = self.probe.target(*self.read(place, lambda _: (self.probe.side,) * 2)[1:])
        if len(self) <= KEPT_TARGETS:
            self._kept[place] = target
        return target

    def to_score(self, head: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor, list[Segment], Size]]:
        for place in tqdm(range(len(self)), "Scoring", leave=False, delay=3):
            grid, segments, canvas = self.read(place, _scored_size)
            yield self.photos[place][0], grid.to(next(head.parameters()).device), segments, canvas


def _grid(regions: Regions) -> torch.Tensor:
    return regions.features.float().unflatten(0, (math.isqrt(len(regions)), -1))


def _scored_size(photo: Size) -> Size:
    width, height = (max(round(side * min(LONGEST_SCORED_SIDE / max(photo), 1)), 1) for side in photo)
    return width, height


def _extent(mask: np.ndarray) -> np.ndarray:
    columns, rows = (np.flatnonzero(mask.any(axis)) for axis in (0, 1))
    return np.array([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1] if len(rows) else [0] * 4, float)


def parse_crowd(cell: object) -> bool:
    return _is_set(str(cell))


@cache  # COCO has a million of them
def _is_set(text: str) -> bool:
    return typed("it", text, bool)


class DenseProbe(Probe[Photos, Head]):
    of_boxes = False
    columns = (
        *(ID, IMAGE, replace(BOX, target=False), Column("label", pa.string(), parse_text)),
        *(Column("mask", pa.string(), parse_mask), Column("crowd", pa.bool_(), parse_crowd)),
    )

    @property
    def side(self) -> int:
        return max(self.backbone_size // STRIDE, 2) * STRIDE

    def prepare(self) -> None:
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

    def dataset(self, examples: Examples, store: RegionStore) -> Photos:
        return Photos(self, examples, store)

    def target(self, segments: list[Segment], canvas: Size) -> object:
        raise NotImplementedError


class PartProbe(DenseProbe[MaskTransformer]):
    name = "parts"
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

    def head(self, train: Photos) -> MaskTransformer:
        return MaskTransformer(train.sample(), self.head_width, len(self.classes) + 1)

    def score(self, head: MaskTransformer, validation: Photos) -> tuple[Scores, Samples]:
        overlap, split = Overlap(len(self.classes) + 1), SplitScore(len(self.classes) + 1)
        precisions, samples = [], {}
        for place, (key, grid, segments, canvas) in enumerate(validation.to_score(head)):
            probs, truth = head.logits(grid[None], canvas[::-1])[0].softmax(0), label_map(segments, canvas)
            predicted = probs.max(0).indices.cpu().numpy()
            overlap.add(predicted, truth)
            split.add(np.unique(predicted), np.unique(truth), predicted != BACKGROUND, truth != BACKGROUND)
            if truth.any():
                precisions.append(average_precision(-probs[BACKGROUND].cpu().numpy().ravel(), truth.ravel() > 0))
            if place < SAMPLES:
                samples[key] = (predicted, truth)
        foreground = 100 * sum(precisions) / max(len(precisions), 1)
        return {"miou": overlap.mean_iou()} | split.scores() | {"foreground_map": foreground}, samples


class InstanceProbe(DenseProbe[InstanceHead | SeedHead]):
    name = "instances"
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

    def head(self, train: Photos) -> InstanceHead | SeedHead:
        if self.head_kind == LIGHT:
            return SeedHead(train.sample(), self.head_width, len(self.classes) + 1, self.side // STRIDE)
        return InstanceHead(train.sample(), self.head_width, len(self.classes) + 1, self.side)

    def score(self, head: InstanceHead | SeedHead, validation: Photos) -> tuple[Scores, Samples]:
        found: list[Record] = []
        true: list[Record] = []
        split, samples = SplitScore(len(self.classes) + 1), {}
        for photo, (key, grid, segments, canvas) in enumerate(validation.to_score(head)):
            output = {name: value.cpu().numpy() for name, value in head.detect(grid, canvas[::-1]).items()}
            parts = zip(output["labels"].tolist(), output["masks"][:, 0] > 0.5, output["boxes"], strict=True)
            scored = list(zip((Segment(*part, False) for part in parts), output["scores"].tolist(), strict=True))
            found += [_record(photo, segment) | {"score": score} for segment, score in scored]
            true += [_record(photo, segment) for segment in segments]
            shown = [segment for segment, score in scored if score >= SHOWN_SCORE]
            predicted, truth = label_map(shown, canvas), label_map(segments, canvas)
            said, present = ([segment.label for segment in side] for side in (shown, segments))
            split.add(said, present, predicted != BACKGROUND, truth != BACKGROUND)
            if photo < SAMPLES:
                samples[key] = (predicted, truth)
        boxes, masks = (coco_map(found, true, len(validation), kind, True) for kind in ("bbox", "segm"))
        anything = coco_map(_each_mask_once(found), true, len(validation), "segm", False)
        return {"box_map": boxes, "mask_map": masks} | split.scores() | {"foreground_map": anything}, samples


def _each_mask_once(found: list[Record]) -> list[Record]:
    """A mask that is offered under several classes is one detection when classes are ignored."""
    merged: dict[str, Record] = {}
    for record in found:
        earlier = merged.setdefault(str((record["image_id"], record["segmentation"])), record | {"score": 0.0})
        earlier["score"] = cast(float, earlier["score"]) + cast(float, record["score"])
    return list(merged.values())


def _record(photo: int, segment: Segment) -> Record:
    box = [*segment.box[:2].tolist(), *(segment.box[2:] - segment.box[:2]).tolist()]
    shape = {"bbox": box, "segmentation": encode_mask(segment.mask), "area": int(segment.mask.sum())}
    return {"image_id": photo, "category_id": segment.label, "iscrowd": int(segment.crowd)} | shape
