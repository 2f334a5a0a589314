"""What the converters share: reading lines, and writing a table whole or not at all."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from modeling_uniter.data.photos import open_photos
from modeling_uniter.runtime.errors import UserError
from modeling_uniter.runtime.files import read_json, replacing, require_other_file

Row = dict[str, Any]


def text_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The non-empty lines, with their numbers."""
    with path.open(encoding="utf-8-sig") as stream:
        yield from ((number, line.rstrip("\n")) for number, line in enumerate(stream, 1) if line.strip())


def json_lines(path: Path) -> Iterator[Row]:
    for number, line in text_lines(path):
        try:
            yield json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(f"{path}, row {number}: invalid JSON ({error.msg}).") from error


def corners(x: float, y: float, width: float, height: float) -> list[float]:
    return [x, y, round(x + width, 3), round(y + height, 3)]


def clipped(box: list[float], photo: Row) -> list[float]:
    return [min(max(value, 0), limit) for value, limit in zip(box, [photo["width"], photo["height"]] * 2, strict=True)]


def photo_records(image_data: Path) -> dict[int, Row]:
    """Visual Genome's, by their ids."""
    return {photo.get("image_id", photo.get("id")): photo for photo in read_json(image_data)}


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", required=True, type=Path, help="the JSON Lines table to write")
    parser.add_argument("--prefix", default="", help="put before every image key, such as val2014/")
    parser.add_argument("--images", nargs="+", help="folders or tar archives; rows whose photo they lack are left out")
    return parser


def convert(parser: argparse.ArgumentParser, rows: Callable[..., Iterable[Row]]) -> None:
    """Call `rows` with the command's own arguments and write what it yields."""
    options = vars(parser.parse_args())
    output, prefix, images = options.pop("output"), options.pop("prefix"), options.pop("images")
    counts = {"rows": 0, "without_text": 0, "without_photo": 0}
    try:
        require_other_file(output, options.values())
        with open_photos(images) if images else nullcontext() as present, replacing(output) as stream:
            for row in rows(**options):
                keys = [prefix + key for key in row.get("images") or [row["image"]]]
                row |= {"images": keys} if "images" in row else {"image": keys[0]}
                if isinstance(row.get("text"), str):
                    row["text"] = row["text"].strip()
                if row.get("text") == "":
                    counts["without_text"] += 1
                elif present is not None and not all(key in present for key in keys):
                    counts["without_photo"] += 1
                else:
                    stream.write(json.dumps({name: value for name, value in row.items() if value is not None}) + "\n")
                    counts["rows"] += 1
            if not counts["rows"]:
                raise UserError("No rows were found. Check the input files, the split and the photos' names.")
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        record = sum(counts.values()) + 1
        sys.exit(f"{parser.prog}: error: record {record} is not in the published layout ({error!r}). See --help.")
    except (ValueError, OSError) as error:
        sys.exit(f"{parser.prog}: error: {error}")
    print(json.dumps({"output": str(output)} | counts))
