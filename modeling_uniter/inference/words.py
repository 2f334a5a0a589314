"""A text's words as they were typed, and what they name."""

from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from ..model.binding import Binding


class Words(NamedTuple):
    typed: list[str]
    pieces: torch.Tensor  # W,T with ones at each word's tokens
    ids: torch.Tensor  # 1,T


def typed_words(text: str, tokenizer: PreTrainedTokenizerBase, most_tokens: int) -> Words:
    encoded = tokenizer(text, truncation=True, max_length=most_tokens)
    owners = encoded.word_ids()
    numbers = list(dict.fromkeys(owner for owner in owners if owner is not None))
    pieces = torch.tensor([[float(owner == number) for owner in owners] for number in numbers]).view(-1, len(owners))
    typed = [text[slice(*encoded.word_to_chars(number))].strip() for number in numbers]
    return Words(typed, pieces, torch.tensor([encoded["input_ids"]]))


@torch.no_grad()
def word_classes(encoder: Any, ids: torch.Tensor, pieces: torch.Tensor) -> torch.Tensor:
    """W,C for a descendant of the starter: how surely each word names each of the detector's classes."""
    ids = ids.to(encoder.device)
    names = Binding.on(encoder).names(encoder.get_input_embeddings()(ids), torch.ones_like(ids, dtype=torch.bool))
    return (pieces[..., None] * names.float().cpu()).amax(1)
