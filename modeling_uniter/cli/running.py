"""What holds while any command runs."""

import argparse
import errno
import sys
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any

import torch
from accelerate import PartialState
from PIL import Image

from ..runtime.files import FULL_DISK_ADVICE
from ..runtime.processes import is_main
from ..runtime.stopping import termination_unwinds

MOST_PIXELS = 500_000_000  # Pillow's own limit would refuse a 200-megapixel phone photo


def run_command(run: Callable[[argparse.Namespace], Any], options: argparse.Namespace, joins: bool) -> tuple[bool, Any]:
    """Whether this process is the one to print, and the result."""
    Image.MAX_IMAGE_PIXELS = MOST_PIXELS // 2  # Pillow warns at this, and refuses at twice this
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    if joins:
        PartialState(cpu=not torch.accelerator.is_available())
    try:
        with termination_unwinds(), redirect_stdout(sys.stderr):  # libraries print; standard output is for the result
            result = run(options)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(f"{error}. {FULL_DISK_ADVICE}") from error
        raise
    return is_main(), result
