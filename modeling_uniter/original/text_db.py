"""The original's text databases as rows of our tables, with their token ids."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from ..model.classification_heads import ENTAILMENT_LABELS
from ..runtime.errors import UserError
from ..runtime.extras import extra_module
from ..runtime.files import PathLike, read_json
from ..runtime.identity import digest, file_digest
from .databases import DATA_FILE, open_environment, read_value

Row = dict[str, Any]

INSPECTED_RECORDS = 1000
ROWS_PER_VISIT = 10_000
_IDS, _TEXT, _NUMBER = pa.list_(pa.int32()), pa.string(), pa.int64()
_SHARED = {"id": _TEXT, "input_ids": _IDS, "tokenizer": _TEXT}
_COLUMNS: dict[str, dict[str, pa.DataType]] = {
    "pretrain": {"image": _TEXT},
    "vqa": {"image": _TEXT, "answer_scores": _TEXT},
    "entailment": {"image": _TEXT, "label": _TEXT},
    "nlvr2": {"images": pa.list_(_TEXT), "label": _NUMBER},
    "vcr": {"image": _TEXT, "extra_image": _TEXT, "label": _NUMBER, "rationale_label": _NUMBER}
    | {"choice_ids": pa.list_(_IDS), "rationale_ids": pa.list_(_IDS)},
    "referring": {
        "image": _TEXT,
        "extra_image": _TEXT,
        "box": pa.list_(pa.float64()),
        "width": _NUMBER,
        "height": _NUMBER,
    },
}


def is_text_database(path: object) -> bool:
    return isinstance(path, str | Path) and all(Path(path, name).is_file() for name in (DATA_FILE, "meta.json"))


class TextDatabase:
    """Iterates over rows in the original's order.

    Args:
        task: Only needed where the records could be VQA's or entailment's, which are stored alike.
        answers: Gives the list that VQA's answer indices refer to, or None if there is none.
    """

    def __init__(
        self, path: PathLike, task: str | None = None, answers: Callable[[], Sequence[str] | None] = lambda: None
    ) -> None:
        self.path, self.table_name, self._wanted, self._find_answers = Path(path), str(path), task, answers
        meta = read_json(self.path / "meta.json")
        self.tokenizer = next((meta[name] for name in ("bert", "toker", "tokenizer") if meta.get(name)), None)

    @cached_property
    def ids(self) -> list[str]:
        if (self.path / "refs.json").exists():
            return [str(sentence) for ref in read_json(self.path / "refs.json") for sentence in ref["sent_ids"]]
        is_vcr = (self.path / "id2len_qa.json").exists()
        return list(read_json(self.path / ("id2len_qa.json" if is_vcr else "id2len.json")))

    @cached_property
    def task(self) -> str:
        """`pretrain` stands for any texts without targets."""
        records = [record for _, record in self._records(self.ids[:INSPECTED_RECORDS])]
        if not records:
            raise UserError(f"{self.path} is empty: it lists no examples.")
        if "input_ids_as" in records[0]:
            return "vcr"
        if "bbox" in records[0]:
            return "referring"
        if isinstance(records[0].get("img_fname"), list):
            return "nlvr2"
        if not (targets := [record["target"] for record in records if isinstance(record.get("target"), Mapping)]):
            return "pretrain"
        if self._wanted in ("vqa", "entailment"):
            return self._wanted
        one_of_three = [[index] for index in range(len(ENTAILMENT_LABELS))]
        return "entailment" if all(t["labels"] in one_of_three and t["scores"] == [1] for t in targets) else "vqa"

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(_SHARED | _COLUMNS[self.task])

    def digest(self) -> str:
        files = [self.path / DATA_FILE, *sorted(self.path.glob("*.json"))]
        return digest([(file.name, file_digest(file)) for file in files])

    def __iter__(self) -> Iterator[Row]:
        return self.rows(0, len(self.ids))

    def rows(self, start: int, stop: int) -> Iterator[Row]:
        task = self.task
        for key, record in self._records(self.ids[start:stop]):
            try:
                shared = {"id": key, "input_ids": record["input_ids"], "tokenizer": self.tokenizer}
                yield shared | getattr(self, f"_{task}_fields")(record)
            except (KeyError, IndexError, TypeError) as error:
                raise UserError(f"{self.path}, example {key}: it is not a record for {task} ({error!r}).") from error

    def _records(self, keys: Sequence[str]) -> Iterator[tuple[str, Row]]:
        frame, msgpack = extra_module("lz4.frame", "original"), extra_module("msgpack", "original")
        pending = iter(keys)
        while visit := list(islice(pending, ROWS_PER_VISIT)):
            environment = open_environment(self.path)
            contents = [read_value(environment, key) for key in visit]
            del environment
            for key, content in zip(visit, contents, strict=True):
                try:
                    yield key, dict(msgpack.unpackb(frame.decompress(content), strict_map_key=False))
                except (RuntimeError, ValueError, TypeError) as error:
                    raise UserError(
                        f"{self.path}, example {key}: it is missing or damaged. Copy the folder again."
                    ) from error

    def _pretrain_fields(self, record: Row) -> Row:
        return {"image": record["img_fname"]}

    def _vqa_fields(self, record: Row) -> Row:
        scores = None
        if (target := record.get("target")) is not None and self._answers is not None:
            if beyond := [index for index in target["labels"] if not 0 <= index < len(self._answers)]:
                raise UserError(
                    f"{self.path} refers to answer {beyond[0]}, but the answer list has {len(self._answers)}. "
                    f"Give the original's ans2label.json as --answers."
                )
            scores = json.dumps({self._answers[i]: s for i, s in zip(target["labels"], target["scores"], strict=True)})
        return {"image": record["img_fname"], "answer_scores": scores}

    @cached_property
    def _answers(self) -> Sequence[str] | None:
        if self._wanted in ("pretrain", "retrieval"):  # they read the questions alone
            return None
        if (answers := self._find_answers()) is None:
            raise UserError(
                f"{self.path} holds indices into VQA's answer list. Give that list with --answers: the original's "
                f"utils/ans2label.json, or the folder of a VQA run."
            )
        return answers

    def _entailment_fields(self, record: Row) -> Row:
        labels = (record.get("target") or {}).get("labels")
        return {"image": record["img_fname"], "label": ENTAILMENT_LABELS[labels[0]] if labels else None}

    def _nlvr2_fields(self, record: Row) -> Row:
        return {"images": record["img_fname"], "label": None if record.get("target") is None else int(record["target"])}

    def _vcr_fields(self, record: Row) -> Row:
        answer, rationale = (record.get(name) for name in ("qa_target", "qar_target"))
        return {
            "image": record["img_fname"][0],
            "extra_image": record["img_fname"][1],
            "choice_ids": record["input_ids_as"],
            "rationale_ids": record["input_ids_rs"],
            "label": None if answer == -1 else answer,
            "rationale_label": None if rationale == -1 else rationale,
        }

    def _referring_fields(self, record: Row) -> Row:
        image_id, (x, y, width, height) = int(record["image_id"]), record["bbox"]
        return {
            "image": f"visual_grounding_coco_gt_{image_id:012d}.npz",
            "extra_image": f"visual_grounding_det_coco_{image_id:012d}.npz",
            "box": [x, y, x + width, y + height],
        } | self._photo_sizes[image_id]

    @cached_property
    def _photo_sizes(self) -> dict[int, dict[str, int]]:
        photos = read_json(self.path / "images.json")
        return {photo["id"]: {side: photo[side] for side in ("width", "height")} for photo in photos}
