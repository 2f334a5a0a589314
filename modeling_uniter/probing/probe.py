"""What every probe has, and `objects` and `attributes`: a linear layer on the features of a true box."""

import logging
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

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
from ..runtime.errors import UserError

logger = logging.getLogger(__name__)

Scores = dict[str, float]  # in percent
Samples = dict[str, tuple[np.ndarray, np.ndarray]]  # for a few photos, the predicted and the true segmentation
Groups = Mapping[str, Sequence[str]]  # of attributes
Tensors = dict[str, torch.Tensor]
NEGATIVE, POSITIVE, UNKNOWN = 0, 1, 2
ROWS_AT_ONCE = 8192
RARITY_POWER, UNKNOWN_WEIGHT = 0.1, 0.001


@dataclass
class Probe(ABC):
    train: Examples
    validation: Examples
    backbone_size: int
    head_width: int
    groups: Groups
    head_kind: str | None

    name: ClassVar[str]
    columns: ClassVar[tuple[Column, ...]]
    recipes: ClassVar[dict[str, dict[str, object]]]
    takes: ClassVar[tuple[str, ...]] = ()  # of the options that only some probes have

    @abstractmethod
    def __post_init__(self) -> None:
        """Check the tables as a whole, and name the classes."""

    @abstractmethod
    def start(self, store: RegionStore) -> tuple[nn.Module, Any]:
        """A new head, and what it trains on: that has a length, and its `batch` turns indices into arguments."""

    @abstractmethod
    def score(self, head: Any, store: RegionStore) -> tuple[Scores, Samples]: ...

    def check(self, sizes: Mapping[str, Size]) -> None:
        """Refuse annotations that cannot belong to photos of these sizes."""
        for examples in (self.train, self.validation):
            for row, (key, box) in enumerate(zip(examples.each("image"), examples.each("box"), strict=True)):
                if box is not None:
                    require_pixel_boxes([box], sizes[key], examples.where(row))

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


def attribute_scores(scores: np.ndarray, labels: np.ndarray, groups: Mapping[str, Sequence[int]]) -> Scores:
    """As VAW's evaluator, which leaves out each attribute's unknown instances."""
    columns = zip(scores.T, labels.T == POSITIVE, labels.T != UNKNOWN, strict=True)
    each = 100 * np.array([average_precision(own[known], positive[known]) for own, positive, known in columns])
    by_group = {f"map_{name}": float(each[list(members)].mean()) for name, members in groups.items()}
    return {"map": float(each.mean())} | by_group


def object_scores(predicted: np.ndarray, labels: np.ndarray, majority: int) -> Scores:
    return {
        "accuracy": 100 * float(accuracy_score(labels, predicted)),
        "mean_class_accuracy": 100 * float(recall_score(labels, predicted, labels=np.unique(labels), average="macro")),
        "majority_accuracy": 100 * float((labels == majority).mean()),
    }


@dataclass
class BoxRows:
    features: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: Sequence[int] | np.ndarray) -> Tensors:
        return {"features": torch.tensor(self.features[rows]).float(), "labels": torch.tensor(self.labels[rows]).long()}


class LinearHead(nn.Module):
    def __init__(self, train: BoxRows, outputs: int) -> None:
        super().__init__()
        sample = train.batch(np.random.default_rng(0).permutation(len(train))[:ROWS_AT_ONCE])["features"]
        self.standardise = Standardise(sample)
        self.linear = nn.Linear(sample.shape[1], outputs)
        for weight in self.linear.parameters():
            nn.init.zeros_(weight)

    def logits(self, features: torch.Tensor) -> torch.Tensor:
        return self.linear(self.standardise(features))

    def forward(self, features: torch.Tensor, labels: torch.Tensor) -> Tensors:
        return {"loss": functional.cross_entropy(self.logits(features), labels)}

    def predict(self, rows: BoxRows) -> np.ndarray:
        parts = torch.from_numpy(rows.features).split(ROWS_AT_ONCE)
        return np.concatenate([self.logits(part.to(self.linear.weight)).cpu().numpy() for part in parts])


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

    def forward(self, features: torch.Tensor, labels: torch.Tensor) -> Tensors:
        targets, weights = (labels == POSITIVE).float(), self.weights.gather(0, labels)
        losses = functional.binary_cross_entropy_with_logits(self.logits(features), targets, weights, reduction="none")
        return {"loss": losses.sum(1).mean()}


class BoxProbe(Probe):
    head_class: ClassVar[type[LinearHead]] = LinearHead
    columns: ClassVar[tuple[Column, ...]] = (ID, IMAGE, replace(BOX, required=True))
    _linear: dict[str, object] = {"learning_rate": 1e-3, "batch_size": 256, "weight_decay": 0.01, "max_steps": 1500}
    recipes = {"laptop": _linear, "paper": _linear | {"max_steps": -1, "num_train_epochs": 10}}

    @abstractmethod
    def labels(self, examples: Examples) -> np.ndarray: ...

    def boxes(self) -> dict[str, GivenBoxes]:
        """A photo's training boxes, then any validation ones."""
        given: dict[str, GivenBoxes] = {}
        for examples in (self.train, self.validation):
            for key, rows in rows_by_photo(examples).items():
                given.setdefault(key, GivenBoxes([], examples.where(rows[0]))).corners += examples.values("box", rows)
        return given

    def rows(self, examples: Examples, store: RegionStore) -> BoxRows:
        with tempfile.TemporaryFile(dir=store.path) as file:  # Visual Genome's are gigabytes
            features = np.memmap(file, np.float16, "w+", shape=(len(examples), store.feature_size))
        for key, rows in rows_by_photo(examples).items():
            stored = store[key].features.numpy()
            features[rows] = stored[: len(rows)] if examples is self.train else stored[-len(rows) :]
        return BoxRows(features, self.labels(examples))

    def start(self, store: RegionStore) -> tuple[LinearHead, BoxRows]:
        rows = self.rows(self.train, store)
        return self.head_class(rows, len(self.classes)), rows


class ObjectProbe(BoxProbe):
    name = "objects"
    columns = (*BoxProbe.columns, Column("label", pa.string(), parse_text, required=True))

    def __post_init__(self) -> None:
        self.name_classes([*self.train.each("label"), *self.validation.each("label")])

    def labels(self, examples: Examples) -> np.ndarray:
        return np.fromiter(map(self.index_of, examples.each("label")), np.int64)

    def score(self, head: LinearHead, store: RegionStore) -> tuple[Scores, Samples]:
        rows, majority = self.rows(self.validation, store), int(np.bincount(self.labels(self.train)).argmax())
        return object_scores(head.predict(rows).argmax(1), rows.labels, majority), {}


def _parse_attributes(cell: object) -> list[str]:
    items = as_list(cell)
    return [name for name in map(parse_text, [cell] if items is None else items) if name]


class AttributeProbe(BoxProbe):
    name = "attributes"
    takes = ("groups",)
    head_class = AttributeHead
    KINDS = {"negative_attributes": NEGATIVE, "positive_attributes": POSITIVE}
    columns = (
        *BoxProbe.columns,
        *(Column(name, pa.list_(pa.string()), _parse_attributes, separable=True) for name in KINDS),
    )

    def __post_init__(self) -> None:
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

    def score(self, head: LinearHead, store: RegionStore) -> tuple[Scores, Samples]:
        rows = self.rows(self.validation, store)
        groups = {name: list(map(self.index_of, members)) for name, members in self.groups.items() if members}
        return attribute_scores(head.predict(rows), rows.labels, groups), {}
