"""Pointing: RefCOCO, RefCOCO+ and RefCOCOg, things that the detector has no name for, and things that are not there."""

import random
import re
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from modeling_uniter import Regions, RegionStore, evaluate_model, extract_regions, load_model, predict
from modeling_uniter.inference.opening import Model
from modeling_uniter.tasks.referring import RIGHT_IOU, box_iou

from .data import SIGLIP, Data, Line, Row

RIVAL = "SigLIP 2 on large boxes, with keyword rules"
HALF = (320, 288)  # each of two joined photos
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


def other_things(data: Data) -> Iterator[Line]:
    """Each photo stands beside one of another thing, once on either side."""
    photos, rng, rows = data.rows("other_photos/boxes.jsonl", None), random.Random(0), []
    paths, folder = {path.name: path for path in data.photos("other_photos", photos)}, data.work / "photos" / "joined"
    folder.mkdir(parents=True, exist_ok=True)
    for number, photo in enumerate(photos):
        pair = rng.sample([photo, rng.choice([one for one in photos if {*one["names"]}.isdisjoint(photo["names"])])], 2)
        halves = [np.asarray(Image.open(paths[one["image"]]).convert("RGB").resize(HALF)) for one in pair]
        Image.fromarray(np.hstack(halves)).save(folder / (name := f"{number}.png"))
        for side, one in enumerate(pair):
            boxes = (np.array(one["boxes"]) + np.array([side, 0, side, 0])) * (HALF * 2)
            rows.append({"image": name, "text": f"the {one['names'][0]}", "side": side, "boxes": boxes})
    store = extract_regions(folder, data.work / "stores" / "joined", data.extractor)
    ours = predict(
        "starter", [{name: row[name] for name in ("image", "text")} for row in rows], regions=store, task="referring"
    )
    vectors = data.extractor.text_vectors([row["text"] for row in rows])
    own = [store[row["image"]] for row in rows]
    theirs = [
        one.boxes[1 + (one.features[1:].float() @ vector).argmax()].tolist()
        for one, vector in zip(own, vectors, strict=True)
    ]

    def on_its_side(boxes: Sequence[Sequence[float]]) -> float:
        sides = (
            (box[0] + box[2] > 2 * HALF[0]) == row["side"] and box[2] - box[0] < 1.2 * HALF[0]
            for box, row in zip(boxes, rows, strict=True)
        )
        return 100 * float(np.mean(list(sides)))

    def on_it(boxes: Sequence[Sequence[float]]) -> float:
        return 100 * float(
            np.mean([box_iou(row["boxes"], box).max() > RIGHT_IOU for box, row in zip(boxes, rows, strict=True)])
        )

    for test, score in (
        ("Pointing at the named one of two joined photos", on_its_side),
        ("The same, with an IoU above 0.5", on_it),
    ):
        yield Line(test, len(rows), score([record["box"] for record in ours]), f"{SIGLIP} on our boxes", score(theirs))


def present_and_absent(data: Data) -> Iterator[tuple[str, RegionStore, list[Row], list[Row]]]:
    """For each photo, a class that people drew in it, however small, and one that they did not."""
    rng = random.Random(0)
    for title, corpus, photos in (
        ("COCO's classes", "coco", data.boxes("val")),
        ("other things", "other_photos", data.rows("other_photos/boxes.jsonl", None)),
    ):
        names = {name for photo in photos for name in photo["names"]}
        present = [{"image": one["image"], "name": rng.choice(sorted({*one["names"]}))} for one in photos]
        absent = [{"image": one["image"], "name": rng.choice(sorted(names - {*one["names"]}))} for one in photos]
        yield title, data.store(corpus, photos), present, absent


def absent_things(data: Data) -> Iterator[Line]:
    for title, store, present, absent in present_and_absent(data):
        for test, rows, has_boxes in (
            ("none for an absent thing", absent, False),
            ("not none for a present one", present, True),
        ):
            asked = [{"image": row["image"], "text": f"the {row['name']}"} for row in rows]
            right = [
                bool(record["boxes"]) == has_boxes
                for record in predict("starter", asked, regions=store, task="referring")
            ]
            yield Line(f"Pointing says {test}, {title}", len(rows), 100 * float(np.mean(right)))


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
