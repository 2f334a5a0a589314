"""A text's words as they were typed, and what they name."""

from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from ..model.binding import Binding
from ..model.grounding import Grounding
from ..model.packing import PhotoInputs, TextInputs
from ..model.shared_space import COSINE_SCALE
from ..processing.processing_uniter import UniterProcessor
from ..tasks.running import Inputs, on_device

NAMED = 0.3  # below this, a word is not shown as naming a region
SEEN_COSINE = 0.07  # of captions' nouns, four in five reach it in their own photo, and one in eight in another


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
def word_regions(encoder: Any, processor: UniterProcessor, inputs: Inputs, pieces: torch.Tensor) -> torch.Tensor:
    """W,K for a descendant of the starter and one pair: how surely each region is what each word names."""
    text, photo = TextInputs.of(inputs := on_device(encoder, inputs)), PhotoInputs.of(inputs)
    if encoder.config.is_grounded:
        found = Grounding.on(encoder).find(Grounding.on(encoder).read(text, encoder), photo)
        tokens, members = found.claims.tokens[0], found.members[0]
        # A beach or a dress is none of the detector's classes. It gets the region that looks most like it.
        nouns = [f"a photo of {processor.tokenizer.decode(inputs['input_ids'][0, its > 0])}" for its in tokens]
        cosines = processor.text_features(nouns).to(members) @ found.scene.looks[0].T
        is_likest = cosines >= cosines.amax(1, keepdim=True).clamp(min=SEEN_COSINE)
        likest = is_likest * (COSINE_SCALE * (cosines - SEEN_COSINE)).sigmoid()
        is_missed = (found.claims.exact[0] < 0.5) & (members.amax(1) < NAMED)
        named = tokens.T @ torch.where(is_missed[:, None], likest, members)
    else:
        names = Binding.on(encoder).names(encoder.get_input_embeddings()(text.input_ids), text.real())
        named = (names @ Binding.on(encoder).scene(text, photo).classes.mT)[0]
    return (pieces[..., None] * named.float().cpu()).amax(1)


@torch.no_grad()
def word_classes(encoder: Any, ids: torch.Tensor, pieces: torch.Tensor) -> torch.Tensor:
    """W,C for a descendant of the starter: how surely each word names each of the detector's classes."""
    ids = ids.to(encoder.device)
    names = Binding.on(encoder).names(encoder.get_input_embeddings()(ids), torch.ones_like(ids, dtype=torch.bool))
    return (pieces[..., None] * names.float().cpu()).amax(1)
