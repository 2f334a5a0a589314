"""Visual Genome's region descriptions to a table for `pretrain`.

    python visual_genome.py region_descriptions.json image_data.json --output vg.jsonl

As in the paper, a description is paired with the whole photo. Its box is kept, so the table also suits `referring`.
"""

from collections.abc import Iterator
from pathlib import Path

from conversion import argument_parser, clipped, convert, corners
from layouts import SIZE, Reader, Row

REGION = SIZE | {"region_id": int, "image_id": int, "phrase": str, "x": float, "y": float}


def rows(read: Reader, descriptions: Path, image_data: Path) -> Iterator[Row]:
    photos = read.visual_genome_photos(image_data)
    for entry in read.json(descriptions, [{"regions": [REGION]}]):
        for region in entry["regions"]:
            photo = photos[region["image_id"]]
            box = corners(region["x"], region["y"], max(region["width"], 0), max(region["height"], 0))
            yield {
                "id": region["region_id"],
                "image": f"{region['image_id']}.jpg",
                "text": region["phrase"],
                "box": clipped(box, photo),
            } | {name: photo.get(name) for name in ("width", "height", "coco_id", "flickr_id")}


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("descriptions", type=Path)
    parser.add_argument("image_data", type=Path)
    convert(parser, rows)
