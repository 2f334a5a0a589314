"""Regions as no extractor made them: of a photo that is mirrored and renamed, or known only by its boxes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch
from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from ..data.tables import Column
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.options import typed
from ..sentences.layout import plain_names

# How DETR's boxes differ from COCO's. A side is the root of a box's share of the photo.
HALF_FOUND_SIDE, MOST_FOUND = 0.045, 0.93
FALSE_BOXES, FALSE_CLASSES = 0.7, 0.2  # for each true box, and the share of them whose class is not in the photo
WRONG_NAMES, JITTER = 0.03, 0.05
AS_GIVEN, WITH_CELLS = 0.5, 0.25  # of the photos
CELLS = [[0, 0, 0.5, 0.5], [0.5, 0, 1, 0.5], [0, 0.5, 0.5, 1], [0.5, 0.5, 1, 1]]


class Twin(TypedDict):
    """A statement and its foil for the mirror image, in which the classes of each `renamed` pair change places."""

    text: str
    foil: str
    renamed: list[tuple[NonNegativeInt, NonNegativeInt]]


def _parse_twin(cell: object) -> str:
    return json.dumps(typed("twin", json.loads(cell) if isinstance(cell, str) else cell, Twin))


TWIN = Column("twin", pa.string(), _parse_twin)


def changed_regions(regions: Regions, is_mirrored: bool, classes: Mapping[int, int]) -> Regions:
    """`classes` pairs the columns of `class_probs` that change places. The features stay as they are."""
    boxes, probs = regions.boxes, regions.class_probs
    if is_mirrored:
        boxes = boxes[:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1]) + regions.size[0] * torch.tensor([1, 0, 1, 0])
    if classes and probs is not None:
        probs = probs[:, [classes.get(column, column) for column in range(probs.shape[1])]]
    return replace(regions, boxes=boxes, class_probs=probs, stored_positions=None)


def as_detected(
    regions: Regions, classes: Sequence[str | None], width: int, seed: int | None = None, keep_all: bool = False
) -> Regions:
    """A photo that is known only by its named boxes, with its looks masked and the detector's `classes`.

    With a `seed`, boxes are missed, doubted and made up as a detector would. `keep_all` leaves the true ones in their
    places, and at times alone, as boxes that a user gives are.
    """
    names = plain_names(["", *(regions.objects or ())])[1:]
    if unknown := next((name for name in names if name not in classes), None):
        known = ", ".join(filter(None, classes))
        raise UserError(f"A box is named '{unknown}', which the model's detector does not know. It has: {known}.")
    boxes, columns = regions.positions[:, :4].numpy(), np.array(list(map(classes.index, names)), int)
    odds = np.full(len(boxes), np.inf)
    if seed is not None:
        boxes, columns, odds = _with_errors(boxes, columns, classes, np.random.default_rng(seed), keep_all)
    if not len(boxes):
        boxes, columns, odds = np.array([[0, 0, 1, 1]]), np.zeros(1, int), np.zeros(1)
    probs = np.zeros((len(boxes), len(classes)), np.float32)
    probs[np.arange(len(boxes)), columns] = 1 / (1 + np.exp(-odds))
    probs[:, 0] = 1 - probs[:, 1:].sum(1)
    return Regions(
        torch.zeros(len(boxes), width), boxes * np.tile(regions.size, 2), regions.size, torch.from_numpy(probs)
    )


def _with_errors(
    boxes: np.ndarray, columns: np.ndarray, classes: Sequence[str | None], rng: np.random.Generator, keep_all: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    def renamed(columns: np.ndarray, share: float) -> np.ndarray:
        others = rng.choice([column for column, name in enumerate(classes) if name], len(columns))
        return np.where(rng.random(len(columns)) < share, others, columns)

    extents = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    sides = (extents[:, 0] * extents[:, 1]) ** 0.5 + 1e-3
    if keep_all and rng.random() < AS_GIVEN:
        return boxes, renamed(columns, 2 * WRONG_NAMES), np.full(len(boxes), np.inf)
    found = keep_all | (rng.random(len(boxes)) < MOST_FOUND / (1 + (HALF_FOUND_SIDE / sides) ** 1.7))
    odds = rng.normal(4.6 + 0.9 * np.log(sides / 0.25), 2).clip(min=-0.8)
    true = boxes + JITTER * extents * rng.normal(size=boxes.shape), renamed(columns, WRONG_NAMES), odds

    near = np.repeat(np.arange(len(boxes)), rng.poisson(FALSE_BOXES * np.where(sides < 0.2, 1.2, 0.5)))[:20]
    centres = (boxes[near, :2] + boxes[near, 2:]) / 2 + rng.normal(size=(len(near), 2)) * (
        0.4 * extents[near, :2] + 0.06
    )
    halves = extents[near, :2] * rng.uniform(0.2, 0.6, (len(near), 2))
    odds = rng.normal(0.4, 1.1, len(near)).clip(min=-0.8)
    false = np.hstack([centres - halves, centres + halves]), renamed(columns[near], FALSE_CLASSES), odds

    parts = np.array([[0, 0, 1, 1], *CELLS * (rng.random() < WITH_CELLS)])
    rest = parts, np.zeros(len(parts), int), np.zeros(len(parts))
    boxes, columns, odds = (
        np.concatenate([own[found], *others]) for own, *others in zip(true, false, rest, strict=True)
    )
    return boxes.clip(0, 1), columns, odds
