"""This process among those of a launch: their turns, the signals that stop them, and how a result came about."""

import atexit
import os
import platform
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from .errors import MISTAKES, UserError

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

LONGEST_WAIT = timedelta(days=30)  # one process may extract for hours after another has finished
STOPS = (signal.SIGINT, signal.SIGTERM)
PACKAGES = ("modeling_uniter", "torch", "transformers", "accelerate", "datasets", "peft", "numpy")
INSTRUCTION_SETS = ("avx2", "avx512_f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_bf16", "neon", "sve")

arguments: ContextVar[list[str] | None] = ContextVar("arguments", default=None)  # of the running command
_patient_groups: dict[Any, Any] = {}  # by the default group, which a program may make anew


def _launch() -> Any:
    """`torch.distributed`, if this process has joined others. One that has not imported it has joined none."""
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


def rank_and_count() -> tuple[int, int]:
    return (launch.get_rank(), launch.get_world_size()) if (launch := _launch()) else (0, 1)


def is_main() -> bool:
    return rank_and_count()[0] == 0


def _patient_group() -> Any:
    if (world := _launch().group.WORLD) not in _patient_groups:
        _patient_groups[world] = _launch().new_group(backend="gloo", timeout=LONGEST_WAIT)
    return _patient_groups[world]


@atexit.register
def _end_patient_groups() -> None:
    """A Gloo thread that frees a tensor while Python shuts down aborts the process. Freeing a group joins them."""
    if (launch := _launch()) and launch.group.WORLD in _patient_groups:
        launch.destroy_process_group(_patient_group())
    _patient_groups.clear()


def gather(value: T) -> list[T]:
    """Every process's value, by rank. It returns once all have called it."""
    values: list[Any] = [value] * rank_and_count()[1]
    if len(values) > 1:
        _launch().all_gather_object(values, value, _patient_group())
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


@contextmanager
def _handling(numbers: list[signal.Signals], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Only the main thread may handle signals."""
    can_handle = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, handler) for number in numbers if can_handle}
    try:
        yield
    finally:
        for number, its_own in earlier.items():
            signal.signal(number, its_own)


@contextmanager
def stops_deferred() -> Iterator[list[int]]:
    """The signals that have come, for a long block to check. They take effect at its end; a second Ctrl-C, at once."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with _handling([number for number in STOPS if signal.getsignal(number) not in (signal.SIG_IGN, None)], note):
        yield received
    if received:
        signal.raise_signal(received[0])


@contextmanager
def termination_unwinds() -> Iterator[None]:
    """SIGTERM raises `SystemExit`, as Ctrl-C raises `KeyboardInterrupt`, so that writers get to commit."""
    unhandled = [signal.SIGTERM] if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL else []
    with _handling(unhandled, lambda number, frame: sys.exit(128 + number)):
        yield


def ignore_stops(worker: int) -> None:
    """For loader workers: terminals and schedulers signal them too, and the update in progress still needs them."""
    for number in STOPS:
        signal.signal(number, signal.SIG_IGN)


def command() -> list[str]:
    """That of `uniter` or, of another program, only its name. The values of tokens are left out."""
    if (words := arguments.get()) is None:
        return ["python", Path(sys.argv[0] if sys.argv else "").name]
    split = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    is_secret = (bool(re.fullmatch(r"--[\w-]*token", word)) for word in ["", *split])
    return ["uniter", *("…" if hidden else word for word, hidden in zip(split, is_secret, strict=False))]


def versions() -> dict[str, str]:
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in PACKAGES}
    return {"python": platform.python_version()} | {name: its.version for name, its in found.items() if its}


def hardware(device: "torch.device") -> dict[str, object]:
    import torch

    able = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": able.get("cpu_name") or platform.processor(),
        "instruction_sets": [name for name in INSTRUCTION_SETS if able.get(name)],
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processes": rank_and_count()[1],
    }
