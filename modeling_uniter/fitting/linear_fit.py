"""Fitting the linear path to a table of pairs."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ..data.examples import Examples
from ..model.linear_path import LinearPath, SentenceEncoder
from ..model.modeling_uniter import UniterPreTrainedModel, contrastive_loss
from ..model.packing import PhotoInputs, TextInputs
from ..tasks.collator import Collator
from ..tasks.recall import embed_photos, embed_texts
from .minimising import block_scale, drop, minimise

MOST_PHOTOS, MOST_TEXTS = 32_768, 131_072  # of a table; beyond them, a sample
BATCH, TEMPERATURE = 512, 0.06
TEXT_DROPOUT, PHOTO_DROPOUT = 0.1, 0.5
TEXT_RATE, PHOTO_RATE, WEIGHT_DECAY = 1e-3, 4e-3, 0.1
FEATURE_LENGTH, CLASS_LENGTHS = 20.0, (8.0, 6.0, 6.0)  # of each block of `LinearPath.pool`, as the map sees it


@dataclass
class PairFeatures:
    sentences: torch.Tensor
    pooled: torch.Tensor
    photo_of_text: torch.Tensor

    @classmethod
    def read(cls, model: UniterPreTrainedModel, collator: Collator, examples: Examples) -> Self:
        rng = np.random.default_rng(0)
        rows = np.flatnonzero(np.isin(examples.photos[:, 0], rng.permutation(len(examples.keys))[:MOST_PHOTOS]))
        if len(rows := np.sort(rng.permutation(rows)[:MOST_TEXTS])) < len(examples):
            examples = examples.select(rows)
        sentences, path = SentenceEncoder.on(model), LinearPath.on(model)
        return cls(
            embed_texts(model, collator, examples, lambda batch: sentences.vectors(TextInputs.of(batch))),
            embed_photos(
                model, collator, examples, lambda batch: path.pool(PhotoInputs.of(batch), batch.get("region_classes"))
            ),
            torch.tensor(examples.photos[:, 0], dtype=torch.long),
        )

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        starts = np.cumsum([0, *(len(part.pooled) for part in parts[:-1])]).tolist()
        return cls(
            torch.cat([part.sentences for part in parts]),
            torch.cat([part.pooled for part in parts]),
            torch.cat([part.photo_of_text + start for part, start in zip(parts, starts, strict=True)]),
        )


@torch.no_grad()
def fitted_path(start: LinearPath, pairs: PairFeatures, steps: int, afresh: bool) -> LinearPath:
    """A copy of `start`, fitted by InfoNCE under heavy dropout."""
    path, generator = copy.deepcopy(start), torch.Generator().manual_seed(0)
    text_centre, photo_centre = pairs.sentences.mean(0), pairs.pooled.nanmean(0).nan_to_num()
    texts, photos = pairs.sentences - text_centre, (pairs.pooled - photo_centre).nan_to_num()
    text_scale, photo_scale = block_scale(texts, 1.0), _photo_scale(photos, path)
    texts, photos = texts * text_scale, photos * photo_scale

    size, width = texts.shape[1], photos.shape[1]
    if afresh:
        noise = (torch.rand(size, width + 1, generator=generator) * 2 - 1) * width**-0.5
        text_map, photo_map = [torch.eye(size), torch.zeros(size)], [noise[:, 1:].clone(), noise[:, 0].clone()]
    else:
        text_map = _for_scaled(path.text_map, text_centre, text_scale)
        photo_map = _for_scaled(path.photo_map, photo_centre, photo_scale)

    order, counts = pairs.photo_of_text.argsort(stable=True), pairs.photo_of_text.bincount()
    firsts = counts.cumsum(0) - counts

    def loss() -> torch.Tensor:
        chosen = torch.randperm(len(photos), generator=generator)[:BATCH]
        rows = order[firsts[chosen] + torch.randint(2**31, chosen.shape, generator=generator) % counts[chosen]]
        text = functional.normalize(functional.linear(drop(texts[rows], TEXT_DROPOUT, generator), *text_map))
        photo = functional.normalize(functional.linear(drop(photos[chosen], PHOTO_DROPOUT, generator), *photo_map))
        return contrastive_loss(text @ photo.T / TEMPERATURE, torch.eye(len(chosen)))

    minimise(loss, [(text_map, TEXT_RATE), (photo_map, PHOTO_RATE)], steps, WEIGHT_DECAY)

    for layer, (weight, bias), centre, scale, inputs, bank in (
        (path.text_map, text_map, text_centre, text_scale, texts, path.text_bank),
        (path.photo_map, photo_map, photo_centre, photo_scale, photos, path.photo_bank),
    ):
        layer.weight.copy_(weight * scale)
        layer.bias.copy_(bias - (weight * scale) @ centre)
        sample = inputs[torch.randperm(len(inputs), generator=generator)[: len(bank)]]
        bank.zero_()[: len(sample)].copy_(functional.normalize(functional.linear(sample, weight, bias)))
    path.photo_centre.copy_(photo_centre)
    return path


def _photo_scale(centred: torch.Tensor, path: LinearPath) -> torch.Tensor:
    """Features are standardised one by one. Classes are not, since a rare class would be blown up."""
    blocks = centred.split([path.feature_size] * 2 + [path.classes] * 3, dim=1)
    scales = []
    for block in blocks[:2]:
        spread = block.std(0, correction=0)
        spread = spread.clamp(min=0.1 * float(spread.mean()) + 1e-5)
        scales.append(block_scale(block / spread, FEATURE_LENGTH) / spread)
    return torch.cat([*scales, *map(block_scale, blocks[2:], CLASS_LENGTHS)])


def _for_scaled(layer: nn.Linear, centre: torch.Tensor, scale: torch.Tensor) -> list[torch.Tensor]:
    """The same map, for inputs that are centred and scaled."""
    weight, bias = layer.weight.cpu(), layer.bias.cpu()
    return [torch.where(scale > 0, weight / scale, 0.0), bias + weight @ centre]
