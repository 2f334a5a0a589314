"""`uniter predict` as a function."""

from collections import deque
from collections.abc import Iterator, Mapping
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..data.examples import Examples
from ..data.table_photos import Photos, rows_showing
from ..data.tables import TableSource, as_tables
from ..processing.devices import Device
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.outputs import OwnedFile
from ..runtime.processes import is_main, on_main
from ..tasks.prediction_files import RECORD_SUFFIXES, write_records
from ..tasks.running import EVALUATION_TOKENS
from ..tasks.task import Record, Task
from ..training.inputs import RegionsLike
from .opening import Model
from .records import carrying, input_rows
from .table_job import Labels, TableJob

ROWS_AT_ONCE = 8192


def predict(
    model: Model,
    data: TableSource,
    *,
    regions: RegionsLike = None,
    extra_regions: RegionsLike = None,
    images: Photos | None = None,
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
) -> list[Record]:
    """One record for each example, in order, with its row's columns. One whose photo cannot be read has an `error`.

    Args:
        model, data, regions, extra_regions, images, task, columns, encoding, list_separator: As for `evaluate_model`.
        labels, template: As for `evaluate_model`.
        split: The splits to predict for. The default is every row of a table, and the test split of a dataset.
        output: A file for the task's submission format or, with another ending, the records: `.jsonl`, `.csv`, `.tsv`
            or `.parquet`.
        logits: Add each example's `logits`: by label where the task has labels, and otherwise as a list.
        keep: False returns only each record's `id` and any `error`, so that `output` may be larger than memory.
        batch_tokens, max_regions, bf16, device: As for `evaluate_model`.
    """
    if images and regions:
        raise UserError("Give --regions or --images, not both.")
    file = None if output is None else OwnedFile(output, "predict", [data])
    job, kept = TableJob(model, task, labels, template, encoding, device), list[Record]()
    is_submission = file is not None and _is_submission(job.task, file)
    if logits and is_submission:
        raise UserError(f"{output} would be the task's submission, which has no logits. Name a .jsonl file.")
    rows = job.read([table.whole() for table in as_tables(data, split, columns, "test", encoding, list_separator)])
    places = pa.array(np.arange(len(rows))).cast(pa.string())  # they stay the ids when rows are left out
    rows = rows.with_column("id", pc.coalesce(rows.table["id"], places))
    with job.tied(rows, regions, extra_regions, images, max_regions) as (rows, examples):
        job.task.check(job.collator, examples, targets=False)

        def answers() -> Iterator[Record]:
            for start in range(0, len(examples), ROWS_AT_ONCE):
                part = examples.select(np.arange(start, min(start + ROWS_AT_ONCE, len(examples))))
                with job.precision(bf16):
                    found = job.task.predict(job.network, job.collator, part, batch_tokens, *[True] * logits)
                yield from found

        def records() -> Iterator[Record]:
            for record in _with_rows(job, rows, answers()):
                is_whole = keep or is_submission
                kept.append(record if is_whole else {name: record[name] for name in ("id", "error") if name in record})
                yield record

        if file is not None and is_main() and not is_submission:
            with file.draft() as path:
                write_records(records(), path)
        else:
            deque(records(), 0)
        if file is not None and is_submission:
            on_main(lambda: _submit(job.task, kept, rows if job.skipped else examples, file))
    return kept


def _is_submission(task: Task, file: OwnedFile) -> bool:
    is_for_records = file.path.suffix.lower() in RECORD_SUFFIXES - {task.submission_suffix}
    return not is_for_records and type(task).write is not Task.write


def _submit(task: Task, records: list[Record], examples: Examples, file: OwnedFile) -> None:
    with file.draft() as path:
        task.write(records, examples, path)


def _with_rows(job: TableJob, rows: Examples, answers: Iterator[Record]) -> Iterator[Record]:
    """A column keeps one name throughout, also in the records that have only an error."""
    numbers, first = rows.each("row"), next(answers)
    tables = zip(job.tables, job.sizes, strict=True)
    cells = (row for table, size in tables for row in input_rows(table, job.task.columns, islice(numbers, size)))
    answers, taken = chain([first], answers), {*first, "error"}
    for index, (row, is_unreadable) in enumerate(zip(cells, rows_showing(rows, job.skipped), strict=True)):
        yield carrying(_unanswered(rows, index, job.skipped) if is_unreadable else next(answers), row, taken)


def _unanswered(rows: Examples, index: int, skipped: Mapping[str, str]) -> Record:
    key = next(key for key in rows.keys.take(rows.photos[index]).to_pylist() if key in skipped)
    return {"id": rows.rows([index])[0]["id"], "error": f"The photo '{key}' cannot be read: {skipped[key]}"}
