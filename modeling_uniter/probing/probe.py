"""What every probe has: a table's columns, a head, the head's data, and scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Generic, TypeVar

import numpy as np
import torch

from ..data.columns import Column
from ..data.examples import Examples
from ..data.extraction import GivenBoxes
from ..data.store import RegionStore
from ..processing.photo import Size
from ..processing.regions import require_pixel_boxes
from ..tasks.labels import label_indices, merge_spellings, plain_label

Scores = dict[str, float]
LabelMap = np.ndarray  # rows by columns, with 0 for the background
Samples = dict[str, tuple[LabelMap, LabelMap]]  # for a few photos, the predicted and the true segmentation
Recipes = dict[str, dict[str, object]]
Rows = TypeVar("Rows")
Head = TypeVar("Head", bound=torch.nn.Module)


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
