"""Transformers pipelines for every task. The tasks themselves load on first use, so that registering is cheap."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import torch
from transformers import Pipeline, pipelines

from ..processing.extractor_base import Device, choose_device, plugin_names
from ..processing.processing_uniter import HUB_OPTIONS, UniterProcessor
from ..runtime.errors import UserError
from ..runtime.files import PathLike

if TYPE_CHECKING:
    from ..data.store import RegionSource
    from .answering import Batch
    from .opening import Network
    from .pipeline_inputs import Row

PREFIX, FILL_MASK = "uniter-", "uniter-fill-mask"
BORROWED_TASKS = {"visual-question-answering": "vqa", "vqa": "vqa", FILL_MASK: "pretrain"}
DEFAULTS = {"top_k": 5, "hypothesis_template": "a photo of {}"}
BATCH_SIZE = 8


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
        self._answering = Answering((self.model, processor), entry)
        self._answering.fed.require_extra_regions(given=False)
        if task == FILL_MASK:
            del self._answering.fields[CANDIDATES]

    def _sanitize_parameters(self, **options: object) -> "tuple[Row, Row, Row]":
        if unknown := sorted(options.keys() - DEFAULTS.keys()):
            raise UserError(f"This pipeline has no option `{unknown[0]}`. It has: {', '.join(DEFAULTS)}.")
        if (count := options.get("top_k")) is not None and not (isinstance(count, Integral) and int(count) >= 1):
            raise UserError(f"`top_k` must be at least 1, or None for all, not {count!r}.")
        return {}, {}, options

    def __call__(
        self, image: object = None, text: object = None, *, batch_size: int | None = None, **arguments: object
    ) -> object:
        """One example gives its result, lists give a list, and a dataset or generator gives an iterator."""
        from .inputs import open_as_trained
        from .pipeline_inputs import read_call

        given = {name: arguments.pop(name) for name in DEFAULTS if name in arguments}
        options = DEFAULTS | self._postprocess_params | self._sanitize_parameters(**given)[2]
        size = (self._batch_size or BATCH_SIZE) if batch_size is None else batch_size
        if size < 1:
            raise UserError(f"`batch_size` must be at least 1, not {size}.")
        regions, store = arguments.get("regions"), None
        if isinstance(regions, str | os.PathLike | Mapping):
            store, arguments["regions"] = open_as_trained(regions, self._answering.fed), None
        call = read_call(self._answering.fields, self._answering.renamed, image, text, arguments)

        def results() -> Iterator[object]:
            rows = enumerate(call.rows, 1)
            while batch := dict(islice(rows, size)):
                yield from self.postprocess(self.forward(self.preprocess(batch, store=store), **options))

        return call.gather(results())

    def preprocess(self, rows: "Mapping[int, Row]", store: "RegionSource | None" = None) -> "Batch":
        return self._answering.batch(rows, store)

    def _forward(self, batch: "Batch", top_k: int | None, hypothesis_template: str) -> list[object]:
        return self._answering.answer(batch, top_k, hypothesis_template, self.task == FILL_MASK)

    def postprocess(self, results: list[object]) -> list[object]:
        return results

    def save_pretrained(self, save_directory: PathLike, **options: object) -> None:
        """An ordinary checkpoint. Transformers would mark it as needing `trust_remote_code`, and omit the processor."""
        self.model.save_pretrained(save_directory, **options)
        self.processor.save_pretrained(save_directory)
