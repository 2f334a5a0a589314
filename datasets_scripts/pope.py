"""POPE to a table for `vqa`. The end of each file's name, such as `random`, becomes the `kind` of its rows.

python pope.py output/coco/coco_pope_*.json --output pope.jsonl
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from conversion import argument_parser, convert
from layouts import Reader, Row

QUESTION = {"question_id": int, "image": str, "text": str, "label": Literal["yes", "no"]}


def rows(read: Reader, files: list[Path]) -> Iterator[Row]:
    for file in files:
        kind = file.name.partition(".")[0].rpartition("_")[2]
        for asked in read.json_lines(file, QUESTION):
            row = {"id": f"{kind}-{asked['question_id']}", "image": asked["image"], "text": asked["text"]}
            yield row | {"answers": [asked["label"]], "kind": kind}


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    convert(parser, rows)
