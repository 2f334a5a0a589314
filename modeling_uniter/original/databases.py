"""The original's LMDB databases of texts and images, read in place, and its rule for how many regions to take."""

import io
import json
import logging
import re
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import torch
from pydantic import PositiveInt
from tqdm.auto import tqdm

from ..data.store import CATALOG_SCHEMA, RegionSource
from ..model.modeling_uniter import ENTAILMENT_LABELS
from ..processing.bottom_up import FEATURE_SIZE
from ..processing.regions import Regions, require_pixel_boxes
from ..runtime.errors import UserError, extra_module
from ..runtime.files import PathLike, digest, file_digest, read_json
from ..runtime.options import typed
from ..tasks.referring import UNKNOWN_SIZE

# The detector's weights stay unstated: the Hub's may not be the very ones that made the original's features.
UNITER_FEATURES: dict[str, object] = {"name": "bottom-up", "preset": "uniter"}
MOST_ANNOTATED_BOXES = 100
SELECTION_OPTIONS = ("conf_th", "min_bb", "max_bb", "num_bb")
_FIELDS = ("features", "norm_bb", "conf", "soft_labels")

Record = Mapping[str, np.ndarray]

logger = logging.getLogger(__name__)

# The lmdb package refuses to open an environment twice in one process.
_open_environments: weakref.WeakValueDictionary[Path, "Environment"] = weakref.WeakValueDictionary()

DATA_FILE = "data.mdb"
KEYS_PER_VISIT = 256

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

KEY_LIST = "__keys__"
UNSELECTED = "all"


@dataclass(frozen=True)
class Selection:
    """The leading boxes above `conf_th`, kept within `min_bb` and `max_bb`; with `conf_th` -1, the first `num_bb`."""

    conf_th: float = 0.2
    min_bb: PositiveInt = 10
    max_bb: PositiveInt = 100
    num_bb: PositiveInt = 36

    @classmethod
    def from_options(cls, options: Mapping[str, object]) -> "Selection | None":
        """None if the options say nothing about it."""
        given = [field for field in fields(cls) if options.get(field.name) is not None]
        stated = {field.name: typed(field.name, options[field.name], field.type) for field in given}
        return cls(**stated) if stated else None

    @property
    def name(self) -> str:
        """As in the names of the original's databases."""
        return f"numbb{self.num_bb}" if self.conf_th == -1 else f"th{self.conf_th}_max{self.max_bb}_min{self.min_bb}"

    def count(self, record: Record) -> int:
        stored = len(record["features"])
        if self.conf_th == -1 or "conf" not in record:
            return min(stored, self.num_bb if self.conf_th == -1 else self.max_bb)
        return min(stored, self.max_bb, max(self.min_bb, int((record["conf"] > self.conf_th).sum())))


def is_annotated(key: str) -> bool:
    return re.search(r"(^|/)(vcr|visual_grounding_coco)_gt_", key) is not None


def region_count(key: str, record: Record, selection: Selection | None) -> int:
    """Annotated boxes are all kept. Without a selection, so is every stored row."""
    if is_annotated(key):
        return min(len(record["features"]), MOST_ANNOTATED_BOXES)
    return len(record["features"]) if selection is None else selection.count(record)


def decode_record(content: bytes, where: str) -> Record:
    """From npz bytes or from msgpack. Only the four known arrays are read, and never through pickle."""
    try:
        if content.startswith(b"PK"):
            with np.load(io.BytesIO(content), allow_pickle=False) as archive:
                record = {name: archive[name] for name in _FIELDS if name in archive}
        else:
            packed = extra_module("msgpack", "original").unpackb(content, raw=True)
            record = {name: _array(packed[name.encode()]) for name in _FIELDS if name.encode() in packed}
        features, boxes = record["features"], record["norm_bb"]
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(
            f"{where} is damaged, or lacks the arrays `features` and `norm_bb` ({error!r:.100}). Copy it again."
        ) from error
    if features.ndim != 2 or not len(features) or boxes.shape not in ((len(features), 6), (len(features), 7)):
        raise UserError(
            f"{where} has features of shape {features.shape} and `norm_bb` of shape {boxes.shape}, not n×D and n×6."
        )
    require_pixel_boxes(boxes[:, :4].tolist(), UNKNOWN_SIZE, f"{where}, whose `norm_bb` takes the photo to be 1×1")
    return record


def _array(packed: Mapping[bytes, Any]) -> np.ndarray:
    return np.frombuffer(packed[b"data"], np.dtype(packed[b"type"].decode())).reshape(packed[b"shape"])


def features_origin(width: int) -> dict[str, object] | None:
    """Features of another width cannot be the bottom-up detector's."""
    return dict(UNITER_FEATURES) if width == FEATURE_SIZE else None


def record_regions(record: Record, count: int, class_probs: bool = True) -> Regions:
    """The original keeps no photo size, so boxes are shares of a 1×1 photo. It rounds everything to float16."""

    wanted = (name for name in record if class_probs or name != "soft_labels")
    leading = {name: torch.from_numpy(record[name][:count].astype(np.float16)) for name in wanted}
    box, scores = leading["norm_bb"][:, :6].float(), leading.get("conf")
    return Regions(
        leading["features"],
        box[:, :4],
        UNKNOWN_SIZE,
        class_probs=leading.get("soft_labels"),
        scores=None if scores is None else scores.float().flatten(),
        extractor=features_origin(record["features"].shape[1]),
        stored_positions=torch.cat([box, box[:, 4:5] * box[:, 5:6]], dim=1),
    )


if TYPE_CHECKING:
    from lmdb import Environment


def open_environment(folder: Path) -> "Environment":
    """It closes when the last reference goes, which also releases the pages that were read."""
    lmdb, folder = extra_module("lmdb", "original"), folder.resolve()
    if (environment := _open_environments.get(folder)) is None:
        try:
            environment = lmdb.open(str(folder), readonly=True, lock=False, readahead=False, create=False)
        except lmdb.Error as error:
            raise UserError(f"{folder} is not a readable LMDB database ({error}). Copy it again.") from error
        # Reading past the end of a mapped file would end the process.
        if (environment.info()["last_pgno"] + 1) * environment.stat()["psize"] > (folder / DATA_FILE).stat().st_size:
            raise UserError(f"{folder / DATA_FILE} is truncated. Copy or download it again.")
        _open_environments[folder] = environment
    return environment


def read_value(environment: "Environment", key: str) -> bytes | None:
    with environment.begin() as transaction:
        return transaction.get(key.encode())


def stored_keys(folder: Path) -> Iterator[str]:
    """Every key in order, without holding the environment open in between."""

    def visit(after: bytes) -> list[bytes]:
        with open_environment(folder).begin() as transaction:
            cursor = transaction.cursor()
            return list(islice(cursor.iternext(values=False), KEYS_PER_VISIT)) if cursor.set_range(after) else []

    keys = visit(b"")
    while keys:
        yield from (key.decode() for key in keys)
        keys = [key for key in visit(keys[-1]) if key != keys[-1]]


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


def is_image_database(path: PathLike) -> bool:
    """A folder of environments, or one of them."""
    return not is_text_database(path) and bool(_environments(Path(path)))


def _environments(folder: Path) -> list[Path]:
    if (folder / DATA_FILE).is_file():
        return [folder]
    return sorted(file.parent for pattern in ("feat_*", "all*") for file in folder.glob(f"{pattern}/{DATA_FILE}"))


def _variant(environment: Path) -> str:
    return environment.name.removeprefix("feat_").removesuffix("_compressed")


class ImageRecords:
    """The environment that best suits a selection. None asks for the regions that the database was written with."""

    def __init__(self, path: PathLike, selection: Selection | None) -> None:
        found = _environments(Path(path).absolute())
        preferred = [(selection or Selection()).name, UNSELECTED]
        suitable = [folder for variant in preferred for folder in found if _variant(folder) == variant]
        if not suitable and len(set(map(_variant, found))) > 1:
            raise UserError(f"{path} holds {', '.join(folder.name for folder in found)}. Name one of these folders.")
        self.folder = (suitable or found)[0]  # uncompressed sorts first, and reads faster
        variant = _variant(self.folder)
        self.selection = selection or (None if variant.startswith(("th", "numbb")) else Selection())
        self.counts_file = self.folder.with_name(
            f"nbb_{variant if self.selection is None else self.selection.name}.json"
        )
        first = next(self.keys(), None)
        if first is None:
            raise UserError(f"{self.folder} holds no images.")
        if selection and variant not in (selection.name, UNSELECTED) and not is_annotated(first):
            logger.warning(
                "%s has no %s regions; they are chosen from those of %s.", path, selection.name, self.folder.name
            )

    def keys(self) -> Iterator[str]:
        return (key for key in stored_keys(self.folder) if key != KEY_LIST)

    def where(self, key: str) -> str:
        return f"'{key}' in {self.folder}"

    def content(self, key: str) -> bytes:
        if (content := read_value(open_environment(self.folder), key)) is None:
            raise UserError(f"{self.folder} lacks '{key}', which {self.counts_file.name} lists. Copy both again.")
        return content

    def record(self, key: str) -> Record:
        return decode_record(self.content(key), self.where(key))


class ImageDatabase(RegionSource):
    """One of the original's image LMDBs as a read-only mapping from image key to `Regions`."""

    def __init__(self, path: PathLike, selection: Selection | None = None) -> None:
        self.name, self.path, self.selection = str(path), Path(path).absolute(), selection
        self.records = ImageRecords(path, selection)
        self._environment = open_environment(self.records.folder)  # keeps it open between reads
        first = self.records.record(next(self.records.keys()))
        self.feature_size = first["features"].shape[1]
        self.num_classes = first["soft_labels"].shape[1] if "soft_labels" in first else None
        self.extractor = features_origin(self.feature_size)

    def __reduce__(self) -> tuple[type, tuple[Path, Selection | None]]:
        return type(self), (self.path, self.selection)

    @cached_property
    def _counts(self) -> dict[str, int]:
        if self.records.counts_file.is_file():
            return read_json(self.records.counts_file)
        keys = tqdm(self.records.keys(), f"Counting the regions of {self.name}", unit="photo", delay=3)
        return {key: region_count(key, self.records.record(key), self.records.selection) for key in keys}

    def read_catalog(self) -> pa.Table:
        keys, size = list(self._counts), len(self._counts)
        sides = ([side] * size for side in UNKNOWN_SIZE)
        columns = [
            keys,
            *sides,
            list(self._counts.values()),
            list(map(is_annotated, keys)),
            [bool(self.num_classes)] * size,
        ]
        return pa.table(columns, schema=CATALOG_SCHEMA)

    def photo_digests(self, rows: np.ndarray) -> pa.Array:
        """They take a pass over the database, so they are kept until the system sees any change to its file."""
        file = (self.records.folder / DATA_FILE).stat()
        key = digest(file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns, self._counts)
        return self.cached_photo_digests(key, rows)

    def read_row(self, row: int, class_probs: bool = True) -> Regions:
        key = self.catalog["key"][row].as_py()
        return record_regions(self.records.record(key), self._counts[key], class_probs)
