"""A shortlist's final scores and matches. The joint model runs only where it can change the best hits."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..model.aligned_scores import COSINE_SCALE, EVEN_COSINE
from ..tasks.ranking import DEPTH
from .index_model import IndexModel, Pair
from .matches import text_match, text_terms

Pairs = Callable[[int], Pair]  # by their places in the shortlist

ALIGNED_DEPTH = 128  # a dual encoder puts photos of the right things first, but in no order of place or number
MARGIN = 0.25  # a logit: how far a candidate may gain more than any before it, in each of the two steps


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
        return _aligned_order(model, similarities, pairs, count, rerank)
    joint, scores = model.joint_scores(map(pairs, range(len(similarities)))), similarities.clone()
    if rerank and model.reranking.weight:
        scores[:DEPTH] = model.reranking(scores[:DEPTH], joint[:DEPTH])
    places = scores.argsort(descending=True, stable=True).tolist()
    return Ordered(places, scores[places].tolist(), joint[places].sigmoid().tolist())


def _aligned_order(model: IndexModel, cosines: torch.Tensor, pairs: Pairs, count: int, rerank: bool) -> Ordered:
    """Without re-ranking, the joint model still runs on the hits, for their matches."""
    cosines = cosines if rerank else cosines[:count]
    joint, gains = _scores_where_they_matter(model, (cosines - EVEN_COSINE) * COSINE_SCALE, pairs, count)
    scores = joint / COSINE_SCALE + EVEN_COSINE if rerank else cosines
    places = scores.argsort(descending=True, stable=True)[:count].tolist()
    terms = [text_terms(text, vector, [photo]) for text, vector, photo in map(pairs, places)]
    matches = text_match(torch.cat(terms), gains[places] * model.tells_dual_scores)
    return Ordered(places, scores[places].tolist(), matches.cummin(0).values.tolist())


def _scores_where_they_matter(
    model: IndexModel, whole: torch.Tensor, pairs: Pairs, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Joint scores, which are -inf where they could not lead, and the Transformer's part of them.

    A score grows in two steps, from the `whole` photo's cosine as a logit: the dual encoder's score needs the regions,
    and the joint one costs ten times as much. Each is taken only where the largest gain so far would make a hit.
    """
    dual, joint, gains = whole[:0], torch.full_like(whole, -torch.inf), torch.zeros_like(whole)
    count = min(count, len(whole))

    def last_hit(scores: torch.Tensor) -> torch.Tensor:
        return scores.topk(count).values[-1]

    while True:
        read, is_scored = len(dual), joint.isfinite()
        hope = gains[is_scored].max() + MARGIN if is_scored.any() else 0
        bar = last_hit(joint if is_scored.any() or read < count else dual)
        if read < count or (read < len(whole) and whole[read] + (dual - whole[:read]).max() + MARGIN + hope > bar):
            part = range(read, min(read + DEPTH, len(whole)))
            more = model.dual_scores(map(pairs, part)) if model.tells_dual_scores else whole[part]
            dual = torch.cat([dual, more])
            continue
        best = dual.argsort(descending=True, stable=True)
        waiting = best[~is_scored[best] & (dual[best] + hope > last_hit(joint))]
        if not len(chosen := waiting[: DEPTH if is_scored.any() else count]):
            return joint, gains
        joint[chosen] = torch.cat([model.joint_scores(map(pairs, few.tolist())) for few in chosen.split(DEPTH)])
        gains[chosen] = joint[chosen] - dual[chosen]
