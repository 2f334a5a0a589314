"""`uniter evaluate` as a function."""

import os
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from ..data.columns import Column, as_list, parse_text
from ..data.examples import Examples
from ..data.table_photos import Photos, is_index, places_of
from ..data.tables import Table, TableSource, as_tables
from ..processing.devices import Device
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.processes import on_main
from ..tasks.running import EVALUATION_TOKENS
from ..tasks.task import Metrics
from .inputs import RegionsLike
from .opening import Model
from .pages import page_file
from .table_job import Labels, TableJob

GROUP = "group_value"


def evaluate_model(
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
    group_by: str | None = None,
    html: PathLike | None = None,
    against: Model | None = None,
    against_regions: RegionsLike = None,
    shuffle_images: bool = False,
    batch_tokens: int = EVALUATION_TOKENS,
    max_regions: int | None = None,
    bf16: bool = False,
    device: Device = None,
    **settings: object,
) -> Metrics:
    """The task's metrics. If some photos cannot be read, their rows are left out and `skipped` names them.

    Args:
        model: A checkpoint, an adapter, an ONNX export, or the pair that `load_model` returns.
        data, regions, extra_regions, columns, encoding, list_separator: As for `load_examples`.
        images: Folders or archives of photos to extract, or indexes, in place of `regions`. With both, they are only
            for `html`.
        task: By default the checkpoint's own; `retrieval` scores a pre-trained checkpoint zero-shot.
        labels: Class names, or a file of them. A model that matches texts to photos then classifies by them alone.
        template: The sentence that each of them is put into; by default "a photo of {}".
        split: The splits to score, or "all". Of several, the default is the validation split, or else the test split.
        group_by: A column. `groups` then has the metrics and `count` of the rows of each of its values.
        html: A file for a page of the scores, by group and by class, and of the most confident mistakes.
        against: Another model for the task. `against` then has its metrics, and `difference` has this model's minus
            those, each as `value` with `low` and `high`: a paired 95% interval over photos.
        against_regions: Its regions, if it reads other features than `regions`.
        shuffle_images: Give every example another photo, to show how much of the score depends on the photos.
        batch_tokens: The padded tokens in a batch.
        max_regions: Use only each photo's first, most confident, detected regions.
        bf16: Compute matrix products in bfloat16, which is faster only on hardware that has it.
        device: Such as "cpu", "cuda:1" or "mps". By default a CUDA device if there is one, else the CPU; a model that
            is loaded already stays where it is.
        settings: The task's settings that shape batches, such as pre-training's `objectives`, and retrieval's
            `all_pairs=True`, which scores every pair jointly even if the checkpoint has a shortlist.
    """
    if not regions and images and all(map(is_index, places_of(images))):
        regions, images = images, None
    if images and regions and html is None:
        raise UserError("Give --regions or --images, not both.")
    if against_regions and against is None:
        raise UserError("--against-regions goes with --against.")
    page = None if html is None else page_file(html, "evaluate", [data])
    job = TableJob(model, task, labels, template, encoding, device, **settings)
    rival = against and TableJob(against, job.task.name, labels, template, encoding, device, **settings)
    tables = as_tables(data, split, columns, "evaluation", encoding, list_separator)
    rows = job.read(tables)
    if group_by is not None:
        rows = Examples(rows.task, rows.table.append_column(GROUP, _groups(job.tables, rows, group_by)))
    job.task.require_targets(rows)

    def shown(part: Examples) -> Examples:
        return part.with_shuffled_photos() if shuffle_images else part

    with job.tied(rows, regions, extra_regions, images, max_regions) as (_, examples):
        job.task.check(job.collator, examples, targets=True)
        with job.precision(bf16):
            if page or rival:
                metrics, judged = job.task.review(job.network, job.collator, shown(examples), batch_tokens)
            else:
                metrics = job.task.evaluate(job.network, job.collator, shown(examples), batch_tokens)
            for value, part in _by_group(examples).items() if group_by is not None else ():
                scores = job.task.evaluate(
                    job.network, job.collator, shown(part) if len(part.keys) > 1 else part, batch_tokens
                )
                metrics.setdefault("groups", {})[value] = scores | {"count": len(part)}
        if rival:
            from .comparison import paired_difference  # SciPy and scikit-learn take seconds to import

            its_regions = against_regions or regions
            with rival.tied(rival.read(tables), its_regions, extra_regions, images, max_regions) as (_, same):
                rival.task.check(rival.collator, same, targets=True)
                with rival.precision(bf16):
                    metrics["against"], other = rival.task.review(
                        rival.network, rival.collator, shown(same), batch_tokens
                    )
            metrics["difference"] = paired_difference(judged, other, examples.photo_hashes[examples.photos[:, 0]])
        if job.skipped:
            metrics["skipped"] = list(job.skipped)
        if page:
            from .mistakes_page import write_mistakes  # it needs scikit-learn too

            name = os.fspath(model) if isinstance(model, str | os.PathLike) else job.network.name_or_path
            on_main(lambda: write_mistakes(page, name, metrics, judged, shown(examples), job, images))
    return metrics


def _by_group(examples: Examples) -> dict[str, Examples]:
    groups = examples.table.select([GROUP]).append_column("index", pa.array(np.arange(len(examples))))
    members = groups.group_by(GROUP, use_threads=False).aggregate([("index", "list")]).sort_by(GROUP)
    return dict(zip(members[GROUP].to_pylist(), map(examples.select, members["index_list"].to_pylist()), strict=True))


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
