"""Running a command that needs PyTorch: its device is checked, and a launch is joined, before any work."""

import os
from collections.abc import Callable, Sequence

import torch
from accelerate import PartialState

from ..processing.extractor_base import choose_device
from .parser import Options, Parser, Run, parse_and_run


def run_command(name: str, declare: Callable[[Parser], Run], argv: Sequence[str], joins: bool) -> None:
    def begin(options: Options) -> None:
        named = choose_device(options["device"]).type if "device" in options else None
        if joins:
            PartialState(cpu=named in ("cpu", "mps") or bool(options.get("use_cpu")) or _only_cpus_can_join())

    parse_and_run(name, declare, argv, begin)


def _only_cpus_can_join() -> bool:
    """Accelerate joins processes on the CPU only when told that there is nothing else, and Apple's GPU joins none."""
    is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    return not torch.accelerator.is_available() or (is_launched and torch.backends.mps.is_available())
