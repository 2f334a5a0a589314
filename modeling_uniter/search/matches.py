"""Scores as the probability that a hit fits. `benchmarks/match.py` fits the weights, and tests them."""

import math

import torch

# Of the terms of `text_terms`, and of a cosine and 1.
TEXT_WEIGHTS = (1.0, 0.0, 0.0, 0.0)
LIKENESS_WEIGHTS = (20.0, -15.0)


def text_terms(joint: torch.Tensor, text: str, names_a_class: bool) -> torch.Tensor:
    """A longer text scores higher with its photo and with its near misses. All but the first term are the text's."""
    own = torch.tensor([math.log(len(text.split())), float(names_a_class), 1.0])
    return torch.cat([joint[:, None], own.expand(len(joint), -1)], 1)


def text_match(joint: torch.Tensor, text: str, names_a_class: bool) -> torch.Tensor:
    return (text_terms(joint, text, names_a_class) @ torch.tensor(TEXT_WEIGHTS)).sigmoid()


def likeness_match(cosines: torch.Tensor) -> torch.Tensor:
    """The chance that a caption of one photo fits the other."""
    return (LIKENESS_WEIGHTS[0] * cosines + LIKENESS_WEIGHTS[1]).sigmoid()
