"""Adding a task from outside the package."""

from .inference.auto_classes import register_pipelines
from .tasks.registry import TASKS
from .tasks.task import Task


def register_task(task: type[Task]) -> type[Task]:
    """Make a task known to the commands and functions, and as the pipeline `uniter-NAME`. It also decorates.

    Args:
        task: A subclass of `Task`.
    """
    TASKS.add(task.name, task())
    if task.name not in task.model_class.tasks:
        task.model_class.tasks = (*task.model_class.tasks, task.name)
    register_pipelines([task.name])
    return task
