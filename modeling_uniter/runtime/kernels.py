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
ROWS_STEP = 32


@cache
def prefers_onednn() -> bool:
    """MKL's kernels are tuned for Intel. This goes by the processor's name, not by timing, so that results repeat."""
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    return "AMD" in name and torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def _linear(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def _stepped(rows: torch.Tensor) -> torch.Tensor:
    """oneDNN keeps a megabyte for each size that it has met, and in training nearly every batch has another."""
    return nn.functional.pad(rows, (0, 0, 0, -len(rows) % ROWS_STEP))


class _Product(torch.autograd.Function):
    """`linear` of N,H rows. The operator has no gradient of its own."""

    @staticmethod
    def forward(rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return _linear(_stepped(rows), weight, bias)[: len(rows)].detach()  # a view could not be changed in place

    @staticmethod
    def setup_context(context: Any, inputs: tuple, output: torch.Tensor) -> None:
        context.save_for_backward(inputs[0] if context.needs_input_grad[1] else None, inputs[1])

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (rows, weight), (to_rows, to_weight, to_bias) = context.saved_tensors, context.needs_input_grad
        product = nn.functional.linear if torch.is_grad_enabled() else _linear  # as for a gradient's own gradient
        stepped = _stepped(gradients[0])
        return (
            product(stepped, weight.T)[: len(gradients[0])] if to_rows else None,
            product(stepped.T, _stepped(rows).T) if to_weight else None,
            stepped.sum(0) if to_bias else None,
        )


class _OneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Sequence[Any] = (), kwargs: dict | None = None
    ) -> object:
        is_layer = func is nn.functional.linear and len(args) == 3 and type(args[1]) is nn.Parameter
        is_layer = is_layer and args[0].dtype == args[1].dtype == torch.float32
        if is_layer and args[0].numel() * len(args[1]) >= FEWEST_PRODUCTS:
            if not torch.is_grad_enabled():
                return _linear(*args)
            return _Product.apply(args[0].flatten(0, -2), *args[1:]).unflatten(0, args[0].shape[:-1])
        return func(*args, **kwargs or {})


def fastest_kernels(states: torch.Tensor) -> AbstractContextManager[object]:
    """For a layer's products of `states`."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
    is_large = not is_traced and states.numel() * states.shape[-1] >= FEWEST_PRODUCTS
    return device_kernels(states.device.type) if is_large else nullcontext()


def device_kernels(device: str) -> AbstractContextManager[object]:
    """With AVX2 alone, oneDNN gains nothing in the backward pass."""
    is_plain = torch.device(device).type == "cpu" and not torch.is_autocast_enabled("cpu")
    gains = not torch.is_grad_enabled() or torch.backends.cpu.get_cpu_capability() == "AVX512"
    return _OneDnn() if is_plain and gains and prefers_onednn() else nullcontext()
