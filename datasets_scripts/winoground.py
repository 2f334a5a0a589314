"""Winoground, or a set in its layout, to a table for `foils`: each photo with its own caption and the other.

python winoground.py examples.jsonl --output winoground.jsonl

`accuracy` then counts photos. Winoground's text score is the share of `pair`s whose two rows are both right.
"""

from collections.abc import Iterator
from pathlib import Path

from conversion import argument_parser, convert
from layouts import Reader, Row

EXAMPLE = {"id": int | str} | dict.fromkeys(("image_0", "image_1", "caption_0", "caption_1"), str)


def rows(read: Reader, annotations: Path) -> Iterator[Row]:
    for example in read.json_lines(annotations, EXAMPLE):
        for own, other in ((0, 1), (1, 0)):
            photo = example[f"image_{own}"]
            yield {
                "id": f"{example['id']}-{own}",
                "image": photo if Path(photo).suffix else f"{photo}.png",
                "text": example[f"caption_{own}"],
                "foil": example[f"caption_{other}"],
                "pair": example["id"],
                "kind": example.get("collapsed_tag"),
            }


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("annotations", type=Path)
    convert(parser, rows)
