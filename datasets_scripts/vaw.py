"""VAW's attributes to a table for the `attributes` probe, and its eight groups to a file for `--groups`.

    python vaw.py train_part1.json train_part2.json --output train.jsonl --types vaw/data --groups groups.json

The photos are Visual Genome's. With --image-data, boxes are clipped to them.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from conversion import argument_parser, clipped, convert, corners
from layouts import BOX, Reader, Row
from pydantic import Field

from modeling_uniter.runtime.errors import UserError
from modeling_uniter.runtime.files import OwnedFile, json_text

ATTRIBUTES = {"positive_attributes": [str], "negative_attributes": [str]}
PHOTO_ID = int | Annotated[str, Field(pattern="^[0-9]+$")]
LAYOUT = [{"image_id": PHOTO_ID, "instance_id": str | int, "instance_bbox": BOX} | ATTRIBUTES]


def attribute_groups(read: Reader, folder: Path) -> dict[str, list[str]]:
    """An attribute goes by the first type that lists it."""
    index = read.json(folder / "attribute_index.json", dict[str, int])
    types, parents = (
        read.json(folder / f"attribute_{name}.json", dict[str, list[str]]) for name in ("types", "parent_types")
    )
    groups: dict[str, list[str]] = {group: [] for group in parents}
    for attribute in index:
        kind = next((kind for kind, members in types.items() if attribute in members), None)
        group = next((group for group, kinds in parents.items() if kind in kinds), "other")
        groups.setdefault(group, []).append(attribute)
    return groups


def rows(
    read: Reader, annotations: list[Path], image_data: Path | None, types: Path | None, groups: OwnedFile | None
) -> Iterator[Row]:
    if (types is None) != (groups is None):
        raise UserError("--types and --groups go together.")
    members = attribute_groups(read, types) if types else {}
    known = {name for group in members.values() for name in group}
    photos = read.visual_genome_photos(image_data) if image_data else None
    for record in (record for file in annotations for record in read.json(file, LAYOUT)):
        box, photo = corners(*record["instance_bbox"]), int(record["image_id"])
        row = {
            "id": record["instance_id"],
            "image": f"{photo}.jpg",
            "box": clipped(box, photos[photo]) if photos else box,
        }
        for column in ATTRIBUTES:
            row[column] = [name for name in record[column] if name in known or not known]
        yield row
    if groups:
        with groups.draft() as draft:
            draft.write_text(json_text(members), "utf-8")


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("annotations", type=Path, nargs="+")
    parser.add_argument("--image-data", type=Path, help="Visual Genome's image_data.json")
    parser.add_argument("--types", type=Path, help="the folder of attribute_index.json and the two files of types")
    parser.add_argument("--groups", type=Path, help="the JSON file to write")
    convert(parser, rows, other_output="groups")
