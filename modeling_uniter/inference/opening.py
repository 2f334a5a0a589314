"""Whatever a user names as a model, ready to run."""

import os

from accelerate import PartialState

from ..checkpoints.hub_files import is_export, local_folder
from ..checkpoints.loading import load_model
from ..checkpoints.starter import located
from ..model.uniter_model import UniterPreTrainedModel
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from .onnx_model import OnnxModel, load_export

Network = UniterPreTrainedModel | OnnxModel
Model = PathLike | tuple[Network, UniterProcessor]


def open_model(model: PathLike, task: str | None) -> tuple[Network, UniterProcessor]:
    folder = local_folder(model := located(model, task))
    return load_export(folder, task) if is_export(folder) else load_model(model, task)


def on_device(model: Model, task: str | None) -> tuple[Network, UniterProcessor]:
    if isinstance(model, str | os.PathLike):
        network, processor = open_model(model, task)
        return network.to(PartialState().device), processor
    if task not in (None, model[0].task):
        raise UserError(f"This model is loaded for {model[0].task}. Use `load_model(checkpoint, task='{task}')`.")
    return model
