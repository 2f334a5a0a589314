"""Every task by name. Training, evaluation and prediction know tasks only through these entries."""

from dataclasses import fields
from importlib import import_module
from typing import TYPE_CHECKING

from ..model.configuration_uniter import UniterConfig
from ..processing.extractor_base import Registry
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from ..runtime.options import Options, typed
from .choice import MultipleChoice, Vcr, VcrPreTraining
from .classification import Classification
from .collator import Collator
from .pretrain import PreTraining
from .reasoning import Entailment, Nlvr2
from .referring import Referring
from .retrieval import Foils, Retrieval
from .task import Settings, Task
from .vqa import Vqa

if TYPE_CHECKING:
    from evaluate import Metric

_BUILT_IN: tuple[type[Task], ...] = (
    *(PreTraining, Retrieval, Vqa, Entailment, Nlvr2, MultipleChoice),
    *(Vcr, VcrPreTraining, Referring, Classification, Foils),
)
TASKS = Registry("task", {entry.name: entry() for entry in _BUILT_IN})
get_task = TASKS.named


def checked_settings(task: Task, settings: Settings) -> Options:
    if unknown := [name for name in settings if name not in task.settings]:
        raise UserError(f"The task {task.name} has no setting {unknown[0]}. It has: {', '.join(task.settings)}.")
    return {name: typed(name, value, task.settings[name].kind) for name, value in settings.items() if value is not None}


def get_collator(task: str, processor: UniterProcessor, config: UniterConfig, **settings: object) -> Collator:
    """A task's collator.

    Args:
        task: The task's name.
        processor: The model's processor.
        config: The model's config.
        settings: The task's settings. The collator takes those that shape batches.
    """
    entry = get_task(task)
    own = {field.name for field in fields(entry.collator_class)}
    options = {name: value for name, value in checked_settings(entry, settings).items() if name in own}
    collator = entry.collator_class(processor, config, **options)
    vars(collator)["task"] = type(entry)  # tasks may share a class
    return collator


def get_metric(task: str) -> "Metric":
    """A task's `evaluate.Metric`. It needs no download.

    Args:
        task: The task's name.
    """
    metrics = import_module(".metrics", __package__)  # `evaluate` takes seconds to import
    return getattr(metrics, get_task(task).metric_class)(keep_in_memory=True)
