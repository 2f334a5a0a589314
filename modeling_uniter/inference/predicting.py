"""`uniter predict` as a function: for a table, for every photo of an album, or for one."""

import logging
import os
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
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
from .opening import Model, RegionsLike

logger = logging.getLogger(__name__)

Records = Generator[Record, None, None]
Part = tuple[dict[str, str | None], RegionSource | None]  # of an album: each photo's path by its key, and their regions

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
    if data is None and image is None and not (images or regions):
        raise UserError("Give a table as --data, one photo as --image, or a folder or an index as --images.")
    if data is None and (split or columns):
        raise UserError("--split and --column go with --data.")
    if labels is not None and asked:
        raise UserError(f"Give --labels or --{min(asked)}, not both. --template is the sentence for each label.")
    file = None if output is None else OwnedFile(output, "predict", [data])
    job = TableJob(model, task, labels, template, encoding, batch_tokens, max_regions, bf16, device, runtime, {})
    if data is None and image is None:
        row = job.read([_by_hand(job, asked, ["photo"])])
        return _written(_album_records(job, row, images, regions, extra_regions, logits), file, keep)

    has_format, for_records = type(job.task).write is not Task.write, RECORD_SUFFIXES - {job.task.submission_suffix}
    is_submission = has_format and file is not None and file.path.suffix.lower() not in for_records
    if logits and is_submission:
        raise UserError(f"{output} would be the task's submission, which has no logits. Name a .jsonl file.")
    if data is None:
        photos = list(image) if isinstance(image, list | tuple) else [image]
        names = photos if regions or images else [_name_of(*pair) for pair in enumerate(photos, 1)]
        data = _by_hand(job, asked, [os.fspath(name) if isinstance(name, Path) else name for name in names])
        if not (regions or images):
            regions = {str(name): job.regions(photo, "the photo") for name, photo in zip(names, photos, strict=True)}
    tables = as_tables(data, split, columns, "test", encoding, list_separator)
    rows = _numbered(job.read([table.whole() for table in tables]))
    with job.tied(rows, regions, extra_regions, images) as (rows, examples):
        records = _table_records(job, rows, _answers(job, examples, logits))
        if file is None or not is_submission:
            return _written(records, file, keep)
        kept = list(records)
        on_main(lambda: _submit(job.task, kept, rows if job.skipped else examples, file))
        return kept


def _answers(job: TableJob, examples: Examples, logits: bool) -> Iterator[Record]:
    job.task.check(job.collator, examples, targets=False)
    size = min(ROWS_AT_ONCE, SHARES_AT_ONCE // (len(job.task.names) if isinstance(job.task, ZeroShot) else 1))
    for start in range(0, len(examples), size):
        rows = np.arange(start, min(start + size, len(examples)))
        part = examples if len(examples) <= size else examples.select(rows)
        yield from job.run(job.task.predict, part, *[True] * logits)


def _written(records: Records, file: OwnedFile | None, keep: bool) -> list[Record]:
    """Each is written as it comes."""
    kept: list[Record] = []

    def noted(record: Record) -> Record:
        kept.append(record if keep else {name: record[name] for name in ("id", "error") if name in record})
        return record

    with closing(records):
        if file is not None and is_main():
            with file.draft() as path:
                write_records(map(noted, records), path)
        else:
            deque(map(noted, records), 0)
    return kept


def _submit(task: Task, records: list[Record], examples: Examples, file: OwnedFile) -> None:
    with file.draft() as path:
        task.write(records, examples, path)


def _numbered(rows: Examples, start: int = 0) -> Examples:
    """Their places become their ids, and stay so when rows are left out."""
    return rows.with_column("id", pc.coalesce(rows.table["id"], pa.array(start + np.arange(len(rows))).cast("string")))


def _by_hand(job: TableJob, asked: Record, photos: Sequence[object]) -> Table:
    if len(photos) != 1 + job.paired:
        raise UserError(f"A {job.task.name} model needs {'two photos after' if job.paired else 'one'} --image.")
    job.require_fitting(asked, lambda name: f"--{name}" if name in ROW_FIELDS else f"--data with `{name}`")
    row = asked | ({"images": photos} if job.paired else {"image": photos[0]})
    if "text" in job.columns and job.fed.text == "some":
        row.setdefault("text", "")
    return Table(NumberedTable("The input", [(1, row)]))


def _name_of(number: int, photo: object) -> str:
    return parse_image(os.fsencode(str(photo)).decode(errors="replace")) if is_name(photo) else f"photo {number}"


def _album_records(
    job: TableJob, asked: Examples, images: Photos | None, regions: RegionsLike, more: RegionsLike, logits: bool
) -> Records:
    """`asked` is one row, which is repeated for each photo."""
    done, extra = 0, job.opened(more)
    job.fed.require_extra_regions(extra is not None)
    with closing(_album_parts(job, places_of(images or ()), regions)) as parts:
        for paths, source in parts:
            rows = _numbered(asked.select(np.zeros(len(paths))).with_column("image", pa.array(list(paths))), done)
            readable = rows.select(np.flatnonzero(~rows_showing(rows, job.skipped)))
            answers = _answers(job, readable.with_regions(source, extra), logits)
            for (key, path), found in zip(paths.items(), _or_errors(answers, rows, job.skipped), strict=True):
                yield {"id": found["id"], "image": key, "path": path} | found
            if (done := done + len(paths)) >= PHOTOS_AT_ONCE:
                logger.info("Answered %s photos.", f"{done:,}")
    if not done:
        raise UserError("None of the photos is where it was. Bring the index up to date with `uniter index --images`.")


def _album_parts(job: TableJob, places: list[PathLike], regions: RegionsLike) -> Generator[Part, None, None]:
    """One is held at a time."""
    for stored in [regions] if regions else filter(is_index, places):
        if source := job.opened(stored):
            yield from ((paths, source) for paths in stored_photos(source, PHOTOS_AT_ONCE))
    if folders := [place for place in places if not is_index(place)]:
        with open_photos(folders) as listed:
            pending = iter(listed.items())
            while part := list(islice(pending, PHOTOS_AT_ONCE)):
                with job.extracted(part, len(part)) as source:
                    yield {key: file.origin if os.path.isfile(file.origin) else None for key, file in part}, source


def _table_records(job: TableJob, rows: Examples, answers: Iterator[Record]) -> Records:
    """A column keeps one name throughout, also in the records that have only an error."""
    numbers, first = rows.each("row"), next(answers)
    tables = zip(job.tables, job.sizes, strict=True)
    cells = (row for table, size in tables for row in input_rows(table, job.task.columns, islice(numbers, size)))
    answers, taken = _or_errors(chain([first], answers), rows, job.skipped), {*first, "error"}
    for found, row in zip(answers, cells, strict=True):
        yield carrying(found, row, taken)


def _or_errors(answers: Iterator[Record], rows: Examples, skipped: Mapping[str, str]) -> Iterator[Record]:
    """For each row the next answer or, if one of its photos was skipped, the reason."""
    for index, is_unreadable in enumerate(rows_showing(rows, skipped)):
        if is_unreadable:
            key = next(key for key in rows.keys.take(rows.photos[index]).to_pylist() if key in skipped)
            yield {"id": rows.rows([index])[0]["id"], "error": f"The photo '{key}' cannot be read: {skipped[key]}"}
        else:
            yield next(answers)
