"""Running a model over batches without gradients, on one process or several."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm
from transformers.utils import ModelOutput

from ..runtime.processes import gather, is_main, rank_and_count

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


def progress(items: Sequence[T], title: str) -> Iterable[T]:
    return tqdm(items, title, leave=False, delay=3, disable=not is_main())


def run_batches(model: Network, batches: Sequence[T], work: Callable[[T], R]) -> list[R]:
    """`work` of every batch, in order. Processes share the batches, and each gets all the results."""
    rank, processes = (0, 1) if _is_alone.get() else rank_and_count()
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            own = [work(batch) for batch in progress(batches[rank::processes], "Scoring")]
    finally:
        model.train(was_training)
    shares = gather(own) if processes > 1 else [own]
    return [shares[place % processes][place // processes] for place in range(len(batches))]


def forward(model: Network, inputs: Mapping[str, object]) -> ModelOutput:
    return model(**on_device(model, inputs))


def on_device(model: Network, inputs: Mapping[str, object]) -> Inputs:
    return {
        name: value.to(model.device) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()
    }
