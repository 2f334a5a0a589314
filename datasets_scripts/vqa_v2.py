"""VQA v2 to a table for `vqa`.

    python vqa_v2.py v2_OpenEnded_mscoco_val2014_questions.json v2_mscoco_val2014_annotations.json --output val.jsonl

Leave out the annotations for a test set.
"""

from collections.abc import Iterator
from pathlib import Path

from conversion import argument_parser, convert
from layouts import ById, Reader, Row

QUESTIONS = {"questions": [{"question_id": int, "image_id": int, "question": str}]}
ANNOTATIONS = {"annotations": [{"question_id": int, "answers": [{"answer": str}]}]}


def rows(read: Reader, questions: Path, annotations: Path | None, subset: str | None) -> Iterator[Row]:
    content = read.json(questions, QUESTIONS)
    subset = str(subset or content.get("data_subtype") or "").replace("test-dev", "test")  # they share their photos
    stem = f"COCO_{subset}_" if subset.endswith(("2014", "2015")) else ""
    answers = None
    if annotations:
        answers = ById(read.json(annotations, ANNOTATIONS)["annotations"], "question_id", annotations, "question")
    for question in content["questions"]:
        identifier, image_id = question["question_id"], question["image_id"]
        row = {"id": identifier, "image": f"{stem}{image_id:012d}.jpg", "text": question["question"]}
        if answers is not None:
            row["answers"] = [answer["answer"] for answer in answers[identifier]["answers"]]
            row["answer_type"] = answers[identifier].get("answer_type")
        yield row | {"coco_id": image_id}


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("annotations", type=Path, nargs="?")
    parser.add_argument("--subset", help="such as val2014, or 2017 for COCO 2017's names; by default the file's own")
    convert(parser, rows)
