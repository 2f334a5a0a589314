"""RefCOCO, RefCOCO+ and RefCOCOg."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn import functional

from modeling_uniter import Regions, RegionStore, evaluate_model, load_model
from modeling_uniter.inference.opening import Model
from modeling_uniter.tasks.scoring import RIGHT_IOU, box_iou

from .data import Data, Line, Row

RIVAL = "SigLIP 2 on large boxes, with keyword rules"
SMALLEST = 0.04  # of the photo
RULE_WEIGHT = 12.0  # the best of 2, 4, 6, 8, 12 and 16 on half of the `train` rows


def referring(data: Data) -> Iterator[Line]:
    rows = data.rows("refcoco/rows.jsonl")
    names = {row["image"] for row in rows}
    boxes = [row for row in data.rows("refcoco/boxes.jsonl", None) if row["image"] in names]
    annotated, bare = data.store("refcoco", rows, boxes), load_model("starter", "referring")
    for weight in bare[0].get_submodule("re_output").parameters():
        weight.detach().zero_()

    def line(test: str, rows: Sequence[Row], store: RegionStore, model: Model = "starter") -> Line:
        ours = evaluate_model(model, rows, regions=store, task="referring", columns={"text": "expression"})
        return Line(test, len(rows), ours["accuracy"], RIVAL, by_rules(data, rows, store))

    yield line("Referring, annotated boxes", rows, annotated)
    for name, title in (("refcoco", "RefCOCO"), ("refcoco+", "RefCOCO+"), ("refcocog", "RefCOCOg")):
        yield line(f"Of them, {title}", [row for row in rows if row["dataset"] == name], annotated)
    yield line("All three, without the Transformer", rows, annotated, bare)
    yield line("Referring, detected boxes", rows, data.store("refcoco", rows))


def by_rules(data: Data, rows: Sequence[Row], store: RegionStore, weight: float = RULE_WEIGHT) -> float:
    vectors, right = data.extractor.text_vectors([row["expression"] for row in rows]), []
    for row, vector in zip(rows, vectors, strict=True):
        regions = store[row["image"]]
        assert regions.class_probs is not None
        is_unfit = (regions.positions[:, 6] < SMALLEST) | (regions.class_probs[:, 0] == 1)
        scores = 100 * (functional.normalize(regions.features.float()) @ vector - is_unfit.float())
        best = (scores + weight * _bonus(row["expression"].lower(), regions)).argmax()
        right.append(box_iou(regions.boxes[best], row["box"]) > RIGHT_IOU)
    return 100 * float(np.mean(right))


def _bonus(text: str, regions: Regions) -> torch.Tensor:
    places = regions.positions
    x, y, size = (places[:, 0] + places[:, 2]) / 2, (places[:, 1] + places[:, 3]) / 2, places[:, 6].sqrt()
    rules = {"left": -x, "right": x, "top|upper": -y, "bottom|lower": y, "middle|cent": -2 * (x - 0.5).abs()}
    rules |= {"big|large|clos|near|front": size, "small|little|farth|furth|back": -size}
    return sum((bonus for words, bonus in rules.items() if re.search(rf"\b({words})", text)), 0 * x)
