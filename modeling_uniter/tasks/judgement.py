"""How each example of a table fared: what a page of mistakes shows, and what a paired interval resamples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

Figures = dict[str, float]


@dataclass
class Judgement:
    """Each sequence has one item for each example.

    Args:
        credit: From 0 to 1. An example is a mistake where it is 0.
        confidence: How sure the model was, on any scale.
        given, truth: What it said, and what is right, for a person to read.
        figures: The task's metrics of the examples at some indices, which may repeat.
        has_classes: `given` and `truth` are class names, or lists of them.
        has_boxes: They are pixel boxes.
        has_photos: They are the keys of photos.
    """

    credit: np.ndarray
    confidence: Sequence[float]
    given: Sequence[object]
    truth: Sequence[object]
    figures: Callable[[np.ndarray], Figures]
    has_classes: bool = field(default=False, kw_only=True)
    has_boxes: bool = field(default=False, kw_only=True)
    has_photos: bool = field(default=False, kw_only=True)

    def mistakes(self) -> np.ndarray:
        """The most confident first."""
        wrong = np.flatnonzero(self.credit == 0)
        return wrong[np.argsort(-np.asarray(self.confidence)[wrong], kind="stable")]


def means_of(credits: Mapping[str, ArrayLike]) -> Callable[[np.ndarray], Figures]:
    """Figures that are means, in percent. An example with NaN does not count towards that figure."""
    table = np.array(list(credits.values()), np.float64)
    values, counts = np.nan_to_num(table), ~np.isnan(table)

    def figures(indices: np.ndarray) -> Figures:
        times = np.bincount(indices, minlength=table.shape[1]).astype(np.float64)
        return dict(zip(credits, (100 * (values @ times) / (counts @ times).clip(1)).tolist(), strict=True))

    return figures


def by_agreement(
    given: Sequence[object], truth: Sequence[object], confidence: Sequence[float], has_classes: bool = False
) -> Judgement:
    credit = np.array([one == other for one, other in zip(given, truth, strict=True)], np.float64)
    return Judgement(credit, confidence, given, truth, means_of({"accuracy": credit}), has_classes=has_classes)
