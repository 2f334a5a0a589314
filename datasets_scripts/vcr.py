"""VCR to a table for `vcr` and `vcr-pretrain`.

    python vcr.py val.jsonl --metadata vcr1images --output vcr_val.jsonl

With --metadata, rows also get the annotated `boxes`, so the table serves `uniter extract --boxes` as well.
"""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from conversion import Row, argument_parser, convert, json_lines

from modeling_uniter.runtime.files import read_json


@lru_cache(maxsize=16)
def annotated_boxes(path: Path) -> list[list[float]]:
    return [[round(value, 2) for value in box[:4]] for box in read_json(path)["boxes"]]


def rows(annotations: Path, metadata: Path | None) -> Iterator[Row]:
    for record in json_lines(annotations):
        yield {
            "id": record["annot_id"],
            "image": record["img_fn"],
            "text": record["question"],
            "choices": record["answer_choices"],
            "rationales": record["rationale_choices"],
            "label": record.get("answer_label"),
            "rationale_label": record.get("rationale_label"),
            "objects": record["objects"],
            "boxes": metadata and annotated_boxes(metadata / record["metadata_fn"]),
        }


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("annotations", type=Path)
    parser.add_argument("--metadata", type=Path, help="the folder that holds the photos' JSON files")
    convert(parser, rows)
