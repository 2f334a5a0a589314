"""What the converters share: their options, and writing a table whole or not at all."""

import argparse
import json
import sys
from collections.abc import Callable, Collection, Iterable
from contextlib import nullcontext
from pathlib import Path

from layouts import Reader, Row

from modeling_uniter.data.photos import open_photos
from modeling_uniter.runtime.errors import MISTAKES, UserError
from modeling_uniter.runtime.files import OwnedFile

OWNER = "converter"


def corners(x: float, y: float, width: float, height: float) -> list[float]:
    return [x, y, round(x + width, 3), round(y + height, 3)]


def clipped(box: list[float], photo: Row) -> list[float]:
    return [min(max(value, 0), limit) for value, limit in zip(box, [photo["width"], photo["height"]] * 2, strict=True)]


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", required=True, type=Path, help="the JSON Lines table to write")
    parser.add_argument("--prefix", default="", help="put before every image key, such as val2014/")
    parser.add_argument("--images", nargs="+", help="folders or archives; rows whose photo they lack are left out")
    parser.add_argument("--encoding", help="of the input files, such as cp1252 or utf-16; default: UTF-8")
    return parser


def convert(parser: argparse.ArgumentParser, rows: Callable[..., Iterable[Row]], other_output: str = "") -> None:
    """Write what `rows` yields, given a `Reader` and the script's own options. `other_output` names one of those."""
    options = vars(parser.parse_args())
    output, prefix, images, encoding = map(options.pop, ("output", "prefix", "images", "encoding"))
    other = options.pop(other_output, None)
    given = [path for value in options.values() for path in (value if isinstance(value, list) else [value])]
    files = [path for path in given if isinstance(path, Path) and path.is_file()]
    try:
        table = OwnedFile(output, OWNER, files)
        if other and other.resolve() == output.resolve():
            raise UserError(f"--output and --{other_output} are both {output}. Give each its own name.")
        if other_output:
            options[other_output] = other and OwnedFile(other, OWNER, files)
        with open_photos(images) if images else nullcontext() as photos, table.draft() as draft:
            names = photos and {key.removeprefix(prefix) for key in photos if key.startswith(prefix)}
            counts = _write(rows(Reader(encoding, names), **options), draft, prefix, names)
    except MISTAKES as error:
        sys.exit(f"{parser.prog}: error: {error}")
    print(json.dumps({"output": str(output)} | counts, ensure_ascii=False))


def _write(rows: Iterable[Row], path: Path, prefix: str, photos: Collection[str] | None) -> dict[str, int]:
    counts = {"rows": 0, "without_text": 0, "without_photo": 0}
    with path.open("w", encoding="utf-8", newline="") as stream:
        for row in rows:
            names = row.get("images") or [row["image"]]
            row |= {"images": [prefix + name for name in names]} if "images" in row else {"image": prefix + names[0]}
            if isinstance(row.get("text"), str):
                row["text"] = row["text"].strip()
            if row.get("text") == "":
                counts["without_text"] += 1
            elif photos is not None and not all(name in photos for name in names):
                counts["without_photo"] += 1
            else:
                stream.write(json.dumps({name: value for name, value in row.items() if value is not None}) + "\n")
                counts["rows"] += 1
    if not counts["rows"]:
        raise UserError("No rows were found. Check the input files, the split and the photos' names.")
    return counts
