"""`uniter predict` as a function: for a table, for every photo of an album, or for one."""

import logging
import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.examples import Examples
from ..data.photos import open_photos
from ..data.store import RegionSource
from ..data.table_files import RECORD_SUFFIXES, NumberedTable, write_records
from ..data.table_photos import Photos, is_index, places_of, rows_showing, stored_photos
from ..data.tables import Table, TableSource, as_tables, carrying, input_rows, parse_image
from ..processing.extractor_base import Device
from ..runtime.errors import UserError
from ..runtime.files import OwnedFile, PathLike
from ..runtime.processes import is_main, on_main
from ..tasks.classification import ZeroShot
from ..tasks.running import EVALUATION_TOKENS
from ..tasks.task import Record, Task
from .answering import ROW_FIELDS, Labels, TableJob, is_name
from .inputs import RegionsLike
from .opening import Model

logger = logging.getLogger(__name__)

Answer = Callable[[Examples], Iterator[Record]]

ROWS_AT_ONCE, PHOTOS_AT_ONCE = 8192, 1024
SHARES_AT_ONCE = 1 << 21  # a record has one for each of `labels`


def predict(
    model: Model,
    data: TableSource | None = None,
    *,
    regions: RegionsLike = None,
    extra_regions: RegionsLike = None,
    images: Photos | None = None,
    image: object = None,
    text: str | None = None,
    choices: Sequence[str] | None = None,
    rationales: Sequence[str] | None = None,
    task: str | None = None,
    labels: Labels | None = None,
    template: str | None = None,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    list_separator: str | None = None,
    output: PathLike | None = None,
    logits: bool = False,
    keep: bool = True,
    batch_tokens: int = EVALUATION_TOKENS,
    max_regions: int | None = None,
    bf16: bool = False,
    device: Device = None,
    runtime: str | None = None,
) -> list[Record]:
    """One record for each example, in order, with its row's columns. One whose photo cannot be read has an `error`.

    Without `data` or `image`, there is an example for each photo of `images` or `regions`. Its record has the photo's
    `image` and `path`.

    Args:
        model, data, regions, extra_regions, images, task, columns, encoding, list_separator: As for `evaluate_model`.
        image: One photo (two for NLVR2) in any form that a pipeline takes, or its name in `regions` or `images`.
        text, choices, rationales: What to ask of that photo, or of every photo.
        labels, template: As for `evaluate_model`.
        split: The splits to predict for. The default is every row of a table, and the test split of a dataset.
        output: A file for the task's submission format or, with another ending, the records: `.jsonl`, `.csv`, `.tsv`
            or `.parquet`.
        logits: Add each example's `logits`: by label where the task has labels, and otherwise as a list.
        keep: False returns only each record's `id` and any `error`, so that `output` may be larger than memory.
        batch_tokens, max_regions, bf16, device, runtime: As for `evaluate_model`.
    """
    asked = {name: cell for name, cell in zip(ROW_FIELDS, (text, choices, rationales), strict=True) if cell is not None}
    if images and regions:
        raise UserError("Give --regions or --images, not both.")
    if data is not None and (asked or image is not None):
        raise UserError("--image, --text, --choices and --rationales go in place of --data.")
    if is_album := data is None and image is None:
        if not (images or regions):
            raise UserError("Give a table as --data, one photo as --image, or a folder or an index as --images.")
    elif images and all(map(is_index, places_of(images))):
        regions, images = images, None
    if data is None and (split or columns):
        raise UserError("--split and --column go with --data.")
    if labels is not None and asked:
        raise UserError(f"Give --labels or --{min(asked)}, not both. --template is the sentence for each label.")
    file = None if output is None else OwnedFile(output, "predict", [data])
    job = TableJob(model, task, labels, template, encoding, device, runtime, batch_tokens, max_regions, bf16)
    kept: list[Record] = []
    has_format = not is_album and type(job.task).write is not Task.write
    for_records = RECORD_SUFFIXES - {job.task.submission_suffix}
    is_submission = has_format and file is not None and file.path.suffix.lower() not in for_records
    if logits and is_submission:
        raise UserError(f"{output} would be the task's submission, which has no logits. Name a .jsonl file.")

    def answer(examples: Examples) -> Iterator[Record]:
        job.task.check(job.collator, examples, targets=False)
        size = min(ROWS_AT_ONCE, SHARES_AT_ONCE // (len(job.task.names) if isinstance(job.task, ZeroShot) else 1))
        for start in range(0, len(examples), size):
            rows = np.arange(start, min(start + size, len(examples)))
            part = examples if len(examples) <= size else examples.select(rows)
            yield from job.run(job.task.predict, part, *[True] * logits)

    def noted(record: Record) -> Record:
        is_whole = keep or is_submission
        kept.append(record if is_whole else {name: record[name] for name in ("id", "error") if name in record})
        return record

    with ExitStack() as stack:
        if is_album:
            row = job.read([_by_hand(job, asked, ["photo"])])
            records = _album_records(job, row, images, regions, extra_regions, answer)
        else:
            if data is None:
                photos = list(image) if isinstance(image, list | tuple) else [image]
                names = photos if regions or images else [_name_of(*pair) for pair in enumerate(photos, 1)]
                data = _by_hand(job, asked, [os.fspath(name) if isinstance(name, Path) else name for name in names])
                if not (regions or images):
                    regions = {
                        str(name): job.regions(photo, "the photo") for name, photo in zip(names, photos, strict=True)
                    }
            tables = as_tables(data, split, columns, "test", encoding, list_separator)
            rows = _numbered(job.read([table.whole() for table in tables]))
            rows, examples = stack.enter_context(job.tied(rows, regions, extra_regions, images))
            records = _table_records(job, rows, answer(examples))
        stack.callback(records.close)
        if file is not None and is_main() and not is_submission:
            with file.draft() as path:
                write_records(map(noted, records), path)
        else:
            deque(map(noted, records), 0)
        if file is not None and is_submission:
            on_main(lambda: _submit(job.task, kept, rows if job.skipped else examples, file))
    return kept


def _submit(task: Task, records: list[Record], examples: Examples, file: OwnedFile) -> None:
    with file.draft() as path:
        task.write(records, examples, path)


def _numbered(rows: Examples, start: int = 0) -> Examples:
    """Their places become their ids, and stay so when rows are left out."""
    return rows.with_column("id", pc.coalesce(rows.table["id"], pa.array(start + np.arange(len(rows))).cast("string")))


def _by_hand(job: TableJob, asked: Record, photos: Sequence[object]) -> Table:
    row = asked | ({"image": photos[0]} if len(photos) == 1 else {"images": photos})
    flags = {"image": "one --image", "images": "two photos after --image"} | {name: f"--{name}" for name in ROW_FIELDS}
    columns = {column.name: column.required for column in job.task.columns}
    if absent := [name for name, is_required in columns.items() if is_required and name not in row]:
        raise UserError(f"A {job.task.name} model needs {flags.get(absent[0], f'--data with `{absent[0]}`')}.")
    if unused := asked.keys() - columns.keys():
        raise UserError(f"A {job.task.name} model takes no --{min(unused)}.")
    if "text" in columns and not columns["text"] and job.fed.text == "some":
        row.setdefault("text", "")
    return Table(NumberedTable("The input", [(1, row)]))


def _name_of(number: int, photo: object) -> str:
    return parse_image(os.fsencode(str(photo)).decode(errors="replace")) if is_name(photo) else f"photo {number}"


def _album_records(
    job: TableJob, asked: Examples, images: Photos | None, regions: RegionsLike, more: RegionsLike, answer: Answer
) -> Generator[Record, None, None]:
    """`asked` is one row, which is repeated for each photo. One part of the album is held at a time."""
    places, done, extra = places_of(images) if images else [], 0, job.opened(more)
    job.fed.require_extra_regions(extra is not None)

    def records(paths: Mapping[str, str | None], source: RegionSource | None) -> Iterator[Record]:
        nonlocal done
        rows = _numbered(asked.select(np.zeros(len(paths))).with_column("image", pa.array(list(paths))), done)
        readable = rows.select(np.flatnonzero(~rows_showing(rows, job.skipped)))
        answers = answer(readable.with_regions(source, extra)) if source else iter(())
        for number, (key, path) in enumerate(paths.items(), done):
            found = {"error": _unreadable(key, job.skipped)} if key in job.skipped else next(answers)
            yield {"id": number, "image": key, "path": path} | found
        if (done := done + len(paths)) >= PHOTOS_AT_ONCE:
            logger.info("Answered %s photos.", f"{done:,}")

    for stored in [regions] if regions else filter(is_index, places):
        source = job.opened(stored)
        for paths in stored_photos(source, PHOTOS_AT_ONCE) if source else ():
            yield from records(paths, source)
    if folders := [place for place in places if not is_index(place)]:
        with open_photos(folders) as listed:
            pending = iter(listed.items())
            while part := list(islice(pending, PHOTOS_AT_ONCE)):
                with job.extracted(part, len(part)) as source:
                    paths = {key: file.origin if os.path.isfile(file.origin) else None for key, file in part}
                    yield from records(paths, source)
    if not done:
        raise UserError("None of the photos is where it was. Bring the index up to date with `uniter index --images`.")


def _table_records(job: TableJob, rows: Examples, answers: Iterator[Record]) -> Generator[Record, None, None]:
    """A column keeps one name throughout, also in the records that have only an error."""
    numbers, first = rows.each("row"), next(answers)
    tables = zip(job.tables, job.sizes, strict=True)
    cells = (row for table, size in tables for row in input_rows(table, job.task.columns, islice(numbers, size)))
    answers, taken = chain([first], answers), {*first, "error"}
    for index, (row, is_unreadable) in enumerate(zip(cells, rows_showing(rows, job.skipped), strict=True)):
        yield carrying(_unanswered(rows, index, job.skipped) if is_unreadable else next(answers), row, taken)


def _unanswered(rows: Examples, index: int, skipped: Mapping[str, str]) -> Record:
    key = next(key for key in rows.keys.take(rows.photos[index]).to_pylist() if key in skipped)
    return {"id": rows.rows([index])[0]["id"], "error": _unreadable(key, skipped)}


def _unreadable(key: str, skipped: Mapping[str, str]) -> str:
    return f"The photo '{key}' cannot be read: {skipped[key]}"
