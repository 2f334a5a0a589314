"""Linear layers through oneDNN, where that beats PyTorch's default.

It takes a private operator, so the package lends it to the encoder and no checkpoint carries it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

FEWEST_VALUES = 1 << 16  # of the input; for less, choosing a kernel costs more than it saves


@cache
def prefers_onednn() -> bool:
    """MKL's kernels are tuned for Intel. This goes by the processor's name, not by timing, so that results repeat."""
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    return "AMD" in name and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


class _OneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: dict | None = None
    ) -> object:
        is_layer = func is nn.functional.linear and len(args) == 3 and type(args[1]) is nn.Parameter
        if is_layer and args[0].dtype == args[1].dtype == torch.float32 and args[0].numel() >= FEWEST_VALUES:
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **kwargs or {})


def fastest_kernels(states: torch.Tensor) -> AbstractContextManager[object]:
    """For the encoder's pass over `states`."""
    infers = not (torch.compiler.is_compiling() or torch.is_grad_enabled() or torch.jit.is_tracing())
    is_plain = infers and states.is_cpu and states.numel() >= FEWEST_VALUES and not torch.is_autocast_enabled("cpu")
    return _OneDnn() if is_plain and prefers_onednn() else nullcontext()
