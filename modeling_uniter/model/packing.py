"""The three layouts of a batch, and moves between them.

- Slots, B,T+K: what callers see. Text and regions are each padded on their own.
- Packed, N: real tokens only, example after example. Every linear layer works on this.
- Rows, B,L: each example's real tokens side by side, padded to the longest. Only attention needs this.

An exported graph cannot have sizes that depend on the masks, so there all three are the slots.
"""

import torch


def tokens_of(slots: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    return slots if torch.compiler.is_exporting() else slots[real]


class Packing:
    def __init__(self, real: torch.Tensor) -> None:
        """`real` is B,T+K and true at the slots that hold a token."""
        lengths = real.sum(1)
        shortest, longest = torch.stack(lengths.aminmax()).tolist()
        if shortest == 0:
            raise ValueError("An example has neither words nor regions: its masks are all zero.")
        self.real = real
        self.rows_shape = (len(real), longest)
        self.slot_of_token = real.flatten().nonzero().squeeze(1)
        self.starts = lengths.cumsum(0) - lengths
        self.row_mask: torch.Tensor | None = None
        if shortest < longest:
            places = torch.arange(longest, device=real.device)
            self.row_mask = places < lengths[:, None]
            # Row padding repeats the example's own first token, so that nothing of a batch mate can leak in.
            self.token_of_place = (self.starts[:, None] + places * self.row_mask).flatten()
            self.place_of_token = self.row_mask.flatten().nonzero().squeeze(1)

    def join(self, parts: list[torch.Tensor], masks: list[torch.Tensor]) -> torch.Tensor:
        """Words and regions are embedded apart; a stable sort by example interleaves them."""
        order = torch.cat([mask.nonzero()[:, 0] for mask in masks]).argsort(stable=True)
        return torch.cat(parts).index_select(0, order)

    def first_tokens(self, packed: torch.Tensor) -> torch.Tensor:
        return packed.index_select(0, self.starts)

    def to_rows(self, packed: torch.Tensor) -> torch.Tensor:
        if self.row_mask is not None:
            packed = packed.index_select(0, self.token_of_place)
        return packed.unflatten(0, self.rows_shape)

    def from_rows(self, rows: torch.Tensor) -> torch.Tensor:
        flat = rows.flatten(0, 1)
        return flat if self.row_mask is None else flat.index_select(0, self.place_of_token)

    def to_slots(self, packed: torch.Tensor) -> torch.Tensor:
        """N,H to B,T+K,H, with zeros at padding."""
        slots = packed.new_zeros(self.real.numel(), packed.shape[-1])
        return slots.index_copy_(0, self.slot_of_token, packed).unflatten(0, self.real.shape)

    def attention_to_slots(self, weights: torch.Tensor) -> torch.Tensor:
        """B,heads,L,L to B,heads,T+K,T+K, with zeros at padding."""
        place = (self.real.cumsum(1) - 1).clamp(min=0)
        moved = weights.take_along_dim(place[:, None, :, None], 2).take_along_dim(place[:, None, None, :], 3)
        return moved * (self.real[:, None, :, None] & self.real[:, None, None, :])

    def attention_bias(self, dtype: torch.dtype) -> torch.Tensor | None:
        """B,1,1,L to add to attention scores, or None when no row is padded."""
        if self.row_mask is None:
            return None
        bias = torch.zeros(self.rows_shape, dtype=dtype, device=self.real.device)
        return bias.masked_fill_(~self.row_mask, -torch.inf)[:, None, None]


class Unpacked(Packing):
    def __init__(self, real: torch.Tensor) -> None:
        self.real, self.row_mask, self.rows_shape = real, real, (real.shape[0], real.shape[1])

    def join(self, parts: list[torch.Tensor], masks: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(parts, dim=1)

    def first_tokens(self, packed: torch.Tensor) -> torch.Tensor:
        return packed[:, 0]

    def to_rows(self, packed: torch.Tensor) -> torch.Tensor:
        return packed

    def from_rows(self, rows: torch.Tensor) -> torch.Tensor:
        return rows

    def to_slots(self, packed: torch.Tensor) -> torch.Tensor:
        return packed * self.real[..., None]
