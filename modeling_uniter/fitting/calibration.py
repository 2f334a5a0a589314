"""Weighing the encoder's vectors and the joint score against the linear path, on photos that training has not seen."""

from collections.abc import Callable

import numpy as np
import torch

from ..data.examples import Examples
from ..model.linear_path import LinearPath
from ..model.modeling_uniter import UniterPreTrainedModel
from ..tasks.collator import Collator
from ..tasks.recall import (
    UNWEIGHED,
    Reranking,
    Shortlist,
    Shortlists,
    embed_photos,
    embed_texts,
    recalls,
    score_jointly,
    similarities,
)
from .fitter import Figures
from .minimising import sample

MOST_TEXTS = 1280
SHARES = torch.linspace(0, 0.98, 50)  # of the second score in the sum, once both have the same spread
SHARPNESSES = torch.logspace(-1, 1.5, 26)
# Points of mean recall. Re-ranking slows every query, and on a few hundred photos a smaller gain may be luck.
LEAST_RERANKING_GAIN = 1.0


def _scores(model: UniterPreTrainedModel, path: LinearPath | None, collator: Collator, pairs: Examples) -> torch.Tensor:
    """Texts × photos by the path alone or, without one, by the encoder's cosine."""
    shortlist = Shortlist(model, path, UNWEIGHED)
    texts = embed_texts(model, collator, pairs, shortlist.text_vectors)
    return similarities(texts, embed_photos(model, collator, pairs, shortlist.photo_vectors))


def path_recall(model: UniterPreTrainedModel, path: LinearPath, collator: Collator, pairs: Examples) -> float:
    return recalls(_scores(model, path, collator, pairs), pairs.photos[:, 0])["mean_recall"]


def calibrate(
    model: UniterPreTrainedModel, path: LinearPath | None, collator: Collator, aside: Examples, with_encoder: bool
) -> Figures:
    """`encoder_weight` and `rerank_weight`, and the mean recall after each stage."""
    aside = aside.select(np.sort(sample(len(aside), MOST_TEXTS)))
    own = aside.photos[:, 0]
    truth = torch.from_numpy(own[:, None] == np.arange(len(aside.keys)))

    def recall(scores: torch.Tensor) -> float:
        return recalls(scores, own)["mean_recall"]

    scores, encoder_weight = _scores(model, path, collator, aside), float(path is None)
    figures = {} if path is None else {"aside_linear_recall": recall(scores)}
    if path is not None and with_encoder:
        cosines = _scores(model, None, collator, aside)
        figures["aside_encoder_recall"] = recall(cosines)
        encoder_weight = fit_weight(scores, cosines, truth, lambda weight: recall(scores + weight * cosines))
        scores = scores + encoder_weight * cosines

    lists = Shortlists.of_scores(scores)
    joint = score_jointly(model, collator, aside, lists)

    def reranked_recall(weight: float) -> float:
        return lists.reranked(joint, Reranking(weight)).recalls(own)["mean_recall"]

    candidates = (lists.for_texts.scores, joint.for_texts.scores, truth.gather(1, lists.for_texts.places))
    rerank_weight = fit_weight(*candidates, reranked_recall, LEAST_RERANKING_GAIN)
    figures |= {"aside_shortlist_recall": recall(scores), "aside_reranked_recall": reranked_recall(rerank_weight)}
    return figures | {"encoder_weight": encoder_weight, "rerank_weight": rerank_weight}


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
