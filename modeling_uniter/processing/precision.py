"""Running a frozen model's matrix products in bfloat16, on hardware that has it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import ClassVar

import torch
from torch import nn


def has_fast_bfloat16(device: str) -> bool:
    """Elsewhere it is emulated, and several times slower than float32."""
    if (kind := torch.device(device).type) == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    has_it = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return kind == "cpu" and has_it and torch.backends.cpu.get_cpu_capability() == "AVX512"


def halve_products(model: nn.Module) -> None:
    """Round the weights once; autocast would do so in every call. Norms and residual sums stay in float32."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.to(torch.bfloat16)


class Products:
    # A context for a device, in which the package chooses faster kernels.
    kernels: ClassVar[Callable[[str], AbstractContextManager[object]]] = nullcontext


@contextmanager
def products_in(device: str, is_halved: bool) -> Iterator[None]:
    """Whatever autocast the caller runs under."""
    with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=is_halved), Products.kernels(device):
        yield
