"""The dual encoder's own say in a head's logits. The Transformer's head adds what that cannot see."""

import torch
from torch import nn
from torch.nn import functional

from .addition import Addition, Pair
from .binding import cosines, whole_photo
from .configuration_uniter import MATCHING_TASKS, UniterConfig
from .layers import without_autocast

# Part of the checkpoint format.
COSINE_SCALE, EVEN_COSINE = 100.0, 0.1  # a cosine as a logit, and the one at which a match is as likely as not
ANSWER_SCALE, ANSWER_LOOKS = 30.0, 4


def _has_both(pair: Pair) -> bool:
    return pair.text.text_features is not None and pair.photo.region_features is not None


class AlignedScore(Addition):
    entry = "aligned"


class MatchScore(AlignedScore):
    """The cosine, less a term for a text and one for a photo that are close to too much of the other kind."""

    name, tasks = "match_score", MATCHING_TASKS

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.text_hubness = nn.Linear(config.region_feature_size, 1)
        self.photo_hubness = nn.Linear(config.region_feature_size, 1)

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        if pair.text.text_features is None or pair.photo.region_features is None:
            return logits
        with without_autocast(logits):
            kind = self.text_hubness.weight.dtype
            text, photo = pair.text.text_features.to(kind), whole_photo(pair.photo).to(kind)
            cosine = cosines(pair.text, pair.photo)[1] - self.text_hubness(text) - self.photo_hubness(photo)
        score = COSINE_SCALE * (cosine - EVEN_COSINE)
        # Search reads only ITM's logit for a match, so the other is held at 0.
        return functional.pad(logits[:, -1:] + score.to(logits.dtype), (logits.shape[1] - 1, 0))


class PointingScore(AlignedScore):
    name, tasks = "pointing_score", ("referring",)

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.weight = nn.Parameter(torch.ones(()))

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        if not _has_both(pair):
            return logits
        return logits + (self.weight * COSINE_SCALE * cosines(pair.text, pair.photo)[0][:, None]).to(logits.dtype)


class AnswerVectors(AlignedScore):
    """The text tower's vector of each answer."""

    name, tasks = "answer_vectors", ("vqa",)

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.vectors = nn.Parameter(torch.zeros(config.num_labels, config.region_feature_size))


class AnswerScore(AlignedScore):
    """Each answer's words against the whole photo, the named regions, those that fit best, and the question.

    The question decides how much each counts, and what kind of answer it wants. So answers share what they learn.
    """

    name, tasks, is_frozen = "answer_score", ("vqa",), False

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size = config.region_feature_size
        self.gates, self.wanted = nn.Linear(config.hidden_size, ANSWER_LOOKS), nn.Linear(config.hidden_size, size)
        self.centres = nn.Parameter(torch.zeros(ANSWER_LOOKS, size))

    def looks(self, pair: Pair) -> torch.Tensor:
        """B,ANSWER_LOOKS,D."""
        assert pair.photo.region_features is not None and pair.photo.region_positions is not None
        assert pair.text.text_features is not None and pair.named is not None
        regions, whole = functional.normalize(pair.photo.region_features.float(), dim=2), whole_photo(pair.photo)
        named = pair.named**4 * pair.photo.region_positions[..., 6].clamp(min=0).sqrt()
        fitting = (COSINE_SCALE * cosines(pair.text, pair.photo)[0]).masked_fill(~pair.photo.real(), -1e4).softmax(1)
        parts = [(weights[..., None] * regions).sum(1) + 0.02 * whole for weights in (named, fitting)]
        return functional.normalize(torch.stack([whole, *parts, pair.text.text_features.float()], 1), dim=2)

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        assert pair.pooled is not None
        wanted, gates = self.wanted(pair.pooled), 1 + self.gates(pair.pooled)
        if _has_both(pair):
            looks = self.looks(pair) - self.centres
            wanted = wanted + ANSWER_SCALE * (looks * gates[..., None]).sum(1)
        with without_autocast(wanted):
            answers = AnswerVectors.on(model).vectors.float()
            return logits + (wanted.float() @ (answers - answers.mean(0)).T).to(logits.dtype)


class LabelScore(AlignedScore):
    """A linear probe on the whole photo and the sentence, which starts from the labels' own names."""

    name, tasks = "label_score", ("classification",)

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.probe = nn.Linear(2 * config.region_feature_size, config.num_labels)

    @staticmethod
    def features(pair: Pair) -> torch.Tensor:
        photo, text = whole_photo(pair.photo), pair.text.text_features
        return torch.cat([photo, torch.zeros_like(photo) if text is None else text.float()], 1)

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        if pair.photo.region_features is None:
            return logits
        with without_autocast(logits):
            return logits + self.probe(self.features(pair).to(self.probe.weight.dtype)).to(logits.dtype)
