"""Weighing the encoder's vectors and the joint score against the linear path, on photos that training has not seen."""

import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ..data.examples import Examples
from ..model.shortlist import mean_state, regions_of
from ..tasks.collator import Collator
from ..tasks.recall import recalls
from ..tasks.reranking import Shortlists
from ..tasks.task import EVALUATION_TOKENS
from ..tasks.vectors import embed_photos, embed_texts

ASIDE_SHARE, FEWEST_ASIDE, MOST_ASIDE, MOST_TEXTS = 0.1, 8, 256, 1280
FEWEST_PHOTOS = 4 * FEWEST_ASIDE
SHARES = torch.linspace(0, 0.98, 50)  # of the second score in the sum, once both have the same spread
SHARPNESSES = torch.logspace(-1, 1.5, 26)
# Points of mean recall. Re-ranking slows every query, and on a few hundred photos a smaller gain may be luck.
LEAST_RERANKING_GAIN = 1.0


def photos_to_set_aside(examples: Examples) -> list[str]:
    """Chosen by their keys alone, so that a later run on the same photos sets the same ones aside."""
    if len(examples.keys) < FEWEST_PHOTOS:
        return []
    count = min(max(round(ASIDE_SHARE * len(examples.keys)), FEWEST_ASIDE), MOST_ASIDE)
    hashes = np.fromiter((zlib.crc32(key.as_buffer()) for key in examples.keys), np.uint32)
    return examples.keys.take(hashes.argsort(kind="stable")[:count]).to_pylist()


def shortlist_recall(model: Any, collator: Collator, examples: Examples) -> float:
    similarities = embed_texts(model, collator, examples) @ embed_photos(model, collator, examples).T
    return recalls(similarities.numpy(), examples.photos[:, 0])["mean_recall"]


def calibrate(model: Any, collator: Collator, aside: Examples, with_encoder: bool) -> dict[str, float]:
    """Set `encoder_weight` and `rerank_weight`. Returns them, and the mean recall after each stage."""
    config, figures = model.config, {}
    aside = aside.select(np.sort(np.random.default_rng(0).permutation(len(aside))[:MOST_TEXTS]))
    own = aside.photos[:, 0]
    truth = torch.from_numpy(own[:, None] == np.arange(len(aside.keys)))

    def mean_recall(scores: torch.Tensor) -> float:
        return recalls(scores.numpy(), own)["mean_recall"]

    config.encoder_weight = 0.0 if config.linear_path else 1.0
    scores = embed_texts(model, collator, aside) @ embed_photos(model, collator, aside).T
    if config.linear_path:
        figures["linear_recall"] = mean_recall(scores)
    if config.linear_path and with_encoder:
        texts = embed_texts(model, collator, aside, lambda inputs: mean_state(model.uniter, inputs))
        photos = embed_photos(model, collator, aside, lambda inputs: mean_state(model.uniter, regions_of(inputs)))
        cosines = texts @ photos.T
        figures["encoder_recall"] = mean_recall(cosines)
        config.encoder_weight = fit_weight(
            scores, cosines, truth, lambda weight: mean_recall(scores + weight * cosines)
        )
        scores = scores + config.encoder_weight * cosines
    figures["shortlist_recall"] = mean_recall(scores)

    lists = Shortlists.score(model, collator, aside, scores, EVALUATION_TOKENS)
    top = lists.candidates[0]
    candidates = (scores.gather(1, top), lists.joint[0], truth.gather(1, top))
    config.rerank_weight = fit_weight(*candidates, lambda w: lists.recalls(w, own)["mean_recall"], LEAST_RERANKING_GAIN)
    figures["reranked_recall"] = lists.recalls(config.rerank_weight, own)["mean_recall"]
    return figures | {"encoder_weight": config.encoder_weight, "rerank_weight": config.rerank_weight}


def fit_weight(
    base: torch.Tensor, extra: torch.Tensor, truth: torch.Tensor, recall: Callable[[float], float], gain: float = 0.0
) -> float:
    """The weight of `extra` under which true candidates are likeliest, or 0 unless it raises recall by over `gain`.

    Likelihood picks the weight because recall, on a few hundred photos, is too jagged to maximise.
    """
    answerable = truth.any(1)
    spreads = [float(scores.std(1, correction=0).mean()) for scores in (base, extra)]
    if not answerable.any() or min(spreads) < 1e-6:
        return 0.0
    base, extra, truth = base[answerable] / spreads[0], extra[answerable] / spreads[1], truth[answerable]

    def likelihood(share: torch.Tensor) -> float:
        logits = SHARPNESSES[:, None, None] * torch.lerp(base, extra, share)
        return float(logits.log_softmax(2)[:, truth].sum(1).max())

    share = float(max(SHARES, key=likelihood))
    weight = share / (1 - share) * spreads[0] / spreads[1]
    return weight if recall(weight) > recall(0.0) + gain else 0.0
