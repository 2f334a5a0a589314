"""What every probe has, its scores in percent, and the two that put a linear layer on the features of a true box."""

import logging
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from io import StringIO
from typing import ClassVar, Generic, TypeVar

import numpy as np
import pyarrow as pa
import torch
from sklearn.metrics import accuracy_score, average_precision_score, recall_score
from torch import nn
from torch.nn import functional

from ..data.examples import Examples
from ..data.extraction import GivenBoxes
from ..data.store import RegionStore
from ..data.tables import BOX, ID, IMAGE, Column, as_list, label_indices, merge_spellings, parse_text, plain_label
from ..processing.photo import Size
from ..processing.regions import require_pixel_boxes
from ..runtime.errors import UserError, extra_module

logger = logging.getLogger(__name__)

Scores = dict[str, float]
LabelMap = np.ndarray  # rows by columns, with 0 for the background
Samples = dict[str, tuple[LabelMap, LabelMap]]  # for a few photos, the predicted and the true segmentation
Recipes = dict[str, dict[str, object]]
Rows = TypeVar("Rows")
Head = TypeVar("Head", bound=torch.nn.Module)
NEGATIVE, POSITIVE, UNKNOWN = 0, 1, 2
BACKGROUND = 0
Record = dict[str, object]  # one of COCO's annotations or detections
ROWS_AT_ONCE = 8192
RARITY_POWER, UNKNOWN_WEIGHT = 0.1, 0.001
_LINEAR: dict[str, object] = {"learning_rate": 1e-3, "batch_size": 256, "weight_decay": 0.01, "max_steps": 1500}
_RECIPES: Recipes = {"laptop": _LINEAR, "paper": _LINEAR | {"max_steps": -1, "num_train_epochs": 10}}


@dataclass
class Probe(Generic[Rows, Head]):
    train: Examples
    validation: Examples
    backbone_size: int
    head_width: int = 0
    groups: Mapping[str, Sequence[str]] = field(default_factory=dict)
    head_kind: str | None = None

    name: ClassVar[str]
    columns: ClassVar[tuple[Column, ...]]
    recipes: ClassVar[Recipes]
    of_boxes: ClassVar[bool]

    def __post_init__(self) -> None:
        self.prepare()

    def prepare(self) -> None:
        """Check the tables as a whole, and name the classes."""
        raise NotImplementedError

    def boxes(self) -> Mapping[str, GivenBoxes] | None:
        """Those to pool over, or None for every patch."""
        return None

    def check(self, sizes: Mapping[str, Size]) -> None:
        """Refuse annotations that cannot belong to photos of these sizes."""
        for examples in (self.train, self.validation):
            for row, (key, box) in enumerate(zip(examples.each("image"), examples.each("box"), strict=True)):
                if box is not None:
                    require_pixel_boxes([box], sizes[key], examples.where(row))

    def dataset(self, examples: Examples, store: RegionStore) -> Rows:
        """A map-style dataset whose `__getitems__` gives the head's arguments."""
        raise NotImplementedError

    def head(self, train: Rows) -> Head:
        raise NotImplementedError

    def score(self, head: Head, validation: Rows) -> tuple[Scores, Samples]:
        raise NotImplementedError

    def name_classes(self, labels: Sequence[str], first: int = 0) -> None:
        self.classes = sorted(merge_spellings(labels), key=plain_label)
        self._indices = label_indices(dict(enumerate(self.classes, first)))

    def index_of(self, label: str) -> int:
        return self._indices[plain_label(label)]


def rows_by_photo(examples: Examples) -> dict[str, np.ndarray]:
    order = examples.photos[:, 0].argsort(kind="stable")
    parts = np.split(order, np.bincount(examples.photos[:, 0]).cumsum()[:-1])
    return dict(zip(examples.keys.to_pylist(), parts, strict=True))


class Standardise(torch.nn.Module):
    """By a sample's mean and spread. It adds no power to a head, but lets one learning rate suit any backbone."""

    centre: torch.Tensor
    spread: torch.Tensor

    def __init__(self, sample: torch.Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", sample.mean(0))
        self.register_buffer("spread", sample.std(0, correction=0) + 1e-3)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return (features - self.centre) / self.spread


def average_precision(scores: np.ndarray, is_positive: np.ndarray) -> float:
    return float(average_precision_score(is_positive, scores)) if is_positive.any() else 0.0


def attribute_scores(scores: np.ndarray, labels: np.ndarray, groups: Mapping[str, Sequence[int]]) -> dict[str, float]:
    """As VAW's evaluator, which leaves out each attribute's unknown instances."""
    columns = zip(scores.T, labels.T, strict=True)
    each = 100 * np.array(
        [average_precision(s[truth != UNKNOWN], truth[truth != UNKNOWN] == POSITIVE) for s, truth in columns]
    )
    return {"map": float(each.mean())} | {
        f"map_{name}": float(each[list(part)].mean()) for name, part in groups.items()
    }


def object_scores(predicted: np.ndarray, labels: np.ndarray, majority: int) -> dict[str, float]:
    return {
        "accuracy": 100 * float(accuracy_score(labels, predicted)),
        "mean_class_accuracy": 100 * float(recall_score(labels, predicted, labels=np.unique(labels), average="macro")),
        "majority_accuracy": 100 * float((labels == majority).mean()),
    }


class Overlap:
    """Pixel counts over all photos."""

    def __init__(self, classes: int) -> None:
        self.shared, self.either = np.zeros((2, classes), np.int64)

    def add(self, predicted: np.ndarray, truth: np.ndarray) -> None:
        shared, *sides = (
            np.bincount(part.ravel(), minlength=len(self.shared))
            for part in (truth[predicted == truth], predicted, truth)
        )
        self.shared += shared
        self.either += sides[0] + sides[1] - shared

    def mean_iou(self) -> float:
        return 100 * float((self.shared[self.either > 0] / self.either[self.either > 0]).mean())


class SplitScore:
    """A segmentation's two halves: which classes are in the photo, and where anything is."""

    def __init__(self, classes: int) -> None:
        self.right, self.said, self.present = np.zeros((3, classes))
        self.foreground = Overlap(2)

    def add(self, said: Iterable[int], present: Iterable[int], found: np.ndarray, true: np.ndarray) -> None:
        said, present = set(said) - {BACKGROUND}, set(present) - {BACKGROUND}
        for counts, labels in ((self.right, said & present), (self.said, said), (self.present, present)):
            counts[list(labels)] += 1
        self.foreground.add(found, true)

    def scores(self) -> dict[str, float]:
        seen = self.said + self.present > 0
        precision, recall = (
            float((self.right / counts.clip(1)).sum() / max(seen.sum(), 1)) for counts in (self.said, self.present)
        )
        return {
            "label_f1": 200 * precision * recall / (precision + recall or 1),
            "foreground_miou": self.foreground.mean_iou(),
        }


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


class BoxRows:
    def __init__(self, features: np.ndarray, labels: np.ndarray) -> None:
        self.features, self.labels = features, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, rows: list[int] | np.ndarray | slice) -> dict[str, torch.Tensor]:
        return {"features": torch.tensor(self.features[rows]).float(), "labels": torch.tensor(self.labels[rows]).long()}


class LinearHead(nn.Module):
    def __init__(self, train: BoxRows, outputs: int) -> None:
        super().__init__()
        sample = train.__getitems__(np.random.default_rng(0).permutation(len(train))[:ROWS_AT_ONCE])["features"]
        self.standardise = Standardise(sample)
        self.linear = nn.Linear(sample.shape[1], outputs)
        for weight in self.linear.parameters():
            nn.init.zeros_(weight)

    def logits(self, features: torch.Tensor) -> torch.Tensor:
        return self.linear(self.standardise(features))

    def forward(self, features: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": functional.cross_entropy(self.logits(features), labels)}

    def predict(self, rows: BoxRows) -> np.ndarray:
        parts = (rows.__getitems__(slice(start, start + ROWS_AT_ONCE)) for start in range(0, len(rows), ROWS_AT_ONCE))
        return np.concatenate(
            [self.logits(part["features"].to(self.linear.weight.device)).cpu().numpy() for part in parts]
        )


def attribute_weights(labels: np.ndarray) -> torch.Tensor:
    """3,attributes: the weight of a negative, a positive and an unknown label, after Pham et al. (2021)."""
    negative, positive = ((labels == kind).sum(0).clip(1) ** -RARITY_POWER for kind in (NEGATIVE, POSITIVE))
    weights = np.stack([negative, positive, UNKNOWN_WEIGHT * negative]) * 2 / (negative + positive)
    return torch.tensor(weights * positive / positive.mean(), dtype=torch.float32)


class AttributeHead(LinearHead):
    weights: torch.Tensor

    def __init__(self, train: BoxRows, outputs: int) -> None:
        super().__init__(train, outputs)
        self.register_buffer("weights", attribute_weights(train.labels))

    def forward(self, features: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        targets, weights = (labels == POSITIVE).float(), self.weights.gather(0, labels)
        losses = functional.binary_cross_entropy_with_logits(self.logits(features), targets, weights, reduction="none")
        return {"loss": losses.sum(1).mean()}


class BoxProbe(Probe[BoxRows, LinearHead]):
    of_boxes, recipes = True, _RECIPES

    def boxes(self) -> dict[str, GivenBoxes]:
        """A photo's training boxes, then any validation ones."""
        given: dict[str, GivenBoxes] = {}
        for examples in (self.train, self.validation):
            for key, rows in rows_by_photo(examples).items():
                given.setdefault(key, GivenBoxes([], examples.where(rows[0]))).corners += examples.values("box", rows)
        return given

    def dataset(self, examples: Examples, store: RegionStore) -> BoxRows:
        with tempfile.TemporaryFile(dir=store.path) as file:  # Visual Genome's are gigabytes
            features = np.memmap(file, np.float16, "w+", shape=(len(examples), store.feature_size))
        for key, rows in rows_by_photo(examples).items():
            stored = store[key].features.numpy()
            features[rows] = stored[: len(rows)] if examples is self.train else stored[-len(rows) :]
        return BoxRows(features, self.labels(examples))

    def labels(self, examples: Examples) -> np.ndarray:
        raise NotImplementedError


class ObjectProbe(BoxProbe):
    name = "objects"
    columns = (ID, IMAGE, replace(BOX, required=True), Column("label", pa.string(), parse_text, required=True))

    def prepare(self) -> None:
        self.name_classes([*self.train.each("label"), *self.validation.each("label")])

    def labels(self, examples: Examples) -> np.ndarray:
        return np.fromiter(map(self.index_of, examples.each("label")), np.int64)

    def head(self, train: BoxRows) -> LinearHead:
        return LinearHead(train, len(self.classes))

    def score(self, head: LinearHead, validation: BoxRows) -> tuple[Scores, Samples]:
        majority = int(np.bincount(self.labels(self.train)).argmax())
        return object_scores(head.predict(validation).argmax(1), validation.labels, majority), {}


def _parse_attributes(cell: object) -> list[str]:
    items = as_list(cell)
    return [name for name in map(parse_text, [cell] if items is None else items) if name]


class AttributeProbe(BoxProbe):
    name = "attributes"
    KINDS = {"negative_attributes": NEGATIVE, "positive_attributes": POSITIVE}
    columns = (
        ID,
        IMAGE,
        replace(BOX, required=True),
        *(Column(name, pa.list_(pa.string()), _parse_attributes, separable=True) for name in KINDS),
    )

    def prepare(self) -> None:
        named = [name for group in self.groups.values() for name in group]
        for examples in (self.train, self.validation):
            for column in self.KINDS:
                if not any(examples.each(column)):
                    raise UserError(
                        f"{examples.where(0)} and on: no row has `{column}`. Add it, or map it with --column."
                    )
                named += [name for cell in examples.each(column) for name in cell or []]
        self.name_classes(named)
        if absent := int((~(self.labels(self.validation) == POSITIVE).any(0)).sum()):
            logger.warning(
                "%d of %d attributes have no positive to validate on, and count as 0.", absent, len(self.classes)
            )

    def labels(self, examples: Examples) -> np.ndarray:
        labels = np.full((len(examples), len(self.classes)), UNKNOWN, np.int8)
        for column, kind in self.KINDS.items():  # a positive beats a negative
            for row, names in enumerate(examples.each(column)):
                labels[row, list(map(self.index_of, names or []))] = kind
        return labels

    def head(self, train: BoxRows) -> LinearHead:
        return AttributeHead(train, len(self.classes))

    def score(self, head: LinearHead, validation: BoxRows) -> tuple[Scores, Samples]:
        groups = {name: list(map(self.index_of, members)) for name, members in self.groups.items() if members}
        return attribute_scores(head.predict(validation), validation.labels, groups), {}
