"""One image's record as the original stores it, and its rule for how many regions to take."""

import io
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from pydantic import PositiveInt

from ..processing.bottom_up import FEATURE_SIZE
from ..processing.regions import Regions, require_pixel_boxes
from ..runtime.errors import UserError, extra_module
from ..runtime.options import typed
from ..tasks.referring import UNKNOWN_SIZE

# The detector's weights stay unstated: the Hub's may not be the very ones that made the original's features.
UNITER_FEATURES: dict[str, object] = {"name": "bottom-up", "preset": "uniter"}
MOST_ANNOTATED_BOXES = 100
SELECTION_OPTIONS = ("conf_th", "min_bb", "max_bb", "num_bb")
_FIELDS = ("features", "norm_bb", "conf", "soft_labels")

Record = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Selection:
    """The leading boxes above `conf_th`, kept within `min_bb` and `max_bb`; with `conf_th` -1, the first `num_bb`."""

    conf_th: float = 0.2
    min_bb: PositiveInt = 10
    max_bb: PositiveInt = 100
    num_bb: PositiveInt = 36

    @classmethod
    def from_options(cls, options: Mapping[str, object]) -> "Selection | None":
        """None if the options say nothing about it."""
        given = [field for field in fields(cls) if options.get(field.name) is not None]
        stated = {field.name: typed(field.name, options[field.name], field.type) for field in given}
        return cls(**stated) if stated else None

    @property
    def name(self) -> str:
        """As in the names of the original's databases."""
        return f"numbb{self.num_bb}" if self.conf_th == -1 else f"th{self.conf_th}_max{self.max_bb}_min{self.min_bb}"

    def count(self, record: Record) -> int:
        stored = len(record["features"])
        if self.conf_th == -1 or "conf" not in record:
            return min(stored, self.num_bb if self.conf_th == -1 else self.max_bb)
        return min(stored, self.max_bb, max(self.min_bb, int((record["conf"] > self.conf_th).sum())))


def is_annotated(key: str) -> bool:
    return re.search(r"(^|/)(vcr|visual_grounding_coco)_gt_", key) is not None


def region_count(key: str, record: Record, selection: Selection | None) -> int:
    """Annotated boxes are all kept. Without a selection, so is every stored row."""
    if is_annotated(key):
        return min(len(record["features"]), MOST_ANNOTATED_BOXES)
    return len(record["features"]) if selection is None else selection.count(record)


def decode_record(content: bytes, where: str) -> Record:
    """From npz bytes or from msgpack. Only the four known arrays are read, and never through pickle."""
    try:
        if content.startswith(b"PK"):
            with np.load(io.BytesIO(content), allow_pickle=False) as archive:
                record = {name: archive[name] for name in _FIELDS if name in archive}
        else:
            packed = extra_module("msgpack", "original").unpackb(content, raw=True)
            record = {name: _array(packed[name.encode()]) for name in _FIELDS if name.encode() in packed}
        features, boxes = record["features"], record["norm_bb"]
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"{where} is damaged, or lacks the arrays `features` and `norm_bb` ({error!r:.100}). Copy it again."
        ) from error
    if features.ndim != 2 or not len(features) or boxes.shape not in ((len(features), 6), (len(features), 7)):
        raise UserError(
            f"{where} has features of shape {features.shape} and `norm_bb` of shape {boxes.shape}, not n×D and n×6."
        )
    require_pixel_boxes(boxes[:, :4].tolist(), UNKNOWN_SIZE, f"{where}, whose `norm_bb` takes the photo to be 1×1")
    return record


def _array(packed: Mapping[bytes, Any]) -> np.ndarray:
    return np.frombuffer(packed[b"data"], np.dtype(packed[b"type"].decode())).reshape(packed[b"shape"])


def features_origin(width: int) -> dict[str, object] | None:
    """Features of another width cannot be the bottom-up detector's."""
    return dict(UNITER_FEATURES) if width == FEATURE_SIZE else None


def record_regions(record: Record, count: int, class_probs: bool = True) -> Regions:
    """The original keeps no photo size, so boxes are shares of a 1×1 photo. It rounds everything to float16."""

    wanted = (name for name in record if class_probs or name != "soft_labels")
    leading = {name: torch.from_numpy(record[name][:count].astype(np.float16)) for name in wanted}
    box, scores = leading["norm_bb"][:, :6].float(), leading.get("conf")
    return Regions(
        leading["features"],
        box[:, :4],
        UNKNOWN_SIZE,
        class_probs=leading.get("soft_labels"),
        scores=None if scores is None else scores.float().flatten(),
        extractor=features_origin(record["features"].shape[1]),
        stored_positions=torch.cat([box, box[:, 4:5] * box[:, 5:6]], dim=1),
    )
