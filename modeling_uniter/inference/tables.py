"""`uniter evaluate` and `uniter predict` as functions."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from ..data.columns import Column, as_list, parse_text
from ..data.examples import Examples
from ..data.table_photos import Photos, extract_named, rows_showing, without_photos
from ..data.tables import Table, TableSource, as_tables
from ..data.training_inputs import TrainingInputs
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.outputs import OwnedFile
from ..runtime.processes import gather, on_main
from ..tasks.prediction_files import RECORD_SUFFIXES, write_records
from ..tasks.registry import get_collator, get_task
from ..tasks.running import EVALUATION_TOKENS
from ..tasks.task import Metrics, Record, Task, label_names
from ..training.inputs import RegionsLike, open_as_trained, read_examples, with_databases
from .onnx_model import OnnxModel
from .opening import Model, Network, on_device

GROUP = "group_value"


def evaluate_model(
    model: Model,
    data: TableSource,
    *,
    regions: RegionsLike = None,
    extra_regions: RegionsLike = None,
    images: Photos | None = None,
    task: str | None = None,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    list_separator: str | None = None,
    group_by: str | None = None,
    shuffle_images: bool = False,
    batch_tokens: int = EVALUATION_TOKENS,
    max_regions: int | None = None,
    bf16: bool = False,
    **settings: object,
) -> Metrics:
    """The task's metrics. If some photos cannot be read, their rows are left out and `skipped` names them.

    Args:
        model: A checkpoint, an adapter, an ONNX export, or the pair that `load_model` returns.
        data, regions, extra_regions, columns, encoding, list_separator: As for `load_examples`.
        images: Folders or archives of photos to extract, in place of `regions`.
        task: By default the checkpoint's own; `retrieval` scores a pre-trained checkpoint zero-shot.
        split: The splits to score, or "all". Of several, the default is the validation split, or else the test split.
        group_by: A column. `groups` then has the metrics and `count` of the rows of each of its values.
        shuffle_images: Give every example another photo, to show how much of the score depends on the photos.
        batch_tokens: The padded tokens in a batch.
        max_regions: Use only each photo's first, most confident, detected regions.
        bf16: Compute matrix products in bfloat16, which is faster only on hardware that has it.
        settings: The task's settings that shape batches, such as pre-training's `objectives`, and retrieval's
            `all_pairs=True`, which scores every pair jointly even if the checkpoint has a shortlist.
    """
    network, processor = on_device(model, task)
    entry = get_task(str(network.task))
    collator = get_collator(entry.name, processor, network.config, **settings)
    tables, rows = _read(entry, network, as_tables(data, split, columns, "evaluation", encoding, list_separator))
    if group_by is not None:
        rows = Examples(rows.task, rows.table.append_column(GROUP, _groups(tables, rows, group_by)))
    entry.require_targets(rows)
    with _tied(network, processor, tables, rows, regions, extra_regions, images, max_regions) as (_, examples, skipped):
        entry.check(collator, examples, targets=True)

        def scores(part: Examples) -> Metrics:
            with _precision(network, bf16):
                shown = (
                    part.with_shuffled_photos() if shuffle_images and (part is examples or len(part.keys) > 1) else part
                )
                return entry.evaluate(network, collator, shown, batch_tokens)

        metrics = scores(examples)
        if group_by is not None:
            groups = examples.table.select([GROUP]).append_column("index", pa.array(np.arange(len(examples))))
            members = groups.group_by(GROUP, use_threads=False).aggregate([("index", "list")]).sort_by(GROUP)
            metrics["groups"] = {
                value: scores(examples.select(indices)) | {"count": len(indices)}
                for value, indices in zip(members[GROUP].to_pylist(), members["index_list"].to_pylist(), strict=True)
            }
    return metrics | {"skipped": list(skipped)} if skipped else metrics


def predict(
    model: Model,
    data: TableSource,
    *,
    regions: RegionsLike = None,
    extra_regions: RegionsLike = None,
    images: Photos | None = None,
    task: str | None = None,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    list_separator: str | None = None,
    output: PathLike | None = None,
    batch_tokens: int = EVALUATION_TOKENS,
    max_regions: int | None = None,
    bf16: bool = False,
) -> list[Record]:
    """One record for each example, in order. One whose photo cannot be read has its `id` and an `error`.

    Args:
        model, data, regions, extra_regions, images, task, columns, encoding, list_separator: As for `evaluate_model`.
        split: The splits to predict for. The default is every row of a table, and the test split of a dataset.
        output: A file for the task's submission format or, with another format's ending such as `.jsonl`, the records.
        batch_tokens, max_regions, bf16: As for `evaluate_model`.
    """
    file = None if output is None else OwnedFile(output, "predict", [data])
    network, processor = on_device(model, task)
    entry = get_task(str(network.task))
    collator = get_collator(entry.name, processor, network.config)
    tables = as_tables(data, split, columns, "test", encoding, list_separator)
    tables, rows = _read(entry, network, tables, predicting=True)
    places = pa.array(np.arange(len(rows))).cast(pa.string())  # they stay the ids when rows are left out
    rows = rows.with_column("id", pc.coalesce(rows.table["id"], places))
    with _tied(network, processor, tables, rows, regions, extra_regions, images, max_regions) as tied:
        rows, examples, skipped = tied
        entry.check(collator, examples, targets=False)
        with _precision(network, bf16):
            answers = iter(entry.predict(network, collator, examples, batch_tokens))
        unreadable = enumerate(rows_showing(rows, skipped))
        records = [_unanswered(rows, index, skipped) if is_bad else next(answers) for index, is_bad in unreadable]
        if file is not None:
            on_main(lambda: _write(entry, records, rows if skipped else examples, file))
    return records


def _read(
    entry: Task, network: Network, tables: Sequence[Table], predicting: bool = False
) -> tuple[list[Table], Examples]:
    columns, fed = entry.columns, TrainingInputs.of(network.config)
    tables = with_databases(entry.name, tables, lambda: label_names(network.config))
    tables = [fed.reading(table.whole() if predicting else table, columns) for table in tables]
    identifier = next(column for column in columns if column.name == "id")
    tables = [table.mapped({"id": found[0]} if (found := table.aliases_of(identifier)) else {}) for table in tables]
    examples = read_examples(entry.name, tables)
    fed.require_text(examples)
    return tables, examples


def _groups(tables: Sequence[Table], rows: Examples, column: str) -> pa.Array:
    """Each example's cell as text, which is empty where the cell is."""
    cells: dict[tuple[str, int], str] = {}
    for table in tables:
        if not table.has(column):
            raise UserError(f"{table.name} has no column `{column}` to group by. It has: {', '.join(table.header)}.")
        read = table.changed(columns={GROUP: column}).read([Column(GROUP, pa.string(), _parse_group)])
        cells |= {(row["source"], row["row"]): row[GROUP] or "" for row in read.to_pylist()}
    return pa.array([cells.get(place, "") for place in zip(rows.each("source"), rows.each("row"), strict=True)])


def _parse_group(cell: object) -> str:
    return ", ".join(map(str, items)) if (items := as_list(cell)) is not None else parse_text(cell)


@contextmanager
def _tied(
    network: Network,
    processor: UniterProcessor,
    tables: Sequence[Table],
    rows: Examples,
    regions: RegionsLike,
    extra_regions: RegionsLike,
    images: Photos | None,
    max_regions: int | None,
) -> Iterator[tuple[Examples, Examples, dict[str, str]]]:
    """Every row, those that can be answered with their regions as in training, and why photos cannot be read."""
    if images and regions:
        raise UserError("Give --regions or --images, not both.")
    fed = TrainingInputs.of(network.config)
    source, extra = (open_as_trained(named, fed, max_regions) for named in (regions, extra_regions))
    fed.require_extra_regions(extra is not None)
    with ExitStack() as stack:
        skipped: dict[str, str] = {}
        if source is None:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
            store, is_shared = _common_folder(scratch)
            columns, extractor = get_task(rows.task).columns, partial(processor.get_extractor, network.device)
            (rows,), report = extract_named([rows], tables, columns, images, store, extractor, is_shared)
            source, skipped = open_as_trained(store, fed, max_regions), report.reasons
        yield rows, without_photos(rows, skipped).with_regions(source, extra), skipped


def _common_folder(own: Path) -> tuple[Path, bool]:
    """The main process's folder, if every process of the launch can see it: on several machines they may not."""
    main, *others = gather(own)
    return (main, True) if others and all(gather(main.is_dir())) else (own, False)


def _unanswered(rows: Examples, index: int, skipped: Mapping[str, str]) -> Record:
    key = next(key for key in rows.keys.take(rows.photos[index]).to_pylist() if key in skipped)
    return {"id": rows.rows([index])[0]["id"], "error": f"The photo '{key}' cannot be read: {skipped[key]}"}


def _write(entry: Task, records: list[Record], examples: Examples, file: OwnedFile) -> None:
    with file.draft() as path:
        if path.suffix.lower() in RECORD_SUFFIXES - {entry.submission_suffix}:
            write_records(records, path)
        else:
            entry.write(records, examples, path)


def _precision(network: Network, bf16: bool) -> AbstractContextManager[object]:
    if bf16 and isinstance(network, OnnxModel):
        raise UserError("An export keeps the precision that it was made in. Leave out --bf16.")
    return torch.autocast(network.device.type, torch.bfloat16) if bf16 else nullcontext()
