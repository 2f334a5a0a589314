"""SNLI-VE (JSON Lines) or e-SNLI-VE (CSV) to a table for `entailment`.

python snli_ve.py snli_ve_dev.jsonl --output dev.jsonl
"""

from collections.abc import Iterator
from pathlib import Path

from conversion import Row, argument_parser, convert

from modeling_uniter.data.table_files import plain_name, read_rows

PHOTO_FIELDS = ("flickr30k_id", "flickr30kid", "flikr30kid")  # each spelling is in a published copy


def rows(annotations: Path) -> Iterator[Row]:
    for _, written in read_rows(annotations, ("pairid", "gold_label", *PHOTO_FIELDS), None, None):
        record = {plain_name(name): value for name, value in written.items()}
        if record.get("gold_label") == "-":  # SNLI's annotators did not agree
            continue
        field = next((name for name in PHOTO_FIELDS if name in record), PHOTO_FIELDS[0])
        photo = str(record[field]).strip().removesuffix(".jpg")
        yield {
            "id": record["pairid"],
            "image": f"{photo}.jpg",
            "text": record["hypothesis" if "hypothesis" in record else "sentence2"],
            "label": record.get("gold_label"),
            "flickr_id": photo,
        }


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("annotations", type=Path)
    convert(parser, rows)
