"""Scores as the probability that a hit fits. `benchmarks/match.py` fits the weights, and tests them."""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from ..processing.regions import Regions

# Of the terms of `text_terms`, and of a cosine and 1.
TEXT_WEIGHTS = (81.4, -0.636, -7.183)
# What the Transformer adds to the joint logit is noise up to the floor, and about 2 for a true place or number.
GAIN_FLOOR, GAIN_WEIGHT = 0.75, 3.0
LIKENESS_WEIGHTS = (13.06, -10.89)


def text_terms(text: str, vector: torch.Tensor, photos: Sequence[Regions]) -> torch.Tensor:
    """The dual encoder's cosine with the best region, and the text's length, since a longer one scores higher.

    The joint score orders photos better, but it levels queries, which lifts those that nothing fits.
    """
    cosines = (float((functional.normalize(photo.features.float()) @ vector).max()) for photo in photos)
    return torch.tensor([[cosine, math.log(len(text.split())), 1.0] for cosine in cosines])


def text_match(terms: torch.Tensor, gains: torch.Tensor) -> torch.Tensor:
    """The dual encoder overlooks small things, which a gain vouches for. A loss often means only a missed detection."""
    return (terms @ torch.tensor(TEXT_WEIGHTS) + GAIN_WEIGHT * (gains - GAIN_FLOOR).clamp(min=0)).sigmoid()


def likeness_match(cosines: torch.Tensor) -> torch.Tensor:
    """The chance that a caption of one photo fits the other."""
    return (LIKENESS_WEIGHTS[0] * cosines + LIKENESS_WEIGHTS[1]).sigmoid()
