"""Interleaved timing, the machine's limit, and peak memory."""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch

Times = dict[str, list[float]]  # for each contender, its seconds in each round
RATE = "rate"  # among the times: FLOPs a second
PRODUCTS = ((2048, 768, 3072), (2048, 3072, 768), (2048, 2048, 2048))


class Row(NamedTuple):
    what: str
    values: list[float]  # one for each round
    unit: str = "×"
    target: str = ""

    def __str__(self) -> str:
        def number(value: float) -> str:
            return f"{100 * value:.3g}" if self.unit == "%" else f"{value:.0f}" if value >= 100 else f"{value:.3g}"

        if not self.values:
            return f"| {self.what} | not run | | {self.target} |"
        spread = f"{number(min(self.values))}–{number(max(self.values))}" if len(self.values) > 1 else ""
        unit = self.unit if len(self.unit) == 1 else f" {self.unit}"
        return f"| {self.what} | {number(statistics.median(self.values))}{unit} | {spread} | {self.target} |"


def ratios(above: Iterable[float], below: Iterable[float]) -> list[float]:
    return [first / second for first, second in zip(above, below, strict=True)]


def share_of_limit(flops: Iterable[float], times: Times, name: str = "ours") -> list[float]:
    return ratios(ratios(flops, times[RATE]), times[name])


def seconds(work: Callable[[], Any], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def best_rate(device: torch.device) -> float:
    """FLOPs a second of the fastest matrix product: float32 on a CPU, with either library; bfloat16 on a GPU."""
    on_gpu, rates = device.type == "cuda", []
    kernels: list[Callable[..., Any]] = [torch.nn.functional.linear]
    if not on_gpu and torch.backends.mkldnn.is_available():
        kernels.append(lambda rows, weight: torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], ""))
    for count, inner, outer in PRODUCTS:
        count *= 8 if on_gpu else 1
        dtype = torch.bfloat16 if on_gpu else torch.float32
        rows, weight = (torch.randn(size, inner, device=device, dtype=dtype) for size in (count, outer))
        for kernel in kernels:
            best = min(seconds(partial(kernel, rows, weight), device) for _ in range(2))
            rates.append(2 * count * inner * outer / best)
    return max(rates)


def race(
    contenders: Mapping[str, Callable[[int], Any]],
    rounds: int,
    device: torch.device,
    warm_up: bool = True,
    with_rate: bool = True,
) -> Times:
    """Each contender is called with the round's number. They take turns to go first, so that drift hits all alike."""
    times: Times = defaultdict(list)
    for work in contenders.values() if warm_up else []:
        work(0)
    for turn in range(rounds):
        if with_rate:
            times[RATE].append(best_rate(device))
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            times[name].append(seconds(partial(contenders[name], turn), device))
    return times


def peak_bytes(work: Callable[[], Any], standing: Iterable[torch.Tensor], device: torch.device) -> int:
    """The tensors that stand before `work`, and the most that it adds. Libraries and the allocator's slack are out."""
    held = sum(tensor.nbytes for tensor in standing)
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return held + torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        work()
    results: Any = profile.kineto_results
    changes = sorted((event.start_ns(), event.nbytes()) for event in results.events() if event.name() == "[memory]")
    return held + max(accumulate((size for _, size in changes), initial=0))
