"""Referring expressions."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import ArrayLike
from torchvision.ops import nms

from ..data.examples import Examples
from ..data.table_files import as_number, write_document
from ..data.tables import BOX, Column, parse_count
from ..model.configuration_uniter import REFERRING_LOSSES, UniterConfig
from ..model.modeling_uniter import IGNORED, UniterForReferringExpression
from ..processing.regions import require_pixel_boxes
from ..runtime.errors import UserError
from ..runtime.options import Share, one_of
from .collator import Collator
from .task import MARGIN, Judgement, Metrics, Record, Setting, Task, best_first, means_of, softmax_divergence

logger = logging.getLogger(__name__)

UNKNOWN_SIZE = (1, 1)  # the original's databases keep only boxes relative to the photo
CHECKED_ROWS = 2000
RIGHT_IOU, SAME_THING_IOU = 0.5, 0.6


def box_iou(boxes: ArrayLike, target: ArrayLike) -> np.ndarray:
    """The IoU of pixel xyxy boxes with one target. As in the original, an overlap of one pixel or less is none."""
    boxes, target = np.asarray(boxes, np.float64), np.asarray(target, np.float64)
    sides = np.minimum(boxes[..., 2:], target[..., 2:]) - np.maximum(boxes[..., :2], target[..., :2])
    overlap = np.where((sides > 1).all(-1), sides.prod(-1), 0)
    areas = (boxes[..., 2:] - boxes[..., :2]).prod(-1) + (target[..., 2:] - target[..., :2]).prod(-1)
    return overlap / np.maximum(areas - overlap, 1e-12)


def photo_sizes(examples: Examples) -> np.ndarray:
    """N,2: the width and height that each row's box refers to. The table's own, or else the stored photo's."""

    def compute() -> np.ndarray:
        given = np.stack([examples.table[side].fill_null(0).to_numpy() for side in ("width", "height")], axis=1)
        stored = np.stack([examples.catalog[side][examples.photos[:, 0]] for side in ("width", "height")], axis=1)
        return np.where(given.all(1, keepdims=True), given, stored)

    return examples.memo("photo sizes", compute)


def candidate_boxes(examples: Examples, index: int) -> np.ndarray:
    """The regions of a row's photo as xyxy in the pixels of its target."""
    positions = examples.read_photos(examples.photos[index])[0].positions.double().numpy()
    corners = np.concatenate([positions[:, :2], positions[:, :2] + positions[:, 4:6]], axis=1)
    return corners * np.tile(photo_sizes(examples)[index], 2)


def candidate_overlaps(examples: Examples, indices: np.ndarray) -> list[np.ndarray]:
    targets = examples.values("box", indices)
    return [box_iou(candidate_boxes(examples, index), box) for index, box in zip(indices, targets, strict=True)]


@dataclass
class ReferringCollator(Collator):
    """The label is the region that overlaps the target most, or -100 if none has an IoU above 0.5."""

    points_at_regions = True

    def labels(self, examples: Examples, indices: np.ndarray) -> torch.Tensor:
        overlaps = candidate_overlaps(examples, indices)
        return torch.tensor([int(iou.argmax()) if iou.max() > RIGHT_IOU else IGNORED for iou in overlaps])

    def check(self, examples: Examples) -> None:
        super().check(examples)
        sizes = (tuple(size.tolist()) for size in photo_sizes(examples))
        for index, (box, size) in enumerate(zip(examples.each("box"), sizes, strict=True)):
            if size == UNKNOWN_SIZE:
                raise UserError(
                    f"{examples.where(index)}: {examples.regions.name} does not know this photo's size. "
                    f"Add the columns `width` and `height`."
                )
            if box is not None:
                require_pixel_boxes([box], size, examples.where(index))

    def check_training(self, examples: Examples, mix: Mapping[str, float]) -> None:
        super().check_training(examples, mix)
        sample = np.random.default_rng(0).permutation(len(examples))[:CHECKED_ROWS]
        lost = float((self.labels(examples, sample) == IGNORED).float().mean())
        if lost == 1:
            raise UserError(
                f"{examples.where(0)} and on: no region of {examples.regions.name} matches a target box. "
                f"Extract the annotated boxes with `uniter extract --boxes`."
            )
        if lost:
            logger.warning("For %.1f%% of the examples no region matches the target; they teach nothing.", 100 * lost)


class Referring(Task):
    name = "referring"
    columns = (*Task.columns, BOX, Column("width", pa.int32(), parse_count), Column("height", pa.int32(), parse_count))
    model_class = UniterForReferringExpression
    collator_class = ReferringCollator
    metric_class = "BoxAccuracy"
    settings = {
        "referring_layers": Setting(one_of(1, 2), "layers in the head, 1 or 2"),
        "referring_loss": Setting(one_of(*REFERRING_LOSSES), " or ".join(REFERRING_LOSSES)),
        "margin": MARGIN,
        "hard_ratio": Setting(Share, "how often the rank loss takes the best-scoring wrong region"),
    }
    purpose = "finds the region of a photo that a phrase refers to"
    reading = 'inputs["region_positions"][0, logits.argmax(), :4].tolist()'

    def prepare(self, examples: Examples) -> Examples:
        has_width, has_height = (examples.table[side].fill_null(0).to_numpy() > 0 for side in ("width", "height"))
        if len(halves := np.flatnonzero(has_width != has_height)):
            raise UserError(f"{examples.where(halves[0])}: give both `width` and `height`, or neither.")
        return examples

    def soft_loss(
        self, student: torch.Tensor, teacher: torch.Tensor, temperature: float, objective: str, config: UniterConfig
    ) -> torch.Tensor:
        return softmax_divergence(student, teacher, temperature) * len(student)  # its own loss is a sum

    def decode(self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig) -> Record:
        (best,) = self.ranked(logits, examples, index, config, 1)
        return {name: best[name] for name in ("box", "region", "score", "match", "boxes")}

    def ranked(
        self, logits: torch.Tensor, examples: Examples, index: int, config: UniterConfig, top_k: int | None
    ) -> list[Record]:
        """`match` is the probability that the thing is there, which the paper's head takes for granted."""
        boxes = candidate_boxes(examples, index)
        logits, shown = logits[: len(boxes)], boxes.round(3).tolist()
        match = float(logits.max().sigmoid()) if config.is_grounded else 1.0
        fits = match * (logits - logits.max()).exp()
        distinct = nms(torch.from_numpy(boxes).float(), fits, SAME_THING_IOU)[: None if config.is_grounded else 1]
        fitting = [{"box": shown[place], "match": float(fits[place])} for place in distinct if fits[place] >= 0.5]
        return [
            {"box": shown[place], "score": score, "region": place, "match": match, "boxes": fitting}
            for place, score in best_first(logits.softmax(0), top_k)
        ]

    def score(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Metrics:
        right = [iou > RIGHT_IOU for iou in candidate_overlaps(examples, np.arange(len(examples)))]
        annotated = examples.catalog["annotated"]
        return super().score(predictions, examples, config) | {
            "boxes": "annotated" if annotated.all() else "annotated and detected" if annotated.any() else "detected",
            "best_possible": 100 * float(np.mean([candidates.any() for candidates in right])),
            "random_box": 100 * float(np.mean([candidates.mean() for candidates in right])),
        }

    def judge(self, predictions: list[Record], examples: Examples, config: UniterConfig) -> Judgement:
        given, truth = [prediction["box"] for prediction in predictions], examples.values("box")
        credit, confidence = box_iou(given, truth) > RIGHT_IOU, [prediction["score"] for prediction in predictions]
        return Judgement(credit, confidence, given, truth, means_of({"accuracy": credit}), has_boxes=True)

    def write(self, predictions: list[Record], examples: Examples, path: Path) -> None:
        """The original's layout, whose boxes are x, y, width, height."""

        def xywh(box: list[float] | None) -> list[float] | None:
            return box and [box[0], box[1], round(box[2] - box[0], 3), round(box[3] - box[1], 3)]

        rows, right = [], []
        for record, target in zip(predictions, examples.values("box"), strict=True):
            found = {"pred_box": xywh(record["box"])} if "box" in record else {"error": record["error"]}
            rows.append({"sent_id": as_number(record["id"]), **found, "tgt_box": xywh(target)})
            right.append(bool(target and "box" in record and box_iou(record["box"], target) > RIGHT_IOU))
        accuracy = float(np.mean(right)) if examples.targets_missing_at is None else None
        write_document({"acc": accuracy, "predictions": rows}, path)
