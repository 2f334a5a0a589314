"""Running a frozen model on PyTorch: in bfloat16 on hardware that has it, and on a GPU in batches."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import ClassVar

import torch
from torch import nn

PHOTOS_AT_ONCE = 8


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


def takes_batches(device: str) -> bool:
    return torch.device(device).type not in ("cpu", "mps")


def filled(rows: torch.Tensor, size: int) -> torch.Tensor:
    """Kernels, and so their rounding, are chosen by shape. At a fixed size, no row depends on the others."""
    return torch.cat([rows, rows[:1].expand(size - len(rows), *rows.shape[1:])])


class Batches:
    """A network that threads call with one photo each. Those of one shape that wait for a GPU then run together."""

    def __init__(self, network: Callable[[torch.Tensor], torch.Tensor], device: str) -> None:
        self.network, self.size = network, PHOTOS_AT_ONCE if takes_batches(device) else 1
        self.waiting: dict[Future[torch.Tensor], torch.Tensor] = {}
        self.changed, self.is_busy = threading.Condition(), False

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        if self.size == 1:
            return self.network(pixels[None])[0]
        with self.changed:
            self.waiting[own := Future[torch.Tensor]()] = pixels
            self.changed.wait_for(lambda: own.done() or not self.is_busy)
            if own.done():
                return own.result()
            mates = [other for other, row in self.waiting.items() if other is not own and row.shape == pixels.shape]
            batch = {result: self.waiting.pop(result) for result in [own, *mates][: self.size]}
            self.is_busy = True
        try:
            outputs = self.network(filled(torch.stack(list(batch.values())), self.size))
            for result, output in zip(batch, outputs, strict=False):
                result.set_result(output)
        except BaseException as error:
            for result in batch:
                result.set_exception(error)
        with self.changed:
            self.is_busy = False
            self.changed.notify_all()
        return own.result()
