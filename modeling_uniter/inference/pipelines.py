"""Transformers pipelines for every task. The tasks themselves load on first use, so that registering is cheap."""

import math
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, islice
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self, TypeGuard

import torch
from transformers import Pipeline, pipelines

from ..processing.extractor_base import Device, choose_device, plugin_names
from ..processing.processing_uniter import HUB_OPTIONS, UniterProcessor, is_encoded, is_row
from ..runtime.errors import UserError
from ..runtime.files import PathLike

if TYPE_CHECKING:
    from ..data.store import RegionSource
    from .answering import Batch
    from .opening import Network

Row = dict[str, object]

PREFIX, FILL_MASK = "uniter-", "uniter-fill-mask"
BORROWED_TASKS = {"visual-question-answering": "vqa", "vqa": "vqa", FILL_MASK: "pretrain"}
DEFAULTS = {"top_k": 5, "hypothesis_template": "a photo of {}"}
BATCH_SIZE = 8
ALIASES = {"question": "text", "images": "image"}
ROWS = "the first argument"


def register_pipelines(tasks: Iterable[str]) -> None:
    """A plugin's entry point is named after its task, so its pipeline is known before the plugin is imported."""
    for name in (*BORROWED_TASKS, *(PREFIX + task for task in (*tasks, *plugin_names()))):
        if name not in pipelines.PIPELINE_REGISTRY.supported_tasks:
            pipelines.PIPELINE_REGISTRY.register_pipeline(name, UniterPipeline, _NamedModel, type="multimodal")
            getattr(pipelines, "REMOVED_TASKS", {}).pop(name, None)  # Transformers would refuse it before looking it up


@dataclass
class _NamedModel:
    """`pipeline()` takes this for the model, and the pipeline loads it: also adapters, exports and borrowed heads."""

    name: str
    options: dict[str, Any]
    device = None

    @classmethod
    def from_pretrained(cls, name: str, **options: object) -> Self:
        return cls(name, options)

    def load(self, task: str) -> "tuple[Network, UniterProcessor]":
        from ..checkpoints.hub_files import local_folder
        from .opening import open_model

        if self.options.get("device_map") is not None:
            raise UserError("UNITER's pipelines run on one device. Give `device` instead of `device_map`.")
        hub = {name: self.options[name] for name in HUB_OPTIONS if name in self.options}
        model, processor = open_model(local_folder(self.name, **hub), task)
        dtype = self.options.get("dtype")
        return (model.to(dtype) if isinstance(dtype, torch.dtype) else model), processor


class UniterPipeline(Pipeline):
    """Each example gives a list of dictionaries, best first. docs/pipelines.md has every task's inputs and keys."""

    _load_processor = _load_tokenizer = False
    _load_image_processor = _load_video_processor = _load_feature_extractor = False

    def __init__(
        self,
        model: "Network | _NamedModel",
        task: str,
        processor: UniterProcessor | PathLike | None = None,
        device: Device = None,
        runtime: str | None = None,
        **options: object,
    ) -> None:
        from .answering import CANDIDATES, Answering

        entry, own = BORROWED_TASKS.get(task, task.removeprefix(PREFIX)), None
        if isinstance(model, _NamedModel):
            model, own = model.load(entry)
        if not hasattr(model, "tasks"):
            raise UserError(f"The pipeline {task} takes a UNITER model, not a {type(model).__name__}.")
        processor = processor or own or model.name_or_path
        if not processor:
            raise UserError("Give the model's UniterProcessor as `processor`.")
        if isinstance(processor, str | os.PathLike):
            processor = UniterProcessor.from_pretrained(processor, trust_remote_code=False)
        if not isinstance(device, int):  # a number means what it does to Transformers
            is_placed = device is None and model.device.type != "cpu"
            model.to(device := model.device if is_placed else choose_device(device))
        options.pop("local_files_only", None)
        super().__init__(model.eval(), processor=processor, task=task, device=device, **options)
        self._answering = Answering((self.model, processor), entry, runtime=runtime)
        self._answering.fed.require_extra_regions(given=False)
        if task == FILL_MASK:
            del self._answering.fields[CANDIDATES]

    def _sanitize_parameters(self, **options: object) -> tuple[Row, Row, Row]:
        if unknown := sorted(options.keys() - DEFAULTS.keys()):
            raise UserError(f"This pipeline has no option `{unknown[0]}`. It has: {', '.join(DEFAULTS)}.")
        if (top_k := options.get("top_k")) is not None and not (isinstance(top_k, Integral) and int(top_k) >= 1):
            raise UserError(f"`top_k` must be at least 1, or None for all, not {top_k!r}.")
        return {}, {}, options

    def __call__(
        self, image: object = None, text: object = None, *, batch_size: int | None = None, **arguments: object
    ) -> object:
        """One example gives its result, lists give a list, and a dataset or generator gives an iterator."""
        from .inputs import open_as_trained

        given = {name: arguments.pop(name) for name in DEFAULTS if name in arguments}
        options = DEFAULTS | self._postprocess_params | self._sanitize_parameters(**given)[2]
        size = (self._batch_size or BATCH_SIZE) if batch_size is None else batch_size
        if size < 1:
            raise UserError(f"`batch_size` must be at least 1, not {size}.")
        regions, store = arguments.get("regions"), None
        if isinstance(regions, str | os.PathLike | Mapping):
            store, arguments["regions"] = open_as_trained(regions, self._answering.fed), None
        rows, gather = read_call(self._answering.fields, self._answering.renamed, image, text, arguments)

        def results() -> Iterator[object]:
            numbered = enumerate(rows, 1)
            while batch := dict(islice(numbered, size)):
                yield from self.postprocess(self.forward(self.preprocess(batch, store=store), **options))

        return gather(results())

    def preprocess(self, rows: Mapping[int, Row], store: "RegionSource | None" = None) -> "Batch":
        return self._answering.batch(rows, store)

    def _forward(self, batch: "Batch", top_k: int | None, hypothesis_template: str) -> list[object]:
        return self._answering.answer(batch, top_k, hypothesis_template, self.task == FILL_MASK)

    def postprocess(self, results: list[object]) -> list[object]:
        return results

    def save_pretrained(self, save_directory: PathLike, **options: object) -> None:
        """An ordinary checkpoint. Transformers would mark it as needing `trust_remote_code`, and omit the processor."""
        self.model.save_pretrained(save_directory, **options)
        self.processor.save_pretrained(save_directory)


def read_call(
    fields: Mapping[str, int], renamed: Mapping[str, str], first: object, text: object, arguments: Row
) -> tuple[Iterable[Row], Callable[[Iterator[object]], object]]:
    """The many ways to call a pipeline as one stream of rows, and what gives the results the shape of the input.

    Args:
        first: A photo or several, or a row or several.
        fields: The task's inputs, and how deeply one example's value nests. One that nests deeper holds several.
        renamed: The training table's own names of columns, to ours.
    """
    from ..data.tables import joined_text

    if (regions := arguments.pop("regions", None)) is not None:
        arguments["images" if "image" in arguments else "image"] = regions
    datasets = sys.modules.get("datasets")  # it takes a second to import, and whoever has a dataset has done so
    if datasets and isinstance(first, datasets.DatasetDict | datasets.IterableDatasetDict):
        raise UserError(f"Give one split of this dataset: {', '.join(map(str, first))}.")
    has_rows = _holds_rows(first)
    given = [("image", None if has_rows else first), ("text", text), *arguments.items()]
    shared = _named(((name, value) for name, value in given if value is not None), fields, strict=True)
    streams = {
        name: value for name, value in shared.items() if _is_stream(value) and _depth(name, value) > fields[name]
    }
    if has_rows and _is_stream(first):
        streams[ROWS] = first
    counts = {name: len(values) for name, values in streams.items() if isinstance(values, Sized)}
    if len(set(counts.values())) > 1:
        found = " but ".join(f"{length} of `{name}`" for name, length in counts.items())
        raise UserError(f"There are {found}. Give as many of each, or just one.")

    def read(own: Row) -> Row:
        if not has_rows:
            return shared | own
        if not is_row(row := own.pop(ROWS, first)):  # a stream of photos
            return shared | own | {"image": row}
        cells = {name: cell for name, cell in row.items() if cell is not None}
        cells |= {ours: cells.pop(theirs) for theirs, ours in renamed.items() if theirs in cells}
        cells |= {ours: text for theirs, ours in renamed.items() if (text := joined_text(cells, ours, theirs))}
        # A dataset's other columns, its targets included, are passed over.
        named = (("image" if name == "regions" else name, cell) for name, cell in cells.items())
        return _named(named, fields, strict=False) | shared | own

    if not streams:
        return [read({})], next
    is_in_memory = all(isinstance(values, list | tuple) or hasattr(values, "ndim") for values in streams.values())
    return map(read, _side_by_side(streams)), list if is_in_memory else iter


def _side_by_side(streams: Mapping[str, Iterable[object]]) -> Iterator[Row]:
    running = {name: iter(values) for name, values in streams.items()}
    for number in count(1):
        try:
            row = {name: value for name, values in running.items() for value in islice(values, 1)}
        except OSError as error:  # a dataset decodes its photos as it is read
            raise UserError(f"Example {number} cannot be read: {error}") from error
        if not row:
            return
        if ended := running.keys() - row.keys():
            raise UserError(f"`{min(ended)}` ends before example {number}. Give as many of each, or just one.")
        yield row


def _named(pairs: Iterable[tuple[str, object]], fields: Collection[str], strict: bool) -> Row:
    row = {}
    for given, value in pairs:
        if (name := ALIASES.get(given, given)) in row:
            raise UserError(f"`{name}` is given twice, once as `{given}`.")
        if name in fields:
            row[name] = value
        elif strict:
            raise UserError(f"This pipeline takes no `{given}`. It takes: {', '.join(fields)}, regions.")
    return row


def _is_stream(value: object) -> TypeGuard[Iterable[object]]:
    """A list, an array, a generator, a dataset or its column. PyTorch's datasets, as `KeyDataset`, only have items."""
    is_dataset = hasattr(value, "__getitem__") and hasattr(value, "__len__")
    return (is_dataset or isinstance(value, Iterable)) and not is_encoded(value) and getattr(value, "ndim", 1) > 0


def _holds_rows(value: object) -> bool:
    if isinstance(value, list | tuple):
        return not value or is_row(value[0])
    return is_row(value) or (_is_stream(value) and not hasattr(value, "ndim"))


def _depth(name: str, value: object) -> float:
    """A picture's own axes do not count. A generator cannot be looked into, and is taken to hold several."""
    if not _is_stream(value):
        return 0
    if (axes := getattr(value, "ndim", 1)) > 1:
        return max(axes - 3, 0) if name == "image" else axes
    with suppress(OSError):  # it is named when its turn comes
        return math.inf if isinstance(value, Iterator) else 1 + _depth(name, next(iter(value), None))
    return math.inf
