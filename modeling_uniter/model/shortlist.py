"""Vectors of texts and photos on their own, whose dot products shortlist the pairs worth scoring jointly."""

from typing import NamedTuple, Self, cast

import torch
from torch import nn

from .aligned_scores import COSINE_SCALE
from .binding import whole_photo
from .configuration_uniter import ScoreWeightsEntry, UniterConfig
from .inputs import PhotoInputs, TextInputs
from .linear_path import LinearPath, SentenceEncoder
from .losses import direction
from .uniter_model import Batch, UniterPreTrainedModel

UNWEIGHED = ScoreWeightsEntry(encoder=0.0, rerank=0.0)


class Reranking(NamedTuple):
    """How the joint score changes a candidate's similarity."""

    weight: float
    replaces: bool = False  # the joint score holds the similarity already

    @classmethod
    def of(cls, config: UniterConfig) -> Self:
        return cls(1 / COSINE_SCALE, True) if config.is_aligned else cls(score_weights(config)["rerank"])

    def __call__(self, similarities: torch.Tensor, joint: torch.Tensor) -> torch.Tensor:
        """The final scores of a query's candidates. None falls, so all stay above those that were not re-ranked."""
        changes = self.weight * joint - self.replaces * similarities
        return similarities + (changes - changes.amin(-1, keepdim=True))


class AlignedShortlist:
    """The dual encoder's own vectors, which need no fitting."""

    is_fitted = True

    def text_vectors(self, inputs: Batch) -> torch.Tensor:
        return inputs["text_features"]

    def photo_vectors(self, inputs: Batch) -> torch.Tensor:
        return whole_photo(PhotoInputs.of(inputs))


class Shortlist:
    """A pair's score is that of the linear path, plus `encoder_weight` times the encoder's cosine.

    A model with neither is not `is_fitted`, and gives the encoder's cosine.
    """

    def __init__(self, model: UniterPreTrainedModel, path: LinearPath | None, weights: ScoreWeightsEntry) -> None:
        self.model, self.path, self.encoder_weight = model, path, weights["encoder"]
        self.is_fitted = path is not None or self.encoder_weight > 0

    def text_vectors(self, inputs: Batch) -> torch.Tensor:
        text, parts = TextInputs.of(inputs), []
        if self.path is not None:
            parts.append(self.path.text_vectors(SentenceEncoder.on(self.model).vectors(text)))
        return self._with_encoder(parts, text, PhotoInputs())

    def photo_vectors(self, inputs: Batch) -> torch.Tensor:
        """`inputs` may have the detector's probabilities as `region_classes`."""
        photo, parts = PhotoInputs.of(inputs), []
        if self.path is not None:
            parts.append(self.path.photo_vectors(self.path.pool(photo, photo.region_classes)))
        return self._with_encoder(parts, TextInputs(), photo)

    def _with_encoder(self, parts: list[torch.Tensor], text: TextInputs, photo: PhotoInputs) -> torch.Tensor:
        if self.encoder_weight or not parts:
            states = self.model.run_encoder(text, photo, wanted_states=True).last_hidden_state
            parts.append((self.encoder_weight or 1) ** 0.5 * direction(states))
        return torch.cat([part.float() for part in parts], 1)


def score_weights(config: UniterConfig) -> ScoreWeightsEntry:
    return config.entries.get("score_weights", UNWEIGHED)


def has_shortlist(config: UniterConfig) -> bool:
    return config.is_aligned or LinearPath.entry in config.entries or score_weights(config)["encoder"] > 0


def shortlist_of(model: nn.Module) -> Shortlist | AlignedShortlist:
    """That of a model that matches texts to photos. An export brings its own."""
    head = cast(UniterPreTrainedModel, model)
    if head.config.is_aligned:
        return AlignedShortlist()
    if hasattr(model, "shortlist"):
        return cast(Shortlist, model.shortlist)
    return Shortlist(head, LinearPath.on(head) if LinearPath.is_on(head) else None, score_weights(head.config))
