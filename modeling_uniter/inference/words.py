"""A text's words as they were typed, and what they name."""

from typing import Any, NamedTuple

import torch
from torch.nn import functional
from transformers import PreTrainedTokenizerBase

from ..model.binding import Binding
from ..model.grounding import Grounding
from ..model.packing import PhotoInputs, TextInputs
from ..model.reading import THINGS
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
        tokens = _noun_tokens(encoder, ids := inputs["input_ids"])
        nouns = [processor.tokenizer.decode(ids[0, its > 0]) for its in tokens]
        named = tokens.T @ _members(encoder, processor, nouns or [""], photo)[: len(nouns)]
    else:
        names = Binding.on(encoder).names(encoder.get_input_embeddings()(text.input_ids), text.real())
        named = (names @ Binding.on(encoder).scene(text, photo).classes.mT)[0]
    return (pieces[..., None] * named.float().cpu()).amax(1)


def _noun_tokens(encoder: Any, ids: torch.Tensor) -> torch.Tensor:
    """M,T with ones at each noun. The model reads only the first few, so the rest of the text is read again."""
    tokens = Grounding.on(encoder).read(TextInputs(ids), encoder).tokens[0]
    if len(tokens := tokens[tokens.any(1)]) < THINGS:
        return tokens
    end = int(tokens[-1].nonzero().max()) + 1
    rest = _noun_tokens(encoder, torch.cat([ids[:, :1], ids[:, end:]], 1))
    return torch.cat([tokens, functional.pad(rest[:, 1:], (end, 0))])


def _members(encoder: Any, processor: UniterProcessor, nouns: list[str], photo: PhotoInputs) -> torch.Tensor:
    """M,K. Each noun is read alone: within "a dog or a cat", both stand for either."""
    grounding, vectors = Grounding.on(encoder), processor.text_features([f"a photo of {noun}" for noun in nouns])
    alone = {**processor.tokenizer(nouns, padding=True, return_tensors="pt"), "text_features": vectors}
    claims = grounding.read(TextInputs.of(on_device(encoder, alone)), encoder)
    found = grounding.find(claims, photo.map(lambda its: its.expand(len(nouns), *its.shape[1:])))
    members = (found.members * claims.is_thing[..., None]).amax(1)
    # A beach or a dress is none of the detector's classes. It gets the region that looks most like it.
    cosines = claims.sentence @ found.scene.looks[0].T
    is_likest = cosines >= cosines.amax(1, keepdim=True).clamp(min=SEEN_COSINE)
    is_missed = (claims.exact.amax(1) < 0.5) & (members.amax(1) < NAMED)
    return torch.where(is_missed[:, None], is_likest * (COSINE_SCALE * (cosines - SEEN_COSINE)).sigmoid(), members)


@torch.no_grad()
def word_classes(encoder: Any, ids: torch.Tensor, pieces: torch.Tensor) -> torch.Tensor:
    """W,C for a descendant of the starter: how surely each word names each of the detector's classes."""
    ids = ids.to(encoder.device)
    names = Binding.on(encoder).names(encoder.get_input_embeddings()(ids), torch.ones_like(ids, dtype=torch.bool))
    return (pieces[..., None] * names.float().cpu()).amax(1)
