"""The processes that `torchrun` or `accelerate launch` started. Alone, a process is the main one of one."""

import atexit
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from torch import distributed

from .errors import MISTAKES, UserError

T = TypeVar("T")

LONGEST_WAIT = timedelta(days=30)  # one process may extract for hours after another has finished
_patient_groups: dict[Any, Any] = {}  # by the default group, which a program may make anew


def rank_and_count() -> tuple[int, int]:
    joined = distributed.is_available() and distributed.is_initialized()
    return (distributed.get_rank(), distributed.get_world_size()) if joined else (0, 1)


def is_main() -> bool:
    return rank_and_count()[0] == 0


def _patient_group() -> Any:
    if (world := distributed.group.WORLD) not in _patient_groups:
        _patient_groups[world] = distributed.new_group(backend="gloo", timeout=LONGEST_WAIT)
    return _patient_groups[world]


@atexit.register
def _end_patient_groups() -> None:
    """A Gloo thread that frees a tensor while Python shuts down aborts the process. Freeing a group joins them."""
    if _patient_groups and distributed.group.WORLD in _patient_groups:
        distributed.destroy_process_group(_patient_group())
    _patient_groups.clear()


def gather(value: T) -> list[T]:
    """Every process's value, by rank. It returns once all have called it."""
    values: list[Any] = [value] * rank_and_count()[1]
    if len(values) > 1:
        distributed.all_gather_object(values, value, _patient_group())
    return values


def on_every_process(work: Callable[[], T]) -> list[T]:
    """Each process's result of `work`. A user's mistake or a full disk on one of them stops all, with its message."""
    if rank_and_count()[1] == 1:
        return [work()]
    outcome: Any
    try:
        outcome = work()
    except MISTAKES as error:
        outcome = (OSError if isinstance(error, OSError) else UserError)(str(error))
    outcomes = gather(outcome)
    if failure := next((outcome for outcome in outcomes if isinstance(outcome, Exception)), None):
        raise failure
    return outcomes


def on_main(work: Callable[[], T]) -> T:
    """The main process does `work`. The others wait, and get its result."""
    result: Any = on_every_process(work if is_main() else lambda: None)[0]
    return result
