"""Running a model over batches without gradients, on one process or several."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, TypeVar

import torch
from tqdm.auto import tqdm

from ..runtime.processes import gather, rank_and_count

T = TypeVar("T")
R = TypeVar("R")


def run_batches(model: Any, batches: Sequence[T], work: Callable[[T], R]) -> list[R]:
    """`work` of every batch, in order. Processes share the batches, and each gets every result once."""
    rank, processes = rank_and_count()
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            places = tqdm(range(rank, len(batches), processes), "Scoring", leave=False, delay=3, disable=rank > 0)
            results = [(place, work(batches[place])) for place in places]
    finally:
        model.train(was_training)
    return [result for _, result in sorted(chain.from_iterable(gather(results)), key=lambda pair: pair[0])]


def forward(model: Any, inputs: Mapping[str, Any]) -> Any:
    return model(**on_device(model, inputs))


def on_device(model: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value.to(model.device) if torch.is_tensor(value) else value for name, value in inputs.items()}
