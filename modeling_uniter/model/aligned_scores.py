"""The dual encoder's own say in a head's logits. The Transformer's head adds what that cannot see."""

from collections.abc import Collection

import torch
from torch import nn
from torch.nn import functional

from .addition import Addition, Pair
from .binding import cosines, whole_photo
from .configuration_uniter import MATCHING_TASKS, UniterConfig
from .inputs import PhotoInputs, TextInputs
from .layers import without_autocast
from .losses import log_odds

# Part of the checkpoint format.
COSINE_SCALE, EVEN_COSINE = 100.0, 0.1  # a cosine as a logit, and the one at which a match is as likely as not
HUB_CENTRES, HUB_TEMPERATURE = 256, 0.02
TEXT_HUB_SHARE, PHOTO_HUB_SHARE, REGION_SHARE = 0.2, 0.5, 0.25
ANSWER_SCALE, QUESTION_SCALE, ANSWER_LOOKS = 50.0, 25.0, 3


def _has_both(pair: Pair) -> bool:
    return pair.text.text_features is not None and pair.photo.region_features is not None


class AlignedScore(Addition):
    entry = "aligned"


class FirstScore(AlignedScore):
    """Of the first starter."""

    @classmethod
    def suits(cls, config: UniterConfig, tasks: Collection[str]) -> bool:
        return super().suits(config, tasks) and not config.is_grounded


class Hubness(nn.Module):
    """How close a vector is to the crowd of the other kind, which is summed up in a few centres.

    The bias gives it a floor, so that nothing changes among texts and photos that are unlike those of training.
    """

    def __init__(self, size: int, share: float) -> None:
        super().__init__()
        self.centres, self.share = nn.Linear(size, HUB_CENTRES), share

    def forward(self, vectors: torch.Tensor) -> torch.Tensor:
        closeness = self.centres(vectors.to(self.centres.weight.dtype)) / HUB_TEMPERATURE
        return self.share * HUB_TEMPERATURE * functional.pad(closeness, (0, 1)).logsumexp(1, keepdim=True)


class MatchScore(FirstScore):
    """The cosine with the whole photo and the best region. A hub, which would top many queries, gets less."""

    name, tasks = "match_score", MATCHING_TASKS

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.text_hubness = Hubness(config.region_feature_size, TEXT_HUB_SHARE)
        self.photo_hubness = Hubness(config.region_feature_size, PHOTO_HUB_SHARE)

    def forward(self, text: TextInputs, photo: PhotoInputs) -> torch.Tensor:
        """B,1."""
        assert text.text_features is not None
        with without_autocast(text.text_features):
            parts, whole = cosines(text, photo)
            cosine = whole.lerp(parts.masked_fill(~photo.real(), -1).amax(1, keepdim=True), REGION_SHARE)
            hubness = self.text_hubness(text.text_features) + self.photo_hubness(whole_photo(photo))
        return COSINE_SCALE * (cosine - hubness - EVEN_COSINE)

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        if not _has_both(pair):
            return logits
        # Search reads only ITM's logit for a match, so the other is held at 0.
        return functional.pad(logits[:, -1:] + self(pair.text, pair.photo).to(logits.dtype), (logits.shape[1] - 1, 0))


class PointingScore(FirstScore):
    name, tasks = "pointing_score", ("referring",)

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.weight = nn.Parameter(torch.ones(()))

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        if not _has_both(pair):
            return logits
        return logits + (self.weight * COSINE_SCALE * cosines(pair.text, pair.photo)[0][:, None]).to(logits.dtype)


class AnswerVectors(AlignedScore):
    """The text tower's vector of each answer, and the log of its frequency."""

    name, tasks = "answer_vectors", ("vqa",)

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        self.vectors = nn.Parameter(torch.zeros(config.num_labels, config.region_feature_size))
        self.priors = nn.Parameter(torch.zeros(config.num_labels))


class AnswerScore(FirstScore):
    """Each answer's vector against the whole photo, the regions that fit the question best, and the question.

    The question decides how much each counts, and what kind of answer it wants. So answers share what is learnt.
    """

    name, tasks = "answer_score", ("vqa",)

    def __init__(self, config: UniterConfig) -> None:
        super().__init__(config)
        size = config.region_feature_size
        self.centres = nn.Parameter(torch.zeros(ANSWER_LOOKS + 1, size))  # the last is of the answers
        self.hidden = nn.Linear(size + ANSWER_LOOKS - 1, size)
        self.gates, self.wanted = nn.Linear(size, ANSWER_LOOKS), nn.Linear(size, size)

    @staticmethod
    def looks(text: TextInputs, photo: PhotoInputs) -> torch.Tensor:
        """B,ANSWER_LOOKS,D."""
        assert photo.region_features is not None and text.text_features is not None
        weights = (2 * COSINE_SCALE * cosines(text, photo)[0]).masked_fill(~photo.real(), -1e4).softmax(1)
        fitting = (weights[..., None] * functional.normalize(photo.region_features.float(), dim=2)).sum(1)
        return torch.stack([whole_photo(photo), functional.normalize(fitting), text.text_features.float()], 1)

    def forward(self, looks: torch.Tensor, answers: AnswerVectors, dropout: float = 0.0) -> torch.Tensor:
        """Logits for a softmax."""
        looks = looks.to(self.centres.dtype) - self.centres[:-1]
        question = QUESTION_SCALE * looks[:, -1]
        fits = 2 * (looks[:, :-1] * question[:, None]).sum(2)
        hidden = functional.gelu(self.hidden(torch.cat([functional.dropout(question, dropout, dropout > 0), fits], 1)))
        hidden = functional.dropout(hidden, dropout, dropout > 0)
        wanted = self.wanted(hidden) + ANSWER_SCALE * (looks * self.gates(hidden)[..., None]).sum(1)
        return wanted @ (answers.vectors - self.centres[-1]).T + answers.priors

    def amend(self, logits: torch.Tensor, pair: Pair, model: nn.Module) -> torch.Tensor:
        if not _has_both(pair):
            return logits
        with without_autocast(logits):
            own = self(self.looks(pair.text, pair.photo), AnswerVectors.on(model))
        return logits + log_odds(own.float()).to(logits.dtype)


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
