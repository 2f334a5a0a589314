"""Whatever a user names as a model, an ONNX export too, ready to run."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from accelerate import PartialState
from torch import nn
from torch.nn import functional

from ..checkpoints.hub_files import GRAPHS, is_export, local_folder
from ..checkpoints.loading import load_to_run, read_config, read_processor, task_to_run
from ..checkpoints.starter import located
from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import Batch, UniterClassifierOutput, UniterPreTrainedModel
from ..processing.extractor_base import Device, choose_device
from ..processing.graphs import chosen_runtime
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..tasks.registry import get_task

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

GRAPH, TEXT_GRAPH, PHOTO_GRAPH = GRAPHS
GPU, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
PADDED_AXES = {"tokens": "attention_mask", "regions": "region_mask"}

Feed = dict[str, np.ndarray]


def _each_example(session: "InferenceSession", feed: Feed) -> Iterator[Feed]:
    """Alone, an example has no padding to pay for, and int8 scales its activations by nothing of its batch mates."""
    axes, answered = {node.name: node.shape for node in session.get_inputs()}, str(session.get_outputs()[0].shape)
    masks = {axis: feed[name] for axis, name in PADDED_AXES.items() if name in feed and axis not in answered}
    for row in range(len(next(iter(feed.values())))):
        cuts = {axis: slice(mask[row].nonzero()[-1].max(initial=0) + 1) for axis, mask in masks.items()}
        cuts["batch"] = slice(row, row + 1)
        yield {name: feed[name][tuple(cuts.get(axis, slice(None)) for axis in axes[name])] for name in feed}


class OnnxModel(nn.Module):
    """An export in a head's place. It is its own shortlist, and opens each graph when that is first run."""

    objectives = ("itm",)  # of a pre-trained model
    dtype = torch.float32  # of the tensors that it takes and gives
    input_modalities = ("image", "text")

    def __init__(self, folder: Path, config: UniterConfig, task: str) -> None:
        super().__init__()
        self.name_or_path, self.config, self.task, self.tasks = str(folder), config, task, (task,)
        self.device, self.is_fitted, self._open = torch.device("cpu"), (folder / TEXT_GRAPH).exists(), cache(_session)
        self.session(GRAPH)
        # A head that is borrowed zero-shot is the exported head's last output.
        self._is_borrowed = get_task(task).model_class is not get_task(str(config.task)).model_class

    @property
    def shortlist(self) -> Self:
        return self

    def session(self, graph: str) -> "InferenceSession":
        return self._open(Path(self.name_or_path, graph), self.device)

    def run(self, graph: str, inputs: Batch) -> torch.Tensor:
        session = self.session(graph)
        if (ids := inputs.get("input_ids")) is not None:
            inputs = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids), **inputs}
        if absent := [f"`{node.name}`" for node in session.get_inputs() if node.name not in inputs]:
            raise UserError(f"This export needs {' and '.join(absent)} too. Its processor gives all of its inputs.")
        feed = {node.name: inputs[node.name].numpy(force=True) for node in session.get_inputs()}
        feeds = _each_example(session, feed) if session.get_providers() == [CPU] else [feed]
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # one example is too small for many cores
            outputs = np.concatenate(list(pool.map(lambda part: session.run(None, part)[0], feeds)))
        return torch.from_numpy(outputs).to(self.device)

    def text_vectors(self, inputs: Batch) -> torch.Tensor:
        return self.run(TEXT_GRAPH, inputs)

    def photo_vectors(self, inputs: Batch) -> torch.Tensor:
        classes = self.config.entries.get("linear_path", {"classes": 0})["classes"]
        none = torch.zeros(*inputs["region_mask"].shape, classes)
        probs = inputs.get("region_classes", none)
        return self.run(PHOTO_GRAPH, {**inputs, "region_labels": probs if probs.shape == none.shape else none})

    def to(self, target: torch.device | torch.dtype) -> Self:  # type: ignore[override]
        """It keeps the precision that it was made in."""
        if not isinstance(target, torch.dtype):
            self.device = torch.device(target)
        return self

    def forward(self, objective: object = "itm", **inputs: torch.Tensor) -> UniterClassifierOutput:
        if objective not in self.objectives:
            raise UserError(f"An export has no head for '{objective}'. Use the checkpoint that it was made from.")
        if self.config.is_aligned and (classes := inputs.get("region_classes")) is not None and not classes.shape[-1]:
            inputs["region_classes"] = functional.pad(classes, (0, len(self.config.entries["aligned"]["classes"])))
        logits = self.run(GRAPH, inputs)
        return UniterClassifierOutput(logits=logits[:, -1:] if self._is_borrowed else logits)

    def embed_alone(self, one_modality: Batch) -> Batch:
        """The graph embeds for itself."""
        return one_modality

    def score_texts(self, texts: Batch, photo: Batch) -> torch.Tensor:
        repeated = {name: value.expand(len(texts["input_ids"]), *value.shape[1:]) for name, value in photo.items()}
        return self(**texts, **repeated).logits[:, -1]

    def can_generate(self) -> bool:
        return False

    def save_pretrained(self, *args: object, **kwargs: object) -> None:
        raise UserError(f"An export cannot be saved again. Copy {self.name_or_path}, or use `uniter push`.")


def _session(path: Path, device: torch.device) -> "InferenceSession":
    import onnxruntime as runtime

    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the extractor needs the cores too
    has_gpu = device.type == "cuda" and GPU in runtime.get_available_providers()
    providers = [(GPU, {"device_id": device.index or 0}), CPU] if has_gpu else [CPU]
    try:
        return runtime.InferenceSession(path, options, providers)
    except Exception as error:  # its errors share no other base class
        raise UserError(f"{path} is missing, truncated or damaged ({error}). Export the model again.") from error


Network = UniterPreTrainedModel | OnnxModel
Model = PathLike | tuple[Network, UniterProcessor]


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
