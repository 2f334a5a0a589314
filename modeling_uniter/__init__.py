"""UNITER for Hugging Face Transformers. Importing the package registers its Auto classes and pipelines."""

import importlib
import os
from typing import Any

__all__: list[str] = []
# `uniter search` sets this, since Transformers takes seconds to import. What then loads a model imports this module.
if not os.environ.pop("UNITER_DEFERS_REGISTERING", None):
    from .inference.auto_classes import *  # noqa: F403
    from .inference.auto_classes import __all__

# Loaded on first use, so that the model runs where datasets, evaluate and peft are absent.
_LAZY_MODULES = {
    "data.extraction": ["extract_regions", "save_regions"],
    "data.store": ["RegionStore"],
    "data.splits": ["remove_overlap"],
    "tasks.choice": ["MultipleChoiceCollator", "VcrCollator", "VcrPreTrainingCollator"],
    "tasks.classification": ["ClassificationCollator"],
    "tasks.reasoning": ["EntailmentCollator", "ReasoningCollator"],
    "tasks.pretrain": ["PreTrainingCollator", "register_objective"],
    "tasks.collator": ["Collator"],
    "tasks.objective": ["Objective"],
    "tasks.task": ["Judgement", "Setting", "Task"],
    "data.examples": ["Examples"],
    "data.tables": ["Column", "list_of"],
    "plugins": ["register_task"],
    "tasks.referring": ["ReferringCollator"],
    "tasks.registry": ["get_collator", "get_metric"],
    "tasks.retrieval": ["RetrievalCollator"],
    "sentences.scenes": ["draw_scenes"],
    "sentences.describing": ["describe_regions"],
    "checkpoints.starter": ["starter"],
    "tasks.vqa": ["VqaCollator"],
    "original.checkpoints": ["load_original_checkpoint"],
    "original.databases": ["import_original"],
    "checkpoints.adapters": ["add_lora"],
    "training.arguments": ["UniterTrainingArguments"],
    "inference.opening": ["load_examples"],
    "checkpoints.loading": ["convert_checkpoint", "load_model"],
    "checkpoints.publishing": ["push_to_hub"],
    "training.run": ["train_model"],
    "training.starting": ["fit_shortlist", "start_model"],
    "training.stream": ["Corpus"],
    "training.trainer": ["UniterTrainer"],
    "inference.explanation": ["Explanation", "explain"],
    "inference.export": ["export_model"],
    "search.indexing": ["build_index"],
    "search.querying": ["SearchIndex"],
    "inference.evaluating": ["evaluate_model"],
    "inference.predicting": ["predict"],
    "serve.app": ["create_app", "run_server"],
    "probing.run": ["draw_probe_scenes", "run_probe"],
    "ablation.run": ["run_ablation"],
}
_LAZY = {name: module for module, names in _LAZY_MODULES.items() for name in names}

__all__ = [*__all__, *_LAZY]


def __getattr__(name: str) -> Any:
    registered = importlib.import_module(".inference.auto_classes", __name__)
    if name not in (*_LAZY, *registered.__all__):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_LAZY[name]}", __name__) if name in _LAZY else registered, name)


def __dir__() -> list[str]:
    return sorted(__all__)
