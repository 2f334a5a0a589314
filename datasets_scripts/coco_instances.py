"""COCO's instances to a table for the `instances`, `parts` and `objects` probes.

python coco_instances.py instances_val2017.json --output val.jsonl
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from conversion import argument_parser, convert, corners
from layouts import BOX, ById, Reader, Row, checker

LAYOUT = {
    "images": [{"id": int, "file_name": str}],
    "categories": [{"id": int, "name": str}],
    "annotations": [{"image_id": int, "category_id": int, "segmentation": list | dict}],
}


def rows(read: Reader, annotations: Path, without_empty: bool = False) -> Iterator[Row]:
    content, of_photo = read.json(annotations, LAYOUT), defaultdict(list)
    categories, checked_box = ById(content["categories"], "id", annotations, "category"), checker(BOX)
    for record in content["annotations"]:
        box = corners(*checked_box(record["bbox"], f"A box of {annotations}")) if record.get("bbox") else None
        shape = {"box": box, "mask": record["segmentation"], "crowd": bool(record.get("iscrowd"))}
        of_photo[record["image_id"]].append({"label": categories[record["category_id"]]["name"]} | shape)
    for photo in content["images"]:
        for row in of_photo[photo["id"]] or ([] if without_empty else [{}]):  # false detections count there too
            yield {"image": photo["file_name"]} | row


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("annotations", type=Path)
    parser.add_argument("--without-empty", action="store_true", help="for `objects`: no row for a photo without any")
    convert(parser, rows)
