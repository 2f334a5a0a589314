"""`objects` and `attributes`: one linear layer on the features of a true box."""

import logging
import tempfile
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from torch import nn
from torch.nn import functional

from ..data.columns import BOX, ID, IMAGE, Column, as_list, parse_text
from ..data.examples import Examples
from ..data.extraction import GivenBoxes
from ..data.store import RegionStore
from ..runtime.errors import UserError
from .probe import (
    NEGATIVE,
    POSITIVE,
    UNKNOWN,
    Probe,
    Recipes,
    Samples,
    Scores,
    Standardise,
    attribute_scores,
    object_scores,
    rows_by_photo,
)

logger = logging.getLogger(__name__)

ROWS_AT_ONCE = 8192
RARITY_POWER, UNKNOWN_WEIGHT = 0.1, 0.001
_LINEAR: dict[str, object] = {"learning_rate": 1e-3, "batch_size": 256, "weight_decay": 0.01, "max_steps": 1500}
_RECIPES: Recipes = {"laptop": _LINEAR, "paper": _LINEAR | {"max_steps": -1, "num_train_epochs": 10}}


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
