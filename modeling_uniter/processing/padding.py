"""Rows that were made one by one, as one padded batch."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from .errors import UserError

Row = dict[str, torch.Tensor]

OF_EACH_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "special_tokens_mask", "offset_mapping")
OF_EACH_REGION = ("region_features", "region_positions", "region_mask", "region_classes")
# A dataset's columns that the processor reads, and the arguments that they go to.
COLUMNS = {"image": "images", "question": "text"} | {name: name for name in ("images", "text", "boxes", "choices")}
LABEL_NAMES = ("labels", "label", "label_ids")
NO_LABEL = -100


def pad_rows(
    rows: Sequence[Mapping[str, object]], pad_id: int, least_tokens: int = 0, multiple: int | None = None
) -> Row:
    """The columns that the rows were made from, and those that hold no numbers, are left out."""
    if not rows or not all(isinstance(row, Mapping) and row.keys() & {"input_ids", "region_features"} for row in rows):
        raise UserError("Padding takes rows that the processor made: `dataset.map(processor)` gives them.")
    read = [_without_batch_axis(_numbers_of(row)) for row in rows]
    columns = {name: [row[name] for row in read] for name in read[0] if all(name in row for row in read)}
    texts = columns.get("input_ids", [])
    width = max([least_tokens, *(ids.shape[-1] for ids in texts)])
    width = math.ceil(width / multiple) * multiple if multiple else width
    batch = {}
    for name, values in columns.items():
        is_label = name == "labels" and not any(value.is_floating_point() for value in values)
        follows_text = name in OF_EACH_TOKEN or (is_label and _labels_each_token(read))
        fill = NO_LABEL if is_label else {"input_ids": pad_id, "special_tokens_mask": 1}.get(name, 0)
        batch[name] = stack_padded(values, fill, {texts[0].ndim - 1: width} if follows_text else {})
    return batch


def stack_padded(values: Sequence[torch.Tensor], fill: int = 0, sizes: Mapping[int, int] | None = None) -> torch.Tensor:
    """Each axis is as long as the longest value has it, or as `sizes` says."""
    longest = map(max, zip(*(value.shape for value in values), strict=True))
    shape = [(sizes or {}).get(axis, size) for axis, size in enumerate(longest)]
    kind = torch.float32 if any(value.is_floating_point() for value in values) else values[0].dtype
    stacked = values[0].new_full((len(values), *shape), fill, dtype=kind)
    for place, value in enumerate(values):
        stacked[place][tuple(slice(size) for size in value.shape)] = value
    return stacked


def _numbers_of(row: Mapping[str, object]) -> Row:
    """Of a dataset's own `label` and the `labels` made from it, the latter counts."""
    numbers = {name: _as_tensor(cell) for name, cell in row.items() if name not in (*COLUMNS, *LABEL_NAMES)}
    if given := next((name for name in LABEL_NAMES if row.get(name) is not None), None):
        if (labels := _as_tensor(row[given])) is None:
            raise UserError(f"`{given}` must hold numbers, not {row[given]!r:.60}. `class_encode_column` makes them.")
        numbers["labels"] = labels if labels.is_floating_point() else labels.long()
    return {name: tensor for name, tensor in numbers.items() if tensor is not None}


def _as_tensor(cell: object) -> torch.Tensor | None:
    if isinstance(cell, torch.Tensor):
        return cell
    if not isinstance(cell, int | float | list | np.ndarray | np.generic):
        return None
    try:
        return torch.tensor(np.asarray(cell))
    except (TypeError, ValueError):
        return None


def _without_batch_axis(row: Row) -> Row:
    """The processor gives a batch, also for one example. The regions show it best: a text may have one choice."""
    lead = row["region_features"][..., 0] if "region_features" in row else row["input_ids"]
    if lead.ndim == 1 or len(lead) > 1:
        return row
    batched = [
        name
        for name in row
        if name in OF_EACH_REGION or (name in (*OF_EACH_TOKEN, "text_features") and row[name].ndim > 1)
    ]
    batched += ["labels"] * ("labels" in row and row["labels"].ndim > 1)
    return row | {name: row[name].squeeze(0) for name in batched}


def _labels_each_token(rows: Sequence[Row]) -> bool:
    """As many noughts and ones in every row mark classes, even if the texts happen to be that long."""
    labels = [row["labels"] for row in rows]
    if "attention_mask" not in rows[0] or any(one.ndim != 1 for one in labels):
        return False
    if len(set(map(len, labels))) == 1 and set(torch.cat(labels).tolist()) <= {0, 1}:
        return False
    return all(len(row["labels"]) in (row["attention_mask"].numel(), row["attention_mask"].sum()) for row in rows)
