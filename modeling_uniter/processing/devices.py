"""Where models and extractors run."""

import torch

from .errors import UserError

Device = str | int | torch.device | None


def choose_device(device: Device = None) -> torch.device:
    """The one that is named, which must be there. By default the current CUDA device if there is one, else the CPU.

    Joining a launch makes each process's own GPU its current one. Apple's GPU is used only where it is named: it
    lacks operators, takes one thread at a time, and cannot join a launch.
    """
    name = ("cuda" if torch.cuda.is_available() else "cpu") if device is None else str(device).strip().lower()
    kind, colon, number = (f"cuda:{name}" if name.isdecimal() else name).partition(":")
    if kind == "cpu" and (not colon or number == "0"):
        return torch.device("cpu")
    backends = {"cuda": torch.cuda, "mps": torch.mps, "xpu": torch.xpu}
    if other := torch.accelerator.current_accelerator():
        backends[other.type] = torch.get_device_module(other)
    if kind in backends and backends[kind].is_available() and not colon:
        return torch.device(kind, backends[kind].current_device() if kind != "mps" else 0)
    present = [f"{one}:{n}" for one, its in backends.items() if its.is_available() for n in range(its.device_count())]
    if f"{kind}:{number}" not in present:
        raise UserError(f"The device '{device}' is not available here. Choose from: {', '.join(['cpu', *present])}.")
    return torch.device(kind, int(number))
