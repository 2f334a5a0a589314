"""VQA v2 to a table for `vqa`.

    python vqa_v2.py v2_OpenEnded_mscoco_val2014_questions.json v2_mscoco_val2014_annotations.json --output val.jsonl

Leave out the annotations for a test set.
"""

from collections.abc import Iterator
from pathlib import Path

from conversion import Row, argument_parser, convert

from modeling_uniter.runtime.errors import UserError
from modeling_uniter.runtime.files import read_json


def rows(questions: Path, annotations: Path | None, subset: str | None) -> Iterator[Row]:
    content = read_json(questions)
    subset = (subset or content.get("data_subtype") or "").replace("test-dev", "test")  # they share their photos
    stem = f"COCO_{subset}_" if subset.endswith(("2014", "2015")) else ""
    answers = {entry["question_id"]: entry for entry in read_json(annotations)["annotations"]} if annotations else None
    for question in content["questions"]:
        identifier, image_id = question["question_id"], question["image_id"]
        row = {"id": identifier, "image": f"{stem}{image_id:012d}.jpg", "text": question["question"]}
        if answers is not None:
            if identifier not in answers:
                raise UserError(f"{annotations} has no question {identifier}. Give the two files of one split.")
            row["answers"] = [answer["answer"] for answer in answers[identifier]["answers"]]
            row["answer_type"] = answers[identifier].get("answer_type")
        yield row | {"coco_id": image_id}


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("annotations", type=Path, nargs="?")
    parser.add_argument("--subset", help="such as val2014, or 2017 for COCO 2017's names; by default the file's own")
    convert(parser, rows)
