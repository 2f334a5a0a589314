"""The names that need only Transformers. Importing this registers them with its Auto classes and pipelines."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import transformers
from transformers import pipelines

from ..checkpoints.hub_files import ADAPTER_CONFIG, CONFIG, WEIGHTS, find_file, is_hub_name, local_folder
from ..model.configuration_uniter import UniterConfig
from ..model.modeling_uniter import (
    UniterForImageTextRetrieval,
    UniterForMultipleChoice,
    UniterForPreTraining,
    UniterForReferringExpression,
    UniterForSequenceClassification,
    UniterForVisualEntailment,
    UniterForVisualQuestionAnswering,
    UniterForVisualReasoning,
    UniterLayer,
    UniterModel,
    UniterPreTrainedModel,
)
from ..model.shared_space import AnswerVectors, LabelScore
from ..model.transport import word_region_alignment
from ..processing.extractor_base import Extractor, Products, load_extractor, plugin_names, register_extractor
from ..processing.model_names import HubOptions, model_folder
from ..processing.processing_uniter import UniterDataCollator, UniterProcessor
from ..processing.regions import Regions
from ..runtime.errors import UserError
from ..runtime.files import PathLike
from ..runtime.kernels import device_kernels, fastest_kernels

__all__ = [
    "Extractor",
    "Regions",
    "UniterConfig",
    "UniterDataCollator",
    "UniterForImageTextRetrieval",
    "UniterForMultipleChoice",
    "UniterForPreTraining",
    "UniterForReferringExpression",
    "UniterForSequenceClassification",
    "UniterForVisualEntailment",
    "UniterForVisualQuestionAnswering",
    "UniterForVisualReasoning",
    "UniterModel",
    "UniterPreTrainedModel",
    "UniterProcessor",
    "UserError",
    "load_extractor",
    "register_extractor",
    "word_region_alignment",
]

Call = tuple[PathLike | None, dict[str, Any]]

PREFIX, FILL_MASK = "uniter-", "uniter-fill-mask"
BORROWED_TASKS = {"visual-question-answering": "vqa", "vqa": "vqa", FILL_MASK: "pretrain"}


def register_pipelines(tasks: Iterable[str]) -> None:
    """A plugin's entry point is named after its task, so its pipeline is known before the plugin is imported."""
    for name in (*BORROWED_TASKS, *(PREFIX + task for task in (*tasks, *plugin_names()))):
        if name not in pipelines.PIPELINE_REGISTRY.supported_tasks:
            pipelines.PIPELINE_REGISTRY.register_pipeline(name, _LazyPipeline, _NamedModel, type="multimodal")
            getattr(pipelines, "REMOVED_TASKS", {}).pop(name, None)  # Transformers would refuse it before looking it up


@dataclass
class _NamedModel:
    """`pipeline()` takes this for the model, and we load it: also adapters, exports and borrowed heads."""

    name: str
    options: dict[str, Any]
    device = None

    @classmethod
    def from_pretrained(cls, name: str, **options: object) -> Self:
        return cls(name, options)


class _LazyPipeline:
    """`pipeline()` takes this for the class. The true ones import every task, which registering need not wait for."""

    _load_processor = _load_tokenizer = False
    _load_image_processor = _load_video_processor = _load_feature_extractor = False

    def __new__(cls, model: Any, task: str, processor: Any = None, **options: Any) -> Any:
        from .pipelines import FillMaskPipeline, UniterPipeline, open_named

        ours, own = BORROWED_TASKS.get(task, task.removeprefix(PREFIX)), None
        if isinstance(model, _NamedModel):
            model, own = open_named(model.name, ours, model.options)
        kind = FillMaskPipeline if task == FILL_MASK else UniterPipeline
        return kind(model, task, ours, processor or own, **options)


def merge_own_adapter(name: PathLike | None, options: dict[str, Any]) -> Call:
    """The arguments of `from_pretrained`, which would take an adapter that has its own config for a whole model."""
    from_auto = options.get("adapter_kwargs") or {}  # for one on the Hub, `name` and `config` are then its base's
    adapter = from_auto.get("_adapter_model_path", name)
    known = ("subfolder", "revision", *HubOptions.__annotations__)
    hub: Any = {key: value for key, value in (options | from_auto).items() if key in known}
    if not adapter or not (is_hub_name(adapter) or os.path.isdir(adapter)):
        return name, options
    listed = model_folder(str(adapter), needs=(ADAPTER_CONFIG, CONFIG), **hub)
    if not all(find_file(listed, file) for file in (ADAPTER_CONFIG, CONFIG)):
        return name, options
    folder = local_folder(adapter, **hub)
    if find_file(folder, WEIGHTS):
        return name, options
    from ..checkpoints.loading import read_checkpoint

    merged = read_checkpoint(folder)
    config = options["config"] if adapter == name and options.get("config") else merged.config
    return None, options | {"config": config, "state_dict": merged.state, "adapter_kwargs": None}


def start_labels(model: UniterPreTrainedModel, name: PathLike | None, options: dict[str, Any]) -> None:
    is_new = any(weight.startswith((LabelScore.name, AnswerVectors.name)) for weight in model.new_weights)
    if name and is_new and not hasattr(model, "peft_config"):  # an adapter brings its own head
        from ..training.fitting import start_from_names

        start_from_names(model, name, options)


# What the package lends to the model's files, which also travel without it.
UniterLayer.kernels, Products.kernels = fastest_kernels, device_kernels
UniterPreTrainedModel.resolve_source = staticmethod(merge_own_adapter)  # type: ignore[method-assign]
UniterPreTrainedModel.start_labels = staticmethod(start_labels)  # type: ignore[method-assign]

transformers.AutoConfig.register(UniterConfig.model_type, UniterConfig)
transformers.AutoProcessor.register(UniterConfig, UniterProcessor)
transformers.AutoModel.register(UniterConfig, UniterModel)
transformers.AutoModelForPreTraining.register(UniterConfig, UniterForPreTraining)
transformers.AutoModelForVisualQuestionAnswering.register(UniterConfig, UniterForVisualQuestionAnswering)
transformers.AutoModelForMultipleChoice.register(UniterConfig, UniterForMultipleChoice)
transformers.AutoModelForSequenceClassification.register(
    UniterConfig,
    (  # a checkpoint's `architectures` picks among these; the first is the default
        UniterForSequenceClassification,
        UniterForImageTextRetrieval,
        UniterForReferringExpression,
        UniterForVisualEntailment,
        UniterForVisualReasoning,
    ),
)
register_pipelines(task for name in __all__ for task in getattr(globals()[name], "tasks", ()))
