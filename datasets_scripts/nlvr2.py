"""NLVR2 to a table for `nlvr2`.

    python nlvr2.py dev.json --output dev.jsonl

Training photos are in numbered folders, as published; give --flat if yours are in one.
"""

from collections.abc import Iterator
from pathlib import Path

from conversion import argument_parser, convert
from layouts import Reader, Row


def rows(read: Reader, annotations: Path, flat: bool) -> Iterator[Row]:
    for record in read.json_lines(annotations, {"identifier": str, "sentence": str}):
        folder = "" if flat or record.get("directory") is None else f"{record['directory']}/"
        pair = record["identifier"].rpartition("-")[0]
        yield {
            "id": record["identifier"],
            "images": [f"{folder}{pair}-img{side}.png" for side in (0, 1)],
            "text": record["sentence"],
            "label": record.get("label"),
            "url": [record[name] for name in ("left_url", "right_url") if name in record] or None,
        }


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("annotations", type=Path)
    parser.add_argument("--flat", action="store_true")
    convert(parser, rows)
