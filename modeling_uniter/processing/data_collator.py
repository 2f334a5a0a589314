"""The collator for Transformers' own `Trainer`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from .processing_uniter import UniterProcessor


@dataclass
class UniterDataCollator:
    """Pads rows that the processor made, as in `Dataset.map`, together with their `label` or `labels`.

    Args:
        processor: The one that made the rows.
        padding: "max_length" pads text to `max_length`; otherwise it is padded to the batch's longest.
        max_length: By default the tokenizer's limit.
        pad_to_multiple_of: Round the text's length up to a multiple of this.
    """

    processor: UniterProcessor
    padding: bool | str = True
    max_length: int | None = None
    pad_to_multiple_of: int | None = None

    @property
    def tokenizer(self) -> UniterProcessor:
        """`Trainer` saves this beside the weights if it was given no `processing_class`."""
        return self.processor

    def __call__(self, rows: Sequence[Mapping[str, object]]) -> dict[str, torch.Tensor]:
        return dict(self.processor.pad(rows, self.padding, self.max_length, self.pad_to_multiple_of))
