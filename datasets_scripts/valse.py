"""VALSE to a table for `foils`. Each file's name becomes the `kind` of its rows.

python valse.py data/*.json --output valse.jsonl

As its authors advise, a pair counts if at least two of its three annotators chose the caption alone.
"""

from collections.abc import Iterator
from pathlib import Path

from conversion import argument_parser, convert
from layouts import Reader, Row

PAIR = {"image_file": str, "caption": str, "foil": str, "mturk": {"caption": int}}
VOTES = 2


def rows(read: Reader, files: list[Path], unvalidated: bool) -> Iterator[Row]:
    for file in files:
        for key, pair in read.json_by_id(file, PAIR):
            if unvalidated or pair["mturk"]["caption"] >= VOTES:
                about = {"kind": file.name.partition(".")[0], "dataset": pair.get("dataset")}
                yield {"id": key, "image": pair["image_file"], "text": pair["caption"], "foil": pair["foil"]} | about


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--unvalidated", action="store_true", help="keep the other pairs too")
    convert(parser, rows)
