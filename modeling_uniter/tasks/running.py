"""Running a model over batches without gradients, on one process or several."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm
from transformers.utils import ModelOutput

from ..runtime.processes import gather, rank_and_count

T = TypeVar("T")
R = TypeVar("R")
Network = Any  # any head, bare or in PEFT's wrapper, or an ONNX export that stands in for one
Inputs = dict[str, Any]

EVALUATION_TOKENS = 4096

_is_alone = ContextVar("is_alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """For batches that the other processes of a launch do not have."""
    before = _is_alone.set(True)
    try:
        yield
    finally:
        _is_alone.reset(before)


def run_batches(model: Network, batches: Sequence[T], work: Callable[[T], R]) -> list[R]:
    """`work` of every batch, in order."""
    placed = reduce_batches(
        model, range(len(batches)), lambda place: [(place, work(batches[place]))], lambda parts: list(chain(*parts))
    )
    return [result for _, result in sorted(placed, key=lambda pair: pair[0])]


def reduce_batches(model: Network, batches: Sequence[T], work: Callable[[T], R], join: Callable[[Iterable[R]], R]) -> R:
    """`work` of every batch, joined as it comes. Processes share the batches, and each gets the whole result."""
    rank, processes = (0, 1) if _is_alone.get() else rank_and_count()
    own, was_training = batches[rank::processes], model.training
    model.eval()
    try:
        with torch.no_grad():
            progress = tqdm(own, "Scoring", leave=False, delay=3, disable=rank > 0)
            joined = [join(map(work, progress))] if own else []
    finally:
        model.train(was_training)
    return join(chain.from_iterable(gather(joined)) if processes > 1 else joined)


def forward(model: Network, inputs: Mapping[str, object]) -> ModelOutput:
    return model(**on_device(model, inputs))


def on_device(model: Network, inputs: Mapping[str, object]) -> Inputs:
    return {
        name: value.to(model.device) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()
    }
