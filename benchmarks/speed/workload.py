"""Random pairs with the lengths of COCO's captions and the original's regions."""

from typing import Any

import numpy as np
import torch

from modeling_uniter import UniterConfig
from modeling_uniter.data.sampling import BUCKET_SIZE, cut_by_tokens

Batch = dict[str, Any]
Sizes = np.ndarray  # pairs,2: words and regions

MEAN_WORDS, MEAN_REGIONS = 14, 31
MEAN_TOKENS = MEAN_WORDS + MEAN_REGIONS
MIX = {"itm": 3, "mlm": 4, "mrfr": 2, "mrc_kl": 2}  # the paper's
MASK_RATE = 0.15
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}


def draw_sizes(count: int, seed: int = 0) -> Sizes:
    rng = np.random.default_rng(seed)
    words = 10 + rng.gamma(2.5, (MEAN_WORDS - 10) / 2.5, count)
    regions = 10 + rng.gamma(2.25, (MEAN_REGIONS - 10) / 2.25, count)
    return np.stack([words, regions.clip(max=100)], 1).round().astype(int)


def arrival_order(tokens: int, count: int) -> list[Sizes]:
    return np.split(draw_sizes(count * max(tokens // MEAN_TOKENS, 1)), count)


def bucketed(tokens: int, count: int) -> list[Sizes]:
    """Batches of the training sampler, evenly spaced from long pairs to short ones."""
    sizes = draw_sizes(BUCKET_SIZE)
    batches = cut_by_tokens(sizes.sum(1), tokens)
    return [sizes[batches[int((place + 0.5) * len(batches) / count)]] for place in range(count)]


def uniform(tokens: int, count: int) -> list[Sizes]:
    return [np.tile([MEAN_WORDS, MEAN_REGIONS], (max(tokens // MEAN_TOKENS, 1), 1))] * count


def make_batch(sizes: Sizes, config: UniterConfig, device: torch.device, objective: str | None = None) -> Batch:
    words, regions = (torch.arange(side.max()) < torch.tensor(side)[:, None] for side in sizes.T)
    batch = {
        "input_ids": torch.randint(1, config.vocab_size, words.shape) * words,
        "attention_mask": words.long(),
        "region_features": torch.randn(*regions.shape, config.region_feature_size).relu() * regions[..., None],
        "region_positions": torch.rand(*regions.shape, 7) * regions[..., None],
        "region_mask": regions.long(),
    }
    if objective == "itm":
        batch["labels"] = torch.randint(2, (len(sizes),))
    elif objective == "mlm":
        batch["labels"] = batch["input_ids"].masked_fill(~_masked(words), -100)
    elif objective is not None:
        batch["masked_regions"] = _masked(regions)
        if objective == "mrc_kl":
            batch["region_labels"] = torch.randn(*regions.shape, config.num_region_classes).softmax(2)
    return {name: value.to(device) for name, value in batch.items()} | ({"objective": objective} if objective else {})


def _masked(real: torch.Tensor) -> torch.Tensor:
    chosen = real & (torch.rand(real.shape) < MASK_RATE)
    chosen[:, 1] |= ~chosen.any(1)
    return chosen


def dense_flops(sizes: Sizes, config: UniterConfig) -> float:
    """Of one forward pass through the encoder's linear layers, every layer on every real token."""
    weights = 4 * config.hidden_size**2 + 2 * config.hidden_size * config.intermediate_size
    return 2.0 * weights * config.num_hidden_layers * int(sizes.sum())
