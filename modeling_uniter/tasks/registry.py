"""Every task by name. Training, evaluation and prediction know tasks only through these entries."""

from dataclasses import fields
from typing import Any

from ..model.configuration_uniter import UniterConfig
from ..processing.processing_uniter import UniterProcessor
from ..runtime.errors import UserError
from .choice import MultipleChoice
from .classification import Classification
from .collator import Collator
from .entailment import Entailment
from .nlvr2 import Nlvr2
from .pretrain import PreTraining
from .referring import Referring
from .retrieval import Retrieval
from .settings import COMMON_SETTINGS, Settings, parse_setting
from .task import Task
from .vcr import Vcr, VcrPreTraining
from .vqa import Vqa

_ENTRIES = (
    PreTraining,
    Retrieval,
    Vqa,
    Entailment,
    Nlvr2,
    MultipleChoice,
    Vcr,
    VcrPreTraining,
    Referring,
    Classification,
)
TASKS: dict[str, Task] = {entry.name: entry() for entry in _ENTRIES}


def get_task(name: str) -> Task:
    if name not in TASKS:
        raise UserError(f"There is no task '{name}'. Choose from {', '.join(TASKS)}.")
    return TASKS[name]


def checked_settings(task: Task, settings: Settings) -> dict[str, Any]:
    allowed = (*task.settings, *COMMON_SETTINGS)
    if unknown := [name for name in settings if name not in allowed]:
        raise UserError(f"The task {task.name} has no setting {unknown[0]}. It has: {', '.join(allowed)}.")
    return {name: parse_setting(name, value) for name, value in settings.items() if value is not None}


def get_collator(task: str, processor: UniterProcessor, config: UniterConfig, **settings: Any) -> Collator:
    """The task's collator. Of the task's settings, it takes those that shape batches."""
    entry = get_task(task)
    own = {field.name for field in fields(entry.collator_class)}
    options = {name: value for name, value in checked_settings(entry, settings).items() if name in own}
    return entry.collator_class(processor, config, **options)


def get_metric(task: str) -> Any:
    """The task's `evaluate.Metric`. It needs no download."""
    return get_task(task).metric()
