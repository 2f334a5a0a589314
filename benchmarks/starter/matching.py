"""Retrieval, statements and foils."""

import json
import re
from collections.abc import Iterator, Sequence

import numpy as np
from PIL import Image, ImageOps

from modeling_uniter import RegionStore, build_index, evaluate_model, predict

from .data import SIGLIP, Data, Line, Row
from .searching import reworded

PLACE_OR_NUMBER = (
    r"\b(left|right|above|below|under|over|top|bottom|one|two|three|four|five|six|\d+|pair|couple|several)\b"
)
UNSEEN_UPRIGHT = (  # no rule of `uniter describe` gives these; a test holds that
    "look {side} the {b} and you will find a {a}",
    "a {a} which occupies the space {side} a {b}",
    "the {a} was photographed well {side} the {b}",
    "a {a} hovering some way {side} a {b}",
)


def retrieval(data: Data) -> Iterator[Line]:
    notes = json.loads((data.sample / "coco/captions.json").read_text(encoding="utf-8"))["annotations"]
    coco = data.of_split(({"image_id": note["image_id"], "text": note["caption"]} for note in notes), "val")
    lines = (line.split("\t") for line in (data.sample / "flickr/Flickr8k.token.txt").read_text("utf-8").splitlines())
    for name, corpus, rows in (
        ("COCO captions", "coco", coco),
        (
            "those with no place or number",
            "coco",
            [r for r in coco if not re.search(PLACE_OR_NUMBER, r["text"].lower())],
        ),
        ("Flickr captions", "flickr", [{"image": key.partition("#")[0], "text": text} for key, text in lines]),
        ("product titles", "fashion", data.rows("fashion/rows.jsonl")),
    ):
        figures = evaluate_model("starter", rows, regions=data.store(corpus, rows))
        yield Line(f"Mean recall, {name}", len(rows), figures["mean_recall"], SIGLIP, figures["shortlist_mean_recall"])


def statements(data: Data) -> Iterator[Line]:
    rows = data.rows("coco/statements.jsonl")
    store = data.store("coco", rows)
    for kind in ("place", "number"):
        own = [row for row in rows if row["kind"] == kind]
        yield _foils(data, f"Statements of {kind}", own, store)
        yield _foils(data, "The same in unseen wordings", [unseen(row, turn) for turn, row in enumerate(own)], store)


def unseen(row: Row, turn: int) -> Row:
    def said(text: str) -> str:
        if place := re.fullmatch(r"a (?P<a>.+?) (?P<side>above|below) a (?P<b>.+)", text):
            return UNSEEN_UPRIGHT[turn % len(UNSEEN_UPRIGHT)].format(**place.groupdict())
        return reworded(text if row["kind"] == "place" else f"exactly {text}", turn)

    return row | {column: said(row[column]) for column in ("caption", "negative")}


def mirror_images(data: Data) -> Iterator[Line]:
    rows = [row for row in data.rows("coco/statements.jsonl") if re.search("left|right", row["caption"])]
    (folder := data.work / "photos" / "mirrored").mkdir(parents=True, exist_ok=True)
    for path in data.photos("coco", rows):
        ImageOps.mirror(Image.open(path)).save(folder / f"{path.stem}.png")
    everything = data.store("coco", data.rows("coco/images.jsonl"))
    others = {row["image"]: everything[row["image"]] for row in data.rows("coco/images.jsonl")}
    build_index(output_dir=data.work / "index", regions=others)
    index = build_index(output_dir=data.work / "index", images=folder)

    def is_above(row: Row, rerank: bool) -> bool:
        """A photo that is not among the hits loses."""
        hits = [hit["image"] for hit in index.search(row["caption"], top_k=128, rerank=rerank)]
        return (
            next((hit for hit in hits if hit in (row["image"], row["image"].replace(".jpg", ".png"))), "")
            == row["image"]
        )

    def wins(rerank: bool) -> float:
        return 100 * float(np.mean([is_above(row, rerank) for row in rows]))

    yield Line(f"A photo above its mirror image, among {index.num_photos}", len(rows), wins(True), SIGLIP, wins(False))


def peoples_foils(data: Data) -> Iterator[Line]:
    for name in ("SugarCrepe", "VALSE"):
        rows = data.rows(f"coco/{name.lower()}.jsonl")
        yield _foils(data, name, rows, data.store("coco", rows))
    choosing, rows = (data.rows("coco/vsr.jsonl", split) for split in ("train", "val"))
    store, truth = data.store("coco", choosing + rows), np.array([row["label"] for row in rows])
    pairs = [{"image": row["image"], "text": row["caption"]} for row in choosing + rows]
    ours = np.array([record["score"] for record in predict("starter", pairs, regions=store)])
    ours, theirs = (
        100 * np.mean((scores[len(choosing) :] > np.median(scores[: len(choosing)])) == truth)
        for scores in (ours, data.cosines(store, pairs, "text").numpy())
    )
    yield Line("VSR, cut at the median of its `train` rows", len(rows), float(ours), SIGLIP, float(theirs))


def _foils(data: Data, test: str, rows: Sequence[Row], store: RegionStore) -> Line:
    ours = evaluate_model("starter", rows, regions=store, task="foils", columns={"text": "caption", "foil": "negative"})
    theirs = data.cosines(store, rows, "caption") > data.cosines(store, rows, "negative")
    return Line(test, len(rows), ours["accuracy"], SIGLIP, 100 * float(theirs.float().mean()))
