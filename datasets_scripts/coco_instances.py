"""COCO's instances to a table for the `instances`, `parts` and `objects` probes.

python coco_instances.py instances_val2017.json --output val.jsonl
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from conversion import Row, argument_parser, convert, corners

from modeling_uniter.runtime.files import read_json


def rows(annotations: Path, without_empty: bool = False) -> Iterator[Row]:
    content, of_photo = read_json(annotations), defaultdict(list)
    names = {category["id"]: category["name"] for category in content["categories"]}
    for record in content["annotations"]:
        box = corners(*record["bbox"]) if record.get("bbox") else None
        shape = {"box": box, "mask": record["segmentation"], "crowd": bool(record.get("iscrowd"))}
        of_photo[record["image_id"]].append({"label": names[record["category_id"]]} | shape)
    for photo in content["images"]:
        for row in of_photo[photo["id"]] or ([] if without_empty else [{}]):  # false detections count there too
            yield {"image": photo["file_name"]} | row


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("annotations", type=Path)
    parser.add_argument("--without-empty", action="store_true", help="for `objects`: no row for a photo without any")
    convert(parser, rows)
