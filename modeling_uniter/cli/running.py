"""What holds while any command runs."""

import errno
import io
import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout

import torch
from accelerate import PartialState
from PIL import Image

from ..processing.extractor_base import choose_device
from ..runtime.files import FULL_DISK_ADVICE
from ..runtime.processes import arguments, is_main, termination_unwinds
from .parser import Parser, Run

MOST_PIXELS = 500_000_000  # Pillow's own limit would refuse a 200-megapixel phone photo


def run_command(name: str, declare: Callable[[Parser], Run], argv: Sequence[str], joins: bool) -> None:
    """Parse the flags that `declare` adds, call the function that it returns, and print the result."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows would take only the local code page
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    parser = Parser(name, declare.__doc__)
    run = declare(parser)
    options = parser.given(argv)
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # Pillow warns at this, and refuses at twice this
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    named = choose_device(options["device"]).type if "device" in options else None  # refused before any work
    if joins:
        PartialState(cpu=named in ("cpu", "mps") or bool(options.get("use_cpu")) or _only_cpus_can_join())
    noted = arguments.set([name, *argv])
    try:
        with termination_unwinds(), redirect_stdout(sys.stderr):  # libraries print; standard output is for the result
            result = run(**options)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(f"{error}. {FULL_DISK_ADVICE}") from error
        raise
    finally:
        arguments.reset(noted)
    if is_main() and result is not None:
        print(json.dumps(result, indent=2, ensure_ascii=False))


def _only_cpus_can_join() -> bool:
    """Accelerate joins processes on the CPU only when told that there is nothing else, and Apple's GPU joins none."""
    is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1
    return not torch.accelerator.is_available() or (is_launched and torch.backends.mps.is_available())
