"""A batch: its two halves, the text and the photo, and moves between its three layouts.

- Slots, B,T+K: what callers see. Text and regions are each padded on their own.
- Packed, N: real tokens only, example after example. Every linear layer works on this.
- Rows, B,L: each example's real tokens side by side, padded to the longest. Only attention needs this.

An exported graph cannot have sizes that depend on the masks, and attention weights that are returned must be those that
were used. In both cases all three are the slots.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self, cast

import torch
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn

WHOLE_AREA = 0.99  # a region of this share of the photo is all of it
PADDING_WORTH_A_CALL = 4096  # values in an example's row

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


def tokens_of(slots: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    return slots if torch.compiler.is_exporting() else slots[real]


class Embedded(NamedTuple):
    """One modality's vectors, before the encoder."""

    tokens: torch.Tensor  # packed
    real: torch.Tensor  # B,slots
    word_vectors: torch.Tensor | None = None  # B,T,H, as the word table gave them

    def slots(self) -> torch.Tensor:
        """B,slots,H, with zeros at padding."""
        if torch.compiler.is_exporting():
            return self.tokens * self.real[..., None]
        return self.tokens.new_zeros(*self.real.shape, self.tokens.shape[1]).index_put((self.real,), self.tokens)

    def mean(self) -> torch.Tensor:
        """B,H, with zeros for an example that has none of this modality."""
        return self.slots().sum(1) / self.real.sum(1, keepdim=True).clamp(min=1)

    def packed(self, slots: torch.Tensor) -> torch.Tensor:
        """B,slots,… in the layout and the precision of `tokens`."""
        return tokens_of(slots, self.real).to(self.tokens.dtype)

    def plus(self, tokens: torch.Tensor) -> "Embedded":
        return self._replace(tokens=self.tokens + tokens)

    def repeat(self, times: int) -> "Embedded":
        return Embedded(self.tokens.repeat(times, 1), self.real.repeat(times, 1))


def _attention_bias(row_mask: torch.Tensor) -> torch.Tensor:
    """B,1,1,L."""
    return torch.zeros_like(row_mask, dtype=torch.float32).masked_fill(~row_mask, -torch.inf)[:, None, None]


class Packing:
    token_in_whole: torch.Tensor

    def __init__(self, real: torch.Tensor) -> None:
        """`real` is B,T+K and true at the slots that hold a token."""
        lengths = real.sum(1)
        shortest, longest = torch.stack(lengths.aminmax()).tolist()
        self.real, self.lengths, self.longest = real, lengths, longest
        self.slot_of_token = real.flatten().nonzero().squeeze(1)
        self.starts = lengths.cumsum(0) - lengths
        self.bounds = functional.pad(lengths.cumsum(0), (1, 0)).int()
        self.row_mask: torch.Tensor | None = None
        self.bias: torch.Tensor | None = None  # to add to attention scores; None when no row is padded
        if shortest < longest:
            places = torch.arange(longest, device=real.device)
            self.row_mask = places < lengths[:, None]
            self.bias = _attention_bias(self.row_mask)
            # Row padding repeats the example's own first token, so that nothing of a batch mate can leak in.
            self.token_of_place = (self.starts[:, None] + places * self.row_mask).flatten()
            self.place_of_token = self.row_mask.flatten().nonzero().squeeze(1)

    def split(self, packed: torch.Tensor) -> Sequence[torch.Tensor]:
        return packed.split(self.lengths.tolist())

    def part(self, wanted: torch.Tensor | None) -> Self:
        """The packing of each example's first token and the `wanted` slots. Its `pick` takes them from the whole."""
        chosen = self.real.cumsum(1) == 1
        part = type(self)(self.real & (chosen if wanted is None else chosen | wanted))
        part.token_in_whole = torch.searchsorted(self.slot_of_token, part.slot_of_token)
        return part

    def pick(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.index_select(0, self.token_in_whole)

    def join(self, parts: Sequence[Embedded]) -> torch.Tensor:
        """Words and regions are embedded apart; a stable sort by example interleaves them."""
        order = torch.cat([part.real.nonzero()[:, 0] for part in parts]).argsort(stable=True)
        return torch.cat([part.tokens for part in parts]).index_select(0, order)

    def first_tokens(self, packed: torch.Tensor) -> torch.Tensor:
        return packed.index_select(0, self.starts)

    def to_rows(self, packed: torch.Tensor) -> torch.Tensor:
        if self.row_mask is None:
            return packed.unflatten(0, (len(self.starts), -1))
        return packed.index_select(0, self.token_of_place).unflatten(0, self.row_mask.shape)

    def from_rows(self, rows: torch.Tensor) -> torch.Tensor:
        flat = rows.flatten(0, 1)
        return flat if self.row_mask is None else flat.index_select(0, self.place_of_token)

    def to_slots(self, packed: torch.Tensor) -> torch.Tensor:
        """N,H to B,T+K,H, with zeros at padding."""
        slots = packed.new_zeros(self.real.numel(), packed.shape[-1])
        return slots.index_copy_(0, self.slot_of_token, packed).unflatten(0, self.real.shape)

    def from_slots(self, slots: torch.Tensor) -> torch.Tensor:
        return slots.flatten(0, 1).index_select(0, self.slot_of_token)


class Unpacked(Packing):
    def __init__(self, real: torch.Tensor) -> None:
        self.real, self.row_mask, self.bias = real, real, _attention_bias(real)

    def part(self, wanted: torch.Tensor | None) -> Self:
        return type(self)(self.real[:, :1]) if wanted is None else self

    def pick(self, whole: torch.Tensor) -> torch.Tensor:
        return whole[:, :1]

    def join(self, parts: Sequence[Embedded]) -> torch.Tensor:
        return torch.cat([part.slots() for part in parts], dim=1)

    def first_tokens(self, packed: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_exporting():
            return packed[:, 0]
        return packed[self.real & (self.real.cumsum(1) == 1)]

    def to_rows(self, packed: torch.Tensor) -> torch.Tensor:
        return packed

    def from_rows(self, rows: torch.Tensor) -> torch.Tensor:
        return rows

    def to_slots(self, packed: torch.Tensor) -> torch.Tensor:
        return packed * self.real[..., None]

    def from_slots(self, slots: torch.Tensor) -> torch.Tensor:
        return slots


def packing_of(parts: Sequence[Embedded], keep_slots: bool = False) -> Packing:
    if torch.jit.is_tracing():
        raise ValueError(
            "torch.jit.trace would fix this batch's padding in the graph. Use `uniter export` or `export_model` for "
            "ONNX, torch.export, or torch.compile."
        )
    if parts[0].real.shape[0] != parts[-1].real.shape[0]:
        raise ValueError(f"The batch has {len(parts[0].real)} texts but {len(parts[-1].real)} photos.")
    real = torch.cat([part.real for part in parts], dim=1)
    if not torch.compiler.is_exporting() and not real.any(1).all():
        raise ValueError("An example has neither words nor regions: its masks are all zero.")
    return Unpacked(real) if keep_slots or torch.compiler.is_exporting() else Packing(real)


def has_variable_length_kernel(query: torch.Tensor) -> bool:
    """FlashAttention's conditions."""
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    if not (query.is_cuda and is_half and torch.version.cuda):
        return False
    fits = (
        query.shape[-1] % 8 == 0 and query.shape[-1] <= 128 and torch.cuda.get_device_capability(query.device)[0] >= 8
    )
    return fits and torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()


def attend_unpadded(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, queries: Packing, keys: Packing
) -> torch.Tensor | None:
    """Attention over packed tokens, N,heads,size in and out. It is None where padded rows are as fast."""
    if keys.row_mask is None or torch.compiler.is_compiling():
        return None
    if has_variable_length_kernel(query):
        mixed = varlen_attn(query, key, value, queries.bounds, keys.bounds, queries.longest, keys.longest)
        return cast(torch.Tensor, mixed)
    mean_padding = keys.longest - len(key) / len(keys.real)
    if query.device.type != "cpu" or mean_padding * key[0].numel() < PADDING_WORTH_A_CALL:
        return None
    examples = zip(queries.split(query), keys.split(key), keys.split(value), strict=True)
    heads_first = ([part[None].transpose(1, 2) for part in one] for one in examples)
    rows = (functional.scaled_dot_product_attention(asks, labels, values) for asks, labels, values in heads_first)
    return torch.cat([row[0].transpose(0, 1) for row in rows])
