"""VCR to a table for `vcr` and `vcr-pretrain`.

    python vcr.py val.jsonl --metadata vcr1images --output vcr_val.jsonl

With --metadata, rows also get the annotated `boxes`, so the table serves `uniter extract --boxes` as well.
"""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from conversion import argument_parser, convert
from layouts import Reader, Row

LAYOUT = {"annot_id": str, "img_fn": str, "objects": [str], "question": list}
LAYOUT |= {"answer_choices": [list], "rationale_choices": [list]}


def rows(read: Reader, annotations: Path, metadata: Path | None) -> Iterator[Row]:
    @lru_cache(maxsize=16)
    def annotated_boxes(path: Path) -> list[list[float]]:
        return [[round(value, 2) for value in box[:4]] for box in read.json(path, {"boxes": [[float]]})["boxes"]]

    for record in read.json_lines(annotations, LAYOUT | ({"metadata_fn": str} if metadata else {})):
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
