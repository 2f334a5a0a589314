"""Linear layers through oneDNN, where that beats PyTorch's default.

It takes a private operator, so the package lends it to the encoder and the extractors, and no checkpoint carries it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

FEWEST_PRODUCTS = 25_000_000  # for less, choosing a kernel costs more than it saves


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
        is_layer = is_layer and args[0].dtype == args[1].dtype == torch.float32
        if is_layer and args[0].numel() * len(args[1]) >= FEWEST_PRODUCTS:
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **kwargs or {})


def fastest_kernels(states: torch.Tensor) -> AbstractContextManager[object]:
    """For the encoder's pass over `states`."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    is_large = not is_traced and states.numel() * states.shape[-1] >= FEWEST_PRODUCTS
    return inference_kernels(states.device.type) if is_large else nullcontext()


def inference_kernels(device: str) -> AbstractContextManager[object]:
    is_plain = torch.device(device).type == "cpu" and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    return _OneDnn() if is_plain and prefers_onednn() else nullcontext()
