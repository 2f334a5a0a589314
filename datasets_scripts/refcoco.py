"""RefCOCO, RefCOCO+ or RefCOCOg to a table for `referring`, and to the boxes to choose among.

    python refcoco.py "refs(unc).p" instances.json --output refcoco.jsonl
    python refcoco.py "refs(unc).p" instances.json --boxes --output boxes.jsonl

The first table has a `split` column. The second is for `uniter extract --boxes`; with --detections it holds MAttNet's
detected boxes instead of the annotated ones.
"""

import pickle
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from conversion import argument_parser, convert, corners
from layouts import BOX, SIZE, ById, Reader, Row, checker

from modeling_uniter.runtime.errors import UserError

REFS = [{"image_id": int, "ann_id": int, "split": str, "sentences": [{"sent_id": int, "sent": str}]}]
INSTANCES = {
    "images": [SIZE | {"id": int, "file_name": str}],
    "annotations": [{"id": int, "image_id": int, "bbox": BOX}],
}
DETECTIONS = [{"image_id": int, "box": BOX}]


class PlainUnpickler(pickle.Unpickler):
    """Lists, dictionaries, text and numbers only: anything else could run code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and the published file holds only plain data")


def read_refs(path: Path) -> list[Row]:
    with path.open("rb") as stream:
        try:
            refs = PlainUnpickler(stream, encoding="utf-8").load()
        except Exception as error:  # a damaged pickle raises many kinds
            raise UserError(f"{path} was not read: {error}. Download it again.") from error
    return checker(REFS)(refs, path)


def rows(
    read: Reader, refs: Path, instances: Path, split: str | None, boxes: bool, detections: Path | None
) -> Iterator[Row]:
    content = read.json(instances, INSTANCES)
    photos = ById(content["images"], "id", instances, "photo")
    splits = ("test", "testA", "testB") if split == "test" else (split,)
    chosen = [ref for ref in read_refs(refs) if split is None or ref["split"] in splits]
    if boxes or detections:
        by_photo = defaultdict(list)
        for entry in read.json(detections, DETECTIONS) if detections else content["annotations"]:
            by_photo[entry["image_id"]].append(corners(*entry["box" if detections else "bbox"]))
        for image_id in dict.fromkeys(ref["image_id"] for ref in chosen):
            yield {"image": photos[image_id]["file_name"], "boxes": by_photo[image_id]}
        return
    targets = ById(content["annotations"], "id", instances, "annotation")
    for ref in chosen:
        photo = photos[ref["image_id"]]
        shared = {"image": photo["file_name"], "box": corners(*targets[ref["ann_id"]]["bbox"]), "split": ref["split"]}
        shared |= {"width": photo["width"], "height": photo["height"], "coco_id": photo["id"]}
        yield from ({"id": sentence["sent_id"], "text": sentence["sent"]} | shared for sentence in ref["sentences"])


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("refs", type=Path)
    parser.add_argument("instances", type=Path)
    parser.add_argument("--split", help="train, val, testA, testB or test")
    parser.add_argument("--boxes", action="store_true", help="write each photo's annotated boxes")
    parser.add_argument("--detections", type=Path, help="write the boxes of MAttNet's res101_…_dets.json")
    convert(parser, rows)
