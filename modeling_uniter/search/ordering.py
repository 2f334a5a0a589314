"""A shortlist's final scores and matches. The joint model runs only where it can change the best hits."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from ..model.aligned_scores import COSINE_SCALE, EVEN_COSINE
from ..processing.regions import Regions
from ..tasks.ranking import DEPTH
from .index_model import IndexModel
from .matches import text_match, text_terms

Pairs = Callable[[int], tuple[str, Regions]]  # the text and the photo at a place in the shortlist

ALIGNED_DEPTH = 128  # a dual encoder puts photos of the right things first, but in no order of place or number
GAIN_MARGIN = 0.005  # of a cosine, above the most that the joint model has added to one for this query


class Ordered(NamedTuple):
    """Best first."""

    places: list[int]
    scores: list[float]
    matches: list[float]

    def cut(self, least_match: float, count: int) -> list[tuple[int, float, float]]:
        return [hit for hit in zip(*self, strict=True) if hit[2] >= least_match][:count]


def shortlist_length(model: IndexModel, count: int, rerank: bool) -> int:
    if not (rerank and model.reranking.weight):
        return count
    return max(count, ALIGNED_DEPTH if model.network.config.is_aligned else DEPTH)


def order(model: IndexModel, similarities: torch.Tensor, pairs: Pairs, count: int, rerank: bool) -> Ordered:
    """`similarities` are those of the shortlist, best first."""
    if model.network.config.is_aligned:
        scores = _jointly_while_it_matters(model, similarities, pairs, count) if rerank else similarities
        places = scores.argsort(descending=True, stable=True)[:count].tolist()
        texts, photos = _sides(pairs, places)
        joint = (scores[places] - EVEN_COSINE) * COSINE_SCALE if rerank else model.joint_scores(texts, photos)
        terms = [text_terms(text, model.text_vector(text), [photo]) for text, photo in map(pairs, places)]
        matches = text_match(torch.cat(terms), model.gains(texts, photos, joint))
        return Ordered(places, scores[places].tolist(), matches.cummin(0).values.tolist())
    joint, scores = model.joint_scores(*_sides(pairs, range(len(similarities)))), similarities.clone()
    if rerank and model.reranking.weight:
        scores[:DEPTH] = model.reranking(scores[:DEPTH], joint[:DEPTH])
    places = scores.argsort(descending=True, stable=True).tolist()
    return Ordered(places, scores[places].tolist(), joint[places].sigmoid().tolist())


def _jointly_while_it_matters(model: IndexModel, cosines: torch.Tensor, pairs: Pairs, count: int) -> torch.Tensor:
    """The joint scores of the first candidates, on the scale of cosines."""
    scores = cosines[:0]
    while (done := len(scores)) < len(cosines):
        if done >= count and cosines[done] + (scores - cosines[:done]).max() + GAIN_MARGIN < scores.topk(count)[0][-1]:
            break
        joint = model.joint_scores(*_sides(pairs, range(done, min(done + DEPTH, len(cosines)))))
        scores = torch.cat([scores, joint / COSINE_SCALE + EVEN_COSINE])
    return scores


def _sides(pairs: Pairs, places: Iterable[int]) -> tuple[list[str], list[Regions]]:
    texts, photos = zip(*map(pairs, places), strict=True)
    return list(texts), list(photos)
