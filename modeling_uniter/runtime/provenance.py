"""How a result came about: the command, the libraries and the machine."""

import os
import platform
import re
import sys
from contextvars import ContextVar
from importlib import metadata
from pathlib import Path

import torch

from .processes import rank_and_count

PACKAGES = ("modeling_uniter", "torch", "transformers", "accelerate", "datasets", "peft", "numpy")
INSTRUCTION_SETS = ("avx2", "avx512_f", "avx512_vnni", "avx_vnni", "avx512_bf16", "amx_bf16", "neon", "sve")

arguments: ContextVar[list[str] | None] = ContextVar("arguments", default=None)  # of the running command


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


def hardware(device: torch.device) -> dict[str, object]:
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
