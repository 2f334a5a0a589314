"""The COCO sample, and COCO's annotations without photos, as plain tables. No `val` photo has a row in any."""

import gzip
import json
import tarfile
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from modeling_uniter.data.tables import merge_spellings
from modeling_uniter.tasks.vqa import normalise_answer

Row = dict[str, Any]

HELD_OUT = 8  # of the `train` photos, one in so many is held out, to choose settings and weights on
ANSWERS = 2000
# Some of the files have PASCAL's names.
RENAMED = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


def write_tables(data: Path, folder: Path, most_rows: int | None = None) -> None:
    """Into `photos/`, `held_out/` and `boxes/`, the last of which has no pixels. `most_rows` makes a trial."""

    def read(name: str, most: int | None = most_rows) -> Iterator[Row]:
        with (gzip.open if name.endswith(".gz") else open)(data / name, "rt", encoding="utf-8") as lines:
            yield from map(json.loads, islice(lines, most))

    def write(name: str, rows: Iterable[Row]) -> None:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")

    drawn = {row["image_id"]: row for row in read("without_photos/boxes.jsonl.gz", None)}
    wanted_boxes = set(islice(drawn, most_rows))  # in a trial, also those of each photo that a row names

    def in_pixels(box: list[float], row: Row) -> list[float]:
        sides = [drawn[row["image_id"]][side] for side in ("width", "height")] * 2
        return [round(edge * side, 1) for edge, side in zip(box, sides, strict=True)]

    def without_photos(*names: str) -> Iterator[tuple[Row, Row]]:
        for row in (row for name in names for row in read(f"without_photos/{name}.jsonl.gz")):
            if row["image_id"] in drawn:
                wanted_boxes.add(row["image_id"])
                yield {"image": f"coco-{row['image_id']}"}, row

    questions = _questions(without_photos("vqa_v1", "vqa_v2", "okvqa"))
    answers = merge_spellings(answer for row in questions for answer in set(row["answers"]))
    (folder / "boxes").mkdir(parents=True, exist_ok=True)
    (folder / "boxes/answers.json").write_text(json.dumps([answer for answer, _ in answers.most_common(ANSWERS)]))
    write("boxes/questions.jsonl", questions)
    write("boxes/captions.jsonl", (own | {"text": row["captions"]} for own, row in without_photos("captions")))
    statements = (own | {"text": row["caption"], "is_true": bool(row["label"])} for own, row in without_photos("vsr"))
    write("boxes/statements.jsonl", statements)
    phrases = without_photos("refcoco_train", "refcocog_valtest")
    write("boxes/phrases.jsonl", (own | {"text": r["expression"], "box": in_pixels(r["box"], r)} for own, r in phrases))
    boxes = (
        _named(f"coco-{key}", row["width"], row["height"], [in_pixels(box, row) for box in row["boxes"]], row["names"])
        for key, row in drawn.items()
        if key in wanted_boxes
    )
    write("boxes/boxes.jsonl", boxes)

    captions = json.loads((data / "coco/captions.json").read_text(encoding="utf-8"))["annotations"]
    asked = [
        row
        for name in ("vqa_v2_one_answer", "vqa_v1", "vqa_v2_ten_answers")
        for row in read(f"coco/{name}.jsonl", None)
    ]
    asked += [row | {"answers": row["direct_answers"]} for row in read("coco/aokvqa.jsonl", None)]
    for part in ("photos", "held_out"):
        trained = (row for row in read("coco/images.jsonl") if row["split"] == "train")
        photos = {r["image_id"]: r for r in trained if _is_held_out(r["image_id"]) == (part != "photos")}

        def of_photos(rows: Iterable[Row], photos: dict[int, Row] = photos) -> Iterator[tuple[Row, Row]]:
            return (({"image": photos[r["image_id"]]["file_name"]}, r) for r in rows if r["image_id"] in photos)

        write(f"{part}/captions.jsonl", (own | {"text": row["caption"].strip()} for own, row in of_photos(captions)))
        write(f"{part}/questions.jsonl", _questions(of_photos(asked)))
        write(
            f"{part}/boxes.jsonl",
            (_scaled(row, photos[row["image_id"]]) for _, row in of_photos(read("coco/boxes.jsonl", None))),
        )
        wanted = {photo["file_name"] for photo in photos.values()}
        for archive in (data / "coco").glob("images-*.tar"):
            with tarfile.open(archive) as tar:
                tar.extractall(folder / part / "images", [one for one in tar if one.name in wanted], filter="data")


def _is_held_out(image_id: int) -> bool:
    return zlib.crc32(str(image_id).encode()) % HELD_OUT == 0


def _named(image: str, width: int, height: int, boxes: list[list[float]], names: list[str]) -> Row:
    names = [RENAMED.get(name, name) for name in names]
    return {"image": image, "width": width, "height": height, "boxes": boxes, "names": names}


def _scaled(row: Row, photo: Row) -> Row:
    scales = [photo[side] / photo[f"original_{side}"] for side in ("width", "height")] * 2
    boxes = [[round(edge * scale, 1) for edge, scale in zip(box, scales, strict=True)] for box in row["boxes_xyxy"]]
    return _named(photo["file_name"], photo["width"], photo["height"], boxes, row["names"])


def _questions(rows: Iterable[tuple[Row, Row]]) -> list[Row]:
    """The files share questions; the last one's answers count."""
    found = {}
    for own, row in rows:
        given = (one if isinstance(one, str) else one["answer"] for one in row.get("answers") or [row["answer"]])
        if answers := list(filter(None, map(normalise_answer, given))):
            found[own["image"], row["question"].lower()] = own | {"text": row["question"], "answers": answers}
    return list(found.values())
