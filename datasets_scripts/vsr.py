"""Visual Spatial Reasoning to a table for `classification`, with the labels true and false.

python vsr.py test.jsonl --output test_table.jsonl
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from conversion import argument_parser, convert
from layouts import Reader, Row

STATEMENT = {"image": str, "caption": str, "label": Literal[0, 1]}


def rows(read: Reader, annotations: Path) -> Iterator[Row]:
    for statement in read.json_lines(annotations, STATEMENT):
        label = "true" if statement["label"] else "false"
        yield {
            "image": statement["image"],
            "text": statement["caption"],
            "label": label,
            "kind": statement.get("relation"),
        }


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("annotations", type=Path)
    convert(parser, rows)
