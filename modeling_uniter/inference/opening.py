"""Whatever a user names, ready for use: a model on its device, regions, and a table tied to them."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from accelerate import PartialState

from ..checkpoints.hub_files import is_export, local_folder
from ..checkpoints.loading import load_to_run, read_config, read_processor, task_to_run
from ..checkpoints.starter import located
from ..data.examples import Examples, TrainingInputs, for_training
from ..data.extraction import extractor_for
from ..data.store import MANIFEST, CappedSource, DictionarySource, RegionSource, RegionStore, UnitedSources
from ..data.table_photos import Photos, extract_named, without_photos
from ..data.tables import Table, TableSource, as_tables
from ..model.modeling_uniter import UniterPreTrainedModel
from ..original.databases import ImageDatabase, Selection, TextDatabase, is_image_database, is_text_database
from ..processing.extractor_base import Device, Extractor, choose_device
from ..processing.graphs import chosen_runtime
from ..processing.processing_uniter import UniterProcessor
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..tasks.registry import get_task
from .export import OnnxModel

Network = UniterPreTrainedModel | OnnxModel
Model = PathLike | tuple[Network, UniterProcessor]
Answers = Callable[[], Sequence[str] | None]  # the list that the original's VQA databases refer to
RegionsLike = PathLike | Mapping[str, Regions] | Sequence["RegionsLike"] | None


def open_model(model: PathLike, task: str | None) -> tuple[Network, UniterProcessor]:
    folder = local_folder(model := located(model, task))
    if is_export(folder):
        config = read_config(folder)
        export = OnnxModel(Path(folder), config, task_to_run(folder, config.task, task).name)
        return export.eval(), read_processor(folder, config)
    network, checkpoint = load_to_run(model, task)
    return network, checkpoint.processor


def on_device(
    model: Model, task: str | None, device: Device = None, runtime: str | None = None
) -> tuple[Network, UniterProcessor]:
    """A model that is loaded already stays where it is, unless a device is named. Its text tower runs beside it."""
    chosen_runtime(runtime)
    if isinstance(model, str | os.PathLike):
        if choose_device(device).type == "cuda" and "LOCAL_RANK" in os.environ:
            PartialState()  # joins the launch, which gives this process its GPU
        model, device = open_model(model, task), choose_device(device)
    network, processor = model
    if task not in (None, network.task):
        raise UserError(f"This model is loaded for {network.task}. Use `load_model(checkpoint, task='{task}')`.")
    if device is not None:
        network.to(choose_device(device))
    if processor.aligned and processor.extractor:
        processor.get_extractor(network.device, runtime)
    return network, processor


def open_regions(regions: RegionsLike, selection: Selection | None = None) -> RegionSource | None:
    """A store, a folder of stores, an image database of the original, a dictionary of `Regions`, or a list of them."""
    if regions is None or isinstance(regions, RegionSource):
        return regions
    if isinstance(regions, str | os.PathLike):
        if is_image_database(regions):
            return ImageDatabase(regions, selection)
        inside = [] if Path(regions, MANIFEST).exists() else sorted(Path(regions).glob(f"*/{MANIFEST}"))
        return open_regions([manifest.parent for manifest in inside]) if inside else RegionStore(regions)
    if isinstance(regions, Mapping):
        return DictionarySource(regions)
    sources = [source for part in regions if (source := open_regions(part, selection)) is not None]
    return UnitedSources(sources) if len(sources) > 1 else next(iter(sources), None)


def open_as_trained(regions: RegionsLike, fed: TrainingInputs, max_regions: int | None = None) -> RegionSource | None:
    """With the boxes chosen as they were in training, unless the database or `max_regions` says otherwise."""
    if (source := open_regions(regions, Selection.from_options(fed.selection or {}))) is None:
        return None
    count = fed.max_regions if max_regions is None and not is_selected(source) else max_regions
    return source if count is None else CappedSource(source, count)


def is_selected(source: RegionSource) -> bool:
    """Whether a `Selection` chose its boxes, as it does in an image database."""
    return isinstance(source, ImageDatabase) or any(map(is_selected, getattr(source, "sources", ())))


def with_databases(task: str, tables: Sequence[Table], answers: Answers) -> list[Table]:
    return [
        replace(table, source=TextDatabase(table.name, task, answers)) if is_text_database(table.source) else table
        for table in tables
    ]


def read_examples(task: str, tables: Sequence[Table]) -> Examples:
    """The tables' rows, united and checked, still without regions."""
    entry = get_task(task)
    return entry.prepare(Examples.read(task, tables, entry.columns))


def load_examples(
    task: str,
    data: TableSource,
    regions: RegionsLike = None,
    *,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    list_separator: str | None = None,
    extra_regions: RegionsLike = None,
    images: Photos | None = None,
    extractor: str | Extractor | None = None,
) -> Examples:
    """A task's examples, checked and tied to their regions: a dataset for `UniterTrainer` or `Trainer`.

    Args:
        task: The task whose columns to read.
        data: A table (a file, a `datasets` folder or object, a Hub name, a list of dictionaries) or a list of tables.
        regions: A store or its path, a list of them, or a dictionary of `Regions`.
        split: The dataset's splits, or the values of the table's `split` column, to keep, or "all". By default
            `train`, where there is one.
        columns: Our column names to the table's, such as `{"text": "caption"}`.
        encoding: That of a text file, if it is not UTF-8.
        list_separator: What separates the items of a list in a cell: `,`, `;`, `|` or "none".
        extra_regions: A second store, whose regions follow those of `regions` in each photo.
        images: Folders or archives of photos, to extract first into the store at the path `regions`.
        extractor: What extracts them, or those that the table itself holds or names by their paths.
    """
    wanted = get_task(task).columns
    tables = with_databases(task, as_tables(data, split, columns, None, encoding, list_separator), lambda: None)
    tables = [table.changed(role="train") if table.offers("train") else table for table in tables]
    tables = [for_training(table, wanted) for table in tables]
    examples = read_examples(task, tables)
    if images is not None or extractor is not None:
        if not isinstance(regions, str | os.PathLike):
            raise UserError("To extract photos, give as `regions` the path of the store to write.")
        chosen = extractor_for(regions, extractor)
        (examples,), report = extract_named([examples], tables, wanted, images, regions, lambda: chosen, is_cache=False)
        examples = without_photos(examples, report.skipped)
        return examples.with_regions(open_regions(Path(regions)), open_regions(extra_regions))
    return examples.with_regions(open_regions(regions), open_regions(extra_regions), as_written=True)
