"""What is fitted for a start from a text model: anchored region embeddings, and the shortlist's linear path."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from transformers import get_linear_schedule_with_warmup

from ..data.examples import Examples
from ..data.shards import cells_at
from ..model.linear_path import LinearPath, SentenceEncoder
from ..model.modeling_uniter import (
    UniterForPreTraining,
    UniterPreTrainedModel,
    contrastive_loss,
)
from ..model.packing import PhotoInputs, TextInputs
from ..model.transfer import REGION_PROJECTION
from ..tasks.collator import Collator
from ..tasks.recall import UNWEIGHED, Shortlist, Shortlists, embed_photos, embed_texts

logger = logging.getLogger(__name__)

ANCHORING_PHOTOS, BOX_PHOTOS, COUNTED_ROWS = 4096, 256, 20_000
RIDGE = 0.1  # of a standardised feature's variance
MOST_PHOTOS, MOST_TEXTS = 32_768, 131_072  # of a table; beyond them, a sample
TRIAL_SHARE, TRIAL_PHOTOS = 0.1, 32  # to judge a refit on, and the fewest photos that can spare it
BATCH, TEMPERATURE = 512, 0.06
TEXT_DROPOUT, PHOTO_DROPOUT = 0.1, 0.5
TEXT_RATE, PHOTO_RATE, WEIGHT_DECAY = 1e-3, 4e-3, 0.1
FEATURE_LENGTH, CLASS_LENGTHS = 20.0, (8.0, 6.0, 6.0)  # of each block of `LinearPath.pool`, as the map sees it


def sample(count: int, most: int) -> np.ndarray:
    """The same `most` of so many places, every time."""
    return np.random.default_rng(0).permutation(count)[:most]


@torch.no_grad()
def anchor(model: UniterPreTrainedModel, collator: Collator, examples: Examples) -> None:
    """New weights begin fitted to the data, instead of at random."""
    if REGION_PROJECTION in model.new_weights:
        _centre_box_term(model, examples)
        if isinstance(model, UniterForPreTraining):
            _anchor_region_projection(model, collator, examples)
    if "vqa_output.3.bias" in model.new_weights:
        model.get_parameter("vqa_output.3.bias").copy_(answer_frequencies(collator, examples).logit())


def answer_frequencies(collator: Collator, examples: Examples) -> torch.Tensor:
    """Without them as a start, a short run is spent learning that most answers are rare."""
    rows = sample(len(examples), COUNTED_ROWS)
    parts = np.array_split(rows, len(rows) // 512 + 1)
    return (torch.stack([collator.labels(examples, part).sum(0) for part in parts]).sum(0) + 0.5) / (len(rows) + 1)


def _anchor_region_projection(model: UniterPreTrainedModel, collator: Collator, examples: Examples) -> None:
    """Ridge regression from region features to the IDF-weighted mean word embedding of the photo's captions."""
    photos = sample(len(examples.keys), ANCHORING_PHOTOS)
    text, image = model.uniter.embeddings, model.uniter.img_embeddings
    targets = _caption_vectors(text.word_embeddings.weight.cpu(), collator, examples, photos)

    width = model.config.region_feature_size
    total, gram = torch.zeros(width, dtype=torch.float64), torch.zeros(width, width, dtype=torch.float64)
    cross, target_total = torch.zeros(width, targets.shape[1], dtype=torch.float64), torch.zeros_like(targets[0])
    count = 0
    for start in range(0, len(photos), 64):
        part = examples.read_photos(photos[start : start + 64])
        features = torch.cat([regions.features for regions in part]).double()
        wanted = targets[start : start + 64].repeat_interleave(torch.tensor([len(regions) for regions in part]), dim=0)
        total, target_total, count = total + features.sum(0), target_total + wanted.sum(0), count + len(features)
        gram += features.T @ features
        cross += features.T @ wanted
    mean = total / count
    covariance = gram / count - mean.outer(mean)
    penalty = RIDGE * covariance.diagonal().clamp(min=1e-4 * float(covariance.diagonal().mean()) + 1e-12)
    weight = torch.linalg.solve(covariance + penalty.diag(), cross / count - mean.outer(target_total / count)).T
    if weight.std() < 1e-9:  # all photos have the same words: there is nothing to anchor to
        return
    weight *= model.config.initializer_range / weight.std()  # a LayerNorm follows, so only the optimiser sees the scale

    image.img_linear.weight.copy_(weight)
    image.img_linear.bias.copy_(-weight @ mean)
    image.LayerNorm.load_state_dict(text.LayerNorm.state_dict())


def _centre_box_term(model: UniterPreTrainedModel, examples: Examples) -> None:
    """Uncentred, the box term is mostly what all boxes share, and places are told apart only after long training."""
    image, photos = model.uniter.img_embeddings, sample(len(examples.keys), BOX_PHOTOS)
    centre = torch.cat([regions.positions for regions in examples.read_photos(photos)]).mean(0)
    image.pos_linear.bias.copy_(-image.pos_linear.weight @ centre.to(image.pos_linear.weight))


def _caption_vectors(
    embeddings: torch.Tensor, collator: Collator, examples: Examples, photos: np.ndarray
) -> torch.Tensor:
    words: dict[int, list[int]] = {photo: [] for photo in photos.tolist()}
    rows = np.flatnonzero(np.isin(examples.photos[:, 0], photos))
    for photo, ids in zip(examples.photos[rows, 0].tolist(), cells_at(collator.tokens(examples), rows), strict=True):
        words[photo] += ids
    documents = torch.tensor([word for ids in words.values() for word in set(ids)], dtype=torch.long)
    rarity = ((len(photos) + 1) / (documents.bincount(minlength=len(embeddings)) + 0.5)).log()
    vectors = [rarity[ids] @ embeddings[ids].float() / rarity[ids].sum().clamp(min=1e-6) for ids in words.values()]
    return torch.stack(vectors).double()


def fit_linear_path(model: UniterPreTrainedModel, collator: Collator, corpora: Sequence[Examples], steps: int) -> None:
    """A start's own path stays, unless a fit to most of the photos beats it on the others."""
    logger.info("Fitting the linear path.")
    path, is_new = LinearPath.on(model), f"{LinearPath.name}.text_bank" in model.new_weights

    def fitted(*parts: Examples) -> LinearPath:
        pairs = PairFeatures.join([PairFeatures.read(model, collator, part) for part in parts])
        return _fitted_path(path, pairs, steps, is_new)

    def recall(path: LinearPath, pairs: Examples) -> float:
        shortlist = Shortlist(model, path, UNWEIGHED)
        texts = embed_texts(model, collator, pairs, shortlist.text_vectors)
        photos = embed_photos(model, collator, pairs, shortlist.photo_vectors)
        return Shortlists.of_vectors(texts, photos).recalls(pairs.photos[:, 0])["mean_recall"]

    def refit_gains(examples: Examples) -> bool:
        seen, unseen = examples.split_by_photo(min(TRIAL_SHARE, BATCH / len(examples.keys)))
        return recall(fitted(seen), unseen) > recall(path, unseen)

    if is_new or (len(corpora[0].keys) >= TRIAL_PHOTOS and refit_gains(corpora[0])):
        path.load_state_dict(fitted(*corpora).state_dict())
    else:
        logger.info("Keeping the checkpoint's linear path: these pairs are not shown to improve it.")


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
def _fitted_path(start: LinearPath, pairs: PairFeatures, steps: int, afresh: bool) -> LinearPath:
    """A copy of `start`, fitted by InfoNCE under heavy dropout."""
    path, generator = copy.deepcopy(start), torch.Generator().manual_seed(0)
    text_centre, photo_centre = pairs.sentences.mean(0), pairs.pooled.nanmean(0).nan_to_num()
    texts, photos = pairs.sentences - text_centre, (pairs.pooled - photo_centre).nan_to_num()
    text_scale, photo_scale = _block_scale(texts, 1.0), _photo_scale(photos, path)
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

    def dropped(values: torch.Tensor, rate: float) -> torch.Tensor:  # alike on every process
        return values * (torch.rand(values.shape, generator=generator) >= rate) / (1 - rate)

    rates = ((text_map, TEXT_RATE), (photo_map, PHOTO_RATE))
    groups = [{"params": [tensor.requires_grad_() for tensor in tensors], "lr": rate} for tensors, rate in rates]
    optimizer = torch.optim.AdamW(groups, fused=True, weight_decay=WEIGHT_DECAY)
    schedule = get_linear_schedule_with_warmup(optimizer, 0, steps)
    with torch.enable_grad():
        for _ in range(steps):
            chosen = torch.randperm(len(photos), generator=generator)[:BATCH]
            rows = order[firsts[chosen] + torch.randint(2**31, chosen.shape, generator=generator) % counts[chosen]]
            text = functional.normalize(functional.linear(dropped(texts[rows], TEXT_DROPOUT), *text_map))
            photo = functional.normalize(functional.linear(dropped(photos[chosen], PHOTO_DROPOUT), *photo_map))
            contrastive_loss(text @ photo.T / TEMPERATURE, torch.eye(len(chosen))).backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

    for layer, (weight, bias), centre, scale, inputs, bank in (
        (path.text_map, text_map, text_centre, text_scale, texts, path.text_bank),
        (path.photo_map, photo_map, photo_centre, photo_scale, photos, path.photo_bank),
    ):
        layer.weight.copy_(weight * scale)
        layer.bias.copy_(bias - (weight * scale) @ centre)
        drawn = inputs[torch.randperm(len(inputs), generator=generator)[: len(bank)]]
        bank.zero_()[: len(drawn)].copy_(functional.normalize(functional.linear(drawn, weight, bias)))
    path.photo_centre.copy_(photo_centre)
    return path


def _photo_scale(centred: torch.Tensor, path: LinearPath) -> torch.Tensor:
    """Features are standardised one by one. Classes are not, since a rare class would be blown up."""
    blocks = centred.split([path.feature_size] * 2 + [path.classes] * 3, dim=1)
    scales = []
    for block in blocks[:2]:
        spread = block.std(0, correction=0)
        spread = spread.clamp(min=0.1 * float(spread.mean()) + 1e-5)
        scales.append(_block_scale(block / spread, FEATURE_LENGTH) / spread)
    return torch.cat([*scales, *map(_block_scale, blocks[2:], CLASS_LENGTHS)])


def _for_scaled(layer: nn.Linear, centre: torch.Tensor, scale: torch.Tensor) -> list[torch.Tensor]:
    """The same map, for inputs that are centred and scaled."""
    weight, bias = layer.weight.cpu(), layer.bias.cpu()
    return [torch.where(scale > 0, weight / scale, 0.0), bias + weight @ centre]


def _block_scale(centred: torch.Tensor, length: float) -> torch.Tensor:
    """For each column, the one factor that gives the rows this root-mean-square length; 0 if they are all alike."""
    found = float(centred.square().sum(1).mean().sqrt())
    return torch.full(centred.shape[1:], length / found if found > 1e-5 else 0.0)
