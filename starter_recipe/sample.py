"""All that the starter learns from: the `train` photos of the COCO sample, with their captions, questions and boxes."""

import json
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from modeling_uniter.sentences.layout import Thing
from modeling_uniter.tasks.scoring import normalise_answer

ENCODED_CAPTIONS = 2  # of each photo go through the text tower, which takes most of the time otherwise
# boxes.jsonl has some of PASCAL's names.
RENAMED = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}


class Question(NamedTuple):
    photo: str
    text: str
    answers: list[str]


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


class Sample:
    """`held_out` are training photos to leave out too, for choosing settings."""

    def __init__(self, folder: Path, held_out: Collection[str] = ()) -> None:
        rows = (row for row in read_rows(folder / "images.jsonl") if row["split"] == "train")
        self.folder, self.records = folder, {row["image_id"]: row for row in rows if row["file_name"] not in held_out}
        self.photos = [row["file_name"] for row in self.records.values()]

    def _rows(self, name: str) -> list[tuple[str, dict]]:
        rows = read_rows(self.folder / name)
        return [(self.records[row["image_id"]]["file_name"], row) for row in rows if row["image_id"] in self.records]

    @cached_property
    def captions(self) -> dict[str, list[str]]:
        captions = defaultdict(list)
        for row in json.loads((self.folder / "captions.json").read_text(encoding="utf-8"))["annotations"]:
            if row["image_id"] in self.records:
                captions[self.records[row["image_id"]]["file_name"]].append(row["caption"].strip())
        return dict(captions)

    @cached_property
    def questions(self) -> list[Question]:
        """The files share questions; the last one's answers count."""
        files = {"vqa_v2_one_answer": "answer", "vqa_v1": "answer", "vqa_v2_ten_answers": "answers"}
        found = {}
        for name, column in (files | {"aokvqa": "direct_answers"}).items():
            for photo, row in self._rows(f"{name}.jsonl"):
                cells = row[column] if isinstance(row[column], list) else [row[column]]
                answers = [normalise_answer(cell if isinstance(cell, str) else cell["answer"]) for cell in cells]
                found[photo, row["question"].lower()] = Question(photo, row["question"], list(filter(None, answers)))
        return [question for question in found.values() if question.answers]

    @cached_property
    def annotated(self) -> dict[str, tuple[Thing, ...]]:
        things = {}
        for photo, row in self._rows("boxes.jsonl"):
            width, height = (self.records[row["image_id"]][f"original_{side}"] for side in ("width", "height"))
            things[photo] = tuple(
                Thing(RENAMED.get(name, name), (x1 / width, y1 / height, x2 / width, y2 / height))
                for name, (x1, y1, x2, y2) in zip(row["names"], row["boxes_xyxy"], strict=True)
            )
        return things
