"""VAW's attributes to a table for the `attributes` probe, and its eight groups to a file for `--groups`.

    python vaw.py train_part1.json train_part2.json --output train.jsonl --types vaw/data --groups groups.json

The photos are Visual Genome's. With --image-data, boxes are clipped to them.
"""

from collections.abc import Iterator
from pathlib import Path

from conversion import Row, argument_parser, clipped, convert, corners, photo_records

from modeling_uniter.runtime.errors import UserError
from modeling_uniter.runtime.files import read_json, write_json


def attribute_groups(folder: Path) -> dict[str, list[str]]:
    """An attribute goes by the first type that lists it."""
    index, types, parents = (
        read_json(folder / f"attribute_{name}.json") for name in ("index", "types", "parent_types")
    )
    groups: dict[str, list[str]] = {group: [] for group in parents}
    for attribute in index:
        kind = next((kind for kind, members in types.items() if attribute in members), None)
        groups[next((group for group, kinds in parents.items() if kind in kinds), "other")].append(attribute)
    return groups


def rows(annotations: list[Path], image_data: Path | None, types: Path | None, groups: Path | None) -> Iterator[Row]:
    if (types is None) != (groups is None):
        raise UserError("--types and --groups go together.")
    members = attribute_groups(types) if types else {}
    known, photos = (
        {name for group in members.values() for name in group},
        photo_records(image_data) if image_data else {},
    )
    for record in (record for file in annotations for record in read_json(file)):
        box, photo = corners(*record["instance_bbox"]), int(record["image_id"])
        row = {
            "id": record["instance_id"],
            "image": f"{photo}.jpg",
            "box": clipped(box, photos[photo]) if photos else box,
        }
        for column in ("positive_attributes", "negative_attributes"):
            row[column] = [name for name in record[column] if name in known or not known]
        yield row
    if groups:
        write_json(groups, members)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("annotations", type=Path, nargs="+")
    parser.add_argument("--image-data", type=Path, help="Visual Genome's image_data.json")
    parser.add_argument("--types", type=Path, help="the folder of attribute_index.json and the two files of types")
    parser.add_argument("--groups", type=Path, help="the JSON file to write")
    convert(parser, rows)
