"""The one route from photo and text to answer, for `predict`, `evaluate`, the pipelines and the server.

A photo becomes regions, rows become a task's examples, and its collator and model answer them.
"""

import logging
import os
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from cachetools import LRUCache

from ..data.examples import Examples, TrainingInputs
from ..data.extraction import fill_store
from ..data.keys import find_key
from ..data.store import DictionarySource, RegionSource
from ..data.table_files import FILE_ENDINGS, NumberedTable, read_list
from ..data.table_photos import Photos, is_index, named_photos, places_of, without_photos
from ..data.tables import Column, Table, separated, without_inputs
from ..processing.extractor_base import Device, Extractor
from ..processing.photo import UnreadablePhoto, decoded_text, held_bytes, read_photo
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike, digest
from ..runtime.processes import gather, rank_and_count
from ..tasks.classification import TEMPLATE, ZeroShot
from ..tasks.registry import get_collator, get_task
from ..tasks.running import EVALUATION_TOKENS
from ..tasks.task import Record, Settings
from .export import OnnxModel
from .opening import Model, RegionsLike, on_device, open_as_trained, with_databases

Row = dict[str, object]
Labels = PathLike | Sequence[str]
Readers = Iterable[tuple[str, Callable[[], bytes]]]
T = TypeVar("T")

ROW_FIELDS = ("text", "choices", "rationales")
LABELS_INSTEAD: Row = {"text": "-"}  # a row needs a text, even where each label's sentence will take its place
KEPT_PHOTOS, FEW_PHOTOS = 512, 8
LABEL_HEADERS = ("label", "labels", "class", "classes", "class_name", "class_names", "category", "categories")

_recent, _turn = LRUCache[object, Regions](KEPT_PHOTOS), threading.Lock()
logger = logging.getLogger(__name__)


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


class Answering:
    """A model on its device, with the task and the collator that feed it as it was trained."""

    def __init__(
        self, model: Model, task: str | None = None, device: Device = None, runtime: str | None = None, **settings: Any
    ) -> None:
        self.network, self.processor = self.pair = on_device(model, task, device, runtime)
        self.task, self.fed = get_task(str(self.network.task)), TrainingInputs.of(self.network.config)
        self.collator = get_collator(self.task.name, self.processor, self.network.config, **settings)
        self.max_regions, self.runtime = self.fed.max_regions, runtime
        self.paired = any(column.name == "images" for column in self.task.columns)

    @property
    def columns(self) -> dict[str, Column]:
        """The task's, but for its photos."""
        return {column.name: column for column in self.task.columns if column.name not in ("image", "images")}

    def lacking(self, asked: Row) -> list[str]:
        return [name for name, column in self.columns.items() if column.required and name not in asked]

    def require_fitting(self, asked: Row, spelt: Callable[[str], str]) -> None:
        """`spelt` says how the caller would give a column."""
        if lacking := self.lacking(asked):
            raise UserError(f"A {self.task.name} model needs {spelt(lacking[0])}.")
        if unused := asked.keys() - self.columns.keys():
            raise UserError(f"A {self.task.name} model takes no {spelt(min(unused))}.")

    def extractor(self) -> Extractor:
        return self.processor.get_extractor(self.network.device, self.runtime)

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

    def examples(self, rows: Mapping[int, Row], store: RegionSource | None = None) -> Examples:
        """From rows that are given by hand, by their numbers. `image` holds the photo, or a pair of them."""
        regions, table, text = {}, [], self.columns.get("text")
        for number, row in rows.items():
            photos = row["image"] if self.paired else [row["image"]]
            if not isinstance(photos, list | tuple | np.ndarray) or len(photos) != 1 + self.paired:
                raise UserError(f"Example {number}: this task takes two photos, as `images=[left, right]`.")
            keys = [f"photo {place} of example {number}" for place in range(1, len(photos) + 1)]
            for key, photo in zip(keys, photos, strict=True):
                regions[key] = self.regions(photo, key, row.get("boxes"), store)
            cells = {name: value for name, value in row.items() if name not in ("image", "boxes")}
            if text and not text.required:
                given = cells.get("text")
                cells["text"] = self.fed.text_for(None if given is None else str(given), f"Example {number}")
            table.append((number, cells | ({"images": keys} if self.paired else {"image": keys[0]})))
        columns = [replace(column, one_example_each=False) for column in self.task.columns]
        examples = Examples.read(self.task.name, [Table(NumberedTable("The input", table))], columns)
        examples = self.task.prepare(examples).with_regions(DictionarySource(regions))
        self.task.check(self.collator, examples, targets=False)
        return examples

    def record(self, photo: object, asked: Row, zero_shot: ZeroShot | None = None) -> Record:
        """What `uniter predict` prints for one example."""
        asked = LABELS_INSTEAD if zero_shot else asked
        self.require_fitting(asked, "`{}`".format)
        examples = self.examples({1: asked | {"image": photo}})
        (record,) = (zero_shot or self.task).predict(self.network, self.collator, examples, EVALUATION_TOKENS)
        return without_inputs(record)


def task_for(task: str | None, labels: Labels | None) -> str | None:
    """What to load a model for. Class names need one that matches texts to photos."""
    return task if labels is None else ZeroShot.name


class TableJob(Answering):
    """The same for the many rows of `evaluate` and `predict`. A photo that cannot be read costs only its own rows."""

    def __init__(
        self,
        model: Model,
        task: str | None,
        labels: Labels | None,
        template: str | None,
        encoding: str | None,
        batch_tokens: int,
        max_regions: int | None,
        bf16: bool,
        device: Device,
        runtime: str | None,
        settings: Settings,
    ) -> None:
        if template is not None and labels is None:
            raise UserError("--template goes with --labels.")
        zero_shot = None if labels is None else ZeroShot(class_names(labels, encoding), template or TEMPLATE)
        super().__init__(model, task_for(task, labels), device, runtime, **settings)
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
        tables = with_databases(self.task.name, tables, lambda: self.network.config.labels)
        self.tables = [
            table.mapped({"id": found[0]} if (found := table.aliases_of(self.columns["id"])) else {})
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
        if not regions and images and all(map(is_index, places_of(images))):
            regions = images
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

    def names_in(item: PathLike) -> list[str]:
        is_file = isinstance(item, os.PathLike) or str(item).lower().endswith(FILE_ENDINGS)
        if is_file or (len(items) == 1 and os.path.isfile(str(item))):
            if not (names := read_list(str(item), LABEL_HEADERS, encoding)):
                raise UserError(f"{item} holds no labels. Put one on each line.")
            return names
        if len(items) > 1:
            return [str(item)]
        if len(names := separated(str(item))) < 2:
            raise UserError(f"There is no file {item}, and one label is too few. Give two or more.")
        return names

    return [name for item in items for name in names_in(item)]
