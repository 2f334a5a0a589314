"""The one route from photo and text to answer, for `predict`, `evaluate`, the pipelines and the server.

A photo becomes regions, rows become a task's examples, and its collator and model answer them.
"""

import logging
import math
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import torch
from cachetools import LRUCache

from ..data.examples import Examples, TrainingInputs
from ..data.extraction import fill_store
from ..data.keys import find_key
from ..data.store import DictionarySource, RegionSource
from ..data.table_files import FILE_ENDINGS, NumberedTable, read_list
from ..data.table_photos import Photos, named_photos, without_photos
from ..data.tables import Table, separated, without_inputs
from ..processing.extractor_base import Device, Extractor
from ..processing.photo import UnreadablePhoto, decoded_text, held_bytes, read_photo
from ..processing.processing_uniter import listed
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike, digest
from ..runtime.processes import gather, rank_and_count
from ..tasks.classification import TEMPLATE, ZeroShot, label_logits
from ..tasks.registry import get_collator, get_task
from ..tasks.running import EVALUATION_TOKENS, alone, forward
from ..tasks.task import Record, Settings, best_first, label_names
from .inputs import RegionsLike, open_as_trained, with_databases
from .opening import Model, OnnxModel, on_device

Row = dict[str, object]

CANDIDATES = "candidate_labels"
OPTIONAL_COLUMNS = ("text", "objects")
ROW_FIELDS = ("text", "choices", "rationales")
KEPT_PHOTOS = 512

_recent, _turn = LRUCache[object, Regions](KEPT_PHOTOS), threading.Lock()

logger = logging.getLogger(__name__)

T = TypeVar("T")
Labels = PathLike | Sequence[str]
Readers = Iterable[tuple[str, Callable[[], bytes]]]

FEW_PHOTOS = 8
LABEL_HEADERS = ("label", "labels", "class", "classes", "class_name", "class_names", "category", "categories")


def is_name(photo: object) -> bool:
    """A path or a key, and not a picture in base64."""
    return isinstance(photo, str | os.PathLike) and decoded_text(photo) is None


def recent_regions(extractor: Extractor, photo: object, name: object = None, boxes: object = None) -> Regions:
    """The latest photos are known by their content, to every model that has such an extractor."""
    if (encoded := photo.read_bytes() if isinstance(photo, Path) else held_bytes(photo)) is not None:
        photo, content = encoded, np.frombuffer(encoded, np.uint8)
    else:
        content = np.asarray((photo := read_photo(photo, name)).image)
    given = None if boxes is None else np.asarray(boxes, object).tolist()
    key = type(extractor), digest(content, content.shape, given, extractor.settings, extractor)
    with _turn:
        found = _recent.get(key)
    if found is None:
        found = extractor(read_photo(photo, name), boxes)
        with _turn:
            _recent[key] = found
    return found


@dataclass
class Batch:
    """Rows by their number in the call, whose photos are keys of `regions`."""

    rows: dict[int, Row]
    regions: dict[str, Regions]


class Answering:
    """A model on its device, with the task and the collator that feed it as it was trained.

    Attributes:
        fields: What an example that is given by hand may hold, and how deeply each value nests.
        needed: What it must hold.
    """

    def __init__(
        self,
        model: Model,
        task: str | None = None,
        device: Device = None,
        settings: Settings | None = None,
        runtime: str | None = None,
    ) -> None:
        self.network, self.processor = self.pair = on_device(model, task, device, runtime)
        self.task, self.fed = get_task(str(self.network.task)), TrainingInputs.of(self.network.config)
        self.collator = get_collator(self.task.name, self.processor, self.network.config, **settings or {})
        columns = {column.name: column for column in self.task.columns}
        self.paired = "images" in columns
        required = (name for name in columns if columns[name].required and name not in ("image", "images"))
        self.needed = ["image", *required]
        taken = [name for name in (*self.needed[1:], *OPTIONAL_COLUMNS, *self.task.input_targets) if name in columns]
        self.fields = {"image": int(self.paired)} | {name: _nesting(columns[name].type) for name in taken}
        if not self.paired:
            self.fields["boxes"] = 2
        if self.task.matches:
            self.fields[CANDIDATES] = 1
        self.max_regions, self.runtime = self.fed.max_regions, runtime
        self.renamed = {theirs: ours for ours, theirs in self.fed.columns.items() if ours in taken}

    def extractor(self) -> Extractor:
        return self.processor.get_extractor(self.network.device, self.runtime)

    def batch(self, rows: Mapping[int, Row], store: RegionSource | None) -> Batch:
        batch = Batch({}, {})
        for number, row in rows.items():
            if absent := [name for name in self.needed if name not in row and CANDIDATES not in row]:
                raise UserError(f"Example {number} needs `{absent[0]}`. The inputs are: {', '.join(self.fields)}.")
            if CANDIDATES in row and ("text" in row or "image" not in row):
                raise UserError(f"Example {number}: give `image` with either `text` or `{CANDIDATES}`.")
            photos = row["image"] if self.paired else [row["image"]]
            if not isinstance(photos, list | tuple | np.ndarray) or len(photos) != 1 + self.paired:
                raise UserError(f"Example {number}: this task takes two photos, as `images=[left, right]`.")
            keys = [f"photo {place} of example {number}" for place in range(1, len(photos) + 1)]
            for key, photo in zip(keys, photos, strict=True):
                batch.regions[key] = self.regions(photo, key, row.get("boxes"), store)
            cells = {name: value for name, value in row.items() if name not in ("image", "boxes")}
            if "text" in self.fields and "text" not in self.needed:
                text = cells.get("text")
                cells["text"] = self.fed.text_for(None if text is None else str(text), f"Example {number}")
            batch.rows[number] = cells | ({"images": keys} if self.paired else {"image": keys[0]})
        return batch

    def regions(self, photo: object, name: str, boxes: object = None, store: RegionSource | None = None) -> Regions:
        """With a store, a photo's name is one of its keys. Others are extracted once, however often they come."""
        named = is_name(photo)
        if boxes is not None and (isinstance(photo, Regions) or (named and store is not None)):
            raise UserError("`boxes` need the photo itself: the features of stored regions are already fixed.")
        if isinstance(photo, Regions):
            return photo
        if named and store is not None:
            return store[find_key(photo, store, store.name)]
        path = photo if named else photo.get("path") if isinstance(photo, Mapping) else getattr(photo, "filename", "")
        photo, name = Path(str(photo)) if named else photo, name.capitalize() + (f": {path}" if path else "")
        found = recent_regions(self.extractor(), photo, name, boxes)
        return found.first(self.max_regions or len(found)) if boxes is None else found

    def record(self, row: Row, zero_shot: ZeroShot | None = None) -> Record:
        """What `uniter predict` prints for one example."""
        batch = self.batch({1: row | {"text": "-"} if zero_shot else row}, None)
        examples = self._examples(list(batch.rows.items()), batch)
        (record,) = (zero_shot or self.task).predict(self.network, self.collator, examples, EVALUATION_TOKENS)
        return without_inputs(record)

    def answer(self, batch: Batch, top_k: int | None, hypothesis_template: str, fills_masks: bool) -> list[object]:
        """A pipeline's results."""
        results, by_labels = dict[int, object](), defaultdict[tuple[object, ...], list[int]](list)
        for number, row in batch.rows.items():
            if (given := row.get(CANDIDATES)) is not None:
                labels = [label.strip() for label in given.split(",")] if isinstance(given, str) else listed(given)
                by_labels[tuple(labels)].append(number)
        for names, numbers in by_labels.items():
            results |= zip(numbers, self._classify(numbers, names, batch, hypothesis_template, top_k), strict=True)
        if rest := [(number, row) for number, row in batch.rows.items() if number not in results]:
            examples = self._examples(rest, batch)
            ranked = self._fill(examples, top_k) if fills_masks else self._rank(examples, top_k)
            results |= dict(zip(dict(rest), ranked, strict=True))
        return [results[number] for number in batch.rows]

    def _examples(self, rows: list[tuple[int, Row]], batch: Batch) -> Examples:
        columns = [replace(column, one_example_each=False) for column in self.task.columns]
        examples = Examples.read(self.task.name, [Table(NumberedTable("The input", rows))], columns)
        examples = self.task.prepare(examples).with_regions(DictionarySource(batch.regions))
        self.task.check(self.collator, examples, targets=False)
        return examples

    def _rank(self, examples: Examples, top_k: int | None) -> list[list[Record]]:
        logits = forward(self.network, self.collator.inputs(examples, np.arange(len(examples)))).logits.float().cpu()
        return [self.task.ranked(row, examples, index, self.network.config, top_k) for index, row in enumerate(logits)]

    def _classify(
        self, numbers: list[int], labels: Sequence[object], batch: Batch, template: str, top_k: int | None
    ) -> list[list[Record]]:
        if not labels or "{}" not in template:
            raise UserError(f"Give at least one of `{CANDIDATES}`, and a `hypothesis_template` that holds {{}}.")
        sentences = [template.replace("{}", str(label)) for label in labels]
        rows = [(number, {"image": batch.rows[number]["image"], "text": template}) for number in numbers]
        with alone():  # under a launcher, each process's pipeline has photos of its own
            logits, joint = label_logits(self.network, self.collator, self._examples(rows, batch), sentences)
        return [
            [
                {"label": labels[place], "score": score, "match": None if math.isnan(its[place]) else its[place]}
                for place, score in best_first(shares, top_k)
            ]
            for shares, its in zip(logits.softmax(1), joint.sigmoid().tolist(), strict=True)
        ]

    def _fill(self, examples: Examples, top_k: int | None) -> list[object]:
        tokenizer = self.processor.tokenizer
        inputs = self.collator.inputs(examples, np.arange(len(examples)))
        masks = inputs["input_ids"] == tokenizer.mask_token_id
        if not masks.any(1).all():
            number = examples.values("row")[int(masks.any(1).int().argmin())]
            raise UserError(f"Example {number}: the text has no {tokenizer.mask_token} to fill.")
        shares = forward(self.network, inputs | {"objective": "mlm"}).logits.float().softmax(1).cpu()

        def filled(index: int, place: int, token: int, score: float) -> Record:
            ids = inputs["input_ids"][index, inputs["attention_mask"][index].bool()].tolist()
            ids[place] = token
            # As in Transformers: the other masks stay, and so the special tokens do.
            sequence = tokenizer.decode(ids, skip_special_tokens=int(masks[index].sum()) == 1).strip()
            return {
                "score": score,
                "token": token,
                "token_str": tokenizer.decode([token]).strip(),
                "sequence": sequence,
            }

        results: list[list[list[Record]]] = [[] for _ in range(len(examples))]
        for (index, place), row in zip(masks.nonzero().tolist(), shares[:, : len(tokenizer)], strict=True):
            results[index].append([filled(index, place, *best) for best in best_first(row, top_k)])
        return [by_mask[0] if len(by_mask) == 1 else by_mask for by_mask in results]


def _nesting(kind: pa.DataType) -> int:
    return 1 + _nesting(kind.value_type) if hasattr(kind, "value_type") else 0


def task_for(task: str | None, labels: Labels | None) -> str | None:
    """What to load a model for. Class names need one that matches texts to photos."""
    return task if labels is None else ZeroShot.name


class TableJob(Answering):
    def __init__(
        self,
        model: Model,
        task: str | None,
        labels: Labels | None = None,
        template: str | None = None,
        encoding: str | None = None,
        device: Device = None,
        runtime: str | None = None,
        batch_tokens: int = EVALUATION_TOKENS,
        max_regions: int | None = None,
        bf16: bool = False,
        settings: Settings | None = None,
    ) -> None:
        if template is not None and labels is None:
            raise UserError("--template goes with --labels.")
        zero_shot = None if labels is None else ZeroShot(class_names(labels, encoding), template or TEMPLATE)
        super().__init__(model, task_for(task, labels), device, settings, runtime)
        if bf16 and isinstance(self.network, OnnxModel):
            raise UserError("An export keeps the precision that it was made in. Leave out --bf16.")
        self.batch_tokens, self.bf16, self.asked_regions = batch_tokens, bf16, max_regions
        self.max_regions = max_regions or self.max_regions
        if zero_shot:
            self.task, self.fed = zero_shot, replace(self.fed, columns={}, text="none")
        self.tables: list[Table] = []
        self.skipped: dict[str, str] = {}  # why photos cannot be read

    def read(self, tables: Sequence[Table]) -> Examples:
        columns = self.task.columns
        tables = with_databases(self.task.name, tables, lambda: label_names(self.network.config))
        identifier = next(column for column in columns if column.name == "id")
        self.tables = [
            table.mapped({"id": found[0]} if (found := table.aliases_of(identifier)) else {})
            for table in (self.fed.reading(table, columns) for table in tables)
        ]
        parts = [Examples.read(self.task.name, [table], columns) for table in self.tables]
        self.sizes = list(map(len, parts))
        examples = self.task.prepare(Examples.united(parts))
        self.fed.require_text(examples)
        return examples

    @contextmanager
    def tied(
        self, rows: Examples, regions: RegionsLike, extra_regions: RegionsLike, images: Photos | None
    ) -> Iterator[tuple[Examples, Examples]]:
        """Every row, and those that can be answered with their regions as in training."""
        source, extra = self.opened(regions), self.opened(extra_regions)
        self.fed.require_extra_regions(extra is not None)
        if source is not None:
            yield rows, rows.with_regions(source, extra, as_written=True)
            return
        with named_photos([rows], self.tables, self.task.columns, images) as photos:
            (rows,) = photos.parts
            with self.extracted(photos, len(rows.keys)) as source:
                yield rows, without_photos(rows, self.skipped).with_regions(source, extra)

    def opened(self, regions: RegionsLike) -> RegionSource | None:
        return open_as_trained(regions, self.fed, self.asked_regions)

    @contextmanager
    def extracted(self, photos: Readers, count: int) -> Iterator[RegionSource | None]:
        """The regions of those that can be read, if any. Many are extracted on every core, and wait on disk."""
        self.skipped, pending, found = {}, iter(photos), dict[str, Regions]()
        is_few = count <= FEW_PHOTOS and rank_and_count()[1] == 1
        for key, read in pending:
            try:
                content = read()
            except OSError as error:
                self._skip(key, error)
                continue
            try:
                if is_few:
                    found[key] = recent_regions(self.extractor(), content)
                    continue
                read_photo(content)  # a store needs one that can be read
            except UnreadablePhoto as error:
                self._skip(key, error.reason)
                continue
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                main, *others = gather(Path(scratch))
                is_shared = bool(others) and all(gather(main.is_dir()))  # on several machines they may not see it
                store = main if is_shared else scratch
                rest, count = chain([(key, content.__bytes__)], pending), count - len(self.skipped)
                self.skipped |= fill_store(rest, count, store, self.extractor(), shared=is_shared).reasons
                yield self.opened(store)
            return
        yield self.opened(found or None)

    def _skip(self, key: str, reason: object) -> None:
        logger.warning("Skipped %s: %s", key, reason)
        self.skipped[key] = str(reason)

    def run(self, work: Callable[..., T], examples: Examples, *more: object) -> T:
        """A method of the task, such as `evaluate`."""
        with torch.autocast(self.network.device.type, torch.bfloat16) if self.bf16 else nullcontext():
            return work(self.network, self.collator, examples, self.batch_tokens, *more)


def class_names(labels: Labels, encoding: str | None = None) -> list[str]:
    """Names, and files of names. A single item may be names between commas."""
    items = [labels] if isinstance(labels, str | os.PathLike) else list(labels)

    def names_in(item: object) -> list[str]:
        is_file = isinstance(item, os.PathLike) or str(item).lower().endswith(FILE_ENDINGS)
        if is_file or (len(items) == 1 and (os.path.isfile(str(item)) or len(separated(str(item))) < 2)):
            if not is_file and not os.path.isfile(str(item)):
                raise UserError(f"There is no file {item}, and one label is too few. Give two or more.")
            if not (names := read_list(str(item), LABEL_HEADERS, encoding)):
                raise UserError(f"{item} holds no labels. Put one on each line.")
            return names
        return separated(str(item)) if len(items) == 1 else [str(item)]

    return [name for item in items for name in names_in(item)]
