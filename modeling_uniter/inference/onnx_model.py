"""An ONNX export behind the interface of the model that it came from, so that tasks run it unchanged."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..checkpoints.hub_files import GRAPH
from ..checkpoints.loading import task_to_run
from ..model.configuration_uniter import UniterConfig
from ..model.task_model import UniterTaskOutput
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..runtime.extras import extra_module
from ..tasks.registry import get_task

TEXT_GRAPH, PHOTO_GRAPH = "text_vectors.onnx", "photo_vectors.onnx"
PROVIDERS = ("CUDAExecutionProvider", "CPUExecutionProvider")


def load_export(folder: str, task: str | None) -> tuple["OnnxModel", UniterProcessor]:
    config = UniterConfig.from_pretrained(folder)
    model = OnnxModel(Path(folder), config, task_to_run(folder, config.task, task).name)
    return model.eval(), UniterProcessor.from_pretrained(folder, trust_remote_code=False)


class OnnxModel(nn.Module):
    objectives = ("itm",)  # of a pre-trained model
    device, dtype = torch.device("cpu"), torch.float32  # of the tensors that it takes and gives
    input_modalities = ("image", "text")

    def __init__(self, folder: Path, config: UniterConfig, task: str) -> None:
        super().__init__()
        self.name_or_path, self.config, self.task, self.tasks = str(folder), config, task, (task,)
        self.has_shortlist = (folder / TEXT_GRAPH).exists()
        # A head that is borrowed zero-shot is the exported head's last output.
        self._is_borrowed = get_task(task).model_class is not get_task(str(config.task)).model_class
        self._session = cache(lambda graph: _open_session(folder / graph))
        self._session(GRAPH)

    def forward(self, objective: str = "itm", labels: Any = None, **inputs: Any) -> UniterTaskOutput:
        if objective not in self.objectives:
            raise UserError(f"An export has no head for '{objective}'. Use the checkpoint that it was made from.")
        logits = self._run(GRAPH, inputs)
        return UniterTaskOutput(logits=logits[:, -1:] if self._is_borrowed else logits)

    def embed_alone(self, one_modality: Mapping[str, Any]) -> Mapping[str, Any]:
        """The graph embeds for itself."""
        return one_modality

    def score_texts(self, texts: Mapping[str, Any], photo: Mapping[str, Any]) -> torch.Tensor:
        repeated = {name: value.expand(len(texts["input_ids"]), *value.shape[1:]) for name, value in photo.items()}
        return self(**texts, **repeated).logits[:, 0]

    def text_vectors(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        return self._run(TEXT_GRAPH, inputs)

    def photo_vectors(self, inputs: Mapping[str, Any]) -> torch.Tensor:
        none = torch.zeros(*inputs["region_mask"].shape, self.config.linear_classes)
        probs = inputs.get("region_labels", none)
        return self._run(PHOTO_GRAPH, {**inputs, "region_labels": probs if probs.shape == none.shape else none})

    def can_generate(self) -> bool:
        return False

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        raise UserError(f"An export cannot be saved again. Copy {self.name_or_path}, or use `uniter push`.")

    def _run(self, graph: str, inputs: Mapping[str, Any]) -> torch.Tensor:
        session = self._session(graph)
        if (ids := inputs.get("input_ids")) is not None:
            inputs = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids), **inputs}
        feed = {node.name: inputs[node.name].numpy(force=True) for node in session.get_inputs()}
        return torch.from_numpy(session.run(None, feed)[0])


def _open_session(path: Path) -> Any:
    runtime = extra_module("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the extractor needs the cores too
    providers = [name for name in PROVIDERS if name in runtime.get_available_providers()]
    try:
        return runtime.InferenceSession(path, options, providers)
    except Exception as error:  # its errors share no other base class
        raise UserError(f"{path} is missing, truncated or damaged ({error}). Export the model again.") from error
