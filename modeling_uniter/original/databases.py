"""The original's texts and regions: its LMDBs read in place, and `uniter import`, which copies them to our formats."""

import base64
import io
import json
import logging
import re
import tarfile
import weakref
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from pydantic import PositiveInt
from tqdm.auto import tqdm

from ..data.extraction import StoreWriter, dataset_files
from ..data.photos import image_key
from ..data.store import CATALOG_SCHEMA, RegionSource
from ..data.table_files import text_lines
from ..model.modeling_uniter import ENTAILMENT_LABELS
from ..processing.bottom_up import ATTRIBUTES, CLASS_NAMES, FEATURE_SIZE, OBJECTS
from ..processing.regions import Regions, require_pixel_boxes
from ..runtime.errors import UserError, extra_module
from ..runtime.files import OwnedFolder, PathLike, digest, file_digest, read_json, sole_writer
from ..runtime.options import typed
from ..runtime.processes import stops_deferred
from ..tasks.referring import UNKNOWN_SIZE
from ..tasks.vqa import read_answer_list
from .checkpoints import UNITER_FEATURES

logger = logging.getLogger(__name__)

Record = Mapping[str, np.ndarray]  # of one photo
Row = dict[str, Any]

DATA_FILE = "data.mdb"
KEY_LIST = b"__keys__"  # the one entry of an image database that is no photo
UNSELECTED = "all"
KEYS_PER_VISIT, ROWS_PER_VISIT = 256, 10_000
INSPECTED_RECORDS = 1000
MOST_ANNOTATED_BOXES = 100
SELECTION_OPTIONS = ("conf_th", "min_bb", "max_bb", "num_bb")
_FIELDS = ("features", "norm_bb", "conf", "soft_labels")
_IDS, _BOX, _TEXT, _NUMBER = pa.list_(pa.int32()), pa.list_(pa.float64()), pa.string(), pa.int64()
_SHARED = {"id": _TEXT, "input_ids": _IDS, "tokenizer": _TEXT}
_COLUMNS: dict[str, dict[str, pa.DataType]] = {
    "pretrain": {"image": _TEXT},
    "vqa": {"image": _TEXT, "answer_scores": _TEXT},
    "entailment": {"image": _TEXT, "label": _TEXT},
    "nlvr2": {"images": pa.list_(_TEXT), "label": _NUMBER},
    "vcr": {"image": _TEXT, "extra_image": _TEXT, "label": _NUMBER, "rationale_label": _NUMBER}
    | {"choice_ids": pa.list_(_IDS), "rationale_ids": pa.list_(_IDS)},
    "referring": {"image": _TEXT, "extra_image": _TEXT, "box": _BOX, "width": _NUMBER, "height": _NUMBER},
}
# Neither layout of a TSV file records how its regions were chosen, so no preset is stated.
TSV_FEATURES = {"name": "bottom-up"}
_LAYOUTS = (
    ("id", "width", "height", "count", "boxes", "features"),
    ("id", "height", "width", "objects", "scores", "attributes", "attribute_scores", "count", "boxes", "features"),
)
ROWS_PER_SHARD, ORIGIN = 200_000, ".origin.json"  # of an imported table
# The lmdb package refuses to open an environment twice in one process.
_open_environments = weakref.WeakValueDictionary[Path, Any]()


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


def is_annotated(key: str) -> bool:
    return re.search(r"(^|/)(vcr|visual_grounding_coco)_gt_", key) is not None


def region_count(key: str, record: Record, selection: Selection | None) -> int:
    """Annotated boxes are all kept. Without a selection, so is every stored row."""
    stored = len(record["features"])
    if is_annotated(key):
        return min(stored, MOST_ANNOTATED_BOXES)
    if selection is None:
        return stored
    if selection.conf_th == -1:
        return min(stored, selection.num_bb)
    confident = int((record["conf"] > selection.conf_th).sum()) if "conf" in record else stored
    return min(stored, selection.max_bb, max(selection.min_bb, confident))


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


def open_environment(folder: Path) -> Any:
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


def read_values(folder: Path, keys: Sequence[str]) -> list[bytes | None]:
    with open_environment(folder).begin() as transaction:
        return [transaction.get(key.encode()) for key in keys]


def stored_keys(folder: Path) -> Iterator[str]:
    """Every photo's key in order, without holding the environment open in between."""

    def visit(after: bytes) -> list[bytes]:
        with open_environment(folder).begin() as transaction:
            cursor = transaction.cursor()
            return list(islice(cursor.iternext(values=False), KEYS_PER_VISIT)) if cursor.set_range(after) else []

    keys = visit(b"")
    while keys:
        yield from (key.decode() for key in keys if key != KEY_LIST)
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
                yield {"id": key, "input_ids": record["input_ids"], "tokenizer": self.tokenizer} | self._fields(record)
            except (KeyError, IndexError, TypeError) as error:
                raise UserError(f"{self.path}, example {key}: it is not a record for {task} ({error!r}).") from error

    def _records(self, keys: Sequence[str]) -> Iterator[tuple[str, Row]]:
        frame, msgpack = extra_module("lz4.frame", "original"), extra_module("msgpack", "original")
        for start in range(0, len(keys), ROWS_PER_VISIT):
            visit = keys[start : start + ROWS_PER_VISIT]
            for key, content in zip(visit, read_values(self.path, visit), strict=True):
                try:
                    yield key, dict(msgpack.unpackb(frame.decompress(content), strict_map_key=False))
                except (RuntimeError, ValueError, TypeError) as error:
                    raise UserError(
                        f"{self.path}, example {key}: it is missing or damaged. Copy the folder again."
                    ) from error

    def _fields(self, record: Row) -> Row:
        """The columns of its task."""
        if self.task == "referring":
            photo, (x, y, width, height) = int(record["image_id"]), record["bbox"]
            return self._photo_sizes[photo] | {
                "image": f"visual_grounding_coco_gt_{photo:012d}.npz",
                "extra_image": f"visual_grounding_det_coco_{photo:012d}.npz",
                "box": [x, y, x + width, y + height],
            }
        image, target = record["img_fname"], record.get("target")
        if self.task == "vqa":
            return {"image": image, "answer_scores": None if target is None else self._answer_scores(target)}
        if self.task == "entailment":
            labels = (target or {}).get("labels")
            return {"image": image, "label": ENTAILMENT_LABELS[labels[0]] if labels else None}
        if self.task == "nlvr2":
            return {"images": image, "label": None if target is None else int(target)}
        if self.task == "vcr":
            answer, rationale = record.get("qa_target"), record.get("qar_target")
            return {
                "image": image[0],
                "extra_image": image[1],
                "choice_ids": record["input_ids_as"],
                "rationale_ids": record["input_ids_rs"],
                "label": None if answer == -1 else answer,
                "rationale_label": None if rationale == -1 else rationale,
            }
        return {"image": image}

    def _answer_scores(self, target: Row) -> str | None:
        if self._wanted in ("pretrain", "retrieval"):  # they read the questions alone
            return None
        if beyond := [index for index in target["labels"] if not 0 <= index < len(self._answers)]:
            raise UserError(
                f"{self.path} refers to answer {beyond[0]}, but the answer list has {len(self._answers)}. "
                f"Give the original's ans2label.json as --answers."
            )
        return json.dumps({self._answers[i]: s for i, s in zip(target["labels"], target["scores"], strict=True)})

    @cached_property
    def _answers(self) -> Sequence[str]:
        if (answers := self._find_answers()) is None:
            raise UserError(
                f"{self.path} holds indices into VQA's answer list. Give that list with --answers: the original's "
                f"utils/ans2label.json, or the folder of a VQA run."
            )
        return answers

    @cached_property
    def _photo_sizes(self) -> dict[int, Row]:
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


class ImageDatabase(RegionSource):
    """One of the original's image LMDBs as a read-only mapping from image key to `Regions`.

    It reads the environment that best suits `selection`. None asks for the regions that it was written with.
    """

    def __init__(self, path: PathLike, selection: Selection | None = None) -> None:
        self.name, self.path, self.asked = str(path), Path(path).absolute(), selection
        found, preferred = _environments(self.path), [(selection or Selection()).name, UNSELECTED]
        suitable = [folder for variant in preferred for folder in found if _variant(folder) == variant]
        if not suitable and len(set(map(_variant, found))) > 1:
            raise UserError(f"{path} holds {', '.join(folder.name for folder in found)}. Name one of these folders.")
        self.folder = (suitable or found)[0]  # uncompressed sorts first, and reads faster
        variant = _variant(self.folder)
        self.selection = selection or (None if variant.startswith(("th", "numbb")) else Selection())
        self.counts_file = self.folder.with_name(f"nbb_{self.selection.name if self.selection else variant}.json")
        if (key := next(stored_keys(self.folder), None)) is None:
            raise UserError(f"{self.folder} holds no images.")
        if selection and variant not in (selection.name, UNSELECTED) and not is_annotated(key):
            logger.warning(
                "%s has no %s regions; they are chosen from those of %s.", path, selection.name, self.folder.name
            )
        first = decode_record(*self.content(key))
        self.feature_size = first["features"].shape[1]
        self.num_classes = first["soft_labels"].shape[1] if "soft_labels" in first else None
        self.extractor = features_origin(self.feature_size)

    def __reduce__(self) -> tuple[type, tuple[Path, Selection | None]]:
        return type(self), (self.path, self.asked)

    def content(self, key: str) -> tuple[bytes, str]:
        """A photo's bytes, and where they are."""
        if (content := read_values(self.folder, [key])[0]) is None:
            raise UserError(f"{self.folder} lacks '{key}', which {self.counts_file.name} lists. Copy both again.")
        return content, f"'{key}' in {self.folder}"

    @cached_property
    def _counts(self) -> dict[str, int]:
        self._environment = open_environment(self.folder)  # it stays open for the reads, which an import never makes
        if self.counts_file.is_file():
            return read_json(self.counts_file)
        keys = tqdm(stored_keys(self.folder), f"Counting the regions of {self.name}", unit="photo", delay=3)
        return {key: region_count(key, decode_record(*self.content(key)), self.selection) for key in keys}

    def read_catalog(self) -> pa.Table:
        keys, counts = list(self._counts), list(self._counts.values())
        widths, heights, has_classes = ([value] * len(keys) for value in (*UNKNOWN_SIZE, bool(self.num_classes)))
        columns = [keys, widths, heights, counts, list(map(is_annotated, keys)), has_classes]
        return pa.table(columns, schema=CATALOG_SCHEMA)

    def photo_digests(self, rows: np.ndarray) -> pa.Array:
        """They take a pass over the database, so they are kept until the system sees any change to its file."""
        file = (self.folder / DATA_FILE).stat()
        key = digest(file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns, self._counts)
        return self.cached_photo_digests(key, rows)

    def read_row(self, row: int, class_probs: bool = True) -> Regions:
        key = self.catalog["key"][row].as_py()
        return record_regions(decode_record(*self.content(key)), self._counts[key], class_probs)


def tsv_lines(path: Path) -> Iterator[tuple[int, str, list[str]]]:
    """Each row's number, its id as written, and its cells, still undecoded."""
    for number, line in text_lines(path):
        cells = [cell.strip(' "') for cell in line.rstrip().split("\t")]
        if any(cells) and cells[-1].lower() != "features":  # neither empty nor a header
            if not cells[0]:
                raise UserError(f"{path}, row {number} has no id. Give it one, or remove the row.")
            yield number, cells[0], cells


def tsv_regions(cells: list[str], where: str) -> Regions:
    layout = next((names for names in _LAYOUTS if len(names) == len(cells)), None)
    if layout is None:
        raise UserError(f"{where} has {len(cells)} columns, and a bottom-up row 6 or 10. It may be cut short.")
    row = dict(zip(layout, cells, strict=True))

    def array(name: str, dtype: str = "<f4") -> torch.Tensor:
        text = row[name].removeprefix("b'").removesuffix("'")  # Python 3 ports of the extractor write bytes so
        values = np.frombuffer(base64.b64decode(text, validate=True), dtype)
        return torch.from_numpy(values.reshape(int(float(row["count"])), -1).copy())

    try:
        regions = Regions(array("features"), array("boxes"), (int(float(row["width"])), int(float(row["height"]))))
        if "objects" in row:
            regions.scores = array("scores").flatten()
            regions.objects = [OBJECTS[index] for index in array("objects", "<i8").flatten()]
            regions.attributes = [ATTRIBUTES[index] for index in array("attributes", "<i8").flatten()]
    except (ValueError, IndexError, OverflowError) as error:
        raise UserError(
            f"{where} is damaged or cut short ({error}). Copy the file again, or remove the row."
        ) from error
    regions.check(where)
    regions.extractor = dict(TSV_FEATURES) if regions.features.shape[1] == FEATURE_SIZE else None
    return regions


class Entry(NamedTuple):
    key: str
    where: str
    fingerprint: str
    read: Callable[[], Regions]  # not called for photos that the store already has


def import_original(
    source: PathLike,
    output_dir: PathLike,
    *,
    answers: PathLike | Sequence[str] | None = None,
    task: str | None = None,
    conf_th: float | None = None,
    min_bb: int | None = None,
    max_bb: int | None = None,
    num_bb: int | None = None,
) -> dict[str, str | int]:
    """Write a region store or a table, and return the counts. Running it again continues where it stopped.

    Args:
        source: An image LMDB, a folder of npz files or a bottom-up TSV file, which give a store; or a text LMDB,
            which gives a table.
        output_dir: Where to write it. A store that is there takes the new and the changed photos.
        answers: For VQA's texts, the answer list or the folder of a VQA run.
        task: "vqa" or "entailment", where a text database could be either.
        conf_th, min_bb, max_bb, num_bb: The original's rule for selecting regions; by default 0.2, 10, 100 and 36.
    """
    path = Path(source)
    if is_text_database(path):
        names = None if answers is None else read_answer_list(answers)
        return _import_texts(TextDatabase(path, task, lambda: names), OwnedFolder(output_dir, "import", source), names)
    selection = Selection.from_options({"conf_th": conf_th, "min_bb": min_bb, "max_bb": max_bb, "num_bb": num_bb})
    return _import_regions(_entries(path, selection), path, output_dir)


def _entries(path: Path, selection: Selection | None) -> Iterator[Entry]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist.")
    if is_image_database(path):
        database = ImageDatabase(path, selection)
        for key in stored_keys(database.folder):
            yield _record_entry(key, *database.content(key), database.selection)
    elif path.is_dir() or path.suffix.lower() == ".npz":
        for file in sorted(path.rglob("[!.]*.[nN][pP][zZ]")) if path.is_dir() else [path]:
            key = file.relative_to(path).as_posix() if path.is_dir() else file.name
            yield _record_entry(key, file.read_bytes(), str(file), selection or Selection())
    elif ".tsv" not in path.suffixes[-2:] and path.stat().st_size and tarfile.is_tarfile(path):
        raise UserError(f"{path} is a tar archive. Unpack it, and give the folder that it holds.")
    elif selection is not None:
        raise UserError(f"{path} holds regions that are already selected. Leave out the selection options.")
    else:
        for number, key, cells in tsv_lines(path):
            where = f"{path}, row {number}"
            yield Entry(key, where, _fingerprint("\t".join(cells).encode()), partial(tsv_regions, cells, where))


def _record_entry(key: str, content: bytes, where: str, selection: Selection | None) -> Entry:
    def read() -> Regions:
        record = decode_record(content, where)
        return record_regions(record, region_count(key, record, selection))

    return Entry(key, where, _fingerprint(content, selection), read)


def _fingerprint(content: bytes, selection: Selection | None = None) -> str:
    return digest(np.frombuffer(content, np.uint8), selection)


def _import_regions(entries: Iterator[Entry], source: Path, output_dir: PathLike) -> dict[str, str | int]:
    if not (leading := list(islice(entries, 2))):
        raise UserError(f"{source} holds nothing to import. Give an LMDB, npz files or a bottom-up TSV file.")
    # These tell what the features are. The wider one does, since a row that is cut short may still decode.
    sample = max((entry.read() for entry in leading), key=lambda regions: regions.features.shape[1])
    has_names = sample.extractor and sample.class_probs is not None and sample.class_probs.shape[1] == len(CLASS_NAMES)
    counts = {"imported": 0, "unchanged": 0}
    with StoreWriter(output_dir, sample.extractor, CLASS_NAMES if has_names else None) as writer:
        for entry in tqdm(chain(leading, entries), "Importing", unit="photo", mininterval=1):
            if writer.fingerprints.get(key := image_key(entry.key)) == entry.fingerprint:
                counts["unchanged"] += 1
                continue
            if (width := (regions := entry.read()).features.shape[1]) != sample.features.shape[1]:
                raise UserError(
                    f"{entry.where} is damaged or cut short: its features are {width} wide, and others "
                    f"{sample.features.shape[1]}. Copy the file again, or remove that photo."
                )
            writer.add(key, regions, entry.fingerprint, is_annotated(key))
            counts["imported"] += 1
    return {"store": str(output_dir), "photos": len(writer.fingerprints), **counts}


def _import_texts(texts: TextDatabase, output: OwnedFolder, answers: list[str] | None) -> dict[str, str | int]:
    """Shards stay hidden until all are written, so that an unfinished table cannot be mistaken for a whole one."""
    next(iter(texts))  # a missing answer list is refused before anything is written
    starts = {f"rows-{start // ROWS_PER_SHARD:05d}.arrow": start for start in range(0, len(texts.ids), ROWS_PER_SHARD)}
    listings, imported = dataset_files(starts, f"Token ids for {texts.task}"), 0
    with sole_writer(output.path):
        _begin_table(output, {"database": digest(texts.digest(), texts.task, answers, ROWS_PER_SHARD)})
        output.require_free([*starts, *listings])
        for name, start in tqdm(starts.items(), "Importing", unit="shard", delay=3):
            if not (output.owns(name) or output.owns(f".{name}")):
                with stops_deferred(), output.file(f".{name}") as path:
                    imported += _write_shard(texts, start, path)
        for name, content in listings.items():
            output.write_json(name, content)
        with output.draft() as draft:
            for name in starts:
                if (hidden := output.path / f".{name}").exists():
                    hidden.rename(draft / name)
            output.install(draft)
    return {"table": str(output.path), "task": texts.task, "rows": len(texts.ids), "imported": imported}


def _begin_table(output: OwnedFolder, origin: dict[str, str]) -> None:
    earlier = read_json(output.path / ORIGIN) if (output.path / ORIGIN).exists() else None
    if earlier == origin:
        return
    if isinstance(earlier, str):  # format 1 knew its database by the file's time, so its shards are written again
        output.claim(ORIGIN, *dataset_files([], ""), *(path.name for path in output.path.glob("*rows-?????.arrow")))
    elif any(output.path.glob("[!.]*")):
        raise UserError(f"{output.path} holds other files, or another import. Delete it, or choose an empty folder.")
    output.remove(name for name in output.recorded_files() if name != ORIGIN)
    output.write_json(ORIGIN, origin)


def _write_shard(texts: TextDatabase, start: int, path: Path) -> int:
    rows, count = texts.rows(start, start + ROWS_PER_SHARD), 0
    with path.open("wb") as file, pa.ipc.new_stream(file, texts.schema) as stream:
        while batch := list(islice(rows, ROWS_PER_VISIT)):
            stream.write_batch(pa.RecordBatch.from_pylist(batch, texts.schema))
            count += len(batch)
    return count
