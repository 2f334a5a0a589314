"""A text's words as they were typed, and what they name."""

from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from ..model.binding import Binding
from ..model.grounding import Grounding
from ..model.packing import PhotoInputs, TextInputs
from ..tasks.running import Inputs, on_device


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
def word_regions(encoder: Any, inputs: Inputs, pieces: torch.Tensor) -> torch.Tensor:
    """B,W,K for a descendant of the starter: the probability that each region is a thing that each word names."""
    text, photo = TextInputs.of(inputs := on_device(encoder, inputs)), PhotoInputs.of(inputs)
    if encoder.config.is_grounded:
        found = Grounding.on(encoder).find(Grounding.on(encoder).read(text, encoder), photo)
        named = found.claims.tokens.mT @ found.members
    else:
        names = Binding.on(encoder).names(encoder.get_input_embeddings()(text.input_ids), text.real())
        named = names @ Binding.on(encoder).scene(text, photo).classes.mT
    return (pieces[..., None] * named[:, None].float().cpu()).amax(2)


@torch.no_grad()
def word_classes(encoder: Any, ids: torch.Tensor, pieces: torch.Tensor) -> torch.Tensor:
    """W,C for a descendant of the starter: how surely each word names each of the detector's classes."""
    ids = ids.to(encoder.device)
    names = Binding.on(encoder).names(encoder.get_input_embeddings()(ids), torch.ones_like(ids, dtype=torch.bool))
    return (pieces[..., None] * names.float().cpu()).amax(1)
