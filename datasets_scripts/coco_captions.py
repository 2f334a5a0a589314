"""COCO captions to a table for `pretrain` and `retrieval`.

    python coco_captions.py captions_*2014.json --karpathy dataset_coco.json --output coco.jsonl

Karpathy's own dataset_coco.json also works as the only input.
"""

import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

from conversion import argument_parser, convert
from layouts import ById, Reader, Row, checker, is_json

from modeling_uniter.runtime.errors import UserError

PHOTO_SPLIT = {"cocoid": int, "split": str}
KARPATHY = {"images": [PHOTO_SPLIT | {"filename": str, "sentences": [{"sentid": int, "raw": str}]}]}
COCO = {"images": [{"id": int, "file_name": str}], "annotations": [{"id": int, "image_id": int, "caption": str}]}
LISTED_PHOTO = re.compile(r"\W*(?:.*?(?P<named>\d*)\.jpg\W*)?(?P<id>\d*)\W*")


def list_split(path: Path) -> str:
    if len(names := set(re.findall("restval|train|val|test", path.name.lower()))) != 1:
        raise UserError(f"The name of {path} must contain one of train, restval, val and test.")
    return names.pop()


def listed_splits(read: Reader, path: Path) -> dict[int, str]:
    """COCO ids to splits, from dataset_coco.json or from a list named like karpathy_val_images.txt."""
    if is_json(path):
        return {image["cocoid"]: image["split"] for image in read.json(path, {"images": [PHOTO_SPLIT]})["images"]}
    ids: list[int] = []
    for number, line in read.lines(path):
        match = LISTED_PHOTO.fullmatch(line)
        if match and len(found := {int(part) for part in match.groups() if part}) == 1:
            ids += found
        elif ids or ".jpg" in line:  # what comes before the first photo is a title
            raise UserError(f"{path}, row {number}: expected a photo's file name and its id. Download the list again.")
    if not ids:
        raise UserError(f"{path} lists no photos. Download it again.")
    return dict.fromkeys(ids, list_split(path))


def own_splits(read: Reader, path: Path) -> dict[str, str]:
    checked = checker({"file_name": str, "split": str})
    records = (checked(row, f"{path}, row {number}") for number, row in read.table(path, ["file_name", "split"]))
    return {PureWindowsPath(record["file_name"].strip()).name: record["split"].strip() for record in records}


def read_captions(read: Reader, path: Path) -> Iterator[Row]:
    content = read.json(path, dict)
    if "annotations" not in content:
        for image in checker(KARPATHY)(content, path)["images"]:
            photo = {"image": image["filename"], "coco_id": image["cocoid"], "split": image["split"]}
            yield from ({"id": sentence["sentid"], "text": sentence["raw"]} | photo for sentence in image["sentences"])
        return
    images = ById(checker(COCO)(content, path)["images"], "id", path, "photo")
    for caption in content["annotations"]:
        image = images[caption["image_id"]]
        photo = {"image": image["file_name"], "coco_id": image["id"], "url": image.get("flickr_url")}
        yield {"id": caption["id"], "text": caption["caption"]} | photo


def rows(
    read: Reader, captions: list[Path], karpathy: list[Path], splits: Path | None, split: str | None
) -> Iterator[Row]:
    by_id = {photo: name for path in karpathy for photo, name in listed_splits(read, path).items()}
    by_name = own_splits(read, splits) if splits else {}
    knows_held_out = any(map(is_json, karpathy)) or {"val", "test"} <= set(by_id.values())
    for row in (row for path in captions for row in read_captions(read, path)):
        found = by_name.get(row["image"]) or by_id.get(row["coco_id"]) or row.get("split")
        if karpathy and not found and not knows_held_out and split in (None, "train"):
            raise UserError(f"{row['image']} is on no list, and may be held out. Give both the val and the test list.")
        # Photos on no Karpathy list, and his `restval`, are training data, as in the paper.
        row["split"] = "train" if found == "restval" or (karpathy and not found) else found
        if split in (None, row["split"]):
            yield row


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("captions", nargs="+", type=Path)
    parser.add_argument("--karpathy", nargs="+", type=Path, default=[], help="fills the `split` column")
    parser.add_argument("--splits", type=Path, help="your own split: a table with `file_name` and `split`")
    parser.add_argument("--split", help="keep only this split")
    convert(parser, rows)
