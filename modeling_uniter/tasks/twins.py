"""A photo mirrored, or with its classes renamed, so that a fact about it cannot be learnt by heart."""

import json
from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa
import torch
from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from ..data.columns import Column
from ..processing.regions import Regions
from ..runtime.options import typed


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
