"""A batch's two halves, the text and the photo, and what every model's docstring says of them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import torch

Reshape = Callable[[torch.Tensor], torch.Tensor]

SHARED_ARGUMENTS = """
        Args of every model, for B examples of T tokens and K regions:
            input_ids, attention_mask, token_type_ids: B,T, as in BERT.
            inputs_embeds: B,T,H word vectors in place of `input_ids`.
            region_features: B,K,D, never masked by the caller.
            region_positions: B,K,7: x1, y1, x2, y2, w, h, w·h in 0–1.
            region_mask, region_type_ids: B,K. 1 marks a real region; the type defaults to 1.
            masked_regions: B,K, true where the model must hide the feature.
            text_features, region_classes: B,D: the sentence in the regions' space; B,K,C: the detector's probabilities.
                The processor gives them to a model that reads them.
            output_attentions, output_hidden_states: Also return every layer's, with text slots before region slots.
"""


class TextInputs(NamedTuple):
    input_ids: torch.Tensor | None = None
    attention_mask: torch.Tensor | None = None
    token_type_ids: torch.Tensor | None = None
    inputs_embeds: torch.Tensor | None = None
    text_features: torch.Tensor | None = None

    @classmethod
    def of(cls, batch: Mapping[str, torch.Tensor]) -> Self:
        return cls(*map(batch.get, cls._fields))

    def map(self, reshape: Reshape) -> Self:
        return type(self)(*(None if tensor is None else reshape(tensor) for tensor in self))

    @property
    def slots(self) -> torch.Tensor | None:
        """A tensor with one entry for each token, whichever way the text is given."""
        if self.input_ids is not None and self.inputs_embeds is not None:
            raise ValueError("Give `input_ids` or `inputs_embeds`, not both.")
        return self.input_ids if self.inputs_embeds is None else self.inputs_embeds[..., 0]

    def real(self, dimensions: int = 2) -> torch.Tensor:
        """True at the tokens that are not padding. The text must be there, with this many dimensions."""
        if (slots := self.slots) is None or slots.ndim != dimensions:
            raise ValueError(f"This model needs `input_ids` of shape (batch, {'choices, ' * (dimensions - 2)}tokens).")
        return real_slots(self.attention_mask, slots, dimensions)


class PhotoInputs(NamedTuple):
    region_features: torch.Tensor | None = None
    region_positions: torch.Tensor | None = None
    region_mask: torch.Tensor | None = None
    region_type_ids: torch.Tensor | None = None
    masked_regions: torch.Tensor | None = None
    region_classes: torch.Tensor | None = None

    @classmethod
    def of(cls, batch: Mapping[str, torch.Tensor]) -> Self:
        return cls(*map(batch.get, cls._fields))

    def map(self, reshape: Reshape) -> Self:
        return type(self)(*(None if tensor is None else reshape(tensor) for tensor in self))

    def real(self) -> torch.Tensor:
        """B,K, true at the regions that are not padding."""
        if self.region_features is None:
            raise ValueError("This model needs `region_features`.")
        return real_slots(self.region_mask, self.region_features)


def real_slots(mask: torch.Tensor | None, values: torch.Tensor, dimensions: int = 2) -> torch.Tensor:
    """`mask` as booleans, or all true over the leading dimensions of `values`."""
    shape = values.shape[:dimensions]
    if mask is None:
        return values.new_ones(shape, dtype=torch.bool)
    if mask.shape != shape:
        raise ValueError(f"A mask of shape {tuple(mask.shape)} does not fit inputs of shape {tuple(values.shape)}.")
    return mask.bool()
