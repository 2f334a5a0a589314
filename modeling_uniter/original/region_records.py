"""One image's record as the original stores it, and its rule for how many regions to take."""

import io
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ..processing.faster_rcnn import FEATURE_SIZE
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.extras import extra_module
from ..tasks.referring import UNKNOWN_SIZE

# The detector's weights stay unstated: the Hub's may not be the very ones that made the original's features.
UNITER_FEATURES: dict[str, Any] = {"name": "bottom-up", "preset": "uniter"}
MOST_ANNOTATED_BOXES = 100
SELECTION_OPTIONS = ("conf_th", "min_bb", "max_bb", "num_bb")
_FIELDS = ("features", "norm_bb", "conf", "soft_labels")

Record = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Selection:
    """The leading boxes above `conf_th`, kept within `min_bb` and `max_bb`; with `conf_th` -1, the first `num_bb`."""

    conf_th: float = 0.2
    min_bb: int = 10
    max_bb: int = 100
    num_bb: int = 36

    def __post_init__(self) -> None:
        if min(self.min_bb, self.max_bb, self.num_bb) < 1:
            raise UserError("min_bb, max_bb and num_bb must be at least 1.")

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Selection | None":
        """None if the options say nothing about it."""
        kinds = dict(zip(SELECTION_OPTIONS, (float, int, int, int), strict=True))
        stated = {name: kind(options[name]) for name, kind in kinds.items() if options.get(name) is not None}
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
    return record


def _array(packed: Mapping[bytes, Any]) -> np.ndarray:
    return np.frombuffer(packed[b"data"], np.dtype(packed[b"type"].decode())).reshape(packed[b"shape"])


def features_origin(width: int) -> dict[str, Any] | None:
    """Features of another width cannot be the bottom-up detector's."""
    return dict(UNITER_FEATURES) if width == FEATURE_SIZE else None


def record_regions(record: Record, count: int, class_probs: bool = True) -> Regions:
    """The original keeps no photo size, so boxes are shares of a 1×1 photo. It rounds everything to float16."""

    def leading(name: str) -> Any:
        return torch.from_numpy(record[name][:count].astype(np.float16)) if name in record else None

    box, scores = leading("norm_bb")[:, :6].float(), leading("conf")
    return Regions(
        leading("features"),
        box[:, :4],
        UNKNOWN_SIZE,
        class_probs=leading("soft_labels") if class_probs else None,
        scores=None if scores is None else scores.float().flatten(),
        extractor=features_origin(record["features"].shape[1]),
        stored_positions=torch.cat([box, box[:, 4:5] * box[:, 5:6]], dim=1),
    )
