"""GQA's questions to a table for `vqa`. A test set has no answers.

python gqa.py val_balanced_questions.json --output val.jsonl
"""

from collections.abc import Iterator
from pathlib import Path

from conversion import argument_parser, convert
from layouts import Reader, Row

QUESTION = {"imageId": str, "question": str}


def rows(read: Reader, files: list[Path]) -> Iterator[Row]:
    for file in files:
        for key, asked in read.json_by_id(file, QUESTION):
            row = {"id": key, "image": f"{asked['imageId']}.jpg", "text": asked["question"]}
            kind = asked["types"].get("structural") if isinstance(asked.get("types"), dict) else None
            yield row | {"answers": [asked["answer"]] if "answer" in asked else None, "answer_type": kind}


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    convert(parser, rows)
