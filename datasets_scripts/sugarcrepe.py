"""SugarCrepe to a table for `foils`. Each file's name becomes the `kind` of its rows.

python sugarcrepe.py data/*.json --output sugarcrepe.jsonl
"""

from collections.abc import Iterator
from pathlib import Path

from conversion import argument_parser, convert
from layouts import Reader, Row

PAIR = {"filename": str, "caption": str, "negative_caption": str}


def rows(read: Reader, files: list[Path]) -> Iterator[Row]:
    for file in files:
        kind = file.name.partition(".")[0]
        for key, pair in read.json_by_id(file, PAIR):
            texts = {"text": pair["caption"], "foil": pair["negative_caption"]}
            yield {"id": f"{kind}-{key}", "image": pair["filename"], **texts, "kind": kind}


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    convert(parser, rows)
