"""`uniter evaluate` and `uniter predict` as functions."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState

from ..data.combined import CappedSource
from ..data.examples import Examples
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..runtime.files import PathLike, require_other_file
from ..tasks.prediction_files import RECORD_SUFFIXES, write_records
from ..tasks.registry import get_collator, get_task
from ..tasks.task import EVALUATION_TOKENS, Metrics, Record, label_names
from ..training.inputs import PhotoExtraction, as_tables, open_regions, read_examples
from .onnx_model import OnnxModel
from .opening import Model, on_device


def evaluate_model(
    model: Model,
    data: Any,
    *,
    regions: Any = None,
    extra_regions: Any = None,
    images: Any = None,
    task: str | None = None,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    shuffle_images: bool = False,
    batch_tokens: int = EVALUATION_TOKENS,
    max_regions: int | None = None,
    bf16: bool = False,
    **settings: Any,
) -> Metrics:
    """The task's metrics. The data arguments are those of `load_examples`.

    Args:
        model: A checkpoint, an adapter, an ONNX export, or the pair that `load_model` returns.
        task: By default the checkpoint's own; `retrieval` scores a pre-trained checkpoint zero-shot.
        shuffle_images: Give every example another photo, to show how much of the score depends on the photos.
        max_regions: Use only each photo's first, most confident, detected regions.
        bf16: Compute matrix products in bfloat16, which is faster only on hardware that has it.
        settings: The task's settings that shape batches, such as pre-training's `objectives`, and retrieval's
            `all_pairs=True`, which scores every pair jointly even if the checkpoint has a shortlist.
    """
    network, processor = on_device(model, task)
    entry = get_task(network.task)
    collator = get_collator(entry.name, processor, network.config, **settings)
    with _examples(network, processor, data, split, columns, regions, extra_regions, images, True) as examples:
        examples = _capped(examples, max_regions)
        entry.check(collator, examples, targets=True)
        scored = examples.with_shuffled_photos() if shuffle_images else examples
        with _precision(network, bf16):
            return entry.evaluate(network, collator, scored, batch_tokens)


def predict(
    model: Model,
    data: Any,
    *,
    regions: Any = None,
    extra_regions: Any = None,
    images: Any = None,
    task: str | None = None,
    split: str | None = None,
    columns: Mapping[str, str] | None = None,
    output: PathLike | None = None,
    batch_tokens: int = EVALUATION_TOKENS,
    max_regions: int | None = None,
    bf16: bool = False,
) -> list[Record]:
    """One record for each example, in order. The other arguments are those of `evaluate_model`.

    Args:
        output: A file for the task's submission format or, with another format's ending such as `.jsonl`, the records.
    """
    if output is not None and Path(output).is_dir():
        raise UserError(f"The output {output} is a folder. Name a file.")
    if output is not None:
        require_other_file(output, [data])
    network, processor = on_device(model, task)
    entry = get_task(network.task)
    collator = get_collator(entry.name, processor, network.config)
    with _examples(network, processor, data, split, columns, regions, extra_regions, images, False) as examples:
        examples = _capped(examples, max_regions)
        entry.check(collator, examples, targets=False)
        with _precision(network, bf16):
            records = entry.predict(network, collator, examples, batch_tokens)
        if output is not None and PartialState().is_main_process:
            if Path(output).suffix.lower() in RECORD_SUFFIXES - {entry.submission_suffix}:
                write_records(records, Path(output))
            else:
                entry.write(records, examples, Path(output))
    return records


def _capped(examples: Examples, count: int | None) -> Examples:
    if count is None:
        return examples
    extra = None if examples.extra is None else CappedSource(examples.extra, count)
    return examples.with_regions(CappedSource(examples.regions, count), extra)


def _precision(network: Any, bf16: bool) -> AbstractContextManager[Any]:
    if bf16 and isinstance(network, OnnxModel):
        raise UserError("An export keeps the precision that it was made in. Leave out --bf16.")
    return torch.autocast(network.device.type, torch.bfloat16) if bf16 else nullcontext()


@contextmanager
def _examples(
    network: Any,
    processor: UniterProcessor,
    data: Any,
    split: str | None,
    columns: Mapping[str, str] | None,
    regions: Any,
    extra_regions: Any,
    images: Any,
    targets: bool,
) -> Iterator[Examples]:
    if images and regions:
        raise UserError("Give --regions or --images, not both.")
    tables = as_tables(data, split, columns, role="validation" if targets else "test")
    examples = read_examples(network.task, tables, lambda: label_names(network.config))
    if targets:
        get_task(network.task).require_targets(examples)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        source = open_regions(regions)
        if source is None:
            extraction = PhotoExtraction(images, scratch, processor.get_extractor)
            source = extraction.run([examples], tables)
            if extraction.skipped:  # leaving them out would change the score, or drop rows of a submission
                raise UserError(f"These photos cannot be read: {', '.join(extraction.skipped):.300}. Replace them.")
        yield examples.with_regions(source, open_regions(extra_regions))
