"""Transformers pipelines for every task, and the many ways to call them."""

import math
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from itertools import count, groupby, islice
from numbers import Integral
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa
import torch
from transformers import Pipeline

from ..checkpoints.hub_files import local_folder
from ..data.examples import Examples
from ..data.store import RegionSource
from ..data.tables import joined_text
from ..processing.extractor_base import Device, choose_device
from ..processing.processing_uniter import HUB_OPTIONS, UniterProcessor, is_encoded, is_row, listed
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..tasks.classification import TEMPLATE, label_logits
from ..tasks.running import Inputs, alone, forward
from ..tasks.task import Record, best_first
from .answering import LABELS_INSTEAD, Answering, Row
from .opening import Network, open_as_trained, open_model

CANDIDATES = "candidate_labels"
DEFAULTS = {"top_k": 5, "hypothesis_template": TEMPLATE}
BATCH_SIZE = 8
ALIASES = {"question": "text", "images": "image"}
ROWS = "the first argument"


def open_named(name: str, task: str, options: Mapping[str, Any]) -> tuple[Network, UniterProcessor]:
    """`options` are those that `pipeline()` gives to `from_pretrained`."""
    if options.get("device_map") is not None:
        raise UserError("UNITER's pipelines run on one device. Give `device` instead of `device_map`.")
    hub = {option: options[option] for option in HUB_OPTIONS if option in options}
    model, processor = open_model(local_folder(name, **hub), task)
    dtype = options.get("dtype")
    return (model.to(dtype) if isinstance(dtype, torch.dtype) else model), processor


class UniterPipeline(Pipeline):
    """Each example gives a list of dictionaries, best first. docs/pipelines.md has every task's inputs and keys."""

    takes_labels = True

    def __init__(
        self,
        model: Network,
        name: str,
        task: str,
        processor: UniterProcessor | PathLike | None = None,
        device: Device = None,
        runtime: str | None = None,
        **options: object,
    ) -> None:
        if not hasattr(model, "tasks"):
            raise UserError(f"The pipeline {name} takes a UNITER model, not a {type(model).__name__}.")
        if not (processor := processor or model.name_or_path):
            raise UserError("Give the model's UniterProcessor as `processor`.")
        if isinstance(processor, str | os.PathLike):
            processor = UniterProcessor.from_pretrained(processor, trust_remote_code=False)
        if not isinstance(device, int):  # a number means what it does to Transformers
            is_placed = device is None and model.device.type != "cpu"
            model.to(device := model.device if is_placed else choose_device(device))
        options.pop("local_files_only", None)
        super().__init__(model.eval(), processor=processor, task=name, device=device, **options)
        self._answering = answering = Answering((self.model, processor), task, runtime=runtime)
        answering.fed.require_extra_regions(given=False)

        optional = ("text", "objects", *answering.task.input_targets)
        taken = [column for column in answering.columns.values() if column.required or column.name in optional]
        nestings = {column.name: _nesting(column.type) for column in taken}
        self._renamed = {theirs: ours for ours, theirs in answering.fed.columns.items() if ours in nestings}
        self._fields = {"image": 1, **nestings} if answering.paired else {"image": 0, **nestings, "boxes": 2}
        if self.takes_labels and answering.task.matches:
            self._fields[CANDIDATES] = 1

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
        given = {name: arguments.pop(name) for name in DEFAULTS if name in arguments}
        options = DEFAULTS | self._postprocess_params | self._sanitize_parameters(**given)[2]
        size = (self._batch_size or BATCH_SIZE) if batch_size is None else batch_size
        if size < 1:
            raise UserError(f"`batch_size` must be at least 1, not {size}.")
        regions, store = arguments.get("regions"), None
        if isinstance(regions, str | os.PathLike | Mapping):
            store, arguments["regions"] = open_as_trained(regions, self._answering.fed), None
        rows, gather = read_call(self._fields, self._renamed, image, text, arguments)

        def results() -> Iterator[object]:
            for labels, alike in groupby(enumerate(rows, 1), lambda numbered: _labels_of(numbered[1])):
                while batch := dict(islice(alike, size)):
                    yield from self.postprocess(self.forward(self.preprocess(batch, store), labels=labels, **options))

        return gather(results())

    def preprocess(self, rows: dict[int, Row], store: RegionSource | None = None) -> Examples:
        for number, row in rows.items():
            if CANDIDATES in row:
                if "text" in row or "image" not in row:
                    raise UserError(f"Example {number}: give `image` with either `text` or `{CANDIDATES}`.")
                rows[number] = row | LABELS_INSTEAD
            elif lacking := self._answering.lacking(row) if "image" in row else ["image"]:
                raise UserError(f"Example {number} needs `{lacking[0]}`. The inputs are: {', '.join(self._fields)}.")
        return self._answering.examples(rows, store)

    def _forward(
        self, examples: Examples, labels: list[object] | None, top_k: int | None, hypothesis_template: str
    ) -> list[Any]:
        if labels is not None:
            return self._classify(examples, labels, hypothesis_template, top_k)
        return self._rank(examples, self._answering.collator.inputs(examples, np.arange(len(examples))), top_k)

    def _rank(self, examples: Examples, inputs: Inputs, top_k: int | None) -> list[Any]:
        logits, task = forward(self.model, inputs).logits.float().cpu(), self._answering.task
        return [task.ranked(row, examples, index, self.model.config, top_k) for index, row in enumerate(logits)]

    def _classify(self, examples: Examples, labels: list[object], template: str, top_k: int | None) -> list[Any]:
        if not labels or "{}" not in template:
            raise UserError(f"Give at least one of `{CANDIDATES}`, and a `hypothesis_template` that holds {{}}.")
        sentences = [template.replace("{}", str(label)) for label in labels]
        with alone():  # under a launcher, each process's pipeline has photos of its own
            logits, joint = label_logits(self.model, self._answering.collator, examples, sentences)
        return [
            [
                {"label": labels[place], "score": score, "match": None if math.isnan(its[place]) else its[place]}
                for place, score in best_first(shares, top_k)
            ]
            for shares, its in zip(logits.softmax(1), joint.sigmoid().tolist(), strict=True)
        ]

    def postprocess(self, results: list[object]) -> list[object]:
        return results

    def save_pretrained(self, save_directory: PathLike, **options: object) -> None:
        """An ordinary checkpoint. Transformers would mark it as needing `trust_remote_code`, and omit the processor."""
        self.model.save_pretrained(save_directory, **options)
        self.processor.save_pretrained(save_directory)


class FillMaskPipeline(UniterPipeline):
    """It gives the records of Transformers' `fill-mask`."""

    takes_labels = False

    def _rank(self, examples: Examples, inputs: Inputs, top_k: int | None) -> list[Any]:
        tokenizer = self.processor.tokenizer
        masks = inputs["input_ids"] == tokenizer.mask_token_id
        if not masks.any(1).all():
            number = examples.values("row")[int(masks.any(1).int().argmin())]
            raise UserError(f"Example {number}: the text has no {tokenizer.mask_token} to fill.")
        shares = forward(self.model, inputs | {"objective": "mlm"}).logits.float().softmax(1).cpu()

        def filled(index: int, place: int, token: int, score: float) -> Record:
            ids = inputs["input_ids"][index, inputs["attention_mask"][index].bool()].tolist()
            ids[place] = token
            # As in Transformers: the other masks stay, and so the special tokens do.
            sequence = tokenizer.decode(ids, skip_special_tokens=int(masks[index].sum()) == 1).strip()
            word = tokenizer.decode([token]).strip()
            return {"score": score, "token": token, "token_str": word, "sequence": sequence}

        results: list[list[list[Record]]] = [[] for _ in range(len(examples))]
        for (index, place), row in zip(masks.nonzero().tolist(), shares[:, : len(tokenizer)], strict=True):
            results[index].append([filled(index, place, *best) for best in best_first(row, top_k)])
        return [by_mask[0] if len(by_mask) == 1 else by_mask for by_mask in results]


def _labels_of(row: Row) -> list[object] | None:
    if (given := row.get(CANDIDATES)) is None:
        return None
    return [label.strip() for label in given.split(",")] if isinstance(given, str) else listed(given)


def _nesting(kind: pa.DataType) -> int:
    return 1 + _nesting(kind.value_type) if hasattr(kind, "value_type") else 0


def read_call(
    fields: Mapping[str, int], renamed: Mapping[str, str], first: object, text: object, arguments: Row
) -> tuple[Iterable[Row], Callable[[Iterator[object]], object]]:
    """The many ways to call a pipeline as one stream of rows, and what gives the results the shape of the input.

    Args:
        first: A photo or several, or a row or several.
        fields: The task's inputs, and how deeply one example's value nests. One that nests deeper holds several.
        renamed: The training table's own names of columns, to ours.
    """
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
