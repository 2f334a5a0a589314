"""Choosing and corrupting the words and regions that pre-training hides."""

import re

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from ..data.seeding import uniform
from ..model.losses import IGNORED

MASK_SHARE, RANDOM_SHARE = 0.8, 0.1  # the rest of the chosen words stay as they are
_CHOOSE_WORD, _CORRUPT_WORD, _REPLACE_WORD, _CHOOSE_REGION, _FORCE_REGION = range(100, 105)


def ordinary_word_ids(tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> torch.Tensor:
    """The ids that may replace a word: no special, added or placeholder token."""
    excluded = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
    ids = [
        index
        for token, index in tokenizer.get_vocab().items()
        if index < vocab_size and index not in excluded and not re.fullmatch(r"\[unused\d+]", token)
    ]
    return torch.tensor(sorted(ids) or [tokenizer.unk_token_id])


def mask_words(
    text: dict[str, torch.Tensor],
    seeds: np.ndarray,
    rate: float,
    tokenizer: PreTrainedTokenizerBase,
    replacements: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Corrupted ids and their labels. In a segment where no word is chosen, the first becomes `[MASK]`."""
    ids, types = text["input_ids"], text["token_type_ids"]
    choice, corruption, replacement = (
        torch.from_numpy(uniform(seeds, purpose, ids.shape[1]))
        for purpose in (_CHOOSE_WORD, _CORRUPT_WORD, _REPLACE_WORD)
    )
    words = text["attention_mask"].bool() & (ids != tokenizer.cls_token_id) & (ids != tokenizer.sep_token_id)
    chosen = words & (choice < rate)
    forced = torch.zeros_like(chosen)
    for segment_type in types.unique():
        segment = words & (types == segment_type)
        forced |= segment & (segment.cumsum(1) == 1) & ~(segment & chosen).any(1, keepdim=True)
    corrupted = torch.where(
        chosen & (corruption < MASK_SHARE + RANDOM_SHARE), replacements[(replacement * len(replacements)).long()], ids
    )
    corrupted[forced | (chosen & (corruption < MASK_SHARE))] = tokenizer.mask_token_id
    return corrupted, ids.masked_fill(~(chosen | forced), IGNORED)


def mask_regions(eligible: torch.Tensor, seeds: np.ndarray, rate: float) -> torch.Tensor:
    """B,K: the regions to hide. Where none is chosen, one is drawn uniformly."""
    choice, preference = (
        torch.from_numpy(uniform(seeds, purpose, eligible.shape[1])) for purpose in (_CHOOSE_REGION, _FORCE_REGION)
    )
    chosen = eligible & (choice < rate)
    preference = preference.masked_fill(~eligible, -1)
    return chosen | (eligible & (preference == preference.amax(1, keepdim=True)) & ~chosen.any(1, keepdim=True))
