from .matching import MatchingCollator
from .pretrain import PreTrainingCollator

__all__ = ["MatchingCollator", "PreTrainingCollator"]


def share_negatives(examples, source, other):
    source.share_draws(examples, other)


def require_negatives(examples, collator):
    collator.require_negatives(examples)
