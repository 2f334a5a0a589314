"""Whatever a user names as a model, ready to run."""

import os

from accelerate import PartialState

from ..checkpoints.hub_files import is_export, local_folder
from ..checkpoints.loading import load_to_run
from ..checkpoints.starter import located
from ..model.uniter_model import UniterPreTrainedModel
from ..processing.devices import Device, choose_device
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from .onnx_model import OnnxModel, load_export

Network = UniterPreTrainedModel | OnnxModel
Model = PathLike | tuple[Network, UniterProcessor]


def open_model(model: PathLike, task: str | None) -> tuple[Network, UniterProcessor]:
    folder = local_folder(model := located(model, task))
    if is_export(folder):
        return load_export(folder, task)
    network, checkpoint = load_to_run(model, task)
    return network, checkpoint.processor


def on_device(model: Model, task: str | None, device: Device = None) -> tuple[Network, UniterProcessor]:
    """A model that is loaded already stays where it is, unless a device is named. Its text tower runs beside it."""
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
        processor.get_extractor(network.device)
    return network, processor
