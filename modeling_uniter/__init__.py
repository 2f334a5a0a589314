"""UNITER for Hugging Face Transformers. Importing the package registers its Auto classes and pipelines."""

import importlib
from typing import Any

import transformers

from .checkpoints.auto_adapters import merge_own_adapter
from .inference.pipelines import register_pipelines
from .model.configuration_uniter import UniterConfig
from .model.modeling_uniter import (
    UniterEncoder,
    UniterForImageTextRetrieval,
    UniterForMultipleChoice,
    UniterForPreTraining,
    UniterForReferringExpression,
    UniterForSequenceClassification,
    UniterForVisualEntailment,
    UniterForVisualQuestionAnswering,
    UniterForVisualReasoning,
    UniterModel,
    UniterPreTrainedModel,
)
from .model.transport import word_region_alignment
from .processing.extractor_base import Extractor, Products
from .processing.extractors import load_extractor, register_extractor
from .processing.processing_uniter import UniterDataCollator, UniterProcessor
from .processing.regions import Regions
from .runtime.errors import UserError
from .runtime.kernels import fastest_kernels, inference_kernels

# Loaded on first use, so that the model runs where datasets, evaluate and peft are absent.
_LAZY_MODULES = {
    "data.extraction": ["extract_regions"],
    "data.store": ["RegionStore"],
    "data.store_writer": ["save_regions"],
    "data.overlap": ["remove_overlap"],
    "tasks.choice": ["MultipleChoiceCollator"],
    "tasks.classification": ["ClassificationCollator"],
    "tasks.entailment": ["EntailmentCollator"],
    "tasks.nlvr2": ["ReasoningCollator"],
    "tasks.pretrain": ["PreTrainingCollator", "register_objective"],
    "tasks.collator": ["Collator"],
    "tasks.objective": ["Objective"],
    "tasks.task": ["Setting", "Task"],
    "data.examples": ["Examples"],
    "data.columns": ["Column", "list_of"],
    "plugins": ["register_task"],
    "tasks.referring": ["ReferringCollator"],
    "tasks.registry": ["get_collator", "get_metric"],
    "tasks.retrieval": ["RetrievalCollator"],
    "sentences.scenes": ["draw_scenes"],
    "sentences.describing": ["describe_regions"],
    "checkpoints.starter": ["starter"],
    "tasks.vcr": ["VcrCollator", "VcrPreTrainingCollator"],
    "tasks.vqa": ["VqaCollator"],
    "original.checkpoints": ["load_original_checkpoint"],
    "original.importing": ["import_original"],
    "checkpoints.adapters": ["add_lora"],
    "training.arguments": ["UniterTrainingArguments"],
    "checkpoints.converting": ["convert_checkpoint"],
    "inference.inputs": ["load_examples"],
    "checkpoints.loading": ["load_model"],
    "checkpoints.publishing": ["push_to_hub"],
    "training.run": ["train_model"],
    "training.shortlisting": ["fit_shortlist"],
    "fitting.starting": ["start_model"],
    "training.stream": ["Corpus"],
    "training.trainer": ["UniterTrainer"],
    "inference.explanation": ["Explanation", "explain"],
    "inference.export": ["export_model"],
    "search.indexing": ["build_index"],
    "search.querying": ["SearchIndex"],
    "inference.evaluating": ["evaluate_model"],
    "inference.predicting": ["predict"],
    "serve.app": ["create_app", "run_server"],
    "probing.run": ["run_probe"],
    "probing.scenes": ["draw_probe_scenes"],
    "ablation.run": ["run_ablation"],
}
_LAZY = {name: module for module, names in _LAZY_MODULES.items() for name in names}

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
__all__ += list(_LAZY)


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted(__all__)


# What the package lends to the model's files, which also travel without it.
UniterEncoder.kernels, Products.kernels = fastest_kernels, inference_kernels
UniterPreTrainedModel.resolve_source = staticmethod(merge_own_adapter)  # type: ignore[method-assign]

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
register_pipelines(task for name in __all__ if name not in _LAZY for task in getattr(globals()[name], "tasks", ()))
