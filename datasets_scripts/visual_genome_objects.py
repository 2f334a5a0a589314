"""Visual Genome's objects to a table for the `objects` probe, with a `split` of train and test.

    python visual_genome_objects.py objects.json image_data.json --aliases object_alias.txt --output objects.jsonl

The classes are VG150's (Xu et al., 2017): 150 names and the background, which labels no box. So are the filters.
"""

import string
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import torch
from conversion import argument_parser, clipped, convert, corners
from layouts import Reader, Row, is_json
from torchvision.ops import box_iou

from modeling_uniter.data.table_files import delimited_rows

CLASSES = frozenset(
    """
    airplane animal arm bag banana basket beach bear bed bench bike bird board boat book boot bottle bowl box boy
    branch building bus cabinet cap car cat chair child clock coat counter cow cup curtain desk dog door drawer ear
    elephant engine eye face fence finger flag flower food fork fruit giraffe girl glass glove guy hair hand handle
    hat head helmet hill horse house jacket jean kid kite lady lamp laptop leaf leg letter light logo man men
    motorcycle mountain mouth neck nose number orange pant paper paw people person phone pillow pizza plane plant
    plate player pole post pot racket railing rock roof room screen seat sheep shelf shirt shoe short sidewalk sign
    sink skateboard ski skier sneaker snow sock stand street surfboard table tail tie tile tire toilet towel tower
    track train tree truck trunk umbrella vase vegetable vehicle wave wheel window windshield wing wire woman zebra
    """.split()  # noqa: SIM905
)
LAYOUT = [{"image_id": int, "objects": [{"object_id": int, "names": [str]} | dict.fromkeys("xywh", float)]}]
CORRUPT_PHOTOS = {1592, 1722, 4616, 4617}
TRAIN_SHARE, SMALLEST_SHARE, DUPLICATE_IOU = 0.7, 0.002, 0.9
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def read_aliases(read: Reader, path: Path) -> dict[str, str]:
    if is_json(path):
        return read.json(path, dict[str, str])
    lines = ([name.strip() for name in cells] for _, cells in delimited_rows(path, ",", read.encoding))
    return {
        name: min(CLASSES & set(names), key=names.index)
        for names in lines
        if CLASSES & set(names)
        for name in names
        if name not in CLASSES
    }


def rows(read: Reader, objects: Path, image_data: Path, aliases: Path | None) -> Iterator[Row]:
    photos, other_names = read.visual_genome_photos(image_data), read_aliases(read, aliases) if aliases else {}
    entries = [entry for entry in read.json(objects, LAYOUT) if entry["image_id"] not in CORRUPT_PHOTOS]

    def classes_of(record: Row) -> list[str]:
        names = (name.lower().translate(_NO_PUNCTUATION).strip() for name in record["names"])
        return [name for name in (other_names.get(name, name) for name in names) if name in CLASSES]

    counts = Counter(name for entry in entries for record in entry["objects"] for name in classes_of(record))
    for place, entry in enumerate(entries):
        photo, kept = photos[entry["image_id"]], []
        for record in filter(classes_of, entry["objects"]):
            x1, y1, x2, y2 = box = clipped(corners(*(record[name] for name in "xywh")), photo)
            if min(x2 - x1, y2 - y1) > 0 and (x2 - x1) * (y2 - y1) > SMALLEST_SHARE * photo["width"] * photo["height"]:
                kept.append(
                    {"id": record["object_id"], "box": box, "label": max(classes_of(record), key=counts.__getitem__)}
                )
        boxes = torch.tensor([row["box"] for row in kept]).view(-1, 4)
        overlaps = (box_iou(boxes, boxes) > DUPLICATE_IOU).tolist()
        split = "train" if place < TRAIN_SHARE * len(entries) else "test"
        for number, row in enumerate(kept):
            if not any(overlaps[number][other] and kept[other]["label"] == row["label"] for other in range(number)):
                yield {"image": f"{entry['image_id']}.jpg"} | row | {"split": split}


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("objects", type=Path)
    parser.add_argument("image_data", type=Path)
    parser.add_argument("--aliases", type=Path, help="Visual Genome's object_alias.txt, or JSON from alias to class")
    convert(parser, rows)
