"""SNLI-VE (JSON Lines) or e-SNLI-VE (CSV) to a table for `entailment`.

python snli_ve.py snli_ve_dev.jsonl --output dev.jsonl
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from conversion import argument_parser, convert
from layouts import Reader, Row, checker

PHOTO_FIELDS = ("flickr30k_id", "flickr30kid", "flikr30kid")  # each spelling is in a published copy
LABEL = Literal["entailment", "neutral", "contradiction", "-", ""]
PAIR = {"id": str | int, "photo": str | int, "text": str, "label": LABEL}


def rows(read: Reader, annotations: Path) -> Iterator[Row]:
    checked = checker(PAIR)
    for number, record in read.table(annotations, ("pairid", "gold_label", *PHOTO_FIELDS)):
        pair = {
            "id": record.get("pairid"),
            "photo": next((record[name] for name in PHOTO_FIELDS if name in record), None),
            "text": record.get("hypothesis", record.get("sentence2")),
            "label": str(record.get("gold_label", "")).strip().lower(),
        }
        checked(pair, f"{annotations}, row {number}")
        if pair["label"] != "-":  # SNLI's annotators did not agree
            photo = str(pair.pop("photo")).strip().removesuffix(".jpg")
            yield pair | {"image": f"{photo}.jpg", "label": pair["label"] or None, "flickr_id": photo}


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("annotations", type=Path)
    convert(parser, rows)
