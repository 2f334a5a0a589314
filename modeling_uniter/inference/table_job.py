"""One model and one table: the rows read as in training, and tied to the regions of their photos."""

import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TypeVar

import torch

from ..data.columns import separated
from ..data.examples import Examples
from ..data.extraction import fill_store
from ..data.store import RegionSource
from ..data.table_files import FILE_ENDINGS
from ..data.table_photos import Photos, named_photos, with_stored_regions, without_photos
from ..data.tables import Table, read_list
from ..processing.extractor_base import Device
from ..processing.photo import UnreadablePhoto, read_photo
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.processes import gather, rank_and_count
from ..tasks.classification import TEMPLATE, ZeroShot
from ..tasks.running import EVALUATION_TOKENS
from ..tasks.task import label_names
from .answering import Answering, recent_regions
from .inputs import RegionsLike, open_as_trained, with_databases
from .opening import Model, OnnxModel

logger = logging.getLogger(__name__)

T = TypeVar("T")
Labels = PathLike | Sequence[str]
Readers = Iterable[tuple[str, Callable[[], bytes]]]

FEW_PHOTOS = 8
LABEL_HEADERS = ("label", "labels", "class", "classes", "class_name", "class_names", "category", "categories")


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
        **settings: object,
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
            yield rows, with_stored_regions(rows, source, extra)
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
